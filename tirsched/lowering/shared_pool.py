"""Lays out each kernel's shared buffers in one pool."""

from __future__ import annotations

import sys
from dataclasses import replace

from tirsched import ir
from tirsched.analysis import model_of
from tirsched.checker.pool import live_span, overlap
from tirsched.hardware import shared_memory
from tirsched.hardware.shared_memory import Tenant
from tirsched.ir import layout

# Reusing memory costs barriers, so it is done only once the pool is large enough to matter.
_REUSE_ABOVE = 32 * 1024
_ALWAYS = range(sys.maxsize)


def with_shared_pools(program: ir.Program) -> ir.Body:
    body = program.body
    for launch in (stmt for stmt in ir.walk(*body) if isinstance(stmt, ir.Launch)):
        body = ir.replace_stmt(body, launch, _laid_out(launch, _offsets(program, launch)))
    return body


def _laid_out(launch: ir.Launch, offsets: dict[Tenant, int]) -> ir.Launch:
    def place(stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.Allocate) and stmt.buffer in offsets:
            return replace(stmt, pool_offset=offsets[stmt.buffer])
        return stmt

    rings = tuple((ring, start) for ring, start in offsets.items() if isinstance(ring, ir.Ring))
    return replace(launch, body=ir.map_stmts(launch.body, place), rings=rings)


def _offsets(program: ir.Program, launch: ir.Launch) -> dict[Tenant, int]:
    """First fit, largest first."""
    sizes = {tenant: shared_memory.size(tenant) for tenant in shared_memory.tenants(launch)}
    lives = dict.fromkeys(sizes, _ALWAYS)
    if sum(sizes.values()) > _REUSE_ABOVE:
        # The copy engine may be at work on its buffers at any time.
        kept = ir.touched_buffers(*(s for s in ir.walk(launch) if isinstance(s, ir.BulkCopy)))
        reusable = [t for t in sizes if isinstance(t, ir.Buffer) and t not in kept]
        lives.update((t, live_span(model_of(program).site(launch), t)) for t in reusable)
    placed: dict[Tenant, range] = {}
    for tenant in sorted(sizes, key=lambda tenant: -sizes[tenant]):
        taken = [span for other, span in placed.items() if overlap(lives[other], lives[tenant])]
        multiple = max(shared_memory.LEAST_ALIGNMENT, shared_memory.alignment(tenant))
        starts = sorted(layout.round_up(end, multiple) for end in (0, *(s.stop for s in taken)))
        spans = (range(start, start + sizes[tenant]) for start in starts)
        placed[tenant] = next(span for span in spans if not any(overlap(span, t) for t in taken))
    return {tenant: span.start for tenant, span in placed.items()}
