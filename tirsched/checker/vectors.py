"""On a GPU, lanes that touch consecutive cells make one wide access, which must be aligned."""

from __future__ import annotations

from collections.abc import Iterator

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis import Access, Site
from tirsched.ir import layout

_WIDEST_ACCESS = 16  # bytes


def wide_accesses(loop: Site) -> Iterator[tuple[Access, int, bool]]:
    """Each access that may be wide, its width in bytes, and whether its offset is a multiple."""
    lane = loop.inside.dims[-1]
    temporaries = {s.write.buffer for s in loop.statements if s.write and s.is_temporary}
    for access in (a for statement in loop.statements for a in statement.accesses):
        if access.buffer in temporaries:
            continue
        size = ir.dtypes.itemsize(access.buffer.dtype)
        width = int(min(_WIDEST_ACCESS, (lane.high - lane.low + 1) * size))
        if access.unknowns or access.statement.is_scatter or loop.inside.merged:
            yield access, width, False
            continue
        strides = [ir.constant_value(stride) for stride in layout.strides(access.buffer)]
        for region, indices in access.indices:
            offset = sum((i * s for i, s in zip(indices, strides) if s is not None), poly.ZERO)
            unknown = [i for i, s in zip(indices, strides) if s is None and i != poly.ZERO]
            first, second = (offset.substitute({lane: poly.constant(lane.low + n)}) for n in (0, 1))
            is_strided = not (second - first).terms and (second - first).constant != 1
            if not is_strided or any(lane in index.dims for index in unknown):
                stray = unknown or poly.differing(region, [first % (width // size)], [poly.ZERO])
                yield access, width, not stray


def misaligned(loop: Site) -> Iterator[Access]:
    for access, width, is_multiple in wide_accesses(loop):
        if not is_multiple or layout.alignment(access.buffer) % width:
            yield access
