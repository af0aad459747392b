"""Whether a wrong value reaches a parameter. One that is overwritten unread does no harm."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis import Access, Candidate, Model, Statement, latest
from tirsched.checker.bounds import may_stray
from tirsched.polyhedra import Region

_MAX_ROUNDS = 200


def is_live(model: Model, statement: Statement, regions: Sequence[Region]) -> bool | None:
    """Whether any of these instances matters. None if the trail is too long to follow."""
    if not statement.write:
        return True
    reached: dict[Statement, list[Region]] = defaultdict(list)
    pending = deque((statement, part) for r in regions for part in _instances(statement, r))
    for _ in range(_MAX_ROUNDS + len(pending) + 4 * len(model.statements)):
        if not pending:
            return False
        writer, region = pending.popleft()
        for fresh in poly.subtract([region], reached[writer]):
            reached[writer].append(fresh)
            for reader, where in _readers(model, writer, fresh):
                if not reader.write or may_stray(model, reader):
                    return True
                pending += [(reader, part) for part in _instances(reader, where)]
    return None


def _instances(statement: Statement, region: Region) -> list[Region]:
    """Drops the variables of a question, such as a reduction's term."""
    known = {*statement.dims, *statement.scope.names}
    extra = [dim for dim in poly.in_order(region.dims) if dim not in known]
    if any(dim.high == poly.INFINITY for dim in extra):
        return [region.separate(extra)[1]]
    return poly.project(poly.EVERYWHERE, region, extra) if extra else [region]


def _own_cell(statement: Statement) -> Access | None:
    write = statement.write
    assert write
    same = (r for r in statement.reads if r.buffer is write.buffer and r.cells == write.cells)
    return next(same, None)


def _readers(model: Model, writer: Statement, region: Region) -> Iterator[tuple[Statement, Region]]:
    """Who reads these instances. An update passes on what its cell held, so it is looked past."""
    assert writer.write
    buffer: ir.Buffer = writer.write.buffer
    reads = [
        read
        for read in model.readers[buffer]
        if read is not _own_cell(read.statement) or may_stray(model, read.statement)
    ]
    if buffer in model.params:
        reads.insert(0, model.final_read(model.params.index(buffer)))
    for read in reads:
        for where, cell in read.cells:
            candidates, wrong = [], []
            for other in model.writers[buffer]:
                assert other.write
                first = model.is_earlier(other, read.statement)
                if not _own_cell(other):
                    candidates += [
                        Candidate(other, r, c, cell, first) for r, c in other.write.cells
                    ]
                if other is writer:
                    wrong = [
                        Candidate(other, r & region, c, cell, first) for r, c in other.write.cells
                    ]
                    candidates += wrong
            for answer in latest(read.statement, read.statement.point, [where], candidates).answers:
                if answer.candidate in wrong:
                    yield read.statement, answer.region
