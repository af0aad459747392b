import pickle

import numpy as np
import pytest

import tirsched

TEXT = """
@T.prim_func
def total(X: T.Buffer(("n", 8), "int32"), S: T.Buffer(("n",), "int32")):
    for i, k in T.grid(n, 8):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                S[vi] = 0
            S[vi] = S[vi] + X[vi, vk]
"""


def test_a_pickled_schedule_goes_on_accepting_and_refusing():
    sch = tirsched.Schedule(tirsched.parse(TEXT))
    sch.rfactor(sch.split(sch.get_loops("sum")[1], factors=[None, 2])[1], 1)
    sch = pickle.loads(pickle.dumps(sch))
    i, terms, _ = sch.get_loops("sum_rf")
    sch.parallel(i)
    with pytest.raises(tirsched.IllegalSchedule):
        sch.parallel(terms)
    x, s = np.arange(24, dtype="int32").reshape(3, 8), np.ones(3, "int32")
    tirsched.build(pickle.loads(pickle.dumps(sch.program)))(x, s)
    np.testing.assert_array_equal(s, x.sum(axis=1))
