"""How the cells of a tile are dealt out to the lanes that run an intrinsic together."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from tirsched import ir
from tirsched.hardware import radix
from tirsched.hardware.lane_views import lanes_view
from tirsched.hardware.registry import lookup

if TYPE_CHECKING:
    from tirsched.hardware.nests import Nest
    from tirsched.hardware.operands import Operand
    from tirsched.polyhedra import Affine

Cell: TypeAlias = tuple[int, ...]

OPAQUE_BYTES = 32  # what each lane sets aside for a fragment whose layout is not published


@dataclass(frozen=True, repr=False)
class LaneTable:
    """A function from a lane, and maybe one of its elements, to a cell. It compares by value."""

    cells: tuple[tuple[Cell, ...], ...]

    def __call__(self, lane: int, element: int = 0) -> Cell:
        return self.cells[lane][element]

    def __repr__(self) -> str:
        return f"<{len(self.cells)} lanes of {self.elements}>"

    def __str__(self) -> str:
        return lanes_view(self).text

    def _repr_html_(self) -> str:
        return lanes_view(self)._repr_html_()

    @property
    def elements(self) -> int:
        return len(self.cells[0])

    def _is_layout_of(self, shape: Cell, lanes: int) -> bool:
        form = self._as_digits
        is_whole = lanes * self.elements == math.prod(shape)
        fits = form is not None and (form.shape, form.lanes) == (shape, lanes)
        return fits and is_whole and self._is_one_to_one

    @functools.cached_property
    def _is_one_to_one(self) -> bool:
        held = [cell for cells in self.cells for cell in cells]
        return len(set(held)) == len(held) and min(map(min, held)) >= 0

    @functools.cached_property
    def _as_digits(self) -> LaneLayout | None:
        cells = np.array(self.cells, np.int64)
        by_lane, by_element = radix.digits_of(cells[:, 0]), radix.digits_of(cells[0])
        if by_lane is None or by_element is None or (cells != cells[:, :1] + cells[:1]).any():
            return None
        shape = tuple((cells.max(axis=(0, 1)) + 1).tolist())
        digits = map(_layout_digits, (by_lane, by_element))
        return LaneLayout(shape, len(cells), self.elements, *digits)


class LayoutDigit(NamedTuple):
    """A cell's index along `dimension` includes `x // divisor % radix * weight`."""

    divisor: int
    radix: int
    dimension: int
    weight: int


class LaneLayout(NamedTuple):
    """The cell that a lane holds in an element: the digits of both, summed by dimension."""

    shape: Cell
    lanes: int
    elements: int
    lane_digits: tuple[LayoutDigit, ...]
    element_digits: tuple[LayoutDigit, ...]


def lane_layout(name: str, position: int) -> LaneLayout | None:
    """The layout of an intrinsic's operand, if it is a fragment whose layout is such a sum."""
    intrinsic = lookup(name)
    operand = intrinsic.meaning.buffers[position]
    table = intrinsic.operands[operand.name].layout
    return table._as_digits if isinstance(table, LaneTable) else None


def cell_forms(table: LaneTable, element: int, lane: Affine) -> tuple[Affine, ...]:
    """The indices of the cell in one element, as functions of the lane."""
    forms = radix.formula(_of_element(table, element), lane)
    assert forms is not None  # the record would have been refused
    return forms


def _of_element(table: LaneTable, element: int) -> radix.Table:
    """A row for each lane."""
    return np.array([cells[element] for cells in table.cells], np.int64)


def _layout_digits(digits: list[radix.Digit]) -> tuple[LayoutDigit, ...]:
    return tuple(
        LayoutDigit(digit.step, digit.extent, dimension, weight)
        for digit in digits
        for dimension, weight in enumerate(digit.effect)
        if weight
    )


def tabulate_layout(layout: Callable[..., Sequence[int]], shape: Cell, lanes: int) -> LaneTable:
    if isinstance(layout, LaneTable) and layout._is_layout_of(shape, lanes):
        return layout
    elements, leftover = divmod(math.prod(shape), lanes)
    if leftover:
        raise ValueError(f"{math.prod(shape)} cells cannot be shared evenly by {lanes} lanes")
    table = _tabulate(layout, shape, lanes, elements)
    holders: dict[Cell, tuple[int, int]] = {}
    for holder in itertools.product(range(lanes), range(elements)):
        if (other := holders.setdefault(table(*holder), holder)) != holder:
            raise ValueError(
                f"the layout is not one to one: (lane, element) = {other} and {holder} both "
                f"hold cell {table(*holder)}"
            )
    return table


def tabulate_addresses(address: Callable[..., Sequence[int]], shape: Cell, lanes: int) -> LaneTable:
    return _tabulate(lambda lane, _: address(lane), shape, lanes, 1)


def _tabulate(
    function: Callable[..., Sequence[int]], shape: Cell, lanes: int, elements: int
) -> LaneTable:
    def cell(lane: int, element: int) -> Cell:
        value = function(lane, element)
        indices = tuple(map(operator.index, value if isinstance(value, Sequence) else (value,)))
        if len(indices) != len(shape) or any(not 0 <= i < n for i, n in zip(indices, shape)):
            raise ValueError(f"lane {lane} is given cell {indices}, outside the shape {shape}")
        return indices

    table = LaneTable(tuple(tuple(cell(n, e) for e in range(elements)) for n in range(lanes)))
    if any(radix.digits_of(_of_element(table, e)) is None for e in range(elements)):
        raise ValueError(
            "each index must be a sum of digits of the lane, such as lane // 4 % 2 * 8"
        )
    return table


def shared_out(
    nest: Nest, operands: Mapping[str, Operand], lanes: int
) -> dict[ir.Load, LaneTable] | None:
    """Deals the iterations of a meaning out to the lanes, and gives the cells of each access.

    That works if it is one unconditional store of loaded values, and the fragment cells of each
    iteration lie in the same element of the same lane.
    """
    statement, *others = nest.statements
    if others or statement.guards or statement.conditions:
        return None
    blanked = ir.map_expr(statement.store.value, lambda e: ir.TRUE if isinstance(e, ir.Load) else e)
    layouts = {a: operands[a.buffer.name].layout for a in statement.accesses}
    anchor = next(((a, t) for a, t in layouts.items() if isinstance(t, LaneTable)), None)
    if anchor is None or ir.variables(blanked):
        return None
    iterations = nest.iterations(statement)
    visited = {}
    for access in layouts:
        forms = [moving + fixed for moving, fixed in map(nest.split, access.indices)]
        visited[access] = [tuple(row) for row in iterations.table(forms).tolist()]
    iteration_of = {cell: n for n, cell in enumerate(visited[anchor[0]])}
    counts = {len(iteration_of), len(set(visited[statement.target])), len(iterations)}
    if counts != {lanes * anchor[1].elements}:
        return None
    tables = {
        access: LaneTable(tuple(tuple(cells[iteration_of[c]] for c in n) for n in anchor[1].cells))
        for access, cells in visited.items()
    }
    for access, table in tables.items():
        regular = all(radix.digits_of(_of_element(table, e)) for e in range(table.elements))
        crosses = access.buffer is statement.store.buffer and table != tables[statement.target]
        if not regular or crosses or layouts[access] not in (None, table):
            return None
    return tables
