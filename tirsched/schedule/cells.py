"""Notices a notebook's cell that is run again on a schedule which still has its steps."""

from __future__ import annotations

import linecache
import sys
import traceback
from collections.abc import Callable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from tirsched.errors import ScheduleError

if TYPE_CHECKING:
    from tirsched.schedule.steps import Step


class Cell(NamedTuple):
    """One run of a cell, at the moment that it takes a step."""

    run: int
    identity: str | None  # of the cell, if the front end tells
    lines: tuple[str, ...]
    line: int  # of the step, counting from 1

    def repeats(self, earlier: Cell) -> bool:
        """Whether this is another run of the same code, as far as the earlier one's step."""
        if self.identity and earlier.identity and self.identity != earlier.identity:
            return False
        same_start = self.lines[: earlier.line] == earlier.lines[: earlier.line]
        return same_start and self.run != earlier.run


def running_cell(steps: Callable[[], Sequence[Step]]) -> Cell | None:
    """The cell that IPython is running, if any. Refuses one that would take its steps twice."""
    cell = _current()
    if cell is None:
        return None
    rewrites = [step for step in steps() if step.rewrites]
    for n, step in enumerate(rewrites):
        if step.cell and cell.repeats(step.cell):
            since = len(rewrites) - n
            raise ScheduleError(
                f"this cell has run before, as [{step.cell.run}], and the schedule still has its "
                f"steps, from {step} on\n"
                f"  to start over, make a new Schedule, or call undo() {_times(since)}\n"
                "  to take the steps twice, add a comment at the top of the cell"
            )
    return cell


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"


def _current() -> Cell | None:
    ipython = sys.modules.get("IPython")
    shell = getattr(ipython, "get_ipython", lambda: None)()
    if shell is None:
        return None
    # A cell's code is the outermost that runs in the user's own namespace.
    frames = [(f, n) for f, n in traceback.walk_stack(None) if f.f_globals is shell.user_global_ns]
    if not frames or frames[-1][0].f_code.co_name != "<module>":
        return None
    frame, line = frames[-1]
    lines = tuple(text.rstrip() for text in linecache.getlines(frame.f_code.co_filename))
    if not lines:
        return None
    request = getattr(shell, "parent_header", None) or {}
    # While a cell runs, the history holds an entry for it and for each before it.
    run = len(shell.history_manager.input_hist_raw) - 1
    # A call may span lines, and two calls that start alike may end differently.
    _, end, *_ = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return Cell(run, request.get("metadata", {}).get("cellId"), lines, end or line)
