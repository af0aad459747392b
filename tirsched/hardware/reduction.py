"""Spells out a `ThreadReduce` as shuffles, shared memory and barriers.

The threads that differ only along the lowest run of reduced axes form a *team*. A team's members
within one warp form a *piece*, which shuffles combine. Shared memory then combines the pieces.
"""

from __future__ import annotations

from collections.abc import Iterator

from tirsched import ir
from tirsched.hardware.thread_axes import count_along, index_along, thread_axes
from tirsched.ir import dtypes, index_op
from tirsched.ir.layout import round_up

# A Call that only a GPU emitter knows. Its arguments are a value and a lane, and it gives the value
# that this lane passed. A lane that does not exist gives an unspecified one.
SHUFFLE = "shuffle"
SCRATCH_ALIGNMENT = 16
_MOST_THREADS = 1024
_FEW_PIECES = 8  # which a thread reads and combines sooner than it could shuffle them


def reduction_scratch_bytes(launch: ir.Launch) -> int:
    """The shared memory that the kernel's reductions need, after that of its own buffers."""
    needs = [
        Reduction(launch, stmt).slots * dtypes.itemsize(stmt.result.dtype)
        for stmt in ir.walk(*launch.body)
        if isinstance(stmt, ir.ThreadReduce)
    ]
    return round_up(max(needs, default=0), SCRATCH_ALIGNMENT)


class Reduction:
    def __init__(self, launch: ir.Launch, stmt: ir.ThreadReduce) -> None:
        self._stmt, self._warp = stmt, launch.warp_size
        axes = thread_axes(launch)
        self._thread = index_along(axes)
        is_reduced = [axis.thread in stmt.threads for axis in axes]
        first = is_reduced.index(True) if any(is_reduced) else len(axes)
        last = (is_reduced + [False]).index(False, first)
        self._team = axes[first:last]
        self._kept = [axis for axis, reduced in zip(axes, is_reduced) if not reduced]
        self._outer = [axis for axis in axes[last:] if axis.thread in stmt.threads]

        total = ir.constant_value(count_along(axes))
        self._size = ir.constant_value(count_along(self._team)) or 0
        self._stride = ir.constant_value(count_along(axes[:first])) or 0
        self._shuffles = total is not None and 0 < self._stride < self._warp
        self._pieces = count_along(self._team)
        if self._shuffles:
            self._pieces = ir.integer(max(self._piece_counts(total or 0)))
        if not self._team or self._shuffles and self._pieces == ir.integer(1) and not self._outer:
            self.slots = 0
        else:
            teams = index_op("*", count_along(self._kept), count_along(self._outer))
            self.slots = ir.constant_value(index_op("*", teams, self._pieces)) or _MOST_THREADS

    def _piece_counts(self, total: int) -> Iterator[int]:
        yield 1
        for leader in range(total):
            if leader // self._stride % self._size == 0:
                last = leader + (self._size - 1) * self._stride
                yield last // self._warp - leader // self._warp + 1

    def expand(self, scratch: ir.Buffer) -> ir.Body:
        """`scratch` is shared, of the result's type, with at least `slots` cells."""
        total = ir.Buffer("total", (), self._stmt.result.dtype, "local")
        zero = (ir.integer(0),)
        code: list[ir.Stmt] = [
            ir.Allocate(total),
            ir.Store(total, (), ir.Load(self._stmt.partial, zero[: len(self._stmt.partial.shape)])),
        ]
        if self._shuffles:
            code += self._combine_pieces(total)
        if self.slots:
            code += self._through_memory(total, scratch)
        cell = zero[: len(self._stmt.result.shape)]
        return (*code, ir.Store(self._stmt.result, cell, ir.Load(total, ())))

    def _add(self, total: ir.Buffer, term: ir.Expr) -> ir.Store:
        return ir.Store(total, (), ir.Binary(self._stmt.op, ir.Load(total, ()), term))

    def _combine_pieces(self, total: ir.Buffer) -> Iterator[ir.Stmt]:
        """Leaves a piece's total in its first thread; in all of them if no memory follows."""
        lane, member = index_op("%", self._thread, self._warp), index_along(self._team)
        is_butterfly = (self._size * self._stride).bit_count() == 1
        for level in range((self._size - 1).bit_length()):
            distance = self._stride << level
            if distance >= self._warp:
                break
            other = ir.Var("other", total.dtype)
            source = index_op("^" if is_butterfly else "+", lane, distance)
            yield ir.Let(other, ir.Call(SHUFFLE, (ir.Load(total, ()), source)))
            exists = [
                index_op("<", lane, self._warp - distance),
                index_op("<", member, self._size - (1 << level)),
            ]
            yield ir.If(ir.TRUE if is_butterfly else ir.all_of(exists), (self._add(total, other),))
        if not is_butterfly and not self.slots:
            leader = index_op("-", lane, index_op("*", member, self._stride))
            yield ir.Store(total, (), ir.Call(SHUFFLE, (ir.Load(total, ()), leader)))

    def _through_memory(self, total: ir.Buffer, scratch: ir.Buffer) -> Iterator[ir.Stmt]:
        member, outer = index_along(self._team), index_along(self._outer)
        piece, last_piece = member, index_op("-", self._pieces, 1)
        writes: ir.Expr = ir.TRUE
        other_team, other_piece = ir.Var("team"), ir.Var("piece")
        if self._shuffles:
            leader = ir.substitute_expr(self._thread, {a.var: ir.integer(0) for a in self._team})
            piece = self._warps_between(leader, self._thread)
            lane = index_op("%", self._thread, self._warp)
            writes = ir.any_of([index_op("==", member, 0), index_op("<", lane, self._stride)])
            if self._outer:
                # Only x and z can be reduced apart, so teams along z lie this far from each other.
                apart = index_op("*", count_along(self._kept), self._size)
                leader = index_op(
                    "+", leader, index_op("*", index_op("-", other_team, outer), apart)
                )
            end = index_op("+", leader, (self._size - 1) * self._stride)
            if (self._size * self._stride) % self._warp or self._warp % self._stride:
                last_piece = self._warps_between(leader, end)

        def slot(team: ir.Expr, piece: ir.Expr) -> tuple[ir.Expr]:
            # The kept axes go last, so that neighbouring threads use neighbouring banks.
            row = index_op("+", index_op("*", team, self._pieces), piece)
            start = index_op("*", row, count_along(self._kept))
            return (index_op("+", start, index_along(self._kept)),)

        zero = ir.integer(0)
        yield ir.If(writes, (ir.Store(scratch, slot(outer, piece), ir.Load(total, ())),))
        yield ir.Barrier()
        if warps := self._warps_for_a_butterfly():
            lane = index_op("%", self._thread, self._warp)
            yield ir.Store(total, (), ir.Load(scratch, slot(zero, index_op("%", lane, warps))))
            for level in range(warps.bit_length() - 1):
                other, source = ir.Var("other", total.dtype), index_op("^", lane, 1 << level)
                yield ir.Let(other, ir.Call(SHUFFLE, (ir.Load(total, ()), source)))
                yield self._add(total, other)
        else:
            yield ir.Store(total, (), ir.Load(scratch, slot(zero, zero)))
            is_new = index_op(">", index_op("+", other_team, other_piece), 0)
            step = ir.If(
                ir.all_of([is_new, index_op("<=", other_piece, last_piece)]),
                (self._add(total, ir.Load(scratch, slot(other_team, other_piece))),),
            )
            pieces = ir.For(other_piece, zero, self._pieces, (step,))
            yield ir.For(other_team, zero, count_along(self._outer), (pieces,))
        yield ir.Barrier()  # the next reduction may overwrite the scratch

    def _warps_for_a_butterfly(self) -> int:
        """A team's warps, if each should take a piece per lane and shuffle again; else 0."""
        is_plain = self._shuffles and self._stride == 1 and not self._outer
        warps = self._size // self._warp
        return warps if is_plain and self._size.bit_count() == 1 and warps > _FEW_PIECES else 0

    def _warps_between(self, first: ir.Expr, last: ir.Expr) -> ir.Expr:
        return index_op("-", index_op("//", last, self._warp), index_op("//", first, self._warp))
