"""What tirsched raises and reports."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from tirsched.ir import Location

if TYPE_CHECKING:
    from tirsched.display.markup import View


class _Displayed:
    """Has a picture in IPython, as HTML or as text."""

    def __init_subclass__(cls) -> None:
        # IPython prefers a class's own `__repr__`, as a dataclass has, to an inherited method.
        cls._repr_pretty_ = cls._repr_pretty_  # type: ignore[method-assign]

    def _view(self) -> View:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return self._view()._repr_html_()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self._view().text)


class _Refusal(_Displayed, Exception):
    """An answer rather than a crash, so IPython draws it and leaves out tirsched's own frames."""

    _is_drawn = False

    def _view(self) -> View:
        from tirsched.errors.views import message_view

        return message_view(f"{type(self).__name__}:", str(self), getattr(self, "witness", None))

    def _render_traceback_(self) -> list[str]:
        from tirsched.errors.views import raised

        # IPython asks once for the screen, and again for its history.
        witness = None if self._is_drawn else getattr(self, "witness", None)
        self._is_drawn = True
        return raised(self, witness)


@dataclass(frozen=True)
class Event:
    """One execution of one statement."""

    action: Literal["reads", "writes"]
    iteration: dict[str, int]  # the enclosing loops, outermost first
    block: str | None = None
    location: Location | None = None
    thread: dict[str, int] = field(default_factory=dict)  # by axis, such as "threadIdx.x"
    # Bounds on the values of those loops and axes, where constant ones are known.
    ranges: dict[str, range] = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True)
class Witness(_Displayed):
    """A concrete counterexample: the executions that go wrong, and the cell where they meet."""

    kind: str
    buffer: str
    cell: tuple[int, ...]
    events: tuple[Event, ...]
    sizes: dict[str, int] = field(default_factory=dict)  # the smallest symbolic sizes that fail

    @property
    def iterations(self) -> tuple[dict[str, int], ...]:
        return tuple(event.iteration for event in self.events)

    @property
    def lines(self) -> tuple[int, ...]:
        """The source lines of the events' statements."""
        return tuple(event.location.line for event in self.events if event.location)

    def __str__(self) -> str:
        return self._view().text

    def _view(self) -> View:
        from tirsched.errors.views import witness_view

        return witness_view(self)


@dataclass(frozen=True)
class Finding(_Displayed):
    """Something that `check` has to say about a program.

    An "error" stops `build`, and so does "undecided". A "warning" is a wrong label or a suspect
    read, which changes no result. A "note" is an assumption that the proof rests on.
    """

    severity: Literal["error", "undecided", "warning", "note"]
    kind: str
    message: str
    location: Location | None = None
    witness: Witness | None = None

    def __str__(self) -> str:
        return f"{_prefix(self.location)}{self.severity}: {self.message}"

    def _view(self) -> View:
        from tirsched.errors.views import message_view

        return message_view(f"{_prefix(self.location)}{self.severity}:", self.message, self.witness)


class ParseError(_Refusal, ValueError):
    """Text that is not a program."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message, location)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        quoted = f"\n  {self.location.text}" if self.location and self.location.text else ""
        return f"{_prefix(self.location)}{self.message}{quoted}"


class ScheduleError(_Refusal):
    """A step, a program or a placement was refused. The schedule is as it was."""


class IllegalSchedule(ScheduleError):
    """Refuted: `witness` shows where the result would go wrong."""

    def __init__(self, message: str, witness: Witness | None = None) -> None:
        super().__init__(message)
        self.witness = witness


class Undecided(ScheduleError):
    """Neither proved nor refuted. The message gives the reason."""


class SimulationError(_Refusal, RuntimeError):
    """`simulate` met a race, an uninitialised read, an access out of bounds or a deadlock."""

    def __init__(self, message: str, witness: Witness | None = None) -> None:
        super().__init__(message)
        self.witness = witness


class ToolchainError(RuntimeError):
    """A compiler, a linker or a device is missing or failed. The message says what to install."""


def _prefix(location: Location | None) -> str:
    return f"{location.file}:{location.line}:{location.column}: " if location else ""
