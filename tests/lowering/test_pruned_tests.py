"""Tests in a value that the loops' ranges decide cost a kernel nothing."""

import numpy as np
from support.workloads import program, stage

import tirsched


def test_a_padded_window_keeps_only_the_edge_that_it_reaches():
    cell = "T.if_then_else(1 <= i * 2 and i * 2 < 17, X[i * 2 - 1], 0)"
    pooling = stage("Y", "i:8", f"Y[i] = {cell} * T.min(3, 17 - i * 2) + T.min(3, 16 - i * 2)")
    kernel = tirsched.build(program("X[16] Y[8]", pooling))
    assert "17" not in kernel.program.script()
    y = np.zeros(8, "int32")
    kernel(np.arange(16, dtype="int32"), y)
    assert y.tolist() == [3, 6, 12, 18, 24, 30, 36, 41]
