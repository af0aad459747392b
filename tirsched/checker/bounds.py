"""Every access stays inside its buffer."""

from __future__ import annotations

from collections.abc import Iterator

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis import Access, Model, Statement
from tirsched.checker.faults import Example, Fault, Severity, cell_text, details, who
from tirsched.polyhedra.caches import CACHES


def bounds_faults(model: Model) -> Iterator[Fault]:
    for statement in model.statements:
        yield from _faults(statement)


def requirements(original: Model) -> tuple[ir.Requirement, ...]:
    """What a call must satisfy for the original's accesses to stay in bounds."""
    return tuple(dict.fromkeys(f.requirement for f in bounds_faults(original) if f.requirement))


def is_assumed(access: Access) -> bool:
    """Whether only the data keeps an access in bounds."""
    is_indirect = bool(access.unknowns) or access.is_write and access.statement.is_scatter
    return is_indirect or access.conditional and _fault(access) is not None


@CACHES.memo()
def _faults(statement: Statement) -> tuple[Fault, ...]:
    return tuple(filter(None, map(_fault, statement.accesses)))


@CACHES.memo()
def _fault(access: Access) -> Fault | None:
    statement, buffer = access.statement, access.buffer
    shapes = poly.combine(statement.scope.cases(extent) for extent in buffer.shape)
    outside = [
        (part, indices, shape)
        for region, indices in access.indices
        for where, shape in shapes
        for index, extent in zip(indices, shape)
        for side in (region.where(index, high=-1), region.where(index - extent, low=0))
        for part in poly.inhabited([side & where])
    ]
    if not outside:
        return None
    example = Example([part for part, _, _ in outside], statement)
    _, indices, shape = next(case for case in outside if case[0].contains(example.values))
    event = example.access(access)
    witness = example.witness("bounds", buffer, indices, event)
    said = f"{who(event, witness)} {event.action} {cell_text(witness)}"
    lines = details(witness, f"{said}, but its shape is {example.at(shape)}")
    summary = f"an access to {buffer.name} is out of bounds"
    severity: Severity = "error"
    if access.conditional:
        severity, summary = "note", f"data is assumed to keep an access to {buffer.name} in bounds"
    elif not example.is_exact:
        severity, summary = "undecided", f"the bounds of {buffer.name} involve a product of sizes"
    identity = "bounds", access.is_write, severity, statement.location, buffer.name
    effect = f"would access {buffer.name} out of bounds"
    return Fault("bounds", summary, lines, witness, statement.location, severity, effect, identity)
