"""Hopper's wgmma.mma_async: a warpgroup multiplies two swizzled tiles in shared memory.

The accumulator's layout is that of the PTX ISA's "Register Fragment for wgmma.mma_async.m64nNk16".
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from tirsched.hardware.builtin import lanewise, matrices
from tirsched.hardware.builtin.matrices import ORDERS, SHORT, Maker, matrix
from tirsched.hardware.builtin.naming import Naming
from tirsched.hardware.layouts import LaneTable, tabulate_layout
from tirsched.hardware.operands import Operand
from tirsched.hardware.record import Intrinsic
from tirsched.hardware.variants import Arrangement, Family, Variant

VARIANTS = [
    Variant(dtype, "float32", (64, n, 16), ("sm_90a",))
    for dtype in ("float16", "bfloat16")
    for n in (64, *range(8, 64, 8), *range(72, 257, 8))
]
LOAD_SCOPES = ("shared", "shared.dyn")
_NAMING = Naming("wgmma", "wgmma_async")
_LANES = 128


def _accumulator(lane: int, element: int) -> tuple[int, int]:
    """Each warp holds sixteen rows, as a row of mma.sync's accumulators."""
    row = lane // 32 * 16 + lane % 32 // 4 + element // 2 % 2 * 8
    return row, lane % 4 * 2 + element % 2 + element // 4 * 8


@cache
def _table(n: int) -> LaneTable:
    """A large one, which the records of one width share."""
    return tabulate_layout(_accumulator, (64, n), _LANES)


def store_types(variant: Variant) -> list[str]:
    return lanewise.store_types(variant.accumulator)


def names(variant: Variant, arrangement: Arrangement) -> Family:
    usual, scope = _NAMING.family(variant, arrangement, _LANES), arrangement.load_scope
    return replace(usual, load_a="", load_b="", scope_a=scope, scope_b=scope)


def makers() -> Iterator[Maker]:
    for variant in VARIANTS:
        yield _NAMING.fill(variant), partial(_fill, variant)
        for order in ORDERS:
            yield _NAMING.compute(variant, *order), partial(_compute, variant, *order)
        for dtype in store_types(variant):
            yield _NAMING.store(variant, dtype), partial(_store, variant, dtype)


def _fill(variant: Variant, name: str) -> Intrinsic:
    layout = _table(variant.shape[1])
    return lanewise.fill(matrix(variant, "c"), layout, _LANES, variant.targets, name)


def _store(variant: Variant, dtype: str, name: str) -> Intrinsic:
    layout = _table(variant.shape[1])
    return lanewise.store(matrix(variant, "c"), dtype, layout, _LANES, variant.targets, name)


def _compute(variant: Variant, transpose_a: bool, transpose_b: bool, name: str) -> Intrinsic:
    roles = {"a": transpose_a, "b": transpose_b, "c": False}
    a, b, c = (matrix(variant, *role) for role in roles.items())
    # To the hardware, an operand is transposed unless k runs along its rows.
    flips = {"A": transpose_a, "B": not transpose_b}
    n, short = variant.shape[1], SHORT[variant.dtype]
    held = range(n // 2)
    source = f"""__device__ __forceinline__ void {name}(
    unsigned long long a, unsigned long long b, float* c) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{short}.{short} "
      "{{{", ".join(f"%{e}" for e in held)}}}, "
      "%{len(held)}, %{len(held) + 1}, 1, 1, 1, {flips["A"]:d}, {flips["B"]:d};"
      : {", ".join(f'"+f"(c[{e}])' for e in held)}
      : "l"(a), "l"(b)
      : "memory");
}}
"""
    operands = {
        label: Operand(scope=LOAD_SCOPES, descriptor="mn-major" if flipped else "k-major")
        for label, flipped in flips.items()
    }
    return Intrinsic(
        name,
        matrices.multiply(variant, a, b, c, transpose_a, transpose_b),
        lanes=_LANES,
        targets=variant.targets,
        operands=operands | {"C": lanewise.fragment(_table(n))},
        implementation={"cuda": source},
        asynchronous=True,
    )
