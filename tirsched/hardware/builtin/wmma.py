"""NVIDIA's warp matrix functions. The names extend TVM's."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tirsched.hardware.builtin import matrices
from tirsched.hardware.builtin.matrices import MEMORY_SCOPES, ORDERS, Maker, matrix
from tirsched.hardware.builtin.naming import Naming
from tirsched.hardware.operands import Operand
from tirsched.hardware.record import Intrinsic
from tirsched.hardware.variants import Arrangement, Family, Variant
from tirsched.ir import dtypes
from tirsched.ir.fragments import OPAQUE_BYTES

VARIANTS = [
    Variant(dtype, accumulator, shape, (target,))
    for dtype, accumulator, target in (
        ("float16", "float32", "sm_70"),
        ("float16", "float16", "sm_70"),
        ("bfloat16", "float32", "sm_80"),
        ("int8", "int32", "sm_72"),
    )
    for shape in ((16, 16, 16), (32, 8, 16), (8, 32, 16))
]
LOAD_SCOPES = MEMORY_SCOPES
_NAMING = Naming("wmma", "wmma_sync")

_USES = {"a": "matrix_a", "b": "matrix_b", "c": "accumulator"}
_C_TYPES = {
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "int8": "signed char",
    "int32": "int",
}


def store_types(variant: Variant) -> list[str]:
    return [variant.accumulator]


def names(variant: Variant, arrangement: Arrangement) -> Family:
    usual = _NAMING.family(variant, arrangement, 32)
    return replace(
        usual,
        load_a=_scoped(usual.load_a, arrangement.load_scope),
        load_b=_scoped(usual.load_b, arrangement.load_scope),
        store=_scoped(usual.store, arrangement.store_scope),
        scope_a="wmma.matrix_a",
        scope_b="wmma.matrix_b",
        scope_c="wmma.accumulator",
    )


def makers() -> Iterator[Maker]:
    # Variants that share a name give way to later ones, so the oldest architecture comes last.
    for variant in reversed(VARIANTS):
        yield _NAMING.fill(variant), partial(_fill, variant)
        for order in ORDERS:
            yield _NAMING.compute(variant, *order), partial(_compute, variant, *order)
        for scope in MEMORY_SCOPES:
            name = _scoped(_NAMING.store(variant, variant.accumulator), scope)
            yield name, partial(_store, variant, scope)
        for role, transposed, scope in itertools.product("ab", (False, True), MEMORY_SCOPES):
            name = _scoped(_NAMING.load(variant, role, transposed), scope)
            yield name, partial(_load, variant, role, transposed, scope)


def _scoped(name: str, scope: str) -> str:
    return f"{name}_{scope.replace('.', '_')}"


def _fill(variant: Variant, name: str) -> Intrinsic:
    c = matrix(variant, "c")
    body = f"nvcuda::wmma::fill_fragment(C, static_cast<{_C_TYPES[c.dtype]}>(0.0f));"
    return _record(name, variant, matrices.fill(c, c.shape), {"C": _fragment(variant, "c")}, body)


def _load(variant: Variant, role: str, transposed: bool, scope: str, name: str) -> Intrinsic:
    x = matrix(variant, role, transposed)
    # CUDA asks for 32-byte addresses and 16-byte strides. PTX asks only for the bytes that a lane
    # holds, which lets narrow tiles lie side by side; a float16 operand is always held in 32.
    row = x.shape[1] * dtypes.itemsize(x.dtype)
    alignment = 32 if x.dtype == "float16" else min(32, row)
    operands = {
        "X": Operand(scope=scope, alignment=alignment, stride_alignment=min(16, row)),
        "Y": _fragment(variant, role, transposed),
    }
    body = f"nvcuda::wmma::load_matrix_sync(Y, static_cast<const {_C_TYPES[x.dtype]}*>(X), stride);"
    return _record(name, variant, matrices.copy(x, x, x.shape), operands, body)


def _compute(variant: Variant, transpose_a: bool, transpose_b: bool, name: str) -> Intrinsic:
    roles = {"A": ("a", transpose_a), "B": ("b", transpose_b), "C": ("c", False)}
    a, b, c = (matrix(variant, *role) for role in roles.values())
    meaning = matrices.multiply(variant, a, b, c, transpose_a, transpose_b)
    operands = {operand: _fragment(variant, *role) for operand, role in roles.items()}
    return _record(name, variant, meaning, operands, "nvcuda::wmma::mma_sync(C, A, B, C);")


def _store(variant: Variant, scope: str, name: str) -> Intrinsic:
    c = matrix(variant, "c")
    size = dtypes.itemsize(c.dtype)
    memory = Operand(scope=scope, alignment=min(32, c.shape[1] * size), stride_alignment=4 * size)
    body = (
        f"auto* cells = static_cast<{_C_TYPES[c.dtype]}*>(Y);\n"
        "  nvcuda::wmma::store_matrix_sync(cells, X, stride, nvcuda::wmma::mem_row_major);"
    )
    if c.dtype == "float16":
        body = _store_cell_by_cell(c.shape) + body
    operands = {"X": _fragment(variant, "c"), "Y": memory}
    return _record(name, variant, matrices.copy(c, c, c.shape), operands, body)


def _store_cell_by_cell(shape: tuple[int, int]) -> str:
    """TVM's schedules pad rows by four elements, which for float16 is less than CUDA allows.

    Loading a matrix of cell numbers tells each lane which cells it holds.
    """
    numbers = ",".join(map(str, range(math.prod(shape))))
    return f"""if (stride % 8 != 0) {{
    alignas(32) static const unsigned short numbers[] = {{{numbers}}};
    auto held = X;
    nvcuda::wmma::load_matrix_sync(
        held, reinterpret_cast<const __half*>(numbers), {shape[1]}, nvcuda::wmma::mem_row_major);
    #pragma unroll
    for (int e = 0; e < X.num_elements; ++e) {{
      int cell = __half_as_ushort(held.x[e]);
      static_cast<__half*>(Y)[cell / {shape[1]} * stride + cell % {shape[1]}] = X.x[e];
    }}
    return;
  }}
  """


def _fragment(variant: Variant, role: str, transposed: bool = False) -> Operand:
    """The layout is not published, so its name is the fragment's C++ type."""
    arguments = [f"nvcuda::wmma::{_USES[role]}", *map(str, variant.shape)]
    arguments.append(_C_TYPES[matrix(variant, role).dtype])
    if role != "c":
        arguments.append(f"nvcuda::wmma::{'col' if transposed else 'row'}_major")
    layout = f"nvcuda::wmma::fragment<{', '.join(arguments)}>"
    return Operand(scope=f"wmma.{_USES[role]}", layout=layout)


def _record(
    name: str, variant: Variant, meaning: str, operands: dict[str, Operand], body: str
) -> Intrinsic:
    parameters, lines = [], []
    for label, operand in operands.items():
        if operand.layout is None:
            parameters += [f"void* {label}", "long long stride"]
        else:
            parameters.append(f"void* {label}_registers")
            lines.append(f"auto& {label} = *static_cast<{operand.layout}*>({label}_registers);")
            lines.append(f"static_assert(sizeof({label}) <= {OPAQUE_BYTES});")
    statements = "\n  ".join([*lines, body])
    source = (
        "#include <mma.h>\n"
        f"__device__ __forceinline__ void {name}({', '.join(parameters)}) {{\n  {statements}\n}}\n"
    )
    return Intrinsic(
        name,
        meaning,
        lanes=32,
        targets=variant.targets,
        operands=operands,
        implementation={"cuda": source},
    )
