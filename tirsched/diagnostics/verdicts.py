"""Which of a program's faults to report, and as what."""

from __future__ import annotations

from collections.abc import Iterable

from tirsched import ir
from tirsched.analysis import model_of
from tirsched.checker import Fault, introduced_faults
from tirsched.checker.faults import familiar_order
from tirsched.diagnostics.explain import dataflow_counterexample


def explained(fault: Fault) -> Fault:
    """The fault as a user is told of it."""
    if fault.unproved:
        return dataflow_counterexample(*fault.unproved) or fault
    return fault


def decisive(faults: Iterable[Fault]) -> Fault | None:
    """The fatal fault to report, if there is one. A refutation is preferred to a doubt."""
    doubt = None
    for fault in (explained(fault) for fault in faults if fault.is_fatal):
        if fault.severity == "error":
            return fault
        doubt = doubt or fault
    return doubt


def step_fault(before: ir.Program, after: ir.Program) -> Fault | None:
    """Why a step is refused, with iterations listed in the order that the user last saw."""
    token = familiar_order.set({var: n for n, var in enumerate(model_of(before).loops)})
    try:
        return decisive(introduced_faults(before, after))
    finally:
        familiar_order.reset(token)
