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


def lane_nests(body: ir.Body) -> Iterator[ir.Body]:
    """The paths to the outermost ones."""

    def search(stmts: ir.Body, above: ir.Body, lane: ir.Var | None) -> Iterator[ir.Body]:
        for stmt in stmts:
            if is_lane_nest(stmt, lane):
                yield (*above, stmt)
            elif isinstance(stmt, ir.Launch):
                along_x = (axis.var for axis in stmt.axes if axis.thread == "threadIdx.x")
                yield from search(stmt.body, (*above, stmt), next(along_x, None))
            else:
                yield from search(ir.children(stmt), (*above, stmt), lane)

    if any(buffer.is_fragment for buffer in ir.touched_buffers(*body)):
        yield from search(body, (), None)


def unfused(stmt: ir.Stmt) -> ir.Stmt:
    """Splits a loop where its body divides its variable, since lanes share out each part apart."""
    if not isinstance(stmt, ir.For) or stmt.thread or ir.constant_value(stmt.start) != 0:
        return stmt
    var, extent = stmt.var, ir.constant_value(stmt.extent) or 0
    exprs = ir.subexpressions(*(x for inner in ir.walk(stmt) for x in ir.expressions(inner)))
    divided = (x for x in exprs if isinstance(x, ir.Binary) and x.op in ("//", "%") and x.a is var)
    divisors = (ir.constant_value(x.b) or 0 for x in divided)
    factor = next((n for n in divisors if 1 < n < extent and extent % n == 0), None)
    if not factor:
        return stmt
    high, low = (replace(var, name=f"{var.name}_{n}") for n in range(2))

    def restated(expr: ir.Expr) -> ir.Expr:
        match expr:
            case ir.Binary("//" | "%" as op, a, ir.Const(value=int(n))) if a is var:
                if n == factor:
                    return high if op == "//" else low
                if n % factor == 0 and op == "//":
                    return ir.index_op("//", high, n // factor)
        return expr

    whole = ir.index_op("+", ir.index_op("*", high, factor), low)
    body = ir.substitute(ir.map_exprs(stmt.body, restated), {var: whole})
    inner = replace(stmt, var=low, extent=ir.integer(factor, var.dtype), body=body)
    outer = ir.For(high, stmt.start, ir.integer(extent // factor, var.dtype), (unfused(inner),))
    return unfused(outer)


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
