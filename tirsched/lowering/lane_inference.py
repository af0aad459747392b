"""Infers which lane runs each iteration of a plain loop, and which lanes hold each cell.

A bit of the lane's number may equal a bit of a buffer's index, or of a loop's counter:

    lane // step % 2 == index // weight % 2

Intrinsics give those equations for their operands, and each access carries them between its buffer
and the loops around it. A buffer with no equation for some step is replicated along that bit.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.ir.fragments import Fragment
from tirsched.polyhedra import Affine, NotAffine, Region, Simplifier

_LONGEST = 1 << 16  # no longer loop or dimension fits in registers


class Bit(NamedTuple):
    """Where a lane's bit lies in a buffer. With no dimension, it is the constant `weight`."""

    dimension: int | None
    weight: int

    def of(self, indices: Sequence[ir.Expr]) -> ir.Expr:
        if self.dimension is None:
            return ir.integer(self.weight)
        return ir.digit(indices[self.dimension], self.weight, 2, 1)


Bits = dict[int, Bit]  # by the step of the lane's bit


def bits_of(layout: Fragment) -> Bits:
    return {
        digit.step << n: Bit(digit.dimension, digit.weight << n)
        for digit in layout.lane_digits
        for n in range(digit.radix.bit_length() - 1)
    }


def accesses_of(stmt: ir.Stmt) -> list[ir.Load]:
    """A statement's own accesses, its write last."""
    target = [ir.Load(stmt.buffer, stmt.indices)] if isinstance(stmt, ir.Store) else []
    return [*ir.loads(*ir.expressions(stmt)), *target]


@dataclass(frozen=True, eq=False)
class Use:
    """A statement of a lane nest."""

    stmt: ir.Stmt
    loops: tuple[ir.For, ...]  # of its nest
    accesses: tuple[ir.Load, ...]  # first those of the tests and bindings that it stands under
    tests: tuple[ir.Expr, ...]


class Conflict(NamedTuple):
    """The lane that runs a statement does not hold a cell that it needs."""

    stmt: ir.Stmt
    access: ir.Load
    leader: ir.Load  # the first access that has a say in the lane
    # An example, unless data decides.
    iteration: dict[str, int] | None = None
    cell: tuple[int, ...] = ()
    lanes: tuple[int, int] = (0, 0)  # the one that runs it, and the one that holds the cell


class Inference:
    """`backward` lets a buffer's readers spread it too, and not only those who write it."""

    def __init__(
        self,
        known: Simplifier,
        nests: Iterable[ir.Body],
        given: Mapping[ir.Buffer, Fragment],
        scratch: Iterable[ir.Buffer],
        backward: bool,
    ) -> None:
        self.known, self.given, self.backward = known, given, backward
        self.buffers: dict[ir.Buffer, Bits] = {buffer: {} for buffer in scratch}
        self.buffers |= {buffer: bits_of(layout) for buffer, layout in given.items()}
        self.loops: dict[ir.Var, dict[int, int]] = {}  # the weight of each step
        self.origins: dict[ir.Buffer, ir.Stmt] = {}  # where each inferred layout came from
        self.uses: list[Use] = []
        for path in nests:
            tests = (test for pair in zip(path, path[1:]) for test in _tests(*pair))
            self._collect(path[-1:], Use(path[-1], (), (), tuple(tests)))
        self._forms: dict[ir.Expr, Affine | None] = {}
        self._weights: dict[tuple[Affine, Affine], int | None] = {}
        # Writers go first, so that a buffer is spread as its values arrive.
        for reads in (False, True) if backward else (False,):
            while sum(self._propagate(use, reads) for use in self.uses):
                pass

    def _collect(self, body: ir.Body, around: Use) -> None:
        for stmt in body:
            own = (x for x in accesses_of(stmt) if x.buffer in self.buffers)
            use = replace(around, stmt=stmt, accesses=(*around.accesses, *own))
            if isinstance(stmt, ir.For):
                self._collect(stmt.body, replace(use, loops=(*use.loops, stmt)))
                continue
            self.uses.append(use)
            for inner in (stmt.body, stmt.otherwise) if isinstance(stmt, ir.If) else ():
                if inner:
                    self._collect(inner, replace(use, tests=use.tests + _tests(stmt, inner[0])))
            if isinstance(stmt, ir.Let):
                around = use

    def _form(self, expr: ir.Expr) -> Affine | None:
        if expr not in self._forms:
            cases = self.known.cases(expr) if self.known.is_affine(expr) else ()
            self._forms[expr] = cases[0][1] if len(cases) == 1 else None
        return self._forms[expr]

    def _counter(self, loop: ir.For) -> Affine | None:
        return self._form(ir.index_op("-", loop.var, loop.start))

    def _bit(self, bit: Bit, access: ir.Load) -> Affine | None:
        """None if data decides it. A whole number of tiles may depend on data."""
        return self._form(self.known.index(bit.of(access.indices)))

    def _lane(self, use: Use) -> dict[int, Affine | None]:
        """The bits of the lane that runs a statement, as functions of the iteration."""
        bits: dict[int, Affine | None] = {}
        for loop in use.loops:
            for step, weight in self.loops.get(loop.var, {}).items():
                counter = self._counter(loop)
                assert counter is not None
                bits[step] = counter // weight % 2
        for access in use.accesses:
            for step, bit in self.buffers[access.buffer].items():
                if step not in bits:
                    bits[step] = self._bit(bit, access)
        return bits

    def _propagate(self, use: Use, reads: bool) -> int:
        """How many equations it adds."""
        stmt, count = use.stmt, 0
        written = use.accesses[-1:] if getattr(stmt, "buffer", None) in self.buffers else ()
        written = written if isinstance(stmt, ir.Store) else ()
        for step, form in self._lane(use).items():
            if form is None:
                continue
            if not any(step in self.loops.get(loop.var, ()) for loop in use.loops):
                count += any(self._spread_loop(loop, step, form) for loop in reversed(use.loops))
            for access in use.accesses if reads else written:
                bits = self.buffers[access.buffer]
                if access.buffer in self.given or step in bits:
                    continue
                if form.terms:
                    found = self._place(access, form)
                else:  # a sum can reach the other lanes too, since they add nothing to it
                    is_set = access in written and access not in use.accesses[:-1]
                    found = Bit(None, form.constant) if is_set else None
                if found:
                    bits[step], count = found, count + 1
                    self.origins.setdefault(access.buffer, stmt)
        return count

    def _spread_loop(self, loop: ir.For, step: int, form: Affine) -> bool:
        weight = None if loop.thread else self._weight(self._counter(loop), form)
        if weight is None or not _is_apart(weight, self.loops.get(loop.var, {}).values()):
            return False
        inner = (stmt.var for stmt in ir.walk(loop) if isinstance(stmt, ir.For))
        if any(step in self.loops.get(var, ()) for var in inner):
            return False
        self.loops.setdefault(loop.var, {})[step] = weight
        return True

    def _place(self, access: ir.Load, form: Affine) -> Bit | None:
        bits = self.buffers[access.buffer].values()
        for dimension, index in enumerate(access.indices):
            taken = (bit.weight for bit in bits if bit.dimension == dimension)
            if (weight := self._weight(self._form(index), form)) and _is_apart(weight, taken):
                return Bit(dimension, weight)
        return None

    def _weight(self, number: Affine | None, bit: Affine) -> int | None:
        """The w for which `number // w % 2` is `bit`."""
        if number is None or number.dims.isdisjoint(bit.dims) or number.bounds[1] >= _LONGEST:
            return None
        if (number, bit) not in self._weights:
            size = int(number.bounds[1]) + 1
            odd = size // (size & -size)
            factors = [n for n in range(1, odd + 1, 2) if odd % n == 0]
            weights = [n << k for n in factors for k in range(size.bit_length()) if n << k < size]
            forms = {weight: number // weight % 2 for weight in weights}
            found = next((w for w, form in forms.items() if form == bit), None)
            alike = (w for w, form in forms.items() if not _differ([poly.EVERYWHERE], form, bit))
            self._weights[number, bit] = found or next(alike, None)
        return self._weights[number, bit]

    def conflicts(self) -> Iterator[Conflict]:
        """For each bit of each access: bit(cell) = that bit of the lane that runs the statement."""
        for use in self.uses:
            lane = self._lane(use)
            for access in (x for x in accesses_of(use.stmt) if x.buffer in self.buffers):
                for step, bit in self.buffers[access.buffer].items():
                    held, runs = self._bit(bit, access), lane[step]
                    leader = next(x for x in use.accesses if step in self.buffers[x.buffer])
                    if held is None or runs is None:
                        by_loop = any(step in self.loops.get(x.var, ()) for x in use.loops)
                        chosen = self.buffers[leader.buffer][step].of(leader.indices)
                        if by_loop or chosen != bit.of(access.indices):
                            yield Conflict(use.stmt, access, leader)
                    elif held != runs and (wrong := _differ(self._domain(use), held, runs)):
                        yield self._example(use, access, leader, wrong)

    def _example(self, use: Use, access: ir.Load, leader: ir.Load, wrong: list[Region]) -> Conflict:
        counters = {loop.var.name: self._form(loop.var) for loop in use.loops}
        order = [dim for form in counters.values() if form for dim in form.dims]
        point = poly.smallest_point(wrong, order)

        def at(form: Affine | None) -> int:
            lowest = {d: int(min(max(0, d.low), d.high)) for d in form.dims} if form else {}
            return form.evaluate(lowest | point) if form else 0

        lane, bits = self._lane(use), self.buffers[access.buffer]
        holder = lane | {step: self._bit(bit, access) for step, bit in bits.items()}
        runs, holds = (sum(step * at(x[step]) for step in lane) for x in (lane, holder))
        iteration = {name: at(form) for name, form in counters.items()}
        cell = tuple(at(self._form(index)) for index in access.indices)
        return Conflict(use.stmt, access, leader, iteration, cell, (runs, holds))

    def _domain(self, use: Use) -> list[Region]:
        domain = [poly.EVERYWHERE]
        for test in use.tests:
            try:
                domain = poly.intersect(domain, poly.to_truth(test, self.known.env)[0])
            except NotAffine:
                continue
        return domain


def _tests(parent: ir.Stmt, child: ir.Stmt) -> tuple[ir.Expr, ...]:
    if not isinstance(parent, ir.If):
        return ()
    is_taken = child in parent.body
    return tuple(ir.conjuncts(parent.condition)) if is_taken else (ir.negate(parent.condition),)


def _differ(domain: Iterable[Region], a: Affine, b: Affine) -> list[Region]:
    return [part for region in domain for part in poly.differing(region, [a], [b])]


def _is_apart(weight: int, others: Iterable[int]) -> bool:
    """Whether bits of these weights are digits of one mixed-radix number."""
    return all(max(weight, other) % (2 * min(weight, other)) == 0 for other in others)
