"""Gives each fragment its layout, and keeps it in registers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tirsched import ir
from tirsched.hardware.contracts import fragment_layouts
from tirsched.ir.fragments import Fragment, register_count
from tirsched.primitives import edit

MOST_VECTOR_LANES = 16  # a longer vectorized loop would become a serial one, and index registers


def with_layouts(body: ir.Body) -> ir.Body:
    def visit(stmt: ir.Stmt) -> ir.Stmt:
        if not isinstance(stmt, ir.Launch) or not (layouts := needed_layouts(stmt)):
            return stmt
        inner = stmt.body
        for buffer, layout in layouts.items():
            inner = ir.replace_buffer(inner, buffer, replace(buffer, fragment=layout))
        held = (buffer for buffer in ir.touched_buffers(*inner) if buffer.fragment)
        registers = {buffer: register_count(buffer) or 0 for buffer in held}
        return replace(stmt, body=unrolled_choices(inner, registers))

    return ir.map_stmts(body, visit)


def needed_layouts(launch: ir.Launch) -> dict[ir.Buffer, Fragment]:
    """What the calls on each fragment need: the first, or a wider one that serves it too.

    The last proof holds the others to it.
    """
    layouts: dict[ir.Buffer, Fragment] = {}
    for call in edit.only(ir.IntrinsicCall, ir.walk(launch)):
        for buffer, layout in fragment_layouts(call):
            if buffer not in layouts or layout.serves(layouts[buffer]):
                layouts[buffer] = layout
    return layouts


def unrolled_choices(body: ir.Body, registers: Mapping[ir.Buffer, int]) -> ir.Body:
    """Unrolls the loops that choose among registers, which code cannot index.

    A loop that is longer than there are choices, such as one that alternates between two tiles,
    stays as it is.
    """
    choices: dict[ir.Var, int] = {}  # the most that a variable helps to choose among

    def note(exprs: Iterable[ir.Expr], count: int) -> None:
        for var in ir.variables(*exprs):
            choices[var] = max(choices.get(var, 0), count)

    for stmt in reversed(list(ir.walk(*body))):
        accesses = list(ir.loads(*ir.expressions(stmt)))
        if isinstance(stmt, ir.Store):
            accesses.append(ir.Load(stmt.buffer, stmt.indices))
        for access in (access for access in accesses if access.buffer in registers):
            note(access.indices, registers[access.buffer])
        if isinstance(stmt, ir.Let):
            note([stmt.value], choices.get(stmt.var, 0))
        if isinstance(stmt, ir.IntrinsicCall):
            for buffer, layout in fragment_layouts(stmt):
                origins = (x for tile in stmt.tiles if tile.buffer is buffer for x in tile.origin)
                note(origins, registers.get(buffer, 0) // layout.elements)

    def mark(stmt: ir.Stmt) -> ir.Stmt:
        if not isinstance(stmt, ir.For) or stmt.kind != "serial":
            return stmt
        is_short = 1 < (ir.constant_value(stmt.extent) or 0) <= choices.get(stmt.var, 0)
        return replace(stmt, kind="unrolled") if is_short else stmt

    return ir.map_stmts(body, mark)
