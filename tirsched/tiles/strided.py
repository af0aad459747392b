"""A tile's numbers, from which each consumer's form of it is made."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tirsched.errors import ScheduleError
from tirsched.ir.expr_printer import tuple_text
from tirsched.tiles.formula import Number, names_in


@dataclass(frozen=True)
class Irregularity:
    """Why an access has no strided form."""

    dimension: int | None  # of the buffer; None if no one dimension is the cause
    kind: str  # indirect, modular, nonlinear, triangular, gaps, conditional or undecided
    reason: str

    def __str__(self) -> str:
        where = "" if self.dimension is None else f"dimension {self.dimension}: "
        return where + self.reason


class Nest(NamedTuple):
    loops: Mapping[str, tuple[Number, Number] | None]  # start and extent, where they are affine
    sizes: Mapping[str, int]  # the least value of each

    def varies(self, *numbers: Number) -> bool:
        """Whether any of them depends on a loop."""
        return any(name in self.loops for name in names_in(numbers))

    def checked(self, values: Mapping[str, int], *, loops: bool) -> dict[str, int]:
        known = [*self.loops, *self.sizes] if loops else list(self.sizes)
        checked = {}
        for name, value in values.items():
            if name not in known:
                what = "loop or size" if loops else "size"
                raise TypeError(f"there is no {what} {name!r}; give {', '.join(known) or 'none'}")
            try:
                checked[name] = operator.index(value)
            except TypeError:
                raise TypeError(f"{name} must be an integer, not {value!r}") from None
            if name in self.sizes and value < self.sizes[name]:
                raise ValueError(f"{name} must be at least {self.sizes[name]}, not {value}")
        return checked


class Extent(NamedTuple):
    """Along one of the buffer's own dimensions: the indices from `start`, in `low..stop - 1`."""

    size: Number
    start: Number
    length: Number
    step: Number
    low: Number
    stop: Number


class Backing(NamedTuple):
    """What the consumers need to know about the buffer behind a view."""

    name: str  # as the user wrote it
    extents: tuple[Extent, ...]
    is_dense: bool
    is_private: bool  # allocated inside a loop
    is_input: bool  # read before the loops write it
    starts_outside: tuple[int, ...]  # the dimensions of the view whose offset may be negative
    nest: Nest


@dataclass(frozen=True, repr=False)
class StridedBlock:
    """The fields of a `Tile`, which says what they mean."""

    buffer: str
    dtype: str
    reads: bool
    writes: bool
    base: Number
    shape: tuple[Number, ...]
    strides: tuple[Number, ...]
    block_shape: tuple[Number, ...]
    offsets: tuple[Number, ...]
    boundary_check: tuple[int, ...]  # the dimensions in which the block may pass an edge
    guard: Number
    irregular: tuple[Irregularity, ...]
    _backing: Backing = field(compare=False)

    def __repr__(self) -> str:
        verb = " and ".join(["reads"] * self.reads + ["writes"] * self.writes)
        parts = [
            f"block {self.block_shape} at {self.offsets} of {self.dtype} {self.shape}",
            f"strides {self.strides}",
        ]
        parts += [f"base {self.base}"] * (self.base != 0)
        parts += [f"check {tuple_text(map(str, self.boundary_check))}"] * bool(self.boundary_check)
        parts += [f"if {self.guard}"] * (self.guard is not True)
        parts += [f"irregular ({irregularity})" for irregularity in self.irregular]
        return f"<{verb} {self.buffer}: {', '.join(parts)}>"


# These are functions, so that they are no part of what users get.


def backing_of(tile: StridedBlock) -> Backing:
    return tile._backing


def fixed_block(tile: StridedBlock, consumer: str) -> tuple[int, ...]:
    """The block's shape, for a consumer that needs it regular and constant."""
    if tile.irregular:
        reasons = "; ".join(map(str, tile.irregular))
        raise ScheduleError(
            f"{tile.buffer} has no strided form, so it needs plain pointers: {reasons}"
        )
    if names := names_in(tile.block_shape):
        raise ScheduleError(
            f"{consumer} needs a constant block, but that of {tile.buffer} is "
            f"{tile.block_shape}; split the loop, or call at({names[0]}=...)"
        )
    return tuple(size for size in tile.block_shape if isinstance(size, int))


def position(tiles: Sequence[StridedBlock], key: str | tuple[str, int]) -> int:
    """Which tile a key means. A buffer answers to its printed name and to its own."""
    name, which = key if isinstance(key, tuple) and len(key) == 2 else (key, None)
    found = [n for n, tile in enumerate(tiles) if tile.buffer == name]
    found = found or [n for n, tile in enumerate(tiles) if tile._backing.name == name]
    if not found:
        names = ", ".join(dict.fromkeys(tile.buffer for tile in tiles)) or "none"
        raise KeyError(f"the loop touches no buffer {name!r}; it touches {names}")
    if which is None and len(found) == 1:
        return found[0]
    if isinstance(which, int) and -len(found) <= which < len(found):
        return found[which]
    choices = "; ".join(f"[{name!r}, {n}] {tiles[at]}" for n, at in enumerate(found))
    raise KeyError(f"choose among the tiles of {name}: {choices}")
