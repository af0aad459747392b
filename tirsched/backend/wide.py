"""Vectorized loops in CUDA, which has wide loads and stores but no vector arithmetic.

Each statement gets a loop of its own, which is valid since the iterations are independent. A
contiguous, aligned access becomes wide copies to or from registers, and the arithmetic is done one
lane at a time. So every type and function is vectorized alike.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx

from tirsched import ir
from tirsched.backend import layout
from tirsched.backend.emitter import Emitter
from tirsched.backend.nodes import Node
from tirsched.backend.values import NotVectorizable, Value
from tirsched.ir import dtypes
from tirsched.ir.expr import LOGICAL

MOST_LANES = 64
_WIDEST = 16  # bytes
_WORDS = {2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}
_FLOAT_WORDS = {8: "float2", 16: "float4"}
_COPY = """\
template <typename Word>
__device__ __forceinline__ void tirsched_copy(void* to, const void* from) {
  *static_cast<Word*>(to) = *static_cast<const Word*>(from);
}
"""


class WideLoop:
    def __init__(self, emitter: Emitter, loop: ir.For, start: Value, count: int) -> None:
        self._emitter, self._var, self._start, self._count = emitter, loop.var, start, count
        self._first = ir.Var("first", loop.var.dtype)
        emitter.variables[self._first] = start
        self._loop = replace(loop, start=self._first, extent=ir.integer(count))

    def emit(self) -> list[Node]:
        code, rest = [], self._loop.body
        while rest:
            stmt, rest = rest[0], rest[1:]
            if isinstance(stmt, ir.Store):
                code += self._store(stmt)
            elif isinstance(stmt, ir.Let):
                bindings, rest = self._let(stmt, rest)
                code += bindings
            elif isinstance(stmt, ir.For | ir.If) and not self._varies(*ir.expressions(stmt)):
                code += self._emitter.statement(ir.map_children(stmt, self._vectorized))
            elif isinstance(stmt, ir.For | ir.If):
                code += self._each_lane(stmt)
            else:
                return code + self._each_lane(stmt, *rest)
        return code

    def _vectorized(self, body: ir.Body) -> ir.Body:
        return body and (replace(self._loop, body=body),)

    def _each_lane(self, *body: ir.Stmt) -> list[Node]:
        return self._emitter.unrolled_loop(replace(self._loop, body=body), self._start, self._count)

    def _varies(self, *exprs: ir.Expr) -> bool:
        return self._var in ir.variables(*exprs)

    def _across_lanes(self, buffer: ir.Buffer | None, *exprs: ir.Expr) -> Value | None:
        """An offset in a buffer, or the value of one expression, if it is uniform or a ramp."""
        try:
            with self._emitter.lanes(self._var, self._start, self._count):
                emitter = self._emitter
                value = emitter.locate(buffer, exprs) if buffer else emitter.evaluate(exprs[0])
        except NotVectorizable:
            return None
        return value if value.lanes == 1 else None

    def _registers(self, name: str, dtype: str, alignment: int = 0) -> tuple[list[Node], ir.Load]:
        """A cell for each lane."""
        buffer = ir.Buffer(name, (ir.integer(self._count),), dtype, "local", alignment=alignment)
        lane = ir.index_op("-", self._var, self._first)
        return self._emitter.declare(buffer), ir.Load(buffer, (lane,))

    def _let(self, let: ir.Let, rest: ir.Body) -> tuple[list[Node], ir.Body]:
        if not self._varies(let.value):
            return self._emitter.statement(let), rest
        ramp = self._across_lanes(None, let.value)
        if ramp is not None and not ramp.loaded:
            return [], ir.substitute(rest, {let.var: let.value})
        code, cell = self._registers(let.var.name, let.var.dtype)
        code += self._store(ir.Store(cell.buffer, cell.indices, let.value))
        return code, ir.substitute(rest, {let.var: cell})

    def _width(self, access: ir.Load) -> int:
        """How many lanes one instruction can move."""
        buffer = access.buffer
        if buffer.scope == "local" or buffer.is_fragment:
            return 1
        offset = self._across_lanes(buffer, *access.indices)
        if offset is None or offset.step != 1:
            return 1
        aligned = math.gcd(_WIDEST, layout.alignment(buffer)) // dtypes.itemsize(buffer.dtype)
        return math.gcd(aligned, offset.multiple, self._count)

    def _copy(self, to: ir.Load, source: ir.Load, width: int) -> list[Node]:
        emitter, size = self._emitter, width * dtypes.itemsize(to.dtype)
        word = (_FLOAT_WORDS if to.dtype == "float32" else _WORDS)[size]
        emitter.helper(_COPY)
        code = []
        for lane in range(0, self._count, width):
            emitter.variables[self._var] = emitter.evaluate(
                ir.index_op("+", self._first, lane), True
            )
            ends = [emitter.address(end.buffer, end.indices) for end in (to, source)]
            code.append(emitter.call(f"tirsched_copy<{word}>", *ends))
        return code

    def _stage(self, access: ir.Load, width: int) -> tuple[list[Node], ir.Load]:
        size = width * dtypes.itemsize(access.dtype)
        return self._registers(f"{access.buffer.name}_lanes", access.dtype, size)

    def _store(self, store: ir.Store) -> list[Node]:
        target, value = ir.Load(store.buffer, store.indices), store.value
        width = self._width(target)
        if width > 1 and isinstance(value, ir.Load) and self._width(value) == width:
            return self._copy(target, value, width)
        code, value = self._load_ahead(value)
        if width == 1:
            return code + self._each_lane(replace(store, value=value))
        declaration, cell = self._stage(target, width)
        code += declaration + self._each_lane(ir.Store(cell.buffer, cell.indices, value))
        return code + self._copy(target, cell, width)

    def _load_ahead(self, value: ir.Expr) -> tuple[list[Node], ir.Expr]:
        """Fetches what can be loaded wide, and makes the expression read the registers."""
        guards: dict[ir.Load, list[ir.Expr]] = {}
        for load, guard in self._guarded_loads(value):
            guards.setdefault(load, []).append(guard)
        code: list[Node] = []
        staged: dict[ir.Expr, ir.Expr] = {}
        for load, conditions in guards.items():
            width = self._width(load)
            if width == 1 or self._varies(*conditions) and ir.TRUE not in conditions:
                continue
            declaration, staged[load] = self._stage(load, width)
            copies = self._copy(staged[load], load, width)  # type: ignore[arg-type]
            needed = self._emitter.evaluate(ir.any_of(conditions))
            if needed.constant != 1:
                copies = [tirx.IfThenElse(needed.node, tirx.stmt_seq(*copies), None)]
            code += declaration + copies
        return code, ir.map_expr(value, lambda e: staged.get(e, e) if isinstance(e, ir.Load) else e)

    def _guarded_loads(self, value: ir.Expr) -> Iterator[tuple[ir.Load, ir.Expr]]:
        """Each load, with the condition under which it is made."""
        pending: list[tuple[ir.Expr, ir.Expr]] = [(value, ir.TRUE)]
        while pending:
            expr, guard = pending.pop()
            operands = ir.operands(expr)
            needs = [ir.TRUE] * len(operands)
            if isinstance(expr, ir.Load):
                yield expr, guard
            elif isinstance(expr, ir.Select) and not expr.eager:
                needs = [ir.TRUE, expr.condition, ir.negate(expr.condition)]
            elif isinstance(expr, ir.Binary) and expr.op in LOGICAL:
                needs = [ir.TRUE, expr.a if expr.op == "and" else ir.negate(expr.a)]
            for operand, need in reversed(list(zip(operands, needs))):
                pending.append((operand, ir.all_of([guard, need])))
