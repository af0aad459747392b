"""What can go wrong in a run, and how it is told."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

from tirsched.errors import Event, SimulationError, Witness
from tirsched.ir import Location

# One execution of a site, as a flat tuple because a run makes millions: the Site, the Thread or
# None, the value of each enclosing loop, and then the cell.
Visit: TypeAlias = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Site:
    """A place in the program where a buffer is accessed or threads meet."""

    action: Literal["reads", "writes"]
    buffer: str
    loops: tuple[str, ...]
    block: str | None
    location: Location | None


class Stall(NamedTuple):
    """A thread cannot go on until `is_over`."""

    is_over: Callable[[], bool]
    visit: Visit
    doing: str


def nowhere(thread: object) -> Visit:
    return Site("reads", "", (), None, None), thread


def race(
    earlier: Visit, later: Visit, reason: str, started: Sequence[str | None] = (None, None)
) -> SimulationError:
    """`started` names the asynchronous operation, if any, that makes each access."""
    doings = [
        (visit, f"starts {operation} that {_access(visit)}" if operation else _access(visit))
        for visit, operation in zip((earlier, later), started)
    ]
    return _fault("race", f"race on {_element(later)}: {reason}", doings)


def outlives_block(visit: Visit, reason: str) -> SimulationError:
    headline = f"a bulk copy may still be in flight when its shared memory is given up: {reason}"
    return _fault("race", headline, [(visit, "starts it")])


def out_of_turn(headline: str, visit: Visit, doing: str) -> SimulationError:
    return _fault("handoff", headline, [(visit, doing)])


def deadlock(doings: Sequence[tuple[Visit, str]]) -> SimulationError:
    return _fault("deadlock", "deadlock: a hand-off waits for ever", doings)


def out_of_bounds(visit: Visit, shape: tuple[int, ...]) -> SimulationError:
    headline = f"{_element(visit)} is out of bounds of shape {shape}"
    return _fault("bounds", headline, [(visit, _access(visit))])


def foreign_cell(visit: Visit, holder: int) -> SimulationError:
    headline = f"{_element(visit)} is in a register of lane {holder}, which no other can touch"
    return _fault("contract", headline, [(visit, _access(visit))])


def divergence(headline: str, doings: Sequence[tuple[Visit, str]]) -> SimulationError:
    return _fault("divergence", headline, doings)


def meaningless(visit: Visit, headline: str) -> SimulationError:
    """For an operation that has no result, such as an integer division by zero."""
    return SimulationError("\n".join([headline, *_story([(visit, "gets here")])]))


class Poison:
    """What an uninitialised read gives. Any arithmetic on it gives it again."""

    __slots__ = ("read",)
    __array_ufunc__ = None  # NumPy's scalars then leave the operation to us

    def __init__(self, read: Visit) -> None:
        self.read = read

    def _spread(self, other: object) -> Any:
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _spread
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _spread
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _spread
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _spread

    def __bool__(self) -> NoReturn:
        raise self._error("decides a branch, an index or a bound")

    __index__ = __bool__

    def reaches(self, buffer: str, cell: tuple[int, ...]) -> SimulationError:
        return self._error(f"ends up in {_subscript(buffer, cell)}")

    def _error(self, consequence: str) -> SimulationError:
        headline = f"{_element(self.read)} is read uninitialised, and the value {consequence}"
        return _fault("uninitialised", headline, [(self.read, _access(self.read))])


def _fault(kind: str, headline: str, doings: Sequence[tuple[Visit, str]]) -> SimulationError:
    last = doings[-1][0]
    witness = Witness(kind, last[0].buffer, _cell(last), tuple(_event(v) for v, _ in doings))
    return SimulationError("\n".join([headline, *_story(doings)]), witness)


def _story(doings: Sequence[tuple[Visit, str]]) -> list[str]:
    lines = []
    quoted = None
    for visit, doing in doings:
        event = _event(visit)
        if event.location and event.location != quoted:
            quoted = event.location
            lines.append(f"  {quoted.file}:{quoted.line}   {quoted.text}")
        is_producer = visit[1] and visit[1].is_producer
        owner = "thread block" if is_producer else "thread"
        actors = ((owner, event.thread), ("iteration", event.iteration))
        who = " in ".join(f"{noun} ({_assignments(values)})" for noun, values in actors if values)
        if is_producer:
            who = f"the producer in {who}" if who else "the producer"
        lines.append(f"  {who or 'the program'} {doing}")
    return lines


def _event(visit: Visit) -> Event:
    site, thread, *values = visit
    iteration = dict(zip(site.loops, values))
    return Event(site.action, iteration, site.block, site.location, thread.axes if thread else {})


def _cell(visit: Visit) -> tuple[int, ...]:
    return visit[2 + len(visit[0].loops) :]


def _element(visit: Visit) -> str:
    return _subscript(visit[0].buffer, _cell(visit))


def _access(visit: Visit) -> str:
    return f"{visit[0].action} {_element(visit)}"


def _subscript(buffer: str, cell: tuple[int, ...]) -> str:
    return f"{buffer}[{', '.join(map(str, cell)) or '()'}]"


def _assignments(values: dict[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())
