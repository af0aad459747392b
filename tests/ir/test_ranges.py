"""Intervals, against the values that the simulator's own arithmetic gives."""

import contextlib
import random

import pytest

from tirsched import ir
from tirsched.ir import dtypes
from tirsched.ir.ranges import Interval, Ranges
from tirsched.simulator.expressions import compile_expression

OPERATORS = ("+", "-", "*", "//", "%", "truncdiv", "truncmod", "min", "max", *ir.expr.BITWISE)


def random_expr(rng, variables, depth):
    dtype, exact = variables[0].dtype, rng.random() < 0.5
    if depth == 0:
        return rng.choice([*variables, ir.Const(rng.choice([1, 2, 3, 7, 100]), dtype)])
    a, b, c = (random_expr(rng, variables, rng.randrange(depth)) for _ in range(3))
    kind = rng.random()
    if kind < 0.7:
        return ir.Binary(rng.choice(OPERATORS), a, b, exact)
    if kind < 0.8:
        return ir.Call(rng.choice(["neg", "invert", "abs"]), (a,), exact)
    if kind < 0.9:
        return ir.Cast(dtype, ir.Cast(rng.choice(dtypes.INTEGERS), a), exact)
    test = ir.Binary(rng.choice(ir.expr.COMPARISONS), a, b)
    other = ir.Binary(rng.choice(["and", "or"]), test, ir.negate(ir.Binary("<", c, b)))
    return ir.Select(rng.choice([test, other]), c, a)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint64"])
def test_every_value_lies_in_the_interval(dtype):
    rng, (least, most) = random.Random(dtype), dtypes.integer_range(dtype)
    variables, checked = [ir.Var("x", dtype), ir.Var("y", dtype)], 0
    for _ in range(600):
        ranges = Ranges()
        for var in variables:
            low = max(least, rng.choice([least, -9, -1, 0, 1, 5, most - 9]))
            ranges.variables[var] = Interval(low, low + rng.randrange(10))
        expr = random_expr(rng, variables, 3)
        (low, high), value = ranges.of(expr), compile_expression(expr, variables)
        xs, ys = (range(span.low, span.high + 1) for span in ranges.variables.values())
        for x, y in ((x, y) for x in xs for y in ys):
            try:
                assert low <= value(x, y) <= high, (expr, x, y)
            except ValueError:  # a division by zero
                continue
            checked += 1
    assert checked > 10_000


def test_single_values_give_the_single_result():
    rng, variables = random.Random(0), [ir.Var("x", "int8"), ir.Var("y", "int8")]
    for _ in range(1000):
        ranges, point = Ranges(), [rng.randrange(-128, 128) for _ in variables]
        ranges.variables = {var: Interval(x, x) for var, x in zip(variables, point)}
        expr = random_expr(rng, variables, 3)
        with contextlib.suppress(ValueError):  # a division by zero
            assert ranges.of(expr).constant == compile_expression(expr, variables)(*point), expr


def test_variables_take_their_intervals_from_their_definitions():
    n, i, j, block = (ir.Var(name) for name in ("n", "i", "j", "block"))
    scalar = ir.Var("scalar", "uint8")
    program = ir.Program("f", (ir.Buffer("A", (n,)), scalar), ())
    ranges = Ranges(program, {"blockIdx.y": 65535})
    ranges.enter(ir.For(i, ir.integer(-2), scalar, ()))
    ranges.enter(ir.Let(j, ir.Binary("*", i, ir.integer(3))))
    ranges.enter(ir.Launch((ir.LaunchAxis(block, "blockIdx.y", n),), ()))
    found = [ranges.of(var) for var in (n, i, j, block)]
    assert found == [(1, 2**31 - 1), (-2, 252), (-6, 756), (0, 65534)]
