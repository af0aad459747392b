"""Loops of symbolic extents that were fused and then split.

Their indices are not affine. But with `f = sum(stride[k] * piece[k])`, the pieces visit the same
iterations in the same order as a loop over `f`, which `scope` can take apart, if

    stride[k] * extent[k] >= stride[k - 1], and the last stride is 1     (each f is reached)
    nothing runs where f is past the end,
      or where sum(stride[j] * piece[j] for j > k) >= stride[k]          (and only once)
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple, TypeAlias

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis.delinearise import Merged
from tirsched.analysis.scope import Scope, enter_merged, is_product_of_symbols
from tirsched.polyhedra import NotAffine

Pieces: TypeAlias = Sequence[tuple[ir.Var, ir.Expr]]  # each with its extent


class Unsplit(NamedTuple):
    scope: Scope
    loops: list[ir.For]  # the pieces that are loops
    guards: list[ir.If]  # between those; each holds in every iteration of the fused loop
    body: ir.Body


def unsplit(scope: Scope, stmt: ir.For | ir.Launch) -> Unsplit | None:
    axes = stmt.axes if isinstance(stmt, ir.Launch) else ()
    if isinstance(stmt, ir.Launch) and not all(map(_is_solitary, ir.walk(*stmt.body))):
        return None
    loops: list[ir.For] = []
    guards: list[ir.If] = []
    body = stmt.body if isinstance(stmt, ir.Launch) else (stmt,)
    pieces: list[tuple[ir.Var, ir.Expr]] = [(axis.var, axis.extent) for axis in axes]
    while True:
        thread = axes[0].thread if axes else None
        if len(pieces) > 1 and (inside := _merged(scope, pieces, guards, body, thread)):
            return Unsplit(inside, loops, guards, body)
        match body:
            case (ir.For(start=ir.Const(value=0)) as loop,) if not pieces or _may_lead(
                pieces[0][1]
            ):
                loops, body = [*loops, loop], loop.body
                pieces.append((loop.var, loop.extent))
            case (ir.If(body=(ir.For(),), otherwise=()) as guard,) if len(pieces) > 1:
                guards, body = [*guards, guard], guard.body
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
    scope: Scope, pieces: Pieces, guards: list[ir.If], body: ir.Body, thread: str | None
) -> Scope | None:
    (_, count), extents = pieces[0], [ir.constant_value(extent) or 0 for _, extent in pieces[1:]]
    if min(extents) < 1:
        return None
    # Lowering drops a piece of one iteration from the indices.
    units = [var for (var, _), extent in zip(pieces[1:], extents) if extent == 1]
    dims = {var: poly.Dim(var.name, 0, poly.INFINITY) for var, _ in pieces if var not in units}
    env = {var: poly.everywhere(dims[var].value if var in dims else poly.ZERO) for var, _ in pieces}
    try:
        whole = next((e for e in ir.subexpressions(count) if is_product_of_symbols(scope, e)), None)
        if not whole or not (strides := _strides(scope, whole, dims, env, body)):
            return None
        size = strides[pieces[0][0]]
        needed = ir.index_op("//", ir.index_op("+", whole, size - 1), size)
        if scope.cases(count) != scope.cases(needed):
            return None
    except NotAffine:
        return None

    fused = ir.Var(pieces[0][0].name, whole.dtype)
    values: dict[ir.Var, ir.Expr] = {var: ir.integer(0) for var in units}
    index: ir.Expr = ir.integer(0, whole.dtype)
    rest: ir.Expr = fused
    for var, stride in strides.items():
        index = ir.index_op("+", index, ir.index_op("*", ir.as_type(var, whole.dtype), stride))
        values[var], rest = ir.index_op("//", rest, stride), ir.index_op("%", rest, stride)

    inner = [(var, n) for (var, _), n in zip(pieces[1:], extents) if n > 1]
    box = poly.EVERYWHERE.satisfying((dims[var].value, 0, n - 1) for var, n in inner)
    tail, surplus = poly.ZERO, []
    for (var, n), outer in reversed(list(zip(inner, strides.values()))):
        if strides[var] * n < outer:
            return None
        tail += dims[var].value * strides[var]
        surplus += poly.inhabited([box.where(tail, low=outer)])

    merged = Merged(fused, whole, env, poly.to_cases(index, env), values)
    inside = enter_merged(
        replace(scope, merged=(*scope.merged, merged)), index, pieces[-1][0], thread
    )
    tests = [test for guard in guards for test in ir.conjuncts(guard.condition)]
    if ir.loads(*tests) or any(inside.delinearised(test) != ir.TRUE for test in tests):
        return None
    guarded = (ir.If(ir.all_of(tests), body),)
    return inside if _skips_the_surplus(inside, guarded, surplus, False) else None


def _strides(
    scope: Scope, whole: ir.Expr, dims: dict[ir.Var, poly.Dim], env: poly.Environment, body: ir.Body
) -> dict[ir.Var, int] | None:
    """Each piece's coefficient in a guard `index < whole`. The last is 1."""
    for test in (test for stmt in ir.walk(*body) for test in _early_tests(stmt)):
        with suppress(NotAffine):
            if not (isinstance(test, ir.Binary) and test.op == "<"):
                continue
            (_, index), *others = poly.to_cases(test.a, env)
            strides = [index.terms.get(dim, 0) for dim in dims.values()]
            is_index = not others and min(strides) == strides[-1] == 1
            if is_index and scope.cases(test.b) == scope.cases(whole):
                return dict(zip(dims, strides))
    return None


def _early_tests(stmt: ir.Stmt) -> list[ir.Expr]:
    """Those that guard the whole of a statement, and come before any load."""
    match stmt:
        case ir.Block(guard=guard) | ir.If(condition=guard, otherwise=()):
            return list(takewhile(lambda test: not ir.loads(test), ir.conjuncts(guard)))
    return []


def _skips_the_surplus(
    scope: Scope, body: ir.Body, surplus: list[poly.Region], is_stopped: bool
) -> bool:
    """Whether nothing runs past the fused loop's end, nor where the pieces are in `surplus`."""
    merged = scope.merged[-1]

    def skips(stmt: ir.Stmt) -> bool:
        tests, left = _early_tests(stmt), surplus
        for test in tests if left else ():
            with suppress(NotAffine):
                left = poly.intersect(left, poly.to_truth(test, merged.env)[0])
        stopped = is_stopped or any(scope.is_end_of(merged, test) for test in tests)
        if stopped and not left:
            return True
        is_idle = isinstance(stmt, ir.For | ir.If | ir.Block | ir.Allocate)
        if not is_idle or ir.loads(*ir.expressions(stmt)):
            return False
        return _skips_the_surplus(scope, tuple(ir.children(stmt)), left, stopped)

    return all(map(skips, body))
