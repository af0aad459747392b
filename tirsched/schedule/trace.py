"""The record of what was done to a schedule."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tirsched.primitives.index_maps import IndexMap
from tirsched.schedule.handles import ROOT, BlockHandle, Handle, LoopHandle


@dataclass(frozen=True)
class Step:
    """One call of a `Schedule` method. Options at their defaults are left out."""

    name: str
    args: tuple[Any, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    result: Any = None
    rewrites: bool = True  # False for a look-up such as `get_loops`
    unchecked: bool = False

    def call(self, name_of: Callable[[Handle], str]) -> str:
        def text(value: Any) -> str:
            if isinstance(value, Handle):
                return name_of(value)
            if isinstance(value, list):
                return f"[{', '.join(map(text, value))}]"
            if isinstance(value, float) and value - value != 0:
                return f'float("{value}")'
            return str(value) if isinstance(value, IndexMap) else repr(value)

        options = (f"{key}={text(value)}" for key, value in self.options.items())
        return f"{self.name}({', '.join((*map(text, self.args), *options))})"

    @property
    def handles(self) -> list[Handle]:
        """Those that the step returned."""
        results = self.result if isinstance(self.result, list | tuple) else [self.result]
        return [result for result in results if isinstance(result, Handle)]

    def __str__(self) -> str:
        return self.call(lambda h: h.name if isinstance(h, LoopHandle) else repr(h.name))


@dataclass(frozen=True, repr=False)
class Trace:
    steps: tuple[Step, ...] = ()

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __len__(self) -> int:
        return len(self.steps)

    def as_python(self) -> list[str]:
        """Lines of Python that repeat the steps on a schedule called `sch`."""
        names: dict[Handle, str] = {}
        lines: list[str] = []
        count, was_unchecked = 0, False
        for step in self.steps:
            line = "sch." + step.call(lambda h: "'root'" if h == ROOT else names[h])
            if results := step.handles:
                fresh = []
                for handle in results:
                    fresh.append(f"{'b' if isinstance(handle, BlockHandle) else 'l'}{count}")
                    names[handle], count = fresh[-1], count + 1
                unpacks = len(results) == 1 and isinstance(step.result, list)
                line = f"{', '.join(fresh)}{',' * unpacks} = {line}"
            if step.unchecked and not was_unchecked:
                lines.append("with sch.unchecked():")
            lines.append("    " * step.unchecked + line)
            was_unchecked = step.unchecked
        return lines

    def __repr__(self) -> str:
        return "\n".join(self.as_python())
