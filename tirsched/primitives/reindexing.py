"""Indexing a buffer by a block's iterators, and giving a block other iterators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis import Model, Point, Scope
from tirsched.errors import ScheduleError, Undecided
from tirsched.ir.printer import print_expr
from tirsched.primitives import edit, regions
from tirsched.primitives.edit import Proposal, Proposals
from tirsched.primitives.index_maps import IndexMap
from tirsched.primitives.regions import Detached, Image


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
    return _over(scope, ir.Block(name, spatial, body, location=location), images)


def _dims(axes: Sequence[ir.Axis], images: Sequence[Image]) -> list[poly.Dim]:
    hulls = (poly.hull(tuple((r, at[n]) for r, at in images)) for n in range(len(axes)))
    return [poly.Dim(axis.var.name, *hull) for axis, hull in zip(axes, hulls)]


def _over(scope: Scope, block: ir.Block, images: Sequence[Image]) -> ir.Body:
    """`block` under a loop for each iterator, run for just the values in `images`."""
    outer, dims = regions.outer_dims(scope), _dims(block.axes, images)
    moving = any(not form.dims.isdisjoint(scope.dims) for _, point in images for form in point)
    moving |= any(not region.dims.isdisjoint(scope.dims) for region, _ in images)
    box = regions.spans(images, outer) if moving else [None] * len(dims)
    return regions.loops_over(scope, block, dims, box, [regions.covered(images, dims, outer)], True)


def transform_block_layout(program: ir.Program, block: ir.Block, index_map: IndexMap) -> Proposals:
    """The loops that hold nothing but the block give way to one for each new iterator."""
    path = edit.path_to(program, block)
    model, top = regions.local_model(program, path), _own_nest(path)
    outside = model.site(top).outside
    moved = regions.detach(model, block, outside)
    results = index_map([axis.var for axis in block.axes])
    point = tuple(regions.affine(moved.scope, result) for result in results)
    images = [(region, point) for region in moved.domain]
    axes = tuple(_axis(moved, outside, f"v{n}", *new) for n, new in enumerate(zip(results, point)))
    values = _inverse(moved, axes, _dims(axes, images), results, point)
    body, init = (ir.substitute(part, values) for part in (moved.block.body, moved.block.init))
    new = replace(edit.undeclared(moved.block), axes=axes, body=body, init=init)
    nest = edit.simplified(program, path[: path.index(top)], *_over(outside, new, images))
    yield Proposal(edit.replaced(program, top, *nest))


def _own_nest(path: edit.Path) -> ir.Stmt:
    """The outermost of the loops that hold nothing but a block, or else the block."""
    top = path[-1]
    for loop in reversed(path[:-1]):
        if not isinstance(loop, ir.For) or len(loop.body) > 1:
            break
        if loop.kind != "serial" or loop.annotations:
            raise ScheduleError(
                f"loop {loop.var.name} would be replaced, and lose its marks; mark loops afterwards"
            )
        top = loop
    return top


def _axis(
    moved: Detached, outside: Scope, name: str, result: ir.Expr, form: poly.Affine
) -> ir.Axis:
    old = [axis for axis in moved.block.axes if axis.var in ir.variables(result)]
    kinds = {a.kind for a in old if ir.constant_value(a.extent) != 1} or {a.kind for a in old}
    if len(kinds) > 1 and "reduce" in kinds and moved.block.init:
        raise ScheduleError(f"{print_expr(result)} mixes a reduce iterator with another kind")
    kind = "opaque" if len(kinds) > 1 else kinds.pop() if kinds else "spatial"
    dtype = max(("int32", *(axis.var.dtype for axis in moved.block.axes)), key=ir.dtypes.bits)
    if isinstance(result, ir.Var):
        start, extent = old[0].start, old[0].extent
    else:
        first = -_highest(moved, outside, -form, result)
        count = _highest(moved, outside, form, result) - first + 1
        start, extent = outside.expression(first), outside.expression(count)
    var = ir.Var(name, dtype)
    return ir.Axis(var, kind, ir.as_type(start, dtype), ir.as_type(extent, dtype), var)


def _highest(moved: Detached, outside: Scope, form: poly.Affine, shown: ir.Expr) -> poly.Affine:
    """The greatest value of a form, in terms of the symbolic sizes if no constant bounds it."""
    if (high := poly.maximum(moved.domain, form)) != poly.INFINITY:
        return poly.constant(high)
    value = poly.Dim("value", -poly.INFINITY, poly.INFINITY)
    systems = (region.equating([form], [value.value]) for region in moved.domain)
    unknowns = [value, *outside.dims, *moved.dims]
    found = [at[value] for s in systems for _, at in poly.greatest(poly.EVERYWHERE, s, unknowns)]
    for candidate in found:
        if poly.maximum(moved.domain, form - candidate) <= 0:
            return candidate
    raise Undecided(f"the range of {print_expr(shown)} is not affine in the sizes")


def _inverse(
    moved: Detached,
    axes: Sequence[ir.Axis],
    dims: Sequence[poly.Dim],
    results: Sequence[ir.Expr],
    point: Point,
) -> dict[ir.Var, ir.Expr]:
    """The old iterators in terms of the new. Of several instances that collide it picks one, and
    the checker then shows what the others are missed for.
    """
    meeting = poly.EVERYWHERE.equating(point, (dim.value for dim in dims))
    solved = poly.fixed_values(meeting, moved.dims) or {}
    if len(solved) < len(moved.dims):
        systems = (region & meeting for region in moved.domain)
        found = [at for s in systems for _, at in poly.greatest(poly.EVERYWHERE, s, moved.dims)]
        if not found:
            raise ScheduleError(f'block "{moved.block.name}" never runs')
        solved = found[0]
    scope = regions.with_dims(moved.scope, [axis.var for axis in axes], dims)
    values = {a.var: scope.expression(solved[dim]) for a, dim in zip(moved.block.axes, moved.dims)}
    # An iterator with one value would have become a constant, and later steps look for it.
    return values | {old: new.var for old, new in zip(results, axes) if isinstance(old, ir.Var)}
