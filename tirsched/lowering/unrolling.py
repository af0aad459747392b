"""The limit on how much code unrolling may make."""

from __future__ import annotations

from tirsched import ir
from tirsched.errors import ScheduleError

MAX_UNROLLED_STATEMENTS = 16384


def require_modest_unrolling(body: ir.Body) -> None:
    for stmt in body:
        if isinstance(stmt, ir.For) and stmt.kind == "unrolled" and ir.constant_value(stmt.extent):
            _check_expansion(stmt)
        else:
            require_modest_unrolling(ir.children(stmt))


def _check_expansion(loop: ir.For) -> None:
    total = 0
    pending: list[tuple[ir.Stmt, int]] = [(loop, 1)]
    while pending:
        stmt, copies = pending.pop()
        if isinstance(stmt, ir.For) and stmt.kind == "unrolled":
            copies *= max(ir.constant_value(stmt.extent) or 1, 1)
        pending.extend((child, copies) for child in ir.children(stmt))
        total += 0 if ir.children(stmt) else copies
    if total > MAX_UNROLLED_STATEMENTS:
        raise ScheduleError(
            f"unrolling {loop.var.name} would make {total} statements, and the limit is "
            f"{MAX_UNROLLED_STATEMENTS}: split the loop and unroll the inner part"
        )
