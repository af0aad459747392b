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
    # The address of whatever an instruction in assembly is given has escaped.
    assembly = (
        s
        for s in nodes
        if isinstance(s, ir.BulkCopy | ir.IntrinsicCall) or getattr(s, "is_async", False)
    )
    escaped = {buffer for stmt in assembly for buffer in ir.own_buffers(stmt) if buffer.is_shared}
    is_gpu = any(isinstance(node, ir.Launch) for node in nodes)
    return [
        buffer
        for buffer in (node.buffer for node in nodes if isinstance(node, ir.Allocate))
        if not (buffer in escaped or is_gpu and (buffer.scope == "global" or buffer.is_fragment))
        if any(
            not source.answer for read in model.readers[buffer] for source in model.sources(read)
        )
    ]
