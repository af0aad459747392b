"""The running values that a sum can be taken about."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tirsched import ir
from tirsched.checker.algebra.ideal import FINITE, cases
from tirsched.errors import ScheduleError
from tirsched.ir.printer import print_expr
from tirsched.ir.spelling import greatest_float
from tirsched.primitives.algebra import formulas, stages
from tirsched.primitives.algebra.stages import Stage

# Fusing x · k − m · k leaves the rounding of m · k in the result, which shows above this size.
_LARGEST_FUSED = 2.0**14
_FUSED_START = 2.0**96  # leaves room for any scale


@dataclass
class Running:
    """A reduction whose terms read no other total. A sum is followed by the count of its terms."""

    stage: Stage
    blocks: list[ir.Block]
    is_fused: bool = False
    # A maximum of `scores` times a positive `unit` is taken of `unscaled`, and multiplied once.
    scores: Stage | None = None
    unit: ir.Expr | None = None
    unscaled: ir.Expr = ir.TRUE

    def total(self, value: ir.Expr) -> ir.Expr:
        return formulas.times(value, self.unit) if self.unit else value

    def anchor(self, value: ir.Expr, count: ir.Expr | None = None) -> ir.Expr:
        """Finite even while every term so far is masked."""
        op, dtype = self.stage.op or "", value.dtype
        if count:
            terms = formulas.cast(self.stage.terms[0].extent, dtype)
            share = ir.Binary("/", terms, ir.Binary("max", count, ir.Const(1.0, dtype)))
            return ir.Binary("*", value, share)
        start = _FUSED_START if self.is_fused else greatest_float(dtype)
        return self.total(ir.Binary(op, value, ir.Const(-start if op == "max" else start, dtype)))

    @property
    def is_extreme(self) -> bool:
        return self.stage.op in ("max", "min")

    @property
    def description(self) -> str:
        kind = {"max": "maximum", "min": "minimum", "+": "mean"}[self.stage.op or ""]
        return f"the running {kind} of {self.stage.buffer.name}'s terms"

    @property
    def notes(self) -> list[str]:
        name = self.stage.buffer.name
        return [f"the factor {print_expr(self.unit)} is moved out of {name}"] if self.unit else []


def running(
    program: ir.Program, stage: Stage, is_anchor: bool, fused: bool
) -> tuple[ir.Program, Running]:
    """With the count of a sum's terms added to the program, if the sum is an anchor."""
    found, dtype = Running(stage, [stage.block]), stage.buffer.dtype
    if not is_anchor:
        return program, found
    if stage.op == "+" and len(stage.terms) == 1 and formulas.is_constant(stage.terms[0].extent):
        program, count = stages.add_sum(program, stage, ir.Const(1.0, dtype), f"{stage.name}_count")
        found.blocks.append(count)
        return program, found
    if stage.op not in ("max", "min"):
        raise ScheduleError(
            f"{stage.buffer.name} is not a maximum, a minimum or a sum of a fixed number of "
            "terms, so gives no anchor; hoist it from the sums that read it"
        )
    plain = stages.elementwise(program)
    literals = ir.subexpressions(stages.inlined(stage.operand, plain))
    sizes = [abs(x.value) for x in literals if isinstance(x, ir.Const) and x.dtype == dtype]
    is_modest = not any(_LARGEST_FUSED < size < math.inf for size in sizes)
    found.is_fused = fused and is_modest and ir.dtypes.bits(dtype) >= 32
    identity = ir.reduction_identity(stage.op, dtype)
    scores = plain.get(stage.operand.buffer) if isinstance(stage.operand, ir.Load) else None
    if scores and stage.seed == identity and (split := _without_scale(scores.operand, identity)):
        found.scores, (found.unscaled, found.unit) = scores, split
    return program, found


def _without_scale(expr: ir.Expr, masked: ir.Const) -> tuple[ir.Expr, ir.Expr] | None:
    if isinstance(expr, ir.Select) and masked in (expr.then, expr.otherwise):
        is_first = expr.otherwise == masked
        inner = _without_scale(expr.then if is_first else expr.otherwise, masked)
        if not inner:
            return None
        then, otherwise = (inner[0], masked) if is_first else (masked, inner[0])
        return ir.Select(expr.condition, then, otherwise, expr.eager), inner[1]
    rest, unit = formulas.split_constant(expr)
    if not unit:
        return None
    is_positive = ir.Binary(">", unit, ir.Const(0.0, unit.dtype))
    holds = all(cases(lambda _: FINITE, lambda case: case.value(is_positive)))
    return (rest, unit) if holds else None
