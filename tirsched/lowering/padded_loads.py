"""Loop-invariant code motion for CUDA's padded loads.

nvcc merges the repeats of a plain load in an unrolled loop. It takes a padded one for a branch, so
each repeat costs two moves for every register.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tirsched import ir
from tirsched.hardware import vectors
from tirsched.hardware.target import Target
from tirsched.lowering.guards import has_sync
from tirsched.primitives import edit

_MOST_HELD = 32  # bytes, for one load


def hoisted(body: ir.Body, target: Target | None) -> ir.Body:
    """Leaves alone a loop in which threads may meet, since it may need a barrier."""
    written = {buffer for buffer in ir.written_buffers(*body) if buffer.scope != "local"}

    def visit(loop: ir.Stmt) -> ir.Stmt:
        if not isinstance(loop, ir.For) or not _count(loop):
            return loop
        paths = [path for path in ir.walk_paths(loop.body) if _is_invariant(path, loop, target)]
        if not paths or has_sync(loop) or not written.isdisjoint(ir.touched_buffers(loop)):
            return loop
        before: ir.Body = ()
        inner = loop.body
        for path in paths:
            ahead, copy = _in_two_steps(edit.only(ir.For, path))
            before += ahead
            inner = ir.replace_stmt(inner, path[-1], copy)
        # As one statement, the registers stay under their guard when it is split at a barrier.
        return ir.If(ir.TRUE, (*before, replace(loop, body=inner)))

    return ir.map_stmts(body, visit)


def _count(stmt: ir.Stmt) -> int:
    """The copies that a compiler makes of a loop's body, or 0."""
    match stmt:
        case ir.For(kind="unrolled" | "vectorized", start=ir.Const(value=0)):
            return ir.constant_value(stmt.extent) or 0
    return 0


def _is_invariant(path: ir.Body, loop: ir.For, target: Target | None) -> bool:
    """Whether a path ends in a padded load that is the same in each of the loop's iterations."""
    found = vectors.instruction_of(path[-1], target)
    if not found or found.form is not vectors.PADDED_LOAD or not all(map(_count, path)):
        return False
    inputs = *found.sources, *found.operands
    changing = {loop.var, *(let.var for let in edit.only(ir.Let, ir.walk(loop)))}
    return (
        changing.isdisjoint(ir.variables(*inputs))
        and set(ir.written_buffers(loop)).isdisjoint(load.buffer for load in ir.loads(*inputs))
        and math.prod(map(_count, path[:-1])) * found.size(found.target) <= _MOST_HELD
    )


def _in_two_steps(loops: list[ir.For]) -> tuple[ir.Body, ir.For]:
    """A nest's loads into new registers, and what copies from those in place of its vector."""
    vector = loops[-1]
    (store,) = edit.only(ir.Store, vector.body)
    shape, cell = tuple(loop.extent for loop in loops), tuple(loop.var for loop in loops)
    held = ir.Buffer(f"{store.buffer.name}_held", shape, store.buffer.dtype, "local")
    loads: ir.Body = (ir.Store(held, cell, store.value, store.location),)
    for loop in reversed(loops):
        loads = (replace(loop, body=loads),)
    copy = replace(vector, kind="unrolled", body=(replace(store, value=ir.Load(held, cell)),))
    return (ir.Allocate(held), *ir.fresh_copy(loads)), copy
