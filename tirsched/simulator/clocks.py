"""Happens-before within a thread block, by vector clocks.

The agents are the threads, then the producer, then the rings' slots. A thread's time goes up
whenever it tells others what it has done. A slot's is the number of its items that have arrived.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

# For each agent, the latest time whose accesses are known to be over. Shared, so never changed.
Clock: TypeAlias = np.ndarray


@dataclass(frozen=True, eq=False)
class Timeline:
    """Stands for one thread block: clocks of different ones say nothing about each other."""

    warp_size: int
    # By thread and kind, the time just after each of its fences.
    fences: dict[tuple[int, str], list[int]] = field(default_factory=dict)

    def first_fence(self, thread: int, kind: str, after: int) -> int | None:
        times = self.fences.get((thread, kind), [])
        position = bisect_right(times, after)
        return times[position] if position < len(times) else None


@dataclass(eq=False)
class Flight:
    """An asynchronous operation."""

    what: str
    lacks: str  # why it has not ended, as long as that is so
    awaited_by: int  # how many agents must see it end
    stream: Hashable  # the operations of one issuer and one stream end in order

    @property
    def is_async_proxy(self) -> bool:
        return self.stream != "copy"


@dataclass(eq=False, slots=True)
class Moment:
    """When some accesses are made: after all that `clock` covers, and until all of `ends`."""

    timeline: Timeline
    lanes: range  # any of these threads may make them
    clock: Clock
    ends: dict[int, int]  # a time for each agent; a flight's fill in as its lanes wait
    flight: Flight | None = None
    accumulates: Hashable = None  # a shape: it queues up behind its issuer's others of that shape
    actor: Hashable = field(init=False)  # each of an actor's moments ends no sooner than the last
    after: set[tuple[Moment, str]] = field(init=False)  # what it is found to follow, and where

    def __post_init__(self) -> None:
        stream = self.flight and self.flight.stream
        self.actor = (self.timeline, self.lanes.start, self.lanes.stop, stream)
        self.after = set()

    @property
    def has_ended(self) -> bool:
        return not self.flight or len(self.ends) == self.flight.awaited_by

    def accumulating(self, shape: Hashable) -> Moment:
        return replace(self, accumulates=shape)

    def queues_behind(self, earlier: Moment) -> bool:
        is_alike = self.accumulates is not None and self.accumulates == earlier.accumulates
        return is_alike and self.actor == earlier.actor

    def follows(self, earlier: Moment) -> bool:
        if earlier is self or self.queues_behind(earlier):
            return True
        if earlier.timeline is not self.timeline or not earlier.has_ended:
            return False
        itself = self.lanes.start if len(self.lanes) == 1 else None
        return all(a == itself or self.clock[a] >= time for a, time in earlier.ends.items())

    def is_fenced_from(self, earlier: Moment, memory: str) -> bool:
        """Whether, if these accesses cross into the asynchronous proxy, a fence lies between."""
        if not (self.flight and self.flight.is_async_proxy):
            return True
        if earlier.flight and earlier.flight.is_async_proxy:
            return True
        itself = self.lanes.start if len(self.lanes) == 1 else None
        for thread, time in earlier.ends.items():
            fence = self.timeline.first_fence(thread, memory, after=time)
            if fence is None or thread != itself and self.clock[thread] < fence:
                return False
        return True


def start_clock(agents: int) -> Clock:
    return np.zeros(agents, np.int32)


def known_to_any(clocks: Iterable[Clock]) -> Clock:
    """A new clock."""
    return np.max(_distinct(clocks), axis=0)


def known_to_all(clocks: Iterable[Clock]) -> Clock:
    first, *others = distinct = _distinct(clocks)
    return np.min(distinct, axis=0) if others else first


def _distinct(clocks: Iterable[Clock]) -> Sequence[Clock]:
    return list({id(clock): clock for clock in clocks}.values())
