"""Translates expressions and the addresses of cells."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from tirsched import ir
from tirsched.backend import nodes
from tirsched.backend.floats import Floats
from tirsched.backend.integers import Integers, common_type, from_bool, narrowed
from tirsched.backend.layout import constant_cells, strides
from tirsched.backend.nodes import Node
from tirsched.backend.values import NotVectorizable, Value, constant, spread, unknown
from tirsched.ir import dtypes
from tirsched.ir.expr import COMPARISONS, LOGICAL

_ROUNDINGS = ("floor", "ceil", "trunc", "round", "nearbyint")


class Translator:
    """Holds the variables and buffers in scope. Translating an expression emits no statement."""

    def __init__(self, integers: Integers, floats: Floats) -> None:
        self.integers, self.floats = integers, floats
        self.variables: dict[ir.Var, Value] = {}
        self.buffers: dict[ir.Buffer, Node] = {}

    def variable(self, var: ir.Var) -> Value:
        if var not in self.variables:
            raise ValueError(f"the variable {var.name!r} is used but never defined")
        return self.variables[var]

    def buffer(self, buffer: ir.Buffer) -> Node:
        """The one-dimensional tirx buffer that holds the cells."""
        if buffer not in self.buffers:
            raise ValueError(f"the buffer {buffer.name!r} is used but never allocated")
        return self.buffers[buffer]

    def evaluate(self, expr: ir.Expr, exact: bool = False) -> Value:
        """With `exact`, the expression stands in an index position."""
        # Without recursion, because a sum of a thousand terms is a thousand deep.
        pending, done = [(expr, exact, False)], []
        while pending:
            expr, exact, is_ready = pending.pop()
            operands = ir.operands(expr)
            if operands and not is_ready:
                pending.append((expr, exact, True))
                inner = exact or isinstance(expr, ir.Load)
                pending.extend((operand, inner, False) for operand in reversed(operands))
                continue
            args = done[len(done) - len(operands) :]
            del done[len(done) - len(operands) :]
            done.append(self._combine(expr, args, exact and not any(a.loaded for a in args)))
        return done[0]

    def locate(self, buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> Value:
        """The distance of a cell from the start of its buffer, in cells."""
        return self._flatten(buffer, [self.evaluate(index, True) for index in indices])

    def read(self, buffer: ir.Buffer, offset: Value) -> Value:
        offset = spread(offset, self.integers.lanes(offset))
        return self.from_memory(
            tirx.BufferLoad(self.buffer(buffer), [offset.node]), buffer.dtype, offset.lanes
        )

    def from_memory(self, node: Node, dtype: str, lanes: int = 1) -> Value:
        if dtype == "bool":
            node = tirx.NE(node, nodes.integer(0, "uint8", lanes))
        return unknown(node, dtype, lanes, loaded=True)

    def to_memory(self, value: Value, dtype: str) -> Node:
        return value.node if dtypes.is_float(dtype) else value.cast_node(self.floats.storage(dtype))

    def convert(self, value: Value, dtype: str, exact: bool = False) -> Value:
        if dtype == "bool":
            if value.dtype == "bool":
                return value
            is_float = dtypes.is_float(value.dtype)
            zero = self.floats.constant(0, value.dtype) if is_float else constant(0)
            return self._compare("!=", value, zero)
        if dtypes.is_float(value.dtype):
            cast = self.floats.from_float if dtypes.is_float(dtype) else self.floats.to_integer
            return cast(value, dtype)
        value = from_bool(value)
        if dtypes.is_float(dtype):
            return self.floats.from_integer(*self._spread(value), dtype)
        return value if exact and dtype in dtypes.INDEX_TYPES else self.integers.wrap(value, dtype)

    def _flatten(self, buffer: ir.Buffer, indices: Sequence[Value]) -> Value:
        cells = constant_cells(buffer)
        offset = constant(0)
        for index, extent, stride in zip(indices, buffer.shape, strides(buffer)):
            # An access that runs is in bounds.
            low, high = max(index.low, 0), min(index.high, self.evaluate(extent, True).high - 1)
            index = from_bool(replace(index, low=low, high=high) if low < high else index)
            if cells is not None and cells < 2**31:
                index = narrowed(index)
            term = self.integers.apply("*", index, self.evaluate(stride, True))
            offset = self.integers.apply("+", offset, term)
        return narrowed(offset) if offset.dtype.startswith("u") else offset

    def _spread(self, *values: Value) -> list[Value]:
        lanes = self.integers.lanes(*values)
        return [spread(value, lanes) for value in values]

    def _combine(self, expr: ir.Expr, args: list[Value], exact: bool) -> Value:
        match expr:
            case ir.Var():
                return self.variable(expr)
            case ir.Const() if dtypes.is_float(expr.dtype):
                return self.floats.constant(expr.value, expr.dtype)
            case ir.Const():
                return constant(int(expr.value), expr.dtype)
            case ir.Load():
                return self.read(expr.buffer, self._flatten(expr.buffer, args))
            case ir.Cast():
                return self.convert(args[0], expr.dtype, exact)
            case ir.Select():
                lazy = () if expr.eager else (expr.then, expr.otherwise)
                return self._choose(*args, dtype=expr.dtype, test=expr.condition, lazy=lazy)
            case ir.Call():
                return self.function(expr.name, args, expr.args[0].dtype, exact)
        if expr.op in LOGICAL:
            return self._logical(expr, *args)
        if expr.op in COMPARISONS:
            return self._compare(expr.op, *args)
        if dtypes.is_float(expr.dtype):
            return self.floats.apply(expr.op, *self._spread(*args))
        return self.integers.apply(expr.op, args[0], args[1], expr.dtype, exact)

    def _compare(self, op: str, a: Value, b: Value) -> Value:
        if dtypes.is_float(a.dtype):
            return self.floats.compare(op, *self._spread(a, b))
        return self.integers.compare(op, a, b)

    def function(self, name: str, args: list[Value], dtype: str, exact: bool) -> Value:
        if name == "not":
            return self._negate(self.convert(args[0], "bool"))
        if name in ("isnan", "isinf", "isfinite"):
            if dtypes.is_float(dtype):
                return self.floats.classify(name, args[0])
            return replace(constant(name == "isfinite", "bool"), loaded=args[0].loaded)
        if dtypes.is_float(dtype):
            return self.floats.apply(name, *self._spread(*args))
        if name in _ROUNDINGS or name == "abs" and args[0].low >= 0:
            return args[0]
        if name in ("neg", "invert"):
            if name == "invert" and dtype.startswith("u") and not exact:
                ones = constant(dtypes.integer_range(dtype)[1], dtype)
                return self.integers.apply("^", args[0], ones, dtype, exact)
            return self.integers.apply("-", constant(-(name == "invert")), args[0], dtype, exact)
        if name == "abs":
            return self._absolute(args[0], dtype, exact)
        if name == "fmod":
            return self.integers.apply("truncmod", args[0], args[1], dtype, exact)
        wide = self._spread(*(self.convert(arg, "float64") for arg in args))
        return self.convert(self.floats.apply(name, *wide), dtype)

    def _absolute(self, value: Value, dtype: str, exact: bool) -> Value:
        if value.constant is not None:
            return self.integers.apply("-", constant(0), value, dtype, exact)
        (value,) = self._spread(value)
        named = replace(value, node=tirx.Var("t", value.node.ty))
        negated = self.integers.apply("-", constant(0), named, dtype, exact)
        result = self.integers.apply("max", named, negated, dtype, exact)
        return replace(result, node=tirx.Let(named.node, nodes.opaque(value.node), result.node))

    def _negate(self, value: Value) -> Value:
        if value.constant is not None:
            return replace(constant(not value.constant, "bool"), loaded=value.loaded)
        return replace(value, node=tirx.Not(value.node))

    def _logical(self, expr: ir.Binary, a: Value, b: Value) -> Value:
        is_and = expr.op == "and"
        if a.constant is not None or b.loaded:
            branches = (b, constant(0, "bool")) if is_and else (constant(1, "bool"), b)
            return self._choose(a, *branches, dtype="bool", test=expr.a, lazy=(expr.b,))
        if b.constant is not None:
            return a if b.constant == is_and else replace(b, loaded=a.loaded)
        a, b = self._spread(a, b)
        node = (tirx.And if is_and else tirx.Or)(a.node, b.node)
        return unknown(node, "bool", a.lanes, a.loaded)

    def _choose(self, *values: Value, dtype: str, test: ir.Expr, lazy: Sequence[ir.Expr]) -> Value:
        """Only a load can go wrong on the side not taken: every operation has a result."""
        condition, then, otherwise = values
        loaded = any(value.loaded for value in values)
        if condition.constant is not None:
            return replace(then if condition.constant else otherwise, loaded=loaded)
        is_lazy = bool(lazy) and (then.loaded or otherwise.loaded)
        if is_lazy and not condition.is_uniform:
            if not _always_made(test).issuperset(ir.loads(*lazy)):
                raise NotVectorizable
            is_lazy = False
        low, high = min(then.low, otherwise.low), max(then.high, otherwise.high)
        if low == high and not dtypes.is_float(dtype):
            return replace(then, loaded=loaded)
        lanes = self.integers.lanes(*values)
        then, otherwise = spread(then, lanes), spread(otherwise, lanes)
        held = common_type(then, otherwise, declared=dtype) if dtypes.is_integer(dtype) else dtype
        branches = then.cast_node(held), otherwise.cast_node(held)
        if is_lazy:
            node = nodes.lazy_select(condition.node, *branches)
        else:
            node = tirx.Select(spread(condition, lanes).node, *branches)
        multiple = math.gcd(then.multiple, otherwise.multiple)
        return Value(node, held, low, high, multiple, lanes=lanes, loaded=loaded)


def _always_made(expr: ir.Expr) -> set[ir.Load]:
    """Loads that evaluating the expression is sure to make."""
    found, pending = set(), [expr]
    while pending:
        expr = pending.pop()
        if isinstance(expr, ir.Load):
            found.add(expr)
        is_lazy = isinstance(expr, ir.Select) or isinstance(expr, ir.Binary) and expr.op in LOGICAL
        pending.extend(ir.operands(expr)[: 1 if is_lazy else None])
    return found
