"""Staging a buffer through a copy that a block's iterators index."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis import Model, Scope
from tirsched.errors import ScheduleError
from tirsched.ir.printer import print_expr
from tirsched.primitives import edit, regions
from tirsched.primitives.edit import Proposal, Proposals
from tirsched.primitives.regions import Image


def reindex(program: ir.Program, block: ir.Block, buffer: ir.Buffer, is_write: bool) -> Proposals:
    """The copy stands outside as many of the block's loops as it can."""
    path = edit.path_to(program, block)
    model = regions.local_model(program, path)
    access = _only_access(block, buffer, is_write)
    indices = _without_unit_iterators(program, path, access.indices)
    axes = [axis for axis in block.axes if axis.var in ir.variables(*indices)]
    staged = ir.Buffer(
        f"{buffer.name}_reindex", tuple(axis.extent for axis in axes), buffer.dtype, buffer.scope
    )
    cell = ir.Load(staged, tuple(ir.index_op("-", axis.var, axis.start) for axis in axes))
    original, images = ir.Load(buffer, indices), _instances(model, block, buffer, is_write, axes)

    def redirect(stmt: ir.Stmt) -> ir.Stmt:
        if is_write and isinstance(stmt, ir.Store) and stmt.buffer is buffer:
            return replace(stmt, buffer=staged, indices=cell.indices)
        return edit.undeclared(stmt)

    redirected = ir.map_stmts(
        ir.map_exprs((block,), lambda e: cell if e == access else e), redirect
    )
    accumulates = not block.init and access in edit.all_loads(block)
    for anchor in path[edit.scope_start(path) :]:
        if any(s.buffer is buffer for s in edit.only(ir.Allocate, ir.walk(anchor))):
            continue
        place = model.site(anchor).outside, axes, images, block.location
        nest = ir.replace_stmt((anchor,), block, redirected)
        if is_write:
            copy = _copy(staged.name, original, cell, *place)
            preload = _copy(f"{staged.name}_preload", cell, original, *place) if accumulates else ()
            nest = (*preload, *nest, *copy)
        else:
            copy = _copy(f"{staged.name}_reindex", cell, original, *place)
            nest = (*copy, *nest)
        result = edit.with_allocation(edit.replaced(program, anchor, *nest), path[:-1], staged)
        yield Proposal(result, edit.child_blocks(copy)[0])


def _only_access(block: ir.Block, buffer: ir.Buffer, is_write: bool) -> ir.Load:
    if is_write:
        stores = edit.only(ir.Store, ir.walk(block))
        accesses = [ir.Load(store.buffer, store.indices) for store in stores]
    else:
        accesses = edit.all_loads(*ir.children(block))
    accesses = list(dict.fromkeys(access for access in accesses if access.buffer is buffer))
    if len(accesses) != 1:
        verb, listed = "write" if is_write else "read", " and ".join(map(print_expr, accesses[:2]))
        raise ScheduleError(
            f'block "{block.name}" must {verb} {buffer.name} at one index, not {listed or "none"}'
        )
    inside = [s for s in ir.walk(*ir.children(block)) if isinstance(s, ir.For | ir.Let | ir.Block)]
    local = {axis.var for inner in edit.only(ir.Block, inside) for axis in inner.axes}
    local |= {stmt.var for stmt in inside if not isinstance(stmt, ir.Block)}
    if local.intersection(ir.variables(accesses[0])):
        raise ScheduleError(
            f"{print_expr(accesses[0])} must be indexed by the iterators of the block alone"
        )
    if any(s.buffer is buffer for s in edit.only(ir.Allocate, ir.walk(block))):
        raise ScheduleError(f'{buffer.name} exists only inside block "{block.name}"')
    return accesses[0]


def _without_unit_iterators(
    program: ir.Program, path: edit.Path, indices: tuple[ir.Expr, ...]
) -> tuple[ir.Expr, ...]:
    """As in TVM, an iterator with one value counts only where it is all of an index."""
    block = path[-1]
    assert isinstance(block, ir.Block)
    known = edit.simplifier(program, path)
    units = {a.var: a.start for a in block.axes if ir.constant_value(a.extent) == 1}
    simpler = (known.index(ir.substitute_expr(index, units)) for index in indices)
    result = tuple(old if isinstance(new, ir.Const) else new for old, new in zip(indices, simpler))
    loops = {loop.var for loop in edit.loops_around(path)}
    if used := [var for var in ir.variables(*result) if var in loops]:
        raise ScheduleError(f"the index uses loop {used[0].name}, not an iterator of the block")
    return result


def _instances(
    model: Model, block: ir.Block, buffer: ir.Buffer, is_write: bool, axes: Sequence[ir.Axis]
) -> list[Image]:
    """The values of some iterators wherever the block really touches the buffer."""
    accesses = (access for statement in model.inside(block) for access in statement.accesses)
    touching = [
        region
        for access in accesses
        if access.buffer is buffer and access.is_write == is_write
        for region, _ in access.indices
    ]
    images = [
        (region, tuple(point[block.axes.index(axis)] for axis in axes))
        for where, point in regions.bindings(model, block)
        for region in poly.intersect(touching, [where])
    ]
    if not images:
        raise ScheduleError(f'block "{block.name}" never touches {buffer.name}')
    return images


def _copy(
    name: str,
    target: ir.Load,
    source: ir.Load,
    scope: Scope,
    axes: Sequence[ir.Axis],
    images: Sequence[Image],
    location: ir.Location | None,
) -> ir.Body:
    fresh = {axis.var: ir.Var(f"v{n}", axis.var.dtype) for n, axis in enumerate(axes)}
    body = ir.substitute((ir.Store(target.buffer, target.indices, source, location),), fresh)
    spatial = tuple(replace(axis, var=fresh[axis.var], kind="spatial") for axis in axes)
    block = ir.Block(name, spatial, body, location=location)
    return regions.loops_over_images(scope, block, images)
