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
from tirsched.codegen import nodes
from tirsched.codegen.emitter import Emitter
from tirsched.codegen.nodes import Node
from tirsched.codegen.nvidia.async_stores import as_fetch
from tirsched.codegen.values import NotVectorizable, Value, constant
from tirsched.ir import dtypes, layout
from tirsched.ir.expr import LOGICAL

MOST_LANES = 64
_WIDEST = 16  # bytes
_WORDS = {2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}
_FLOAT_WORDS = {8: "float2", 16: "float4"}
# For sm_90, CUDA 13.0's ptxas can take the upper half of a wide load from the wrong register.
_NEVER_UNPACKED = ("int16", "uint16")
_COPY = """\
template <typename Word>
__device__ __forceinline__ void tirsched_copy(void* to, const void* from) {
  *static_cast<Word*>(to) = *static_cast<const Word*>(from);
}
"""
# A test that nvcc cannot see through becomes a predicate, not a second copy of what follows.
_OPAQUE = """\
__device__ __forceinline__ bool tirsched_opaque(int test) {
  asm volatile("" : "+r"(test));
  return test;
}
"""
_HALVES = {"float16": ("half", "f16x2"), "bfloat16": ("nv_bfloat16", "bf16x2")}
_ROUND_PAIR = """\
__device__ __forceinline__ void tirsched_round_pair({type}* to, const float* from) {{
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.{pair}.f32 %0, %2, %1;"
      : "=r"(*reinterpret_cast<unsigned*>(to)) : "f"(from[0]), "f"(from[1]));
#else
  to[0] = from[0], to[1] = from[1];
#endif
}}
"""


class WideLoop:
    def __init__(self, emitter: Emitter, loop: ir.For, start: Value, count: int) -> None:
        self._emitter, self._var, self._start, self._count = emitter, loop.var, start, count
        self._first = ir.Var("first", loop.var.dtype)
        emitter.variables[self._first] = start
        self._loop = replace(loop, start=self._first, extent=ir.integer(count))

    def emit(self) -> None:
        rest = self._loop.body
        while rest:
            stmt, rest = rest[0], rest[1:]
            if isinstance(stmt, ir.Store):
                self._store(stmt)
            elif isinstance(stmt, ir.Let):
                rest = self._let(stmt, rest)
            elif not isinstance(stmt, ir.For | ir.If):
                self._each_lane(stmt, *rest)
                break
            elif self._varies(*ir.expressions(stmt)):
                self._each_lane(stmt)
            else:
                if isinstance(stmt, ir.For) and stmt.kind == "vectorized":
                    stmt = replace(stmt, kind="unrolled")
                self._emitter.statement(ir.map_children(stmt, self._vectorized))

    def _vectorized(self, body: ir.Body) -> ir.Body:
        return body and (replace(self._loop, body=body),)

    def _each_lane(self, *body: ir.Stmt) -> None:
        self._emitter.unrolled_loop(replace(self._loop, body=body), self._start, self._count)

    def _varies(self, *exprs: ir.Expr) -> bool:
        return self._var in ir.variables(*exprs)

    def _across_lanes(self, buffer: ir.Buffer | None, *exprs: ir.Expr) -> Value | None:
        """An offset in a buffer, or the value of one expression, if it is uniform or a ramp."""
        emitter = self._emitter
        try:
            with emitter.code.scope(), emitter.lanes(self._var, self._start, self._count):
                value = (
                    emitter.locate(replace(buffer, swizzle=0), exprs)
                    if buffer
                    else emitter.evaluate(exprs[0])
                )
        except NotVectorizable:
            return None
        return value if value.lanes == 1 else None

    def _registers(self, name: str, dtype: str, alignment: int = 0) -> ir.Load:
        """A new cell for each lane."""
        buffer = ir.Buffer(name, (ir.integer(self._count),), dtype, "local", alignment=alignment)
        self._emitter.code.add(*self._emitter.declare(buffer))
        return ir.Load(buffer, (ir.index_op("-", self._var, self._first),))

    def _let(self, let: ir.Let, rest: ir.Body) -> ir.Body:
        """Gives the rest of the body, which may have to find the value elsewhere."""
        if not self._varies(let.value):
            self._emitter.statement(let)
            return rest
        if not self._emitter.is_loaded(ir.substitute_expr(let.value, {self._var: self._first})):
            self._each_lane(let, *rest)  # it wraps, but an index made from it does not
            return ()
        cell = self._registers(let.var.name, let.var.dtype)
        self._store(ir.Store(cell.buffer, cell.indices, let.value))
        return ir.substitute(rest, {let.var: cell})

    def _width(self, access: ir.Load) -> int:
        """How many lanes one instruction can move."""
        buffer = access.buffer
        if buffer.scope == "local" or buffer.is_fragment:
            return 1
        # A swizzle moves whole chunks of 16 bytes, so it keeps an aligned vector together.
        offset = self._across_lanes(buffer, *access.indices)
        if offset is None or offset.step != 1:
            return 1
        aligned = math.gcd(_WIDEST, layout.alignment(buffer)) // dtypes.itemsize(buffer.dtype)
        return math.gcd(aligned, offset.multiple, self._count)

    def _first_lanes(self, width: int) -> Iterator[None]:
        """Sets the loop's variable to the first lane of each vector in turn."""
        emitter = self._emitter
        for lane in range(0, self._count, width):
            emitter.variables[self._var] = emitter.integers.apply("+", self._start, constant(lane))
            yield

    def _fetch(self, store: ir.Store, most: int) -> bool:
        """Emits the store as asynchronous copies, if it can be."""
        fetch = as_fetch(self._emitter, store)
        if fetch is None:
            return False
        width = 1 if self._varies(fetch.condition) else min(most, self._width(fetch.source))
        if not fetch.can_move(width):
            return False
        for _ in self._first_lanes(width):
            fetch.emit(self._emitter, width)
        return True

    def _compute(self, cell: ir.Load, value: ir.Expr) -> None:
        """Fills the registers. One instruction can round two float32 values to 16 bits."""
        emitter = self._emitter
        is_half = emitter.storage(value.dtype) in _HALVES
        if not (is_half and isinstance(value, ir.Cast) and value.value.dtype == "float32"):
            self._each_lane(ir.Store(cell.buffer, cell.indices, value))
            return
        wide = self._registers("unrounded", "float32")
        self._each_lane(ir.Store(wide.buffer, wide.indices, value.value))
        kind, pair = _HALVES[value.dtype]
        emitter.helper(_ROUND_PAIR.format(type=kind, pair=pair))
        for _ in self._first_lanes(2):
            ends = [emitter.address(end.buffer, end.indices) for end in (cell, wide)]
            emitter.code.add(emitter.call("tirsched_round_pair", *ends))

    def _copy(self, to: ir.Load, source: ir.Load, width: int) -> None:
        emitter, size = self._emitter, width * dtypes.itemsize(to.dtype)
        word = (_FLOAT_WORDS if to.dtype == "float32" else _WORDS)[size]
        emitter.helper(_COPY)
        for _ in self._first_lanes(width):
            ends = [emitter.address(end.buffer, end.indices) for end in (to, source)]
            emitter.code.add(emitter.call(f"tirsched_copy<{word}>", *ends))

    def _copy_if(self, test: Node, to: ir.Load, source: ir.Load, width: int) -> None:
        with self._emitter.code.scope() as copies:
            self._copy(to, source, width)
        self._emitter.code.add(tirx.IfThenElse(test, nodes.sequence(copies), None))

    def _stage(self, access: ir.Load, width: int) -> ir.Load:
        size = width * dtypes.itemsize(access.dtype)
        return self._registers(f"{access.buffer.name}_lanes", access.dtype, size)

    def _store(self, store: ir.Store) -> None:
        target, value = ir.Load(store.buffer, store.indices), store.value
        width = self._width(target)
        if self._fetch(store, width):
            return
        if width == 1:
            self._each_lane(replace(store, value=self._load_ahead(value)))
        elif isinstance(value, ir.Load) and self._width(value) == width:
            self._copy(target, value, width)
        else:
            cell = self._stage(target, width)
            self._compute(cell, self._load_ahead(value))
            self._copy(target, cell, width)

    def _load_ahead(self, value: ir.Expr) -> ir.Expr:
        """Fetches what can be loaded wide, and makes the expression read the registers."""
        if ir.loads(
            *(index for load in ir.loads(value) for index in load.indices if _chooses(index))
        ):
            return value  # a test is exact in an index, but would wrap as a guard
        value = self._with_padded_vectors(value)
        guards: dict[ir.Load, list[ir.Expr]] = {}
        for load, guard in self._guarded_loads(value):
            guards.setdefault(load, []).append(guard)
        staged = {}
        for load, conditions in guards.items():
            width, guard = self._width(load), ir.any_of(conditions)
            if width == 1 or self._varies(guard) or load.dtype in _NEVER_UNPACKED:
                continue
            staged[load], needed = self._stage(load, width), self._emitter.evaluate(guard)
            if needed.constant:
                self._copy(staged[load], load, width)
            else:
                self._copy_if(needed.node, staged[load], load, width)
        return ir.map_expr(value, lambda e: staged.get(e, e) if isinstance(e, ir.Load) else e)

    def _with_padded_vectors(self, value: ir.Expr) -> ir.Expr:
        """Settles `load if test else constant` once for all lanes, ahead of the arithmetic."""
        match value:
            case ir.Select(test, ir.Load() as load, ir.Const() as padding, eager=False):
                width = self._width(load)
                if width == 1 or self._varies(test) or load.dtype in _NEVER_UNPACKED:
                    return value
                cell = self._stage(load, width)
                self._each_lane(ir.Store(cell.buffer, cell.indices, padding))
                self._emitter.helper(_OPAQUE)
                needed = tirx.call_extern(
                    "bool", "tirsched_opaque", self._emitter.evaluate(test).node
                )
                self._copy_if(needed, cell, load, width)
                return cell
            case ir.Binary(op, a, b) if op not in LOGICAL:
                return ir.Binary(op, self._with_padded_vectors(a), self._with_padded_vectors(b))
            case ir.Cast(dtype, operand):
                return ir.Cast(dtype, self._with_padded_vectors(operand))
        return value

    def _guarded_loads(self, value: ir.Expr) -> Iterator[tuple[ir.Load, ir.Expr]]:
        """Each load, with the condition under which it is made."""
        pending: list[tuple[ir.Expr, ir.Expr]] = [(value, ir.TRUE)]
        while pending:
            expr, guard = pending.pop()
            operands = ir.operands(expr)
            needs: list[ir.Expr] = [ir.TRUE] * len(operands)
            if isinstance(expr, ir.Load):
                yield expr, guard
            elif isinstance(expr, ir.Select) and not expr.eager:
                needs = [ir.TRUE, expr.condition, ir.negate(expr.condition)]
            elif isinstance(expr, ir.Binary) and expr.op in LOGICAL:
                needs = [ir.TRUE, expr.a if expr.op == "and" else ir.negate(expr.a)]
            for operand, need in reversed(list(zip(operands, needs))):
                pending.append((operand, ir.all_of([guard, need])))


def _chooses(index: ir.Expr) -> bool:
    return any(isinstance(e, ir.Select) or e.dtype == "bool" for e in ir.subexpressions(index))
