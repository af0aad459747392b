"""The plain programs that the library schedules."""

from __future__ import annotations

import operator

from tirsched.ir import Program
from tirsched.script import parse

_ACCUMULATORS = {
    "float16": "float32",
    "bfloat16": "float32",
    "float32": "float32",
    "float64": "float64",
    "int8": "int32",
}


def accumulator_type(dtype: str) -> str:
    if dtype not in _ACCUMULATORS:
        raise ValueError(f"unsupported dtype {dtype!r}: choose from {', '.join(_ACCUMULATORS)}")
    return _ACCUMULATORS[dtype]


def sizes(**named: int) -> list[int]:
    for name, size in named.items():
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"{name} must be a positive integer, not {size!r}")
    return [operator.index(size) for size in named.values()]


def matmul(m: int, n: int, k: int, dtype: str) -> Program:
    """C = A @ B.T. Block "matmul" accumulates, and block "round", if any, gives C its type."""
    (m, n, k), wide = sizes(m=m, n=n, k=k), accumulator_type(dtype)
    result = wide if dtype == "int8" else dtype
    total = "C" if result == wide else "Sum"
    a, b = (x if dtype == wide else f'T.Cast("{wide}", {x})' for x in ("A[vi, vk]", "B[vj, vk]"))
    scratch = f'Sum = T.alloc_buffer(({m}, {n}), "{wide}")'
    rounding = f"""
    for i, j in T.grid({m}, {n}):
        with T.block("round"):
            vi, vj = T.axis.remap("SS", [i, j])
            C[vi, vj] = T.Cast("{result}", Sum[vi, vj])"""
    text = f"""
@T.prim_func
def matmul(
    A: T.Buffer(({m}, {k}), "{dtype}"),
    B: T.Buffer(({n}, {k}), "{dtype}"),
    C: T.Buffer(({m}, {n}), "{result}"),
):
    {scratch if total == "Sum" else ""}
    for i, j, k in T.grid({m}, {n}, {k}):
        with T.block("matmul"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                {total}[vi, vj] = T.{wide}(0)
            {total}[vi, vj] = {total}[vi, vj] + {a} * {b}{rounding if total == "Sum" else ""}
"""
    return parse(text, filename="matmul")
