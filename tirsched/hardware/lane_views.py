"""Which lane holds each cell of a fragment."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, cast

from tirsched.display import code, text
from tirsched.display.markup import View, div, escape, span

if TYPE_CHECKING:
    from tirsched.hardware.layouts import LaneTable
    from tirsched.hardware.record import Intrinsic

_MAX_SIDE = 32
_GOLDEN_ANGLE = 137.5  # neighbouring lanes get distant hues


def lanes_view(layout: LaneTable) -> View:
    """A row for each value of the leading indices, and a column for each of the last."""
    holders: dict[tuple[int, ...], tuple[int, int]] = {}
    for lane, cells in enumerate(layout.cells):
        for element, cell in enumerate(cells):
            holders.setdefault(cell or (0,), (lane, element))
    *leading, width = (max(indices) + 1 for indices in zip(*holders))
    all_rows = list(itertools.product(*map(range, leading)))
    rows, columns = all_rows[:_MAX_SIDE], range(min(width, _MAX_SIDE))

    def label(cell: tuple[int, ...]) -> str:
        if cell not in holders:
            return "."
        lane, element = holders[cell]
        return f"{lane}:{element}" if layout.elements > 1 else str(lane)

    def painted(cell: tuple[int, ...]) -> str:
        if cell not in holders:
            return "<td></td>"
        hue = holders[cell][0] * _GOLDEN_ANGLE % 360
        return f'<td style="background:hsl({hue:.0f} 70% 50%/.3)">{label(cell)}</td>'

    caption = "lane:element of each cell" if layout.elements > 1 else "the lane of each cell"
    if len(all_rows) > len(rows) or width > len(columns):
        caption += f", in the first {len(rows)} rows and {len(columns)} columns"
    names = [",".join(map(str, row)) for row in rows]
    lines = [[name, *(label((*row, n)) for n in columns)] for name, row in zip(names, rows)]
    heading = "".join(f"<th>{n}</th>" for n in ("", *columns))
    body = "".join(
        f"<tr><th>{name}</th>{''.join(painted((*row, n)) for n in columns)}</tr>"
        for name, row in zip(names, rows)
    )
    return View(
        f"{caption}\n{text.table([['', *map(str, columns)], *lines])}",
        span("note", caption) + div("lanes", f"<table><tr>{heading}</tr>{body}</table>"),
    )


def intrinsic_html(intrinsic: Intrinsic) -> str:
    """Its meaning, and the layout of each fragment."""
    figures = []
    for name, operand in intrinsic.operands.items():
        if callable(operand.layout):
            view = lanes_view(cast("LaneTable", operand.layout))
            figures.append(f"<div><b>{escape(name)}</b> {view.body}</div>")
        elif operand.layout:
            figures.append(f"<div><b>{escape(name)}</b> {span('note', 'layout unpublished')}</div>")
    title = div("title", escape(repr(intrinsic)[1:-1]))
    return title + code.listing(intrinsic.meaning.script()) + div("row ts-top", *figures)
