"""Which loop nests the lanes of a fragment share out, and which scratch goes with them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tirsched import ir


def is_lane_nest(stmt: ir.Stmt, lane: ir.Var | None = None) -> bool:
    """Whether a statement touches a fragment, and leaves it open which lane does what.

    `lane` is the variable of threadIdx.x, once that is no longer a loop's.
    """
    if isinstance(stmt, ir.Let) or not all(_is_plain(inner, lane) for inner in ir.walk(stmt)):
        return False
    return any(buffer.is_fragment for buffer in ir.touched_buffers(stmt))


def _is_plain(stmt: ir.Stmt, lane: ir.Var | None) -> bool:
    if not isinstance(stmt, ir.Store | ir.Let | ir.Allocate | ir.If | ir.For):
        return False
    if getattr(stmt, "is_async", False) or getattr(stmt, "thread", None) in ir.LAUNCH_ORDER:
        return False
    return lane is None or lane not in ir.variables(*ir.expressions(stmt))


def lane_nests(body: ir.Body, lane: ir.Var | None = None, above: ir.Body = ()) -> Iterator[ir.Body]:
    """The paths to the outermost ones."""
    for stmt in body:
        if is_lane_nest(stmt, lane):
            yield (*above, stmt)
        else:
            yield from lane_nests(ir.children(stmt), lane, (*above, stmt))


def with_warp_scratch(body: ir.Body) -> ir.Body:
    """Moves the local buffers of lane nests to scope "warp", so that each lane keeps only a share.

    A buffer stays if the schedule already says what each thread does with it.
    """
    pinned: set[ir.Buffer] = set()
    for stmt in ir.walk(*body):
        is_by_thread = isinstance(stmt, ir.For) and stmt.thread == "threadIdx.x"
        if is_by_thread or isinstance(stmt, ir.IntrinsicCall | ir.ThreadReduce):
            pinned.update(ir.touched_buffers(stmt))
    allocated = {stmt.buffer for stmt in ir.walk(*body) if isinstance(stmt, ir.Allocate)}
    movable = {buffer for buffer in allocated - pinned if buffer.scope == "local"}
    while movable:
        touched = ir.touched_buffers(*(path[-1] for path in lane_nests(body)))
        if not (moved := [buffer for buffer in touched if buffer in movable]):
            break
        for buffer in moved:
            body = ir.replace_buffer(body, buffer, replace(buffer, scope="warp"))
    return body
