"""Other ways to see a buffer as a strided array. They are guesses, which `windows.py` proves."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from tirsched import polyhedra as poly
from tirsched.polyhedra import ZERO, Affine, Dim, Polynomial
from tirsched.polyhedra.affine import Atom

_MAX_VIEWS = 256
_ONE = Polynomial.of(1)

Forms = tuple[Affine, ...]  # one for each piece of an access


class View(NamedTuple):
    """Each address is `base` plus each axis's form times its stride."""

    base: Polynomial
    axes: tuple[tuple[Polynomial, Forms], ...]


def _separate(
    address: Polynomial, loops: frozenset[Dim]
) -> tuple[dict[Polynomial, Affine], Polynomial] | None:
    """What moves with the loops, by its symbolic stride, and what does not."""
    coefficients: dict[Atom, Polynomial] = defaultdict(Polynomial)
    fixed = Polynomial()
    for monomial, k in address.terms:
        moving = [atom for atom in monomial if not atom.dims.isdisjoint(loops)]
        if len(moving) > 1:
            return None
        term = Polynomial.sum([(tuple(atom for atom in monomial if atom not in moving), k)])
        if moving:
            coefficients[moving[0]] += term
        else:
            fixed += term
    forms: dict[Polynomial, Affine] = {}
    for atom, coefficient in coefficients.items():
        k, unit = coefficient.primitive()
        forms[unit] = forms.get(unit, ZERO) + Affine({atom: k}, 0)
    return forms, fixed


def pattern(address: Polynomial, loops: frozenset[Dim], outer: frozenset[Dim]) -> Hashable | None:
    """The same for accesses that move together, such as the points of a stencil."""
    parts = _separate(address, loops)
    return parts and frozenset(
        (unit, k, atom if atom.dims & loops <= outer else None)
        for unit, form in parts[0].items()
        for atom, k in form.terms.items()
    )


def views(
    addresses: Sequence[Polynomial], loops: frozenset[Dim], outer: frozenset[Dim]
) -> Iterator[View]:
    """The addresses cut into axes at their own coefficients, with the fewest axes first.

    `outer` are those of the `loops` that stand still during one iteration.
    """
    parts = [found for address in addresses if (found := _separate(address, loops))]
    if len(parts) < len(addresses) or len({pattern(x, loops, outer) for x in addresses}) > 1:
        return
    atoms = (atom for address in addresses for atom in address.atoms)
    if any(atom.dims & outer and (atom.dims & loops) - outer for atom in atoms):
        return  # a quotient that steps at another place in each iteration
    units = list(dict.fromkeys(unit for forms, _ in parts for unit in forms)) or [_ONE]
    units.sort(key=lambda unit: -len(unit.terms[0][0]))
    base = parts[0][1]
    by_unit: dict[Polynomial, list[Affine]] = {unit: [] for unit in units}
    for forms, fixed in parts:
        shift = fixed - base
        for unit in units:
            monomial, k = unit.terms[0]
            steps = dict(shift.terms).get(monomial, 0) // k
            by_unit[unit].append(forms.get(unit, ZERO) + steps)
            shift -= unit * steps
        if shift.terms:
            return
    cuts = [(unit, weight) for unit in units for weight in _weights(by_unit[unit])]
    choices = (c for count in range(len(cuts) + 1) for c in itertools.combinations(cuts, count))
    for chosen in itertools.islice(choices, _MAX_VIEWS):
        axes = []
        for unit in units:
            weights = [*(weight for owner, weight in chosen if owner == unit), 1]
            columns = zip(*(_cut(form, weights) for form in by_unit[unit]))
            axes += [(unit * weight, column) for weight, column in zip(weights, columns)]
        used = [axis for axis in axes if any(form != ZERO for form in axis[1])]
        yield View(base, tuple(used or axes[-1:]))


def _weights(forms: Sequence[Affine]) -> list[int]:
    found = {abs(part.weight) for form in forms for part in poly.digits(form)[0]}
    return sorted(found - {1}, reverse=True)


def _cut(form: Affine, weights: Sequence[int]) -> list[Affine]:
    """`form` as a sum of multiples of the weights, which descend to 1."""
    parts, offset = poly.digits(form)
    columns = []
    for weight in weights:
        nearest = (offset + weight // 2) // weight
        multiples = (p.value * (p.weight // weight) for p in parts if p.weight % weight == 0)
        columns.append(sum(multiples, poly.constant(nearest)))
        parts, offset = tuple(p for p in parts if p.weight % weight), offset - nearest * weight
    return columns
