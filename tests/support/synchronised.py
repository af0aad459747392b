"""Adds what a hand-made placed program leaves out of its synchronisation and shared memory."""

from dataclasses import replace

from tirsched import ir
from tirsched.hardware import shared_memory
from tirsched.ir import layout
from tirsched.lowering import queues
from tirsched.lowering.register_shares import with_register_shares
from tirsched.lowering.staging import queue_of
from tirsched.lowering.warp_reductions import with_warp_reductions


def synchronised(program, target=None):
    def visit(stmt):
        return _laid_out(fenced(stmt)) if isinstance(stmt, ir.Launch) else stmt

    body = ir.map_stmts(program.body, _with_barriers_around_reductions)
    body = with_warp_reductions(replace(program, body=body)).body
    body = ir.map_stmts(ir.map_stmts(body, _with_barrier_after_publishing), visit)
    return replace(program, body=with_register_shares(queues.without_idle_queues(body), target))


def fenced(launch):
    """A proxy fence before each barrier and release, and wgmma's fences."""
    if not any(isinstance(s, ir.BulkCopy) or queue_of(s) == "mma" for s in ir.walk(launch)):
        return launch

    def visit(stmt):
        tells = isinstance(stmt, ir.Barrier) or getattr(stmt, "action", None) == "release"
        return (ir.Fence("global"), stmt) if tells else stmt

    body = queues.with_mma_fences(ir.map_stmts(launch.body, visit))
    if any(queue_of(stmt) == "store" for stmt in ir.walk(launch)):
        body = *body, ir.Commit("store"), ir.Wait("store", 0, writes=True)
    return replace(launch, body=body)


def _with_barriers_around_reductions(stmt):
    is_whole = isinstance(stmt, ir.ThreadReduce) and not stmt.segment
    return (ir.Barrier(), stmt) if is_whole else stmt


def _with_barrier_after_publishing(stmt):
    match stmt:
        case ir.If(body=(ir.Store(buffer=target),)) if target.name.endswith("_segments"):
            return stmt, ir.Barrier()
    return stmt


def _laid_out(launch):
    """Whatever has no place in shared memory goes after the rest."""
    offsets, end = {}, shared_memory.pool_bytes(launch)
    for tenant in shared_memory.tenants(launch):
        if tenant not in shared_memory.spans(launch):
            offsets[tenant] = layout.round_up(end, shared_memory.alignment(tenant))
            end = offsets[tenant] + shared_memory.size(tenant)

    def place(stmt):
        is_new = isinstance(stmt, ir.Allocate) and stmt.buffer in offsets
        return replace(stmt, pool_offset=offsets[stmt.buffer]) if is_new else stmt

    rings = tuple(item for item in offsets.items() if isinstance(item[0], ir.Ring))
    return replace(launch, body=ir.map_stmts(launch.body, place), rings=launch.rings + rings)
