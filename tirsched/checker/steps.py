"""The check that every step of a schedule goes through."""

from __future__ import annotations

from collections.abc import Iterator

from tirsched import ir
from tirsched.analysis import model_of
from tirsched.checker.assumptions import assumption_faults
from tirsched.checker.bounds import bounds_faults
from tirsched.checker.explain import dataflow_fault
from tirsched.checker.faults import Fault, familiar_order
from tirsched.checker.independence import independence_faults
from tirsched.checker.structure import require_allocations, require_intrinsics, require_signature


def program_faults(program: ir.Program, *, placed: bool = False) -> Iterator[Fault]:
    """Whatever could make a program differ from its reference, as far as its loops go."""
    model = model_of(program)
    require_signature(program.params, program.reference.model.params)
    require_allocations(program.params, program.body)
    yield from bounds_faults(model)
    if fault := dataflow_fault(model, program.reference):
        yield fault
    yield from assumption_faults(model, program.reference)
    yield from independence_faults(model, program.reference, placed=placed)


def introduced_fault(before: ir.Program, after: ir.Program) -> Fault | None:
    """A fault of `after` that `before` lacks. A refutation is preferred to a doubt."""
    token = familiar_order.set({var: n for n, var in enumerate(model_of(before).loops)})
    try:
        return _introduced_fault(before, after)
    finally:
        familiar_order.reset(token)


def _introduced_fault(before: ir.Program, after: ir.Program) -> Fault | None:
    require_intrinsics(before, after)
    inherited, doubtful = None, None
    for fault in program_faults(after):
        if fault.identity is not None:
            if inherited is None:
                inherited = {old.identity for old in program_faults(before)}
            if fault.identity in inherited:
                continue
        if fault.severity == "error":
            return fault
        doubtful = doubtful or fault
    if doubtful and not doubtful.is_fatal:
        return unproved_assumption(doubtful)
    return doubtful


def unproved_assumption(note: Fault) -> Fault:
    reason = "data must keep an access in bounds, and the original is not known to make it"
    return Fault(note.kind, reason, note.details, None, note.location, "undecided")
