"""How a buffer is spread over the registers of the lanes that hold it together."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tirsched.ir.build import constant_value, digit, index_op, integer
from tirsched.ir.expr import Buffer, Expr

OPAQUE_BYTES = 32  # what each lane sets aside for a tile whose layout is not published


class Digit(NamedTuple):
    """A digit that a cell's index shares with the number of its lane, or of its element:

    index[dimension] // weight % radix == number // step % radix
    """

    dimension: int
    weight: int
    radix: int
    step: int


class Opaque(NamedTuple):
    """A layout that only intrinsics can use."""

    key: Hashable  # the name of one that is not published, or a table that no digits give
    dims: tuple[int | None, ...]  # as in a `Tile`

    def __str__(self) -> str:
        return f"opaque={self.key!r}, dims={self.dims}"


@dataclass(frozen=True)
class Fragment:
    """The buffer is cut into tiles of one shape, each held by `lanes` consecutive threads.

    Every lane has the same number of *elements* of a tile. Its registers hold those of the first
    tile, then those of the next in row-major order, and so on.
    """

    tile_shape: tuple[int, ...]
    lanes: int
    lane_digits: tuple[Digit, ...] = ()
    element_digits: tuple[Digit, ...] = ()
    opaque: Opaque | None = None  # in place of digits

    def __post_init__(self) -> None:
        if not self.opaque and not self._is_one_to_one():
            raise ValueError(f"{self} does not give each cell a register of its own")

    def _is_one_to_one(self) -> bool:
        digits = self.lane_digits + self.element_digits
        return (
            _counts_to(self.lanes, ((d.step, d.radix) for d in self.lane_digits))
            and _counts_to(self.elements, ((d.step, d.radix) for d in self.element_digits))
            and all(d.dimension in range(len(self.tile_shape)) for d in digits)
            and all(
                _counts_to(extent, ((d.weight, d.radix) for d in digits if d.dimension == n))
                for n, extent in enumerate(self.tile_shape)
            )
        )

    @property
    def is_unpublished(self) -> bool:
        return self.opaque is not None and isinstance(self.opaque.key, str)

    @property
    def elements(self) -> int:
        return (
            OPAQUE_BYTES // 4 if self.is_unpublished else math.prod(self.tile_shape) // self.lanes
        )

    def serves(self, needed: Fragment) -> bool:
        """Whether each aligned tile of another layout lies in consecutive registers of this one.

        It does if the lanes agree, and its elements are the low digits of this one's.
        """
        if self.opaque or needed.opaque or self.elements % needed.elements:
            return self == needed
        count = needed.elements
        low = [d._replace(radix=min(d.radix, count // d.step)) for d in self.element_digits]
        return (
            (self.lanes, self.lane_digits) == (needed.lanes, needed.lane_digits)
            and tuple(digit for digit in low if digit.radix > 1) == needed.element_digits
            and all(d.radix % max(cut.radix, 1) == 0 for d, cut in zip(self.element_digits, low))
            and len(self.tile_shape) == len(needed.tile_shape)
            and all(mine % theirs == 0 for mine, theirs in zip(self.tile_shape, needed.tile_shape))
        )

    def __str__(self) -> str:
        lane, element = (list(map(tuple, x)) for x in (self.lane_digits, self.element_digits))
        layout = self.opaque or f"lane_digits={lane}, element_digits={element}"
        return f"T.fragment({self.tile_shape}, lanes={self.lanes}, {layout})"


def _counts_to(total: int, places: Iterable[tuple[int, int]]) -> bool:
    """Whether digits with these place values and radices spell each number below `total` once."""
    count = 1
    for value, radix in sorted(places):
        if value != count or radix < 2:
            return False
        count *= radix
    return count == total


def register_type(buffer: Buffer) -> str:
    return "uint32" if _layout(buffer).is_unpublished else buffer.dtype


def register_count(buffer: Buffer) -> int | None:
    """In each lane, if the buffer's shape is constant."""
    tiles = [constant_value(count) for count in _tile_counts(buffer)]
    if None in tiles:
        return None
    return math.prod(max(count or 1, 1) for count in tiles) * _layout(buffer).elements


def register_of(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    """Which of its lane's registers holds a cell. In an opaque layout, the first of its tile."""
    layout = _layout(buffer)
    tile: Expr = integer(0)
    for index, extent, count in zip(indices, layout.tile_shape, _tile_counts(buffer), strict=True):
        if constant_value(count) != 1:
            tile = index_op("+", index_op("*", tile, count), index_op("//", index, extent))
    first = index_op("*", tile, layout.elements)
    return index_op("+", first, _number(layout.element_digits, indices))


def lane_of(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    """The lane that holds a cell, in a layout that is not opaque."""
    return _number(_layout(buffer).lane_digits, indices)


def _number(digits: Iterable[Digit], indices: Sequence[Expr]) -> Expr:
    number: Expr = integer(0)
    for dimension, weight, radix, step in digits:
        number = index_op("+", number, digit(indices[dimension], weight, radix, step))
    return number


def _tile_counts(buffer: Buffer) -> list[Expr]:
    sizes = zip(buffer.shape, _layout(buffer).tile_shape, strict=True)
    return [index_op("//", index_op("+", size, extent - 1), extent) for size, extent in sizes]


def _layout(buffer: Buffer) -> Fragment:
    if buffer.fragment is None:
        raise ValueError(f"{buffer.name} has no layout in registers")
    return buffer.fragment
