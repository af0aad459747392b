"""Builds the float expressions that the rewrites put in programs."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from fractions import Fraction
from functools import reduce

from tirsched import ir
from tirsched.checker.algebra.normal_form import Applied, Form, Monomial
from tirsched.errors import Undecided
from tirsched.ir.printer import print_expr
from tirsched.ir.spelling import float_literal


def cast(expr: ir.Expr, dtype: str) -> ir.Expr:
    if isinstance(expr, ir.Const) and float_literal(expr.value, dtype).value == expr.value:
        return ir.Const(float(expr.value), dtype)
    return expr if expr.dtype == dtype else ir.Cast(dtype, expr)


def is_number(expr: ir.Expr, number: float) -> bool:
    inner = expr.value if isinstance(expr, ir.Cast) and ir.dtypes.is_float(expr.dtype) else expr
    return isinstance(inner, ir.Const) and inner.value == number


def is_constant(expr: ir.Expr) -> bool:
    return not ir.loads(expr) and not ir.variables(expr)


def times(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return tidied(ir.Binary("*", a, cast(b, a.dtype)))


def plus(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return ir.Binary("+", a, b)


def combination(
    row: Mapping[int, ir.Expr], sums: Sequence[ir.Expr], values: Mapping[ir.Var, ir.Expr]
) -> ir.Expr:
    """A row of a repair, applied to the sums."""
    return reduce(plus, (times(sums[n], ir.substitute_expr(h, values)) for n, h in row.items()))


def tidied(expr: ir.Expr) -> ir.Expr:
    """Without additions of zero and multiplications by one."""

    def visit(node: ir.Expr) -> ir.Expr:
        if not isinstance(node, ir.Binary) or not ir.dtypes.is_float(node.dtype):
            return node
        neutral = {"+": 0, "-": 0, "*": 1, "/": 1}.get(node.op)
        if neutral is not None and is_number(node.b, neutral):
            return node.a
        return node.b if node.op in "+*" and is_number(node.a, neutral or 0) else node

    return ir.map_expr(expr, visit)


def expression(form: Form, dtype: str) -> ir.Expr:
    """Positive terms come first, and the order does not depend on hashing."""
    terms = sorted(((k < 0, _product(m, abs(k), dtype)) for m, k in form), key=_order)
    if not terms:
        return ir.Const(0.0, dtype)
    first = ir.Call("neg", (terms[0][1],)) if terms[0][0] else terms[0][1]
    return reduce(lambda a, b: ir.Binary("-" if b[0] else "+", a, b[1]), terms[1:], first)


def _order(item: tuple[bool, ir.Expr]) -> tuple[bool, str]:
    return item[0], print_expr(item[1])


def _product(monomial: Monomial, coefficient: Fraction, dtype: str) -> ir.Expr:
    factors = [(n < 0, _atom(base, dtype)) for base, n in monomial.powers for _ in range(abs(n))]
    if monomial.exponent:
        factors.append((False, ir.Call("exp", (expression(monomial.exponent, dtype),))))
    parts = (coefficient, 1)
    if Fraction(float_literal(float(coefficient), dtype).value) != coefficient:
        parts = (Fraction(coefficient.numerator), coefficient.denominator)
    above, below = (float_literal(float(part), dtype) for part in parts)
    if Fraction(above.value) / Fraction(below.value) != coefficient:
        raise Undecided(f"the constant {coefficient} cannot be written in {dtype}")
    factors = [*sorted(factors, key=_order), (True, below)]
    product: ir.Expr = above
    for divides, factor in factors:
        product = ir.Binary("/" if divides else "*", product, factor)
    return tidied(product)


def _atom(base: Hashable, dtype: str) -> ir.Expr:
    if not isinstance(base, Applied):
        assert isinstance(base, ir.Expr)
        return cast(base, dtype)
    args = tuple(expression(arg, dtype) for arg in base.args)
    return args[0] if base.function == "sum" else ir.Call(base.function, args)


def in_base_two(expr: ir.Expr, anchors: Collection[ir.Buffer], fused: bool) -> ir.Expr:
    """For an anchor m, exp((x − m) · s) as exp2((x − m) · k), or `fused`, exp2(x · k − m · k)."""

    def visit(node: ir.Expr) -> ir.Expr:
        if not isinstance(node, ir.Call) or node.name != "exp":
            return node
        if not any(load.buffer in anchors for load in ir.loads(node)):
            return node
        one, two = ir.Const(1.0, node.dtype), ir.Const(2.0, node.dtype)
        terms, ln2 = _linear(node.args[0], False, one), ir.Call("log", (two,))
        if len({factor for _, _, factor in terms}) > 1:
            terms = [(False, node.args[0], one)]
        k = ir.Binary("/", terms[0][2], ln2)
        parts = [(negative, ir.Binary("*", x, k) if fused else x) for negative, x, _ in terms]
        first = ir.Call("neg", (parts[0][1],)) if parts[0][0] else parts[0][1]
        total = reduce(lambda a, b: ir.Binary("-" if b[0] else "+", a, b[1]), parts[1:], first)
        return ir.Call("exp2", (total if fused else ir.Binary("*", total, k),))

    return ir.map_expr(expr, visit)


def _linear(expr: ir.Expr, negative: bool, factor: ir.Expr) -> list[tuple[bool, ir.Expr, ir.Expr]]:
    """Terms, each with its sign and its constant factor."""
    match expr:
        case ir.Binary(op="+" | "-"):
            return _linear(expr.a, negative, factor) + _linear(
                expr.b, negative != (expr.op == "-"), factor
            )
    rest, own = split_constant(expr)
    return _linear(rest, negative, times(factor, own)) if own else [(negative, expr, factor)]


def split_constant(expr: ir.Expr) -> tuple[ir.Expr, ir.Expr | None]:
    """`expr` as something times a constant."""
    match expr:
        case ir.Binary(op="*") if is_constant(expr.a) != is_constant(expr.b):
            return (expr.b, expr.a) if is_constant(expr.a) else (expr.a, expr.b)
        case ir.Binary(op="/") if is_constant(expr.b) and not is_constant(expr.a):
            return expr.a, ir.Binary("/", ir.Const(1.0, expr.dtype), expr.b)
    return expr, None
