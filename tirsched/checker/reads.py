"""Proves that the original makes a read, whether or not its value is used.

    for each instance x of a read r, there is an instance y of a read r' of the original with
        index(r, x) = index(r', y),  value(r, x) = value(r', y),  guards(r, x) => guards(r', y)

No claim says which y that is. So the two are compared over all pairs (x, y), and y is projected
out of those that agree.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tirsched import polyhedra as poly
from tirsched.analysis import Access, Model, Operation, Product, Term
from tirsched.analysis.stores import conditions
from tirsched.checker.bounds import is_assumed
from tirsched.checker.matching import Context, Matcher
from tirsched.checker.reference import Reference
from tirsched.checker.values import HERE, Mismatch, Value
from tirsched.polyhedra import Dim, Region
from tirsched.polyhedra.caches import CACHES


def instances(access: Access) -> list[Region]:
    unknowns = [dim for dim, _ in access.unknowns]
    return [region.separate(unknowns)[1] for region, _ in access.indices]


def new_reads(
    model: Model, reference: Reference, read: Access, regions: list[Region]
) -> list[Region]:
    """Those of some instances of a read that the original is not proved to make."""
    if model is reference.model:
        return []
    reads = (old for statement in reference.model.statements for old in statement.accesses)
    alike = (old for old in reads if not old.is_write and old.buffer.dtype == read.buffer.dtype)
    place = read.statement.location
    for old in sorted(filter(is_assumed, alike), key=lambda old: old.statement.location != place):
        if not (regions := poly.subtract(regions, _also_made(model, reference, read, old))):
            break
    return regions


@CACHES.memo(256)
def _also_made(model: Model, reference: Reference, read: Access, old: Access) -> list[Region]:
    """{ x : some y agrees with it }"""
    others = {dim: Dim(dim.name, dim.low, dim.high, dim.growth) for dim in old.statement.dims}
    values = {dim: other.value for dim, other in others.items()}
    matcher, frame = (
        _Pairs(model, reference, (*read.statement.dims, *others.values())),
        HERE.binding(values),
    )
    pairs = poly.intersect(instances(read), [part.substitute(values) for part in instances(old)])
    pairs = matcher.agreeing(pairs, Value(read), Value(old, frame))
    tests = [Value(test) for test in _conjuncts(conditions(read))]
    for needed in (Value(test, frame) for test in _conjuncts(conditions(old))):
        unmet = pairs
        for test in tests:
            unmet = poly.subtract(unmet, matcher.agreeing(unmet, test, needed))
        pairs = poly.subtract(pairs, unmet)
    return [x for pair in pairs for x in poly.project(poly.EVERYWHERE, pair, [*others.values()])]


def _conjuncts(tests: Iterable[Term]) -> Iterator[Term]:
    for test in tests:
        if isinstance(test, Operation) and test.op == "and":
            yield from _conjuncts(test.args)
        else:
            yield test


class _Pairs(Matcher):
    """Finds where two values are equal, when that is not expected to be everywhere."""

    def __init__(self, model: Model, reference: Reference, dims: Sequence[Dim]) -> None:
        super().__init__(model, reference)
        self._dims = {*dims, *model.root.names}

    def agreeing(self, regions: list[Region], new: Value, old: Value) -> list[Region]:
        return [
            part
            for region in regions
            for part in self._without(region, self.differences(region, new, old))
        ]

    def _without(self, region: Region, mismatches: list[Mismatch]) -> list[Region]:
        """A pair differs if it does for any cell that a gather may pick."""
        differing = []
        for part in (mismatch.region for mismatch in mismatches):
            extra = [dim for dim in part.dims - self._dims if not isinstance(dim, Product)]
            differing.append(part.separate(extra)[1])
        return poly.subtract([region], differing)

    def _gather(
        self, region: Region, new: Value, old: Value, context: Context
    ) -> list[Mismatch] | None:
        """Sets aside the pairs whose indices differ, and compares the cells of the others."""
        if (found := super()._gather(region, new, old, context)) is not None:
            return found
        assert isinstance(new.term, Access)
        own, count = new.term.unknowns, len(context.unknowns)
        if len(own) > count:
            return None
        found = []
        for n, (_, term) in enumerate(own, count - len(own)):
            index, earlier = context.unknowns[n][0], Context(context.unknowns[:n])
            found += self._differences(region, Value(term, new.frame), index, earlier)
        for part in self._without(region, found):
            cells = super()._gather(part, new, old, context)
            found += [Mismatch("value", part, new, old)] if cells is None else cells
        return found
