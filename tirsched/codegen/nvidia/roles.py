"""Splits a specialized kernel between its producer and its consumers."""

from __future__ import annotations

from tirsched import ir


def producers_part(body: ir.Body) -> ir.Body:
    """The body of each `Producer`, with the loops, conditions and definitions that it needs."""
    kept: ir.Body = ()
    for stmt in reversed(body):
        if isinstance(stmt, ir.Producer):
            kept = ir.If(ir.TRUE, stmt.body), *kept  # still a scope
        elif isinstance(stmt, ir.For | ir.If):
            part = ir.map_children(stmt, producers_part)
            kept = (part, *kept) if ir.children(part) else kept
        elif _is_needed(stmt, kept):
            kept = stmt, *kept
    return kept


def _is_needed(stmt: ir.Stmt, later: ir.Body) -> bool:
    if isinstance(stmt, ir.Let):
        return any(stmt.var in ir.variables(*ir.expressions(s)) for s in ir.walk(*later))
    return bool(later) and isinstance(stmt, ir.Allocate) and stmt.buffer.is_shared


def consumers_part(body: ir.Body) -> ir.Body:
    return ir.map_stmts(body, lambda stmt: () if isinstance(stmt, ir.Producer) else stmt)
