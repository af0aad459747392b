"""Where a buffer's cells lie in memory."""

from __future__ import annotations

from dataclasses import replace

from tirsched.ir import dtypes
from tirsched.ir.build import constant_value, index_op, integer
from tirsched.ir.expr import Buffer, Expr

SWIZZLES = (32, 64, 128)
SWIZZLE_ALIGNMENT = 1024  # bytes: every pattern repeats this often
SWIZZLE_ROWS = 8  # in one repeat of a pattern


def strides(buffer: Buffer) -> tuple[Expr, ...]:
    """In cells."""
    if buffer.strides is not None:
        return buffer.strides
    dense: list[Expr] = [integer(1)]
    for extent in reversed(buffer.shape[1:]):
        dense.append(index_op("*", dense[-1], extent))
    return tuple(reversed(dense[: len(buffer.shape)]))


def cells(buffer: Buffer) -> Expr:
    """How many cells lie from the first to the last, in a buffer that is not empty."""
    total: Expr = integer(1)
    for extent, stride in zip(buffer.shape, strides(buffer)):
        total = index_op("+", total, index_op("*", index_op("-", extent, 1), stride))
    return total


def constant_cells(buffer: Buffer) -> int | None:
    """`cells` if it is a constant, and at least 1."""
    count = constant_value(cells(buffer))
    return None if count is None else max(count, 1)


def size_in_bytes(buffer: Buffer) -> int | None:
    count = constant_cells(buffer)
    return count and count * dtypes.itemsize(buffer.dtype)


def alignment(buffer: Buffer) -> int:
    least = SWIZZLE_ALIGNMENT if buffer.swizzle else dtypes.itemsize(buffer.dtype)
    return max(buffer.alignment, least)


def panel_cells(buffer: Buffer) -> int:
    """The width of a swizzled buffer's panels."""
    return buffer.swizzle // dtypes.itemsize(buffer.dtype)


def fits_swizzle(buffer: Buffer) -> bool:
    """Whether a swizzled buffer is dense, and made of whole panels and whole repeats."""
    shape = [constant_value(extent) or 0 for extent in buffer.shape]
    if buffer.swizzle not in SWIZZLES or len(shape) < 2 or min(shape) < 1:
        return False
    dense = strides(replace(buffer, strides=None))
    return (
        list(map(constant_value, strides(buffer))) == list(map(constant_value, dense))
        and shape[-1] % panel_cells(buffer) == 0
        and shape[-2] % SWIZZLE_ROWS == 0
    )


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
