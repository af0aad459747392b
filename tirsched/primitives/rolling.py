"""Keeping what overlapping tiles share in a circular buffer, instead of computing it again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis import Model
from tirsched.checker.reference import within
from tirsched.errors import ScheduleError
from tirsched.polyhedra import Dim, Region
from tirsched.primitives import edit, regions
from tirsched.primitives.edit import Proposal, Proposals
from tirsched.primitives.storage import require_scratch


def rolling_buffer(program: ir.Program, block: ir.Block, buffer: ir.Buffer) -> Proposals:
    """The buffer wraps round in the dimension that the outermost overlapping loop moves along."""
    require_scratch(program, buffer, "layout")
    path = edit.path_to(program, block)
    model, tiles = regions.local_model(program, path), _tile_loop(path, buffer)
    scope = model.site(tiles).inside
    writers = [b for b in edit.child_blocks(tiles.body) if buffer in ir.written_buffers(b)]
    images = [image for writer in writers for image in _written(model, writer, buffer)]
    if not images:
        raise ScheduleError(f'block "{block.name}" never writes {buffer.name}')
    outer = regions.outer_dims(scope)
    cell = [Dim(f"cell{n}", 0, poly.INFINITY) for n in range(len(buffer.shape))]
    tile, box = regions.covered(images, cell, outer), regions.spans(images, outer)
    reused: list[Region] = []
    rolled: tuple[int, int] | None = None
    for loop in scope.dims:
        moved = [(n, span) for n, span in enumerate(box) if span and loop in span.start.dims]
        previous = [r.substitute({loop: loop.value - 1}) for r in tile]
        previous = [region.where(loop.value, low=loop.low + 1) for region in previous]
        if moved and poly.intersect(tile, previous):
            axis, span = moved[0]
            rolled = rolled or (axis, (span.length - 1) * span.stride + 1)
            reused += previous
    if not rolled:
        raise ScheduleError(f"no loop's iterations write overlapping tiles of {buffer.name}")
    body = program.body
    for writer in writers:
        body = ir.replace_stmt(body, writer, _skipping(model, writer, buffer, cell, reused))
    yield Proposal(replace(program, body=_folded(body, buffer, *rolled)))


def _tile_loop(path: edit.Path, buffer: ir.Buffer) -> ir.For:
    """The innermost loop that holds a block and another that reads its buffer."""
    for loop in reversed(edit.loops_around(path)):
        readers = (b for b in edit.child_blocks(loop.body) if buffer in ir.read_buffers(b))
        if any(buffer not in ir.written_buffers(reader) for reader in readers):
            return loop
    raise ScheduleError(
        f"no loop holds both the block and a reader of {buffer.name}; use compute_at first"
    )


def _written(model: Model, block: ir.Block, buffer: ir.Buffer) -> list[regions.Image]:
    writes = (s.write for s in model.inside(block) if s.write and s.write.buffer is buffer)
    return [image for write in writes for image in write.indices]


def _skipping(
    model: Model, block: ir.Block, buffer: ir.Buffer, cell: Sequence[Dim], reused: list[Region]
) -> ir.Stmt:
    """The block, guarded against writing the cells in `reused`."""
    site, points = model.site(block), {point for _, point in _written(model, block, buffer)}
    known = site.outside.names.keys()
    if len(points) != 1 or any(not form.dims <= known for point in points for form in point):
        raise ScheduleError(f'each instance of block "{block.name}" must write one cell')
    done = within(poly.EVERYWHERE, cell, points.pop(), reused)
    needed = poly.simplified_union(poly.subtract(site.inside.domain, done), site.inside.domain)
    return edit.guarded((block,), site.outside.condition(needed))[0]


def _folded(body: ir.Body, buffer: ir.Buffer, axis: int, length: int) -> ir.Body:
    def put(items: tuple[ir.Expr, ...], item: ir.Expr) -> tuple[ir.Expr, ...]:
        return *items[:axis], item, *items[axis + 1 :]

    def relabelled(stmt: ir.Stmt) -> ir.Stmt:
        """Instances that now share cells are no longer independent."""
        if not isinstance(stmt, ir.Block):
            return stmt
        accesses: list[ir.Load | ir.Store] = [*edit.all_loads(stmt)]
        accesses += edit.only(ir.Store, ir.walk(stmt))
        wrapping = ir.variables(*(a.indices[axis] for a in accesses if a.buffer is buffer))
        axes = tuple(
            replace(a, kind="opaque") if a.kind == "spatial" and a.var in wrapping else a
            for a in stmt.axes
        )
        return stmt if axes == stmt.axes else replace(stmt, axes=axes)

    extent = ir.as_type(length, buffer.shape[axis].dtype)
    ring = replace(buffer, shape=put(buffer.shape, extent), strides=None)
    return ir.replace_buffer(
        ir.map_stmts(body, relabelled),
        buffer,
        ring,
        lambda indices: put(indices, ir.index_op("%", indices[axis], length)),
    )
