"""The clauses of a contract, and the conditions that they are made of. Bulk copies use them too."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tirsched import ir
from tirsched.ir import layout


@dataclass(frozen=True)
class Clause:
    """One requirement. `text` completes the sentence "the intrinsic needs ..."."""

    name: str
    text: str
    condition: ir.Expr


def swizzled_alignment(buffer: ir.Buffer) -> int:
    return layout.SWIZZLE_ALIGNMENT if buffer.swizzle else 1


def swizzled_shape(buffer: ir.Buffer) -> Clause:
    text = (
        f"{buffer.name}, which is swizzled, to be dense, with a multiple of {layout.SWIZZLE_ROWS} "
        f"rows that are each a multiple of {buffer.swizzle} bytes"
    )
    return Clause("swizzle", text, truth(layout.fits_swizzle(buffer)))


def aligned(tile: ir.Tile, multiple: int) -> ir.Expr:
    """Whether the origin's offset is a multiple, in a form free of products of variables."""
    offset: ir.Expr = ir.integer(0)
    conditions = []
    for origin, step in zip(tile.origin, layout.strides(tile.buffer)):
        if (value := ir.constant_value(step)) is None:
            conditions.append(divides(multiple, ir.index_op("*", origin, step)))
        elif value % multiple:
            offset = ir.index_op("+", offset, ir.index_op("*", origin, value))
    return ir.all_of((*conditions, divides(multiple, offset)))


def divides(divisor: int, expr: ir.Expr) -> ir.Expr:
    value = ir.constant_value(expr)
    if divisor == 1 or value is not None:
        return truth((value or 0) % divisor == 0)
    if isinstance(expr, ir.Binary) and expr.op == "*":
        for factor, other in ((expr.a, expr.b), (expr.b, expr.a)):
            if (known := ir.constant_value(factor)) is not None:
                return divides(divisor // math.gcd(divisor, known), other)
        return ir.any_of(
            ir.all_of((divides(part, expr.a), divides(divisor // part, expr.b)))
            for part in range(1, divisor + 1)
            if divisor % part == 0
        )
    return ir.index_op("==", ir.index_op("%", expr, divisor), 0)


def equal(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    if isinstance(a, ir.Const) and isinstance(b, ir.Const):
        return truth(a.value == b.value)
    return ir.TRUE if a == b else ir.index_op("==", a, b)


def truth(holds: bool) -> ir.Expr:
    return ir.TRUE if holds else ir.FALSE
