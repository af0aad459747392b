"""The integer algebra, against Python's own integers."""

import itertools
import random

import pytest

from tirsched import ir
from tirsched import polyhedra as poly

I, J, N = VARIABLES = [ir.Var(name) for name in "ijn"]  # noqa: E741
RANGES = {I: (-3, 4), J: (0, 3), N: (1, 4)}
POINTS = [
    dict(zip(VARIABLES, values))
    for values in itertools.product(*(range(low, high + 1) for low, high in RANGES.values()))
]
OPERATIONS = {
    "+": lambda a, b: a + b,
    "-": lambda a, b: a - b,
    "*": lambda a, b: a * b,
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "&": lambda a, b: a & b,
    "min": min,
    "==": lambda a, b: a == b,
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
}


def value(expr, point):
    if isinstance(expr, ir.Binary):
        return OPERATIONS[expr.op](value(expr.a, point), value(expr.b, point))
    if isinstance(expr, ir.Cast):
        return value(expr.value, point)
    return point[expr] if isinstance(expr, ir.Var) else expr.value


def random_expression(rng, depth):
    if not depth:
        return rng.choice([*VARIABLES, *VARIABLES, *map(ir.integer, (-2, 2, 3, 4, 7))])
    op = rng.choice(["+", "+", "-", "*", "*", "*", "//", "%", "&", "min"])
    a, b = random_expression(rng, depth - 1), random_expression(rng, rng.randrange(depth))
    return ir.Binary(op, a, b, exact=True)


def ranged(expr):
    return poly.unknown(expr, *RANGES.get(expr, ()))


def test_a_normal_form_has_the_values_bounds_and_divisors_of_its_expression():
    rng = random.Random(0)
    for _ in range(150):
        expr, divisor = random_expression(rng, 3), rng.choice([2, 4, 6])
        form = poly.to_polynomial(expr, ranged)
        spelt, condition = form.expression(), poly.divides(divisor, expr)
        for point in POINTS:
            expected = value(expr, point)
            assert value(spelt, point) == expected
            assert form.bounds[0] <= expected <= form.bounds[1]
            assert expected % form.content == 0 if form.content else expected == 0
            assert bool(value(condition, point)) == (expected % divisor == 0)


@pytest.mark.parametrize("divisor", [ir.integer(8), N])
def test_digits_cancel(divisor):
    whole = ir.index_op("+", ir.index_op("*", I, J), 5)
    high, low = (ir.index_op(op, whole, divisor) for op in ("//", "%"))
    again = ir.index_op("+", low, ir.index_op("*", divisor, high))
    assert poly.to_polynomial(again, ranged) == poly.to_polynomial(whole, ranged)


def test_an_operation_that_wraps_is_not_looked_into():
    assert poly.to_polynomial(ir.Binary("+", I, J)) != poly.to_polynomial(ir.index_op("+", I, J))
