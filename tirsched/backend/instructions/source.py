"""Calls the C or CUDA function that a record brings. docs/intrinsics.md lists its arguments."""

from __future__ import annotations

from collections.abc import Iterator

from tirsched import ir
from tirsched.backend import layout, nodes
from tirsched.backend.emitter import Emitter
from tirsched.backend.instructions.fragments import registers_of
from tirsched.backend.instructions.lanes import lane_cell
from tirsched.backend.nodes import Node
from tirsched.intrinsics import Intrinsic, Operand
from tirsched.intrinsics.expansion import cell
from tirsched.intrinsics.layouts import LaneTable


def call_function(emitter: Emitter, intrinsic: Intrinsic, call: ir.IntrinsicCall) -> Node:
    emitter.helper(intrinsic.implementation[emitter.target.kind])
    arguments = [
        argument
        for operand, tile in zip(intrinsic.meaning.buffers, call.tiles, strict=True)
        for argument in _arguments(emitter, operand, intrinsic.operands[operand.name], tile)
    ]
    return emitter.call(intrinsic.name, *arguments)


def _arguments(
    emitter: Emitter, operand: ir.Buffer, needs: Operand, tile: ir.Tile
) -> Iterator[Node]:
    if tile.buffer.is_fragment:
        first = registers_of(emitter, tile).element(tile, 0)
        yield emitter.address(first.buffer, first.indices)
    elif isinstance(needs.lane_address, LaneTable):
        yield emitter.address(tile.buffer, cell(tile, lane_cell(emitter, needs.lane_address, 0)))
    else:
        yield emitter.address(tile.buffer, tile.origin)
        for dim in _open_dimensions(operand, tile):
            if dim is None:
                yield nodes.integer(0, "int64")
            else:
                stride = layout.strides(tile.buffer)[dim]
                yield emitter.evaluate(stride, exact=True).cast_node("int64")


def _open_dimensions(operand: ir.Buffer, tile: ir.Tile) -> list[int | None]:
    """The buffer's dimensions whose strides the meaning does not fix."""
    if not operand.strides:
        return list(tile.dims[:-1])
    return [dim for dim, s in zip(tile.dims, operand.strides) if not isinstance(s, ir.Const)]
