"""Schedules a kernel's threads.

A thread is a generator. It runs ahead until it has to meet others, and yields an `Arrival`. When
the last of a group arrives, they all become ready again.
"""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

from tirsched.errors import SimulationError
from tirsched.ir import BLOCK_AXES, THREAD_AXES, Launch
from tirsched.simulator import faults
from tirsched.simulator.arithmetic import Operation
from tirsched.simulator.faults import Visit
from tirsched.simulator.races import Moment
from tirsched.simulator.shared_memory import Pool


class Arrival(NamedTuple):
    meeting: Meeting
    trips: tuple[int, ...]  # how far each enclosing loop of the kernel has come
    visit: Visit
    offer: Any


Routine: TypeAlias = Generator[Arrival, Any, None]


@dataclass(eq=False)
class Thread:
    number: int  # within its thread block
    axes: dict[str, int]
    moment: Moment
    pools: dict[object, Pool]  # the thread block's
    routine: Routine = field(init=False)
    arrival: Arrival = field(init=False)  # the latest


@dataclass(eq=False)
class Meeting:
    """A statement that consecutive threads execute together."""

    name: str
    lanes: int | None  # None is the whole thread block

    def group(self, thread: Thread, block_size: int) -> range:
        lanes = self.lanes or block_size
        first = thread.number - thread.number % lanes
        return range(first, first + lanes)

    def hold(self, threads: Sequence[Thread]) -> Sequence[Any]:
        """Takes effect, and gives what each thread resumes with."""
        raise NotImplementedError


class BlockBarrier(Meeting):
    def hold(self, threads: Sequence[Thread]) -> Sequence[Any]:
        for thread in threads:
            thread.moment = thread.moment._replace(block_barriers=thread.moment.block_barriers + 1)
        return [None] * len(threads)


class WarpBarrier(Meeting):
    def group(self, thread: Thread, block_size: int) -> range:
        warp = super().group(thread, block_size)
        return range(warp.start, min(warp.stop, block_size))

    def hold(self, threads: Sequence[Thread]) -> Sequence[Any]:
        for thread in threads:
            thread.moment = thread.moment._replace(warp_barriers=thread.moment.warp_barriers + 1)
        return [None] * len(threads)


@dataclass(eq=False)
class Reduction(Meeting):
    """Each thread offers its partial value, and resumes with the total."""

    combine: Operation
    along: tuple[str, ...]

    def hold(self, threads: Sequence[Thread]) -> Sequence[Any]:
        rows = [tuple(t.axes[axis] for axis in t.axes if axis not in self.along) for t in threads]
        partials = defaultdict(list)
        for row, thread in zip(rows, threads):
            partials[row].append(thread.arrival.offer)
        totals = {row: reduce(self.combine, values) for row, values in partials.items()}
        return [totals[row] for row in rows]


class Collective(Meeting):
    """Each lane offers its tiles' origins. The first resumes with the moment at which to do the
    whole group's work, and keeps the group's fragments. The others resume with None.
    """

    def hold(self, threads: Sequence[Thread]) -> Sequence[Any]:
        first = threads[0]
        for thread in threads:
            if thread.arrival.offer != first.arrival.offer:
                arrivals = (first.arrival, thread.arrival)
                raise faults.divergence(
                    f"the lanes of {self.name} give it different tiles",
                    [(arrival.visit, f"gives the origins {arrival.offer}") for arrival in arrivals],
                )
        moment = first.moment._replace(thread=object())
        if threads[-1].moment.warp != moment.warp:
            moment = moment._replace(warp=object())
        return [moment, *[None] * (len(threads) - 1)]


def run_kernel(
    launch: Launch, extents: Sequence[int], check_races: bool, start: Callable[[Thread], Routine]
) -> None:
    extent_of = {axis.thread: extent for axis, extent in zip(launch.axes, extents)}
    places = _positions(THREAD_AXES, extent_of)
    for block, block_place in enumerate(_positions(BLOCK_AXES, extent_of)):
        pools: dict[object, Pool] = defaultdict(lambda: Pool(check_races))
        threads = []
        for number, place in enumerate(places):
            moment = Moment(block, 0, number // launch.warp_size, 0, number)
            threads.append(Thread(number, block_place | place, moment, pools))
            threads[-1].routine = start(threads[-1])
        _run_block(threads)


def _positions(axes: Sequence[str], extent_of: dict[str, int]) -> list[dict[str, int]]:
    """Every position along those of the axes that are launched, counting along x first."""
    launched = [axis for axis in reversed(axes) if axis in extent_of]
    grid = itertools.product(*(range(extent_of[axis]) for axis in launched))
    return [dict(zip(launched, position)) for position in grid]


def _run_block(threads: Sequence[Thread]) -> None:
    ready: deque[tuple[Thread, Any]] = deque((thread, None) for thread in threads)
    waiting: dict[tuple[Meeting, tuple[int, ...], range], list[Thread]] = defaultdict(list)
    while ready:
        thread, reply = ready.popleft()
        try:
            thread.arrival = arrival = thread.routine.send(reply)
        except StopIteration:
            continue
        group = arrival.meeting.group(thread, len(threads))
        key = (arrival.meeting, arrival.trips, group)
        waiting[key].append(thread)
        if len(waiting[key]) == len(group):
            del waiting[key]
            members = threads[group.start : group.stop]
            ready.extend(zip(members, arrival.meeting.hold(members)))
    if waiting:
        # A wide meeting may be short only of threads that are stuck in a narrow one.
        key = min(waiting, key=lambda key: len(key[2]))
        stuck = {thread for present in waiting.values() for thread in present}
        raise _deadlock(waiting[key], key[2], threads, stuck)


def _deadlock(
    present: list[Thread], group: range, threads: Sequence[Thread], stuck: set[Thread]
) -> SimulationError:
    meeting, _, visit, _ = present[0].arrival
    headline = f"only {len(present)} of the {len(group)} threads that {meeting.name} needs reach it"
    doings = [(visit, "waits there")]
    absent = next((t for t in threads[group.start : group.stop] if t not in present), None)
    if absent is None:
        headline += f", in a thread block of {len(threads)}"
    elif absent in stuck:
        doings.append((absent.arrival.visit, f"waits elsewhere, at {absent.arrival.meeting.name}"))
    else:
        doings.append(((faults.Site("reads", "", (), None, None), absent), "has finished"))
    return faults.divergence(headline, doings)
