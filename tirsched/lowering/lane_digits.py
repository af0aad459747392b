"""Arithmetic on the bits of a lane's number, taken in runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tirsched import ir


class Run(NamedTuple):
    """Adjacent bits of a number: the digit `number // step % radix`."""

    step: int
    radix: int

    def of(self, number: ir.Expr) -> ir.Expr:
        return ir.digit(number, self.step, self.radix, 1)

    @property
    def steps(self) -> list[int]:
        return [self.step << n for n in range(self.radix.bit_length() - 1)]


def runs_of(weights: Mapping[int, int], border: int = 0) -> list[tuple[int, Run]]:
    """The runs of steps whose weights are adjacent too, with those weights, lightest first.

    No run crosses the step `border`.
    """
    runs: list[tuple[int, Run]] = []
    for step, weight in sorted(weights.items(), key=lambda item: item[1]):
        low, last = runs[-1] if runs else (0, Run(0, 0))
        if (low * last.radix, last.step * last.radix) == (weight, step) and step != border:
            runs[-1] = low, Run(last.step, last.radix * 2)
        else:
            runs.append((weight, Run(step, 2)))
    return runs


def runs_in(steps: Iterable[int], border: int = 0) -> list[Run]:
    return [run for _, run in runs_of({step: step for step in steps}, border)]


def is_first_along(lane: ir.Expr, steps: Iterable[int]) -> ir.Expr:
    return ir.all_of(ir.index_op("==", run.of(lane), 0) for run in runs_in(steps))


def without_digits(number: ir.Expr, steps: Iterable[int], top: bool = False) -> ir.Expr:
    """What the other digits spell. With `top`, the most that they spell up to `number`."""
    for step, radix in reversed(runs_in(steps)):
        high = ir.index_op("*", ir.index_op("//", number, step * radix), step)
        low = ir.index_op("%", number, step * radix if top else step)
        number = ir.index_op("+", high, ir.index_op("min", low, step - 1) if top else low)
    return number
