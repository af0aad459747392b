"""Indices that take one number apart, such as `[x // 3, x % 3]`, make a simple offset."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.ir import layout


def rejoined(buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> ir.Load | None:
    """The cell in a flat view of its buffer, if that takes fewer divisions to find."""
    cells, divisions = layout.constant_cells(buffer), _divisions(*indices)
    if divisions < 2 or cells is None or buffer.swizzle:
        return None
    dims = {
        var: poly.Dim(var.name, -poly.INFINITY, poly.INFINITY) for var in ir.variables(*indices)
    }
    env = {var: poly.everywhere(dim.value) for var, dim in dims.items()}
    offset: ir.Expr = ir.integer(0)
    for index, stride in zip(indices, layout.strides(buffer)):
        offset = ir.index_op("+", offset, ir.index_op("*", index, stride))
    try:
        ((_, form),) = poly.to_cases(offset, env)
    except (poly.NotAffine, ValueError):
        return None
    simpler = poly.to_expr(form, {dim: var for var, dim in dims.items()})
    flat = replace(buffer, shape=(ir.integer(cells),), strides=None)
    return ir.Load(flat, (simpler,)) if _divisions(simpler) < divisions - 1 else None


def _divisions(*exprs: ir.Expr) -> int:
    return sum(isinstance(e, ir.Binary) and e.op in ("//", "%") for e in ir.subexpressions(*exprs))
