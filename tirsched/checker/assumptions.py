"""The original's accesses are in bounds, by `nonaffine.py` or by data. That covers no other access.

An access that rests on this must belong to an instance that computes one of the original's values.
Guards and indices are part of that value, so the original makes it too. Its buffer must also have
room: a gather's is shown when its cells are matched, and the others' here.
"""

from __future__ import annotations

from collections.abc import Iterator

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis import Access, Model, Pieces, Statement
from tirsched.checker.bounds import direct_faults, is_assumed, original_faults, strays
from tirsched.checker.faults import Fault
from tirsched.checker.naming import inverse
from tirsched.checker.reference import Reference, within
from tirsched.checker.values import Side
from tirsched.polyhedra import Region


def assumption_faults(model: Model, reference: Reference) -> Iterator[Fault]:
    for access in _unvouched(model, reference):
        statement = access.statement
        if _may_be_unused(access):
            faults = direct_faults(model, access.buffer, False)
            yield from (fault for fault in faults if fault.is_fatal)
            if all(fault.is_fatal or fault.requirement for fault in faults):
                continue
        summary = f"data is assumed to keep an access to {access.buffer.name} in bounds"
        identity = "assumption", statement.location, statement.is_temporary
        yield Fault("assumption", summary, (), None, statement.location, "note", None, identity)


def requirements(model: Model, reference: Reference) -> tuple[ir.Requirement, ...]:
    """What a call must satisfy for a program's accesses to stay in bounds."""
    faults = list(original_faults(reference.model))
    for access in filter(_may_be_unused, _unvouched(model, reference)):
        faults += direct_faults(model, access.buffer, False)
    return tuple(dict.fromkeys(fault.requirement for fault in faults if fault.requirement))


def _may_be_unused(access: Access) -> bool:
    """No value vouches for a read that is not used, so it is judged where it stands."""
    return not access.is_write and (access.speculative or access.statement.is_temporary)


def _unvouched(model: Model, reference: Reference) -> Iterator[Access]:
    side = Side(model, reference, False)
    for statement in model.statements:
        for access in filter(is_assumed, statement.accesses):
            vouched = [] if access.speculative else _vouched(side, statement, access.conditional)
            is_new = poly.subtract(_instances(access), vouched)
            if is_new or _has_less_room(side, statement) or _strays_anew(side, access):
                yield access


def _strays_anew(side: Side, access: Access) -> bool:
    """Whether an affine index leaves its buffer in an instance where the original's does not.

    Only there is its guard known to fail. A read that strays gets its value from a store that
    strays, or else is of a parameter's cell that the original reads too.
    """
    if not access.conditional or not strays(access):
        return False
    original, statement = side.reference.model, access.statement
    if not access.is_write:  # that leaves scratch that nothing has written
        alike = (b for b in original.readers if b.name == access.buffer.name)
        is_familiar = any(strays(read) for b in alike for read in original.readers[b])
        return access.buffer not in side.model.params and not is_familiar
    if not (definition := side.claim(statement)):
        return True
    excused = [
        names
        for old in original.statements
        if old.definition == statement.definition and old.write
        for names, _ in inverse(old, _straying_names(old.write), definition.dims)
    ]
    return any(
        poly.subtract([region], within(region, definition.dims, name, excused))
        for region, name in _straying_names(access)
    )


def _straying_names(write: Access) -> Pieces:
    return tuple(
        (region, name)
        for outside, _, _ in strays(write)
        for named, name in write.statement.names
        for region in poly.inhabited([outside & named])
    )


def _has_less_room(side: Side, statement: Statement) -> bool:
    """Whether the original's scatter could reach a cell that this one's buffer lacks."""
    if not statement.is_scatter or not (definition := side.claim(statement)):
        return False
    cells = statement.dims[len(statement.scope.loops) + len(statement.scope.threads) :]
    for region, name in statement.names:
        reach = within(region.separate(cells)[1], definition.dims, name, definition.domain)
        if poly.subtract(reach, statement.domain):
            return True
    return False


def _instances(access: Access) -> list[Region]:
    unknowns = [dim for dim, _ in access.unknowns]
    return [region.separate(unknowns)[1] for region, _ in access.indices]


def _vouched(side: Side, statement: Statement, is_guarded: bool) -> list[Region]:
    """The instances that are the original's. A local binding's are those that such ones use."""
    if definition := side.claim(statement):
        cases = statement.names
        return [
            r for at, name in cases for r in within(at, definition.dims, name, definition.domain)
        ]
    if not statement.is_temporary or not statement.write:
        return []
    found = []
    for read in side.model.readers[statement.write.buffer]:
        if read.speculative or read.conditional and not is_guarded:
            continue
        inner = [dim for dim in read.statement.dims if dim not in statement.dims]
        used = poly.intersect(_instances(read), _vouched(side, read.statement, is_guarded))
        found += [part for at in used for part in poly.project(poly.EVERYWHERE, at, inner)]
    return found
