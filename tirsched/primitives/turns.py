"""The mark on products that warpgroups take turns to issue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tirsched import ir
from tirsched.errors import ScheduleError
from tirsched.hardware.registry import lookup
from tirsched.primitives import edit
from tirsched.primitives.edit import Proposal, Proposals

TAKES_TURNS = "takes_turns"


def alternate(program: ir.Program, loop: ir.For, blocks: Sequence[ir.Block]) -> Proposals:
    if loop.thread != "threadIdx.y" or ir.constant_value(loop.extent) not in (2, 3):
        raise ScheduleError(
            f"loop {loop.var.name} must be bound to threadIdx.y, over two or three warpgroups"
        )
    if not blocks:
        raise ScheduleError("give the blocks whose products take turns")
    for block in blocks:
        if block not in ir.walk(loop):
            raise ScheduleError(f'block "{block.name}" is not under loop {loop.var.name}')
        names = (inner.intrinsic for inner in edit.only(ir.Block, ir.walk(block)))
        if not any(name and lookup(name).asynchronous for name in names):
            raise ScheduleError(
                f'block "{block.name}" has no asynchronous product; tensorize it with wgmma first'
            )
    chosen = {block.identity for block in blocks}

    def mark(stmt: ir.Stmt) -> ir.Stmt:
        if not isinstance(stmt, ir.Block) or stmt.identity not in chosen:
            return stmt
        marks = {**dict(stmt.annotations), TAKES_TURNS: True}
        return replace(stmt, annotations=tuple(marks.items()))

    yield Proposal(replace(program, body=ir.map_stmts(program.body, mark)))
