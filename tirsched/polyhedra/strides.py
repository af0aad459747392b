"""How an integer changes from each lane of a vectorized loop to the next.

stride(e) = e(lane + 1) - e(lane),  if that is a constant as a polynomial
"""

from __future__ import annotations

from tirsched import ir
from tirsched.ir import dtypes
from tirsched.ir.ranges import Ranges, wraps
from tirsched.polyhedra.polynomial import Polynomial, exactly, to_polynomial, unknown
from tirsched.polyhedra.translate import NotAffine


class Strides:
    """For the body of one vectorized loop, whose statements it must `enter` in order."""

    def __init__(self, lane: ir.Var, ranges: Ranges) -> None:
        self._ranges = ranges
        self._varying: dict[ir.Var, int | None] = {lane: 1}

    def enter(self, stmt: ir.Stmt) -> None:
        if isinstance(stmt, ir.Let | ir.For):
            value = stmt.value if isinstance(stmt, ir.Let) else stmt.start
            if (stride := self.of(value)) != 0:
                dtype = stmt.var.dtype
                is_kept = dtypes.is_integer(dtype) and self._ranges.of(value).fits(dtype)
                self._varying[stmt.var] = stride if is_kept else None
            else:
                self._varying.pop(stmt.var, None)  # a pass may bind one variable several times

    def of(self, expr: ir.Expr) -> int | None:
        if not self._varies(expr):
            return 0
        if not dtypes.is_integer(expr.dtype):
            return None
        try:
            return (self._form(expr, 1) - self._form(expr, 0)).constant
        except NotAffine:
            return None

    def _varies(self, expr: ir.Expr) -> bool:
        return any(var in self._varying for var in ir.variables(expr))

    def _form(self, expr: ir.Expr, ahead: int) -> Polynomial:
        """The value so many lanes ahead."""

        def leaf(part: ir.Expr) -> Polynomial:
            if not self._varies(part):
                value = self._ranges.of(part).constant
                return unknown(part) if value is None else Polynomial.of(value)
            if isinstance(part, ir.Var) and (stride := self._varying[part]):
                return unknown(part) + stride * ahead
            is_exact = wraps(part) and self._ranges.never_wraps(part)
            form = exactly(part, lambda e: to_polynomial(e, leaf)) if is_exact else None
            return unknown((part, ahead)) if form is None else form

        return to_polynomial(expr, leaf)
