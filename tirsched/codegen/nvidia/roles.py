"""Splits a specialized kernel between its producer and its consumers, and shares out registers."""

from __future__ import annotations

from dataclasses import replace

from tirsched import ir
from tirsched.ir import dtypes, layout

WARPGROUP = 128  # threads; the first of a specialized kernel is its producer's
_REGISTER_FILE = 65536
_MOST_REGISTERS = 255
_REGISTER_STEP = 8
_PRODUCERS_REGISTERS = 40
_BESIDE_ARRAYS = 64  # registers for addresses and temporaries


def producers_part(body: ir.Body) -> ir.Body:
    """The body of each `Producer`, with the loops, conditions and definitions that it needs."""
    kept: ir.Body = ()
    for stmt in reversed(body):
        if isinstance(stmt, ir.Producer):
            kept = ir.If(ir.TRUE, stmt.body), *kept  # still a scope
        elif isinstance(stmt, ir.For | ir.If):
            part = ir.map_children(stmt, producers_part)
            kept = (part, *kept) if ir.children(part) else kept
        elif _is_needed(stmt, kept):
            kept = stmt, *kept
    return kept


def _is_needed(stmt: ir.Stmt, later: ir.Body) -> bool:
    if isinstance(stmt, ir.Let):
        return any(stmt.var in ir.variables(*ir.expressions(s)) for s in ir.walk(*later))
    return bool(later) and isinstance(stmt, ir.Allocate) and stmt.buffer.is_shared


def consumers_part(body: ir.Body) -> ir.Body:
    return ir.map_stmts(body, lambda stmt: () if isinstance(stmt, ir.Producer) else stmt)


def fragment_words(launch: ir.Launch) -> int:
    """About how many registers of each thread hold fragments."""
    words = 0
    for buffer in (s.buffer for s in ir.walk(*launch.body) if isinstance(s, ir.Allocate)):
        if buffer.fragment:
            cells = layout.constant_cells(replace(buffer, strides=None)) or 0
            words += cells * dtypes.itemsize(buffer.dtype) // buffer.fragment.lanes // 4
    return words


def wants_every_register(launch: ir.Launch) -> bool:
    """Whether one block to a multiprocessor is better than fewer registers."""
    return fragment_words(launch) >= _BESIDE_ARRAYS


def register_shares(launch: ir.Launch, consumers: int) -> tuple[int, int] | None:
    """For a producer's thread and for a consumer, if an even share would be too little."""
    threads = consumers + WARPGROUP
    even = _REGISTER_FILE // threads // _REGISTER_STEP * _REGISTER_STEP
    is_tight = wants_every_register(launch) and fragment_words(launch) + _BESIDE_ARRAYS > even
    if consumers % WARPGROUP or even > _MOST_REGISTERS or not is_tight:
        return None
    # Only what the block was launched with can change hands.
    share = (even * threads - _PRODUCERS_REGISTERS * WARPGROUP) // consumers
    share -= share % _REGISTER_STEP
    return (_PRODUCERS_REGISTERS, share) if share > even else None
