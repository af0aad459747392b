"""An intrinsic's scalars match what its nest leaves unchanged, and reach its source."""

from dataclasses import replace

import numpy as np
import pytest
from support.cuda_on_host import compile_for_host
from support.hopper import HOPPER

import tirsched
from tirsched import ir
from tirsched.checker import with_reference
from tirsched.checker.placed import placed_faults
from tirsched.diagnostics import explained
from tirsched.intrinsics import Intrinsic, Operand
from tirsched.simulator import execute

MEANING = """
@T.prim_func
def f(a: T.float32, X: T.Buffer((64,)), n: T.int8, Y: T.Buffer((64,))):
    for i in range(64):
        Y[i] = a * X[i] + T.Cast("float32", n) * a
"""
FOR_CPU = """
void scaled(float a, const float *x, int n, float *y) {
  for (int i = 0; i < 64; ++i) y[i] = a * x[i] + n * a;
}
"""
FOR_A_WARP = """
__device__ __forceinline__ void scaled_by_lanes(float a, const float *x, int n, float *y) {
  for (int i = threadIdx.x % 32; i < 64; i += 32) y[i] = a * x[i] + n * a;
}
"""
Intrinsic("scaled", MEANING, implementation={"cpu": FOR_CPU}).register()
Intrinsic("scaled_plainly", MEANING).register()
Intrinsic("scaled_by_lanes", MEANING, lanes=32, implementation={"cuda": FOR_A_WARP}).register()
for name, order in (("scaled_in_registers", 1), ("scaled_irregularly", -1)):
    table = [(lane * 2, lane * 2 + 1)[::order] for lane in range(32)]
    held = Operand(scope="warp", layout=lambda lane, e, table=table: (table[lane][e],))
    Intrinsic(name, MEANING, lanes=32, operands={"Y": held}).register()
    copy = "@T.prim_func\ndef f(X: T.Buffer((64,)), Y: T.Buffer((64,))):\n"
    copy += "    for i in range(64):\n        Y[i] = X[i]\n"
    Intrinsic(f"{name}_store", copy, lanes=32, operands={"X": held}).register()


def tensorized(name, a, other=None, on_gpu=False):
    b = other or a
    sch = tirsched.Schedule(
        tirsched.parse(f"""
@T.prim_func
def f(X: T.Buffer((4, 64)), W: T.Buffer((4,)), Y: T.Buffer((4, 64)), s: T.float32):
    for i, j in T.grid(4, 64):
        with T.block("Y"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = X[vi, vj] * ({a}) + T.Cast("float32", T.Cast("int8", vi * 70)) * ({b})
""")
    )
    i, j = sch.get_loops("Y")
    if on_gpu:
        sch.bind(i, "threadIdx.y")
    if name in ("scaled_in_registers", "scaled_irregularly"):
        store = sch.cache_write("Y", 0, "warp")
        sch.reverse_compute_at(store, i)
        sch.tensorize(sch.get_loops(store)[-1], f"{name}_store")
    sch.tensorize(j, name)
    return sch.program


def assert_scales(run, factor):
    x, w = np.arange(256, dtype="float32").reshape(4, 64), np.array([2, -3, 5, 7], "float32")
    y, a = np.zeros_like(x), np.reshape(factor(w, 1.5), (-1, 1))
    run(x, w, y, 1.5)
    np.testing.assert_array_equal(y, x * a + np.array([[0], [70], [-116], [-46]]) * a)


@pytest.mark.parametrize(
    ("name", "a", "factor"),
    [
        ("scaled", "T.float32(3)", lambda w, s: 3),
        ("scaled", "s + W[3 - vi]", lambda w, s: s + w[::-1]),
        ("scaled_plainly", "W[vi + vj // 64]", lambda w, s: w),
    ],
)
def test_a_scalar_matches_an_invariant_expression(name, a, factor):
    program = tensorized(name, a)
    assert_scales(tirsched.build(program), factor)
    assert_scales(lambda *args: tirsched.simulate(program, *args), factor)


@pytest.mark.parametrize("name", ["scaled_by_lanes", "scaled_in_registers", "scaled_irregularly"])
def test_a_collective_takes_scalars(name):
    placed = tirsched.lower(tensorized(name, "s * W[vi]", on_gpu=True), "cuda", arch="sm_80")
    assert_scales(lambda *args: execute(placed, *args), lambda w, s: s * w)
    assert_scales(compile_for_host(placed), lambda w, s: s * w)


@pytest.mark.parametrize(
    ("a", "other", "words"),
    [
        ("W[vj // 16]", None, "which they change, where the intrinsic has the scalar a"),
        ("Y[0, 0]", None, "which they change"),
        ("s", "W[vi]", "both s and W"),
    ],
)
def test_a_scalar_matches_nothing_else(a, other, words):
    with pytest.raises(tirsched.ScheduleError, match=words):
        tensorized("scaled", a, other)


def with_factor(placed, change):
    def visit(stmt):
        if not isinstance(stmt, ir.IntrinsicCall):
            return stmt
        return replace(stmt, scalars=(change(stmt.scalars[0]), stmt.scalars[1]))

    return replace(placed, body=ir.map_stmts(placed.body, visit))


def test_the_last_proof_checks_a_scalar():
    program = with_reference(tensorized("scaled_by_lanes", "W[vi]", on_gpu=True))
    placed = tirsched.lower(program, "cuda", arch="sm_90a")
    (launch,) = placed.body
    lane = next(axis.var for axis in launch.axes if axis.thread == "threadIdx.x")

    def faults(broken):
        found = (explained(fault, broken) for fault in placed_faults(program, broken, HOPPER))
        return [(fault.kind, fault.severity) for fault in found]

    assert faults(with_factor(placed, lambda _: ir.Const(2.0, "float32")))[0] == (
        "dependence",
        "error",
    )
    # The first lane's value is still the right one.
    varying = with_factor(
        placed,
        lambda a: ir.Load(a.buffer, (ir.index_op("%", ir.index_op("+", *a.indices, lane), 4),)),
    )
    assert ("contract", "error") in faults(varying)
    with pytest.raises(tirsched.SimulationError, match="different tiles or scalars"):
        assert_scales(lambda *args: execute(varying, *args), lambda w, s: w)
