"""Calls the C or CUDA function that a record brings. docs/intrinsics.md lists its arguments."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tirsched import ir
from tirsched.codegen import nodes
from tirsched.codegen.instructions.lanes import lane_cell
from tirsched.codegen.nodes import Node
from tirsched.hardware.expansion import cell
from tirsched.hardware.layouts import LaneTable
from tirsched.hardware.operands import Operand
from tirsched.hardware.record import Intrinsic
from tirsched.ir import index_op, layout

if TYPE_CHECKING:
    from tirsched.codegen.emitter import Emitter

# The address takes 14 bits, in units of 16 bytes, and no tile lies beyond them.
_DESCRIPTOR = """\
__device__ __forceinline__ unsigned long long tirsched_descriptor(
    const void* buffer, unsigned chunks, unsigned low, unsigned high) {
  unsigned start = static_cast<unsigned>(__cvta_generic_to_shared(buffer)) >> 4 & 0x3FFF;
  return static_cast<unsigned long long>(high) << 32 | (start + low + chunks);
}
"""
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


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
        first = emitter.fragments[tile.buffer].element(tile, 0)
        yield emitter.address(first.buffer, first.indices)
    elif needs.descriptor:
        yield _descriptor(emitter, tile, needs.descriptor)
    elif isinstance(needs.lane_address, LaneTable):
        yield emitter.address(tile.buffer, cell(tile, lane_cell(emitter, needs.lane_address, 0)))
    else:
        yield emitter.address(tile.buffer, tile.origin)
        for dim in _open_dimensions(operand, tile):
            if dim is None:
                yield nodes.integer(0, "int64")
            else:
                stride = layout.strides(tile.buffer)[dim]
                yield emitter.evaluate(stride).cast_node("int64")


def _descriptor(emitter: Emitter, tile: ir.Tile, major: str) -> Node:
    """wgmma's name for a swizzled tile, with its address before the XOR in 16-byte chunks."""
    buffer, (*outer, row, column) = tile.buffer, tile.origin
    panel, across = layout.panel_cells(buffer), buffer.swizzle // 16
    chunk = panel // across
    panel_chunks = (ir.constant_value(buffer.shape[-2]) or 0) * across
    terms = [(x, index_op("//", step, chunk)) for x, step in zip(outer, layout.strides(buffer))]
    terms += [(index_op("//", column, panel), ir.integer(panel_chunks)), (row, ir.integer(across))]
    chunks = index_op("//", index_op("%", column, panel), chunk)
    for index, step in terms:
        chunks = index_op("+", index_op("*", index, step), chunks)
    # The "leading" offset leads to the next panel, and the other to the next eight rows.
    low = (panel_chunks if major == "mn-major" else 1) << 16
    high = _SWIZZLE_MODES[buffer.swizzle] << 30 | layout.SWIZZLE_ROWS * across
    emitter.helper(_DESCRIPTOR)
    start = emitter.address(buffer, (ir.integer(0),) * len(tile.origin))
    distance = emitter.evaluate(chunks).cast_node("uint32")
    words = (nodes.integer(word, "uint32") for word in (low, high))
    return nodes.call("tirsched_descriptor", start, distance, *words, result="uint64")


def _open_dimensions(operand: ir.Buffer, tile: ir.Tile) -> list[int | None]:
    """The buffer's dimensions whose strides the meaning does not fix."""
    if not operand.strides:
        return list(tile.dims[:-1])
    return [dim for dim, s in zip(tile.dims, operand.strides) if not isinstance(s, ir.Const)]
