"""Integer and boolean arithmetic.

Every result carries bounds. They choose between 32 and 64 bits, let a division skip its correction
towards minus infinity, and show where a result may overflow. Such a result needs care, because
C and LLVM leave overflow undefined.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace

from tvm import tirx

from tirsched.codegen import nodes
from tirsched.codegen.code import Code
from tirsched.codegen.nodes import Node
from tirsched.codegen.values import Value, carrier, constant, spread, unknown
from tirsched.ir import dtypes

Make = Callable[[Node, Node], Node]

_RING = {
    "+": (operator.add, tirx.Add),
    "-": (operator.sub, tirx.Sub),
    "*": (operator.mul, tirx.Mul),
}
_BITWISE = {"&": tirx.BitwiseAnd, "|": tirx.BitwiseOr, "^": tirx.BitwiseXor}
_DIVISIONS = ("//", "%", "truncdiv", "truncmod")
_ORDER = {
    "<": (operator.lt, tirx.LT),
    "<=": (operator.le, tirx.LE),
    ">": (operator.gt, tirx.GT),
    ">=": (operator.ge, tirx.GE),
}


def compare_nodes(op: str, a: Node, b: Node) -> Node:
    if op in _ORDER:
        return _ORDER[op][1](a, b)
    # TVM's own "not equal" is false for a NaN on the CPU.
    return tirx.EQ(a, b) if op == "==" else tirx.Not(tirx.EQ(a, b))


def from_bool(value: Value) -> Value:
    if value.dtype != "bool":
        return value
    return replace(value, node=value.cast_node("int32"), dtype="int32")


def narrowed(value: Value, declared: str = "int32") -> Value:
    """The same integer in the narrowest type that holds it."""
    dtype = carrier(value.low, value.high, declared)
    return replace(value, node=value.cast_node(dtype), dtype=dtype)


def widened(value: Value) -> Value:
    """The same integer in 64 bits."""
    if dtypes.bits(value.dtype) == 64:
        return value
    return replace(value, node=value.cast_node("int64"), dtype="int64")


class Integers:
    """Operations on values of `width` lanes, or of one, as LLVM spells them."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self.width = 1

    def both(self, x: Node, y: Node) -> Node:
        """`and`, where evaluating `y` can do no harm."""
        return tirx.And(x, y)

    def modular(self, make: Make, x: Node, y: Node, dtype: str, lanes: int) -> Node:
        """An operation on int32 or int64 that wraps.

        TVM tells LLVM that no such operation overflows, even in an unsigned type. So we make it
        twice as wide, and LLVM narrows it again without that promise.
        """
        wide = nodes.vector_type(f"int{2 * dtypes.bits(dtype)}", lanes)
        result = make(tirx.Cast(wide, x), tirx.Cast(wide, y))
        return tirx.Cast(nodes.vector_type(dtype, lanes), result)

    def apply(self, op: str, a: Value, b: Value, dtype: str = "int64", exact: bool = True) -> Value:
        """`a op b`, wrapped to `dtype` unless it is `exact`."""
        a, b = from_bool(a), from_bool(b)
        exact = exact and dtype != "bool"
        if op in _RING:
            result = self._ring(op, a, b, dtype, exact)
        elif op in _DIVISIONS:
            result = self._divide(op, a, b, dtype, exact)
        elif op in _BITWISE:
            result = self._bitwise(op, a, b, dtype)
        elif op in ("<<", ">>"):
            result = self._shift(op, a, b, dtype, exact)
        else:
            result = self._extreme(op, a, b, dtype)
        if dtype == "bool":
            return self.compare("!=", self._bitwise("&", result, constant(1), "int32"), constant(0))
        return result

    def compare(self, op: str, a: Value, b: Value) -> Value:
        a, b = from_bool(a), from_bool(b)
        loaded = a.loaded or b.loaded
        if op in _ORDER:
            outcomes = {_ORDER[op][0](a.low, b.high), _ORDER[op][0](a.high, b.low)}
        elif a.high < b.low or b.high < a.low:
            outcomes = {op == "!="}
        else:
            outcomes = (
                {op == "=="} if a.constant is not None and a.low == b.constant else {False, True}
            )
        if len(outcomes) == 1:
            return replace(constant(outcomes.pop(), "bool"), loaded=loaded)
        lanes = self.lanes(a, b)
        dtype = common_type(a, b, declared=max(a.dtype, b.dtype))  # unsigned names sort last
        left, right = (spread(value, lanes).cast_node(dtype) for value in (a, b))
        return unknown(compare_nodes(op, left, right), "bool", lanes, loaded)

    def wrap(self, value: Value, dtype: str) -> Value:
        """The low bits of an integer, as `dtype`."""
        if value.fits(dtype):
            return narrowed(value, dtype) if dtypes.bits(dtype) < 64 else value
        if value.constant is not None:
            return replace(constant(_wrapped(value.low, dtype), dtype), loaded=value.loaded)
        value = spread(value, self.lanes(value))
        return unknown(value.cast_node(dtype), dtype, value.lanes, value.loaded)

    def lanes(self, *values: Value) -> int:
        return 1 if all(value.is_uniform for value in values) else self.width

    def _result(
        self,
        make: Make,
        a: Value,
        b: Value,
        declared: str,
        bounds: tuple[int, int],
        multiple: int = 1,
        step: int | None = None,
    ) -> Value:
        """An operation that cannot overflow. With a `step`, it is done on the first lane only."""
        low, high = bounds
        loaded = a.loaded or b.loaded
        if low == high:
            return replace(constant(low, declared), loaded=loaded)
        dtype = common_type(a, b, bounds, declared)
        lanes = self.lanes(a, b) if step is None else 1
        node = make(*(spread(value, lanes).cast_node(dtype) for value in (a, b)))
        least, most = dtypes.integer_range(dtype)  # an index past 64 bits would address nothing
        low, high = max(low, least), min(high, most)
        return Value(
            node, dtype, low, high, multiple if lanes == 1 else 1, step or 0, lanes, loaded
        )

    def _wrapping(self, make: Make, a: Value, b: Value, dtype: str) -> Value:
        lanes = self.lanes(a, b)
        signed = "int64" if dtypes.bits(dtype) == 64 else "int32"
        x, y = (spread(value, lanes).cast_node(signed) for value in (a, b))
        node = self.modular(make, x, y, signed, lanes)
        result = unknown(node, signed, lanes, a.loaded or b.loaded)
        return self.wrap(result, "int32" if dtype == "bool" else dtype)

    def _ring(self, op: str, a: Value, b: Value, dtype: str, exact: bool) -> Value:
        fold, make = _RING[op]
        corners = [fold(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
        bounds = min(corners), max(corners)
        least, most = dtypes.integer_range(dtype)
        if not exact and (bounds[0] < least or most < bounds[1]):
            if bounds[0] == bounds[1] and dtype != "bool":
                folded = constant(_wrapped(bounds[0], dtype), dtype)
                return replace(folded, loaded=a.loaded or b.loaded)
            return self._wrapping(make, a, b, dtype)
        if op != "-" and a.constant is not None:
            a, b = b, a
        if b.constant == (op == "*"):
            return replace(a, loaded=a.loaded or b.loaded)
        step: int | None = None
        if a.lanes == b.lanes == 1:
            if op != "*":
                step = fold(a.step, b.step)
            elif b.constant is not None:
                step = a.step * b.constant
        multiple = a.multiple * b.multiple if op == "*" else math.gcd(a.multiple, b.multiple)
        return self._result(make, a, b, dtype, bounds, multiple, step)

    def _divide(self, op: str, a: Value, b: Value, dtype: str, exact: bool) -> Value:
        if b.low < 1:
            return self._divide_by_anything(op, a, b, dtype, exact)
        is_quotient, floors = op in ("//", "truncdiv"), op in ("//", "%") or a.low >= 0
        if floors and a.low >= 0 and a.high < b.low:
            return replace(constant(0) if is_quotient else a, loaded=a.loaded or b.loaded)
        divisor = b.constant
        if is_quotient:
            rounded = operator.floordiv if floors else _truncdiv
            corners = [rounded(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
            bounds = min(corners), max(corners)
            multiple = a.multiple // divisor if divisor and a.multiple % divisor == 0 else 1
        else:
            bounds = 0 if floors else 1 - b.high, b.high - 1
            if floors and divisor and a.low // divisor == a.high // divisor:
                bounds = a.low % divisor, a.high % divisor
            multiple = math.gcd(a.multiple, b.multiple)
        step = None
        if floors and divisor and 0 < a.step * (self.width - 1) < math.gcd(a.multiple, divisor):
            step = 0 if is_quotient else a.step  # no multiple of the divisor splits the lanes
        wide = common_type(a, b, bounds, dtype)
        lanes = self.lanes(a, b) if step is None else 1

        def make(x: Node, y: Node) -> Node:
            if not floors or a.low >= 0:
                return tirx.Div(x, y) if is_quotient else tirx.Mod(x, y)
            if divisor and divisor & (divisor - 1) == 0:
                if is_quotient:
                    return tirx.RShift(x, nodes.integer(divisor.bit_length() - 1, wide, lanes))
                return tirx.BitwiseAnd(x, nodes.integer(divisor - 1, wide, lanes))
            return self._floored(is_quotient, x, y, wide, lanes)

        result = self._result(make, a, b, dtype, bounds, multiple, step)
        return result if is_quotient else narrowed(result, dtype)

    def _divide_by_anything(self, op: str, a: Value, b: Value, dtype: str, exact: bool) -> Value:
        """Processors trap on a divisor of 0, and on -1 with the least dividend. We give 0 for the
        first, and wrap the second."""
        is_quotient = op in ("//", "truncdiv")
        reach = max(-a.low, a.high) if is_quotient else max(-b.low, b.high, 1) - 1
        bounds = 0 if min(a.low, b.low) >= 0 else -reach, reach
        is_exact = exact or not is_quotient
        wide = common_type(a, b, bounds if is_exact else (0, 0), dtype)
        lanes = self.lanes(a, b)
        zero, one = nodes.integer(0, wide, lanes), nodes.integer(1, wide, lanes)
        x, y = (self.code.keep(spread(value, lanes).cast_node(wide)) for value in (a, b))
        traps, special = tirx.EQ(y, zero), zero
        if b.low < 0:
            traps = tirx.Or(traps, tirx.EQ(y, nodes.integer(-1, wide, lanes)))
            special = self.modular(tirx.Mul, x, y, wide, lanes) if is_quotient else zero
        safe = tirx.Select(traps, one, y)
        if op in ("//", "%") and bounds[0] < 0:
            node = self._floored(is_quotient, x, safe, wide, lanes)
        else:
            node = (tirx.Div if is_quotient else tirx.Mod)(x, safe)
        node = tirx.Select(traps, special, node)
        least, most = dtypes.integer_range(wide)
        low, high = max(bounds[0], least), min(bounds[1], most)
        if low == high:
            return replace(constant(low), loaded=a.loaded or b.loaded)
        result = Value(node, wide, low, high, lanes=lanes, loaded=a.loaded or b.loaded)
        return result if exact or dtype == "bool" else self.wrap(result, dtype)

    def _floored(self, is_quotient: bool, x: Node, y: Node, dtype: str, lanes: int) -> Node:
        """Corrects a truncating division where the remainder's sign is not the divisor's."""
        zero, one = nodes.integer(0, dtype, lanes), nodes.integer(1, dtype, lanes)
        x, y = self.code.keep(x), self.code.keep(y)
        rest = self.code.keep(tirx.Mod(x, y))
        is_off = tirx.And(tirx.NE(rest, zero), tirx.LT(tirx.BitwiseXor(rest, y), zero))
        if is_quotient:
            return tirx.Sub(tirx.Div(x, y), tirx.Select(is_off, one, zero))
        return tirx.Add(rest, tirx.Select(is_off, y, zero))

    def _bitwise(self, op: str, a: Value, b: Value, dtype: str) -> Value:
        size = 2 ** max((~x if x < 0 else x).bit_length() for v in (a, b) for x in (v.low, v.high))
        bounds = 0 if min(a.low, b.low) >= 0 else -size, size - 1
        masks = [value.high for value in (a, b) if value.low >= 0]
        if op == "&" and masks:
            bounds = 0, min(masks)
        powers = [value.multiple & -value.multiple for value in (a, b)]
        multiple = math.lcm(*powers) if op == "&" else math.gcd(*powers)
        mask = b.constant
        if op == "&" and a.step and mask is not None and mask > 0 and mask & (mask + 1) == 0:
            return self._divide("%", a, replace(constant(mask + 1), loaded=b.loaded), dtype, True)
        return self._result(_BITWISE[op], a, b, dtype, bounds, multiple)

    def _shift(self, op: str, a: Value, b: Value, dtype: str, exact: bool) -> Value:
        """As on a processor, the count is taken modulo 32, or 64 for a 64-bit type."""
        width = max(32, dtypes.bits(dtype))
        count = self._divide("%", b, constant(width), dtype, True)
        if count.constant is not None and (op == "<<" or count.constant < 63):
            power = replace(constant(2**count.constant, "uint64"), loaded=b.loaded)
            if op == "<<" and (count.constant < 63 or not exact):
                return self._ring("*", a, power, dtype, exact)
            if op == ">>":
                return self._divide("//", a, power, dtype, exact)
        if op == ">>":
            bounds = min(a.low, a.low >> count.high), max(a.high, a.high >> count.high)
            return self._result(tirx.RShift, widened(a) if width == 64 else a, count, dtype, bounds)
        if not exact:
            return self._wrapping(tirx.LShift, a, count, dtype)
        low, high = min(a.low, a.low << count.high), max(a.high, a.high << count.high)
        result = self._wrapping(tirx.LShift, a, count, "int64")
        low, high = max(low, result.low), min(high, result.high)
        return replace(result, low=low, high=high) if low < high else constant(low)

    def _extreme(self, op: str, a: Value, b: Value, dtype: str) -> Value:
        pick, make = (min, tirx.Min) if op == "min" else (max, tirx.Max)
        if a.high <= b.low or b.high <= a.low:
            winner = pick(a, b, key=lambda value: value.low + value.high)
            return replace(winner, loaded=a.loaded or b.loaded)
        bounds = pick(a.low, b.low), pick(a.high, b.high)
        return self._result(make, a, b, dtype, bounds, math.gcd(a.multiple, b.multiple))


def common_type(
    a: Value, b: Value, result: tuple[int, int] = (0, 0), declared: str = "int32"
) -> str:
    """A type that holds both operands and the result, and is no narrower than either operand."""
    dtype = carrier(min(a.low, b.low, result[0]), max(a.high, b.high, result[1]), declared)
    is_wide = dtypes.bits(a.dtype) == 64 or dtypes.bits(b.dtype) == 64
    return "int64" if is_wide and dtypes.bits(dtype) == 32 else dtype


def _truncdiv(a: int, b: int) -> int:
    return a // b if a >= 0 else -(-a // b)


def _wrapped(value: int, dtype: str) -> int:
    low, high = dtypes.integer_range(dtype)
    return (value - low) % (high - low + 1) + low
