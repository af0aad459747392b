"""A tensorized value may depend on an enclosing loop that none of its indices uses."""

import numpy as np
import pytest

import tirsched
from tirsched.intrinsics import family

TEXT = """
@T.prim_func
def f(A: T.Buffer((16, 16), "float16"), B: T.Buffer((16, 16), "float16"), c: T.handle):
    {size}
    C = T.match_buffer(c, ({heads}, 16, 16), "float32")
    for h in range({heads}):
        Acc = T.alloc_buffer((16, 16), "float32", scope="wmma.accumulator")
        for i, j in T.grid(16, 16):
            with T.block("init"):
                vi, vj = T.axis.remap("SS", [i, j])
                Acc[vi, vj] = T.float32(0)
        for kb, i, j, k in T.grid({steps}, 16, 16, 16):
            with T.block("C"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                Acc[vi, vj] += T.Cast("float32", A[vi, vk]) * T.Cast("float32", B[vk, vj])
        for i, j in T.grid(16, 16):
            with T.block("out"):
                vi, vj = T.axis.remap("SS", [i, j])
                C[h, vi, vj] = Acc[vi, vj]
"""


@pytest.mark.parametrize(
    "size, heads, steps, counts", [("", "2", "2", [2, 2]), ("n = T.int32()", "n", "h + 1", [1, 2])]
)
def test_an_accumulation_across_outer_loops(size, heads, steps, counts):
    sch = tirsched.Schedule(tirsched.parse(TEXT.format(size=size, heads=heads, steps=steps)))
    wmma = family("wmma", "float16")
    for name, scope, load in ("A", wmma.scope_a, wmma.load_a), ("B", wmma.scope_b, wmma.load_b):
        fragment = sch.cache_read("C", name, scope)
        sch.cache_read(fragment, 0, "shared")
        sch.tensorize(sch.get_loops(fragment)[-2], load)
    sch.tensorize(sch.get_loops("C")[2], wmma.compute)
    sch.tensorize(sch.get_loops("init")[1], wmma.fill)
    sch.tensorize(sch.get_loops("out")[1], wmma.store)
    a, b = np.random.default_rng(0).integers(-4, 4, (2, 16, 16)).astype(np.float16)
    c = np.zeros((2, 16, 16), np.float32)
    tirsched.lower(sch.program, "cuda", arch="sm_80")  # which proves the names that the call claims
    tirsched.simulate(sch.program, a, b, c)
    product = a.astype(np.float32) @ b.astype(np.float32)
    np.testing.assert_array_equal(c, [count * product for count in counts])
