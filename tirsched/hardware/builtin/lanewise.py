"""Fills and copies of fragments with a known layout, in which each lane moves its own cells."""

from __future__ import annotations

import math

from tirsched.hardware.builtin import matrices
from tirsched.hardware.builtin.matrices import Layout, Matrix
from tirsched.hardware.operands import Operand
from tirsched.hardware.record import Intrinsic
from tirsched.ir import dtypes


def fragment(layout: Layout) -> Operand:
    return Operand(scope="warp", layout=layout)


def store_types(accumulator: str) -> list[str]:
    return ["float32", "float16", "bfloat16"] if accumulator == "float32" else [accumulator]


def fill(c: Matrix, layout: Layout, lanes: int, targets: tuple[str, ...], name: str) -> Intrinsic:
    operands = {"C": fragment(layout)}
    return Intrinsic(
        name, matrices.fill(c, c.shape), lanes=lanes, targets=targets, operands=operands
    )


def load(x: Matrix, layout: Layout, lanes: int, targets: tuple[str, ...], name: str) -> Intrinsic:
    operands = {"X": _memory(x, layout, lanes), "Y": fragment(layout)}
    meaning = matrices.copy(x, x, x.shape)
    return Intrinsic(name, meaning, lanes=lanes, targets=targets, operands=operands)


def store(
    c: Matrix, dtype: str, layout: Layout, lanes: int, targets: tuple[str, ...], name: str
) -> Intrinsic:
    y = c._replace(dtype=dtype)
    operands = {"X": fragment(layout), "Y": _memory(y, layout, lanes)}
    meaning = matrices.copy(c, y, c.shape)
    return Intrinsic(name, meaning, lanes=lanes, targets=targets, operands=operands)


def _memory(x: Matrix, layout: Layout, lanes: int) -> Operand:
    """Aligned so that a lane's neighbouring cells move as one vector."""
    run = 1
    while run < math.prod(x.shape) // lanes and tuple(layout(0, run)) == (0, run):
        run += 1
    size = run * dtypes.itemsize(x.dtype)
    return Operand(alignment=size, stride_alignment=size)
