"""No placed program reads scratch that nothing has written, where a compiler could tell.

Such a read may be dead, and then the program is right. But to LLVM and nvcc its value is undefined,
and a branch or a division on it licenses them to drop the whole kernel.
"""

from __future__ import annotations

from collections.abc import Iterator

from tirsched import ir
from tirsched.analysis import Model
from tirsched.checker.faults import Fault


def unwritten_faults(model: Model) -> Iterator[Fault]:
    for buffer in read_unwritten(model):
        yield Fault(
            "uninitialised", f"{buffer.name} may be read before it is written", severity="undecided"
        )


def read_unwritten(model: Model) -> list[ir.Buffer]:
    """The buffers in a compiler's sight, some read of which has no source."""
    nodes = [site.node for site in model.sites]
    loaded = {load.buffer for stmt in nodes for load in ir.loads(*ir.expressions(stmt))}
    # A compiler knows nothing of memory that assembly can reach, or that the host allocated.
    hidden = {
        b for stmt in filter(_is_assembly, nodes) for b in ir.own_buffers(stmt) if b.is_shared
    }
    is_gpu = any(isinstance(node, ir.Launch) for node in nodes)
    return [
        buffer
        for buffer in (node.buffer for node in nodes if isinstance(node, ir.Allocate))
        if buffer not in hidden and not (is_gpu and buffer.scope == "global")
        if buffer in loaded or not buffer.is_fragment  # tensor cores branch on nothing
        if any(
            not source.answer
            for access in model.readers[buffer]
            for source in model.sources(access)
        )
    ]


def _is_assembly(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.BulkCopy) or isinstance(stmt, ir.Store) and stmt.is_async
