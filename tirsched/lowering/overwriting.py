"""Lets the first of an unrolled run of products overwrite its accumulator, in place of a fill.

    zero(C)                        for k in unrolled:
    for k in unrolled:      ->         if k == 0: overwriting_product(A[k], B[k], C)
        product(A[k], B[k], C)         else: product(A[k], B[k], C)

The overwriting record's meaning holds both stores, so the last proof checks the result.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from tirsched import ir
from tirsched.errors import ScheduleError
from tirsched.hardware.builtin import wgmma
from tirsched.hardware.expansion import expand
from tirsched.hardware.record import Intrinsic
from tirsched.primitives.matching.match import match


class _Product(NamedTuple):
    call: ir.IntrinsicCall
    overwriting: Intrinsic
    tiles: list[ir.For]  # the loops around it that move its accumulator
    terms: list[ir.For]  # those that do not
    fixed: dict[ir.Var, ir.Expr]  # the variables of loops with one turn, which are neither

    @property
    def accumulator(self) -> ir.Buffer:
        return self.call.tiles[-1].buffer


def with_overwriting_products(body: ir.Body) -> ir.Body:
    result: list[ir.Stmt] = []
    for stmt in body:
        stmt = ir.map_children(stmt, with_overwriting_products)
        for product in list(_products(stmt)):
            earlier = (s for s in reversed(result) if product.accumulator in ir.touched_buffers(s))
            if (fill := next(earlier, None)) and (first := _merged(fill, product)):
                is_first = ir.all_of(ir.index_op("==", x.var, x.start) for x in product.terms)
                choice = ir.If(is_first, (first,), (product.call,)) if product.terms else first
                (stmt,) = ir.replace_stmt((stmt,), product.call, choice)
                result.remove(fill)
        result.append(stmt)
    return body if tuple(result) == body else tuple(result)


def _products(run: ir.Stmt, loops: tuple[ir.For, ...] = ()) -> Iterator[_Product]:
    """The calls that have an accumulator to themselves, and no serial loop over their terms."""
    if isinstance(run, ir.For) and (ir.constant_value(run.extent) or 0) > 0:
        for stmt in run.body:
            others = ir.touched_buffers(*(other for other in run.body if other is not stmt))
            yield from (p for p in _products(stmt, (*loops, run)) if p.accumulator not in others)
    elif isinstance(run, ir.IntrinsicCall) and (record := wgmma.overwriting(run.intrinsic)):
        fixed = {loop.var: loop.start for loop in loops if ir.constant_value(loop.extent) == 1}
        moving = set(ir.variables(*run.tiles[-1].origin)) - fixed.keys()
        tiles = [loop for loop in loops if loop.var in moving]
        terms = [loop for loop in loops if loop.var not in moving and loop.var not in fixed]
        if all(loop.kind == "unrolled" for loop in terms):
            yield _Product(run, record, tiles, terms, fixed)


def _merged(fill: ir.Stmt, product: _Product) -> ir.IntrinsicCall | None:
    """One call for both, if `fill` zeroes each of the product's tiles in one turn of its loops."""
    outer: list[ir.For] = []
    inner: ir.Body = (fill,)
    while len(outer) < len(product.tiles) and len(inner) == 1 and isinstance(inner[0], ir.For):
        loop, inner = inner[0], inner[0].body
        if ir.constant_value(loop.extent) == 1:
            inner = ir.substitute(inner, {loop.var: loop.start})
        else:
            outer.append(loop)
    if len(outer) < len(product.tiles) or not _has_a_dimension_for_each_loop(product):
        return None
    zeroing = ir.map_stmts(inner, lambda s: expand(s) if isinstance(s, ir.IntrinsicCall) else s)
    update = ir.substitute(expand(product.call), product.fixed)
    for order in itertools.permutations(product.tiles):
        if all((a.start, a.extent) == (b.start, b.extent) for a, b in zip(outer, order)):
            own = ir.substitute(zeroing, {a.var: b.var for a, b in zip(outer, order)})
            with suppress(ScheduleError):
                both = match(product.overwriting, (*own, *update), {})
                return replace(product.call, intrinsic=both.intrinsic, claims=both.claims)
    return None


def _has_a_dimension_for_each_loop(product: _Product) -> bool:
    """Then no two turns of those loops share a tile."""
    counters = {loop.var for loop in product.tiles}
    for index in product.call.tiles[-1].origin:
        used = counters.intersection(ir.variables(index))
        operations = {
            getattr(e, "op", None)
            for e in ir.subexpressions(index)
            if ir.operands(e) and used.intersection(ir.variables(e))
        }
        if len(used) > 1 or not operations <= {"+", "*"}:
            return False
    return True
