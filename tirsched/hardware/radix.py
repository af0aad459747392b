"""Recognises a table as a linear function of the digits of its row number.

However a loop nest is split, fused or reordered, the cells that it visits form such a table. So
do the lane layouts of tensor cores.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tirsched.polyhedra import ZERO, Affine

Table: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True)
class Digit:
    """Each unit of `row // step % extent` adds `effect` to the table's columns."""

    step: int
    extent: int
    effect: tuple[int, ...]

    def of(self, row: Affine) -> Affine:
        return row // self.step % self.extent


def digits_of(table: Table) -> list[Digit] | None:
    """The longest digits that give the table, least significant first, if any do."""
    digits, step = [], 1
    while len(table) > 1:
        effect = table[1] - table[0]
        bends = np.flatnonzero((np.diff(table, axis=0) != effect).any(axis=1))
        extent = int(bends[0]) + 1 if len(bends) else len(table)
        if len(table) % extent:
            return None
        runs = table.reshape(len(table) // extent, extent, -1)
        if (np.diff(runs, axis=1) != effect).any():
            return None
        digits.append(Digit(step, extent, tuple(effect.tolist())))
        table, step = runs[:, 0], step * extent
    return digits


def formula(table: Table, row: Affine) -> tuple[Affine, ...] | None:
    """The table's columns as functions of `row`."""
    digits = digits_of(table)
    if digits is None:
        return None
    return tuple(
        sum((digit.of(row) * digit.effect[column] for digit in digits), ZERO) + first
        for column, first in enumerate(table[0].tolist())
    )


def renumbering(source: Table, target: Table, row: Affine) -> Affine | None:
    """The row of `target` that equals row `row` of `source`, if the digits are only shuffled."""
    source_digits, target_digits = digits_of(source), digits_of(target)
    if source_digits is None or target_digits is None:
        return None
    unused, result = _numbers(target_digits), ZERO
    for number in _numbers(source_digits):
        twin = next((other for other in unused if _travel(other) == _travel(number)), None)
        if twin is None:
            return None
        unused.remove(twin)
        value, weight = ZERO, 1
        for digit in number:
            value += _forwards(digit, digit.of(row)) * weight
            weight *= digit.extent
        for digit in twin:
            result += _forwards(digit, value % digit.extent) * digit.step
            value //= digit.extent
    return None if unused else result


def _numbers(digits: list[Digit]) -> list[list[Digit]]:
    """Groups the digits that continue one another along a line, as those of a split loop do."""
    numbers: list[list[Digit]] = []
    for digit in sorted(digits, key=lambda digit: sum(map(abs, digit.effect))):
        for number in numbers:
            effect, extent = _travel(number)
            if _direction(digit) == tuple(extent * part for part in effect):
                number.append(digit)
                break
        else:
            numbers.append([digit])
    return numbers


def _travel(number: list[Digit]) -> tuple[tuple[int, ...], int]:
    return _direction(number[0]), int(np.prod([digit.extent for digit in number]))


def _direction(digit: Digit) -> tuple[int, ...]:
    return max(digit.effect, tuple(-part for part in digit.effect))


def _forwards(digit: Digit, value: Affine) -> Affine:
    """Counts a digit that runs backwards from its other end."""
    return value if _direction(digit) == digit.effect else -value + (digit.extent - 1)
