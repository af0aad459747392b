"""Loops of symbolic extents that were fused and then split.

Their indices are not affine. But if the pieces count through the fused index in order, and nothing
runs past its end, they visit the same iterations as the fused loop, which `scope` can take apart.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis.delinearise import Merged
from tirsched.analysis.scope import Scope, enter_merged, is_product_of_symbols
from tirsched.polyhedra import NotAffine


class Unsplit(NamedTuple):
    scope: Scope
    loops: list[ir.For]  # the pieces that are loops
    body: ir.Body


def unsplit(scope: Scope, stmt: ir.For | ir.Launch) -> Unsplit | None:
    axes = stmt.axes if isinstance(stmt, ir.Launch) else ()
    if isinstance(stmt, ir.Launch) and not all(map(_is_solitary, ir.walk(*stmt.body))):
        return None
    loops: list[ir.For] = []
    body = stmt.body if isinstance(stmt, ir.Launch) else (stmt,)
    pieces: list[tuple[ir.Var, ir.Expr]] = [(axis.var, axis.extent) for axis in axes]
    while True:
        thread = axes[0].thread if axes else None
        if len(pieces) > 1 and (inside := _merged(scope, pieces, body, thread)):
            return Unsplit(inside, loops, body)
        match body:
            case (ir.For(start=ir.Const(value=0)) as loop,) if not pieces or _may_lead(
                pieces[0][1]
            ):
                loops, body = [*loops, loop], loop.body
                pieces.append((loop.var, loop.extent))
            case _:
                return None


def _may_lead(extent: ir.Expr) -> bool:
    return len(ir.variables(extent)) > 0 and not ir.loads(extent)


def _is_solitary(stmt: ir.Stmt) -> bool:
    """Threads that never work together can be taken for blocks of one thread."""
    if isinstance(stmt, ir.Allocate):
        return stmt.buffer.scope == "local"
    return isinstance(stmt, ir.For | ir.If | ir.Let | ir.Store)


def _merged(
    scope: Scope, pieces: Sequence[tuple[ir.Var, ir.Expr]], body: ir.Body, thread: str | None
) -> Scope | None:
    (_, count), extents = pieces[0], [ir.constant_value(extent) or 0 for _, extent in pieces[1:]]
    if min(extents) < 1:
        return None
    try:
        whole = next((e for e in ir.subexpressions(count) if is_product_of_symbols(scope, e)), None)
        size = math.prod(extents)
        needed = whole and ir.index_op("//", ir.index_op("+", whole, size - 1), size)
        if not whole or not needed or scope.cases(count) != scope.cases(needed):
            return None
    except NotAffine:
        return None
    env = {var: poly.everywhere(poly.Dim(var.name, 0, poly.INFINITY).value) for var, _ in pieces}
    # Lowering drops a piece of one iteration from the indices.
    env.update(
        (var, poly.everywhere(poly.ZERO)) for (var, _), n in zip(pieces[1:], extents) if n == 1
    )
    fused, index = ir.Var(pieces[0][0].name, whole.dtype), ir.as_type(pieces[0][0], whole.dtype)
    for var, extent in pieces[1:]:
        index = ir.index_op("+", ir.index_op("*", index, extent), var)
    values: dict[ir.Var, ir.Expr] = {pieces[0][0]: ir.index_op("//", fused, size)}
    for (var, _), radix in zip(pieces[1:], extents):
        size //= radix
        values[var] = ir.digit(fused, size, radix, 1)
    merged = Merged(fused, whole, env, poly.to_cases(index, env), values)
    inside = enter_merged(
        replace(scope, merged=(*scope.merged, merged)), index, pieces[-1][0], thread
    )
    return inside if _stops_at_the_end(inside, body) else None


def _stops_at_the_end(scope: Scope, body: ir.Body) -> bool:
    def stops(stmt: ir.Stmt) -> bool:
        guard = stmt.guard if isinstance(stmt, ir.Block) else getattr(stmt, "condition", None)
        if guard and not getattr(stmt, "otherwise", ()):
            tests = ir.conjuncts(guard)
            early = tests[: next((n for n, test in enumerate(tests) if ir.loads(test)), None)]
            if any(map(scope.is_within_merged, early)):
                return True
        is_idle = isinstance(stmt, ir.For | ir.If | ir.Block | ir.Allocate)
        return (
            is_idle and not ir.loads(*ir.expressions(stmt)) and all(map(stops, ir.children(stmt)))
        )

    return all(map(stops, body))
