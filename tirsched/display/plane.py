"""A picture of iterations as points in a plane, with marks on some and arrows between them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tirsched.display.markup import escape
from tirsched.display.text import table

_SHOWN = 6  # values along an axis
_SPACING, _CHARACTER, _MARK_RADIUS, _DOT_RADIUS = 34, 7.5, 11, 3
Position = tuple[int, int]  # the values of the vertical and the horizontal axis


class Axis(NamedTuple):
    name: str
    ticks: tuple[int | None, ...]  # None stands for values that are left out


class Mark(NamedTuple):
    label: str
    action: str


FLAT = Axis("", (0,))


def axis(name: str, values: Iterable[int], span: range | None) -> Axis:
    """Some values and their neighbours. Without the span, nothing is known beyond them."""
    wanted = set(values)
    known = span or range(min(0, *wanted), max(wanted) + 1)
    near = {value + offset for value in wanted for offset in range(1 - _SHOWN, _SHOWN)}
    nearest = sorted(
        wanted | {value for value in near if value in known},
        key=lambda value: (min(abs(value - other) for other in wanted), value),
    )
    ticks: list[int | None] = []
    following = known.start
    for value in sorted(nearest[:_SHOWN]):
        ticks += [None, value] if value > following else [value]
        following = value + 1
    return Axis(name, (*ticks, None) if following < known.stop or not span else tuple(ticks))


@dataclass(frozen=True)
class Plane:
    rows: Axis
    columns: Axis
    marks: Mapping[Position, Mark]
    arrows: Sequence[tuple[Position, Position]]

    def text(self) -> str:
        def cell(row: int | None, column: int | None) -> str:
            if row is None or column is None:
                return ""
            return self.marks[row, column].label if (row, column) in self.marks else "."

        heading = [f"{self.columns.name} =", *map(_tick, self.columns.ticks)]
        lines = [
            [self._row_label(row), *(cell(row, column) for column in self.columns.ticks)]
            for row in self.rows.ticks
        ]
        return table([heading, *lines])

    def svg(self) -> str:
        title = f"{self.columns.name} →"
        width = max(self._x(len(self.columns.ticks)), self._x(0) + len(title) * _CHARACTER)
        height = self._y(len(self.rows.ticks)) - _SPACING // 2
        parts = [_text(self._x(0) - 4, 8, title, "start")]
        parts += [_text(self._x(n), 26, _tick(t)) for n, t in enumerate(self.columns.ticks)]
        for n, row in enumerate(self.rows.ticks):
            parts.append(_text(self._x(0) - 20, self._y(n), self._row_label(row), "end"))
        parts += [*self._points(), *(self._arrow(*arrow) for arrow in self.arrows)]
        size = f'width="{width:.0f}" height="{height}"'
        return f'<svg {size} role="img" aria-label="iterations">{"".join(parts)}</svg>'

    def _row_label(self, row: int | None) -> str:
        return "..." if row is None else f"{self.rows.name}={row}" * bool(self.rows.name)

    def _x(self, column: int) -> float:
        margin = max(len(self._row_label(row)) for row in self.rows.ticks) * _CHARACTER + 22
        widest = max(len(_tick(tick)) for tick in self.columns.ticks) * _CHARACTER + 6
        return margin + column * max(_SPACING, widest)

    def _y(self, row: int) -> int:
        return 50 + row * _SPACING

    def _centre(self, at: Position) -> tuple[float, float]:
        return self._x(self.columns.ticks.index(at[1])), self._y(self.rows.ticks.index(at[0]))

    def positions(self) -> list[Position]:
        rows, columns = ([t for t in a.ticks if t is not None] for a in (self.rows, self.columns))
        return [(row, column) for row in rows for column in columns]

    def _points(self) -> Iterator[str]:
        for at in self.positions():
            x, y = self._centre(at)
            circle = f'<circle cx="{x:.0f}" cy="{y:.0f}"'
            if mark := self.marks.get(at):
                paint = "fill: var(--action); fill-opacity: .25; stroke: var(--action)"
                style = f'class="ts-{escape(mark.action)}" style="{paint}" stroke-width="2"'
                yield f'{circle} r="{_MARK_RADIUS}" {style}/>{_text(x, y, mark.label)}'
            else:
                yield f'{circle} r="{_DOT_RADIUS}" fill="currentColor" opacity=".4"/>'

    def _arrow(self, source: Position, sink: Position) -> str:
        a, b = (complex(*self._centre(at)) for at in (source, sink))
        # An arrow that would run over other points bends around them.
        down = self.rows.ticks.index(sink[0]) - self.rows.ticks.index(source[0])
        across = self.columns.ticks.index(sink[1]) - self.columns.ticks.index(source[1])
        bend = -1j * (b - a) / abs(b - a) * 24 * (math.gcd(down, across) > 1)
        control = (a + b) / 2 + bend
        leaving, arriving = (z / abs(z) for z in (control - a, b - control))
        gaps = [(_MARK_RADIUS if at in self.marks else _DOT_RADIUS) + 1 for at in (source, sink)]
        start, tip = a + leaving * gaps[0], b - arriving * gaps[1]
        barbs = (tip - arriving * complex(6, side * 3.5) for side in (1, -1))
        left, right, start_, control_, tip_ = (
            f"{z.real:.0f} {z.imag:.0f}" for z in (*barbs, start, control, tip)
        )
        colour = "var(--bad)" if self.marks else "var(--read)"
        path = f"M{start_}Q{control_} {tip_}M{left}L{tip_}L{right}"
        return f'<path d="{path}" fill="none" style="stroke: {colour}" stroke-width="1.8"/>'


def _tick(value: int | None) -> str:
    return "..." if value is None else str(value)


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'


def choose_axes(points: Sequence[Mapping[str, int]], spans: Mapping[str, range]) -> list[str]:
    """At most two of the loops that all the points have: first, those that tell them apart."""
    common = [name for name in points[0] if all(name in point for point in points)]
    differing = [name for name in common if len({point[name] for point in points}) > 1]
    if not differing:
        return []
    others = [n for n in reversed(common) if n not in differing and spans.get(n) != range(1)]
    # The picture is true without a context axis whose range is unknown, and would be bare with it.
    chosen = (differing + [name for name in others if name in spans])[:2]
    return [name for name in common if name in chosen]
