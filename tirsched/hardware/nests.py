"""A loop nest as a list of stores, each with a table of the iterations that run it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tirsched import ir, polyhedra
from tirsched.hardware.radix import Table
from tirsched.ir.printer import print_expr
from tirsched.polyhedra import INFINITY, ZERO, Affine, Bound, Dim, NotAffine, Region

MAX_ITERATIONS = 1 << 20
Ranges: TypeAlias = Mapping[ir.Var, tuple[Bound, Bound]]


class Irregular(Exception):
    """The nest is not one fixed tile of work. The message says why."""


class Loop(NamedTuple):
    var: ir.Var
    dim: Dim  # counts from zero


@dataclass(frozen=True)
class Iterations:
    """The points of a box of loop counters, numbered in the order in which they run."""

    dims: tuple[Dim, ...]
    lows: tuple[int, ...]
    extents: tuple[int, ...]
    active: NDArray[np.bool_]  # where the guards hold; it may stop short of the box's end

    def __len__(self) -> int:
        return len(self.active)

    def table(self, forms: Sequence[Affine]) -> Table:
        """A row for each point and a column for each form."""
        axes = np.indices(self.extents, sparse=True)
        values: dict[Dim, Any] = {d: axis + low for d, axis, low in zip(self.dims, axes, self.lows)}
        columns = np.empty((len(forms), *self.extents), np.int64)
        for column, form in enumerate(forms):
            columns[column] = form.evaluate(values)
        return columns.reshape(len(forms), math.prod(self.extents)).T[: len(self)]

    @property
    def number(self) -> Affine:
        number = ZERO
        for dim, low, extent in zip(self.dims, self.lows, self.extents):
            number = number * extent + (dim.value - low) * (extent > 1)
        return number

    def point(self, number: Affine) -> dict[Dim, Affine]:
        point = {}
        for dim, low, extent in reversed(list(zip(self.dims, self.lows, self.extents))):
            point[dim], number = number % extent + low, number // extent
        return point


@dataclass(frozen=True)
class Statement:
    store: ir.Store
    loops: tuple[Loop, ...]
    guards: tuple[ir.Expr, ...]  # on indices
    conditions: tuple[ir.Expr, ...]  # on data

    @property
    def target(self) -> ir.Load:
        return ir.Load(self.store.buffer, self.store.indices)

    @property
    def accesses(self) -> list[ir.Load]:
        return [self.target, *ir.loads(self.store.value, *self.conditions)]


class Nest:
    """The stores of `body`, whose free variables lie in `ranges`."""

    def __init__(self, body: ir.Body, ranges: Ranges) -> None:
        self.names: dict[Dim, ir.Expr] = {}
        self.counters: set[Dim] = set()
        self._ranges = ranges
        self._values: dict[ir.Var, polyhedra.Cases] = {}
        self._loop_vars: set[ir.Var] = set()
        self._stand_ins: dict[ir.Expr, ir.Var] = {}
        self.statements = list(self._statements(ir.without_blocks(body), (), ()))

    def form(self, expr: ir.Expr) -> Affine | None:
        """An index as a form, in which any part that the loops leave fixed may be opaque."""
        form = self._plain_form(expr)
        return self._plain_form(self._abstracted(expr)) if form is None else form

    def split(self, index: ir.Expr) -> tuple[Affine, Affine]:
        """An index as a part that only the loops move, and a part that they leave fixed."""
        form = self.form(index)
        moving, fixed = (form or ZERO).separate(self.counters)
        if form is None or not moving.dims <= self.counters:
            raise Irregular(
                f"the index {print_expr(index)} is not a fixed origin plus an offset that "
                "depends on the tensorized loops alone"
            )
        return moving, fixed

    def is_invariant(self, expr: ir.Expr) -> bool:
        written = {statement.store.buffer for statement in self.statements}
        reads = (load.buffer for load in ir.loads(expr))
        return self._loop_vars.isdisjoint(ir.variables(expr)) and written.isdisjoint(reads)

    def without_idle_loops(self, expr: ir.Expr) -> ir.Expr:
        """With each index that names the loops, but does not move with them, spelled anew."""
        if self._loop_vars.isdisjoint(ir.variables(expr)):
            return expr
        form = self.form(expr) if ir.dtypes.is_integer(expr.dtype) else None
        if form is not None:
            form = form.substitute({dim: ZERO for dim in self.counters if dim.high == 0})
            if form.dims.isdisjoint(self.counters):
                return ir.as_type(polyhedra.to_expr(form, self.names), expr.dtype)
        return ir.with_operands(expr, tuple(map(self.without_idle_loops, ir.operands(expr))))

    def iterations(self, statement: Statement) -> Iterations:
        dims = tuple(loop.dim for loop in statement.loops)
        extents = tuple(dim.high + 1 for dim in dims)
        if math.prod(extents) > MAX_ITERATIONS:
            raise Irregular(
                f"the loops run {' × '.join(map(str, extents))} iterations, and an intrinsic has "
                f"at most {MAX_ITERATIONS:,}; split them, and tensorize the inner ones"
            )
        box = Iterations(dims, (0,) * len(dims), extents, np.ones(math.prod(extents), bool))
        active = box.active
        for guard in statement.guards:
            active = active & ~self._fails(guard, box)
        if not active.any():
            raise Irregular(f"the store to {statement.store.buffer.name} never runs")
        if active.all():
            return box
        grid = active.reshape(extents)
        window = tuple(slice(int(axis.min()), int(axis.max()) + 1) for axis in grid.nonzero())
        active = grid[window].ravel()
        count = int(active.sum())  # a split with a remainder cuts off the end alone
        active = active[:count] if active[:count].all() else active
        return Iterations(dims, tuple(part.start for part in window), grid[window].shape, active)

    def _fails(self, guard: ir.Expr, box: Iterations) -> NDArray[np.bool_]:
        self._declare(guard)
        regions: list[Region] | None
        try:
            regions = polyhedra.to_truth(guard, self._values)[1]
        except NotAffine:
            regions = None
        if regions is None or any(not region.dims <= self.counters for region in regions):
            raise Irregular(
                f"the guard {print_expr(guard)} fails in some tiles, and the intrinsic always "
                "runs whole; for a tail, pad the sizes to multiples of the tile with pad_einsum"
            )
        fails = np.zeros(len(box), bool)
        for region in regions:
            inside = np.ones(len(box), bool)
            for form, low, high in region:
                values = box.table([form])[:, 0]
                inside &= (low <= values) & (values <= high)
            fails |= inside
        return fails

    def _statements(
        self, body: ir.Body, loops: tuple[Loop, ...], conditions: tuple[ir.Expr, ...]
    ) -> Iterator[Statement]:
        for position, stmt in enumerate(body):
            match stmt:
                case ir.Store():
                    guards = tuple(c for c in conditions if not ir.loads(c))
                    yield Statement(stmt, loops, guards, tuple(filter(ir.loads, conditions)))
                case ir.Let():
                    rest = ir.substitute(body[position + 1 :], {stmt.var: stmt.value})
                    yield from self._statements(rest, loops, conditions)
                    return
                case ir.If():
                    taken = (*conditions, *ir.conjuncts(stmt.condition))
                    yield from self._statements(stmt.body, loops, taken)
                    skipped = (*conditions, ir.negate(stmt.condition))
                    yield from self._statements(stmt.otherwise, loops, skipped)
                case ir.For():
                    loop, bound = self._enter(stmt)
                    yield from self._statements(stmt.body, (*loops, loop), conditions + bound)
                case ir.Allocate():
                    raise Irregular(f"{stmt.buffer.name} is allocated inside the loops")
                case _:
                    raise Irregular(f"there is a {type(stmt).__name__} inside the loops")

    def _enter(self, loop: ir.For) -> tuple[Loop, tuple[ir.Expr, ...]]:
        """The loop's counter, and the guard that stands for an extent that varies."""
        name, start, extent = loop.var.name, self.form(loop.start), self.form(loop.extent)
        if loop.kind == "bound":
            raise Irregular(
                f"{name} is bound to {loop.thread}; the intrinsic shares out its own work, so "
                "leave the loops inside it unbound"
            )
        if start is None or extent is None or not extent.dims <= self.counters:
            raise Irregular(
                f"{name} has extent {print_expr(loop.extent)}, and an intrinsic's are fixed; "
                "split it by a constant, with pad_einsum for the tail"
            )
        if extent.bounds[1] < 1:
            raise Irregular(f"{name} has no iterations")
        dim = Dim(name, 0, extent.bounds[1] - 1)
        self.counters.add(dim)
        self._loop_vars.add(loop.var)
        self.names[dim] = ir.index_op("-", loop.var, loop.start)
        self._values[loop.var] = polyhedra.everywhere(start + dim.value)
        bound = (ir.index_op("<", self.names[dim], loop.extent),) if extent.terms else ()
        return Loop(loop.var, dim), bound

    def _declare(self, expr: ir.Expr) -> None:
        for var in ir.variables(expr):
            if var not in self._values:
                self._free_variable(var, var)

    def _free_variable(self, var: ir.Var, meaning: ir.Expr) -> ir.Var:
        dim = Dim(var.name, *self._ranges.get(var, (-INFINITY, INFINITY)))
        self.names[dim] = meaning
        self._values[var] = polyhedra.everywhere(dim.value)
        return var

    def _plain_form(self, expr: ir.Expr) -> Affine | None:
        self._declare(expr)
        try:
            cases = polyhedra.to_cases(expr, self._values)
        except NotAffine:
            return None
        return cases[0][1] if len(cases) == 1 else None

    def _abstracted(self, expr: ir.Expr) -> ir.Expr:
        if not ir.dtypes.is_integer(expr.dtype) or self._plain_form(expr) is not None:
            return expr
        if not self._loop_vars.isdisjoint(ir.variables(expr)):
            parts = tuple(map(self._abstracted, ir.operands(expr)))
            return ir.decide_index(ir.with_operands(expr, parts))
        if expr not in self._stand_ins:
            self._stand_ins[expr] = self._free_variable(ir.Var("opaque", expr.dtype), expr)
        return self._stand_ins[expr]
