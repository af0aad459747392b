"""A witness as a picture, and a refusal as IPython reports it."""

from __future__ import annotations

import sys
import traceback
from pathlib import Path

from tirsched.display import plane
from tirsched.display.markup import View, div, escape, span
from tirsched.display.plane import Mark, Plane, Position
from tirsched.display.text import printable, table
from tirsched.errors import Event, Witness

_PACKAGE = Path(__file__).parents[1]
_RED, _PLAIN = "\x1b[31m", "\x1b[0m"


def witness_view(witness: Witness) -> View:
    """Who touches the cell, and where they stand among the iterations or the threads."""
    cell = f"{witness.buffer}[{', '.join(map(str, witness.cell)) or '()'}]"
    numbered = list(enumerate(witness.events, 1))
    rows = [(f"{n}:", _who(event), f"{event.action} {cell}") for n, event in numbered]
    arrows = {"writes": "─ writes ─▶", "reads": "◀─ reads ──"}
    lines = [
        f'<span class="ts-badge ts-{escape(event.action)}">{n}</span><span>{escape(_who(event))}'
        f'</span><span class="ts-action ts-{escape(event.action)}">{arrows[event.action]}</span>'
        for n, event in numbered
    ]
    target = (
        f'<div class="ts-cell" style="grid-row: 1 / span {len(lines) or 1}">{escape(cell)}</div>'
    )
    text, body = table(rows) or cell, div("events", *lines, target)
    if witness.sizes:
        sizes = f"with {_listed(witness.sizes)}"
        text, body = f"{text}\n{sizes}", f"<div>{body}{span('note', sizes)}</div>"
    if space := _space(witness.events):
        text, body = f"{space.text()}\n\n{text}", space.svg() + body
    return View(text, div("row", body))


def _listed(values: dict[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def _who(event: Event) -> str:
    parts = [f"thread ({_listed(event.thread)})"] if event.thread else []
    parts += [f"({_listed(event.iteration)})"] if event.iteration else []
    parts += [f'in "{event.block}"'] if event.block else []
    return " ".join(parts) or "the program"


def _space(events: tuple[Event, ...]) -> Plane | None:
    points = [{**event.thread, **event.iteration} for event in events]
    spans = events[0].ranges if events else {}
    names = plane.choose_axes(points, spans) if events else []
    if not names:
        return None
    axes = [plane.axis(name, (point[name] for point in points), spans.get(name)) for name in names]
    places = [(point[names[0]] * (len(names) > 1), point[names[-1]]) for point in points]
    marks: dict[Position, Mark] = {}
    for number, (place, event) in enumerate(zip(places, events), 1):
        earlier = f"{marks[place].label}," if place in marks else ""
        marks[place] = Mark(f"{earlier}{number}", event.action)
    arrows = [(places[0], places[1])] * (places[0] != places[1])
    return Plane(axes[0] if len(axes) > 1 else plane.FLAT, axes[-1], marks, arrows)


def message_view(heading: str, message: str, witness: Witness | None) -> View:
    picture = witness_view(witness) if witness else View("", "")
    body = div("message", span("no", heading), " ", escape(message)) + picture.body
    return View(f"{heading} {message}\n\n{picture.text}".rstrip(), body)


def raised(error: BaseException, witness: Witness | None) -> list[str]:
    """The user's own frames and the message. The witness is displayed above them."""
    ipython = sys.modules.get("IPython")
    if ipython and witness:
        ipython.display.display(witness_view(witness))
    library = [_PACKAGE, *(Path(folder) for folder in getattr(ipython, "__path__", ()))]
    shell = ipython and ipython.get_ipython()
    lines = []
    for frame in traceback.extract_tb(error.__traceback__):
        if not any(Path(frame.filename).is_relative_to(folder) for folder in library):
            cell = shell and shell.compile.format_code_name(frame.filename)
            where = " ".join(cell) if cell else frame.filename
            lines.append(printable(f"{where}, line {frame.lineno}:  {frame.line}"))
    message = "\n".join((str(error), *getattr(error, "__notes__", ())))
    return [*lines, f"{_RED}{type(error).__name__}{_PLAIN}: {printable(message)}"]
