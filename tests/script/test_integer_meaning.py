"""Ranges, views and named values are evaluated once, in the type that the text gives them.

Each program is compiled, simulated, printed and read back, and sent through TVM. The expected
values are worked out here in Python's own integers.
"""

import re
import subprocess
import sys
import textwrap
from functools import partial

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tirsched

pytestmark = pytest.mark.filterwarnings("ignore")
BIG = 2**30


def function(params, body):
    lines = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return tirsched.parse(f"@T.prim_func\ndef f({params}):\n{lines}\n")


def wrap(value, dtype="int32"):
    return np.array(value % 2**64, "uint64").astype(dtype).item()


def runners(program, in_tvm=True):
    """Each way to run a program. TVM itself leaves a signed overflow undefined."""
    again = tirsched.parse(program.script())
    assert again == program and again.script() == program.script()
    exported = tirsched.to_tvm(program)
    found = [tirsched.build(program)]
    found += [partial(tirsched.simulate, each) for each in (again, tirsched.from_tvm(exported))]
    return [*found, partial(run_in_tvm, tvm.tirx.build(exported, "llvm"))] if in_tvm else found


def run_in_tvm(built, *args):
    tensors = [tvm.runtime.tensor(a) if isinstance(a, np.ndarray) else a for a in args]
    built(*tensors)
    args[-1][...] = tensors[-1].numpy()


def assert_gives(ways, inputs, expected, dtype="int64"):
    for number, run in enumerate(ways):
        result = np.zeros(len(expected), dtype)
        run(*(np.copy(x) if isinstance(x, np.ndarray) else x for x in inputs), result)
        assert result.tolist() == expected, (number, inputs)


@pytest.mark.parametrize(
    ("first", "second", "step", "bounds"),
    [
        ("uint8", "uint8", 1, [(5, 3), (250, 255)]),
        ("int8", "int8", 1, [(-100, 100), (100, -100)]),
        ("int32", "uint32", 1, [(-3, 2), (2**31 - 2, 2**31 + 2)]),
        ("int64", "int64", 1, [(2**63 - 1, -(2**63)), (-(2**63), 3 - 2**63)]),
        ("uint8", "uint8", -1, [(10, 17), (17, 10)]),
        ("int32", "int32", BIG, [(-(2**31), 2**31 - 1), (2**31 - 2, -(2**31))]),
        ("int64", "int64", -(2**62), [(2**63 - 1, -(2**63)), (-(2**63), 2**63 - 1)]),
        ("int8", "uint64", 3, [(-4, 4), (4, 0)]),
    ],
)
def test_a_range_from_memory_iterates_as_pythons(first, second, step, bounds):
    program = function(
        f'P: T.Buffer((1,), "{first}"), Q: T.Buffer((1,), "{second}"), C: T.Buffer((2,), "int64")',
        f"""
        for k in range(P[0], Q[0], {step}):
            C[0] += 1
            C[1] = k
            P[0] = 1
            Q[0] = 2
        """,
    )
    ways = runners(program, in_tvm=False)
    for a, b in bounds:
        values = list(range(a, b, step))
        inputs = np.array([a], first), np.array([b], second)
        assert_gives(ways, inputs, [len(values), values[-1] if values else 0])


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_a_stop_that_adds_to_the_start_wraps_like_any_data(dtype):
    program = function(
        f'P: T.Buffer((2,), "{dtype}"), C: T.Buffer((1,), "int64")',
        "for k in range(P[0], P[0] + P[1]):\n    C[0] += 1",
    )
    ways, top = runners(program, in_tvm=False), np.iinfo(dtype).max
    assert_gives(ways, [np.array([top - 9, 4], dtype)], [4])
    assert_gives(ways, [np.array([top - 1, 4], dtype)], [0])


@pytest.mark.parametrize("step", [1, 2])
def test_a_loop_variable_is_exact_wherever_its_loop_starts(step):
    program = function(
        'P: T.Buffer((2,), "int32"), C: T.Buffer((7,), "int64")',
        f"for k in range(P[0], P[1], {step}):\n    C[k * 5 % 7] = k * 5",
    )
    expected = [0] * 7
    for k in range(10**9, 10**9 + 5, step):
        expected[k * 5 % 7] = wrap(k * 5)
    assert_gives(runners(program, in_tvm=False), [np.array([10**9, 10**9 + 5], "int32")], expected)


@pytest.mark.parametrize(("dtype", "step"), [("int64", 3), ("int64", -3), ("uint64", -3)])
def test_a_stepped_variable_is_exact_beyond_64_bits(dtype, step):
    program = function(
        f'P: T.Buffer((2,), "{dtype}"), C: T.Buffer((7,), "int64")',
        f"for k in range(P[0], P[1], {step}):\n    C[(k + k) % 7] += 1",
    )
    top = int(np.iinfo(dtype).max)
    bounds = [top - 8, top][:: 1 if step > 0 else -1]
    expected = np.bincount([2 * k % 7 for k in range(*bounds, step)], minlength=7).tolist()
    ways = runners(program, in_tvm=False)[:2]  # TVM has no type for these
    assert_gives(ways, [np.array(bounds, dtype)], expected)


def test_tvm_is_given_exact_indices_in_a_type_that_holds_them():
    program = function(
        'P: T.Buffer((2,), "int8"), C: T.Buffer((7,), "int64")',
        f"for k in range(P[0], P[1]):\n    C[k * {BIG} % 7] += 1",
    )
    expected = np.bincount([k * BIG % 7 for k in range(-100, 100)]).tolist()
    assert_gives(runners(program), [np.array([-100, 100], "int8")], expected)


def test_a_range_of_scalars_of_mixed_signedness():
    program = function(
        's: T.int32, t: T.uint32, C: T.Buffer((1,), "int64")',
        "for k in range(s, t):\n    C[0] += k",
    )
    assert_gives(runners(program), [-5, 3], [sum(range(-5, 3))])


def test_a_view_starts_once_and_adds_its_index_exactly():
    program = function(
        'P: T.Buffer((2,), "uint8"), A: T.Buffer((400,), "int64"), C: T.Buffer((1,), "int64")',
        """
        V = T.match_buffer(A[P[0] : P[0] + 128], (128,), "int64")
        P[0] = 0
        C[0] = V[P[1]]
        """,
    )
    assert_gives(runners(program), [np.array([200, 100], "uint8"), np.arange(400)], [300])


def test_a_views_start_is_an_index():
    program = function(
        'P: T.Buffer((1,), "int32"), A: T.Buffer((16,), "int64"), C: T.Buffer((4,), "int64")',
        f"""
        for i in range(4):
            V = T.match_buffer(A[P[0] + i * {BIG} // {BIG} : 16], (4,), "int64")
            C[i] = V[1]
        """,
    )
    assert_gives(runners(program), [np.array([5], "int32"), np.arange(16)], [6, 7, 8, 9])


@pytest.mark.parametrize(
    ("lines", "value"),
    [
        ([f"x = i * {BIG}", "T.where(x >= 0)", "C[i] = 1"], lambda i: int(wrap(i * BIG) >= 0)),
        (
            [f"x = i * {BIG}", "v = T.axis.opaque(7, x % 7)", "T.writes(C[x % 1 + i])", "C[i] = v"],
            lambda i: wrap(i * BIG) % 7,
        ),
        (
            [f"v = T.axis.opaque(4, i * {BIG})", f"x = v // {BIG} * {BIG}", "T.where(x < 0)"]
            + ["C[i] = x"],
            lambda i: min(wrap(i * BIG), 0),
        ),
        ([f"v = T.axis.opaque(4, i * {BIG})", "x = v", "C[i] = x"], lambda i: wrap(i * BIG)),
        ([f"v = T.axis.opaque(4, i * {BIG})", "C[i] = v"], lambda i: i * BIG),
    ],
)
def test_a_named_value_is_data_wherever_it_is_used(lines, value):
    body = "".join(f"\n        {line}" for line in lines)
    program = function(
        'C: T.Buffer((4,), "int64")', f'for i in range(4):\n    with T.block("b"):{body}'
    )
    assert_gives(runners(program, in_tvm=False), [], [value(i) for i in range(4)])


def test_a_named_value_that_cannot_wrap_leaves_the_nest_perfect():
    program = function(
        'C: T.Buffer((16,), "int32")',
        """
        for i, j in T.grid(4, 4):
            with T.block("b"):
                x = i * 4 + j
                v = T.axis.spatial(16, x)
                C[v] = x
        """,
    )
    assert re.search(r"T.grid\(4, 4\):\s+with .*\s+v = .*\(16, i \* 4 \+ j\)", program.script())


def test_a_header_cannot_use_what_its_block_has_changed():
    with pytest.raises(tirsched.ParseError, match="cannot use x, which reads C after"):
        function(
            'C: T.Buffer((1,), "int32")',
            'with T.block("b"):\n    C[0] = 1\n    x = C[0]\n    T.where(x > 0)',
        )


def test_a_tvm_loop_with_a_step_reads_its_start_once():
    @T.prim_func(s_tir=True)
    def f(P: T.Buffer((1,), "int32"), C: T.Buffer((8,), "int64")):
        for k in T.serial(P[0], 8, step=2):
            C[k] = T.int64(1)
            P[0] = 1

    assert_gives(runners(tirsched.from_tvm(f)), [np.zeros(1, "int32")], [1, 0] * 4)


def test_a_tvm_view_starts_where_data_says():
    @T.prim_func(s_tir=True)
    def f(P: T.Buffer((1,), "int32"), A: T.Buffer((8,), "int64"), C: T.Buffer((2,), "int64")):
        for i in range(2):
            with T.sblock("b"):
                vi = T.axis.spatial(2, i)
                V = T.match_buffer(A[P[0] : P[0] + 2], (2,), "int64", offset_factor=1)
                C[vi] = V[vi]

    assert_gives(runners(tirsched.from_tvm(f)), [np.array([3], "int32"), np.arange(8)], [3, 4])


def test_a_bare_float_in_a_comparison_is_typed_otherwise_than_in_tvm():
    """As docs/language.md says. The float16 nearest to 0.1 is less than the float32 nearest."""
    params = 'A: T.Buffer((1,), "float16"), C: T.Buffer((1,), "int64")'
    body = "C[0] = T.if_then_else(A[0] >= 0.1, T.int64(1), T.int64(2))"
    text = f"@T.prim_func(s_tir=True)\ndef f({params}):\n    {body}\n"
    inputs = [np.array([0.1], "float16")]
    assert_gives(runners(tirsched.parse(text)), inputs, [2])
    # In a new process, since loading Relax's parser changes how TVM's types the literal.
    code = "import sys, tvm; from tvm.script import tirx as T; "
    code += "print(tvm.script.from_source(sys.argv[1], {'T': T}))"
    typed = subprocess.check_output([sys.executable, "-c", code, text], text=True, timeout=300)
    assert_gives(runners(tirsched.from_tvm(tvm.script.from_source(typed, {"T": T}))), inputs, [1])
