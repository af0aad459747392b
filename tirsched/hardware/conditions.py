"""The clauses of a contract, and the conditions that they are made of. Bulk copies use them too."""

from __future__ import annotations

from dataclasses import dataclass

from tirsched import ir
from tirsched.ir import layout
from tirsched.polyhedra import divides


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


def equal(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    if isinstance(a, ir.Const) and isinstance(b, ir.Const):
        return truth(a.value == b.value)
    return ir.TRUE if a == b else ir.index_op("==", a, b)


def truth(holds: bool) -> ir.Expr:
    return ir.TRUE if holds else ir.FALSE
