"""Finds a formula, over a statement's own loops, for a name that is known only to its reader."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from tirsched import polyhedra as poly
from tirsched.analysis import Point, Product, Statement
from tirsched.checker.values import Frame
from tirsched.polyhedra import Affine, Dim, Region


class Demand(NamedTuple):
    """Within `region`, the instance of `writer` that `frame` picks must have `name`."""

    writer: Statement
    region: Region
    frame: Frame
    name: Point

    def accepts(self, formula: Point) -> bool:
        return not poly.differing(self.region, self.frame.point(formula), self.name)


def formula_for(demand: Demand, dims: Sequence[Dim]) -> Point | None:
    """The simplest formula that meets a demand, since that is likeliest to meet all the others."""
    writer, frame = demand.writer, demand.frame
    assert writer.write
    cell = writer.write.indices[0][1]
    unused = [form for form in dict.fromkeys((*cell, *iterators(writer))) if form.terms]
    formula = []
    for entry, dim in zip(demand.name, dims):
        found = dim.value if dim.low == dim.high else None
        if not found and (found := next((f for f in unused if frame.form(f) == entry), None)):
            unused.remove(found)
        found = (
            found
            or _combination(demand, entry, cell)
            or _inverted(demand, entry, cell)
            or _combination(demand, entry, (*cell, *writer.point))
            or _inverted(demand, entry, writer.point)
        )
        if not found:
            return None
        formula.append(found)
    return tuple(formula)


def iterators(statement: Statement) -> list[Affine]:
    """The values of the block iterators and the loops around a statement, innermost first."""
    values = (cases[0][1] for cases in reversed([*statement.scope.env.values()]) if len(cases) == 1)
    return [value for value in values if not value.dims.isdisjoint(statement.dims)]


def parameters(statement: Statement) -> frozenset[Dim]:
    """The symbolic sizes and the integer scalars."""
    return frozenset(statement.scope.names).difference(statement.dims)


def _combination(demand: Demand, target: Affine, features: Sequence[Affine]) -> Affine | None:
    """Gaussian elimination, where a row pairs a form of the reader's with one of the writer's."""
    fixed = parameters(demand.writer)

    def pivot(form: Affine) -> Dim | poly.affine.Quotient | None:
        return next((atom for atom in form.terms if not atom.dims <= fixed), None)

    rows: list[tuple[Affine, Affine]] = []

    def reduced(theirs: Affine, mine: Affine) -> tuple[Affine, Affine, int]:
        scale = 1
        for row, meaning in rows:
            atom = pivot(row)
            assert atom
            ratio = Fraction(theirs.terms.get(atom, 0), row.terms[atom])
            theirs = theirs * ratio.denominator - row * ratio.numerator
            mine = mine * ratio.denominator - meaning * ratio.numerator
            scale *= ratio.denominator
        return theirs, mine, scale

    for feature in features:
        row, meaning, _ = reduced(demand.frame.form(feature), feature)
        if pivot(row):
            rows.append((row, meaning))
    rest, negated, scale = reduced(target, poly.ZERO)
    return None if pivot(rest) else (rest - negated) // scale


def _inverted(demand: Demand, target: Affine, features: Sequence[Affine]) -> Affine | None:
    """Solves for the reader's variables, as a fused layout needs."""
    stand_ins = [Dim("feature", *feature.bounds) for feature in features]
    system = demand.region.equating(demand.frame.point(tuple(features)), _values(stand_ins))
    known = parameters(demand.writer).union(stand_ins)
    unknowns = [d for d in poly.in_order(system.dims - known) if not isinstance(d, Product)]
    if any(math.isinf(dim.low) for dim in unknowns):  # an index that depends on data
        return None
    for _, values in poly.greatest(poly.EVERYWHERE, system, unknowns):
        solved = target.substitute(values)
        if solved.dims <= known:
            formula = solved.substitute(dict(zip(stand_ins, features)))
            if demand._replace(name=(target,)).accepts((formula,)):
                return formula
    return None


def solved(
    equations: Sequence[tuple[Point, Point]], unknowns: Sequence[Dim], known: frozenset[Dim]
) -> dict[Dim, Affine]:
    """The unknowns that equations fix in terms of `known`. Where they disagree, the first wins."""
    values: dict[Dim, Affine] = {}
    while True:
        count = len(values)
        for left, right in equations:
            gaps = [a - b.substitute(values) for a, b in zip(left, right)]
            gaps = [gap for gap in gaps if not gap.dims.isdisjoint(unknowns)]
            values |= {d: v for d, v in _fixed(gaps, known).items() if d in unknowns}
        if len(values) == count:
            return values


def _fixed(gaps: Sequence[Affine], known: frozenset[Dim]) -> dict[Dim, Affine]:
    """What makes every gap zero. Each known part stands as one variable, which keeps it whole."""
    unknowns = poly.in_order(frozenset().union(*(gap.dims for gap in gaps)) - known)
    parts = [gap.separate(unknowns) for gap in gaps]
    meanings = {Dim("known", -poly.INFINITY, poly.INFINITY): -rest for _, rest in parts}
    system = poly.EVERYWHERE.equating((part for part, _ in parts), _values([*meanings]))
    found = poly.fixed_values(system, unknowns) or {}
    return {dim: value.substitute(meanings) for dim, value in found.items()}


def _values(dims: Sequence[Dim]) -> Point:
    return tuple(dim.value for dim in dims)
