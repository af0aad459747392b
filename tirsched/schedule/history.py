"""The one path by which a schedule changes: rewrite, check, commit."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from inspect import currentframe
from itertools import takewhile
from traceback import walk_stack
from typing import Any

from tirsched import ir
from tirsched.checker import Fault, with_reference
from tirsched.diagnostics import step_fault
from tirsched.errors import ScheduleError
from tirsched.ir.recursion import deep_recursion
from tirsched.primitives.annotating import dropped
from tirsched.primitives.edit import Proposal, Proposals
from tirsched.primitives.matching.tensorized import require_intrinsics
from tirsched.schedule.handles import Handle, find, handle_for
from tirsched.schedule.steps import Step

# These leave fewer annotations because they are asked to, or by putting two alike on one loop.
_SHEDDING = ("unannotate", "pipeline", "fuse", "merge")


@dataclass(frozen=True)
class State:
    """A program and how it came about. States are never changed, so undoing is going back."""

    program: ir.Program
    step: Step | None = None
    previous: State | None = None

    def lineage(self) -> list[State]:
        """From the first state to this one."""
        states = [self]
        while states[-1].previous:
            states.append(states[-1].previous)
        return states[::-1]

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(state.step for state in self.lineage() if state.step)

    def locate(self, handle: Handle) -> ir.Body:
        """The path to what a handle names, or an error that says what became of it."""
        if path := find(self.program, handle):
            return path
        states = self.lineage()
        for before, after in reversed(list(zip(states, states[1:]))):
            if after.step and after.step.rewrites and find(before.program, handle):
                successors = ", ".join(new.name for new in after.step.handles)
                raise ScheduleError(
                    f"{str(handle)[1:-1]} no longer exists: {after.step} consumed it"
                    + (f" and made {successors}" if successors else "")
                    + ". If you ran that step again by mistake, call undo() or make a new Schedule"
                )
        raise ScheduleError(
            f"{str(handle)[1:-1]} is not in this schedule: "
            "it comes from another one, or from a step that was undone"
        )


def undone(state: State) -> State:
    """The state before the last rewrite."""
    while state.previous and state.step and not state.step.rewrites:
        state = state.previous
    if not state.previous:
        raise ScheduleError("there is no step to undo")
    return state.previous


@deep_recursion
def advance(
    state: State,
    step: Step,
    rewrite: Callable[[], Proposals],
    advice: Callable[[Fault], Iterable[str]] = lambda fault: (),
) -> State:
    """The state after the first of a rewrite's proposals that is proved right."""
    refused: tuple[Proposal, Fault] | None = None
    try:
        for proposal in map(_as_printed, rewrite()):
            fault = judge(state.program, proposal.program)
            if not fault:
                return _committed(state, step, proposal)
            refused = refused or (proposal, fault)
    except ScheduleError as error:
        if not refused:
            if not error.args[0].startswith(step.name):
                error.args = (f"{step}: {error.args[0]}",)
            raise
    assert refused, "a primitive proposes something or says why not"
    if step.unchecked:
        return _committed(state, step, refused[0])
    raise refused[1].error(str(step), advice(refused[1]))


def _as_printed(proposal: Proposal) -> Proposal:
    """A scheduled program means just what its text does, wherever a step has moved an index."""
    program = proposal.program
    return proposal._replace(program=ir.updated(program, body=ir.decide_integers(program.body)))


def judge(before: ir.Program, after: ir.Program) -> Fault | None:
    """Why `after` may not follow `before`."""
    try:
        require_intrinsics(before, after)
        return step_fault(before, after)
    except ScheduleError as error:
        return Fault("undecided", str(error), severity="undecided")


def _warn(message: str) -> None:
    """Points at the caller's line, since Python shows a warning once for each place."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe()))
    ours = takewhile(lambda module: module.startswith("tirsched."), modules)
    warnings.warn(message, stacklevel=len(list(ours)) + 1)


def _committed(state: State, step: Step, proposal: Proposal) -> State:
    program = proposal.program
    if step.unchecked:
        _warn(f"{step} is not checked, so the result is unverified")
        # Later steps are held to what this one made.
        program = with_reference(replace(program, reference=None, unchecked=True))
    for key in dropped(state.program, program) if step.name not in _SHEDDING else ():
        _warn(f"{step} drops the annotation {key!r} with what held it")
    result: Any = proposal.result
    if result is not None:
        is_node = isinstance(result, ir.For | ir.Block)
        result = handle_for(result) if is_node else [handle_for(node) for node in result]
    return State(program, replace(step, result=result), state)
