"""What differs from one iteration of a loop to the next, by the look of the code."""

from __future__ import annotations

from tirsched import ir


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
                self.buffers.update(ir.own_writes(stmt))
                if isinstance(stmt, ir.Let):
                    self.variables.add(stmt.var)
            self._spread(ir.children(stmt), varies)

    def is_direct(self, stmt: ir.Stmt) -> bool:
        """Whether the statement itself varies, whatever those inside it do."""
        claims = getattr(stmt, "claims", (getattr(stmt, "claim", None),))
        names = (part for claim in claims if claim for part in claim.name)
        used = ir.variables(*ir.expressions(stmt), *names)
        return not (
            self.variables.isdisjoint(used) and self.buffers.isdisjoint(ir.own_buffers(stmt))
        )

    def varies(self, stmt: ir.Stmt) -> bool:
        return any(map(self.is_direct, ir.walk(stmt)))
