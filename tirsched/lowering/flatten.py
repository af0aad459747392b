"""From blocks to plain statements and intrinsic calls."""

from __future__ import annotations

from dataclasses import replace

from tirsched import ir
from tirsched.analysis import block_body
from tirsched.errors import ScheduleError
from tirsched.polyhedra import Simplifier


def with_calls(program: ir.Program) -> ir.Body:
    """Each tensorized block's body becomes a call. Steps since `tensorize` may have spoilt it."""
    known = Simplifier(program, keep_unit_loops=False)

    def visit(body: ir.Body) -> ir.Body:
        return tuple(map(call, body))

    def call(stmt: ir.Stmt) -> ir.Stmt:
        known.enter(stmt)
        if not isinstance(stmt, ir.Block) or not stmt.intrinsic:
            return ir.map_children(stmt, visit)
        from tirsched import intrinsics

        ranges = {var: known.bounds(var) for var in known.env}
        try:
            found = intrinsics.match(intrinsics.lookup(stmt.intrinsic), stmt.body, ranges)
        except ScheduleError as error:
            raise ScheduleError(f'in block "{stmt.name}", {error}') from None
        found = replace(found, location=found.location or stmt.location)
        return replace(stmt, body=(found,), init=visit(stmt.init))

    return visit(program.body)


def without_blocks(body: ir.Body) -> ir.Body:
    def flatten(stmt: ir.Stmt) -> ir.Stmt | ir.Body:
        if not isinstance(stmt, ir.Block):
            return stmt
        lets = tuple(
            ir.Let(a.var, a.binding, stmt.location) for a in stmt.axes if ir.loads(a.binding)
        )
        values = {axis.var: axis.binding for axis in stmt.axes if not ir.loads(axis.binding)}
        inner = lets + ir.substitute(block_body(stmt), values)
        return inner if stmt.guard == ir.TRUE else ir.If(stmt.guard, inner, (), stmt.location)

    return ir.map_stmts(body, flatten)


def from_zero(body: ir.Body) -> ir.Body:
    """Shifts the loops that will become thread indices or lanes."""

    def shift(stmt: ir.Stmt) -> ir.Stmt:
        if not isinstance(stmt, ir.For) or stmt.kind not in ("bound", "vectorized"):
            return stmt
        if ir.constant_value(stmt.start) == 0:
            return stmt
        if ir.loads(stmt.start):
            if stmt.thread:
                raise ScheduleError(f"bound loop {stmt.var.name} has a start that depends on data")
            return replace(stmt, kind="serial")
        inner = ir.substitute(stmt.body, {stmt.var: ir.index_op("+", stmt.var, stmt.start)})
        return replace(stmt, start=ir.as_type(0, stmt.var.dtype), body=inner)

    return ir.map_stmts(body, shift)
