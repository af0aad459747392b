"""What follows a reduction."""

from __future__ import annotations

from tirsched.schedule import Schedule
from tirsched.schedule.handles import BlockHandle


def fused_output(sch: Schedule, block: BlockHandle) -> BlockHandle:
    """One block that takes a reduction's sums, now in scratch, all the way to the result."""
    (output,) = sch.get_consumers(block) or [sch.cache_write(block, 0, "global")]
    while consumers := sch.get_consumers(output):
        sch.compute_inline(output)
        (output,) = consumers
    return output
