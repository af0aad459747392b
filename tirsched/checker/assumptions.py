"""Data is assumed to keep the original's accesses in bounds. That covers no other access.

An access that rests on the assumption must belong to an instance that computes one of the
original's values. Guards and indices are part of that value, so the original makes it too.
"""

from __future__ import annotations

from collections.abc import Iterator

from tirsched import polyhedra as poly
from tirsched.analysis import Access, Model, Statement
from tirsched.checker.bounds import is_assumed
from tirsched.checker.faults import Fault
from tirsched.checker.reference import Reference, within
from tirsched.checker.values import Side
from tirsched.polyhedra import Region


def assumption_faults(model: Model, reference: Reference) -> Iterator[Fault]:
    side = Side(model, reference, False)
    for statement in model.statements:
        for access in filter(is_assumed, statement.accesses):
            vouched = [] if access.speculative else _vouched(side, statement, access.conditional)
            if poly.subtract(_instances(access), vouched) or _has_less_room(side, statement):
                summary = f"data is assumed to keep an access to {access.buffer.name} in bounds"
                identity = "assumption", statement.location, statement.is_temporary
                yield Fault(
                    "assumption", summary, (), None, statement.location, "note", None, identity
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
