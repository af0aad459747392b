"""Pipelines loops, and puts a wait after everything asynchronous.

A pipelined loop's *fetches* are the statements that fill its own buffers from outside it. They run
some iterations ahead, into buffers that have a stage for each iteration under way.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from tirsched import ir
from tirsched.errors import ScheduleError
from tirsched.lowering import guards, prefetch
from tirsched.lowering.copies import is_bulk_load
from tirsched.lowering.rings import RingLoop
from tirsched.lowering.staging import (
    Loops,
    Staged,
    allocated_among,
    defer_mma_wait,
    iteration_number,
    prologue,
    queue_of,
    when,
)
from tirsched.primitives.overlap import Pipeline, pipeline_of

_UNPIPELINED = Pipeline(stages=1, ahead=0, pending=0, is_specialized=False)


def pipelined(body: ir.Body) -> ir.Body:
    def visit(stmt: ir.Stmt) -> ir.Stmt:
        if not isinstance(stmt, ir.Launch):
            return ir.map_children(stmt, lambda inner: tuple(map(visit, inner)))
        kernel = _Stager()
        inner = kernel.body(stmt.body, ())
        if any(queue_of(node) == "store" for node in ir.walk(stmt)):
            inner = *inner, ir.Wait("store", 0, writes=True)
        launch = replace(
            stmt, body=(*kernel.allocations, *inner), specialized=kernel.is_specialized
        )
        return guards.with_uniform_syncs(launch)

    is_gpu = any(isinstance(stmt, ir.Launch) for stmt in ir.walk(*body))
    return tuple(map(visit, body)) if is_gpu else _Stager().body(body, ())


class _Stager:
    def __init__(self) -> None:
        self.allocations: list[ir.Stmt] = []  # of what the copy engine uses throughout
        self.is_specialized = False

    def body(self, body: ir.Body, loops: Loops, stores_pending: int = 0) -> ir.Body:
        if any(map(is_bulk_load, body)):
            first = next(n for n, stmt in enumerate(body) if is_bulk_load(stmt))
            ring = self._ring(body[first:], loops, _UNPIPELINED, body)
            own = ring.staged.at(ir.integer(0), body[:first])
            return *self.body(own, loops), ring.produce(), *ring.consume()
        result: list[ir.Stmt] = []
        sent = ir.touched_buffers(*(stmt for stmt in body if queue_of(stmt) == "store"))
        kept = [stmt for stmt in body if isinstance(stmt, ir.Allocate) and stmt.buffer in sent]
        self.allocations += kept
        body = tuple(stmt for stmt in body if stmt not in kept)
        for queue, run in groupby(body, key=queue_of):
            if not queue:
                result += [new for stmt in run for new in self._statement(stmt, loops)]
            elif queue == "store":  # it is waited for only when its source is next filled
                stores = list(run)
                sources = {b for b in ir.touched_buffers(*stores) if b.is_shared}
                fills = (
                    n
                    for n, stmt in enumerate(result)
                    if sources.intersection(ir.written_buffers(stmt))
                )
                result += [*stores, ir.Commit(queue)]
                at = next(fills, None)
                result.insert(len(result) if at is None else at, ir.Wait(queue, stores_pending))
            else:
                result += [*run, ir.Commit(queue), ir.Wait(queue, 0)]
        return tuple(result)

    def _statement(self, stmt: ir.Stmt, loops: Loops) -> ir.Body:
        if not isinstance(stmt, ir.For):
            return (ir.map_children(stmt, lambda inner: self.body(inner, loops)),)
        loops, plan = (*loops, stmt), pipeline_of(stmt)
        if plan and any(map(is_bulk_load, stmt.body)):
            return self._ring(stmt.body, loops, plan, stmt.body).pipeline()
        if plan and any(queue_of(inner) == "store" for inner in stmt.body):
            return self._storing(loops, plan)
        if plan and (fetches := _fetches(stmt)):
            return self._fetching(loops, plan, fetches)
        if plan and not plan.is_optional:
            raise ScheduleError(
                f"loop {stmt.var.name} is pipelined, but nothing in it fills a buffer for that "
                "iteration alone; use cache_read and compute_at"
            )
        return (replace(stmt, body=self.body(stmt.body, loops)),)

    def _ring(self, body: ir.Body, loops: Loops, plan: Pipeline, holder: ir.Body) -> RingLoop:
        ring = RingLoop(self.body, body, loops, plan, holder)
        self.allocations += ring.staged.allocations
        self.is_specialized |= plan.is_specialized
        return ring

    def _storing(self, loops: Loops, plan: Pipeline) -> ir.Body:
        loop = loops[-1]
        stores = (stmt for stmt in loop.body if queue_of(stmt) == "store")
        staged = Staged.of(allocated_among(loop.body, ir.touched_buffers(*stores)), plan.stages)
        self.allocations += staged.allocations
        return (
            replace(
                loop,
                body=self.body(staged.at(iteration_number(loops), loop.body), loops, plan.ahead),
            ),
        )

    def _fetching(self, loops: Loops, plan: Pipeline, fetches: list[ir.Stmt]) -> ir.Body:
        loop = loops[-1]
        rest = [stmt for stmt in loop.body if stmt not in fetches]
        staged = Staged.of(allocated_among(loop.body, ir.written_buffers(*fetches)), plan.stages)
        fetches = [prefetch.as_hardware_allows(stmt) for stmt in fetches]
        is_async = any(queue_of(stmt) == "copy" for stmt in fetches)
        commit = (ir.Commit("copy"),) if is_async else ()
        wait = (ir.Wait("copy", plan.pending),) if is_async else ()

        def fetch(step: ir.Expr, part: Sequence[ir.Stmt]) -> ir.Body:
            values = {loop.var: ir.index_op("+", loop.start, step)}
            copy = staged.at(step, ir.substitute(ir.fresh_copy(tuple(part)), values))
            return (when(ir.index_op("<", step, loop.extent), copy),)

        step = ir.index_op("-", loop.var, loop.start)
        later = ir.index_op("+", step, plan.ahead)
        background = [stmt for stmt in fetches if queue_of(stmt)]
        registers, loads, stores = prefetch.in_two_steps([s for s in fetches if not queue_of(s)])
        filling = prologue(loop, plan.ahead, lambda early: fetch(early, fetches) + commit)
        if plan.ahead and (inner := _rotatable(rest, staged)):
            start = *fetch(later, loads), *fetch(later, background), *commit
            first, rotated = self._rotated(loops, inner, staged, start, fetch(later, stores), wait)
            return *staged.allocations, *filling, *first, replace(loop, body=(*registers, rotated))
        work = self.body(staged.at(step, rest), loops)
        drain: ir.Body = ()
        if not plan.ahead:
            body = *fetch(step, fetches), *commit, *wait, *work
            return *staged.allocations, replace(loop, body=body)
        if plan.ahead + 1 < plan.stages:
            work, drain = defer_mma_wait(work)
        work = prefetch.insert_after_first_iteration(work, (*fetch(later, background), *commit))
        body = *wait, *registers, *fetch(later, loads), *work, *fetch(later, stores)
        return *staged.allocations, *filling, replace(loop, body=body), *drain

    def _rotated(
        self,
        loops: Loops,
        inner: ir.For,
        outer: Staged,
        start: ir.Body,
        end: ir.Body,
        wait: ir.Body,
    ) -> tuple[ir.Body, ir.For]:
        """An inner pipeline that runs on from one outer iteration into the next.

        Its last step waits for the next stage, so arithmetic is under way across the barrier.
        Returns what comes before the outer loop, and the new inner loop.
        """
        loop, fetches = loops[-1], _fetches(inner)
        staged = Staged.of(allocated_among(inner.body, ir.written_buffers(*fetches)), 2)
        step, zero = ir.index_op("-", loop.var, loop.start), ir.integer(0)

        def fetch(outer_step: ir.Expr, inner_step: ir.Expr) -> ir.Stmt:
            values = {loop.var: ir.index_op("+", loop.start, outer_step), inner.var: inner_step}
            copy = ir.substitute(ir.fresh_copy(tuple(fetches)), values)
            exists = ir.index_op("<", outer_step, loop.extent)
            return when(exists, outer.at(outer_step, staged.at(inner_step, copy)))

        following = ir.index_op("+", inner.var, 1)
        turn = *end, *wait, fetch(ir.index_op("+", step, 1), zero)
        rest = staged.at(inner.var, (stmt for stmt in inner.body if stmt not in fetches))
        body = (
            ir.If(ir.index_op("<", following, inner.extent), (fetch(step, following),), turn),
            when(ir.index_op("==", inner.var, 0), start),
            *self.body(outer.at(step, rest), (*loops, inner)),
        )
        first = *staged.allocations, *map(replace, wait), fetch(zero, zero)
        return first, replace(inner, body=body, kind="unrolled")


def _rotatable(work: Sequence[ir.Stmt], staged: Staged) -> ir.For | None:
    """The work's one loop, if it double-buffers registers over an even number of steps."""
    match [stmt for stmt in work if getattr(stmt, "buffer", None) not in staged.wider]:
        case [ir.For(start=ir.Const(value=0), extent=ir.Const(value=steps)) as loop]:
            plan, filled = pipeline_of(loop), ir.written_buffers(*_fetches(loop))
            is_double = plan and plan[:2] == (2, 1) and steps % 2 == 0
            if is_double and filled and not any(buffer.is_shared for buffer in filled):
                return loop
    return None


def _fetches(loop: ir.For) -> list[ir.Stmt]:
    if any(isinstance(stmt, ir.Let) for stmt in loop.body):
        return []
    own, found = set(allocated_among(loop.body, ir.written_buffers(loop))), []
    ready: set[ir.Buffer] = set()
    for stmt in loop.body:
        written = set(ir.written_buffers(stmt))
        others = set(ir.written_buffers(*(other for other in loop.body if other is not stmt)))
        needs = others.intersection(ir.touched_buffers(stmt)) - ready
        if written and written <= own and not needs and not guards.has_sync(stmt):
            found.append(stmt)
            ready |= set() if queue_of(stmt) else written
    shared = [
        n for n, stmt in enumerate(found) if any(b.is_shared for b in ir.written_buffers(stmt))
    ]
    return found[: shared[-1] + 1] if shared else found
