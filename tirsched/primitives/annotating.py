"""Annotations on loops, on blocks, and on the root."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import SupportsIndex

from tirsched import ir
from tirsched.errors import ScheduleError
from tirsched.primitives import edit
from tirsched.primitives.edit import Proposal, Proposals

ROOT_PREFIX = "root."


def annotate(
    program: ir.Program, target: ir.For | ir.Block | None, key: str, value: ir.AttributeValue | None
) -> Proposals:
    """Sets an annotation, or with no value removes it. No target means the root block."""
    stored = key if target else ROOT_PREFIX + key
    entries = dict(target.annotations if target else program.attributes)
    if value is not None:
        entries[stored] = value
    elif entries.pop(stored, None) is None:
        raise ScheduleError(f"there is no annotation {key!r} to remove")
    items = tuple(entries.items())
    if target:
        yield Proposal(edit.replaced(program, target, replace(target, annotations=items)))
    else:
        yield Proposal(replace(program, attributes=items))


def checked_value(key: object, value: object) -> ir.AttributeValue:
    if not isinstance(key, str) or not key or key.startswith("tirsched."):
        raise ScheduleError(f"{key!r} cannot be the name of an annotation")
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return tuple(checked_value(key, item) for item in value)
    if isinstance(value, SupportsIndex):
        return operator.index(value)
    raise ScheduleError(f"an annotation is a number, a string or a list of them, not {value!r}")
