"""Asks the reference to take a reduction in the groups that some loops make."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tirsched import ir
from tirsched.analysis import Statement
from tirsched.checker.naming import inverse
from tirsched.checker.reference import Reduction, Reference, factor
from tirsched.polyhedra import Dim, Region


class Grouping(NamedTuple):
    reference: Reference
    partial: ir.Claim  # for the update, once it accumulates each group apart
    final: ir.Claim  # for the update that combines the groups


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
    named = tuple((r, name[:size] + group) for r in combined for _, name in update.names[:1])
    groups = [region for region, _ in inverse(update, named, whole.key_dims + dims)]
    reference, partial, final = factor(reference, claim.definition, dims, groups, assignment)
    key, term = claim.name[:size], claim.name[size:]
    names = tuple(update.scope.names[dim] for dim in loops)
    return Grouping(reference, ir.Claim(partial, key + names + term), ir.Claim(final, key + names))
