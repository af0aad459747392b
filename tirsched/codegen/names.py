"""Turns users' names into identifiers that mean nothing to a compiler."""

from __future__ import annotations

import re
from collections import Counter

_LONGEST = 40


def identifier(name: str) -> str:
    """The ASCII letters and digits of `name`, joined by single underscores."""
    return "_".join(re.findall("[A-Za-z0-9]+", name))[:_LONGEST].rstrip("_") or "x"


def is_exportable(name: str) -> bool:
    """Whether a library can offer its function under this name as well as under "main"."""
    return re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,199}", name) is not None


class Names:
    """Hands out distinct identifiers. Their prefixes keep them clear of keywords and macros."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def variable(self, name: str) -> str:
        return self._fresh(f"v_{identifier(name)}")

    def buffer(self, name: str) -> str:
        return self._fresh(f"b_{identifier(name)}")

    def _fresh(self, stem: str) -> str:
        name = stem
        while name in self._uses:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._uses[name] = 0
        return name
