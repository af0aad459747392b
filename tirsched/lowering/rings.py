"""A body whose TMA loads go through a ring, from one producer to the threads that use them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tirsched import ir
from tirsched.lowering.copies import is_bulk_load
from tirsched.lowering.staging import (
    Loops,
    Staged,
    allocated_among,
    defer_mma_wait,
    iteration_number,
    prologue,
    when,
)
from tirsched.primitives.overlap import Pipeline


class RingLoop:
    """`holder` allocates what the loads fill, and `lower` deals with the rest of the work."""

    def __init__(
        self,
        lower: Callable[[ir.Body, Loops], ir.Body],
        body: Sequence[ir.Stmt],
        loops: Loops,
        plan: Pipeline,
        holder: ir.Body,
    ) -> None:
        self.lower, self.loops, self.plan = lower, loops, plan
        self.copies = [
            stmt for stmt in body if isinstance(stmt, ir.BulkCopy) and is_bulk_load(stmt)
        ]
        self.rest = [stmt for stmt in body if stmt not in self.copies]
        filled = [copy.tiles[1].buffer for copy in self.copies]
        self.staged = Staged.of(allocated_among(holder, filled), plan.stages)
        self.ring, self.count = ir.Ring(filled[0].name, plan.stages), iteration_number(loops)

    def produce(self) -> ir.Producer:
        copies = (replace(copy, ring=self.ring, number=self.count) for copy in self.copies)
        acquire, publish = (ir.Handoff(self.ring, a, self.count) for a in ("acquire", "publish"))
        return ir.Producer((acquire, *self.staged.at(self.count, copies), publish))

    def _work(self) -> ir.Body:
        return self.lower(self.staged.at(self.count, self.rest), self.loops)

    def consume(self) -> ir.Body:
        receive, release = (ir.Handoff(self.ring, a, self.count) for a in ("receive", "release"))
        return receive, *self._work(), release

    def pipeline(self) -> ir.Body:
        loop, plan = self.loops[-1], self.plan
        ahead = 0 if plan.is_specialized else plan.ahead  # a producer warp runs ahead by itself
        stop = ir.index_op("+", loop.start, loop.extent)

        def fetch(step: ir.Expr) -> ir.Body:
            guarded = when(ir.index_op("<", loop.var, stop), (self.produce(),))
            return ir.substitute((guarded,), {loop.var: ir.index_op("+", loop.start, step)})

        early = fetch(ir.index_op("+", ir.index_op("-", loop.var, loop.start), ahead))
        receive, *work, release = self.consume()
        late, drain = defer_mma_wait(tuple(work))
        if drain and max(ahead, 1) + 1 < plan.stages:
            previous = ir.Handoff(self.ring, "release", ir.index_op("-", self.count, 1))
            last = ir.substitute((release,), {loop.var: ir.index_op("-", stop, 1)})
            work, release = (
                list(late),
                when(ir.index_op("<", loop.start, loop.var), (previous,)),
            )
            drain = *drain, when(ir.index_op("<", loop.start, stop), last)
        else:
            drain = ()
        body = *early, receive, *work, release
        return *prologue(loop, ahead, fetch), replace(loop, body=body), *drain
