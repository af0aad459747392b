"""Finds conflicting accesses that nothing orders.

Accesses arrive in some order that respects the barriers, one thread block after another. The
verdict does not depend on which.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from tirsched.simulator import faults
from tirsched.simulator.faults import Visit


class Moment(NamedTuple):
    """Who makes an access, and after how many barriers.

    An unknown thread or warp is an object that equals no other.
    """

    block: int
    block_barriers: int
    warp: object
    warp_barriers: int
    thread: object


# What separates two accesses, from the nearest to the farthest.
_ORDERED, _THREADS, _WARPS, _BLOCKS = range(4)
_REASONS = {
    _THREADS: "no barrier orders these lanes of one warp",
    _WARPS: "no block barrier orders these warps",
    _BLOCKS: "nothing orders different thread blocks of one kernel",
}

_Access: TypeAlias = tuple[Moment, Visit]


def _separation(earlier: Moment, later: Moment) -> int:
    block, block_barriers, warp, warp_barriers, thread = earlier
    if block != later.block:
        return _BLOCKS
    if block_barriers != later.block_barriers:
        return _ORDERED
    if warp != later.warp:
        return _WARPS
    if warp_barriers != later.warp_barriers or thread == later.thread:
        return _ORDERED
    return _THREADS


class ThreadHistory:
    """The accesses of one kernel's threads to one piece of memory.

    Of a cell's reads it keeps the two that are farthest apart. A write that is ordered after both
    has passed a barrier that is wide enough for all the others too.
    """

    def __init__(self) -> None:
        self._writes: dict[int, _Access] = {}
        self._reads: dict[int, tuple[_Access, _Access, int]] = {}

    def read(self, address: int, moment: Moment, visit: Visit) -> None:
        if write := self._writes.get(address):
            _require_order(write, moment, visit)
        access = (moment, visit)
        if kept := self._reads.get(address):
            first, second, apart = kept
            # Whatever is farther from one of them than they are from each other is so from both.
            separation = _separation(first[0], moment)
            if separation > apart:
                self._reads[address] = (first, access, separation)
                return
            if separation or apart and _separation(second[0], moment):
                return
        self._reads[address] = (access, access, _ORDERED)

    def write(self, address: int, moment: Moment, visit: Visit) -> None:
        if write := self._writes.get(address):
            _require_order(write, moment, visit)
        if kept := self._reads.pop(address, None):
            _require_order(kept[0], moment, visit)
            _require_order(kept[1], moment, visit)
        self._writes[address] = (moment, visit)


def _require_order(earlier: _Access, moment: Moment, visit: Visit) -> None:
    if separation := _separation(earlier[0], moment):
        reason = _REASONS[separation]
        if not (isinstance(earlier[0].thread, int) and isinstance(moment.thread, int)):
            reason += " (any lane may make a collective's accesses)"
        raise faults.race(earlier[1], visit, reason)


class LoopHistory:
    """The accesses of one run of a parallel or vectorized loop to one buffer.

    Iterations run in order, so a cell's first read and first write are all that it needs.
    """

    def __init__(self, loop: str) -> None:
        self._reason = f"the iterations of {loop} are not independent"
        self._writes: dict[int, tuple[int, Visit]] = {}
        self._reads: dict[int, tuple[int, Visit]] = {}

    def read(self, address: int, iteration: int, visit: Visit) -> None:
        write = self._writes.get(address)
        if write and write[0] != iteration:
            raise faults.race(write[1], visit, self._reason)
        self._reads.setdefault(address, (iteration, visit))

    def write(self, address: int, iteration: int, visit: Visit) -> None:
        write = self._writes.setdefault(address, (iteration, visit))
        for other in (write, self._reads.get(address)):
            if other and other[0] != iteration:
                raise faults.race(other[1], visit, self._reason)
