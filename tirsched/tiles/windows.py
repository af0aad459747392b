"""Proves that the cells of one iteration are a box, cut off only by edges that never move."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tirsched import polyhedra as poly
from tirsched.polyhedra import EVERYWHERE, INFINITY, ZERO, Affine, Dim, Region
from tirsched.polyhedra.affine import Quotient
from tirsched.primitives.regions import covered
from tirsched.tiles.views import Forms


class Window(NamedTuple):
    """The indices from `start` to `start + reach`, `step` apart, that lie in `low..high`."""

    start: Affine  # over the enclosing loops and the sizes; the others are over the sizes alone
    reach: Affine
    step: int
    low: Affine
    high: Affine

    def holding(self, index: Affine) -> Region:
        offset = index - self.start
        gaps = offset, self.reach - offset, index - self.low, self.high - index
        inside = EVERYWHERE.satisfying((gap, 0, INFINITY) for gap in gaps)
        return inside.where(offset % self.step, 0, 0)


class Footprint:
    """The instances of some accesses, grouped by the iteration of the `loops` that runs them."""

    def __init__(
        self, regions: Sequence[Region], loops: frozenset[Dim], sizes: frozenset[Dim]
    ) -> None:
        self.regions, self.loops, self.sizes, self.outer = regions, loops, sizes, loops | sizes
        self.active = self._covered([], [], self.outer)  # the iterations that touch anything
        self._windows: dict[tuple[Forms, Affine | None], Window | None] = {}

    def window(self, forms: Forms, extent: Affine | None = None) -> Window | None:
        """Exactly the values that an index takes in each iteration, if they make a window."""
        if (forms, extent) not in self._windows:
            self._windows[forms, extent] = None if self._wraps(forms) else self._fit(forms, extent)
        return self._windows[forms, extent]

    def box(self, axes: Sequence[Forms]) -> list[Window] | None:
        """A window for each axis, if together they are exactly the cells."""
        windows = []
        for forms in axes:
            if (window := self.window(forms)) is None:
                return None
            windows.append(window)
        return windows if self.fills(axes, windows) else None

    def fills(self, axes: Sequence[Forms], windows: Sequence[Window]) -> bool:
        """Whether every combination of the windows' indices is touched."""
        wide = [(forms, window) for forms, window in zip(axes, windows) if window.reach != ZERO]
        if len(wide) < 2:
            return True
        dims = [_index() for _ in wide]
        cells = self._covered([forms for forms, _ in wide], dims, self.outer)
        return self._within(_box(dims, [window for _, window in wide]), cells)

    def guard(self, windows: Sequence[Window], context: Sequence[Region]) -> list[Region]:
        """The iterations that use the box. Those in which it is empty need not be left out."""
        idle = poly.subtract(context, self.active)
        if not poly.intersect(idle, [_box([_index() for _ in windows], windows)]):
            return [EVERYWHERE]
        return poly.simplified_union(self.active, context)

    def obstacle(self, forms: Forms) -> str:
        """The kind of irregularity that leaves an index without a window."""
        if any(atom.depth and atom.dims - self.outer for form in forms for atom in form.terms):
            return "modular"
        here, later = _index(), _index()
        step = math.gcd(*(k for form in forms for k in self._inner_part(form).terms.values())) or 1
        cells = self._covered([forms], [here], self.outer)
        beyond = [r.substitute({here: later.value}) for r in cells]
        beyond = [r.where(later.value - here.value, low=1) for r in beyond]
        following = [r.substitute({here: here.value + step}) for r in cells]
        return "gaps" if poly.subtract(poly.intersect(cells, beyond), following) else "triangular"

    def _fit(self, forms: Forms, extent: Affine | None) -> Window | None:
        index = _index()
        cells = self._covered([forms], [index], self.outer)
        for start, reach, step in self._progressions(forms):
            for low, high in self._edges(forms, extent):
                window = Window(start, reach, step, low, high)
                if self._within(window.holding(index.value), cells):
                    return None if self._is_triangle(forms, window) else window
        return None

    def _progressions(self, forms: Forms) -> Iterator[tuple[Affine, Affine, int]]:
        """Starts, reaches and steps that hold every value."""
        bases = [self._at_first(form) for form in forms]
        for region, form in zip(self.regions, forms):  # a loop that starts where another stands
            moving = self._inner_part(form)
            for limit in (side for x in region.intervals for side in (x, -x)):
                if moving.terms and self._inner_part(limit) == moving:
                    bases.append(form - limit)
        atoms = (atom for r in self.regions for form in r.intervals for atom in form.terms)
        periods = sorted(
            {a.divisor for a in atoms if isinstance(a, Quotient) and a.dims - self.outer}
        )
        for base in dict.fromkeys(base - base.constant for base in (*bases, ZERO)):
            below = next(self._ceilings([base - form for form in forms]), None)
            above = next(self._ceilings([form - base for form in forms]), None)
            if below is None or above is None:
                continue
            start, reach = base - below, above + below
            offsets = [form - start for form in forms]
            step = math.gcd(*(k for x in offsets for k in (x.constant, *x.terms.values())))
            step = step if step and reach != ZERO else 1
            yield start, reach, step
            for wider in (step * period for period in periods):
                if self._never([x % wider for x in offsets], low=1):
                    yield start, reach, wider

    def _edges(self, forms: Forms, extent: Affine | None) -> Iterator[tuple[Affine, Affine]]:
        """Bounds on every value, the buffer's own first."""

        def bounds(forms: Sequence[Affine], own: Affine | None) -> Iterator[Affine]:
            if own is not None and self._never([form - own for form in forms], low=1):
                yield own
            yield from (bound for bound in self._ceilings(forms) if bound != own)

        for low in bounds([-form for form in forms], extent and ZERO):
            for high in bounds(forms, extent and extent - 1):
                yield -low, high

    def _ceilings(self, forms: Sequence[Affine]) -> Iterator[Affine]:
        """Upper bounds over the sizes alone, each of which is reached for some sizes."""
        top = max(poly.maximum([region], form) for region, form in zip(self.regions, forms))
        if top != INFINITY:
            yield poly.constant(top)
        if self.sizes.isdisjoint(
            dim for part in (self.regions, forms) for x in part for dim in x.dims
        ):
            return
        index = _index()
        found = (
            solution[index]
            for region in self._covered([tuple(forms)], [index], self.sizes)
            if region.dims != {index}
            for _, solution in poly.greatest(EVERYWHERE, region, [index])
        )
        for bound in sorted(dict.fromkeys(found), key=lambda bound: len(bound.terms)):
            if bound.terms and self._never([form - bound for form in forms], low=1):
                yield bound

    def _wraps(self, forms: Forms) -> bool:
        """Whether a remainder starts in mid-period and goes round, as in a roll."""
        for region, form in zip(self.regions, forms):
            for part in poly.digits(form)[0]:
                if part.base is not None and part.base.dims - self.outer:
                    first = self._at_first(part.base)
                    turns = part.base // part.modulus - first // part.modulus
                    rising = all(k > 0 for k in self._inner_part(part.base).terms.values())
                    phase = (first if rising else first + 1) % part.modulus
                    if poly.differing(region.where(phase, low=1), [turns], [ZERO]):
                        return True
        return False

    def _is_triangle(self, forms: Forms, window: Window) -> bool:
        """Whether the window is as long as all that is touched, and just slides off one edge."""
        if window.start.dims.isdisjoint(self.loops) or window.reach == ZERO:
            return False
        if not any(window.reach == high - low for low, high in self._edges(forms, None)):
            return False
        return not all(overhangs(window, self.active))

    def _at_first(self, form: Affine) -> Affine:
        firsts = {
            d: poly.constant(0 if d.low == -INFINITY else d.low) for d in form.dims - self.outer
        }
        return form.substitute(firsts)

    def _inner_part(self, form: Affine) -> Affine:
        return form.separate(form.dims - self.outer)[0]

    def _never(self, forms: Sequence[Affine], low: int) -> bool:
        return all(poly.is_empty(r.where(form, low=low)) for r, form in zip(self.regions, forms))

    def _within(self, box: Region, cells: Sequence[Region]) -> bool:
        return not poly.subtract(poly.intersect(self.active, [box]), cells)

    def _covered(
        self, axes: Sequence[Forms], dims: Sequence[Dim], given: frozenset[Dim]
    ) -> list[Region]:
        images = [(r, tuple(forms[n] for forms in axes)) for n, r in enumerate(self.regions)]
        return covered(images, dims, given)


def overhangs(window: Window, iterations: Sequence[Region]) -> tuple[bool, bool]:
    """Whether the window ever passes its low edge, and whether its high one."""
    last = window.start + window.reach // window.step * window.step
    below, above = (
        bool(poly.inhabited(region.where(excess, low=1) for region in iterations))
        for excess in (window.low - window.start, last - window.high)
    )
    return below, above


def _index() -> Dim:
    return Dim("index", -INFINITY, INFINITY)


def _box(dims: Sequence[Dim], windows: Sequence[Window]) -> Region:
    box = EVERYWHERE
    for dim, window in zip(dims, windows):
        box &= window.holding(dim.value)
    return box
