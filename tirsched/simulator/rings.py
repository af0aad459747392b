"""A thread block's ring: the order of its hand-offs, and what each one tells whom."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tirsched.ir import Ring
from tirsched.simulator import faults
from tirsched.simulator.agents import Thread, ThreadBlock, knowledge
from tirsched.simulator.clocks import Clock, Flight, Moment, known_to_any
from tirsched.simulator.faults import Visit

_COMES_AFTER = {"publish": "acquire", "release": "receive"}


class Stall(NamedTuple):
    """A thread cannot go on until `is_over`."""

    is_over: Callable[[], bool]
    visit: Visit
    doing: str


class RingState:
    def __init__(self, ring: Ring, block: ThreadBlock, position: int) -> None:
        self._ring = ring
        self._block = block
        self._agent = block.size + 1 + position
        self._taken: Counter[tuple[Thread, str]] = Counter()  # items, by each action
        self._published: list[Clock] = []
        self._released: dict[int, Clock] = {}
        self._releases: Counter[int] = Counter()
        self._unreceived: dict[int, Visit] = {}  # a bulk copy of each such item

    def take(self, thread: Thread, action: str, number: int, visit: Visit) -> Iterator[Stall]:
        self._require_turn(thread, action, number, visit)
        doing = f"waits to {action} {self._item(number)}"
        previous = number - self._ring.slots
        if action == "acquire" and previous >= 0:
            doing += f", which needs every thread to release item {previous}"
            yield from _stall(lambda: self._releases[previous] == self._block.size, visit, doing)
            thread.learn(self._released.pop(previous))
        elif action == "publish":
            self._published.append(knowledge([thread]))
            self._published[number][self._agent] = number + 1
            thread.advance(thread.moment.clock)
        elif action == "receive":
            doing += ", which is not published"
            yield from _stall(lambda: number < len(self._published), visit, doing)
            thread.learn(self._published[number])
            self._unreceived.pop(number, None)
        elif action == "release":
            so_far = self._released.get(number, self._block.start)
            self._released[number] = known_to_any([so_far, knowledge([thread])])
            self._releases[number] += 1
            thread.advance(thread.moment.clock)
        self._taken[thread, action] += 1

    def bulk_load(self, thread: Thread, number: int, visit: Visit) -> Moment:
        """Starts a copy that ends when the item arrives."""
        if not self._taken[thread, "publish"] <= number < self._taken[thread, "acquire"]:
            headline = "a bulk copy stands between the acquire and the publish of its item"
            raise faults.out_of_turn(headline, visit, f"starts one for {self._item(number)}")
        self._unreceived[number] = visit
        lacks = f"only receiving {self._item(number)} shows that it is over"
        flight = Flight("a bulk copy", lacks, 1, (self, number))
        now = thread.moment
        return Moment(now.timeline, now.lanes, now.clock, {self._agent: number + 1}, flight)

    def require_all_received(self) -> None:
        for number, visit in self._unreceived.items():
            raise faults.outlives_block(visit, f"nobody receives {self._item(number)}")

    def _require_turn(self, thread: Thread, action: str, number: int, visit: Visit) -> None:
        doing = f"would {action} {self._item(number)}"
        if number != (due := self._taken[thread, action]):
            headline = f"a hand-off is out of order: the next item to {action} is {due}"
            raise faults.out_of_turn(headline, visit, doing)
        if (first := _COMES_AFTER.get(action)) and self._taken[thread, first] <= number:
            headline = f"a hand-off is out of order: {first} an item, and then {action} it"
            raise faults.out_of_turn(headline, visit, doing)

    def _item(self, number: int) -> str:
        return f"item {number} of the ring {self._ring.name}"


def _stall(is_over: Callable[[], bool], visit: Visit, doing: str) -> Iterator[Stall]:
    if not is_over():
        yield Stall(is_over, visit, doing)
