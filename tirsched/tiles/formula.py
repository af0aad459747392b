"""Integers and conditions that depend on loops and sizes, to evaluate or to print."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.errors import Undecided
from tirsched.ir.names import identifier
from tirsched.ir.printer import print_expr

_COMPARISON, _SUM, _PRODUCT, _ATOM = 3, 4, 5, 6
_OPERATORS: dict[str, tuple[int, Callable[[Any, Any], Any]]] = {
    "or": (1, operator.or_),
    "and": (2, operator.and_),
    "<": (_COMPARISON, operator.lt),
    "<=": (_COMPARISON, operator.le),
    "==": (_COMPARISON, operator.eq),
    "+": (_SUM, operator.add),
    "-": (_SUM, operator.sub),
    "*": (_PRODUCT, operator.mul),
    "//": (_PRODUCT, operator.floordiv),
    "%": (_PRODUCT, operator.mod),
    "min": (_ATOM, min),
    "max": (_ATOM, max),
}


class Formula:
    """A number or a condition that is not constant. `str` gives it as Python source."""

    def __call__(self, /, **values: Any) -> Any:
        """The value, given each loop and size in it by name. Other names are ignored."""
        if missing := [name for name in names_in([self]) if name not in values]:
            raise TypeError(f"{self} needs a value for {', '.join(missing)}")
        return substitute(self, values)

    def __repr__(self) -> str:
        return source(self)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no value yet; give one for {', '.join(names_in([self]))}")


Number: TypeAlias = int | Formula  # conditions too, since a bool is an int


@dataclass(frozen=True, repr=False)
class Name(Formula):
    name: str
    signed: bool = False  # whether it may be negative


@dataclass(frozen=True, repr=False)
class Operation(Formula):
    op: str
    a: Number
    b: Number


def apply(op: str, a: Any, b: Any) -> Any:
    """`a op b`, worked out as far as the operands allow. They may be arrays or JAX tracers."""
    if not isinstance(a, Formula) and not isinstance(b, Formula):
        return _OPERATORS[op][1](a, b)
    if op in ("and", "or"):
        for known, other in ((a, b), (b, a)):
            if not isinstance(known, Formula):
                return other if known == (op == "and") else known
    if op == "*" and 0 in (a, b):
        return 0
    if (op, b) in (("+", 0), ("-", 0), ("*", 1), ("//", 1)):
        return a
    if (op, a) in (("+", 0), ("*", 1)):
        return b
    if op == "%" and isinstance(b, int) and _divisor(a, b) == b:
        return 0
    return Operation(op, a, b)


def fold(op: str, numbers: Iterable[Any], start: Any) -> Any:
    return reduce(lambda a, b: apply(op, a, b), numbers, start)


def exact_quotient(number: Number, divisor: int) -> Number:
    """`number // divisor` for a multiple of `divisor`, without the division where that is plain."""
    if isinstance(number, Operation) and _divisor(number, divisor) == divisor:
        if number.op == "*":
            share = _divisor(number.b, divisor)
            a, b = exact_quotient(number.a, divisor // share), exact_quotient(number.b, share)
            return apply("*", a, b)
        if number.op in ("+", "-") and _divisor(number.a, divisor) == divisor:
            return apply(number.op, *(exact_quotient(x, divisor) for x in (number.a, number.b)))
    return apply("//", number, divisor)


def _divisor(number: Number, of: int) -> int:
    """A divisor of `of` that plainly divides `number`."""
    return math.gcd(_polynomial(number).content, of)


def _polynomial(number: Number) -> poly.Polynomial:
    if isinstance(number, int):
        return poly.Polynomial.of(number)
    if not isinstance(number, Operation):
        is_signed = not isinstance(number, Name) or number.signed
        return poly.unknown(number, -poly.INFINITY if is_signed else 0)
    a, b = _polynomial(number.a), _polynomial(number.b)
    if number.op in ("+", "-", "*"):
        return _OPERATORS[number.op][1](a, b)
    factor = math.gcd(a.content, b.content) if number.op in ("min", "max") else 1
    is_signed = min(a.bounds[0], b.bounds[0]) < 0
    return poly.unknown(number, -poly.INFINITY if is_signed else 0) * factor


def substitute(number: Number, values: Mapping[str, Any]) -> Any:
    match number:
        case Name():
            return values.get(number.name, number)
        case Operation():
            return apply(number.op, substitute(number.a, values), substitute(number.b, values))
    return number


def names_in(numbers: Iterable[Number]) -> list[str]:
    found: list[str] = []
    for number in numbers:
        if isinstance(number, Name):
            found.append(number.name)
        elif isinstance(number, Operation):
            found += names_in((number.a, number.b))
    return list(dict.fromkeys(found))


def from_expr(expr: ir.Expr, names: Mapping[ir.Var, Name]) -> Number:
    match expr:
        case ir.Const():
            return bool(expr.value) if expr.dtype == "bool" else int(expr.value)
        case ir.Var():
            return names[expr] if expr in names else Name(identifier(expr.name))
        case ir.Cast() if expr.dtype in ir.dtypes.INDEX_TYPES:
            return from_expr(expr.value, names)
        case ir.Binary() if expr.op in _OPERATORS:
            return apply(expr.op, from_expr(expr.a, names), from_expr(expr.b, names))
    raise Undecided(f"a tile cannot be described in terms of {print_expr(expr)}")


def source(number: Number, *, truncating: bool = False) -> str:
    """Python text. With `truncating`, it is also right where `//` rounds towards zero."""
    return _text(_floored(number) if truncating else number, 0)


def _text(number: Number, least: int) -> str:
    if not isinstance(number, Operation):
        return number.name if isinstance(number, Name) else str(number)
    level = _OPERATORS[number.op][0]
    if level == _ATOM:
        return f"{number.op}({_text(number.a, 0)}, {_text(number.b, 0)})"
    text = f"{_text(number.a, level)} {number.op} {_text(number.b, level + 1)}"
    return text if level >= least else f"({text})"


def _floored(number: Number) -> Number:
    if not isinstance(number, Operation):
        return number
    op, a, b = number.op, _floored(number.a), _floored(number.b)
    if op not in ("//", "%") or _polynomial(number.a).bounds[0] >= 0:
        return Operation(op, a, b)
    remainder = Operation("%", Operation("+", Operation("%", a, b), b), b)
    return remainder if op == "%" else Operation("//", Operation("-", a, remainder), b)
