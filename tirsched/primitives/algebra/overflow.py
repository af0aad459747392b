"""Keeps a rewrite from making a narrowing cast or an exp overflow.

The rules ignore rounding, so this is no part of their proof. It is why the results are of use.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from tirsched import ir
from tirsched.checker.algebra.ideal import FINITE, Case, cases, refines
from tirsched.checker.algebra.normal_form import Form
from tirsched.errors import ScheduleError
from tirsched.ir.printer import print_expr
from tirsched.ir.spelling import greatest_float

_LARGEST_EXP = 2.0**32


class Limit(NamedTuple):
    """A value is the "max" or the "min" of some terms, of which this is one."""

    op: str
    term: ir.Expr


Limits = Mapping[ir.Expr, Limit]


def _narrowing(expr: ir.Expr) -> list[ir.Cast]:
    return [
        node
        for node in dict.fromkeys(ir.subexpressions(expr))
        if isinstance(node, ir.Cast) and ir.dtypes.is_float(node.dtype)
        if ir.dtypes.is_float(node.value.dtype) and node.dtype != node.value.dtype
        if ir.dtypes.bits(node.dtype) <= ir.dtypes.bits(node.value.dtype)
    ]


def moved_casts(new: ir.Expr, old: ir.Expr, limits: Limits) -> list[str]:
    """A note for each narrowing cast that has moved or gone. None may be added, or overflow."""
    before, after = _narrowing(old), _narrowing(new)
    for dtype in Counter(x.dtype for x in after) - Counter(x.dtype for x in before):
        raise ScheduleError(f"it would add a rounding to {dtype}; only round does that")
    notes = []
    for cast in after:
        if not any(x.dtype == cast.dtype and _same(x.value, cast.value) for x in before):
            if _size(_masked(cast.value), limits) > greatest_float(cast.dtype):
                raise ScheduleError(f"{_short(cast)} might overflow")
            notes.append(f"a cast to {cast.dtype} now rounds another value, which fits")
    gone = Counter(x.dtype for x in before) - Counter(x.dtype for x in after)
    return notes + [f"a rounding to {dtype} is gone" for dtype in gone]


def require_modest_exps(new: ir.Expr, old: ir.Expr, limits: Limits) -> None:
    before = [node for node in ir.subexpressions(_masked(old)) if _is_exp(node)]
    for node in filter(_is_exp, ir.subexpressions(_masked(new))):
        if _size(node, limits) > _LARGEST_EXP and not any(_same(x, node) for x in before):
            raise ScheduleError(f"{_short(node)} might overflow")


def _masked(expr: ir.Expr) -> ir.Expr:
    """Each exp is of −∞ where a select around it does not choose it."""

    def under(test: ir.Expr, side: ir.Expr) -> ir.Expr:
        def visit(node: ir.Expr) -> ir.Expr:
            if not isinstance(node, ir.Call) or not _is_exp(node):
                return node
            return ir.Call(
                node.name, (ir.Select(test, node.args[0], ir.Const(-math.inf, node.dtype)),)
            )

        return ir.map_expr(side, visit)

    def visit(node: ir.Expr) -> ir.Expr:
        if not isinstance(node, ir.Select):
            return node
        test = node.condition
        return ir.Select(test, under(test, node.then), under(ir.negate(test), node.otherwise))

    return ir.map_expr(expr, visit)


def _is_exp(node: ir.Expr) -> bool:
    return isinstance(node, ir.Call) and node.name in ("exp", "exp2")


def _same(a: ir.Expr, b: ir.Expr) -> bool:
    return a == b or refines(lambda _: FINITE, a, b)


def _short(expr: ir.Expr) -> str:
    text = print_expr(expr)
    return text if len(text) < 100 else f"{text[:96]} ..."


def _size(expr: ir.Expr, limits: Limits) -> float:
    """A bound on the magnitude."""
    parts = [_size(x, limits) for x in ir.operands(expr) if not _is_exp(expr)]
    size = math.inf
    match expr:
        case ir.Const():
            size = abs(expr.value)
        case ir.Cast():
            size = parts[0]
        case ir.Select():
            size = max(parts[1:])
        case ir.Call(name="exp" | "exp2"):
            size = math.exp(min(_ceiling(expr.args[0], limits), 700))
        case ir.Call(name="tanh" | "sigmoid" | "erf" | "sin" | "cos"):
            size = 1
        case ir.Call(name="neg" | "abs") | ir.Binary(op="max" | "min"):
            size = max(parts)
        case ir.Binary(op="+" | "-") if ir.dtypes.is_float(expr.dtype):
            size = sum(parts)
        case ir.Binary(op="*") if ir.dtypes.is_float(expr.dtype) and all(parts):
            size = math.prod(parts)
        case ir.Binary(op="/", b=ir.Const(value=divisor)) if divisor:
            size = parts[0] / abs(divisor)
    is_float = ir.dtypes.is_float(expr.dtype)
    most = greatest_float(expr.dtype) if is_float else 2.0 ** ir.dtypes.bits(expr.dtype)
    return min(size, most)


def _ceiling(expr: ir.Expr, limits: Limits) -> float:
    """An upper bound, if the expression is a constant less something that is not negative."""
    slack = {top: ir.Var("slack", top.dtype) for top in limits}

    def visit(node: ir.Expr) -> ir.Expr:
        if limit := limits.get(node):
            return ir.Binary("+" if limit.op == "max" else "-", limit.term, slack[node])
        return node

    def bound(case: Case) -> float:
        value = case.value(lowered)
        if not isinstance(value, Form):
            return -math.inf if value is None else value
        constant = Form(frozenset(t for t in value if not t[0].powers and not t[0].exponent))
        return float(constant.constant or 0) if case.sign(value - constant) <= 0 else math.inf

    lowered, spare = ir.map_expr(expr, visit), FINITE._replace(low=0)
    return max(cases(lambda leaf: spare if leaf in slack.values() else FINITE, bound))
