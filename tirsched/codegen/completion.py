"""Offsets and widths for the arithmetic that an instruction's own text or an argument check needs.

A placed program brings its own, and those are kept.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tirsched import ir
from tirsched.codegen.values import MachineValue
from tirsched.ir.ranges import Interval, Ranges, operation_name, type_range
from tirsched.polyhedra.widths import RING, Widths, has_width


class EmittedRanges(Ranges):
    """Each variable has the bounds with which the emitter has defined it."""

    def __init__(self, lookup: Callable[[ir.Var], MachineValue]) -> None:
        super().__init__()
        self._lookup = lookup

    def variable(self, var: ir.Var) -> Interval:
        value = self._lookup(var)
        return Interval(value.low, value.high)


def is_complete(placed: ir.Program) -> bool:
    """Whether every access has its offset, and every loop and integer operation its width."""
    pending = [needed.condition for needed in placed.requirements]
    for stmt in ir.walk(*placed.body):
        if isinstance(stmt, ir.For) and not stmt.width:
            return False
        if isinstance(stmt, ir.Store):
            pending += stmt.target, stmt.value
        else:
            pending += ir.expressions(stmt)
    while pending:
        expr = pending.pop()
        if lacks_its_form(expr):
            return False
        pending += [expr.offset] if isinstance(expr, ir.Load) and expr.offset else ir.operands(expr)
    return True


def lacks_its_form(expr: ir.Expr) -> bool:
    """Whether a node needs an offset or a width, and has none."""
    if isinstance(expr, ir.Load):
        return expr.offset is None
    return not isinstance(expr, ir.Var | ir.Const) and expr.width is None and has_width(expr)


class Completion(Widths):
    """Where 64 bits may not be enough, they wrap: an address that exists is then still right."""

    def loop(self, loop: ir.For) -> ir.For:
        if loop.width:
            return loop
        head = self.statement(replace(loop, body=()))
        assert isinstance(head, ir.For)
        return replace(head, body=loop.body)

    def offset(self, access: ir.Load) -> ir.Expr:
        return access.offset or super().offset(access)

    def width(self, expr: ir.Expr, operands: Sequence[Interval], result: Interval) -> ir.Width:
        width = getattr(expr, "width", None)
        if width is None:
            width = super().width(expr, operands, result)
            if operation_name(expr) in RING and not result.fits(width.dtype) and not width.wraps:
                return ir.Width("int64", wraps=True)
        return width

    def fit(self, expr: ir.Expr, values: Interval, dtype: str) -> Interval:
        return values if values.fits(dtype) else type_range(dtype)
