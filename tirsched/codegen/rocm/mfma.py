"""Calls the matrix instruction that a record names."""

from __future__ import annotations

import math

from tvm import tirx

from tirsched import ir
from tirsched.codegen import nodes
from tirsched.codegen.emitter import Emitter
from tirsched.codegen.nodes import Node
from tirsched.hardware.builtin import mfma
from tirsched.hardware.operands import shape_of
from tirsched.hardware.registry import lookup


def is_instruction(call: ir.IntrinsicCall) -> bool:
    return "rocm" in lookup(call.intrinsic).implementation


def multiply(emitter: Emitter, call: ir.IntrinsicCall) -> Node:
    intrinsic = lookup(call.intrinsic)
    order = mfma.operand_order(intrinsic, emitter.target.arch)
    tiles, operands = [call.tiles[n] for n in order], intrinsic.meaning.buffers
    counts = [math.prod(shape_of(operands[n])) // intrinsic.lanes for n in order]
    a, b, c = (_vector(emitter, tile, count) for tile, count in zip(tiles, counts))
    if tiles[0].buffer.dtype == "int8":
        a, b = (tirx.reinterpret(f"int{8 * counts[0]}", bytes_) for bytes_ in (a, b))
    no_broadcasts = [nodes.integer(0)] * 3  # cbsz, abid and blgp
    accumulator = tiles[2].buffer
    result = tirx.call_llvm_intrin(
        nodes.vector_type(accumulator.dtype, counts[2]),
        intrinsic.implementation["rocm"],
        *(a, b, c, *no_broadcasts),
    )
    return tirx.BufferStore(emitter.buffer(accumulator), result, list(c.indices))


def _vector(emitter: Emitter, tile: ir.Tile, count: int) -> Node:
    """All of the lane's registers of one tile."""
    start = emitter.locate(tile.buffer, tile.origin, tile.offset).cast_node("int32")
    index = tirx.Ramp(start, nodes.integer(1), nodes.integer(count)) if count > 1 else start
    return tirx.BufferLoad(emitter.buffer(tile.buffer), [index])
