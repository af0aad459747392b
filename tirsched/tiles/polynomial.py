"""Addresses as polynomials, since a symbolic stride times an index is not affine.

A remainder is `a - b * (a // b)`, so the indices of a fused loop cancel in a dense buffer.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from tirsched import ir
from tirsched.analysis import Product, Scope
from tirsched.polyhedra import INFINITY, Affine, Dim, NotAffine
from tirsched.polyhedra.affine import Atom
from tirsched.polyhedra.caches import CACHES

Monomial = tuple[Atom, ...]
_MAX_TERMS = 256


class Division(Dim):
    """A quotient whose divisor is not constant."""

    __slots__ = ()


@dataclass(frozen=True)
class Polynomial:
    terms: tuple[tuple[Monomial, int], ...] = ()  # highest degree first

    @staticmethod
    def of(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
        summed: Counter[Monomial] = Counter()
        for monomial, k in terms:
            summed[tuple(sorted(monomial, key=lambda atom: atom.serial))] += k
        if len(summed) > _MAX_TERMS:
            raise NotAffine
        ranked = sorted(summed, key=lambda m: (-len(m), [atom.serial for atom in m]))
        return Polynomial(
            tuple((monomial, summed[monomial]) for monomial in ranked if summed[monomial])
        )

    def __add__(self, other: Polynomial) -> Polynomial:
        return Polynomial.of(self.terms + other.terms)

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + other * number(-1)

    def __mul__(self, other: Polynomial) -> Polynomial:
        return Polynomial.of((a + b, j * k) for a, j in self.terms for b, k in other.terms)

    def __floordiv__(self, other: Polynomial) -> Polynomial:
        return Polynomial.of([((_division(self, other),), 1)])

    def __mod__(self, other: Polynomial) -> Polynomial:
        return self - self // other * other

    @property
    def atoms(self) -> set[Atom]:
        return {atom for monomial, _ in self.terms for atom in monomial}

    def primitive(self) -> tuple[int, Polynomial]:
        """The greatest integer factor, with the leading sign, and what is left."""
        factor = math.gcd(*(k for _, k in self.terms)) * (1 if self.terms[0][1] > 0 else -1)
        return factor, Polynomial(tuple((monomial, k // factor) for monomial, k in self.terms))

    def expression(self, scope: Scope) -> ir.Expr:
        result: ir.Expr = ir.integer(0)
        for monomial, k in sorted(self.terms, key=lambda term: term[1] < 0):
            term: ir.Expr = ir.integer(1)
            for atom in monomial:
                term = ir.index_op("*", term, scope.expression(Affine({atom: 1}, 0)))
            result = ir.index_op("+" if k > 0 else "-", result, ir.index_op("*", term, abs(k)))
        return result


def number(value: int) -> Polynomial:
    return Polynomial.of([((), value)])


@CACHES.memo(1024)
def _division(numerator: Polynomial, divisor: Polynomial) -> Division:
    return Division("division", -INFINITY, INFINITY)


def from_affine(form: Affine, scope: Scope) -> Polynomial:
    result = number(form.constant)
    for atom, k in form.terms.items():
        if isinstance(atom, Product) and _is_ring_operation(atom.expr):
            result += from_size(atom.expr, scope) * number(k)
        else:
            result += Polynomial.of([((atom,), k)])
    return result


def from_size(expr: ir.Expr, scope: Scope) -> Polynomial:
    """An extent or a stride. Raises NotAffine."""
    if isinstance(expr, ir.Binary) and _is_ring_operation(expr):
        a, b = from_size(expr.a, scope), from_size(expr.b, scope)
        return a + b if expr.op == "+" else a - b if expr.op == "-" else a * b
    cases = scope.cases(expr)
    if len(cases) != 1:
        raise NotAffine
    return from_affine(cases[0][1], scope)


def _is_ring_operation(expr: ir.Expr) -> bool:
    return isinstance(expr, ir.Binary) and expr.op in ("+", "-", "*")
