"""Intrinsic calls: a warp's collectives, and the array form of an accumulation."""

from dataclasses import replace

import numpy as np
import pytest

from tirsched.errors import SimulationError
from tirsched.hardware.expansion import expand
from tirsched.intrinsics import Intrinsic
from tirsched.ir import (
    Allocate,
    Barrier,
    Binary,
    Buffer,
    Const,
    For,
    If,
    IntrinsicCall,
    Launch,
    LaunchAxis,
    Load,
    Program,
    Store,
    Tile,
    Var,
    index_op,
)
from tirsched.simulator import execute
from tirsched.simulator.accumulation import find_accumulation
from tirsched.simulator.arithmetic import numpy_type

FILL, STORE = "wmma_fill_16x16x16_f32", "wmma_store_16x16x16_f32_global"
LOAD_A, LOAD_B = "wmma_load_16x16x16_f16_a_shared", "wmma_load_16x16x16_f16_b_shared"
MULTIPLY = "wmma_sync_16x16x16_f16f16f32"
BY, BX, WARP, LANE = Var("by"), Var("bx"), Var("warp"), Var("lane")


def buffer(name, shape, dtype, scope="global"):
    return Buffer(name, tuple(map(Const, shape)), dtype, scope)


def scaled(var, factor, plus=0):
    return index_op("+", index_op("*", var, factor), plus)


def tile(target, row=0, column=0):
    return Tile(target, (index_op("+", row, 0), index_op("+", column, 0)), (0, 1))


def call(name, *tiles):
    return IntrinsicCall(name, tiles)


def launch(body, blocks=(1, 1), warps=1, lanes=32):
    axes = zip((BY, BX, WARP, LANE), ("blockIdx.y", "blockIdx.x", "threadIdx.y", "threadIdx.x"))
    extents = map(Const, (*blocks, warps, lanes))
    return Launch(tuple(LaunchAxis(*axis, extent) for axis, extent in zip(axes, extents)), body)


ACCUMULATOR = buffer("Cf", (16, 16), "float32", "wmma.accumulator")


def matmul(m, n, k, after_copy="block", after_use="block", fills=True):
    """Each thread block of four warps makes a 32 by 32 tile."""
    a, b = buffer("A", (m, k), "float16"), buffer("B", (k, n), "float16")
    c = buffer("C", (m, n), "float32")
    a_tile, b_tile = (buffer(*x, "float16", "shared") for x in (("As", (32, 16)), ("Bs", (16, 32))))
    a_held, b_held = (buffer(f"{x}f", (16, 16), "float16", f"wmma.matrix_{x}") for x in "ab")
    step, turn = Var("step"), Var("turn")
    inner = scaled(WARP, 4, turn)
    copies = (
        Store(a_tile, (LANE, inner), Load(a, (scaled(BY, 32, LANE), scaled(step, 16, inner)))),
        Store(b_tile, (inner, LANE), Load(b, (scaled(step, 16, inner), scaled(BX, 32, LANE)))),
    )
    row, column = scaled(index_op("//", WARP, 2), 16), scaled(index_op("%", WARP, 2), 16)
    each_step = (
        For(turn, Const(0), Const(4), copies),
        Barrier(after_copy),
        call(LOAD_A, tile(a_tile, row), tile(a_held)),
        call(LOAD_B, tile(b_tile, 0, column), tile(b_held)),
        call(MULTIPLY, tile(a_held), tile(b_held), tile(ACCUMULATOR)),
        Barrier(after_use),
    )
    body = (
        *map(Allocate, (a_tile, b_tile, a_held, b_held, ACCUMULATOR)),
        *[call(FILL, tile(ACCUMULATOR))] * fills,
        For(step, Const(0), Const(k // 16), each_step),
        call(STORE, tile(ACCUMULATOR), tile(c, scaled(BY, 32, row), scaled(BX, 32, column))),
    )
    return Program("matmul", (a, b, c), (launch(body, (m // 32, n // 32), warps=4),))


def random_arrays(program):
    rng = np.random.default_rng(0)
    return [
        (rng.normal(size=[n.value for n in x.shape]) * 20).astype(numpy_type(x.dtype))
        for x in program.params
    ]


def fault(program):
    with pytest.raises(SimulationError) as raised:
        execute(program, *random_arrays(program))
    return raised.value


def test_a_tensor_core_matmul():
    program = matmul(128, 128, 64)
    a, b, c = random_arrays(program)
    execute(program, a, b, c)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64), atol=0.02)


@pytest.mark.parametrize("weakened", ["after_copy", "after_use"])
def test_a_collective_races_with_other_warps(weakened):
    witness = fault(matmul(32, 32, 32, **{weakened: "warp"})).witness
    assert (witness.kind, witness.buffer) in (("race", "As"), ("race", "Bs"))


def test_a_fragment_starts_uninitialised():
    witness = fault(matmul(32, 32, 16, fills=False)).witness
    assert (witness.kind, witness.buffer, witness.cell) == ("uninitialised", "Cf", (0, 0))


OUT = buffer("Y", (64, 16), "float32")
CLEAR = call(FILL, tile(ACCUMULATOR))


def kernel(*body, **shape):
    return Program("f", (OUT,), (launch((Allocate(ACCUMULATOR), *body), **shape),))


def store_at(row):
    return call(STORE, tile(ACCUMULATOR), tile(OUT, row))


def test_a_fragment_belongs_to_its_warp():
    first_warp = If(Binary("==", WARP, Const(0)), (CLEAR,))
    witness = fault(kernel(first_warp, Barrier(), store_at(scaled(WARP, 16)), warps=2)).witness
    assert (witness.kind, witness.events[0].thread["threadIdx.y"]) == ("uninitialised", 1)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (kernel(CLEAR, lanes=4), "only 4 of the 32 threads"),
        (kernel(If(Binary("<", LANE, Const(31)), (CLEAR,))), "only 31 of the 32 threads"),
        (kernel(CLEAR, store_at(scaled(index_op("//", LANE, 16), 16))), "different tiles"),
        (kernel(CLEAR, store_at(56)), r"Y[64, 0] is out of bounds"),
        (kernel(CLEAR, store_at(0), warps=2), "race on Y[0, 0]"),
        (kernel(Store(ACCUMULATOR, (WARP, WARP), Const(0.0, "float32"))), "only a collective"),
    ],
)
def test_misuse_of_a_collective(program, message):
    assert message in str(fault(program))


def test_any_lane_may_make_a_collectives_store():
    cell = (Const(0), Const(0))
    overwrite = If(Binary("==", LANE, Const(0)), (Store(OUT, cell, Const(1.0, "float32")),))
    assert fault(kernel(CLEAR, store_at(0), overwrite)).witness.kind == "race"
    y = np.full((64, 16), 7, np.float32)
    execute(kernel(CLEAR, store_at(0), Barrier("warp"), overwrite), y)
    assert (y[0, 0], y[15, 15], y[16, 0]) == (1, 0, 7)


PRODUCT = 'C[i, j] = C[i, j] + T.Cast("{wide}", A[i, k]) * T.Cast("{wide}", B[k, j])'


@pytest.mark.parametrize(
    ("statement", "narrow", "wide", "on_arrays"),
    [
        (PRODUCT, "float16", "float32", True),
        (PRODUCT, "float32", "float16", True),
        (PRODUCT, "bfloat16", "bfloat16", True),
        (PRODUCT, "int8", "int32", True),
        (PRODUCT, "int32", "int8", True),
        (PRODUCT, "int8", "uint64", True),
        (
            "C[j, 0] = C[j, 0] * 3 - A[3 - i, k] * B[k, 1 - j // 2] + B[j, i]",
            "int32",
            "int32",
            True,
        ),
        ("C[(i + j) // 2, k] = C[(i + j) // 2, k] * A[i, k] + B[k, j]", "int32", "int32", False),
        ("C[i, j] = A[j, k] * B[k, i]", "int32", "int32", True),
        ('C[j, i] = T.Cast("{wide}", A[i, k] + B[j, k])', "float32", "float16", True),
        ("C[i, j] = C[j, i] + A[i, k] * B[k, j]", "int32", "int32", False),
        ("C[i, j] = T.max(C[i, j], A[i, k] + B[k, j])", "int32", "int32", False),
    ],
)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_call_does_what_its_expansion_does(statement, narrow, wide, on_arrays, in_place):
    columns = 1 if "C[j, 0]" in statement else 4
    meaning = f"""
@T.prim_func
def f(A: T.Buffer((4, 4), "{narrow}"), B: T.Buffer((4, 4), "{narrow}"),
      C: T.Buffer((4, {columns}), "{wide}")):
    for k, i, j in T.grid(4, 4, 4):
        {statement.format(wide=wide)}
"""
    name = Intrinsic("simulated_update", meaning).register().name
    x, y = buffer("X", (9, 6), narrow), buffer("Y", (7, 6), wide)
    second = y if in_place and narrow == wide else x
    stmt = call(name, replace(tile(x, 5, 1), dims=(1, 0)), tile(second, 1, 2), tile(y, 2, 1))
    program = Program("f", (x, y), (stmt,))
    expected, actual = random_arrays(program), random_arrays(program)
    execute(replace(program, body=expand(stmt)), *expected)
    execute(program, *actual)
    assert actual[1].tobytes() == expected[1].tobytes()
    assert second is y or (find_accumulation(expand(stmt)) is not None) == on_arrays
