"""Scratch whose extent is a scalar gets that many cells, and not as many as its type could."""

import numpy as np
import pytest

import tirsched

TEXT = """
@T.prim_func
def f(m: T.{dtype}, C: T.Buffer((3,), "int64")):
    for i, k in T.grid(3, m):
        with T.block("C"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                C[vi] = T.int64(0)
            C[vi] = C[vi] + T.int64(vi + 1)
"""


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_partial_sums(dtype):
    sch = tirsched.Schedule(tirsched.parse(TEXT.format(dtype=dtype)))
    sch.rfactor(sch.get_loops("C")[1], 0)
    kernel, c = tirsched.build(sch.program), np.full(3, 9, "int64")
    assert "alloc_buffer((m, 3)" in kernel.program.script()
    kernel(-4, c)
    assert c.tolist() == [9, 9, 9]
    kernel(5, c)
    assert c.tolist() == [5, 10, 15]
