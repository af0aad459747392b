"""Schedules for the CPU."""

from __future__ import annotations

from tirsched.library.epilogues import fused_output
from tirsched.schedule import Schedule

_ROWS, _COLUMNS, _LANES = 4, 64, 16  # a tile of accumulators that fits the vector registers


def schedule_matmul(sch: Schedule, m: int, n: int, k: int, dtype: str) -> None:
    """Each thread packs a panel of B once, and sweeps a register tile down it."""
    block = sch.get_block("matmul")
    columns = min(_COLUMNS, -(-n // _LANES) * _LANES)
    sch.pad_einsum(block, [1] * (len(sch.get_loops(block)) - 2) + [columns, 1])
    *_, i, j, k_loop = sch.get_loops(block)
    i0, i1 = sch.split(i, factors=[None, _ROWS])
    j0, j1, j2 = sch.split(j, factors=[None, columns // _LANES, _LANES])
    sch.reorder(j0, i0, k_loop, i1, j1, j2)

    panel = sch.cache_read(block, 1, "global")
    sch.compute_at(panel, j0)
    sch.transform_layout(panel, ("write", 0), lambda *cell: (*cell[:-2], cell[-1], cell[-2]))
    if n % columns:
        sch.compute_inline("B_pad")

    output = fused_output(sch, block)
    sch.set_scope(block, 0, "local")
    sch.reverse_compute_at(output, i0, preserve_unit_loops=True)
    sch.vectorize(sch.get_loops(output)[-1])

    sch.unroll(i1)
    sch.unroll(j1)
    sch.vectorize(j2)
    sch.decompose_reduction(block, k_loop)
    sch.parallel(j0)
