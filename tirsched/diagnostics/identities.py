"""Looks for numbers at which two formulas differ, to show that an identity is false."""

from __future__ import annotations

import decimal
import math
import operator
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

from tirsched import ir
from tirsched.checker.algebra.equations import Unequal
from tirsched.checker.algebra.ideal import Range, refines
from tirsched.errors import IllegalSchedule, ScheduleError, Undecided

_TRIES = 400
_NUMBERS = ("1", "2", "3", "0.5", "-1", "-2", "0", "-0.25", "10")
_TOLERANCE = Decimal("1e-40")
_FLOAT_TOLERANCE = Decimal("1e-9")  # if a function had to be taken in floating point
_EXACT: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "not": operator.not_,
    "neg": operator.neg,
    "abs": abs,
    "max": max,
    "min": min,
    "sqrt": Decimal.sqrt,
    "pow": operator.pow,
    "exp": lambda x: _finite(x.exp()),
    "exp2": lambda x: _finite((x * Decimal(2).ln()).exp()),
    "log": lambda x: 0 / x + x.ln(),
    "log2": lambda x: 0 / x + x.ln() / Decimal(2).ln(),
    "rsqrt": lambda x: 1 / x.sqrt(),
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "tanh": lambda x: 2 / (1 + (-2 * x).exp()) - 1,
    "isinf": Decimal.is_infinite,
    "isfinite": Decimal.is_finite,
    "isnan": Decimal.is_nan,
}


class _Unknown(Exception):
    """An operation that is not evaluated here."""


@contextmanager
def explaining(claim: str) -> Iterator[None]:
    """Turns a failed proof of `claim` into numbers that refute it, if there are any."""
    try:
        yield
    except Unequal as unequal:
        raise _refusal(unequal, claim) from None


def _refusal(unequal: Unequal, claim: str) -> ScheduleError:
    leaves, draw = ir.variables(unequal.old, unequal.new), random.Random(0)

    def sample(leaf: ir.Var, variety: int) -> Decimal:
        specials, low, high = unequal.lifter.ranges(leaf)
        options = [x for x in map(Decimal, _NUMBERS[:variety]) if low <= x <= high]
        if not ir.dtypes.is_float(leaf.dtype):
            return Decimal(draw.randrange(2 if leaf.dtype == "bool" else variety))
        infinite = [Decimal(x) for x in specials if x is not None and variety >= len(_NUMBERS)]
        return draw.choice(options + infinite or [Decimal(low if math.isfinite(low) else high)])

    for attempt in range(_TRIES):
        point = {leaf: sample(leaf, min(4 + attempt // 8, len(_NUMBERS))) for leaf in leaves}
        if difference := _difference(unequal.new, unequal.old, point):
            values = ", ".join(f"{leaf.name} = {x}" for leaf, x in point.items())
            where = f"  with {values}\n" if values else ""
            if any(unequal.lifter.leaves[leaf].family == "index" for leaf in leaves):
                break  # indices are drawn apart from each other and from their ranges
            return IllegalSchedule(
                f"it is false over the reals that {claim}\n{where}  {difference}"
            )
    return Undecided(f"could not prove over the reals that {claim}{_unread(unequal)}")


def _unread(unequal: Unequal) -> str:
    """The reason, if the identity fails only for want of finite inputs."""
    lifter = unequal.lifter
    inputs = [var for var, leaf in lifter.leaves.items() if isinstance(leaf.family, tuple)]
    for var in (var for var in ir.variables(unequal.new) if var in inputs):

        def ranges(leaf: ir.Expr, finite: ir.Var = var) -> Range:
            known = lifter.ranges(leaf)
            return known._replace(specials=known.specials - {None}) if leaf is finite else known

        if refines(ranges, unequal.new, unequal.old):
            return f"\n  it reads {var.name} where the original does not, so that may be NaN"
    return ""


def _difference(new: ir.Expr, old: ir.Expr, point: Mapping[ir.Var, Decimal]) -> str | None:
    def result(expr: ir.Expr) -> Decimal | None:
        try:
            return _value(expr, point)
        except (ArithmeticError, ValueError) as error:
            if isinstance(error, decimal.Overflow | OverflowError) and not error.args == ("inf",):
                raise _Unknown from None
            return None

    names = {e.name for e in ir.subexpressions(new, old) if isinstance(e, ir.Call)}
    tolerance = _TOLERANCE if names <= set(_EXACT) else _FLOAT_TOLERANCE
    with decimal.localcontext(prec=80):
        try:
            before, after = result(old), result(new)
        except _Unknown:
            return None
        if before is None or before == after:
            return None
        if after is not None and abs(before - after) < tolerance * max(abs(before), Decimal(1)):
            return None
    said = "is undefined" if after is None else f"gives {float(after):.12g}"
    return f"the original gives {float(before):.12g}, and the new form {said}"


def _finite(x: Decimal) -> Decimal:
    if not x.is_finite():
        raise OverflowError("inf")
    return x


def _value(expr: ir.Expr, point: Mapping[ir.Var, Decimal]) -> Decimal:
    match expr:
        case ir.Const():
            return 0 + Decimal(expr.value) if expr.value == expr.value else 0 / Decimal(0)
        case ir.Var():
            return point[expr]
        case ir.Select():
            return _value(expr.then if _value(expr.condition, point) else expr.otherwise, point)
        case ir.Binary(op="and" | "or"):
            first = _value(expr.a, point)
            return first if bool(first) == (expr.op == "or") else _value(expr.b, point)
        case ir.Cast() if ir.dtypes.is_float(expr.dtype):
            return _value(expr.value, point)
        case ir.Binary(op=name) | ir.Call(name=name):
            args = [_value(operand, point) for operand in ir.operands(expr)]
            if name == "/" and not args[1]:
                raise ZeroDivisionError
            if name in _EXACT:
                return Decimal(_EXACT[name](*args))
            if hasattr(math, name):
                return Decimal(getattr(math, name)(*map(float, args)))
    raise _Unknown
