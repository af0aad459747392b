"""Tidies index arithmetic using the ranges of the variables. Data is never touched."""

from __future__ import annotations

from dataclasses import replace

from tirsched import ir
from tirsched.polyhedra.affine import INFINITY, Bound, Dim
from tirsched.polyhedra.translate import (
    Cases,
    NotAffine,
    dim_for,
    everywhere,
    hull,
    to_cases,
    to_expr,
    to_truth,
)


class Simplifier:
    """With `keep_unit_loops`, a loop of one iteration stays in the expressions that use it, which
    is how later steps know what it is for.
    """

    def __init__(self, program: ir.Program, *, keep_unit_loops: bool) -> None:
        self.keep_unit_loops = keep_unit_loops
        self.env: dict[ir.Var, Cases] = {}
        self.names: dict[Dim, ir.Expr] = {}
        self._products: dict[ir.Expr, ir.Var] = {}
        for var in program.params:
            if isinstance(var, ir.Var) and ir.dtypes.is_integer(var.dtype):
                self._define(var, *ir.dtypes.integer_range(var.dtype))
        for var in program.sizes:
            self._define(var, 1, INFINITY)

    def _define(self, var: ir.Var, low: Bound, high: Bound) -> None:
        dim = dim_for(var, var.name, low, max(high, low + self.keep_unit_loops))
        self.env[var], self.names[dim] = everywhere(dim.value), var

    def bounds(self, expr: ir.Expr) -> tuple[Bound, Bound]:
        cases = self.cases(expr)
        return hull(cases) if cases else (-INFINITY, INFINITY)

    def cases(self, expr: ir.Expr) -> Cases:
        """The value, with each product of variables standing as one. Empty if data is involved."""
        for attempt in (lambda: expr, lambda: self._abstracted(expr)):
            try:
                return to_cases(attempt(), self.env)
            except NotAffine:
                continue
        return ()

    def _abstracted(self, expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Load) or isinstance(expr, ir.Var) and expr not in self.env:
            raise NotAffine
        parts = ir.operands(expr)
        abstract = ir.with_operands(expr, tuple(map(self._abstracted, parts)))
        if not isinstance(expr, ir.Binary) or not ir.dtypes.is_integer(expr.dtype):
            return abstract
        try:
            to_cases(abstract, self.env)
        except NotAffine:
            if not expr.exact:
                raise
            tidy = ir.Binary(expr.op, self.index(expr.a), self.index(expr.b), exact=True)
            if tidy not in self._products:
                var = self._products[tidy] = ir.Var("product", expr.dtype)
                is_natural = expr.op in ("*", "//", "%") and min(map(self.bounds, parts))[0] >= 0
                dim = Dim(var.name, 0 if is_natural else -INFINITY, INFINITY)
                self.env[var], self.names[dim] = everywhere(dim.value), tidy
            return self._products[tidy]
        return abstract

    def enter(self, stmt: ir.Stmt) -> None:
        """Learns the variables that a statement defines."""
        match stmt:
            case ir.For():
                last = ir.index_op("+", stmt.start, stmt.extent)
                self._define(stmt.var, self.bounds(stmt.start)[0], self.bounds(last)[1] - 1)
            case ir.Block():
                for axis in stmt.axes:
                    self._define(axis.var, *self.bounds(axis.binding))
            case ir.Launch():
                for launched in stmt.axes:
                    self._define(launched.var, 0, self.bounds(launched.extent)[1] - 1)

    def index(self, expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Const):
            return expr
        cases = self.cases(expr)
        if len(cases) == 1:
            simpler = ir.as_type(to_expr(cases[0][1], self.names), expr.dtype)
        elif ir.loads(expr) or any(var not in self.env for var in ir.variables(expr)):
            return self.data(expr)
        elif expr.dtype == "bool":
            return self.condition(expr)
        else:
            simpler = ir.with_operands(expr, tuple(map(self.index, ir.operands(expr))))
        return expr if simpler == expr or simpler.dtype != expr.dtype else simpler

    def condition(self, expr: ir.Expr) -> ir.Expr:
        parts = ir.conjuncts(expr)
        simpler = ir.all_of(dict.fromkeys(map(self._conjunct, parts)))
        return expr if simpler == expr else simpler

    def _conjunct(self, expr: ir.Expr) -> ir.Expr:
        try:
            holds, fails = to_truth(expr, self.env)
        except NotAffine:
            return self.data(expr)
        if not holds or not fails:
            return ir.TRUE if holds else ir.FALSE
        if isinstance(expr, ir.Binary) and expr.op in ir.expr.COMPARISONS:
            return ir.Binary(expr.op, self.index(expr.a), self.index(expr.b))
        return expr

    def data(self, expr: ir.Expr) -> ir.Expr:
        """Simplifies only the indices of the loads."""
        old = ir.operands(expr)
        new = tuple(map(self.index if isinstance(expr, ir.Load) else self.data, old))
        return expr if all(a is b for a, b in zip(old, new)) else ir.with_operands(expr, new)

    def body(self, body: ir.Body) -> ir.Body:
        new = tuple(map(self.stmt, body))
        return body if all(a is b for a, b in zip(body, new)) else new

    def stmt(self, stmt: ir.Stmt) -> ir.Stmt:
        match stmt:
            case ir.Store():
                target = ir.Load(stmt.buffer, stmt.indices)
                simpler, value = self.data(target), self.data(stmt.value)
                indices = stmt.indices if simpler is target else ir.operands(simpler)
                return ir.updated(stmt, indices=indices, value=value)
            case ir.Let():
                return ir.updated(stmt, value=self.data(stmt.value))
            case ir.If():
                stmt = ir.updated(stmt, condition=self.condition(stmt.condition))
            case ir.Block():
                axes = tuple(replace(a, binding=self.index(a.binding)) for a in stmt.axes)
                axes = stmt.axes if axes == stmt.axes else axes
                stmt = ir.updated(stmt, axes=axes, guard=self.condition(stmt.guard))
            case ir.For() | ir.Handoff() | ir.BulkCopy():
                stmt = ir.map_own_exprs(stmt, self.index)
            case ir.IntrinsicCall():
                tiles = (replace(t, origin=tuple(map(self.index, t.origin))) for t in stmt.tiles)
                return replace(stmt, tiles=tuple(tiles))
        self.enter(stmt)
        return ir.map_children(stmt, self.body)
