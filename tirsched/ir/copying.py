"""Copying a frozen dataclass with some fields changed, which rewriting does more than anything."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar

T = TypeVar("T")
_Copier = Callable[[Any, dict[str, Any]], Any]


def replace(node: T, /, **changes: Any) -> T:
    """`dataclasses.replace`, which would go through the class's fields anew at each call."""
    return _copier(node.__class__)(node, changes)  # type: ignore[arg-type]


@cache
def _copier(kind: type[Any]) -> _Copier:
    fields = dataclasses.fields(kind)
    names = frozenset(field.name for field in fields)

    def generally(node: Any, changes: dict[str, Any]) -> Any:
        return dataclasses.replace(node, **changes)

    def by_dictionary(node: Any, changes: dict[str, Any]) -> Any:
        values = node.__dict__ | changes
        if len(values) != len(names):  # an unknown field, or a cached property that would go stale
            return generally(node, changes)
        new = object.__new__(kind)
        object.__setattr__(new, "__dict__", values)
        return new

    if hasattr(kind, "__post_init__") or len(fields) < 2 or not all(f.init for f in fields):
        return generally
    if not hasattr(kind, "__slots__"):
        return by_dictionary
    read = attrgetter(*(field.name for field in fields))
    writers = {field.name: getattr(kind, field.name).__set__ for field in fields}

    def by_slots(node: Any, changes: dict[str, Any]) -> Any:
        if not names.issuperset(changes):
            return generally(node, changes)
        new = object.__new__(kind)
        for write, value in zip(writers.values(), read(node)):
            write(new, value)
        for name, value in changes.items():
            writers[name](new, value)
        return new

    return by_slots
