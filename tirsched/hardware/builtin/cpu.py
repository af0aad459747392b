"""A dot product of 32 bytes, which the manual uses to show how an intrinsic is defined."""

from __future__ import annotations

from collections.abc import Iterator

from tirsched.hardware.builtin.matrices import Maker
from tirsched.hardware.record import Intrinsic

_MEANING = """
@T.prim_func
def dot(A: T.Buffer((32,), "int8"), B: T.Buffer((32,), "int8"), C: T.Buffer((1,), "int32")):
    for k in range(32):
        C[0] = C[0] + T.Cast("int32", A[k]) * T.Cast("int32", B[k])
"""
# C compilers turn this loop into the processor's multiply-and-add of pairs.
_SOURCE = """
#include <stdint.h>
void dot_32_s8s8s32(const int8_t *a, const int8_t *b, int32_t *c) {
  int32_t sum = 0;
  for (int k = 0; k < 32; ++k) sum += a[k] * b[k];
  *c = (int32_t)((uint32_t)*c + (uint32_t)sum);
}
"""


def makers() -> Iterator[Maker]:
    yield "dot_32_s8s8s32", lambda name: Intrinsic(name, _MEANING, implementation={"cpu": _SOURCE})
