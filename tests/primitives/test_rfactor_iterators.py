from support.workloads import assert_right, program, stage

import tirsched


def test_each_reduce_loop_gets_one_iterator_as_in_tvm():
    """The second reduce axis depends on the inner loop alone, and must not stay beside it."""
    source = program(
        "X[2, 3, 3] S[2]", stage("S", "i:2 r+3 k+3", "S[i] = S[i] + X[i, r, k]", init="S[i] = 0")
    )
    sch = tirsched.Schedule(source)
    outer, _ = sch.split(sch.fuse(*sch.get_loops("S")[1:]), factors=[1, 9])
    partial = sch.rfactor(outer, 0)
    assert len(sch.get(partial).iter_vars) == 3
    assert_right(sch)
