"""Puts blocks under a loop, so that each iteration runs them on the tile that it has made."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis import model_of
from tirsched.errors import ScheduleError
from tirsched.polyhedra import Affine, Span
from tirsched.primitives import edit, regions
from tirsched.primitives.algebra.stages import Stage


class Cut(NamedTuple):
    """How a loop steps through a reduction's terms."""

    size: int
    tiles: Affine
    parts: ir.For | None  # an outer loop that steps through them too


class Tiles:
    """The span of each iterator in one iteration. Buffers pass them from block to block."""

    def __init__(self, program: ir.Program, loop: ir.For, moved: Sequence[Stage]) -> None:
        model = model_of(program)
        self.program, self.loop, self.scope = program, loop, model.site(loop).inside
        self.spans: dict[ir.Var, Span] = {}
        self._boxes: dict[tuple[ir.Buffer, int], Span] = {}
        own = {stage.block for stage in moved}
        for block in edit.child_blocks(loop.body):
            # Whatever its guard, so that a tile keeps its size if the whole axis is shorter.
            points = dict.fromkeys(point for _, point in regions.bindings(model, block))
            images = [(r, point) for point in points for r in model.site(block).outside.domain]
            found = regions.spans(images, regions.outer_dims(self.scope)) if images else []
            self.spans |= {a.var: s for a, s in zip(block.axes, found) if s and s.stride == 1}
            self._publish(block, with_loads=block in own)
        for stage in moved:
            self._adopt(edit.all_loads(stage.block))
            self._publish(stage.block, with_loads=False)
        # A reduction that reads nothing of the loop's, as a second mean may, follows its readers.
        if any(axis.var not in self.spans for stage in moved for axis in stage.terms):
            for stage in reversed(moved):
                self._adopt((stage.store, *edit.all_loads(stage.block)))
                self._publish(stage.block, with_loads=True)

    def _adopt(self, accesses: Iterable[ir.Load | ir.Store]) -> None:
        for access in accesses:
            for n, index in enumerate(access.indices):
                if isinstance(index, ir.Var) and (span := self._boxes.get((access.buffer, n))):
                    self.spans.setdefault(index, span)

    def share(self, first: Stage, other: Stage) -> None:
        """For a sum over the same terms as another, which may read nothing."""
        for mine, theirs in zip(other.block.axes, first.block.axes, strict=True):
            self.spans |= {mine.var: self.spans[theirs.var]} if theirs.var in self.spans else {}

    def _publish(self, block: ir.Block, with_loads: bool) -> None:
        stores = edit.only(ir.Store, ir.walk(block))
        for access in (*stores, *(edit.all_loads(block) if with_loads else ())):
            for n, index in enumerate(access.indices):
                if isinstance(index, ir.Var) and index in self.spans:
                    self._boxes.setdefault((access.buffer, n), self.spans[index])

    def cut(self, stage: Stage) -> Cut:
        span = self.spans.get(stage.terms[0].var) if len(stage.terms) == 1 else None
        step, count = self.scope.dims[-1], ir.constant_value(self.loop.extent)
        outer = [dim for dim in span.start.dims if dim is not step] if span else []
        if span and len(outer) <= bool(count) and ir.constant_value(self.loop.start) == 0:
            tile: Affine = sum((dim.value * (count or 0) for dim in outer), step.value)
            if not poly.differing(self.scope.domain[0], [span.start], [tile * span.length]):
                above = edit.only(ir.For, edit.path_to(self.program, self.loop))
                parts = (x for x in above if outer and x.var is self.scope.names[outer[0]])
                tiles = regions.affine(self.scope, self.loop.extent)
                return Cut(span.length, tiles, next(parts, None))
        raise ScheduleError(
            f'loop {self.loop.var.name} must step through the terms of block "{stage.name}" in '
            "tiles; split the loop over those terms, in the block or in what it reads"
        )

    def nest(self, block: ir.Block) -> ir.Body:
        """A block under loops of its own. An iterator with no span keeps its whole range."""
        loops, axes, guards = [], [], list[ir.Expr]()
        for axis in block.axes:
            span, name = self.spans.get(axis.var), axis.var.name.removeprefix("v")
            var = ir.Var(name or "ax", axis.var.dtype)
            binding = self.scope.expression(span.start) if span else axis.start
            if not span or span.length > 1:
                loops.append(edit.serial(var, span.length if span else axis.extent))
                binding = ir.index_op("+", binding, var)
            stop = ir.index_op("+", axis.start, axis.extent)
            guards += ir.index_op("<=", axis.start, binding), ir.index_op("<", binding, stop)
            axes.append(replace(axis, binding=ir.as_type(binding, var.dtype)))
        placed = replace(block, axes=tuple(axes), guard=ir.all_of(guards))
        above = edit.path_to(self.program, self.loop)
        return with_own_iterators(edit.simplified(self.program, above, *edit.nest(loops, placed)))


def with_own_iterators(nest: ir.Body) -> ir.Body:
    """Blocks are made from each other's iterators, and no variable may be defined twice."""
    (block,) = edit.child_blocks(nest)
    (copy,) = edit.only(ir.Block, ir.fresh_copy((block,)))
    return ir.replace_stmt(nest, block, replace(copy, identity=block.identity))
