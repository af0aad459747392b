"""Compiled kernels mean what their text says, and the reading that judges them is itself right."""

import subprocess
import sys
from pathlib import Path
from textwrap import dedent, indent

import numpy as np
import pytest
from support.reading import NoMeaning, OutOfBounds, Reading

FUZZER = Path(__file__).resolve().parents[2] / "benchmarks" / "fuzz_compiled.py"
INT32_MAX = 2**31 - 1


def read(body, **arguments):
    """The reading of a body that writes four int64 cells C, and those cells after a run."""
    arguments["C"] = np.zeros(4, "int64")
    parameters = [
        f'{name}: T.Buffer({x.shape}, "{x.dtype}")' if x.shape else f"{name}: T.{x.dtype}"
        for name, x in arguments.items()
    ]
    reading = Reading(f"def f({', '.join(parameters)}):\n{indent(dedent(body), '    ')}")
    values = {name: x if x.shape else int(x) for name, x in arguments.items()}
    return reading, reading.run(values)["C"]


def cells(body, **arguments):
    return read(body, **arguments)[1]


@pytest.mark.parametrize(
    ("expression", "s", "value"),
    [
        ("s + 1", np.int32(INT32_MAX), -(2**31)),
        ("s + 1", np.int8(127), 128),
        ("s + s", np.int8(127), -2),
        ("s + 2147483648", np.int32(1), 2**31 + 1),
        ("s + (2147483647 + 1 - 1)", np.int32(1), -(2**31)),
        ("s - 1", np.uint32(0), 2**32 - 1),
        ("s < -1", np.uint32(5), 1),
        ("s << 1", np.uint8(200), 144),
        ("s << 33", np.int32(1), 2),
        ("s << 33", np.int64(1), 2**33),
        ("s | 256", np.uint8(1), 257),
        ("s // 2", np.int32(-7), -4),
        ("s % 4", np.int32(-7), 1),
        ("T.truncdiv(s, 2)", np.int32(-7), -3),
        ("T.truncmod(s, 4)", np.int32(-7), -3),
        ("s // -1", np.int32(-(2**31)), -(2**31)),
        ('T.Cast("int8", T.Cast("float32", s))', np.int32(300), 127),
        ('T.Cast("float32", s)', np.int64(2**60 + 2**36 + 1), 2**60 + 2**37),
        ("T.if_then_else(s > 0, s, T.uint32(1)) - 3", np.int8(2), 2**32 - 1),
        ("T.if_then_else(s + 1 > 0, 1, 2)", np.int32(INT32_MAX), 2),
    ],
)
def test_data_wraps_in_the_common_type(expression, s, value):
    assert cells(f"C[0] = {expression}", s=s)[0] == value


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ("s + 1 > 0", True),
        ("A[0] + 1 > 0", False),
        ("A[0] < s + 1", True),
        ("named + 1 > 0", True),
        ("loaded + 1 > 0", False),
        ("wrapped > 0", False),
        ("pasted > 0", True),
        ('T.Cast("int32", s + 1) > 0', True),
        ('T.Cast("int16", s + 1) > 0', False),
        ("T.uint64(0) + -s < 5", False),
    ],
)
@pytest.mark.parametrize("guard", ["if {}:\n        C[0] = 1", "T.where({})\n    C[0] = 1"])
def test_a_condition_is_exact_unless_it_comes_from_memory(guard, condition, holds):
    names = "named = s\n    loaded = A[0]\n    wrapped = s + 1\n    pasted = T.meta_var(s + 1)"
    body = f'with T.block("b"):\n    {names}\n    {guard.format(condition)}'
    assert cells(body, s=np.int32(INT32_MAX), A=np.int32([INT32_MAX]))[0] == holds


@pytest.mark.parametrize(
    ("bounds", "P", "iterations"),
    [
        ("P[0], P[1]", np.uint8([5, 3]), 0),
        ("P[0], P[1]", np.int8([-100, 100]), 200),
        ("P[0], P[1], -2", np.uint8([5, 0]), 3),
        ("P[0], P[0] + 3", np.int32([INT32_MAX, 0]), 0),
    ],
)
def test_a_range_is_pythons_and_is_evaluated_once(bounds, P, iterations):
    body = f"for k in range({bounds}):\n    C[0] += 1\n    P[0] = 1\n    P[1] = 1"
    assert cells(body, P=P)[0] == iterations


def test_a_loop_variable_never_comes_from_memory():
    body = "for k in range(P[0], P[1]):\n    C[k * 4 // 2147483648] = 1"
    reading, result = read(body, P=np.int32([2**30, 2**30 + 1]))
    assert (result, reading.widest) == ([0, 0, 1, 0], 33)


def test_a_loop_variable_outside_its_type_wraps_at_its_first_operation():
    body = """
    for k in range(s + 1, s + 2):
        x = k
        C[0] = k
        C[1] = k + 0
        C[2] = x
    """
    assert cells(body, s=np.int32(INT32_MAX))[:3] == [2**31, -(2**31), -(2**31)]


def test_a_view_keeps_its_start_and_adds_to_it_exactly():
    body = """
    V = T.match_buffer(A[P[0] : P[0] + 4], (4,), "int32")
    P[0] = 0
    C[0] = V[T.uint8(3)]
    """
    assert cells(body, P=np.uint8([255]), A=np.arange(260, dtype="int32"))[0] == 258


def test_an_init_runs_at_the_start_of_the_reduction():
    body = """
    for i in range(4):
        for k in range(2, 5):
            with T.block("b"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    C[vi] = 100
                C[vi] += vi * vk
    """
    assert cells(body) == [100, 109, 118, 127]


def test_an_unwritten_value_may_be_overwritten_but_not_kept():
    body = 'S = T.alloc_buffer((1,), "int32")\nC[0] = T.if_then_else(S[0] > 0, 1, 2)'
    assert cells(f"{body}\nC[0] = 3")[0] == 3
    with pytest.raises(NoMeaning, match="unwritten"):
        cells(body)


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("for i in range(3):\n    C[i * i] = 1", OutOfBounds),
        ("C[P[0]] = 1", NoMeaning),
        ("for k in range(P[0]):\n    C[k] = 1", NoMeaning),
        ("C[0] = 1 // (P[0] - 9)", NoMeaning),
        ("for k in range(P[0] << 20):\n    C[0] = 1", NoMeaning),
    ],
)
def test_only_an_index_without_data_has_to_be_refused(body, fault):
    with pytest.raises(fault):
        cells(body, P=np.int32([9]))


def test_random_kernels_agree_with_the_reading():
    command = [sys.executable, FUZZER, "--kernels", "50", "--jobs", "1"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.startswith("50 kernels built and compared")
