"""Keeps a trace complete: whatever a step is given, an earlier step returned.

A handle may outlive the step that made it, through `undo`, or come from a copy of the schedule.
The trace then gains the look-ups that find it again.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tirsched import ir
from tirsched.errors import ScheduleError
from tirsched.primitives import edit
from tirsched.schedule.handles import AT_ROOT, INLINED, ROOT, Handle, Sample, Variable, handles
from tirsched.schedule.history import State
from tirsched.schedule.steps import Step


def with_origins(state: State, step: Step) -> tuple[State, Step]:
    """The step in terms of the trace's own variables, and the state that has them."""
    origins = _Origins(state, step.unchecked)
    step = step.substituted(origins.variable)
    return origins.state, step


class _Origins:
    def __init__(self, state: State, unchecked: bool) -> None:
        self.state, self.unchecked = state, unchecked

    def variable(self, given: Variable) -> Any:
        if any(result is given for step in self._steps() for result in step.results):
            return given
        if isinstance(given, Sample):
            return int(given)
        if given in (AT_ROOT, INLINED):
            raise ScheduleError("this location was sampled by a step that is not in the schedule")
        if given == ROOT:
            return ROOT.name
        certain = (step for step in self._steps() if step.name != "sample_compute_location")
        same = (handle for step in certain for handle in step.handles if handle == given)
        return next(same, None) or self._found_again(given)

    def _steps(self) -> Iterator[Step]:
        """The latest first."""
        state: State | None = self.state
        while state and state.step:
            yield state.step
            state = state.previous

    def _found_again(self, handle: Handle) -> Handle:
        path = self.state.locate(handle)
        node = path[-1]
        if isinstance(node, ir.Block):
            return self._block(path)
        blocks = edit.child_blocks(ir.children(node))
        if not blocks:  # no look-up gives such a loop, so the trace can be read but not replayed
            return handle
        inner = edit.path_to(self.state.program, blocks[0])
        return self._look_up("get_loops", self._block(inner), edit.loops_around(inner), node)

    def _block(self, path: edit.Path) -> Handle:
        """By position, since names may repeat."""
        start, body = edit.scope_start(path), self.state.program.body
        parent = self._block(path[:start]) if start else ROOT.name
        siblings = edit.child_blocks(ir.children(path[start - 1]) if start else body)
        return self._look_up("get_child_blocks", parent, siblings, path[-1])

    def _look_up(self, name: str, of: Handle | str, nodes: list[Any], wanted: ir.Stmt) -> Handle:
        step = Step(name, (of,), result=handles(nodes), rewrites=False, unchecked=self.unchecked)
        self.state = self.state.after_look_up(step)
        return step.result[nodes.index(wanted)]
