"""Calls the matrix instruction that a record names."""

from __future__ import annotations

import math
from typing import NamedTuple

from tvm import tirx

from tirsched import ir
from tirsched.codegen import nodes
from tirsched.codegen.emitter import Emitter
from tirsched.codegen.nodes import Node
from tirsched.errors import ScheduleError
from tirsched.hardware.operands import shape_of
from tirsched.hardware.record import Intrinsic, scopes_of
from tirsched.hardware.registry import lookup

_PREFIX = "llvm.amdgcn.mfma."
_LANES = 64
_CDNA2, _CDNA3 = ("gfx90a",), ("gfx942",)


class Instruction(NamedTuple):
    """What each lane passes: elements of A and of B, and elements of the accumulator."""

    dtype: str
    depth: int
    accumulator: str
    results: int
    archs: tuple[str, ...] = _CDNA2 + _CDNA3


# LLVM ends the process on an instruction that the processor lacks, so only these are let through.
_INSTRUCTIONS = {
    "f32.16x16x16f16": Instruction("float16", 4, "float32", 4),
    "f32.32x32x8f16": Instruction("float16", 4, "float32", 16),
    "f32.16x16x16bf16.1k": Instruction("bfloat16", 4, "float32", 4),
    "f32.32x32x8bf16.1k": Instruction("bfloat16", 4, "float32", 16),
    "f32.16x16x4f32": Instruction("float32", 1, "float32", 4),
    "f32.32x32x2f32": Instruction("float32", 1, "float32", 16),
    "i32.16x16x16i8": Instruction("int8", 4, "int32", 4, _CDNA2),
    "i32.32x32x8i8": Instruction("int8", 4, "int32", 16, _CDNA2),
    "i32.16x16x32.i8": Instruction("int8", 8, "int32", 4, _CDNA3),
    "i32.32x32x16.i8": Instruction("int8", 8, "int32", 16, _CDNA3),
}


def is_instruction(call: ir.IntrinsicCall) -> bool:
    return "rocm" in lookup(call.intrinsic).implementation


def multiply(emitter: Emitter, call: ir.IntrinsicCall) -> Node:
    """A and B are the two operands that the meaning only reads, in the order of its parameters."""
    intrinsic = lookup(call.intrinsic)
    operands = sorted(intrinsic.meaning.buffers, key=lambda operand: operand in intrinsic.outputs)
    instruction = _instruction(intrinsic, operands, emitter.target.arch)
    tiles = dict(zip(intrinsic.meaning.buffers, call.tiles))
    counts = instruction.depth, instruction.depth, instruction.results
    a, b, c = (_vector(emitter, tiles[operand], n) for operand, n in zip(operands, counts))
    if instruction.dtype == "int8":
        a, b = (tirx.reinterpret(f"int{8 * instruction.depth}", bytes_) for bytes_ in (a, b))
    no_broadcasts = [nodes.integer(0)] * 3  # cbsz, abid and blgp
    result = tirx.call_llvm_intrin(
        nodes.vector_type(instruction.accumulator, instruction.results),
        intrinsic.implementation["rocm"],
        *(a, b, c, *no_broadcasts),
    )
    accumulator = emitter.fragments[tiles[operands[2]].buffer].array
    return tirx.BufferStore(emitter.buffer(accumulator), result, list(c.indices))


def _vector(emitter: Emitter, tile: ir.Tile, count: int) -> Node:
    """All of the lane's registers of one fragment."""
    first = emitter.fragments[tile.buffer].element(tile, 0)
    start = emitter.locate(first.buffer, first.indices).cast_node("int32")
    index = tirx.Ramp(start, nodes.integer(1), nodes.integer(count)) if count > 1 else start
    return tirx.BufferLoad(emitter.buffer(first.buffer), [index])


def _instruction(intrinsic: Intrinsic, operands: list[ir.Buffer], arch: str) -> Instruction:
    name = intrinsic.implementation["rocm"]
    known = {_PREFIX + key: found for key, found in _INSTRUCTIONS.items() if arch in found.archs}
    if name not in known:
        raise ScheduleError(
            f"{intrinsic.name} is implemented by {name!r}, but the choices on {arch} are "
            f"{', '.join(known)}"
        )
    dtype, depth, accumulator, results, _ = known[name]
    factor = (dtype, depth * _LANES, False, ("warp",))
    given = [
        (x.dtype, math.prod(shape_of(x)), x in intrinsic.outputs, scopes_of(intrinsic, x))
        for x in operands
    ]
    wanted = [factor, factor, (accumulator, results * _LANES, True, ("warp",))]
    has_tables = not any(isinstance(needs.layout, str) for needs in intrinsic.operands.values())
    if intrinsic.lanes != _LANES or given != wanted or not has_tables:
        raise ScheduleError(
            f"{intrinsic.name} does not fit {name}, which needs {_LANES} lanes and three operands "
            f"in scope 'warp', each with a layout function: two inputs of {depth * _LANES} {dtype} "
            f"cells, and an output of {results * _LANES} {accumulator} cells"
        )
    return known[name]
