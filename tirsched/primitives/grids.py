"""The order in which thread blocks take tiles."""

from __future__ import annotations

from dataclasses import replace

from tirsched import ir
from tirsched.errors import ScheduleError
from tirsched.primitives import edit, loops
from tirsched.primitives.edit import Proposal, Proposals


def group(program: ir.Program, rows: ir.For, columns: ir.For, size: int) -> Proposals:
    """One loop that goes down `size` rows before it moves to the next column."""

    def current(*wanted: ir.For) -> list[ir.For]:
        found = {loop.var: loop for loop in edit.only(ir.For, ir.walk(*program.body))}
        return [found[loop.var] for loop in wanted]

    if rows.body != (columns,):
        raise ScheduleError(f"loop {columns.var.name} must be all that loop {rows.var.name} holds")
    program, parts = next(loops.split(program, rows, [None, size], False))
    assert isinstance(parts, list)
    band, row = parts
    program, _ = next(loops.reorder(program, current(columns, row)))
    yield from loops.fuse(program, current(band, columns, row))


def persist(program: ir.Program, loop: ir.For, blocks: int) -> Proposals:
    """Block `b` takes the iterations `b`, `b + blocks`, ..., for as long as there are any."""
    if blocks < 1:
        raise ScheduleError(f"the number of blocks must be positive, not {blocks}")
    if loop.thread not in (None, *ir.BLOCK_AXES):
        raise ScheduleError(f"loop {loop.var.name} is bound to {loop.thread}")
    blocks = min(blocks, max(ir.constant_value(loop.extent) or blocks, 1))
    block, turn = (ir.Var(f"{loop.var.name}_{part}", loop.var.dtype) for part in ("block", "turn"))
    left = ir.index_op("+", ir.index_op("-", loop.extent, block), blocks - 1)
    index = ir.index_op("+", ir.index_op("+", ir.index_op("*", turn, blocks), block), loop.start)
    body = ir.substitute(loop.body, {loop.var: index})
    inner = replace(
        edit.serial(turn, ir.index_op("//", left, blocks), body), annotations=loop.annotations
    )
    outer = edit.serial(block, blocks, (inner,))
    outer = replace(outer, kind="bound", thread=loop.thread or "blockIdx.x")
    new = edit.simplified(program, edit.path_to(program, loop)[:-1], outer)
    yield Proposal(edit.replaced(program, loop, *new), [outer, inner])
