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
    tiles, scalars = iter(call.tiles), iter(call.scalars)
    arguments: list[Node] = []
    for param in intrinsic.meaning.params:
        if isinstance(param, ir.Buffer):
            arguments += _arguments(emitter, param, intrinsic.operands[param.name], next(tiles))
        else:
            arguments.append(_scalar(emitter, next(scalars)))
    return emitter.call(intrinsic.name, *arguments)


def _scalar(emitter: Emitter, scalar: ir.Expr) -> Node:
    """Only 32 and 64 bits are passed, which every language lays out alike."""
    passed = scalar.dtype
    if ir.dtypes.bits(passed) < 32:
        passed = "float32" if ir.dtypes.is_float(passed) else "int32"
    value = emitter.convert(emitter.evaluate(scalar), scalar.dtype)
    return emitter.to_memory(emitter.convert(value, passed), passed)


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
