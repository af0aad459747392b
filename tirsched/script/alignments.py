"""Reads the block attribute in which TVM keeps what `storage_align` asked for."""

from __future__ import annotations

from dataclasses import replace

from tirsched.ir import (
    Allocate,
    AxisAlignment,
    Block,
    Body,
    Buffer,
    Stmt,
    map_stmts,
    replace_buffer,
    walk,
)
from tirsched.ir.spelling import ALIGNMENT_KEY
from tirsched.script.values import as_tuple


def with_axis_alignments(body: Body) -> Body:
    """Moves what TVM's storage_align leaves on a block to the scratch buffer that it is about."""
    blocks = [
        s for s in walk(*body) if isinstance(s, Block) and ALIGNMENT_KEY in dict(s.annotations)
    ]
    if not blocks:
        return body
    scratch = {stmt.buffer for stmt in walk(*body) if isinstance(stmt, Allocate)}
    wanted: dict[Buffer, dict[int, AxisAlignment]] = {}
    moved = set()
    for block in blocks:
        requests = _alignment_requests(block)
        if requests and all(buffer in scratch for buffer, _ in requests):
            moved.add(block.identity)
            for buffer, request in requests:
                wanted.setdefault(buffer, {a.axis: a for a in buffer.axis_alignments})
                wanted[buffer][request.axis] = request

    def without_annotation(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, Block) or stmt.identity not in moved:
            return stmt
        return replace(
            stmt, annotations=tuple(a for a in stmt.annotations if a[0] != ALIGNMENT_KEY)
        )

    body = map_stmts(body, without_annotation)
    for buffer, by_axis in wanted.items():
        body = replace_buffer(
            body, buffer, replace(buffer, axis_alignments=tuple(by_axis.values()))
        )
    return body


def _alignment_requests(block: Block) -> list[tuple[Buffer, AxisAlignment]]:
    """None of them, unless each is [position in T.writes, axis, factor, offset]."""
    entries, writes = dict(block.annotations)[ALIGNMENT_KEY], block.writes or ()
    requests = []
    for entry in as_tuple(entries):
        match entry:
            case (int(write), int(axis), int(factor), int(offset)) if (
                0 <= write < len(writes) and 0 <= axis < len(writes[write].starts) and factor > 0
            ):
                requests.append((writes[write].buffer, AxisAlignment(axis, factor, offset)))
            case _:
                return []
    return requests
