"""What a program demands of its arguments, in a form that both languages' checks can follow."""

from __future__ import annotations

from dataclasses import dataclass

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.errors import ScheduleError


@dataclass(frozen=True)
class Inference:
    """`size` is found from a parameter's extent or stride, which is `scale * size + shift`."""

    size: ir.Var
    buffer: ir.Buffer
    dimension: int
    from_stride: bool
    scale: ir.Expr
    shift: ir.Expr


def label(program: ir.Program, param: ir.Buffer | ir.Var) -> str:
    """How an error names an argument."""
    return f"argument {program.params.index(param) + 1} ({printable(param.name)})"


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def inferences(program: ir.Program) -> list[Inference]:
    """An order in which to find each symbolic size that is not itself a parameter."""
    unknown = [size for size in program.sizes if size not in program.params]
    places = [
        (expr, buffer, dimension, from_stride)
        for from_stride in (False, True)
        for buffer in program.buffers
        for dimension, expr in enumerate(buffer.strides or () if from_stride else buffer.shape)
    ]
    places.sort(key=lambda place: (place[3], not isinstance(place[0], ir.Var)))
    steps: list[Inference] = []
    while unknown:
        found = len(steps)
        for expr, buffer, dimension, from_stride in places:
            missing = [var for var in ir.variables(expr) if var in unknown]
            if len(missing) == 1 and (form := _linear(expr, missing[0])):
                steps.append(Inference(missing[0], buffer, dimension, from_stride, *form))
                unknown.remove(missing[0])
        if len(steps) == found:
            raise ScheduleError(
                f"the arguments' shapes do not determine the size {unknown[0].name}: use it alone "
                "as an extent, or make it a scalar parameter"
            )
    return steps


def _linear(expr: ir.Expr, var: ir.Var) -> tuple[ir.Expr, ir.Expr] | None:
    """The scale and the shift, free of `var`, that give `expr` from it."""
    (atom,) = poly.to_polynomial(var).atoms
    scale, shift = (part.expression() for part in poly.to_polynomial(expr).factor_out(atom))
    if ir.constant_value(scale) == 0 or var in ir.variables(scale, shift):
        return None
    return scale, shift
