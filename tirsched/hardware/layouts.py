"""How the cells of a tile are dealt out to the lanes that run an intrinsic together."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from tirsched import ir
from tirsched.hardware import radix
from tirsched.ir.fragments import Digit, Fragment, Opaque

if TYPE_CHECKING:
    from tirsched.hardware.nests import Nest
    from tirsched.hardware.operands import Operand
    from tirsched.polyhedra import Affine

Cell: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, repr=False)
class LaneTable:
    """A function from a lane, and maybe one of its elements, to a cell. It compares by value."""

    cells: tuple[tuple[Cell, ...], ...]

    def __call__(self, lane: int, element: int = 0) -> Cell:
        return self.cells[lane][element]

    def __repr__(self) -> str:
        return f"<{len(self.cells)} lanes of {self.elements}>"

    def __str__(self) -> str:
        from tirsched.hardware.lane_views import lanes_view

        return lanes_view(self).text

    def _repr_html_(self) -> str:
        from tirsched.hardware.lane_views import lanes_view

        return lanes_view(self)._repr_html_()

    @property
    def elements(self) -> int:
        return len(self.cells[0])

    def _is_layout_of(self, shape: Cell, lanes: int) -> bool:
        is_whole = len(self.cells) == lanes and lanes * self.elements == math.prod(shape)
        return is_whole and self._digits is not None and self._box == shape

    @functools.cached_property
    def _box(self) -> Cell | None:
        """The least shape that holds the cells, if they are distinct."""
        held = [cell for cells in self.cells for cell in cells]
        if len(set(held)) < len(held) or min(map(min, held)) < 0:
            return None
        return tuple(max(indices) + 1 for indices in zip(*held))

    @functools.cached_property
    def _digits(self) -> tuple[list[radix.Digit], list[radix.Digit]] | None:
        cells = np.array(self.cells, np.int64)
        by_lane, by_element = radix.digits_of(cells[:, 0]), radix.digits_of(cells[0])
        is_sum = (cells + cells[0, 0] == cells[:, :1] + cells[:1]).all()
        if by_lane is None or by_element is None or not is_sum:
            return None
        return by_lane, by_element


def table_digits(table: LaneTable) -> tuple[list[radix.Digit], list[radix.Digit]] | None:
    """The digits of the lane and of the element, if each cell is the first plus their effects."""
    return table._digits


def as_fragment(
    layout: LaneTable | str, extents: Cell, dims: tuple[int | None, ...], lanes: int
) -> Fragment:
    """An operand's layout, for a buffer along whose `dims` the operand lies."""
    if isinstance(layout, str) or not layout._digits or any(layout(0, 0)):
        return Fragment(extents, lanes, opaque=Opaque(layout, dims))
    by_lane, by_element = (
        tuple(
            Digit(dim, weight, digit.extent, digit.step)
            for digit in digits
            for dim, weight in zip(dims, digit.effect)
            if weight and dim is not None
        )
        for digits in layout._digits
    )
    return Fragment(extents, lanes, by_lane, by_element)


def cell_forms(table: LaneTable, element: int, lane: Affine) -> tuple[Affine, ...]:
    """The indices of the cell in one element, as functions of the lane."""
    forms = radix.formula(_of_element(table, element), lane)
    assert forms is not None  # the record would have been refused
    return forms


def _of_element(table: LaneTable, element: int) -> radix.Table:
    """A row for each lane."""
    return np.array([cells[element] for cells in table.cells], np.int64)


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


class Share(NamedTuple):
    """For each lane and element, one iteration of a meaning's store."""

    iterations: LaneTable  # the values of its loops' variables
    cells: dict[ir.Load, LaneTable]  # of each access
    neighbours: int  # so many elements at a time lie side by side in every operand in memory


def shared_out(nest: Nest, operands: Mapping[str, Operand], lanes: int) -> Share | None:
    """Deals the iterations of a meaning out to the lanes.

    That works if it is one unconditional store of loaded values, and the fragment cells of each
    iteration lie in the same element of the same lane.
    """
    statement, *others = nest.statements
    if others or statement.guards or statement.conditions:
        return None
    blanked = ir.map_expr(statement.store.value, lambda e: ir.TRUE if isinstance(e, ir.Load) else e)
    layouts = {a: operands[a.buffer.name].layout for a in statement.accesses}
    anchor = next(((a, t) for a, t in layouts.items() if isinstance(t, LaneTable)), None)
    if anchor is None or any(loop.var in ir.variables(blanked) for loop in statement.loops):
        return None
    iterations = nest.iterations(statement)

    def values(exprs: Iterable[ir.Expr]) -> list[Cell]:
        forms = [moving + fixed for moving, fixed in map(nest.split, exprs)]
        return [tuple(row) for row in iterations.table(forms).tolist()]

    visited = {access: values(access.indices) for access in layouts}
    iteration_of = {cell: n for n, cell in enumerate(visited[anchor[0]])}
    counts = {len(iteration_of), len(set(visited[statement.target])), len(iterations)}
    if counts != {lanes * anchor[1].elements}:
        return None
    order = [[iteration_of[cell] for cell in held] for held in anchor[1].cells]

    def dealt(rows: list[Cell]) -> LaneTable:
        return LaneTable(tuple(tuple(rows[n] for n in own) for own in order))

    tables = {access: dealt(cells) for access, cells in visited.items()}
    for access, table in tables.items():
        regular = all(radix.digits_of(_of_element(table, e)) for e in range(table.elements))
        crosses = access.buffer is statement.store.buffer and table != tables[statement.target]
        if not regular or crosses or layouts[access] not in (None, table):
            return None
    in_memory = (table for access, table in tables.items() if layouts[access] is None)
    neighbours = min(map(_neighbours, in_memory), default=1)
    return Share(dealt(values(loop.var for loop in statement.loops)), tables, neighbours)


def _neighbours(table: LaneTable) -> int:
    """The greatest power of two such that a lane's elements come in runs that long along a row."""
    cells, width = np.array(table.cells), 1
    while table.elements % (width * 2) == 0:
        steps = np.diff(cells.reshape(-1, width * 2, cells.shape[-1]), axis=1)
        if steps[..., :-1].any() or (steps[..., -1] != 1).any():
            break
        width *= 2
    return width
