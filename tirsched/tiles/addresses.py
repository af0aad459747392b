"""A scope's indices and sizes as polynomials, since a stride times an index is not affine."""

from __future__ import annotations

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis import Product, Scope
from tirsched.polyhedra import Affine, NotAffine, Polynomial


def from_affine(form: Affine, scope: Scope) -> Polynomial:
    """`form`, with its products of sizes multiplied out."""
    products = [atom for atom in form.terms if isinstance(atom, Product)]
    values = {p: from_size(p.expr, scope) for p in products if _is_ring_operation(p.expr)}
    return Polynomial.of(form).substitute(dict(values.items()))


def from_size(expr: ir.Expr, scope: Scope) -> Polynomial:
    """An extent or a stride. Raises NotAffine."""
    if _is_ring_operation(expr):
        if (value := poly.exactly(expr, lambda operand: from_size(operand, scope))) is None:
            raise NotAffine
        return value
    cases = scope.cases(expr)
    if len(cases) != 1:
        raise NotAffine
    return from_affine(cases[0][1], scope)


def to_size(value: Polynomial, scope: Scope) -> ir.Expr:
    return value.expression(lambda atom: scope.expression(Affine({atom: 1}, 0)))


def _is_ring_operation(expr: ir.Expr) -> bool:
    return isinstance(expr, ir.Binary) and expr.op in ("+", "-", "*")
