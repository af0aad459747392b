"""Calls the C or CUDA function that a record brings. docs/intrinsics.md lists its arguments."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tirsched import ir
from tirsched.codegen import nodes
from tirsched.codegen.instructions.lanes import lane_cell
from tirsched.codegen.nodes import Node
from tirsched.hardware import descriptors
from tirsched.hardware.expansion import cell
from tirsched.hardware.layouts import LaneTable
from tirsched.hardware.operands import Operand
from tirsched.hardware.record import Intrinsic
from tirsched.ir import layout

if TYPE_CHECKING:
    from tirsched.codegen.emitter import Emitter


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
        yield emitter.address(tile.buffer, tile.origin, tile.offset)
    elif needs.descriptor:
        yield _descriptor(emitter, tile, needs.descriptor)
    elif isinstance(needs.lane_address, LaneTable):
        yield emitter.address(tile.buffer, cell(tile, lane_cell(emitter, needs.lane_address, 0)))
    else:
        yield emitter.address(tile.buffer, tile.origin, tile.offset)
        for dim in _open_dimensions(operand, tile):
            if dim is None:
                yield nodes.integer(0, "int64")
            else:
                stride = layout.strides(tile.buffer)[dim]
                yield emitter.evaluate(stride).cast_node("int64")


def _descriptor(emitter: Emitter, tile: ir.Tile, major: str) -> Node:
    chunks, *constants = descriptors.fields(tile, major)
    emitter.helper(descriptors.SOURCE)
    start = emitter.address(tile.buffer, (ir.integer(0),) * len(tile.origin))
    distance = emitter.evaluate(chunks).cast_node("uint32")
    words = (nodes.integer(word, "uint32") for word in constants)
    return nodes.call(descriptors.FUNCTION, start, distance, *words, result="uint64")


def _open_dimensions(operand: ir.Buffer, tile: ir.Tile) -> list[int | None]:
    """The buffer's dimensions whose strides the meaning does not fix."""
    if not operand.strides:
        return list(tile.dims[:-1])
    return [dim for dim, s in zip(tile.dims, operand.strides) if not isinstance(s, ir.Const)]
