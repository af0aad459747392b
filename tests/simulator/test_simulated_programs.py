"""Sequential programs: arithmetic, blocks, faults, arguments and limits."""

import textwrap

import ml_dtypes
import numpy as np
import pytest

import tirsched
from tirsched.errors import SimulationError
from tirsched.ir import Binary, Buffer, Const, For, Load, Program, Select, Store, Var
from tirsched.script import limits, parse
from tirsched.simulator import execute


def program(body, x="int32", y="int32", size=4):
    params = f'X: T.Buffer(({size},), "{x}"), Y: T.Buffer(({size},), "{y}")'
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return parse(f"@T.prim_func\ndef f({params}):\n{body}\n")


def run(body, values=(1, 2, 3, 4), x="int32", y="int32", **options):
    result = np.ones(len(values), y)
    execute(program(body, x, y, len(values)), np.array(values, x), result, **options)
    return result.tolist()


def fault(body, **options):
    with pytest.raises(SimulationError) as raised:
        run(body, **options)
    return raised.value


@pytest.mark.parametrize(
    ("value", "x", "y", "inputs", "expected"),
    [
        ("X[i] * X[i] // T.int8(3)", "int8", "int8", [20, -128], [-38, 0]),
        ("X[i] - T.uint8(2)", "uint8", "uint8", [1, 2], [255, 0]),
        ("X[i] + T.int64(1)", "int64", "int64", [2**63 - 1], [-(2**63)]),
        ("X[i] * X[i]", "uint64", "uint64", [2**64 - 1, 2**32 - 1], [1, (2**32 - 1) ** 2]),
        ("X[i] // 2 * 10 + X[i] % 2", "int32", "int32", [-3, 3], [-19, 11]),
        ("T.truncdiv(X[i], 2) * 10 + T.truncmod(X[i], 2)", "int32", "int32", [-3, 3], [-11, 11]),
        ("(X[i] << 30) >> 30", "int32", "int32", [1, 2], [1, -2]),
        ("~X[i]", "uint8", "uint8", [1], [254]),
        ("(i + 1) * 1500000000 // 2", "int32", "int32", [0, 0], [750000000, -647483648]),
        ("X[(i + 2) * 1500000000 // 1500000000 - 2]", "int32", "int32", [5, 6], [5, 6]),
        ('T.Cast("int8", X[i])', "int32", "int8", [200, -129], [-56, 127]),
        ('T.Cast("int32", X[i])', "float32", "int32", [1.9, -1.9], [1, -1]),
        ('T.Cast("float16", X[i])', "int32", "float16", [2049, 70000], [2048, np.inf]),
        ('T.Cast("float32", X[i] > 0)', "int32", "float32", [3, -3], [1, 0]),
        ("X[i] + T.float16(1) - X[i]", "float16", "float16", [2048, 4], [0, 1]),
        ("X[i] + T.bfloat16(1) - X[i]", "bfloat16", "bfloat16", [256, 4], [0, 1]),
        ("X[i] + T.float32(1) - X[i]", "float32", "float32", [2**24, 4], [0, 1]),
        ("T.float32(1) / X[i]", "float32", "float32", [0, 4], [np.inf, 0.25]),
        ("T.rsqrt(T.abs(X[i]))", "float16", "float16", [-4], [0.5]),
        ("T.pow(X[i], T.float64(3))", "float64", "float64", [-2], [-8]),
        ("not (X[i] > T.float32(0) and T.isfinite(X[i]))", "float32", "bool", [1, np.inf], [0, 1]),
        ("T.if_then_else(X[i] != 0, 6 // X[i], 9)", "int32", "int32", [0, 3], [9, 2]),
        ("T.if_then_else(i > 0 and X[i - 1] > 0, X[i - 1], 9)", "int32", "int32", [7, 8], [9, 7]),
    ],
)
def test_operations_round_and_wrap_to_their_type(value, x, y, inputs, expected):
    assert run(f"for i in range({len(inputs)}):\n    Y[i] = {value}", inputs, x, y) == expected


def test_init_runs_at_the_start_of_the_range_where_the_guard_holds():
    body = """
    for i, k in T.grid(3, 4):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            T.where(i != 1 or k > 0)
            with T.init():
                Y[vi] = 100
            Y[vi] = Y[vi] + X[vk]
    """
    assert run(body) == [110, 10, 110, 1]


@pytest.mark.parametrize(
    ("value", "cell"), [("X[i + 1]", 4), ("X[i - 1]", -1), ("T.Select(i > 0, X[i - 1], 0)", -1)]
)
def test_an_access_out_of_bounds_has_a_witness(value, cell):
    error = fault(f"for i in range(4):\n    Y[i] = {value}")
    witness = error.witness
    assert (witness.kind, witness.buffer, witness.cell) == ("bounds", "X", (cell,))
    assert (witness.iterations, witness.lines) == (({"i": max(cell - 1, 0)},), (4,))
    assert f"X[{cell}]" in str(error)


def test_each_dimension_has_its_own_bound():
    error = fault('U = T.alloc_buffer((3, 3), "int32")\nfor i in range(4):\n    U[0, i] = 1')
    assert error.witness.cell == (0, 3)


def test_division_by_zero_is_an_error():
    assert "division by zero" in str(fault("Y[0] = 1 // (X[0] - 1)"))


@pytest.mark.parametrize(
    "use",
    [
        "Y[0] = U[1] * 0",
        "Y[0] = X[U[1]]",
        "Y[U[1]] = 0",
        "if U[1] > 0:\n    Y[0] = 0",
        "for i in range(U[1]):\n    Y[0] = 0",
        "Y[0] = T.if_then_else(U[1] > 0, 1, 2)",
        'Y[0] = T.Cast("int32", T.bfloat16(2) * T.exp(T.Cast("bfloat16", U[1])))',
        "U[0] = T.max(U[1], 3)\nY[0] = U[0]",
    ],
)
def test_an_uninitialised_value_that_matters_is_traced_to_its_read(use):
    witness = fault(f'U = T.alloc_buffer((2,), "int32")\n{use}').witness
    assert (witness.kind, witness.buffer, witness.cell) == ("uninitialised", "U", (1,))


@pytest.mark.parametrize(
    "use", ["U[0] = 5 // U[1]", "Y[0] = U[1]\nY[0] = 1", "Y[0] = T.Select(X[0] > 0, 1, U[1])"]
)
def test_an_uninitialised_value_that_is_dropped_is_harmless(use):
    assert run(f'U = T.alloc_buffer((2,), "int32")\n{use}') == [1, 1, 1, 1]


@pytest.mark.parametrize("kind", ["parallel", "vectorized"])
@pytest.mark.parametrize(
    ("statement", "actions"),
    [
        ("Y[i + 1] = Y[i]", ["writes", "reads"]),
        ("Y[i] = Y[i + 1]", ["reads", "writes"]),
        ("Y[1] = 5", ["writes", "writes"]),
    ],
)
def test_iterations_of_a_marked_loop_race(kind, statement, actions):
    body = f"for i in T.{kind}(3):\n    {statement}"
    witness = fault(body).witness
    assert (witness.kind, witness.cell, witness.iterations) == ("race", (1,), ({"i": 0}, {"i": 1}))
    assert [event.action for event in witness.events] == actions
    assert run(body, check_races=False) == run(f"for i in range(3):\n    {statement}")


def test_runs_of_a_parallel_loop_follow_each_other():
    body = "for t in range(2):\n    for i in T.parallel(2):\n        Y[i + t] = Y[i + t] + X[0]"
    assert run(body) == [2, 3, 2, 1]


def test_scratch_is_private_to_the_iteration_that_allocates_it():
    body = """
    for i in T.parallel(4):
        with T.block("own"):
            U = T.alloc_buffer((1,), "int32")
            if i < {}:
                U[0] = X[i]
            Y[i] = U[0]
    """
    assert run(body.format(4)) == [1, 2, 3, 4]
    assert fault(body.format(3)).witness.iterations == ({"i": 3},)


def test_a_fault_leaves_the_arrays_alone():
    y = np.ones(4, np.int32)
    with pytest.raises(SimulationError):
        execute(program("for i in range(5):\n    Y[i] = 9"), y.copy(), y)
    assert y.tolist() == [1, 1, 1, 1]


WINDOWS = """
@T.prim_func
def f(x: T.handle, scale: T.bfloat16, y: T.handle):
    n = T.int32()
    X = T.match_buffer(x, (n * 2 + 3,), "bfloat16")
    Y = T.match_buffer(y, (n,), "bfloat16")
    for i in range(n):
        Y[i] = X[i * 3] * scale
"""


def test_sizes_come_from_the_arguments_and_are_in_the_witness():
    x, y = np.arange(13).astype(ml_dtypes.bfloat16), np.zeros(6, ml_dtypes.bfloat16)
    execute(parse(WINDOWS), x[:9], 0.5, y[::2])
    assert y.tolist() == [0, 0, 1.5, 0, 3, 0]
    execute(parse(WINDOWS), x[:3], 0.5, y[:0])
    with pytest.raises(ValueError, match=r"X must have shape \(9,\), not \(10,\)"):
        execute(parse(WINDOWS), x[:10], 0.5, y[:3])
    with pytest.raises(SimulationError) as raised:
        execute(parse(WINDOWS), np.ones(15, x.dtype), 0.5, y)
    assert raised.value.witness.sizes == {"n": 6}


GOOD = np.ones(4, np.int32)


@pytest.mark.parametrize(
    ("args", "kind", "message"),
    [
        ([GOOD], TypeError, "takes 2 arguments, not 1"),
        ([GOOD, [1, 2, 3, 4]], TypeError, "Y must be a NumPy array"),
        ([GOOD, np.ones(4)], TypeError, "Y must have dtype int32"),
        ([GOOD, np.ones((4, 1), np.int32)], ValueError, "Y must be 1-dimensional"),
        ([GOOD, np.broadcast_to(np.int32(1), 4)], ValueError, "read-only"),
        ([GOOD, np.lib.stride_tricks.as_strided(GOOD.copy(), (4,), (0,))], ValueError, "itself"),
        ([GOOD, GOOD[::-1]], ValueError, "overlaps X"),
    ],
)
def test_bad_arguments_are_named(args, kind, message):
    with pytest.raises(kind, match=message):
        execute(program("Y[0] = X[0]"), *args)


def run_ir(target, *body):
    y = np.ones(1, np.int32)
    execute(Program("f", (target,), body), y)
    return y[0]


CELL = Buffer("Y", (Const(1),), "int32")
FIRST = (Const(0),)


def test_loops_nest_deeper_than_pythons_do():
    loops = [Var("i") for _ in range(64)]
    body = Store(CELL, FIRST, Binary("+", Load(CELL, FIRST), Binary("*", loops[0], loops[-1])))
    for var in loops:
        body = For(var, Const(2), Const(2 if var in (loops[0], loops[-1]) else 1), (body,))
    assert run_ir(CELL, body) == 1 + 25


def test_expressions_nest_deeper_than_pythons_do():
    total = choice = Load(CELL, FIRST)
    for term in range(1000):
        total = Binary("+", total, Const(2))
        choice = Select(Binary("==", Load(CELL, FIRST), Const(term)), Const(term + 5), choice)
    assert run_ir(CELL, Store(CELL, FIRST, total)) == 2001
    assert run_ir(CELL, Store(CELL, FIRST, choice)) == 6


def test_programs_at_the_parsers_limits():
    count = limits.MAX_LOOP_NESTING
    loops = f"for {', '.join(f'i{n}' for n in range(count))} in T.grid({'1, ' * count}):"
    branches = "".join(f"    elif X[0] == {n + 2}:\n        Y[0] = 0\n" for n in range(120))
    total = " + ".join(["X[1]"] * 1900)
    first, last = "    if X[0] == 0:\n        Y[0] = 0\n", f"    else:\n        Y[0] = {total}"
    assert run(f"{loops}\n{first}{branches}{last}") == [3800, 1, 1, 1]


def test_names_stay_text():
    name = "v1'\"\n) {0} range"
    buffer, var = Buffer(name, (Const(1),), "int32"), Var(name)
    with pytest.raises(SimulationError) as raised:
        run_ir(buffer, For(var, Const(0), Const(2), (Store(buffer, (var,), var),), "parallel"))
    assert (raised.value.witness.buffer, raised.value.witness.iterations) == (name, ({name: 1},))


def test_a_placed_store_may_overwrite_its_own_index():
    text = """
@T.prim_func
def f(A: T.Buffer((4,), "int32")):
    A[A[0]] = 3
"""
    a = np.zeros(4, "int32")
    tirsched.simulate(tirsched.lower(tirsched.parse(text)), a)
    assert a.tolist() == [3, 0, 0, 0]
