"""Runs a plain loop nest that touches a fragment on the registers that hold it.

Each lane takes the iterations whose cells it holds, so an epilogue costs no trip through memory.
"""

from __future__ import annotations

from dataclasses import replace

from tirsched import ir
from tirsched.hardware.thread_axes import thread_index
from tirsched.ir.fragments import Fragment
from tirsched.lowering.fragments import MOST_VECTOR_LANES, first_layouts
from tirsched.polyhedra import Simplifier
from tirsched.primitives import edit


def with_register_reads(program: ir.Program) -> ir.Body:
    known, body = Simplifier(program, keep_unit_loops=True), program.body
    for stmt in ir.walk(*body):
        known.enter(stmt)
    for launch in edit.only(ir.Launch, ir.walk(*program.body)):
        layouts = {b: layout for b, layout in first_layouts(launch).items() if not layout.opaque}
        for path in ir.walk_paths(launch.body) if layouts else ():
            if not isinstance(store := path[-1], ir.Store):
                continue
            accesses = ir.Load(store.buffer, store.indices), *ir.loads(*ir.expressions(store))
            # The first decides. The last proof shows whether the lanes hold the others' cells too.
            if leader := next((x for x in accesses if x.buffer in layouts), None):
                layout = layouts[leader.buffer]
                lane = ir.index_op("%", thread_index(launch), layout.lanes)
                body = ir.replace_stmt(body, *_by_lane(known, path, leader, layout, lane))
    return body


def _by_lane(
    known: Simplifier, path: ir.Body, access: ir.Load, layout: Fragment, lane: ir.Expr
) -> tuple[ir.Stmt, ir.Body]:
    """The top of the nest around an access, and one lane's share of that nest."""
    depth = len(path) - 1
    while depth and _only_wraps(path[depth - 1]):
        depth -= 1
    chain = edit.only(ir.For, path[depth:])
    values, elements, within = {}, [], []
    for dim, index in enumerate(access.indices):
        if layout.tile_shape[dim] == 1:
            continue
        steps = [loop for loop in chain if _is_unit_step(known, index, loop)]
        step = steps[-1] if steps else edit.serial(ir.Var("cell"), 1)
        values[step.var], own = _own_cells(layout, dim, step, lane)
        elements += [(weight, dim, loop) for weight, loop in own]
        within.append(ir.index_op("<", step.var, ir.index_op("+", step.start, step.extent)))
    top = next((loop for loop in chain if loop.var in values), path[-1])
    below, inner = path[path.index(top) : -1], path[-1:]
    for branch in reversed(edit.only(ir.If, below)):
        inner = (replace(branch, body=inner),)
    loops = [loop for _, _, loop in sorted(elements, key=lambda item: (-item[0], item[1]))]
    has_neighbours = any(weight == 1 for weight, _, _ in elements)
    if has_neighbours and (ir.constant_value(loops[-1].extent) or 0) <= MOST_VECTOR_LANES:
        loops[-1] = replace(loops[-1], kind="vectorized")
    others = [loop for loop in edit.only(ir.For, below) if loop.var not in values]
    return top, ir.substitute(edit.nest(others + loops, ir.If(ir.all_of(within), inner)), values)


def _only_wraps(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.For | ir.If) and len(ir.children(stmt)) == 1


def _is_unit_step(known: Simplifier, index: ir.Expr, loop: ir.For) -> bool:
    rest = known.index(ir.index_op("-", index, loop.var))
    return loop.var not in ir.variables(rest) and isinstance(loop.extent, ir.Const)


def _own_cells(
    layout: Fragment, dim: int, loop: ir.For, lane: ir.Expr
) -> tuple[ir.Expr, list[tuple[int, ir.For]]]:
    """The iterations of a loop that are a lane's, and the loops over them by their weights."""
    extent, size = ir.constant_value(loop.extent) or 0, layout.tile_shape[dim]
    value, loops = loop.start, []
    for _, weight, radix, step in (d for d in layout.lane_digits if d.dimension == dim):
        value = ir.index_op("+", value, ir.digit(lane, step, radix, weight))
    digits = [(d.radix, d.weight) for d in layout.element_digits if d.dimension == dim]
    for radix, weight in (*digits, (extent, size)):
        if (count := min(radix, -(-extent // weight))) > 1:
            var = ir.Var(f"{loop.var.name}_{weight}", loop.var.dtype)
            loops.append((weight, replace(edit.serial(var, count), kind="unrolled")))
            value = ir.index_op("+", value, ir.index_op("*", var, weight))
    return value, loops
