"""From blocks to plain statements and intrinsic calls."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from tirsched import ir
from tirsched.errors import ScheduleError
from tirsched.primitives.matching.tensorized import matched_calls


def with_calls(program: ir.Program) -> ir.Body:
    """Each tensorized block's body becomes a call, which the final check expands and proves."""
    calls = {block.identity: call for block, call in matched_calls(program, set())}

    def visit(stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.Block) and (call := calls.get(stmt.identity)):
            return replace(stmt, body=(replace(call, location=call.location or stmt.location),))
        return stmt

    return ir.map_stmts(program.body, visit)


def from_zero(body: ir.Body) -> ir.Body:
    """Shifts the loops that will become thread indices or lanes."""

    @cache
    def rule() -> ir.IntegerRule:
        """Seldom needed."""
        told = ir.IntegerRule()
        told.body(body)
        return told

    def shift(stmt: ir.Stmt) -> ir.Stmt:
        if not isinstance(stmt, ir.For) or stmt.kind not in ("bound", "vectorized"):
            return stmt
        if ir.constant_value(stmt.start) == 0:
            return stmt
        if rule().is_from_memory(stmt.start):
            if stmt.thread:
                raise ScheduleError(f"bound loop {stmt.var.name} has a start that depends on data")
            return replace(stmt, kind="serial")
        inner = ir.substitute(stmt.body, {stmt.var: ir.index_op("+", stmt.var, stmt.start)})
        return replace(stmt, start=ir.as_type(0, stmt.var.dtype), body=inner)

    return ir.map_stmts(body, shift)
