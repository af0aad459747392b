"""A copy of what a loop up to a scalar reads runs over the buffer, not over the scalar's type."""

import numpy as np

import tirsched


def test_cache_read_under_a_loop_up_to_a_scalar():
    program = tirsched.parse("""
@T.prim_func
def f(m: T.int64, A: T.Buffer(("n",), "int32"), C: T.Buffer((1,), "int32")):
    for i in range(m):
        with T.block("C"):
            C[0] = C[0] * 10 + A[T.min(i + 1, n - 1)]
""")
    sch = tirsched.Schedule(program)
    sch.cache_read("C", 1, "local")
    assert "A_local" in sch.program.script()
    c = np.zeros(1, np.int32)
    tirsched.build(sch.program)(4, np.arange(1, 5, dtype=np.int32), c)
    assert c[0] == 2344
