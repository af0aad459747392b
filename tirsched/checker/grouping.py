"""Asks the reference to take a reduction in the groups that some loops make."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis import Statement
from tirsched.checker.naming import inverse
from tirsched.checker.reference import Reduction, Reference, factor
from tirsched.polyhedra import Dim, Region


class Grouping(NamedTuple):
    reference: Reference
    partial: ir.Claim  # for the update, once it accumulates each group apart
    final: ir.Claim  # for the update that combines the groups
    update: Statement  # with the claim `partial`, to be grouped further


def regroup(
    reference: Reference, update: Statement, loops: Sequence[Dim], combined: Sequence[Region]
) -> Grouping:
    """Groups an update's terms by the values of some of its loops.

    `combined` says, in terms of the update's loops, for which groups the final update runs.
    """
    assert isinstance(update.node, ir.Store) and update.node.claim
    claim = update.node.claim
    whole = reference.definitions[claim.definition]
    assert isinstance(whole, Reduction)
    size = len(whole.key_dims)
    group = tuple(dim.value for dim in loops)
    dims = tuple(Dim("group", dim.low, dim.high) for dim in loops)
    assignment = tuple(
        (region, tuple(form.substitute(values) for form in group))
        for region, values in inverse(update, update.names, whole.dims)
    )
    groups: list[Region] = []
    for region in combined:
        wanted = (dim.value for dim in whole.key_dims + dims)
        system = region.equating(update.names[0][1][:size] + group, wanted)
        groups += poly.subtract(poly.project(poly.EVERYWHERE, system, update.dims), groups)
    reference, partial, final = factor(reference, claim.definition, dims, groups, assignment)
    key = claim.name[:size] + tuple(update.scope.names[dim] for dim in loops)
    grouped = ir.Claim(partial, key + claim.name[size:])
    names = tuple((region, name[:size] + group + name[size:]) for region, name in update.names)
    node = replace(update.node, claim=grouped)
    update = replace(update, node=node, definition=partial, names=names)
    return Grouping(reference, grouped, ir.Claim(final, key), update)
