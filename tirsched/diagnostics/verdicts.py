"""Which of a program's faults to report, and as what. Every refutation passes through here."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tirsched import ir
from tirsched.analysis import model_of
from tirsched.checker import Fault, introduced_faults
from tirsched.checker.faults import Execution, familiar_order
from tirsched.diagnostics.explain import dataflow_counterexample
from tirsched.diagnostics.replay import Replay


def explained(fault: Fault, program: ir.Program) -> Fault:
    """A fault of `program` as a user is told of it: refuted only by a witness that replays."""
    if fault.unproved:
        return dataflow_counterexample(*fault.unproved) or fault
    if fault.severity != "error" or not fault.witness:
        return fault
    if not any(isinstance(event, Execution) for event in fault.witness.events):
        return fault  # it was found by evaluating the IR in the first place
    replay = Replay(model_of(program))
    if not (reason := replay.doubt(fault.witness)):
        return fault
    for other in fault.others(replay.samples) if fault.others else ():
        if replay.is_spent:
            break
        if other.severity == "error" and other.witness and not replay.doubt(other.witness):
            return other
    summary = f"it may be that {fault.summary}, but {reason}"
    return replace(fault, summary=summary, severity="undecided")


def decisive(faults: Iterable[Fault], program: ir.Program) -> Fault | None:
    """The fatal fault to report, if there is one. A refutation is preferred to a doubt."""
    doubt = None
    for fault in (explained(fault, program) for fault in faults if fault.is_fatal):
        if fault.severity == "error":
            return fault
        doubt = doubt or fault
    return doubt


def step_fault(before: ir.Program, after: ir.Program) -> Fault | None:
    """Why a step is refused, with iterations listed in the order that the user last saw."""
    token = familiar_order.set({var: n for n, var in enumerate(model_of(before).loops)})
    try:
        return decisive(introduced_faults(before, after), after)
    finally:
        familiar_order.reset(token)
