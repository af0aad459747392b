"""Runs a plain loop nest that reads a fragment on the registers that hold it.

Each lane takes the iterations whose cells it holds, so an epilogue costs no trip through memory.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from tirsched import ir
from tirsched.hardware.layouts import lane_layout
from tirsched.hardware.target import Target
from tirsched.polyhedra import Simplifier
from tirsched.primitives import edit

if TYPE_CHECKING:
    from tirsched.hardware.layouts import LaneLayout


def with_register_reads(program: ir.Program, target: Target | None) -> ir.Body:
    if target and not target.is_gpu:
        return program.body
    known, body = Simplifier(program, keep_unit_loops=True), program.body
    for stmt in ir.walk(*body):
        known.enter(stmt)
    for path in ir.walk_paths(program.body):
        store = path[-1]
        reads = {x for x in ir.loads(*ir.expressions(store)) if x.buffer.is_fragment}
        if isinstance(store, ir.Store) and len(reads) == 1 and not store.buffer.is_fragment:
            body = _on_registers(known, body, path, reads.pop())
    return body


def _on_registers(known: Simplifier, body: ir.Body, path: ir.Body, load: ir.Load) -> ir.Body:
    """`body` as it is if the nest does not fit the layout. The final check then says so."""
    launch = next(iter(edit.only(ir.Launch, path)), None)
    if not launch:
        return body
    calls = edit.only(ir.IntrinsicCall, ir.walk(launch))
    uses = [(c, n, t) for c in calls for n, t in enumerate(c.tiles) if t.buffer is load.buffer]
    layout = uses and lane_layout(uses[0][0].intrinsic, uses[0][1])
    if not layout:
        return body
    call, operand, tile = uses[0]
    depth = len(path) - 1
    while isinstance(path[depth - 1], ir.For | ir.If) and len(ir.children(path[depth - 1])) == 1:
        depth -= 1
    chain, lane = edit.only(ir.For, path[depth:]), _lane(launch, layout.lanes)
    values, elements, within, indices = {}, [], [], list(load.indices)
    for axis, dim in enumerate(tile.dims):
        if dim is None:
            return body
        steps = [loop for loop in chain if _is_unit_step(known, indices[dim], loop)]
        step = steps[-1] if steps else edit.serial(ir.Var("cell"), 1)
        indices[dim] = indices[dim] if steps else ir.index_op("+", indices[dim], step.var)
        values[step.var], own = _own_cells(layout, axis, step, lane)
        elements += [(weight, axis, loop) for weight, loop in own]
        within.append(ir.index_op("<", step.var, ir.index_op("+", step.start, step.extent)))
    top = next((loop for loop in chain if loop.var in values), path[-1])
    sizes = dict(zip(tile.dims, layout.shape))
    counts = (ir.index_op("//", e, sizes.get(dim, 1)) for dim, e in enumerate(load.buffer.shape))
    shape = (*counts, ir.integer(layout.elements))
    registers = ir.Buffer(f"{load.buffer.name}_lane", shape, load.dtype, "local")
    numbers = (ir.index_op("//", x, sizes.get(dim, 1)) for dim, x in enumerate(indices))
    cell = [indices[dim] for dim in tile.dims if dim is not None]
    held = ir.Load(registers, (*numbers, _element(layout, cell)))

    below = path[path.index(top) : -1]
    inner = ir.map_exprs(path[-1:], lambda expr: held if expr == load else expr)
    for branch in reversed(edit.only(ir.If, below)):
        inner = (replace(branch, body=inner),)
    loops = [loop for _, _, loop in sorted(elements, key=lambda item: (-item[0], item[1]))]
    if elements and min(weight for weight, _, _ in elements) == 1:
        loops[-1] = replace(loops[-1], kind="vectorized")
    others = [loop for loop in edit.only(ir.For, below) if loop.var not in values]
    nest = ir.substitute(edit.nest(others + loops, ir.If(ir.all_of(within), inner)), values)
    unpack = ir.Unpack(registers, load.buffer, call.intrinsic, operand, tile.dims)
    return ir.replace_stmt(body, top, (ir.Allocate(registers), unpack, *nest))


def _lane(launch: ir.Launch, lanes: int) -> ir.Expr:
    index: ir.Expr = ir.integer(0)
    for axis in (axis for axis in launch.axes if axis.thread in ir.THREAD_AXES):
        index = ir.index_op("+", ir.index_op("*", index, axis.extent), axis.var)
    return ir.index_op("%", index, lanes)


def _is_unit_step(known: Simplifier, index: ir.Expr, loop: ir.For) -> bool:
    rest = known.index(ir.index_op("-", index, loop.var))
    return loop.var not in ir.variables(rest) and isinstance(loop.extent, ir.Const)


def _own_cells(
    layout: LaneLayout, axis: int, loop: ir.For, lane: ir.Expr
) -> tuple[ir.Expr, list[tuple[int, ir.For]]]:
    """The iterations of a loop that are a lane's, and the loops over them by their weights."""
    extent, size = ir.constant_value(loop.extent) or 0, layout.shape[axis]
    value, loops = loop.start, []
    for divisor, radix, _, weight in (d for d in layout.lane_digits if d[2] == axis):
        value = ir.index_op("+", value, ir.digit(lane, divisor, radix, weight))
    digits = [(radix, weight) for _, radix, along, weight in layout.element_digits if along == axis]
    for radix, weight in (*digits, (extent, size)):
        if (count := min(radix, -(-extent // weight))) > 1:
            var = ir.Var(f"{loop.var.name}_{weight}", loop.var.dtype)
            loops.append((weight, replace(edit.serial(var, count), kind="unrolled")))
            value = ir.index_op("+", value, ir.index_op("*", var, weight))
    return value, loops


def _element(layout: LaneLayout, cell: list[ir.Expr]) -> ir.Expr:
    element: ir.Expr = ir.integer(0)
    for divisor, radix, axis, weight in layout.element_digits:
        element = ir.index_op("+", element, ir.digit(cell[axis], weight, radix, divisor))
    return element
