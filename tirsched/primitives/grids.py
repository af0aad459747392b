"""The order in which thread blocks take tiles."""

from __future__ import annotations

from dataclasses import replace

from tirsched import ir
from tirsched.errors import ScheduleError
from tirsched.primitives import edit, loops
from tirsched.primitives.edit import Proposal, Proposals

ORDERS = ("cyclic", "snake", "mirrored")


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


def persist(program: ir.Program, loop: ir.For, blocks: int, order: str) -> Proposals:
    """A bound loop over thread blocks, and in it a loop over each one's share of the iterations."""
    if order not in ORDERS:
        raise ScheduleError(f'the order is "cyclic", "snake" or "mirrored", not {order!r}')
    if blocks < 1:
        raise ScheduleError(f"the number of blocks must be positive, not {blocks}")
    if loop.thread not in (None, *ir.BLOCK_AXES):
        raise ScheduleError(f"loop {loop.var.name} is bound to {loop.thread}")
    blocks = min(blocks, max(ir.constant_value(loop.extent) or blocks, 1))
    block, turn = (ir.Var(f"{loop.var.name}_{part}", loop.var.dtype) for part in ("block", "turn"))
    turns, index = _dealt(loop.extent, blocks, order, block, turn)
    index = ir.index_op("+", index, loop.start)
    if order == "cyclic":
        body = ir.substitute(loop.body, {loop.var: index})
    else:  # a loop of one iteration keeps the two cases out of the indices, so proofs stay quick
        own = ir.Var(f"{loop.var.name}_taken", loop.var.dtype)
        body = (
            replace(edit.serial(own, 1, ir.substitute(loop.body, {loop.var: own})), start=index),
        )
    inner = replace(edit.serial(turn, turns, body), annotations=loop.annotations)
    outer = edit.serial(block, blocks, (inner,))
    outer = replace(outer, kind="bound", thread=loop.thread or "blockIdx.x")
    new = edit.simplified(program, edit.path_to(program, loop)[:-1], outer)
    yield Proposal(edit.replaced(program, loop, *new), [outer, inner])


def _dealt(
    count: ir.Expr, blocks: int, order: str, block: ir.Var, turn: ir.Var
) -> tuple[ir.Expr, ir.Expr]:
    """How many turns a block has, and which of `count` iterations it takes in a turn."""
    op = ir.index_op

    def terms(first: ir.Expr, stride: int, stop: ir.Expr) -> ir.Expr:
        """The length of `range(first, stop, stride)`."""
        return op("//", op("+", op("-", stop, first), stride - 1), stride)

    if order == "cyclic":
        return terms(block, blocks, count), op("+", op("*", turn, blocks), block)
    if order == "snake":
        start, opposite = op("*", turn, blocks), op("-", blocks - 1, block)
        even, odd = op("+", start, block), op("+", start, opposite)
        turns = (terms(first, 2 * blocks, count) for first in (block, op("+", opposite, blocks)))
    else:
        even = op("+", op("*", op("//", turn, 2), blocks), block)
        odd = op("-", op("-", count, 1), even)
        turns = (terms(block, blocks, op("//", n, 2)) for n in (op("+", count, 1), count))
    even, odd = (ir.as_type(index, turn.dtype) for index in (even, odd))
    return op("+", *turns), ir.Select(op("==", op("%", turn, 2), 0), even, odd)
