"""Accesses all the cells of an intrinsic's operand at once, with the checks of each single one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tirsched.simulator import faults
from tirsched.simulator.faults import Poison, Visit

Cell = tuple[int, ...]


class TileAccess(NamedTuple):
    offsets: list[int]
    cells: list[Cell]
    visit: Visit  # without a cell

    @property
    def visits(self) -> Iterator[Visit]:
        return map(self.visit.__add__, self.cells)

    def defined(self, values: list[Any]) -> list[Any]:
        """The values, with poison for each None."""
        if type(None) not in set(map(type, values)):
            return values
        return [Poison(visit) if x is None else x for x, visit in zip(values, self.visits)]

    def read(self, storage: dict[int, Any]) -> list[Any]:
        return self.defined(list(map(storage.get, self.offsets)))


class TileCells:
    """Some cells, counted from an origin that each call gives."""

    def __init__(self, steps: Sequence[Sequence[int]]) -> None:
        self._steps = np.array(steps, np.int64)
        self._corners = self._steps.min(axis=0).tolist(), self._steps.max(axis=0).tolist()
        self._placed = functools.lru_cache(maxsize=64)(functools.partial(_placed, self._steps))

    def __call__(self, origin: Cell, shape: Cell, strides: Cell, visit: Visit) -> TileAccess:
        if not all(_is_within(origin, corner, shape) for corner in self._corners):
            stray = next(s for s in self._steps.tolist() if not _is_within(origin, s, shape))
            raise faults.out_of_bounds((*visit, *map(operator.add, origin, stray)), shape)
        return TileAccess(*self._placed(origin, strides), visit)


def _placed(steps: np.ndarray, origin: Cell, strides: Cell) -> tuple[list[int], list[Cell]]:
    cells = steps + origin
    return (cells @ strides).tolist(), list(zip(*cells.T.tolist()))


def _is_within(origin: Cell, step: Sequence[int], shape: Cell) -> bool:
    return all(0 <= a + b < extent for a, b, extent in zip(origin, step, shape))
