"""Which iterations of a loop nest touch one cell, and so must keep their order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis import model_of
from tirsched.checker.conflicts import Pair, by_buffer, conflicting_pairs
from tirsched.checker.faults import Example
from tirsched.display import markup, plane, text
from tirsched.display.markup import View, div, escape, span
from tirsched.display.plane import Plane, Position
from tirsched.polyhedra import Affine, Region

_MAX_LISTED, _MAX_DRAWN = 40, 4
_FAR = 2**30  # a distance that only symbolic sizes bound
_KINDS = {
    (True, False): "write → read",
    (False, True): "read → write",
    (True, True): "write → write",
}


@dataclass(frozen=True)
class _Dependence:
    pair: Pair  # the loop that carries it is the first that they do not share
    regions: list[Region]

    @property
    def distances(self) -> dict[str, Affine]:
        first, (a, b) = self.pair.first.statement, self.pair.points
        distances: dict[str, Affine] = {}
        for dim, x, y in zip(first.dims[: first.common_depth(self.pair.second.statement)], a, b):
            name = dim.name
            while name in distances:
                name += "'"
            distances[name] = y - x
        return distances

    def row(self) -> tuple[str, ...]:
        first, second = self.pair.first, self.pair.second
        blocks = (access.statement.scope.block or "-" for access in (first, second))
        kind = _KINDS[first.is_write, second.is_write]
        if first.unknowns or second.unknowns or first.conditional or second.conditional:
            kind += ", if the data has it so"
        spans = [f"{name}: {self._span(form)}" for name, form in self.distances.items()]
        carrier = list(self.distances)[self.pair.shared]
        return first.buffer.name, kind, " → ".join(dict.fromkeys(blocks)), carrier, ", ".join(spans)

    def _span(self, form: Affine) -> str:
        low, high = poly.minimum(self.regions, form), poly.maximum(self.regions, form)
        ends = ("" if abs(end) >= _FAR else str(end) for end in (low, high))
        return str(low) if low == high else "..".join(ends)

    def picture(self) -> Plane:
        """Arrows from each iteration to the nearest that depends on it, in the plane of two loops.

        The other loops stay where the first dependence has them.
        """
        statement, (a, b) = self.pair.first.statement, self.pair.points
        names, primes = list(self.distances), self.pair.second.dims[self.pair.shared :]
        order = (*self.pair.first.dims, *(dim.primed for dim in primes))
        example = Example(self.regions, statement, *order)
        points = [dict(zip(names, example.at(point))) for point in (a, b)]
        spans = {
            name: range(int(max(dim.low, -_FAR)), int(min(dim.high, _FAR)) + 1)
            for name, dim in zip(names, statement.dims)
        }
        chosen = plane.choose_axes(points, spans)
        axes = [plane.axis(name, (p[name] for p in points), spans[name]) for name in chosen]
        empty = Plane(axes[0] if len(axes) > 1 else plane.FLAT, axes[-1], {}, ())
        shown, arrows = empty.positions(), []
        for source in shown:
            here = {**points[0], **dict(zip(chosen, source[-len(chosen) :]))}
            fixed = [poly.constant(here[name]) for name in names]
            if found := poly.inhabited(r.equating(a[: len(names)], fixed) for r in self.regions):
                there = dict(zip(names, Example(found, statement, *order).at(b)))
                sink: Position = there[chosen[0]] * (len(chosen) > 1), there[chosen[-1]]
                if sink in shown and sink != source:
                    arrows.append((source, sink))
        return replace(empty, arrows=arrows)


def _carried(program: ir.Program, nest: ir.Stmt) -> Iterator[_Dependence]:
    for accesses in by_buffer(model_of(program).inside(nest)).values():
        for first, second in conflicting_pairs(accesses):
            depth = first.statement.common_depth(second.statement)
            for level in range(len(first.storage.lifetime), depth):
                pair = Pair(first, second, level)
                a, b = pair.points
                later = (region.where(b[level] - a[level], low=1) for region in pair.same_cell())
                if regions := poly.inhabited(later):
                    yield _Dependence(pair, regions)


def dependences(program: ir.Program, nest: ir.Stmt) -> View:
    found = list(islice(_carried(program, nest), _MAX_LISTED + 1))
    if not found:
        sentence = "no loop carries a dependence"
        return View(sentence, escape(sentence))
    rows = {dependence.row(): dependence for dependence in found[:_MAX_LISTED]}
    # Dependences that differ only in kind, as a reduction's three do, share a line and a picture.
    groups: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for row in rows:
        groups.setdefault((row[0], *row[2:]), []).append(row)
    lines = [
        (buffer, ", ".join(row[1] for row in same), *rest)
        for (buffer, *rest), same in groups.items()
    ]
    firsts = [row for row, *_ in islice(groups.values(), _MAX_DRAWN)]
    captions = [span("note", f"{row[0]}: {row[2]}, carried by {row[3]}") for row in firsts]
    drawings = [rows[row].picture().svg() for row in firsts]
    pictures = (f"<div>{caption}<br>{svg}</div>" for caption, svg in zip(captions, drawings))
    headings = "buffer", "order", "blocks", "carried by", "distance"
    more = "\nand more" * (len(found) > _MAX_LISTED)
    body = markup.table(headings, ([*map(escape, line)] for line in lines)) + escape(more)
    return View(text.table([headings, *lines]) + more, body + div("row ts-top", *pictures))
