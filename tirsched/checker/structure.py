"""What a rewrite must leave intact for the program to make sense at all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from tirsched import ir
from tirsched.analysis import block_body
from tirsched.analysis.scope import CACHE_SIZE
from tirsched.errors import ScheduleError
from tirsched.polyhedra import Simplifier

if TYPE_CHECKING:
    from tirsched.intrinsics import Intrinsic


def require_signature(params: Sequence[object], original: Sequence[object]) -> None:
    """Lowering may ask more of a parameter's alignment, and nothing else may change."""

    def facts(param: object) -> object:
        if not isinstance(param, ir.Buffer):
            return param
        return param.shape, param.dtype, param.scope, param.strides, param.swizzle

    if list(map(facts, params)) != list(map(facts, original)):
        raise ScheduleError("the parameters would not be the original's")


def require_allocations(params: Collection[object], body: ir.Body) -> None:
    counts = Counter((*params, *(buffer for stmt in body for buffer in _allocated_in(stmt))))
    if twice := [getattr(buffer, "name", "") for buffer, count in counts.items() if count > 1]:
        raise ScheduleError(f"{twice[0]} would be allocated twice")
    if stray := [buffer.name for buffer in _free_buffers(body) if buffer not in params]:
        raise ScheduleError(f"{min(stray)} would be used outside the block that allocates it")


@lru_cache(maxsize=CACHE_SIZE)
def _allocated_in(stmt: ir.Stmt) -> tuple[ir.Buffer, ...]:
    buffers = tuple(s.buffer for s in ir.walk(stmt) if isinstance(s, ir.Allocate))
    for buffer in (buffer for buffer in buffers if buffer.strides):
        if not _has_distinct_cells(buffer):
            raise ScheduleError(f"the strides of {buffer.name} could make its cells overlap")
    return buffers


def _has_distinct_cells(buffer: ir.Buffer) -> bool:
    """In some order of the dimensions, each stride is at least the span of the next."""
    known = Simplifier(ir.Program("", (buffer,), ()), keep_unit_loops=False)

    def nests(dimensions: list[tuple[ir.Expr, ir.Expr]]) -> bool:
        spans = (*(ir.index_op("*", *dimension) for dimension in dimensions[1:]), 1)
        gaps = (ir.index_op("-", stride, span) for (stride, _), span in zip(dimensions, spans))
        return all(known.bounds(gap)[0] >= 0 for gap in gaps)

    given = [d for d in zip(buffer.strides or (), buffer.shape) if ir.constant_value(d[1]) != 1]
    return nests(given) or nests(sorted(given, key=lambda d: -known.bounds(d[0])[0]))


def _free_buffers(body: ir.Body) -> set[ir.Buffer]:
    free: set[ir.Buffer] = set()
    for stmt in reversed(body):
        if isinstance(stmt, ir.Allocate):
            free.discard(stmt.buffer)
        else:
            free |= _used_by(stmt)
    return free


@lru_cache(maxsize=CACHE_SIZE)
def _used_by(stmt: ir.Stmt) -> frozenset[ir.Buffer]:
    used = {load.buffer for load in ir.loads(*ir.expressions(stmt))}
    match stmt:
        case ir.Store():
            used.add(stmt.buffer)
        case ir.Unpack():
            used |= {stmt.target, stmt.source}
        case ir.IntrinsicCall() | ir.BulkCopy():
            used.update(tile.buffer for tile in stmt.tiles)
        case ir.If():
            used |= _free_buffers(stmt.body) | _free_buffers(stmt.otherwise)
        case ir.Block():
            used |= _free_buffers(block_body(stmt))
        case _:
            used |= _free_buffers(ir.children(stmt))
    return frozenset(used)


def require_intrinsics(before: ir.Program, after: ir.Program) -> None:
    """A tensorized block that a step has changed must still match its intrinsic."""
    unchanged = {block.body for block in _tensorized(before)}
    if any(block.body not in unchanged for block in _tensorized(after)):
        list(matched_calls(after, unchanged))


def _tensorized(program: ir.Program) -> list[ir.Block]:
    return [block for stmt in program.body for block in _tensorized_in(stmt)]


@lru_cache(maxsize=CACHE_SIZE)
def _tensorized_in(stmt: ir.Stmt) -> tuple[ir.Block, ...]:
    return tuple(s for s in ir.walk(stmt) if isinstance(s, ir.Block) and s.intrinsic)


def matched_calls(
    program: ir.Program, skipped: Collection[ir.Body]
) -> Iterator[tuple[ir.Block, ir.IntrinsicCall]]:
    for path in ir.walk_paths(program.body):
        block = path[-1]
        if isinstance(block, ir.Block) and block.intrinsic and block.body not in skipped:
            try:
                yield block, match_block(program, path[:-1], block, block.intrinsic)
            except ScheduleError as error:
                raise ScheduleError(f'in tensorized block "{block.name}", {error}') from None


def match_block(
    program: ir.Program, above: ir.Body, block: ir.Block, name: str
) -> ir.IntrinsicCall:
    from tirsched import intrinsics

    record = intrinsics.lookup(name)
    found = _matches(block.body)
    if id(record) not in found:  # a stale match could only fail the placed program's proof
        known = Simplifier(program, keep_unit_loops=False)
        for node in (*above, block):
            known.enter(node)
        ranges = {var: known.bounds(var) for var in list(known.env)}
        found[id(record)] = record, intrinsics.match(record, block.body, ranges)
    return found[id(record)][1]


@lru_cache(maxsize=256)
def _matches(body: ir.Body) -> dict[int, tuple[Intrinsic, ir.IntrinsicCall]]:
    """Matching a large tile is slow, and most steps leave it alone."""
    return {}
