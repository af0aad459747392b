"""Offsets and widths for the arithmetic that an instruction's own text or an argument check needs.

A placed program brings its own, and those are kept.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tirsched import ir
from tirsched.codegen.values import Value
from tirsched.ir.ranges import Interval, Ranges, operation_name, type_range
from tirsched.polyhedra.widths import RING, Widths


class EmittedRanges(Ranges):
    """Each variable has the bounds with which the emitter has defined it."""

    def __init__(self, lookup: Callable[[ir.Var], Value]) -> None:
        super().__init__()
        self._lookup = lookup

    def variable(self, var: ir.Var) -> Interval:
        value = self._lookup(var)
        return Interval(value.low, value.high)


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
