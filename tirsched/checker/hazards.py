"""Accesses by different threads that meet at a cell, with nothing between them.

An access *happens before* another if it completes before some point of synchronisation that both
threads pass, and the other is issued after it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from typing import Literal

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis import (
    Access,
    Candidate,
    Model,
    Site,
    Statement,
    before,
    before_by_level,
    latest,
)
from tirsched.analysis.flow import Latest
from tirsched.analysis.scope import CACHE_SIZE
from tirsched.checker.conflicts import Pair, by_buffer, rivals, unequal
from tirsched.checker.faults import Fault, cell_text, details, doubt, who
from tirsched.ir import layout
from tirsched.polyhedra import Region

Reach = Literal["warp", "block", "grid"]  # the smallest group that holds both threads
Syncs = tuple[tuple[Statement, bool, bool], ...]  # and whether each is above the two accesses


@dataclass(frozen=True)
class Hazard:
    pair: Pair  # in the order of the lockstep execution
    regions: tuple[Region, ...]
    reach: Reach
    level: int | None  # how many loops the two agree on; None if no barrier could part them

    def fault(self) -> Fault:
        example, witness = self.pair.example(list(self.regions), "race")
        first, second = witness.events
        cause = "and no barrier can come between them"
        if self.reach == "grid":
            cause = "and thread blocks cannot wait for each other; they need separate kernels"
        elif self.level is not None:
            cause = "with no barrier between them"
        said = (
            f"{who(first, witness)} {first.action} {cell_text(witness)}",
            f"{who(second, witness)} {second.action} it, {cause}",
        )
        accesses = self.pair.first, self.pair.second
        unknown = (a.statement for a in accesses if a.unknowns or a.statement.is_scatter)
        reason = doubt(example, *unknown)
        summary = reason or f"threads race on {witness.buffer}"
        severity: Literal["undecided", "error"] = "undecided" if reason else "error"
        return Fault("race", summary, details(witness, *said), witness, first.location, severity)


def _common_accesses(launch: Site) -> dict[ir.Buffer, list[Access]]:
    """To what is written in the kernel, and is neither a thread's nor a warp's own."""
    own = {s.buffer for s in ir.walk(launch.node) if isinstance(s, ir.Allocate)}
    own |= {s.write.buffer for s in launch.statements if s.write and s.is_temporary}
    found = by_buffer(launch.statements)
    return {buffer: found[buffer] for buffer in found if buffer.is_shared or buffer not in own}


def grid_hazards(launch: Site) -> Iterator[Hazard]:
    """Between thread blocks, which nothing orders."""
    outer, depth = len(launch.outside.loops), len(launch.inside.loops)
    for buffer, accesses in _common_accesses(launch).items():
        for first, second in () if buffer.is_shared else rivals(accesses):
            pair = Pair(first, second, outer)
            a, b = (point[:depth] for point in pair.points)
            found = [part for r in pair.meetings() for _, part in before_by_level(r, a, b, False)]
            if found:
                yield Hazard(pair, tuple(found), "grid", None)


def block_hazards(model: Model, launch: Site) -> Iterator[Hazard]:
    """Between the threads of one block."""
    accesses = _common_accesses(launch)
    pairs = [pair for found in accesses.values() for pair in rivals(found)]
    for a, b in overlapping_buffers(launch):
        both = rivals(accesses.get(a, []) + accesses.get(b, []))
        pairs += [(first, second) for first, second in both if first.buffer is not second.buffer]
    barriers = [s for s in launch.statements if isinstance(s.node, ir.Barrier)]
    for first, second in pairs:
        one, other = first.statement, second.statement
        syncs = tuple((s, model.is_earlier(s, one), model.is_earlier(s, other)) for s in barriers)
        pair = Pair(first, second, len(launch.inside.loops))
        yield from _unordered(pair, model.is_earlier(one, other), syncs)


@lru_cache(maxsize=CACHE_SIZE)
def _unordered(pair: Pair, is_earlier: bool, syncs: Syncs) -> tuple[Hazard, ...]:
    first, second = pair.first.statement, pair.second.statement
    depth, hazards = min(first.common_depth(second), len(first.scope.loops)), []
    collective = first.scope.collective
    together = first is second  # whether one instruction may make both accesses
    if collective and collective is second.scope.collective:
        depth, together = collective.depth, True
    a, b = (point[:depth] for point in pair.points)
    for level, order in before_by_level(poly.EVERYWHERE, a, b, is_earlier or together):
        is_simultaneous = together and level == depth
        for reach in ("block", "warp"):
            strong = tuple(s for s in syncs if reach == "warp" or _is_block_wide(s[0]))
            open_ = [order] if is_simultaneous else _without_sync(pair, order, strong)
            found = _apart(pair, poly.intersect(open_, _meetings(pair)), reach, is_simultaneous)
            if found:
                hazards.append(
                    Hazard(pair, tuple(found), reach, None if is_simultaneous else level)
                )
                break
    return tuple(hazards)


def _is_block_wide(sync: Statement) -> bool:
    return isinstance(sync.node, ir.Barrier) and sync.node.scope == "block"


def _without_sync(pair: Pair, order: Region, syncs: Syncs) -> list[Region]:
    """Where the last synchronisation before the second access is also before the first."""
    first, second = pair.first.statement, pair.second.statement
    above_first = {sync: flag for sync, flag, _ in syncs}
    answers, unanswered = _last_sync(second, tuple((sync, flag) for sync, _, flag in syncs))
    found = poly.intersect([order], [pair.their_region(region) for region in unanswered])
    for answer in answers:
        sync, region = answer.statement, order & pair.their_region(answer.region)
        found += before(
            region, sync, pair.theirs(answer.point), first, first.point, above_first[sync]
        )
    return found


@lru_cache(maxsize=CACHE_SIZE)
def _last_sync(statement: Statement, syncs: tuple[tuple[Statement, bool], ...]) -> Latest:
    candidates = [Candidate(s, r, (), (), is_above) for s, is_above in syncs for r in s.domain]
    return latest(statement, statement.point, statement.domain, candidates)


def _meetings(pair: Pair) -> list[Region]:
    """Memory is reused from one allocation to the next, and by other buffers in the pool."""
    if pair.first.buffer is not pair.second.buffer:
        return [region for region, _, _ in pair.instances()]
    return [region.equating(a, b) for region, a, b in pair.instances()]


def _apart(pair: Pair, regions: list[Region], reach: Reach, is_simultaneous: bool) -> list[Region]:
    """Where the two threads are in different warps, or for "warp", are different at all."""
    one, other = pair.first.statement.scope, pair.second.statement.scope
    assert one.launch
    mine, (theirs,) = one.thread_index, pair.theirs([other.thread_index])
    lanes = max(scope.collective.lanes if scope.collective else 1 for scope in (one, other))
    size = one.launch.warp_size
    # Any of a collective's lanes may be the one that makes an access.
    if not is_simultaneous and lanes > (size if reach == "block" else 1):
        return regions
    if reach == "block":
        return unequal(regions, (mine // size,), (theirs // size,))
    threads = tuple(loop.dim.value for loop in one.threads)
    return unequal(regions, threads, pair.theirs(threads))


def pool_spans(launch: Site) -> dict[ir.Buffer, range]:
    """The bytes of shared memory that each buffer has."""
    shared = (s for s in ir.walk(launch.node) if isinstance(s, ir.Allocate) and s.buffer.is_shared)
    return {
        s.buffer: range(s.pool_offset, s.pool_offset + (layout.size_in_bytes(s.buffer) or 0))
        for s in shared
        if s.pool_offset is not None
    }


def overlapping_buffers(launch: Site) -> Iterator[tuple[ir.Buffer, ir.Buffer]]:
    spans = pool_spans(launch)
    return ((a, b) for a, b in combinations(spans, 2) if overlap(spans[a], spans[b]))


def overlap(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)


def live_span(launch: Site, buffer: ir.Buffer) -> range:
    """The positions, among the kernel's statements, at which a buffer may hold a needed value."""
    statements, positions = launch.statements, []
    for n, statement in enumerate(statements):
        for access in (a for a in statement.accesses if a.buffer is buffer):
            depth = len(access.storage.lifetime)
            inside = (m for m, s in enumerate(statements) if s.common_depth(statement) > depth)
            positions += [n, *inside]
    return range(min(positions, default=0), max(positions, default=-1) + 1)
