"""Lays out each kernel's shared buffers in one pool."""

from __future__ import annotations

from dataclasses import replace

from tirsched import ir
from tirsched.analysis import Site, model_of
from tirsched.checker.pool import live_span, overlap
from tirsched.ir import layout

# Reusing memory costs barriers, so it is done only once the pool is large enough to matter.
_REUSE_ABOVE = 32 * 1024
_LEAST_ALIGNMENT = 16


def with_shared_pools(program: ir.Program) -> ir.Body:
    offsets: dict[ir.Buffer, int] = {}
    for site in model_of(program).sites:
        if isinstance(site.node, ir.Launch):
            offsets |= _offsets(site)

    def place(stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, ir.Allocate) and stmt.buffer in offsets:
            return replace(stmt, pool_offset=offsets[stmt.buffer])
        return stmt

    return ir.map_stmts(program.body, place)


def _offsets(launch: Site) -> dict[ir.Buffer, int]:
    buffers = [s.buffer for s in ir.walk(launch.node) if isinstance(s, ir.Allocate)]
    sizes = {buffer: layout.size_in_bytes(buffer) or 0 for buffer in buffers if buffer.is_shared}
    reuses = sum(sizes.values()) > _REUSE_ABOVE
    # The copy engine may be at work on its buffers at any time.
    copies = (stmt for stmt in ir.walk(launch.node) if isinstance(stmt, ir.BulkCopy))
    kept = {tile.buffer for copy in copies for tile in copy.tiles} if reuses else set(sizes)
    always = range(len(launch.statements))
    lives = {buffer: always if buffer in kept else live_span(launch, buffer) for buffer in sizes}
    placed: dict[ir.Buffer, range] = {}
    for buffer in sorted(sizes, key=lambda buffer: -sizes[buffer]):
        taken = [span for other, span in placed.items() if overlap(lives[other], lives[buffer])]
        multiple = max(_LEAST_ALIGNMENT, layout.alignment(buffer))
        starts = sorted(
            -(-end // multiple) * multiple for end in (0, *(span.stop for span in taken))
        )
        spans = (range(start, start + sizes[buffer]) for start in starts)
        placed[buffer] = next(span for span in spans if not any(overlap(span, t) for t in taken))
    return {buffer: span.start for buffer, span in placed.items()}
