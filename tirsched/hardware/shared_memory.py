"""Where everything lies in a kernel's shared memory: its buffers, and then what we add."""

from __future__ import annotations

from tirsched import ir
from tirsched.errors import ScheduleError
from tirsched.hardware.reduction import SCRATCH_ALIGNMENT, reduction_scratch_bytes
from tirsched.ir import dtypes, layout

BARRIER_BYTES = 8


def added_shared_bytes(launch: ir.Launch) -> int:
    """What the kernel's reductions and rings need, after its own buffers rounded up to 16 bytes."""
    return reduction_scratch_bytes(launch) + sum(map(_ring_bytes, rings(launch)))


def rings(launch: ir.Launch) -> list[ir.Ring]:
    users = (s for s in ir.walk(*launch.body) if isinstance(s, ir.Handoff | ir.BulkCopy))
    return list(dict.fromkeys(stmt.ring for stmt in users if stmt.ring))


def _ring_bytes(ring: ir.Ring) -> int:
    return 2 * ring.slots * BARRIER_BYTES


class Pool:
    """Offsets are in bytes. A buffer that was given none goes after the others."""

    def __init__(self, launch: ir.Launch) -> None:
        allocations = [s for s in ir.walk(*launch.body) if isinstance(s, ir.Allocate)]
        self.buffers: dict[ir.Buffer, int] = {}
        self.bytes = 0
        for stmt in sorted(allocations, key=lambda stmt: stmt.pool_offset is None):
            if stmt.buffer.is_shared:
                self._add(stmt.buffer, stmt.pool_offset)
        self.reductions = layout.round_up(self.bytes, SCRATCH_ALIGNMENT)
        self.bytes = self.reductions + reduction_scratch_bytes(launch)
        self.rings: dict[ir.Ring, int] = {}
        for ring in rings(launch):
            self.rings[ring] = self.bytes
            self.bytes += _ring_bytes(ring)
        self.alignment = max([SCRATCH_ALIGNMENT, *map(layout.alignment, self.buffers)])

    def _add(self, buffer: ir.Buffer, offset: int | None) -> None:
        cells, alignment = layout.constant_cells(buffer), layout.alignment(buffer)
        if cells is None:
            raise ScheduleError(f"{buffer.name} is in shared memory, so needs a fixed size")
        if buffer.swizzle and not layout.fits_swizzle(buffer):
            raise ScheduleError(
                f"{buffer.name} is swizzled, so must be dense, with a multiple of "
                f"{layout.SWIZZLE_ROWS} rows that are each a multiple of {buffer.swizzle} bytes"
            )
        offset = layout.round_up(self.bytes, alignment) if offset is None else offset
        if offset % alignment:
            raise ValueError(f"the offset of {buffer.name} is not a multiple of {alignment} bytes")
        self.buffers[buffer] = offset
        self.bytes = max(self.bytes, offset + cells * dtypes.itemsize(buffer.dtype))
