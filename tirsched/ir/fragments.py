"""How a buffer is spread over the registers of the lanes that hold it together."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Fragment:
    """The buffer is cut into tiles of these `extents`, each held by `lanes` consecutive threads."""

    extents: tuple[int, ...]
    lanes: int
