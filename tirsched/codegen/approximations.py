"""Functions made of a GPU's two approximate instructions, for a schedule that used algebra.

The instructions are 2ˣ and 1/x in float32. Each is within 2 ulp, and flushes subnormals to zero.
A kernel approximates a function only if its `numerics` say so.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tvm import tirx

from tirsched import ir
from tirsched.codegen.floats import Floats, working_type
from tirsched.codegen.nodes import Node

_LOG2E = math.log2(math.e)
_LINEAR_TANH = 2.0**-7  # below this, x is nearer to tanh(x) than the formula is


class Approximation(NamedTuple):
    note: str
    emit: Callable[[Floats, Node], Node]  # on one float32


def approximation_of(expr: ir.Expr) -> Approximation | None:
    """The one for this function of its last operand. A constant is left for compilers to fold."""
    match expr:
        case ir.Binary(op="/", a=ir.Const(value=1)):
            found = _APPROXIMATIONS.get("reciprocal")
        case ir.Call():
            found = _APPROXIMATIONS.get(expr.name)
        case _:
            return None
    is_single = ir.dtypes.is_float(expr.dtype) and working_type(expr.dtype) == "float32"
    return found if found and is_single and (ir.variables(expr) or ir.loads(expr)) else None


def with_approximations(placed: ir.Program) -> ir.Program:
    """The program, with a line in its numerics for each function that its kernels can speed up."""
    launches = (stmt for stmt in ir.walk(*placed.body) if isinstance(stmt, ir.Launch))
    exprs = (expr for stmt in ir.walk(*launches) for expr in ir.expressions(stmt))
    found = filter(None, map(approximation_of, ir.subexpressions(*exprs)))
    notes = (*placed.numerics, *(approximation.note for approximation in found))
    return replace(placed, numerics=tuple(dict.fromkeys(notes)))


def _exp2(floats: Floats, x: Node) -> Node:
    return floats.approximate("exp2", x)


def _reciprocal(floats: Floats, x: Node) -> Node:
    """Scaled, so that the instruction meets no subnormal."""
    x = floats.code.keep(x)
    size = floats.library_call("fabs", "float32", 1, x)
    scale = tirx.Select(tirx.GT(size, _single(1.0)), _single(2.0**-24), _single(2.0**24))
    scale = floats.code.keep(scale)
    return tirx.Mul(floats.approximate("rcp", tirx.Mul(x, scale)), scale)


def _sigmoid(floats: Floats, x: Node) -> Node:
    power = _exp2(floats, tirx.Mul(x, _single(-_LOG2E)))
    return floats.approximate("rcp", tirx.Add(_single(1.0), power))


def _tanh(floats: Floats, x: Node) -> Node:
    """1 - 1 / (½ + ½ exp(2x)). PTX's tanh.approx may be off by 2⁻¹¹: too much for a soft-cap."""
    x, half = floats.code.keep(x), _single(0.5)
    power = _exp2(floats, tirx.Mul(x, _single(2 * _LOG2E)))
    mean = floats.add("float32", 1, half, tirx.Mul(power, half))
    formula = floats.code.keep(tirx.Sub(_single(1.0), floats.approximate("rcp", mean)))
    is_small = tirx.LT(floats.library_call("fabs", "float32", 1, x), _single(_LINEAR_TANH))
    return tirx.Select(is_small, x, formula)


def _single(value: float) -> Node:
    return tirx.FloatImm("float32", value)


_APPROXIMATIONS = {
    "exp2": Approximation("exp2 is approximate, and gives 0 for a subnormal result", _exp2),
    "reciprocal": Approximation("1 / x is approximate", _reciprocal),
    "sigmoid": Approximation("sigmoid is made of an approximate exp2 and 1 / x", _sigmoid),
    "tanh": Approximation("tanh is made of an approximate exp2 and 1 / x", _tanh),
}
