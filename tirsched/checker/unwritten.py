"""No placed program reads scratch that nothing has written, where a compiler could tell.

Such a read may be dead, and then the program is right. But to LLVM and nvcc its value is undefined,
and a branch or a division on it licenses them to drop the whole kernel.
"""

from __future__ import annotations

from collections.abc import Iterator

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis import Access, Model, Scope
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
    allocations = [
        (site.node.buffer, site.inside)
        for site in model.sites
        if isinstance(site.node, ir.Allocate)
    ]
    return [
        buffer
        for buffer, scope in allocations
        if buffer not in hidden and not (is_gpu and buffer.scope == "global")
        if buffer in loaded or not buffer.is_fragment  # tensor cores branch on nothing
        if any(_lacks_source(model, read, scope) for read in model.readers[buffer])
    ]


def _lacks_source(model: Model, read: Access, allocation: Scope) -> bool:
    scope = read.statement.scope
    if read.implicit and not read.statement.is_scatter and scope.guards == allocation.guards:
        return False  # the store is skipped only where the allocation is
    for source in (source for source in model.sources(read) if not source.answer):
        # Data is assumed to keep the access in bounds.
        for region, shape in poly.combine(map(scope.cases, read.buffer.shape)):
            for index, extent in zip(source.indices[len(source.indices) - len(shape) :], shape):
                region = region.where(index, low=0).where(extent - index, low=1)
            if not poly.is_empty(source.region & region):
                return True
    return False


def _is_assembly(stmt: ir.Stmt) -> bool:
    return isinstance(stmt, ir.BulkCopy) or isinstance(stmt, ir.Store) and stmt.is_async
