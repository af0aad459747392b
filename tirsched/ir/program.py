"""A whole function."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tirsched.ir.equality import equal_programs
from tirsched.ir.expr import Buffer, Expr, Var
from tirsched.ir.printer import print_program
from tirsched.ir.stmt import Attributes, Body, For, If, Let, Stmt
from tirsched.ir.traverse import expressions, loads, variables, walk


@dataclass(frozen=True)
class Iterate:
    """The head of a `For`. Unlike a statement, it compares by structure."""

    var: Var
    start: Expr
    extent: Expr


@dataclass(frozen=True)
class Define:
    """A `Let`, likewise."""

    var: Var
    value: Expr


# One step on the way to a point of a program. An expression is a guard, which must hold.
Step: TypeAlias = Iterate | Define | Expr


@dataclass(frozen=True)
class Requirement:
    """A condition on sizes and scalars. A call that breaks it stores nothing, and raises.

    With a `dry_run`, the condition is only a quick way to accept a call. One that fails it is still
    accepted, unless some iteration passes every step of the dry run. On a CPU it may read inputs.
    """

    condition: Expr
    message: str
    dry_run: tuple[Step, ...] = ()

    @property
    def buffers(self) -> set[Buffer]:
        """Those that the dry run reads."""
        stmts = walk(*self.dry_run_around())
        return {load.buffer for stmt in stmts for load in loads(*expressions(stmt))}

    def dry_run_around(self, *innermost: Stmt) -> Body:
        """Statements that reach `innermost` if the dry run refuses the call."""
        body = innermost
        for step in reversed(self.dry_run):
            if isinstance(step, Iterate):
                body = (For(step.var, step.start, step.extent, body),)
            elif isinstance(step, Define):
                body = (Let(step.var, step.value), *body)
            else:
                body = (If(step, body),)
        return body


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
    # What reading the text took for granted of the sizes and scalars. Placement requires it.
    premises: tuple[Requirement, ...] = field(default=(), kw_only=True)
    # The identities used, casts moved and facts assumed, since the original.
    numerics: tuple[str, ...] = field(default=(), kw_only=True)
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
        return print_program(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and equal_programs(self, other)

    def __hash__(self) -> int:
        return hash((self.name, len(self.params), len(self.body)))

    def __deepcopy__(self, memo: object) -> Program:
        return self  # it is immutable, and handles know its loops and blocks by identity

    def __repr__(self) -> str:
        return self.script()

    def _repr_html_(self) -> str:
        from tirsched.display import code, markup  # optional: only a notebook asks

        return markup.page(code.listing(self.script()))
