"""The least that each producer and consumer need in order to exchange their values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis import Access, Model, Point, Source, Statement
from tirsched.checker.faults import Example, published
from tirsched.errors import Witness
from tirsched.polyhedra import Affine, Region

Need = Literal["nothing", "warp", "block", "kernels"]
_MEANS = {
    "nothing": "nothing: each thread reads what it wrote",
    "warp": "a warp: shared memory with a warp barrier, or a collective",
    "block": "a thread block: shared memory with a barrier",
    "kernels": "separate kernels, and global memory",
}


@dataclass(frozen=True)
class Exchange:
    """`witness` shows a write and a read that are as far apart as `needs` says."""

    producer: str | None
    consumer: str | None
    buffer: str
    needs: Need
    witness: Witness | None = None

    def __str__(self) -> str:
        return (
            f"{self.producer} -> {self.consumer} through {self.buffer} needs {_MEANS[self.needs]}"
        )


def exchanges(model: Model, warp_size: int) -> list[Exchange]:
    found: dict[tuple[str | None, str | None, str], Exchange] = {}
    for read in (read for statement in model.statements for read in statement.reads):
        for source in model.sources(read):
            if not source.answer or source.answer.statement.is_temporary:
                continue
            key = source.answer.statement.scope.block, read.statement.scope.block, read.buffer.name
            needs, regions = _need(model, read, source, warp_size)
            if key not in found or list(_MEANS).index(needs) > list(_MEANS).index(found[key].needs):
                found[key] = Exchange(*key, needs, _witness(read, source, regions))
    return [e for e in found.values() if e.producer != e.consumer or e.needs != "nothing"]


def _witness(read: Access, source: Source, regions: list[Region]) -> Witness | None:
    if not regions or not source.answer:
        return None
    example = Example(regions, read.statement)
    writer = example.event(source.answer.statement, source.answer.point, writes=True)
    events = writer, example.access(read)
    return published(example.witness("exchange", read.buffer, source.indices, *events))


def _place(model: Model, statement: Statement, point: Point) -> dict[str, Affine]:
    """Who runs an instance. Of two loops on one axis, the inner one decides."""
    axes = zip(map(model.thread_of, statement.loops), point)
    return {axis: value for axis, value in axes if axis and axis not in ir.VIRTUAL_AXES}


def _kernel(model: Model, statement: Statement) -> int | None:
    """The depth of the loop that starts a statement's grid."""
    axes = [model.thread_of(loop) for loop in statement.loops]
    if not any(axis in ir.BLOCK_AXES for axis in axes):
        return None
    return next(depth for depth, axis in enumerate(axes) if axis)


def _need(model: Model, read: Access, source: Source, warp_size: int) -> tuple[Need, list[Region]]:
    assert source.answer
    reader, writer, there = read.statement, source.answer.statement, source.answer.point
    depths = [d for s in (reader, writer) if (d := _kernel(model, s)) is not None]
    if depths and reader.common_depth(writer) <= max(depths):
        return "kernels", [source.region]
    outside = max(depths, default=0)
    mine, theirs = _place(model, reader, reader.point), _place(model, writer, there)
    # What is outside an axis runs in its first thread, or if it writes registers, in all of them.
    if not read.buffer.is_shared and read.buffer.scope != "global":
        theirs = {**mine, **theirs}
    sizes = dict.fromkeys(ir.THREAD_AXES, 1)
    for loop in (loop for statement in model.statements for loop in statement.loops):
        if (axis := model.thread_of(loop)) in sizes and loop.dim.high != poly.INFINITY:
            sizes[axis] = max(sizes[axis], loop.dim.high + 1)
    if any(isinstance(site.node, ir.Block) and site.node.intrinsic for site in model.sites):
        sizes["threadIdx.x"] = max(sizes["threadIdx.x"], warp_size)

    def coordinates(place: dict[str, Affine], point: Point) -> dict[Need, Point]:
        index = poly.ZERO
        for axis in reversed(ir.THREAD_AXES):
            index = index * sizes[axis] + place.get(axis, poly.ZERO)
        grid = point[:outside] + tuple(place.get(axis, poly.ZERO) for axis in ir.BLOCK_AXES)
        return {"kernels": grid, "block": (index // warp_size,), "warp": (index,)}

    a, b = coordinates(mine, reader.point), coordinates(theirs, there)
    for need in a:
        if apart := poly.differing(source.region, a[need], b[need]):
            return need, apart
    return "warp" if read.buffer.is_fragment else "nothing", []
