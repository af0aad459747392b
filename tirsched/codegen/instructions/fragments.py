"""Declares the registers of a fragment: in each lane, a local array."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tirsched import ir
from tirsched.codegen.nodes import Node
from tirsched.errors import ScheduleError
from tirsched.ir import fragments

if TYPE_CHECKING:
    from tirsched.codegen.emitter import Emitter

_REGISTER_ALIGNMENT = 16


def register_array(buffer: ir.Buffer) -> ir.Buffer:
    count = fragments.register_count(buffer)
    if count is None:
        raise ScheduleError(
            f"{buffer.name} is held in registers, so needs a fixed size; move it under the loops "
            "of symbolic extent with compute_at"
        )
    shape, dtype = (ir.integer(count),), fragments.register_type(buffer)
    return ir.Buffer(buffer.name, shape, dtype, "local", alignment=_REGISTER_ALIGNMENT)


def allocate_fragment(emitter: Emitter, buffer: ir.Buffer) -> list[Node]:
    if not buffer.fragment:
        return []  # nothing uses it
    array = register_array(buffer)
    declaration = emitter.declare(array)
    emitter.buffers[buffer] = emitter.buffers[array]
    return declaration
