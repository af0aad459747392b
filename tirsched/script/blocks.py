"""Collects the header of a block, which the text may give in any order among its statements."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tirsched.errors import ParseError
from tirsched.ir import (
    TRUE,
    Allocate,
    AttributeValue,
    Axis,
    Block,
    Body,
    Buffer,
    BufferRegion,
    Cast,
    Expr,
    Let,
    Location,
    Stmt,
    Store,
    Var,
    all_of,
    dtypes,
    expressions,
    loads,
    substitute_expr,
    variables,
    walk,
    written_buffers,
)
from tirsched.ir.spelling import INTRINSIC_KEY, leading_allocations
from tirsched.script.respelling import Respeller
from tirsched.script.values import Directive


@dataclass
class BlockBuilder:
    name: str
    location: Location
    respeller: Respeller
    enclosing: list[Stmt]  # the body that the block will join
    body: list[Stmt] = field(default_factory=list)
    axes: list[Axis] = field(default_factory=list)
    annotations: dict[str, AttributeValue] = field(default_factory=dict)
    guard: Expr = TRUE
    init: Body | None = None
    regions: dict[str, tuple[BufferRegion, ...]] = field(default_factory=dict)
    hoisted: dict[Expr, Var] = field(default_factory=dict)

    def add(self, directive: Directive) -> None:
        if directive.word == "where":
            self.guard = all_of((self.guard, self.on_entry(directive.value)))
        elif directive.word == "block_attr":
            self.annotations.update(directive.value)
        else:
            # A block's own scratch is no part of what it reads or writes.
            own = self._own_buffers(self.body)
            added = (self._region(r) for r in directive.value if r.buffer not in own)
            self.regions[directive.word] = (*self.regions.get(directive.word, ()), *added)

    def add_init(self, init: Body) -> None:
        if self.init is not None:
            raise ParseError(f"block {self.name!r} already has a T.init")
        later = self.body[leading_allocations(tuple(self.body)) :]
        unready = {*self._own_buffers(later), *(s.var for s in later if isinstance(s, Let))}
        for stmt in walk(*init) if unready else ():
            used: list[Var | Buffer] = [stmt.buffer] if isinstance(stmt, Store) else []
            used += variables(*expressions(stmt))
            used += (load.buffer for load in loads(*expressions(stmt)))
            for symbol in filter(unready.__contains__, used):
                message = f"T.init runs before the block's body, so it cannot use {symbol.name}"
                raise ParseError(message, getattr(stmt, "location", None))
        self.init = init

    def build(self) -> Block:
        annotations = dict(self.annotations)
        intrinsic = annotations.pop(INTRINSIC_KEY, None)
        if not isinstance(intrinsic, str | None):
            raise ParseError(f"{INTRINSIC_KEY} must be the name of an intrinsic")
        return Block(
            self.name,
            tuple(self.axes),
            tuple(self.body),
            self.init or (),
            self.guard,
            self.regions.get("reads"),
            self.regions.get("writes"),
            tuple(annotations.items()),
            intrinsic,
            self.location,
        )

    def _region(self, region: BufferRegion) -> BufferRegion:
        starts, extents = (
            tuple(self._without_names(expr, {}) for expr in part)
            for part in (region.starts, region.extents)
        )
        return BufferRegion(region.buffer, starts, extents)

    def on_entry(self, expr: Expr) -> Expr:
        """An index in terms of what is in scope around the block."""
        bindings = {axis.var: axis.binding for axis in self.axes}
        self._check_reads(expr)
        return self._without_names(expr, bindings)

    def _without_names(self, expr: Expr, bindings: Mapping[Var, Expr]) -> Expr:
        """`expr` without the block's named values, which its header is evaluated before."""
        decided = pasted = self.respeller.rule.index(expr)
        for stmt in reversed(self.body):
            if isinstance(stmt, Let) and stmt.var in variables(pasted):
                pasted = substitute_expr(pasted, {stmt.var: self._converted(stmt)})
        own = self._own_buffers(self.body)
        for load in loads(pasted) if own else ():
            if load.buffer in own:
                raise ParseError(f"a block's header cannot read its own buffer {load.buffer.name}")
        if pasted is decided:
            return substitute_expr(pasted, bindings)
        return self.respeller.header(substitute_expr(pasted, bindings), self._hoist)

    def _converted(self, let: Let) -> Expr:
        is_integer = dtypes.is_integer(let.var.dtype)
        fits = not is_integer or self.respeller.ranges.of(let.value).fits(let.var.dtype)
        return let.value if fits else Cast(let.var.dtype, let.value)

    def _hoist(self, value: Expr) -> Var:
        """Names a value ahead of the block."""
        value = self.respeller.data(substitute_expr(value, {a.var: a.binding for a in self.axes}))
        if value not in self.hoisted:
            self.hoisted[value] = self.respeller.let(self.enclosing, "value", self.location, value)
        return self.hoisted[value]

    def _check_reads(self, expr: Expr) -> None:
        """A named value that the header uses must be the same on entry as where it stands."""
        needed = set(variables(expr))
        for position, stmt in reversed(list(enumerate(self.body))):
            if isinstance(stmt, Let) and stmt.var in needed:
                needed.update(variables(stmt.value))
                written = written_buffers(*(self.init or ()), *self.body[:position])
                for load in (load for load in loads(stmt.value) if load.buffer in written):
                    raise ParseError(
                        f"a block's header is evaluated first, so it cannot use {stmt.var.name}, "
                        f"which reads {load.buffer.name} after the block has written it"
                    )

    @staticmethod
    def _own_buffers(body: list[Stmt]) -> set[Buffer]:
        return {stmt.buffer for stmt in body if isinstance(stmt, Allocate)}
