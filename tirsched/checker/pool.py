"""Shared buffers are aligned in their pool, and overlap only if never in use at once."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

from tirsched import ir
from tirsched.analysis import Site
from tirsched.checker.faults import Fault
from tirsched.ir import layout


def pool_faults(launch: Site) -> Iterator[Fault]:
    for buffer, span in pool_spans(launch).items():
        if span.start % layout.alignment(buffer):
            yield Fault("pool", f"{buffer.name} is misaligned in shared memory")
        if buffer.swizzle and not layout.fits_swizzle(buffer):
            summary = f"{buffer.name} is swizzled, so needs whole panels of {buffer.swizzle} bytes"
            yield Fault("pool", f"{summary} and eight rows, without padding")
    for a, b in overlapping_buffers(launch):
        if overlap(live_span(launch, a), live_span(launch, b)):
            yield Fault("pool", f"{a.name} and {b.name} share memory while both are in use")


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
