"""A sample of dlight's GPU schedules. `sweep.py` beside this file takes all of them."""

from pathlib import Path

import pytest
from support.arrays import assert_same
from support.replay import (
    assert_right_on_simulated_gpu,
    inputs_and_results,
    replayed,
    results_of,
    trace_text,
)
from support.topi import dlight_schedule, sized, workload

import tirsched

CASES = [
    ("Matmul", "dense", "float32"),
    ("Matmul", "matmul", "float16"),
    ("GEMV", "gemv", "float32"),
    ("GEMV", "gemv", "float16"),
    ("LowBatchGEMV", "few_rows", "float32"),
    ("Reduction", "row_sum", "float32"),
    ("Reduction", "vector_matrix", "float16"),
    ("GeneralReduction", "softmax", "float32"),
    ("GeneralReduction", "layer_norm", "float16"),
    ("Transpose", "transpose", "float32"),
    ("RMSNorm", "rms_norm", "float16"),
    ("Fallback", "conv2d", "float32"),
    ("Fallback", "argmax", "float32"),
]


def _case(rule, name, dtype):
    function = workload(name, realistic=False, dtype=dtype)
    return function, trace_text(dlight_schedule(function, rule))


def _on_tensor_cores():
    """From a file, since dlight would take half a minute to import TVM's intrinsics."""
    text = Path(__file__).with_name("dense_on_tensor_cores.trace").read_text()
    return sized("dense", (70, 90, 100), "float16"), text


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_a_schedule_gives_the_unscheduled_result(case):
    assert "__global__" in assert_right_on_simulated_gpu(*_case(*case)).source


def test_the_tensor_core_schedule_is_right_and_pipelined():
    assembly = assert_right_on_simulated_gpu(*_on_tensor_cores()).assembly
    assert "wmma.mma.sync" in assembly
    assert "cp.async" in assembly


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*CASES, ()], ids=lambda case: "-".join(case) or "tensor cores")
def test_a_schedule_runs_right_on_the_gpu(case):
    function, text = _case(*case) if case else _on_tensor_cores()
    inputs, expected = inputs_and_results(function)
    assert_same(expected, results_of(tirsched.build(replayed(function, text), "cuda"), inputs))
