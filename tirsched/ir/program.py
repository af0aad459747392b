"""A whole function."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tirsched.ir.expr import Buffer, Expr, Var
from tirsched.ir.stmt import Attributes, Body
from tirsched.ir.traverse import variables


@dataclass(frozen=True)
class Requirement:
    """A condition on sizes and scalars. A call that breaks it stores nothing, and raises."""

    condition: Expr
    message: str


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """An immutable function over buffers and scalars.

    Programs are equal when they differ at most in the names of their variables and buffers.
    """

    name: str
    params: tuple[Buffer | Var, ...]
    body: Body
    attributes: Attributes = ()
    # What the checker holds this program to. None: the program is its own reference.
    reference: Any = field(default=None, kw_only=True)
    unchecked: bool = field(default=False, kw_only=True)
    # Placed: what the proof leaves to each call, in the order of checking.
    requirements: tuple[Requirement, ...] = field(default=(), kw_only=True)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """The parameters that are buffers."""
        return tuple(param for param in self.params if isinstance(param, Buffer))

    @property
    def sizes(self) -> tuple[Var, ...]:
        """The variables in the parameters' shapes and strides, in order of appearance."""
        extents = (e for buffer in self.buffers for e in (*buffer.shape, *(buffer.strides or ())))
        return tuple(variables(*extents))

    def script(self) -> str:
        """TVMScript that `tirsched.parse` reads back as an equal program."""
        from tirsched.ir.printer import print_program

        return print_program(self)

    def __eq__(self, other: object) -> bool:
        from tirsched.ir.equality import equal_programs

        return isinstance(other, Program) and equal_programs(self, other)

    def __hash__(self) -> int:
        return hash((self.name, len(self.params), len(self.body)))

    def __deepcopy__(self, memo: object) -> Program:
        return self  # it is immutable, and handles know its loops and blocks by identity

    def __repr__(self) -> str:
        return self.script()

    def _repr_html_(self) -> str:
        from tirsched.display import code, markup  # only a notebook asks

        return markup.page(code.listing(self.script()))
