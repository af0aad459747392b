"""Happens-before between the threads of a block.

An access `a` happens before an access `b` if there is a chain

    a  ->  [commit -> wait]  ->  [fence]  ->  [barrier, or release -> acquire]  ->  b

in which each arrow is program order, but for the one from a release to its acquire. The commit and
the wait are needed if `a` is asynchronous; for a copy into a ring they are its publish and receive.
The fence is needed where `needed_fence` says so. The last link is needed between different threads.

The chain is followed backwards from `b`, by exact dataflow on the points of synchronisation, to a
*frontier*: `a` happens before `b` if it precedes that.

The fences are those that the PTX ISA asks for, under "Async proxy" and "wgmma.fence". It has none
in the other direction, since an operation's completion implies one.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from tirsched import ir
from tirsched.analysis import Access, Candidate, Model, Point, Site, Statement, latest
from tirsched.hardware.synchronisation import QUEUES
from tirsched.polyhedra import Affine, Region
from tirsched.polyhedra.caches import CACHES

# The smallest group that holds both threads.
Reach = Literal["thread", "warp", "block", "grid"]


class Moment(NamedTuple):
    region: Region
    statement: Statement
    point: Point


class Frontier(NamedTuple):
    """For each instance of a statement, an earlier moment, or none."""

    moments: Sequence[Moment]
    absent: Sequence[Region]


def needed_fence(first: Access, second: Access) -> ir.FenceKind | None:
    """The fence without which an asynchronous `second` does not follow `first`."""
    if not _is_async_proxy(second):
        return None
    if second.storage.owner:
        return "mma"
    if _is_async_proxy(first):
        return None
    return "shared" if second.buffer.is_shared else "global"


def _is_async_proxy(access: Access) -> bool:
    queue = access.statement.scope.queue
    return isinstance(queue, ir.Ring) or queue is not None and QUEUES[queue].is_async_proxy


def is_fence(kind: ir.FenceKind) -> Callable[[ir.Stmt | None], bool]:
    kinds = (kind, "global") if kind == "shared" else (kind,)
    return lambda node: isinstance(node, ir.Fence) and node.kind in kinds


def number_of(statement: Statement) -> Affine:
    """The item of a ring that a hand-off is about."""
    assert isinstance(statement.node, ir.Handoff | ir.BulkCopy)
    ((_, number),) = statement.scope.cases(statement.node.number)
    return number


def number_at(moment: Moment) -> Affine:
    return number_of(moment.statement).substitute(dict(zip(moment.statement.dims, moment.point)))


def is_handoff(ring: ir.Ring, action: str) -> Callable[[ir.Stmt | None], bool]:
    return lambda node: isinstance(node, ir.Handoff) and (node.ring, node.action) == (ring, action)


# Where a statement is written. A proposed one has a place between those of the model.
Place: TypeAlias = tuple[float, ...]
Syncs: TypeAlias = Mapping[Statement, Place]  # a kernel's points of synchronisation, in order


def place_of(model: Model, statement: Statement) -> Place:
    return model.position[statement], math.inf


def synchronisation(model: Model, launch: Site) -> dict[Statement, Place]:
    return {s: place_of(model, s) for s in launch.statements if not s.write}


def timeline(syncs: Syncs, statement: Statement, place: Place) -> Timeline:
    return Timeline(statement, tuple(syncs), sum(other < place for other in syncs.values()))


@dataclass(frozen=True)
class Timeline:
    """A statement among a kernel's points of synchronisation."""

    statement: Statement
    syncs: tuple[Statement, ...]
    position: int  # how many of them are written above it

    @property
    def now(self) -> Frontier:
        return Frontier(
            [Moment(r, self.statement, self.statement.point) for r in self.statement.domain], []
        )

    def last(
        self,
        frontier: Frontier,
        test: Callable[[ir.Stmt | None], bool],
        number: Callable[[Moment], Affine] | None = None,
    ) -> Frontier:
        """The last point of some kind before each moment, in the same thread block."""
        moments, absent = [], list(frontier.absent)
        depth = self.statement.scope.launch_depth
        for moment in frontier.moments:
            reader = moment.statement
            above = self.syncs.index(reader) if reader in self.syncs else self.position
            read_index = moment.point[:depth] + ((number(moment),) if number else ())
            candidates = [
                Candidate(sync, region, write_index, read_index, n < above)
                for n, sync in enumerate(self.syncs)
                if test(sync.node)
                for write_index in [sync.point[:depth] + ((number_of(sync),) if number else ())]
                for region in sync.domain
            ]
            answers, unanswered = latest(reader, moment.point, [moment.region], candidates)
            moments += [Moment(a.region, a.statement, a.point) for a in answers]
            absent += unanswered
        return Frontier(moments, absent)

    def passed_by_threads(self, reach: Reach) -> Iterator[Frontier]:
        if self.statement.scope.is_producer:
            rings = (s.node.ring for s in self.syncs if isinstance(s.node, ir.Handoff))
            yield from map(self._released, dict.fromkeys(rings))
        elif reach == "thread":
            yield self.now
        else:
            scopes = ("block", reach)
            yield self.last(self.now, lambda s: isinstance(s, ir.Barrier) and s.scope in scopes)

    def _released(self, ring: ir.Ring) -> Frontier:
        acquired = self.last(self.now, is_handoff(ring, "acquire"))
        return self.last(acquired, is_handoff(ring, "release"), lambda m: number_at(m) - ring.slots)

    def completed(self, passed: Frontier, queue: str | ir.Ring) -> Iterator[Frontier]:
        if isinstance(queue, ir.Ring):
            received = self.last(passed, is_handoff(queue, "receive"))
            yield self.last(received, is_handoff(queue, "publish"), number_at)
            return
        for wait in (s.node for s in self.syncs if isinstance(s.node, ir.Wait)):
            if wait.queue == queue:
                frontier = self.last(passed, partial(operator.is_, wait))
                for _ in range(wait.pending + 1):
                    frontier = self.last(
                        frontier, lambda s: isinstance(s, ir.Commit) and s.queue == queue
                    )
                yield frontier


@CACHES.memo()
def frontiers(
    timeline: Timeline, queue: str | ir.Ring | None, fence: ir.FenceKind | None, reach: Reach
) -> tuple[Frontier, ...]:
    """An access in this queue, by a thread within reach, is over if it precedes any of these."""
    # Whoever receives an item knows that its copies are complete, without a barrier.
    passed = timeline.passed_by_threads("thread" if isinstance(queue, ir.Ring) else reach)
    if fence:
        passed = (timeline.last(frontier, is_fence(fence)) for frontier in passed)
    if queue is None:
        return tuple(passed)
    return tuple(done for frontier in passed for done in timeline.completed(frontier, queue))
