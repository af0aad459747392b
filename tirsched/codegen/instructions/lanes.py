"""What one lane does for a collective intrinsic, read from its record's tables."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tirsched import ir, polyhedra
from tirsched.codegen.instructions.fragments import register_array
from tirsched.hardware.expansion import cell
from tirsched.hardware.layouts import LaneTable, cell_forms
from tirsched.hardware.record import Intrinsic, lane_share, nest_of, scalars_of
from tirsched.ir.fragments import register_of

if TYPE_CHECKING:
    from tirsched.codegen.emitter import Emitter


def lane_cell(emitter: Emitter, table: LaneTable, element: int) -> tuple[ir.Expr, ...]:
    """The operand's indices that a table gives to the thread that is running."""
    lanes = len(table.cells)
    lane = polyhedra.Dim("lane", 0, lanes - 1)
    names = {lane: emitter.lane(lanes)}
    return tuple(polyhedra.to_expr(form, names) for form in cell_forms(table, element, lane.value))


def own_share(emitter: Emitter, intrinsic: Intrinsic, call: ir.IntrinsicCall) -> ir.Body:
    """A store for each element, for an intrinsic with no source whose tables no loops give."""
    (statement,), share = nest_of(intrinsic).statements, lane_share(intrinsic)
    assert share
    tiles = dict(zip(intrinsic.meaning.buffers, call.tiles))
    arrays = {t.buffer: register_array(t.buffer) for t in call.tiles if t.buffer.fragment}
    emitter.buffers |= {array: emitter.buffer(buffer) for buffer, array in arrays.items()}

    def store(element: int) -> ir.Store:
        def place(access: ir.Load) -> ir.Load:
            tile = tiles[access.buffer]
            if tile.buffer in arrays:
                register = ir.index_op("+", register_of(tile.buffer, tile.origin), element)
                return ir.Load(arrays[tile.buffer], (register,))
            indices = lane_cell(emitter, share.cells[access], element)
            return ir.Load(tile.buffer, cell(tile, indices))

        target = place(statement.target)
        value = ir.map_expr(
            statement.store.value, lambda e: place(e) if isinstance(e, ir.Load) else e
        )
        return ir.Store(target.buffer, target.indices, value, call.location)

    own = {scalar: ir.Var(scalar.name, scalar.dtype) for scalar in scalars_of(intrinsic)}
    stores = ir.substitute(tuple(map(store, range(share.iterations.elements))), own)
    return *map(ir.Let, own.values(), call.scalars), *stores
