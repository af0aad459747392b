"""Collects the header of a block, which the text may give in any order among its statements."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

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
    Expr,
    Let,
    Location,
    Stmt,
    Store,
    Var,
    all_of,
    expressions,
    loads,
    substitute_expr,
    variables,
    walk,
)
from tirsched.ir.spelling import INTRINSIC_KEY, leading_allocations
from tirsched.script.values import Directive


@dataclass
class BlockBuilder:
    name: str
    location: Location
    body: list[Stmt] = field(default_factory=list)
    axes: list[Axis] = field(default_factory=list)
    annotations: dict[str, AttributeValue] = field(default_factory=dict)
    guard: Expr = TRUE
    init: Body | None = None
    regions: dict[str, tuple[BufferRegion, ...]] = field(default_factory=dict)

    def add_axis(self, axis: Axis) -> None:
        start, extent, binding = map(self._outside, (axis.start, axis.extent, axis.binding))
        self.axes.append(replace(axis, start=start, extent=extent, binding=binding))

    def add(self, directive: Directive) -> None:
        if directive.word == "where":
            self.guard = all_of((self.guard, self._outside(directive.value)))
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
            tuple(map(self._on_entry, part)) for part in (region.starts, region.extents)
        )
        return BufferRegion(region.buffer, starts, extents)

    def _outside(self, expr: Expr) -> Expr:
        """`expr` in terms of what is in scope around the block."""
        return substitute_expr(self._on_entry(expr), {axis.var: axis.binding for axis in self.axes})

    def _on_entry(self, expr: Expr) -> Expr:
        """`expr` without the block's local bindings, which its header is evaluated before."""
        if not self.body:
            return expr
        for stmt in reversed(self.body):
            if isinstance(stmt, Let) and stmt.var in variables(expr):
                expr = substitute_expr(expr, {stmt.var: stmt.value})
        own = self._own_buffers(self.body)
        for load in loads(expr):
            if load.buffer in own:
                raise ParseError(f"a block's header cannot read its own buffer {load.buffer.name}")
        return expr

    @staticmethod
    def _own_buffers(body: list[Stmt]) -> set[Buffer]:
        return {stmt.buffer for stmt in body if isinstance(stmt, Allocate)}
