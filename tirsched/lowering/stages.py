"""Pipelines loops, and puts a wait after everything asynchronous.

A pipelined loop's *fetches* are the statements that fill its own buffers from outside it. They run
some iterations ahead, into buffers that have a stage for each iteration under way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from tirsched import ir
from tirsched.errors import ScheduleError
from tirsched.ir import layout
from tirsched.lowering import guards, prefetch
from tirsched.lowering.copies import is_bulk_load
from tirsched.lowering.dependence import buffers_in, written_in
from tirsched.lowering.narrow import in_part, with_leading_dimension
from tirsched.primitives.overlap import Pipeline, pipeline_of

_UNPIPELINED = Pipeline(stages=1, ahead=0, pending=0, is_specialized=False)
_STAGE_ALIGNMENT = 128  # bytes
Loops = tuple[ir.For, ...]


def pipelined(body: ir.Body) -> ir.Body:
    def visit(stmt: ir.Stmt) -> ir.Stmt:
        if not isinstance(stmt, ir.Launch):
            return ir.map_children(stmt, lambda inner: tuple(map(visit, inner)))
        kernel = _Stager()
        inner = kernel.body(stmt.body, ())
        if any(_queue(node) == "store" for node in ir.walk(stmt)):
            inner = *inner, ir.Wait("store", 0)
        launch = replace(
            stmt, body=(*kernel.allocations, *inner), specialized=kernel.is_specialized
        )
        return guards.with_uniform_syncs(launch)

    is_gpu = any(isinstance(stmt, ir.Launch) for stmt in ir.walk(*body))
    return tuple(map(visit, body)) if is_gpu else _Stager().body(body, ())


def _queue(stmt: ir.Stmt) -> ir.Queue | None:
    """The queue that all of a statement's work goes into, if it does."""

    def of(leaf: ir.Stmt) -> ir.Queue | None:
        if isinstance(leaf, ir.IntrinsicCall):
            from tirsched import intrinsics

            return "mma" if intrinsics.lookup(leaf.intrinsic).asynchronous else None
        if isinstance(leaf, ir.BulkCopy) and not is_bulk_load(leaf):
            return "store"
        return "copy" if isinstance(leaf, ir.Store) and leaf.is_async else None

    queues = {of(inner) for inner in ir.walk(stmt) if not isinstance(inner, ir.For | ir.If)}
    return queues.pop() if len(queues) == 1 else None


def _when(condition: ir.Expr, body: Iterable[ir.Stmt]) -> ir.Stmt:
    return ir.If(condition, tuple(body))


def _count(loops: Loops) -> ir.Expr:
    """How many times the body of the innermost of these loops has run before."""
    count: ir.Expr = ir.integer(0)
    for loop in loops:
        if loop is not loops[0] and ir.constant_value(loop.extent) is None:
            raise ScheduleError(
                f"TMA copies are counted, so loop {loop.var.name} needs a constant extent: "
                "only a kernel's outermost loop can do without"
            )
        step = ir.index_op("-", loop.var, loop.start)
        count = (
            ir.index_op("+", ir.index_op("*", count, loop.extent), step)
            if loop is not loops[0]
            else step
        )
    return count


def _with_stages(buffer: ir.Buffer, stages: int) -> ir.Buffer:
    """Each stage in shared memory starts where the copy engine and any vector can."""
    wider = with_leading_dimension(buffer, ir.integer(stages))
    first, *rest = layout.strides(wider)
    cells, multiple = ir.constant_value(first), _STAGE_ALIGNMENT // ir.dtypes.itemsize(buffer.dtype)
    if not buffer.is_shared or not cells or cells % multiple == 0:
        return wider
    return replace(wider, strides=(ir.integer(layout.round_up(cells, multiple)), *rest))


@dataclass
class _Staged:
    """Buffers with a part for each stage."""

    wider: dict[ir.Buffer, ir.Buffer]
    stages: int

    @staticmethod
    def of(buffers: Iterable[ir.Buffer], stages: int) -> _Staged:
        return _Staged({b: _with_stages(b, stages) for b in buffers}, stages)

    def at(self, count: ir.Expr, body: Iterable[ir.Stmt]) -> ir.Body:
        result = tuple(
            s for s in body if not (isinstance(s, ir.Allocate) and s.buffer in self.wider)
        )
        for buffer, wider in self.wider.items():
            result = in_part(result, buffer, wider, ir.index_op("%", count, self.stages))
        return result

    @property
    def allocations(self) -> ir.Body:
        return tuple(map(ir.Allocate, self.wider.values()))


class _Stager:
    def __init__(self) -> None:
        self.allocations: list[ir.Stmt] = []  # of what the copy engine uses throughout
        self.is_specialized = False

    def body(self, body: ir.Body, loops: Loops, stores_pending: int = 0) -> ir.Body:
        if any(map(is_bulk_load, body)):
            first = next(n for n, stmt in enumerate(body) if is_bulk_load(stmt))
            ring = _Ring(self, body[first:], loops, _UNPIPELINED, body)
            own = ring.staged.at(ir.integer(0), body[:first])
            return *self.body(own, loops), ring.produce(), *ring.consume()
        result: list[ir.Stmt] = []
        sent = buffers_in(*(stmt for stmt in body if _queue(stmt) == "store"))
        kept = [stmt for stmt in body if isinstance(stmt, ir.Allocate) and stmt.buffer in sent]
        self.allocations += kept
        body = tuple(stmt for stmt in body if stmt not in kept)
        for queue, run in groupby(body, key=_queue):
            if not queue:
                result += [new for stmt in run for new in self._statement(stmt, loops)]
            elif queue == "store":  # it is waited for only when its source is next filled
                stores = list(run)
                sources = {b for b in buffers_in(*stores) if b.is_shared}
                fills = (n for n, stmt in enumerate(result) if sources & written_in(stmt))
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
            return _Ring(self, stmt.body, loops, plan, stmt.body).pipeline()
        if plan and any(_queue(inner) == "store" for inner in stmt.body):
            return self._storing(loops, plan)
        if plan and (fetches := _fetches(stmt)):
            return self._fetching(loops, plan, fetches)
        if plan and not plan.is_optional:
            raise ScheduleError(
                f"loop {stmt.var.name} is pipelined, but nothing in it fills a buffer for that "
                "iteration alone; use cache_read and compute_at"
            )
        return (replace(stmt, body=self.body(stmt.body, loops)),)

    def _storing(self, loops: Loops, plan: Pipeline) -> ir.Body:
        loop = loops[-1]
        stores = (stmt for stmt in loop.body if _queue(stmt) == "store")
        staged = _Staged.of(_own(loop.body, buffers_in(*stores)), plan.stages)
        self.allocations += staged.allocations
        return (
            replace(loop, body=self.body(staged.at(_count(loops), loop.body), loops, plan.ahead)),
        )

    def _fetching(self, loops: Loops, plan: Pipeline, fetches: list[ir.Stmt]) -> ir.Body:
        loop = loops[-1]
        rest = [stmt for stmt in loop.body if stmt not in fetches]
        staged = _Staged.of(_own(loop.body, written_in(*fetches)), plan.stages)
        fetches = [prefetch.as_hardware_allows(stmt) for stmt in fetches]
        is_async = any(_queue(stmt) == "copy" for stmt in fetches)
        commit = (ir.Commit("copy"),) if is_async else ()
        wait = (ir.Wait("copy", plan.pending),) if is_async else ()

        def fetch(step: ir.Expr, part: Sequence[ir.Stmt]) -> ir.Body:
            values = {loop.var: ir.index_op("+", loop.start, step)}
            copy = staged.at(step, ir.substitute(ir.fresh_copy(tuple(part)), values))
            return (_when(ir.index_op("<", step, loop.extent), copy),)

        step = ir.index_op("-", loop.var, loop.start)
        later = ir.index_op("+", step, plan.ahead)
        background = [stmt for stmt in fetches if _queue(stmt)]
        registers, loads, stores = prefetch.in_two_steps([s for s in fetches if not _queue(s)])
        prologue = _prologue(loop, plan.ahead, lambda early: fetch(early, fetches) + commit)
        if plan.ahead and (inner := _rotatable(rest, staged)):
            start = *fetch(later, loads), *fetch(later, background), *commit
            first, rotated = self._rotated(loops, inner, staged, start, fetch(later, stores), wait)
            return *staged.allocations, *prologue, *first, replace(loop, body=(*registers, rotated))
        work = self.body(staged.at(step, rest), loops)
        drain: ir.Body = ()
        if not plan.ahead:
            body = *fetch(step, fetches), *commit, *wait, *work
            return *staged.allocations, replace(loop, body=body)
        if plan.ahead + 1 < plan.stages:
            work, drain = _lagging(work)
        work = prefetch.amid(work, (*fetch(later, background), *commit))
        body = *wait, *registers, *fetch(later, loads), *work, *fetch(later, stores)
        return *staged.allocations, *prologue, replace(loop, body=body), *drain

    def _rotated(
        self,
        loops: Loops,
        inner: ir.For,
        outer: _Staged,
        start: ir.Body,
        end: ir.Body,
        wait: ir.Body,
    ) -> tuple[ir.Body, ir.For]:
        """An inner pipeline that runs on from one outer iteration into the next.

        Its last step waits for the next stage, so arithmetic is under way across the barrier.
        Returns what comes before the outer loop, and the new inner loop.
        """
        loop, fetches = loops[-1], _fetches(inner)
        staged = _Staged.of(_own(inner.body, written_in(*fetches)), 2)
        step, zero = ir.index_op("-", loop.var, loop.start), ir.integer(0)

        def fetch(outer_step: ir.Expr, inner_step: ir.Expr) -> ir.Stmt:
            values = {loop.var: ir.index_op("+", loop.start, outer_step), inner.var: inner_step}
            copy = ir.substitute(ir.fresh_copy(tuple(fetches)), values)
            exists = ir.index_op("<", outer_step, loop.extent)
            return _when(exists, outer.at(outer_step, staged.at(inner_step, copy)))

        following = ir.index_op("+", inner.var, 1)
        turn = *end, *wait, fetch(ir.index_op("+", step, 1), zero)
        rest = staged.at(inner.var, (stmt for stmt in inner.body if stmt not in fetches))
        body = (
            ir.If(ir.index_op("<", following, inner.extent), (fetch(step, following),), turn),
            _when(ir.index_op("==", inner.var, 0), start),
            *self.body(outer.at(step, rest), (*loops, inner)),
        )
        first = *staged.allocations, *map(replace, wait), fetch(zero, zero)
        return first, replace(inner, body=body, kind="unrolled")


def _rotatable(work: Sequence[ir.Stmt], staged: _Staged) -> ir.For | None:
    """The work's one loop, if it double-buffers registers over an even number of steps."""
    match [stmt for stmt in work if getattr(stmt, "buffer", None) not in staged.wider]:
        case [ir.For(start=ir.Const(value=0), extent=ir.Const(value=steps)) as loop]:
            plan, filled = pipeline_of(loop), written_in(*_fetches(loop))
            is_double = plan and plan[:2] == (2, 1) and steps % 2 == 0
            if is_double and filled and not any(buffer.is_shared for buffer in filled):
                return loop
    return None


def _prologue(loop: ir.For, count: int, fetch: Callable[[ir.Expr], ir.Body]) -> ir.Body:
    var = ir.Var(f"{loop.var.name}_early", loop.var.dtype)
    first, extent = ir.as_type(0, var.dtype), ir.as_type(count, var.dtype)
    return (ir.For(var, first, extent, fetch(var), "unrolled"),) if count else ()


def _lagging(work: ir.Body) -> tuple[ir.Body, ir.Body]:
    """With a stage to spare, a multiplication may run on into the next iteration."""
    match work:
        case (_, ir.Commit(queue="mma"), ir.Wait() as wait):
            return (*work[:2], replace(wait, pending=1)), (wait,)
    return work, ()


def _own(body: ir.Body, buffers: Iterable[ir.Buffer]) -> list[ir.Buffer]:
    wanted = set(buffers)
    return [s.buffer for s in body if isinstance(s, ir.Allocate) and s.buffer in wanted]


def _fetches(loop: ir.For) -> list[ir.Stmt]:
    if any(isinstance(stmt, ir.Let) for stmt in loop.body):
        return []
    own, found = set(_own(loop.body, written_in(loop))), []
    ready: set[ir.Buffer] = set()
    for stmt in loop.body:
        written = written_in(stmt)
        others = written_in(*(other for other in loop.body if other is not stmt))
        needs = others.intersection(buffers_in(stmt)) - ready
        if written and written <= own and not needs and not guards.has_sync(stmt):
            found.append(stmt)
            ready |= set() if _queue(stmt) else written
    shared = [n for n, stmt in enumerate(found) if any(b.is_shared for b in written_in(stmt))]
    return found[: shared[-1] + 1] if shared else found


class _Ring:
    """A body whose TMA loads go through a ring."""

    def __init__(
        self,
        stager: _Stager,
        body: Sequence[ir.Stmt],
        loops: Loops,
        plan: Pipeline,
        holder: ir.Body,
    ) -> None:
        self.stager, self.loops, self.plan = stager, loops, plan
        self.copies = [
            stmt for stmt in body if isinstance(stmt, ir.BulkCopy) and is_bulk_load(stmt)
        ]
        self.rest = [stmt for stmt in body if stmt not in self.copies]
        filled = [copy.tiles[1].buffer for copy in self.copies]
        self.staged = _Staged.of(_own(holder, filled), plan.stages)
        self.ring, self.count = ir.Ring(filled[0].name, plan.stages), _count(loops)
        stager.allocations += self.staged.allocations
        stager.is_specialized |= plan.is_specialized

    def produce(self) -> ir.Producer:
        copies = (replace(copy, ring=self.ring, number=self.count) for copy in self.copies)
        acquire, publish = (ir.Handoff(self.ring, a, self.count) for a in ("acquire", "publish"))
        return ir.Producer((acquire, *self.staged.at(self.count, copies), publish))

    def _work(self) -> ir.Body:
        return self.stager.body(self.staged.at(self.count, self.rest), self.loops)

    def consume(self) -> ir.Body:
        receive, release = (ir.Handoff(self.ring, a, self.count) for a in ("receive", "release"))
        return receive, *self._work(), release

    def pipeline(self) -> ir.Body:
        loop, plan = self.loops[-1], self.plan
        ahead = 0 if plan.is_specialized else plan.ahead  # a producer warp runs ahead by itself
        stop = ir.index_op("+", loop.start, loop.extent)

        def fetch(step: ir.Expr) -> ir.Body:
            guarded = _when(ir.index_op("<", loop.var, stop), (self.produce(),))
            return ir.substitute((guarded,), {loop.var: ir.index_op("+", loop.start, step)})

        early = fetch(ir.index_op("+", ir.index_op("-", loop.var, loop.start), ahead))
        receive, *work, release = self.consume()
        lagging, drain = _lagging(tuple(work))
        if drain and max(ahead, 1) + 1 < plan.stages:
            previous = ir.Handoff(self.ring, "release", ir.index_op("-", self.count, 1))
            last = ir.substitute((release,), {loop.var: ir.index_op("-", stop, 1)})
            work, release = (
                list(lagging),
                _when(ir.index_op("<", loop.start, loop.var), (previous,)),
            )
            drain = *drain, _when(ir.index_op("<", loop.start, stop), last)
        else:
            drain = ()
        body = *early, receive, *work, release
        return *_prologue(loop, ahead, fetch), replace(loop, body=body), *drain
