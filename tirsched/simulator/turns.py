"""The named barriers by which warpgroups take turns. They tell nobody of any access."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from tirsched.simulator import faults
from tirsched.simulator.faults import Stall, Visit

_WARPGROUP = 128


class Turns:
    """Each warpgroup has a barrier, which opens when two warpgroups' threads have arrived."""

    def __init__(self, threads: int) -> None:
        self._groups = -(-threads // _WARPGROUP)
        self._arrived: dict[int, dict[int, Visit]] = defaultdict(dict)  # by barrier and thread
        self._openings: Counter[int] = Counter()

    def step(self, thread: int, action: str, visit: Visit) -> Iterator[Stall]:
        group = thread // _WARPGROUP
        if action == "pass" or (action, group) == ("open", self._groups - 1):
            self._arrive((group + 1) % self._groups, thread, visit)
        elif action == "take" or (action, group) == ("close", 0):
            before = self._openings[group]
            self._arrive(group, thread, visit)
            doing = f"waits for the turn of warpgroup {group}"
            yield Stall(lambda: self._openings[group] > before, visit, doing)

    def require_idle(self) -> None:
        for arrived in self._arrived.values():
            headline = "the kernel ends with a turn that is passed on but never taken"
            raise faults.out_of_turn(headline, next(iter(arrived.values())), "passes it on")

    def _arrive(self, barrier: int, thread: int, visit: Visit) -> None:
        arrived = self._arrived[barrier]
        if thread in arrived:
            headline = "a turn is passed on twice before it is taken"
            raise faults.out_of_turn(headline, visit, "passes it on again")
        arrived[thread] = visit
        if len(arrived) == 2 * _WARPGROUP:
            del self._arrived[barrier]
            self._openings[barrier] += 1
