"""Shared buffers are aligned in their pool, and overlap only if never in use at once."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

from tirsched import ir
from tirsched.analysis import Site
from tirsched.checker.faults import Fault
from tirsched.hardware import shared_memory
from tirsched.ir import layout


def pool_faults(launch: Site) -> Iterator[Fault]:
    assert isinstance(launch.node, ir.Launch)
    spans = shared_memory.spans(launch.node)
    for tenant in shared_memory.tenants(launch.node):
        span = spans.get(tenant)
        if span is None or span.start < 0 or span.start % shared_memory.alignment(tenant):
            yield Fault("pool", f"{tenant.name} has no aligned place in shared memory")
        if isinstance(tenant, ir.Buffer) and tenant.swizzle and not layout.fits_swizzle(tenant):
            summary = f"{tenant.name} is swizzled, so needs whole panels of {tenant.swizzle} bytes"
            yield Fault("pool", f"{summary} and eight rows, without padding")
    for a, b in combinations(spans, 2):
        if overlap(spans[a], spans[b]) and overlap(live_span(launch, a), live_span(launch, b)):
            yield Fault("pool", f"{a.name} and {b.name} share memory while both are in use")


def overlapping_buffers(launch: Site) -> Iterator[tuple[ir.Buffer, ir.Buffer]]:
    assert isinstance(launch.node, ir.Launch)
    spans = shared_memory.spans(launch.node)
    buffers = [tenant for tenant in spans if isinstance(tenant, ir.Buffer)]
    return ((a, b) for a, b in combinations(buffers, 2) if overlap(spans[a], spans[b]))


def overlap(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)


def live_span(launch: Site, buffer: shared_memory.Tenant) -> range:
    """The positions, among the kernel's statements, at which a buffer may hold a needed value."""
    statements, positions = launch.statements, []
    if isinstance(buffer, ir.Ring):
        return range(len(statements))
    for n, statement in enumerate(statements):
        for access in (a for a in statement.accesses if a.buffer is buffer):
            depth = len(access.storage.lifetime)
            inside = (m for m, s in enumerate(statements) if s.common_depth(statement) > depth)
            positions += [n, *inside]
    return range(min(positions, default=0), max(positions, default=-1) + 1)
