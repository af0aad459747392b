"""Where a buffer's cells lie in memory."""

from __future__ import annotations

from tirsched.ir import dtypes
from tirsched.ir.build import constant_value, index_op, integer
from tirsched.ir.expr import Buffer, Expr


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
    return max(buffer.alignment, dtypes.itemsize(buffer.dtype))


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
