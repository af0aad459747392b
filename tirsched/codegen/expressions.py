"""Translates expressions and the addresses of cells."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from tirsched import ir
from tirsched.codegen import nodes
from tirsched.codegen.code import Cell, Code
from tirsched.codegen.floats import Floats
from tirsched.codegen.integers import Integers, common_type, from_bool, narrowed
from tirsched.codegen.nodes import Node
from tirsched.codegen.offsets import rejoined
from tirsched.codegen.values import NotVectorizable, Value, constant, spread, unknown
from tirsched.errors import ScheduleError
from tirsched.hardware.target import Target
from tirsched.ir import dtypes
from tirsched.ir.expr import COMPARISONS, LOGICAL
from tirsched.ir.layout import constant_cells, panel_cells, strides
from tirsched.ir.printer import print_expr

_DEEPEST = 20
_ROUNDINGS = ("floor", "ceil", "trunc", "round", "nearbyint")


class Translator:
    """Holds the variables and buffers in scope. An expression may add statements to `code`, so its
    node belongs in the same scope, after them.
    """

    # The language that is generated. These are LLVM's.
    code_type, integers_type, floats_type = Code, Integers, Floats

    def __init__(self, target: Target) -> None:
        self.target = target
        self.code = self.code_type()
        self.integers = self.integers_type(self.code)
        self.floats = self.floats_type(self.code, target)
        self.variables: dict[ir.Var, Value] = {}
        self.bounded: set[ir.Var] = set()  # those whose bounds come from constants alone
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

    def evaluate(self, expr: ir.Expr) -> Value:
        return self._evaluate(expr)[0]

    def _evaluate(self, expr: ir.Expr) -> tuple[Value, int]:
        """The value and its depth. Compilers overflow their stacks on deep ones, so we cut them."""
        if isinstance(expr, ir.Select) or isinstance(expr, ir.Binary) and expr.op in LOGICAL:
            value, depth = self._choice(expr)
        elif isinstance(expr, ir.Load) and expr.buffer.fragment:
            value, depth = (
                self.read(expr.buffer, self.locate(expr.buffer, expr.indices, expr.offset)),
                0,
            )
        elif isinstance(expr, ir.Load) and (whole := self._rejoined(expr.buffer, expr.indices)):
            # Compilers keep an accumulator in a register only if it is read as it is written.
            offset, depth = self._evaluate(whole.indices[0])
            value = self.read(expr.buffer, self._flatten(whole.buffer, [offset]))
        else:
            operands = [self._evaluate(operand) for operand in ir.operands(expr)]
            args, depth = [arg for arg, _ in operands], max([0, *(d for _, d in operands)])
            exact = getattr(expr, "exact", False)
            value = self._combine(expr, args, exact)
            if exact and max(-value.low, value.high) >= 2**63 - 1 and isinstance(expr, ir.Binary):
                self._check_overflow(expr, args)
        return (value, depth + 1) if depth < _DEEPEST else (self.named("t", value), 0)

    def _check_overflow(self, expr: ir.Binary, args: list[Value]) -> None:
        """Sizes are small enough for memory, whatever their bounds say. Constants may not be."""
        if expr.op not in ("+", "-", "*", "<<"):
            return
        has_huge_factor = expr.op == "*" and any(abs(arg.constant or 0) >= 2**32 for arg in args)
        if has_huge_factor or self.bounded.issuperset(ir.variables(expr)):
            raise ScheduleError(f"the index {print_expr(expr)} may not fit in 64 bits")

    def note_bounds(self, var: ir.Var, *definition: ir.Expr) -> None:
        if self.bounded.issuperset(ir.variables(*definition)) and not ir.loads(*definition):
            self.bounded.add(var)

    def named(self, name: str, value: Value) -> Value:
        """Evaluates the value here, once."""
        if value.constant is not None:
            return value
        return replace(value, node=self.code.keep(value.node, name))

    def is_loaded(self, *exprs: ir.Expr) -> bool:
        """Whether any of them depends on memory, so that its arithmetic wraps."""
        return bool(ir.loads(*exprs)) or any(self.variable(v).loaded for v in ir.variables(*exprs))

    def _rejoined(self, buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> ir.Load | None:
        whole = rejoined(buffer, indices)
        return None if whole is None or self.is_loaded(*indices) else whole

    def locate(
        self, buffer: ir.Buffer, indices: Sequence[ir.Expr], offset: ir.Expr | None = None
    ) -> Value:
        """The distance of a cell from the start of its buffer, in cells."""
        if offset is not None:
            return self.evaluate(offset)
        if whole := self._rejoined(buffer, indices):
            buffer, indices = whole.buffer, whole.indices
        return self._flatten(buffer, [self.evaluate(index) for index in indices])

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
            return self.floats.from_integer(self._spread(value)[0], dtype)
        return value if exact else self.integers.wrap(value, dtype)

    def _flatten(self, buffer: ir.Buffer, indices: Sequence[Value]) -> Value:
        cells = constant_cells(buffer)
        terms = []
        for index, extent, stride in zip(indices, buffer.shape, strides(buffer)):
            # An access that runs is in bounds.
            low, high = max(index.low, 0), min(index.high, self.evaluate(extent).high - 1)
            index = from_bool(replace(index, low=low, high=high) if low < high else index)
            if cells is not None and cells < 2**31:
                index = narrowed(index)
            terms.append((index, self.evaluate(stride)))
        if buffer.swizzle:
            terms[-2:] = self._swizzled(buffer, terms[-2][0], terms[-1][0])
        offset = constant(0)
        for index, step in terms:
            offset = self.integers.apply("+", offset, self.integers.apply("*", index, step))
        return narrowed(offset) if offset.dtype.startswith("u") else offset

    def _swizzled(self, buffer: ir.Buffer, row: Value, column: Value) -> list[tuple[Value, Value]]:
        """Indices and strides for the last two dimensions.

        Masks let a compiler see that whole repeats of the pattern only add a constant.
        """

        def op(name: str, a: Value, b: int) -> Value:
            return self.integers.apply(name, a, constant(b))

        panel, chunks = panel_cells(buffer), buffer.swizzle // 16
        phase = op("&", op("//", row, 8 // chunks), chunks - 1)
        within = self.integers.apply(
            "^", op("&", column, panel - 1), op("*", phase, panel // chunks)
        )
        panel_stride = op("*", self.evaluate(buffer.shape[-2]), panel)
        return [
            (op("//", column, panel), panel_stride),
            (row, constant(panel)),
            (within, constant(1)),
        ]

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
            case ir.Call():
                return self.function(expr.name, args, expr.args[0].dtype, exact)
        assert isinstance(expr, ir.Binary)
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
            value = self.named("t", args[0])
            negated = self.integers.apply("-", constant(0), value, dtype, exact)
            return self.integers.apply("max", value, negated, dtype, exact)
        if name == "fmod":
            return self.integers.apply("truncmod", args[0], args[1], dtype, exact)
        wide = self._spread(*(self.convert(arg, "float64") for arg in args))
        return self.convert(self.floats.apply(name, *wide), dtype)

    def _negate(self, value: Value) -> Value:
        if value.constant is not None:
            return replace(constant(not value.constant, "bool"), loaded=value.loaded)
        return replace(value, node=tirx.Not(value.node))

    def _choice(self, expr: ir.Select | ir.Binary) -> tuple[Value, int]:
        """Only a load can go wrong on the side not taken: every operation has a result."""
        if isinstance(expr, ir.Select):
            expr = _as_one_choice(expr)
            test, sides = expr.condition, (expr.then, expr.otherwise)
        else:
            test, sides = expr.a, (expr.b, ir.FALSE) if expr.op == "and" else (ir.TRUE, expr.b)
        condition, depth = self._evaluate(test)
        values, setups = [], []
        for side in sides:
            with self.code.scope() as setup:
                value, height = self._evaluate(side)
            values.append(value)
            setups.append(setup)
            depth = max(depth, height)
        loaded = any(value.loaded for value in (condition, *values))
        if values[0].constant is not None and values[0].constant == values[1].constant:
            return replace(values[0], loaded=loaded), depth
        if condition.constant is not None:
            taken = int(condition.constant == 0)
            self.code.add(*setups[taken])
            return replace(values[taken], loaded=loaded), depth

        is_lazy = _is_lazy(expr) and any(value.loaded for value in values)
        if is_lazy and not condition.is_uniform:
            if not _always_made(test).issuperset(ir.loads(*sides)):
                raise NotVectorizable
            is_lazy = False
        lanes = self.integers.lanes(condition, *values)
        then, otherwise = (spread(value, lanes) for value in values)
        dtype = expr.dtype
        if dtypes.is_integer(dtype):
            dtype = common_type(then, otherwise, declared=dtype)
        branches = then.cast_node(dtype), otherwise.cast_node(dtype)
        if is_lazy:
            node = self._branch_out(condition.node, branches, setups)
        else:
            self.code.add(*setups[0], *setups[1])
            chooser = spread(condition, lanes).node
            if isinstance(expr, ir.Select):
                node = tirx.Select(chooser, *branches)
            elif expr.op == "and":
                node = chooser if then.constant else self.integers.both(chooser, branches[0])
            else:
                node = tirx.Or(chooser, branches[1])
        low, high = min(then.low, otherwise.low), max(then.high, otherwise.high)
        multiple = math.gcd(then.multiple, otherwise.multiple)
        return Value(node, dtype, low, high, multiple, lanes=lanes, loaded=loaded), depth

    def _branch_out(self, test: Node, results: Sequence[Node], setups: list[list[Node]]) -> Node:
        if not any(setups):
            return nodes.lazy_select(test, *results)
        cell = Cell(self.code, results[0], "chosen")
        arms = (nodes.sequence([*setup, cell.write(node)]) for setup, node in zip(setups, results))
        self.code.add(tirx.IfThenElse(test, *arms))
        return cell.read()


def _as_one_choice(outer: ir.Select) -> ir.Select:
    """Padding around padding takes one test, which compilers can turn into a predicate."""
    while isinstance(inner := outer.then, ir.Select) and not (inner.eager or outer.eager):
        if inner.otherwise != outer.otherwise:
            break
        outer = replace(inner, condition=ir.Binary("and", outer.condition, inner.condition))
    return outer


def _is_lazy(expr: ir.Expr) -> bool:
    """Whether the first operand decides if the others are evaluated."""
    if isinstance(expr, ir.Select):
        return not expr.eager
    return isinstance(expr, ir.Binary) and expr.op in LOGICAL


def _always_made(expr: ir.Expr) -> set[ir.Load]:
    """Loads that evaluating the expression is sure to make."""
    found, pending = set(), [expr]
    while pending:
        expr = pending.pop()
        if isinstance(expr, ir.Load):
            found.add(expr)
        pending.extend(ir.operands(expr)[: 1 if _is_lazy(expr) else None])
    return found
