"""Which lane holds each cell of a fragment, found by listing what every lane holds."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from tirsched.hardware.layouts import Cell, LaneTable
from tirsched.hardware.operands import shape_of
from tirsched.hardware.registry import lookup
from tirsched.ir import IntrinsicCall
from tirsched.ir.fragments import Digit, Fragment

Dims = tuple[int | None, ...]  # as in a `Tile`


@functools.lru_cache(maxsize=16)
def holders(layout: Fragment) -> dict[Cell, tuple[int, int]]:
    """The lane and the element of each cell of a tile."""

    def parts(count: int, digits: Sequence[Digit]) -> Iterator[tuple[int, list[int]]]:
        for number in range(count):
            cell = [0] * len(layout.tile_shape)
            for digit in digits:
                cell[digit.dimension] += number // digit.step % digit.radix * digit.weight
            yield number, cell

    lanes = parts(layout.lanes, layout.lane_digits)
    elements = parts(layout.elements, layout.element_digits)
    return {
        tuple(map(sum, zip(first, step))): (lane, element)
        for (lane, first), (element, step) in itertools.product(lanes, elements)
    }


@functools.lru_cache(maxsize=16)
def numbering(layout: Fragment) -> Callable[[Cell, Cell], int]:
    """`number` for one layout, which every lane asks about the same cells."""
    return functools.lru_cache(maxsize=1 << 15)(functools.partial(number, layout))


def number(layout: Fragment, shape: Cell, cell: Cell) -> int:
    """Of the register that holds a cell. In an opaque layout, of the first of its tile."""
    tile = 0
    for index, size, extent in zip(cell, shape, layout.tile_shape):
        tile = tile * len(range(0, size, extent)) + index // extent
    within = tuple(index % extent for index, extent in zip(cell, layout.tile_shape))
    return tile * layout.elements + (0 if layout.opaque else holders(layout)[within][1])


def misfit(call: IntrinsicCall) -> str | None:
    """Says which operand the instruction would look for in other registers than hold it."""
    intrinsic = lookup(call.intrinsic)
    for operand, tile in zip(intrinsic.meaning.buffers, call.tiles):
        layout, needed = tile.buffer.fragment, intrinsic.operands[operand.name].layout
        if not layout:
            continue
        extents = _along_buffer(tile.dims, len(tile.origin), shape_of(operand), 1)
        if layout.opaque or not isinstance(needed, LaneTable):
            fits = (layout.tile_shape, layout.opaque) == (extents, (needed, tile.dims))
        else:
            fits = _holds_in_order(layout, needed, tile.dims, extents)
        fits = fits and layout.lanes == intrinsic.lanes
        if not fits:
            return f"{call.intrinsic} needs {tile.buffer.name} in another layout"
    return None


@functools.lru_cache(maxsize=64)
def _holds_in_order(layout: Fragment, needed: LaneTable, dims: Dims, extents: Cell) -> bool:
    """Whether, wherever the operand may lie in a tile, its elements follow from its origin's."""
    held = holders(layout)
    for origin in itertools.product(*map(range, itertools.repeat(0), layout.tile_shape, extents)):
        for lane, cells in enumerate(needed.cells):
            for element, cell in enumerate(cells):
                steps = _along_buffer(dims, len(origin), cell, 0)
                there = tuple(map(sum, zip(origin, steps)))
                if held.get(there) != (lane, held[origin][1] + element):
                    return False
    return True


def _along_buffer(dims: Dims, rank: int, numbers: Cell, elsewhere: int) -> Cell:
    given = dict(zip(dims, numbers))
    return tuple(given.get(dim, elsewhere) for dim in range(rank))
