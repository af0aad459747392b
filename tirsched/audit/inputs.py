"""Seeded arguments. Any one cell can be worked out alone, however large its buffer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tirsched import ir
from tirsched.simulator.arithmetic import numpy_type
from tirsched.simulator.expressions import evaluate_index

# Signs exercise branches, logarithms need positive numbers, and indices need small ones.
_FLOAT_RANGES = ((-1.0, 1.0), (0.25, 1.25), (-4.0, 4.0))
_INTEGER_RANGES = ((-100, 100), (0, 3), (0, 1))
SEEDS = range(len(_FLOAT_RANGES))


@dataclass(frozen=True)
class Inputs:
    params: tuple[ir.Buffer | ir.Var, ...]
    sizes: Mapping[ir.Var, int]  # integer scalars too
    seed: int

    def shape(self, buffer: ir.Buffer) -> tuple[int, ...]:
        return tuple(evaluate_index(extent, self.sizes) for extent in buffer.shape)

    def cell(self, position: int, indices: tuple[int, ...] = ()) -> Any:
        """A NumPy float or a Python integer, as in the simulator."""
        param = self.params[position]
        if isinstance(param, ir.Var) and param in self.sizes:
            return self.sizes[param]
        state = _mixed(self.seed << 32 | position)
        for index in indices:
            state = _mixed(state + index)
        if ir.dtypes.is_float(param.dtype):
            start, stop = _FLOAT_RANGES[self.seed]
            return numpy_type(param.dtype)(start + (stop - start) * state / 2**64)
        low, high = _INTEGER_RANGES[self.seed]
        least, most = ir.dtypes.integer_range(param.dtype)
        low, high = max(low, least), min(high, most)
        return low + state % (high - low + 1)

    def arguments(self) -> list[Any]:
        return [
            self._array(position, param) if isinstance(param, ir.Buffer) else self.cell(position)
            for position, param in enumerate(self.params)
        ]

    def _array(self, position: int, buffer: ir.Buffer) -> np.ndarray:
        shape = self.shape(buffer)
        cells = [self.cell(position, at) for at in np.ndindex(shape)] if math.prod(shape) else []
        return np.array(cells, numpy_type(buffer.dtype)).reshape(shape)


def _mixed(state: int) -> int:
    """The SplitMix64 hash."""
    state = (state + 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state ^ state >> 31
