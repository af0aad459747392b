"""Intrinsics by name. A built-in one is made when it is first asked for."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from tirsched.errors import ScheduleError

if TYPE_CHECKING:
    from tirsched.hardware.record import Intrinsic

_records: dict[str, Intrinsic] = {}


@functools.cache
def builtins() -> dict[str, Callable[[str], Intrinsic]]:
    """For each built-in name, what makes the record of that name."""
    from tirsched.hardware.builtin import cpu, matrix_moves, mfma, mma, wgmma, wmma  # load NumPy

    modules = cpu, wmma, mma, wgmma, mfma, matrix_moves
    return {name: make for module in modules for name, make in module.makers()}


def lookup(name: str) -> Intrinsic:
    """The built-in or registered intrinsic of that name."""
    if not isinstance(name, str):
        raise ScheduleError(f"an intrinsic is named by a string, not by {type(name).__name__}")
    if name in _records:
        return _records[name]
    if name in builtins():
        return _records.setdefault(name, builtins()[name](name))
    nearest = difflib.get_close_matches(name[:200], [*{*_records, *builtins()}])
    advice = (
        f"the nearest names are {', '.join(map(repr, nearest))}"
        if nearest
        else "take a built-in name from tirsched.intrinsics.family, or register an Intrinsic"
    )
    raise ScheduleError(f"there is no intrinsic {name!r}: {advice}")


def register(intrinsic: Intrinsic) -> Intrinsic:
    if intrinsic.name in builtins():
        raise ValueError(f"{intrinsic.name!r} is a built-in intrinsic: choose another name")
    # An equal record stays, since the calls made so far refer to its variables.
    if _records.get(intrinsic.name) != intrinsic:
        _records[intrinsic.name] = intrinsic
    return _records[intrinsic.name]


def registered() -> list[Intrinsic]:
    """The user's own records."""
    return [record for name, record in _records.items() if name not in builtins()]
