"""Turns a fragment buffer, a logical array of a whole warp, into each lane's registers.

The registers are a local array with a row for each fragment. It stays out of memory as long as
every row number is a constant once loops are unrolled.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tirsched import ir
from tirsched.codegen.nodes import Node
from tirsched.errors import ScheduleError
from tirsched.hardware.contracts import tile_extents
from tirsched.hardware.layouts import OPAQUE_BYTES, LaneTable
from tirsched.hardware.registry import lookup
from tirsched.ir.layout import constant_cells

if TYPE_CHECKING:
    from tirsched.codegen.emitter import Emitter

_REGISTER_ALIGNMENT = 16


@dataclass(frozen=True)
class Registers:
    array: ir.Buffer  # [fragment, element]
    extents: tuple[int, ...]  # of one fragment, along each dimension of the logical buffer
    counts: tuple[int, ...]  # of fragments, likewise

    def element(self, tile: ir.Tile, element: ir.Expr | int) -> ir.Load:
        """One of the lane's elements of the fragment at the tile's origin."""
        row: ir.Expr = ir.integer(0)
        for origin, extent, count in zip(tile.origin, self.extents, self.counts):
            if count > 1:
                position = ir.index_op("//", origin, extent)
                row = ir.index_op("+", ir.index_op("*", row, count), position)
        return ir.Load(self.array, (row, ir.index_op("+", element, 0)))


def allocate_fragment(emitter: Emitter, buffer: ir.Buffer, launch: ir.Launch) -> list[Node]:
    """Declares the registers. The calls agree about them, so any one of them says how many."""
    calls = (stmt for stmt in ir.walk(*launch.body) if isinstance(stmt, ir.IntrinsicCall))
    call = next((c for c in calls if any(tile.buffer is buffer for tile in c.tiles)), None)
    if call is None:
        return []
    intrinsic = lookup(call.intrinsic)
    uses = zip(intrinsic.meaning.buffers, call.tiles)
    operand, tile = next(use for use in uses if use[1].buffer is buffer)
    extents, layout = tile_extents(operand, tile), intrinsic.operands[operand.name].layout
    counts = _counts(buffer, extents)
    dtype, elements = "uint32", OPAQUE_BYTES // 4
    if isinstance(layout, LaneTable):
        dtype, elements = buffer.dtype, layout.elements
    shape = ir.integer(math.prod(counts)), ir.integer(elements)
    array = ir.Buffer(buffer.name, shape, dtype, "local", alignment=_REGISTER_ALIGNMENT)
    emitter.fragments[buffer] = Registers(array, extents, counts)
    return emitter.declare(array)


def unpack(emitter: Emitter, stmt: ir.Unpack) -> ir.Body:
    """Moves between registers, which vanish once the loops are unrolled."""
    registers = emitter.fragments.get(stmt.source)
    if registers is None:
        return ()  # no call has written the fragment
    *numbers, element = indices = tuple(ir.Var("part") for _ in stmt.target.shape)
    origin = tuple(ir.index_op("*", n, size) for n, size in zip(numbers, registers.extents))
    source = registers.element(ir.Tile(stmt.source, origin, stmt.dims), element)
    nest: ir.Stmt = ir.Store(stmt.target, indices, source)
    for var, extent in zip(indices[::-1], stmt.target.shape[::-1]):
        nest = ir.For(var, ir.integer(0), extent, (nest,), "unrolled")
    return (nest,)


def _counts(buffer: ir.Buffer, extents: tuple[int, ...]) -> tuple[int, ...]:
    shape = [size for size in map(ir.constant_value, buffer.shape) if size is not None]
    if len(shape) < len(buffer.shape):
        raise ScheduleError(
            f"{buffer.name} is held in registers, so needs a fixed size; move it under the loops "
            "of symbolic extent with compute_at"
        )
    return tuple(-(-size // extent) for size, extent in zip(shape, extents))


def unroll_fragment_loops(body: ir.Body) -> ir.Body:
    """Marks the loops that choose among fragments, or among their unpacked elements, as unrolled.

    A loop that is longer than there are fragments, such as one that alternates between two, stays
    as it is.
    """
    choices: dict[ir.Var, int] = {}  # the most fragments that a variable helps to choose among

    def note(exprs: Sequence[ir.Expr], count: int) -> None:
        for var in ir.variables(*exprs):
            choices[var] = max(choices.get(var, 0), count)

    unpacked = {stmt.target for stmt in ir.walk(*body) if isinstance(stmt, ir.Unpack)}
    for stmt in reversed(list(ir.walk(*body))):
        for load in ir.loads(*ir.expressions(stmt)) if unpacked else ():
            if load.buffer in unpacked:
                note(load.indices, constant_cells(load.buffer) or 0)
        if isinstance(stmt, ir.Let):
            note([stmt.value], choices.get(stmt.var, 0))
        elif isinstance(stmt, ir.IntrinsicCall):
            for operand, tile in zip(lookup(stmt.intrinsic).meaning.buffers, stmt.tiles):
                if tile.buffer.is_fragment:
                    note(tile.origin, math.prod(_counts(tile.buffer, tile_extents(operand, tile))))

    def mark(stmt: ir.Stmt) -> ir.Stmt:
        if not isinstance(stmt, ir.For) or stmt.kind != "serial":
            return stmt
        is_short = 1 < (ir.constant_value(stmt.extent) or 0) <= choices.get(stmt.var, 0)
        return replace(stmt, kind="unrolled") if is_short else stmt

    return ir.map_stmts(body, mark) if choices else body
