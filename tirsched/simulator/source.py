"""Writes Python source and compiles it.

The text holds only made-up names, operators and integers. Anything that a user wrote stays outside
it, in an object that the text refers to.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Function:
    name: str
    captured: list[str] = field(default_factory=list)  # known once its body is written

    @property
    def call(self) -> str:
        return f"{self.name}({', '.join(self.captured)})"


class PythonWriter:
    def __init__(self) -> None:
        self.depth = 1
        self._lines: list[str] = []
        self._definitions: list[str] = []
        self._globals: dict[str, Any] = {}
        self._global_names: dict[int, str] = {}
        self._count = 0

    def fresh(self) -> str:
        """A new local variable."""
        self._count += 1
        return f"v{self._count}"

    def refer(self, value: object) -> str:
        """The name under which the text can use an object."""
        name = self._global_names.setdefault(id(value), f"g{len(self._globals)}")
        self._globals[name] = value
        return name

    def line(self, text: str) -> None:
        self._lines.append(" " * self.depth + text)

    @contextmanager
    def suite(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self.depth += 1
        before = len(self._lines)
        yield
        if len(self._lines) == before:
            self.line("pass")
        self.depth -= 1

    @contextmanager
    def function(self, *params: str) -> Iterator[Function]:
        """Diverts lines to a new function, which takes the outer variables that it uses, and then
        `params`. It cannot assign to the outer ones.
        """
        function = Function(f"f{self.fresh()}")
        outer_count, outer = self._count, (self._lines, self.depth)
        self._lines, self.depth = [], 1
        yield function
        body = "\n".join(self._lines) or " pass"
        used = dict.fromkeys(re.findall(r"\bv\d+", body))
        function.captured = [v for v in used if int(v[1:]) <= outer_count and v not in params]
        signature = ", ".join([*function.captured, *params])
        self._definitions.append(f"def {function.name}({signature}):\n{body}\n")
        self._lines, self.depth = outer

    def load(self, function: Function) -> Callable[..., Any]:
        exec(compile("".join(self._definitions), "<simulated program>", "exec"), self._globals)
        return self._globals[function.name]


def tuple_of(items: Iterable[str]) -> str:
    return f"({''.join(f'{item},' for item in items)})"
