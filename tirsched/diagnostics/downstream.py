"""Where a wrong value may end up."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis import Model
from tirsched.errors import Witness
from tirsched.polyhedra import Dim

_MAX_HOPS = 64


def downstream(
    model: Model, sizes: Mapping[Dim, int], witness: Witness
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Some cells that the witness's cell may flow into, each with its parameter's position."""
    fixed = {dim: poly.constant(value) for dim, value in sizes.items()}
    buffers = dict.fromkeys((*model.params, *model.writers, *model.readers))
    pending = deque(
        (buffer, witness.cell)
        for buffer in buffers
        if isinstance(buffer, ir.Buffer)
        and (buffer.name, len(buffer.shape)) == (witness.buffer, len(witness.cell))
    )
    seen = set(pending)
    while pending and len(seen) < _MAX_HOPS:
        buffer, cell = pending.popleft()
        at = tuple(map(poly.constant, cell))
        if buffer in model.params:
            position = model.params.index(buffer)
            cells = model.final_read(position).indices
            if poly.inhabited(r.equating(indices, at).substitute(fixed) for r, indices in cells):
                yield position, cell
        for read in model.readers[buffer]:
            write = read.statement.write
            assert write
            for region, indices in read.indices:
                for where, written in write.indices:
                    hit = (region & where).equating(indices, at).substitute(fixed)
                    if poly.is_empty(hit):
                        continue
                    forms = [form.substitute(fixed) for form in written]
                    dims = poly.in_order(frozenset().union(*(form.dims for form in forms)))
                    point = poly.smallest_point([hit], dims)
                    target = write.buffer, tuple(form.evaluate(point) for form in forms)
                    if target not in seen:
                        seen.add(target)
                        pending.append(target)
