"""TMA loads go through rings, from one producer to the threads that use them.

A buffer's slot is received just before its first use, and released just after its last. Buffers
share a ring if they share both.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tirsched import ir
from tirsched.lowering.copies import is_bulk_load
from tirsched.lowering.staging import Step, prologue, when
from tirsched.primitives import edit


class Rings:
    """The rings of one body. Each run of the body takes item `number` of each."""

    def __init__(
        self, steps: Sequence[Step], slots: int, number: ir.Expr, threads: Sequence[ir.LaunchAxis]
    ) -> None:
        self._steps, self._number, self._threads = steps, number, threads
        sharing: dict[tuple[Step, Step], list[Step]] = {}
        loads = [step for step in steps if is_bulk_load(step.body[0])]
        for load in loads:
            (buffer,) = ir.written_buffers(*load.body)
            uses = [
                step
                for step in steps[steps.index(load) :]
                if step not in loads and buffer in ir.touched_buffers(*step.body)
            ]
            uses = sorted(uses, key=lambda step: step.is_late) or [load]
            sharing.setdefault((uses[0], uses[-1]), []).append(load)
        self._loads: dict[ir.Ring, list[Step]] = {}
        self._uses: dict[ir.Ring, tuple[Step, Step]] = {}
        self.buffers: dict[ir.Ring, list[ir.Buffer]] = {}
        for span, group in sharing.items():
            filled = ir.written_buffers(*(load.body[0] for load in group))
            ring = ir.Ring(filled[0].name, slots)
            self._loads[ring], self._uses[ring], self.buffers[ring] = group, span, filled

    def in_place(self) -> list[Step]:
        """Each item is produced where its first load stood."""
        places = {loads[0]: self._producer(ring) for ring, loads in self._loads.items()}
        return self._consuming(places)

    def ahead(self, loop: ir.For, count: int) -> tuple[ir.Body, list[Step]]:
        """Each is produced `count` iterations early. Returns a prologue, and the loop's steps."""
        producers = [self._producer(ring) for ring in self._loads]
        if not count:
            return (), producers + self._consuming({})

        def fetch(step: ir.Expr, body: ir.Body) -> ir.Body:
            early = ir.substitute(body, {loop.var: ir.index_op("+", loop.start, step)})
            return (when(ir.index_op("<", step, loop.extent), ir.fresh_copy(early)),)

        later = ir.index_op("+", ir.index_op("-", loop.var, loop.start), count)
        steps = [Step(fetch(later, step.body), step.is_late) for step in producers]
        every = tuple(stmt for step in producers for stmt in step.body)
        return prologue(loop, count, lambda step: fetch(step, every)), steps + self._consuming({})

    def _consuming(self, producers: dict[Step, Step]) -> list[Step]:
        result: list[Step] = []
        for step in self._steps:
            first = (ring for ring, uses in self._uses.items() if uses[0] is step)
            last = (ring for ring, uses in self._uses.items() if uses[-1] is step)
            receives = [
                Step((ir.Handoff(r, "receive", self._number),), step.is_late) for r in first
            ]
            releases = [Step((ir.Handoff(r, "release", self._number),), step.is_late) for r in last]
            if is_bulk_load(step.body[0]):
                result += [producers[step]] if step in producers else []
                result += *receives, *releases
            else:
                result += *receives, step, *releases
        return result

    def _producer(self, ring: ir.Ring) -> Step:
        loads = self._loads[ring]
        copies = edit.only(ir.BulkCopy, (load.body[0] for load in loads))
        copies = [replace(copy, ring=ring, number=self._number) for copy in copies]
        acquire, publish = (ir.Handoff(ring, a, self._number) for a in ("acquire", "publish"))
        producer = ir.Producer((acquire, *map(self._for_all_threads, copies), publish))
        return Step((producer,), all(load.is_late for load in loads))

    def _for_all_threads(self, copy: ir.Stmt) -> ir.Stmt:
        """The producer has no thread index, so it makes the copy of each thread that has one."""
        used = ir.variables(*ir.expressions(copy))
        for axis in (axis for axis in reversed(self._threads) if axis.var in used):
            var = ir.Var("part", axis.var.dtype)
            loop = edit.serial(var, axis.extent, ir.substitute((copy,), {axis.var: var}))
            copy = replace(loop, kind="unrolled")
        return copy
