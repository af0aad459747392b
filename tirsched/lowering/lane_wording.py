"""Says in the user's words why lanes cannot share out a loop nest."""

from __future__ import annotations

from collections.abc import Mapping

from tirsched import ir
from tirsched.checker import Fault
from tirsched.errors import Event, Witness
from tirsched.ir.printer import print_expr
from tirsched.lowering.lane_digits import runs_of
from tirsched.lowering.lane_inference import Bits, Conflict


class Wording:
    def __init__(self, scheduled: ir.Program) -> None:
        self._scheduled = scheduled

    def disagreement(
        self,
        conflict: Conflict,
        origins: Mapping[ir.Buffer, ir.Stmt],
        layouts: Mapping[ir.Buffer, Bits],
    ) -> Fault:
        stmt, access, leader, iteration, cell, lanes = conflict
        name, location = access.buffer.name, getattr(stmt, "location", None)
        would = "might" if iteration is None else "would"
        what = f"a cell of {name} that another holds"
        summary = f"in {self._where(stmt)}, a lane {would} touch {what}"
        lines = [
            f"{_layout_text(buffer, layouts[buffer])}, because of {self._origin(origins[buffer])}"
            for buffer in dict.fromkeys((leader.buffer, access.buffer))
        ]
        lines.append(f'to move cells between lanes, cache_read {name} in "shared" memory')
        if iteration is None:
            return Fault("contract", summary, tuple(lines), None, location, "undecided")
        is_write = isinstance(stmt, ir.Store) and access == ir.Load(stmt.buffer, stmt.indices)
        event = Event("writes" if is_write else "reads", iteration, self._block(stmt), location)
        if is_write:
            lines[-1] = lines[-1].replace("cache_read", "cache_write")
        example = (
            f"lane {lanes[0]} {event.action} {name}{list(cell)}, "
            f"which is in a register of lane {lanes[1]}"
        )
        witness = Witness("contract", name, cell, (event,))
        return Fault("contract", summary, (example, *lines), witness, location)

    def no_reduction(self, store: ir.Store) -> Fault:
        summary = (
            f"in {self._where(store)}, several lanes would each have a part of a cell of "
            f"{store.buffer.name}, and it is not a reduction that may be reordered"
        )
        advice = (
            "that takes a reduce axis, one update, no test of data around it, and no other read "
            "within its loops",
            'or else cache_read its inputs in "shared" memory',
        )
        return Fault("contract", summary, advice, location=store.location)

    def _origin(self, stmt: ir.Stmt) -> str:
        block = self._where(stmt)
        return f"{stmt.intrinsic} in {block}" if isinstance(stmt, ir.IntrinsicCall) else block

    def _where(self, stmt: ir.Stmt) -> str:
        return f'block "{name}"' if (name := self._block(stmt)) else "a loop nest"

    def _block(self, stmt: ir.Stmt) -> str | None:
        """Lowering has dropped the blocks, so this goes by buffers and source lines."""
        written = {buffer.name for buffer in ir.written_buffers(stmt)}
        intrinsic, location = getattr(stmt, "intrinsic", None), getattr(stmt, "location", None)
        blocks = [s for s in ir.walk(*self._scheduled.body) if isinstance(s, ir.Block)]

        def likeness(block: ir.Block) -> tuple[bool, ...]:
            return (
                block.intrinsic == intrinsic,
                not written.isdisjoint(buffer.name for buffer in ir.written_buffers(block)),
                any(getattr(inner, "location", None) == location for inner in ir.walk(block)),
                {b.name for b in ir.read_buffers(block)} >= {b.name for b in ir.read_buffers(stmt)},
                not any(isinstance(inner, ir.Block) for inner in ir.walk(*block.body)),
            )

        best = max(blocks, key=likeness, default=None)
        return best.name if best and any(likeness(best)[1:3]) else None


def _layout_text(buffer: ir.Buffer, bits: Bits) -> str:
    """As in `cell (i0, i1) is in lane i1 // 2 % 4 + i0 % 8 * 4`."""
    indices = [ir.Var(f"i{n}") for n in range(len(buffer.shape))]
    terms: list[tuple[int, ir.Expr]]
    terms = [(s, ir.integer(b.weight * s)) for s, b in bits.items() if b.dimension is None]
    for n, index in enumerate(indices):
        weights = {step: bit.weight for step, bit in bits.items() if bit.dimension == n}
        terms += [(r.step, ir.digit(index, w, r.radix, r.step)) for w, r in runs_of(weights)]
    lane: ir.Expr = ir.integer(0)
    for _, term in sorted(terms, key=lambda item: item[0]):
        lane = ir.index_op("+", lane, term)
    cell = ", ".join(index.name for index in indices)
    return f"{buffer.name}[{cell}] is in lane {print_expr(lane)}"
