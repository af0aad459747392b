"""The pieces that every HTML display is made of. Any text reaches a page through `escape`."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from tirsched.display.text import printable


class View:
    """Something to look at: HTML in a notebook, and plain text anywhere else."""

    def __init__(self, text: str, body: str) -> None:
        self.text, self.body = printable(text), body

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return page(self.body)


def escape(text: object) -> str:
    return html.escape(printable(str(text)))


def page(body: str) -> str:
    # MathJax would otherwise typeset what stands between two dollar signs in a name.
    classes = "tirsched tex2jax_ignore mathjax_ignore"
    return f'<style>{_style()}</style><div class="{classes}">{body}</div>'


def span(style: str, text: object) -> str:
    return f'<span class="ts-{style}">{escape(text)}</span>'


def div(style: str, *parts: str) -> str:
    """Around markup, where `span` is around text."""
    return f'<div class="ts-{style}">{"".join(parts)}</div>'


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The headings are text, and the cells markup."""
    head = "".join(f"<th>{escape(heading)}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"


@cache
def _style() -> str:
    sheet = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    return " ".join(re.sub(r"/\*.*?\*/", "", sheet, flags=re.DOTALL).split())
