"""What differs from one iteration of a loop to the next, by the look of the code."""

from __future__ import annotations

from tirsched import ir


def written_by(stmt: ir.Stmt) -> list[ir.Buffer]:
    match stmt:
        case ir.Store():
            return [stmt.buffer]
        case ir.ThreadReduce():
            return [stmt.result]
        case ir.Unpack():
            return [stmt.target]
        case ir.BulkCopy():
            return [stmt.tiles[1].buffer]
        case ir.IntrinsicCall():
            from tirsched import intrinsics

            intrinsic = intrinsics.lookup(stmt.intrinsic)
            operands = zip(intrinsic.meaning.buffers, stmt.tiles)
            return [tile.buffer for operand, tile in operands if operand in intrinsic.outputs]
    return []


def _touched_by(stmt: ir.Stmt) -> list[ir.Buffer]:
    loaded = [load.buffer for load in ir.loads(*ir.expressions(stmt))]
    if isinstance(stmt, ir.IntrinsicCall | ir.BulkCopy):
        loaded += [tile.buffer for tile in stmt.tiles]
    elif isinstance(stmt, ir.ThreadReduce):
        loaded.append(stmt.partial)
    elif isinstance(stmt, ir.Unpack):
        loaded.append(stmt.source)
    return loaded + written_by(stmt)


def written_in(*body: ir.Stmt) -> set[ir.Buffer]:
    return {buffer for stmt in ir.walk(*body) for buffer in written_by(stmt)}


def buffers_in(*body: ir.Stmt) -> list[ir.Buffer]:
    return list(dict.fromkeys(b for stmt in ir.walk(*body) for b in _touched_by(stmt)))


class Dependence:
    """The variables and the buffers whose values may vary with a loop."""

    def __init__(self, loop: ir.For) -> None:
        self.variables = {loop.var}
        self.buffers: set[ir.Buffer] = set()
        size = 0
        while size < (size := len(self.variables) + len(self.buffers)):
            self._spread(loop.body, False)

    def _spread(self, body: ir.Body, is_controlled: bool) -> None:
        for stmt in body:
            varies = is_controlled or self.is_direct(stmt)
            if varies:
                self.buffers.update(written_by(stmt))
                if isinstance(stmt, ir.Let):
                    self.variables.add(stmt.var)
            self._spread(ir.children(stmt), varies)

    def is_direct(self, stmt: ir.Stmt) -> bool:
        """Whether the statement itself varies, whatever those inside it do."""
        claims = getattr(stmt, "claims", (getattr(stmt, "claim", None),))
        names = (part for claim in claims if claim for part in claim.name)
        used = ir.variables(*ir.expressions(stmt), *names)
        return not (self.variables.isdisjoint(used) and self.buffers.isdisjoint(_touched_by(stmt)))

    def varies(self, stmt: ir.Stmt) -> bool:
        return any(map(self.is_direct, ir.walk(stmt)))
