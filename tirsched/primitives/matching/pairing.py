"""Lays one expression over another, in every order that commutative operators allow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tirsched import ir

Pairs: TypeAlias = tuple[tuple[ir.Expr, ir.Expr], ...]

_COMMUTATIVE = ("+", "*", "min", "max", "&", "|", "^", "==", "!=")


@dataclass(frozen=True)
class Pairing:
    """Its leaves are the meaning's loads, its integers that count loops, and its scalars."""

    scalars: tuple[ir.Var, ...]

    def choices(self, wanted: Sequence[ir.Expr], found: Sequence[ir.Expr]) -> Iterator[Pairs]:
        """The ways to make the expressions equal by pairing the leaves with parts of `found`."""
        if not wanted:
            yield ()
        elif all(map(self._alike, wanted, found)) and all(map(self.fits, wanted[1:], found[1:])):
            for first in self._choices(wanted[0], found[0]):
                for rest in self.choices(wanted[1:], found[1:]):
                    yield first + rest

    def difference(self, wanted: ir.Expr, found: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """The smallest parts that keep two expressions from pairing."""
        if not self._alike(wanted, found):
            return wanted, found
        attempts = (
            [pair for pair in zip(ir.operands(wanted), order) if not self.fits(*pair)]
            for order in _orders(found)
        )
        return self.difference(*min(attempts, key=len)[0])

    def fits(self, wanted: ir.Expr, found: ir.Expr) -> bool:
        return self._alike(wanted, found) and next(self._choices(wanted, found), None) is not None

    def _choices(self, wanted: ir.Expr, found: ir.Expr) -> Iterator[Pairs]:
        if isinstance(wanted, ir.Load | ir.Var) or self._counts_loops(wanted):
            yield ((wanted, found),)
        else:
            for order in _orders(found):
                yield from self.choices(ir.operands(wanted), order)

    def _alike(self, wanted: ir.Expr, found: ir.Expr) -> bool:
        """Whether the outermost operations are the same."""
        if isinstance(wanted, ir.Load):
            return isinstance(found, ir.Load)
        if wanted in self.scalars:
            return wanted.dtype == found.dtype
        if self._counts_loops(wanted):
            return ir.dtypes.is_integer(found.dtype) and not ir.loads(found)
        return type(wanted) is type(found) and ir.with_operands(wanted, ir.operands(found)) == found

    def _counts_loops(self, expr: ir.Expr) -> bool:
        """Whether this is a linear function of loop variables, used as a value."""
        if isinstance(expr, ir.Binary) and expr.op in ("+", "-", "*"):
            varying = [x for x in (expr.a, expr.b) if not isinstance(x, ir.Const)]
            linear = len(varying) == 1 or len(varying) == 2 and expr.op != "*"
            return linear and all(map(self._counts_loops, varying))
        return isinstance(expr, ir.Var) and expr not in self.scalars


def _orders(expr: ir.Expr) -> list[tuple[ir.Expr, ...]]:
    operands = ir.operands(expr)
    commutes = isinstance(expr, ir.Binary) and expr.op in _COMMUTATIVE and expr.a != expr.b
    return [operands, operands[::-1]] if commutes else [operands]
