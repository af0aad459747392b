"""Where a buffer's cells lie in memory."""

from __future__ import annotations

from tirsched import ir
from tirsched.ir import dtypes


def strides(buffer: ir.Buffer) -> tuple[ir.Expr, ...]:
    """In cells."""
    if buffer.strides is not None:
        return buffer.strides
    dense: list[ir.Expr] = [ir.integer(1)]
    for extent in reversed(buffer.shape[1:]):
        dense.append(ir.index_op("*", dense[-1], extent))
    return tuple(reversed(dense[: len(buffer.shape)]))


def cells(buffer: ir.Buffer) -> ir.Expr:
    """How many cells lie from the first to the last, in a buffer that is not empty."""
    total: ir.Expr = ir.integer(1)
    for extent, stride in zip(buffer.shape, strides(buffer)):
        total = ir.index_op("+", total, ir.index_op("*", ir.index_op("-", extent, 1), stride))
    return total


def constant_cells(buffer: ir.Buffer) -> int | None:
    """`cells` if it is a constant, and at least 1."""
    count = ir.constant_value(cells(buffer))
    return None if count is None else max(count, 1)


def alignment(buffer: ir.Buffer) -> int:
    return max(buffer.alignment, dtypes.itemsize(buffer.dtype))


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
