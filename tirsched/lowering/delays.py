"""Runs the statements that `delay` marks an iteration late: software pipelining of arithmetic.

With `early(t) = head(t); tail(t)`, where the head ends with the first asynchronous product:

    early(0)
    for t in 1 .. n - 1:  head(t); late(t - 1); tail(t)
    late(n - 1)

The first and last iterations are peeled, since ptxas serialises products that a condition parts
from their waits.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import takewhile

from tirsched import ir
from tirsched.errors import ScheduleError
from tirsched.lowering import waits
from tirsched.lowering.staging import Slots, Step, flattened, when
from tirsched.primitives import edit, overlap

_LATE = (("late", True),)


def with_late_statements(body: ir.Body) -> ir.Body:
    """Blocks will go, so a delayed statement is put in a marked loop of one iteration."""
    late: dict[ir.Stmt, None] = {}
    for path in ir.walk_paths(body):
        if isinstance(path[-1], ir.Block) and overlap.is_delayed(path[-1]):
            holders = [n for n, stmt in enumerate(path) if overlap.has_delays(stmt)]
            late.update((path[n + 1], None) for n in holders[-1:])
    for stmt in reversed(late):
        wrapper = replace(edit.serial(ir.Var("late"), 1, (stmt,)), annotations=_LATE)
        body = ir.replace_stmt(body, stmt, wrapper)
    return body


def unwrapped(body: ir.Body) -> tuple[ir.Body, set[ir.Stmt]]:
    """A loop's body without those marks, and the statements that had them."""
    result: list[ir.Stmt] = []
    late: set[ir.Stmt] = set()
    for stmt in body:
        if isinstance(stmt, ir.For) and stmt.annotations == _LATE:
            inner = ir.substitute(stmt.body, {stmt.var: stmt.start})
            late.update(s for s in inner if not isinstance(s, ir.Allocate))
            result += inner
        else:
            result.append(stmt)
    return tuple(result), late


def with_their_fetches(
    body: ir.Body, late: Collection[ir.Stmt], fetches: Sequence[ir.Stmt]
) -> set[ir.Stmt]:
    """A fetch is late too if only late statements use it."""
    result = set(late)
    for fetch in reversed(fetches if late else ()):
        others = (stmt for stmt in body if stmt not in result and stmt is not fetch)
        if set(ir.written_buffers(fetch)).isdisjoint(ir.touched_buffers(*others)):
            result.add(fetch)
    return result


def skewed(loop: ir.For, steps: Sequence[Step], slots: Slots, closing: ir.Body = ()) -> ir.Body:
    """The loop that these steps make. `closing` comes before the last run of the late ones."""
    if any(isinstance(stmt, ir.Let) for stmt in flattened(steps)):
        raise ScheduleError(
            f"loop {loop.var.name} names a value, so none of its blocks can be delayed yet"
        )
    return _Skew(loop, steps, slots, closing).body()


class _Skew:
    def __init__(self, loop: ir.For, steps: Sequence[Step], slots: Slots, closing: ir.Body) -> None:
        self.loop, self.slots, self.closing = loop, slots, closing
        allocations = edit.only(ir.Allocate, flattened(steps))
        work = [step for step in steps if step.body[0] not in allocations]
        early = [step for step in work if not step.is_late]
        self.late = flattened([step for step in work if step.is_late])
        used_early, used_late = (ir.touched_buffers(*b) for b in (flattened(early), self.late))
        passed = {a.buffer for a in allocations if a.buffer in used_early and a.buffer in used_late}
        self._require_nothing_follows(work, passed)
        self.outliving = [a for a in allocations if a.buffer in passed or a.buffer.is_shared]
        self.own = [a for a in allocations if a not in self.outliving]

        products = [n for n, step in enumerate(early) if step.is_product]
        point = products[0] + 1 if products else len(list(takewhile(self._is_fetching, early)))
        point = next((n for n in range(point) if self._common(early[n].body) - passed), point)
        self.head, self.tail = flattened(early[:point]), flattened(early[point:])
        # With no other product to run beside, a late one overlaps the making of its next operands.
        is_alone = not products and any(step.is_product for step in work)
        overtaking = self._common(self.tail if is_alone else self.head) & passed
        buffers = (a.buffer for a in allocations if a.buffer in overtaking)
        self.second = {buffer: replace(buffer, name=f"{buffer.name}_odd") for buffer in buffers}

    def _is_fetching(self, step: Step) -> bool:
        return not self.slots.written(*step.body) and not isinstance(step.body[0], ir.Handoff)

    def _common(self, early: ir.Body) -> set[ir.Buffer]:
        """The buffers that order these statements and the late ones."""
        overwritten = self.slots.written(*early).intersection(ir.touched_buffers(*self.late))
        return overwritten | self.slots.written(*self.late).intersection(ir.touched_buffers(*early))

    def _require_nothing_follows(self, steps: Sequence[Step], passed: set[ir.Buffer]) -> None:
        made: set[ir.Buffer] = set()
        for step in steps:
            if step.is_late:
                made |= self.slots.written(*step.body) & passed
                continue
            for buffer in (b for b in ir.read_buffers(*step.body) if b in made):
                raise ScheduleError(
                    f"a delayed block writes {buffer.name}, which the same iteration of loop "
                    f"{self.loop.var.name} then reads; delay the blocks that read it first"
                )

    def body(self) -> ir.Body:
        loop = self.loop
        runs, rest = ir.index_op("<", 0, loop.extent), ir.index_op("-", loop.extent, 1)
        first = when(runs, self._drained(self._iteration(ir.integer(0), 0, is_first=True)))
        allocations = *self.outliving, *map(ir.Allocate, self.second.values())
        if not self.second:
            steady = replace(loop, extent=rest, start=ir.as_type(0, loop.var.dtype))
            steady = replace(steady, body=self._iteration(ir.index_op("+", loop.var, 1), 0))
            last = when(runs, self._drained(self._last(0)))
            return *allocations, first, *waits.overlapped(steady, self.slots), last
        # Registers cannot be indexed, so the loop takes two iterations at a time, one on each copy.
        odd, even = (ir.index_op("+", ir.index_op("*", loop.var, 2), n) for n in (1, 2))
        pair = self._drained(self._iteration(odd, 1)) + self._drained(self._iteration(even, 0))
        start, pairs = ir.as_type(0, loop.var.dtype), ir.index_op("//", rest, 2)
        endings = (
            self._drained(self._last(0)),
            self._drained(self._iteration(rest, 1)) + self._drained(self._last(1)),
        )
        ends = (
            when(ir.all_of((runs, ir.index_op("==", ir.index_op("%", rest, 2), parity))), ending)
            for parity, ending in enumerate(endings)
        )
        return *allocations, first, replace(loop, start=start, extent=pairs, body=pair), *ends

    def _drained(self, body: ir.Body) -> ir.Body:
        return waits.drained(body, self.slots)

    def _iteration(self, step: ir.Expr, copy: int, is_first: bool = False) -> ir.Body:
        late = () if is_first else self._at(self.late, ir.index_op("-", step, 1), 1 - copy)
        return self._alone(self._at(self.head, step, copy) + late + self._at(self.tail, step, copy))

    def _last(self, copy: int) -> ir.Body:
        step = ir.index_op("-", self.loop.extent, 1)
        return self._alone(self.closing + self._at(self.late, step, copy))

    def _at(self, body: ir.Body, step: ir.Expr, copy: int) -> ir.Body:
        for buffer, second in self.second.items() if copy else ():
            body = ir.replace_buffer(body, buffer, second)
        return ir.substitute(body, {self.loop.var: ir.index_op("+", self.loop.start, step)})

    def _alone(self, body: ir.Body) -> ir.Body:
        """A copy of the statements, with scratch of its own."""
        used = ir.touched_buffers(*body)
        return ir.fresh_copy((*(a for a in self.own if a.buffer in used), *body))
