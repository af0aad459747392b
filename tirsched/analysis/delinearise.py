"""Delinearisation: restates indices of fused loops over the loops that were fused.

With symbolic extents, `f // m` and `f % m` are not affine in `f`. But if `f` ranges over `n * m`,

    f = outer * m + inner,  0 <= outer < n,  0 <= inner < m   =>   f // m = outer,  f % m = inner
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.polyhedra import Cases, NotAffine


class Fused(NamedTuple):
    """The two loops that stand for one whose extent is a product."""

    outer: ir.Var
    inner: ir.Var
    inner_extent: ir.Expr


@dataclass(frozen=True, eq=False)
class Merged:
    """The loops that a fused loop was split into, taken for that loop."""

    var: ir.Var
    extent: ir.Expr
    env: poly.Environment  # the pieces, as free variables
    index: Cases  # `var` in terms of those
    pieces: Mapping[ir.Var, ir.Expr]  # and the other way about

    def restated(self, expr: ir.Expr) -> ir.Expr:
        """`expr` in terms of `var`."""
        with suppress(NotAffine):
            if poly.to_cases(expr, self.env) == self.index:
                return ir.as_type(self.var, expr.dtype)
        if isinstance(expr, ir.Var) and expr in self.pieces:
            return ir.as_type(self.pieces[expr], expr.dtype)
        return ir.with_operands(expr, tuple(map(self.restated, ir.operands(expr))))


def delinearised(expr: ir.Expr, fused: Mapping[ir.Var, Fused], env: poly.Environment) -> ir.Expr:
    def digit(node: ir.Expr) -> ir.Expr:
        match node:
            case ir.Binary(op="//" | "%", a=ir.Var() as var) if var in fused:
                if _are_equal(node.b, fused[var].inner_extent, env):
                    return fused[var].outer if node.op == "//" else fused[var].inner
        return node

    for var, (outer, inner, extent) in fused.items():
        linear = ir.index_op("+", ir.index_op("*", outer, extent), inner)
        expr = ir.substitute_expr(ir.map_expr(expr, digit), {var: linear})
    return expr


def _are_equal(a: ir.Expr, b: ir.Expr, env: poly.Environment) -> bool:
    try:
        return a == b or poly.to_cases(a, env) == poly.to_cases(b, env)
    except NotAffine:
        return False
