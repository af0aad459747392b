"""The shortest arithmetic progression that holds a set of indices, as the outer loops move it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from tirsched.polyhedra.affine import INFINITY, ZERO, Affine, Dim, constant
from tirsched.polyhedra.decide import maximum, minimum
from tirsched.polyhedra.region import Region


class Span(NamedTuple):
    start: Affine  # over the outer variables
    stride: int
    length: int


def enclose(
    images: Sequence[tuple[Region, Affine]], inner: Collection[Dim], hints: Iterable[Affine] = ()
) -> Span | None:
    """Encloses the values of each form over its region, as the `inner` variables vary.

    None if no constant length is enough. `hints` suggest how the start may move.
    """
    best = None
    bases = [base for region, form in images for base in _bases(region, form, inner)]
    bases += [base for hint in hints for base in _bases(None, hint, inner)]
    for base in dict.fromkeys((*bases, ZERO)):
        limit = best.length * best.stride if best else INFINITY
        span = _around(base, images, limit)
        if span and (
            not best or span.length < best.length or span[1:] == best[1:] and not base.terms
        ):
            best = span
    return best


def _bases(region: Region | None, form: Affine, inner: Collection[Dim]) -> Iterator[Affine]:
    varying = [dim for dim in form.dims if dim in inner]
    if all(dim.low != -INFINITY for dim in varying):
        first = form.substitute({dim: constant(dim.low) for dim in varying})
        yield first - first.constant
    moving, fixed = form.separate(inner)
    for limit, _, _ in region or ():  # a loop that starts where an outer one stands
        same, rest = limit.separate(inner)
        if rest.terms and moving.terms and moving in (same, -same):
            yield fixed - fixed.constant + (-rest if moving == same else rest)


def _around(base: Affine, images: Sequence[tuple[Region, Affine]], limit: float) -> Span | None:
    low, high = INFINITY, -INFINITY
    for region, form in images:
        offset = form - base
        if offset.bounds[0] < low:
            low = min(low, minimum([region], offset))
        if low == -INFINITY:
            return None
        if high - low < limit and offset.bounds[1] > high:
            high = max(high, maximum([region], offset))
        if high - low >= limit:
            return None
    if low > high:
        return Span(ZERO, 1, 1)
    offsets = [form - base - low for _, form in images]
    stride = math.gcd(*(k for offset in offsets for k in (offset.constant, *offset.terms.values())))
    stride = stride if high > low else 1
    return Span(base + low, stride, (high - low) // stride + 1)
