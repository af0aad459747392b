"""ldmatrix: each warp moves 8 × 8 quarters of 16-bit cells from shared memory to its registers.

A quarter is one register in every lane. Each eight lanes name the rows of one quarter.
"""

from __future__ import annotations

import math

from tirsched.hardware.builtin import lanewise, matrices
from tirsched.hardware.builtin.matrices import Layout, Matrix, constraints, placeholders
from tirsched.hardware.operands import Operand
from tirsched.hardware.record import Intrinsic

SCOPES = ("shared", "shared.dyn")
_ROW = '"r"(static_cast<unsigned>(__cvta_generic_to_shared(row)))'


def load(x: Matrix, layout: Layout, lanes: int, targets: tuple[str, ...], name: str) -> Intrinsic:
    quarters = math.prod(x.shape) // lanes // 2
    source = f"""__device__ __forceinline__ void {name}(const void* row, void* registers) {{
  unsigned* y = static_cast<unsigned*>(registers);
  asm volatile("ldmatrix{_qualifiers(layout, quarters)} {placeholders(0, quarters)}, [%{quarters}];"
      : {constraints("=r", "y", 0, quarters)}
      : {_ROW}
      : "memory");
}}
"""
    return Intrinsic(
        name,
        matrices.copy(x, x, x.shape),
        lanes=lanes,
        targets=targets,
        operands={"X": _rows(layout, quarters), "Y": lanewise.fragment(layout)},
        implementation={"cuda": source},
    )


def _qualifiers(layout: Layout, quarters: int) -> str:
    pairs_in_columns = layout(0, 1)[0] == 1
    return f".sync.aligned.m8n8.x{quarters}{'.trans' * pairs_in_columns}.shared.b16"


def _rows(layout: Layout, quarters: int) -> Operand:
    def row_start(lane: int) -> tuple[int, int]:
        top, left = layout(lane // 32 * 32, lane // 8 % quarters * 2)
        return top + lane % 8, left

    return Operand(
        scope=SCOPES, alignment=16, stride_alignment=16, lane_address=row_start, within_chunk=True
    )
