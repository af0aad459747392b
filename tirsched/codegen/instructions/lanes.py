"""What one lane does for a collective intrinsic, as IR."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tirsched import ir, polyhedra
from tirsched.hardware.expansion import cell
from tirsched.hardware.layouts import LaneTable, cell_forms
from tirsched.hardware.record import Intrinsic, lane_cells, nest_of

if TYPE_CHECKING:
    from tirsched.codegen.emitter import Emitter


def lane_cell(emitter: Emitter, table: LaneTable, element: int) -> tuple[ir.Expr, ...]:
    """The operand's indices that a table gives to the thread that is running."""
    lanes = len(table.cells)
    lane = polyhedra.Dim("lane", 0, lanes - 1)
    names = {lane: emitter.lane(lanes)}
    return tuple(polyhedra.to_expr(form, names) for form in cell_forms(table, element, lane.value))


def own_share(emitter: Emitter, intrinsic: Intrinsic, call: ir.IntrinsicCall) -> ir.Body:
    """The iterations of the meaning whose fragment cells the lane holds.

    Neighbours in memory go in one vectorized loop, which moves them together if they are aligned.
    """
    (statement,), tables = nest_of(intrinsic).statements, lane_cells(intrinsic) or {}
    tiles = dict(zip(intrinsic.meaning.buffers, call.tiles))
    elements = tables[statement.target].elements
    in_memory = [t for access, t in tables.items() if not tiles[access.buffer].buffer.is_fragment]
    width = min(map(_neighbours, in_memory), default=elements)

    def run_from(first: int) -> ir.Stmt:
        step = ir.Var("element")

        def place(access: ir.Load) -> ir.Load:
            tile = tiles[access.buffer]
            if tile.buffer.is_fragment:
                return emitter.fragments[tile.buffer].element(tile, ir.index_op("+", first, step))
            *outer, last = lane_cell(emitter, tables[access], first)
            return ir.Load(tile.buffer, cell(tile, (*outer, ir.index_op("+", last, step))))

        target = place(statement.target)
        value = ir.map_expr(
            statement.store.value, lambda e: place(e) if isinstance(e, ir.Load) else e
        )
        store = ir.Store(target.buffer, target.indices, value, call.location)
        return ir.For(step, ir.integer(0), ir.integer(width), (store,), "vectorized")

    return tuple(map(run_from, range(0, elements, width)))


def _neighbours(table: LaneTable) -> int:
    """The greatest power of two such that a lane's elements come in runs that long along a row."""
    cells, width = np.array(table.cells), 1
    while table.elements % (width * 2) == 0:
        steps = np.diff(cells.reshape(-1, width * 2, cells.shape[-1]), axis=1)
        if steps[..., :-1].any() or (steps[..., -1] != 1).any():
            break
        width *= 2
    return width
