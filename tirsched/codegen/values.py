"""An emitted expression, with what is known about it."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import tirx

from tirsched.codegen import nodes
from tirsched.codegen.nodes import Node
from tirsched.ir import dtypes


class NotVectorizable(Exception):
    """The loop in hand has to be emitted one iteration at a time."""


@dataclass(frozen=True, slots=True)
class Value:
    """In a vectorized loop a value is the same in every lane, or a ramp (`step`), or a vector.

    An integer's `dtype` is any of 32 or 64 bits that holds it, whatever its type in the program.
    """

    node: Node  # of a ramp, the first lane
    dtype: str
    low: int = 0  # an integer's bounds, over all lanes
    high: int = 0
    multiple: int = 1  # divides an integer, or the first lane of a ramp; 0 if that is 0
    step: int = 0  # from each lane of a ramp to the next
    lanes: int = 1  # of `node`
    loaded: bool = False  # depends on memory, so is never exact

    @property
    def is_uniform(self) -> bool:
        return self.lanes == 1 and self.step == 0

    @property
    def constant(self) -> int | None:
        """The value of an integer or a bool, if it can have only one."""
        return self.low if self.low == self.high and not dtypes.is_float(self.dtype) else None

    def fits(self, dtype: str) -> bool:
        low, high = dtypes.integer_range(dtype)
        return low <= self.low and self.high <= high

    def cast_node(self, dtype: str) -> Node:
        """The node of an integer in another integer type, truncated if need be."""
        if dtype == self.dtype:
            return self.node
        if self.constant is not None and self.is_uniform and self.fits(dtype):
            return nodes.integer(self.low, dtype)
        return tirx.Cast(nodes.vector_type(dtype, self.lanes), self.node)


def carrier(low: int, high: int, declared: str = "int32") -> str:
    """The narrowest type that holds a range. It is unsigned only if the `declared` type is."""
    if low >= -(2**31) and high < 2**31:
        return "int32"
    if declared in ("uint32", "uint64") and low >= 0:
        if high < 2**32 and declared == "uint32":
            return "uint32"
        if high >= 2**63:
            return "uint64"
    return "int64"


def constant(value: int, declared: str = "int32") -> Value:
    if declared == "bool":
        return Value(tirx.IntImm("bool", int(value)), "bool", int(value), int(value))
    dtype = carrier(value, value, declared)
    return Value(nodes.integer(value, dtype), dtype, value, value, abs(value))


def unknown(node: Node, dtype: str, lanes: int = 1, loaded: bool = False) -> Value:
    """Any value of `dtype`, given a node of that type."""
    if dtypes.is_float(dtype):
        return Value(node, dtype, lanes=lanes, loaded=loaded)
    low, high = dtypes.integer_range(dtype)
    if dtypes.is_integer(dtype) and dtypes.bits(dtype) < 32:
        node, dtype = tirx.Cast(nodes.vector_type("int32", lanes), node), "int32"
    return Value(node, dtype, low, high, lanes=lanes, loaded=loaded)


def spread(value: Value, lanes: int) -> Value:
    """The value as a vector, if `lanes` is above one."""
    if value.lanes == lanes:
        return value
    if value.step:
        if not -(2**31) <= value.step < 2**31 or value.dtype.startswith("u"):
            raise NotVectorizable
        node = tirx.Ramp(value.node, nodes.integer(value.step, value.dtype), nodes.integer(lanes))
    else:
        node = nodes.splat(value.node, lanes)
    return Value(node, value.dtype, value.low, value.high, lanes=lanes, loaded=value.loaded)
