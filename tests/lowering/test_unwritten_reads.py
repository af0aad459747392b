"""A dead read of unwritten scratch is harmless, though compilers take its value as undefined."""

from dataclasses import replace

import numpy as np
import pytest
from support.cuda_on_host import compile_for_host

import tirsched
from tirsched import ir, lowering
from tirsched.hardware.target import Target
from tirsched.intrinsics import family

TWO_STAGES = """
@T.prim_func
def f(a: T.handle, d: T.handle, c: T.handle):
    n = {n}
    A = T.match_buffer(a, (n,), "int32")
    D = T.match_buffer(d, (n,), "int32")
    C = T.match_buffer(c, (n,), "int32")
    for thread in range(1):
        B = T.alloc_buffer((n,), "int32", scope="{scope}")
        for i in range(n):
            with T.block("B"):
                vi = T.axis.remap("S", [i])
                B[vi] = A[vi] + 1
        for t, j in T.grid(n, n):
            with T.block("C"):
                vt, vj = T.axis.remap("SS", [t, j])
                C[vj] = {use}
"""
USES = {
    "T.if_then_else(B[vj] == 2, D[vj], 7)": [7, 101, 7],
    "D[vj] // B[vj]": [100, 50, 34],
}


def merged(use, n=3, scope="global"):
    """Early iterations use cells of B that later ones write, and are then overwritten."""
    sch = tirsched.Schedule(tirsched.parse(TWO_STAGES.format(n=n, scope=scope, use=use)))
    sch.merge(sch.get_loops("B")[-1], sch.get_loops("C")[-2])
    return sch


def result(kernel):
    c = np.full(3, -1, "int32")
    kernel(np.array([0, 1, 2], "int32"), np.array([100, 101, 102], "int32"), c)
    return c.tolist()


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("n", [3, "T.int32()"], ids=["stack", "heap"])
def test_on_the_cpu(use, n):
    assert result(tirsched.build(merged(use, n).program)) == USES[use]


@pytest.mark.parametrize("where", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("scope", ["local", "shared"])
def test_in_a_kernel(scope, where):
    use = next(iter(USES))
    sch = merged(use, scope=scope)
    sch.bind(sch.get_loops("B")[0], "blockIdx.x")
    kernel = tirsched.build(sch.program, "cuda")
    assert "B[cell] = 0" in kernel.program.script().replace(", T.offset(cell)", "")
    assert result(kernel if where == "cuda" else compile_for_host(kernel.program)) == USES[use]


def test_the_last_proof_refuses_such_a_read():
    placement = lowering.lower(merged(next(iter(USES))).program, Target.resolve("cpu"))
    assert not list(placement.faults())
    body = placement.program.body
    (fill,) = (s for s in ir.walk(*body) if isinstance(s, ir.For) and s.var.name == "cell")
    without = replace(placement.program, body=ir.replace_stmt(body, fill, ()))
    assert [f.kind for f in replace(placement, program=without).faults()] == ["uninitialised"]


def test_scratch_that_is_always_written_first_is_not_cleared():
    program = tirsched.parse(TWO_STAGES.format(n=3, scope="global", use="B[vj] + D[vj]"))
    assert "cell" not in tirsched.lower(program).script()


HALF_FILLED = """
@T.prim_func
def f(Y: T.Buffer(({m}, {n}))):
    for block in T.thread_binding(1, thread="blockIdx.x"):
        G = T.alloc_buffer((2, {m}, {n}), scope="warp")
        for t in range(2):
            if t == 1:
                for i, j in T.grid({m}, {n}):
                    with T.block("G"):
                        vi, vj = T.axis.remap("SS", [i, j])
                        G[1, vi, vj] = T.float32(0)
            for i, j in T.grid({m}, {n}):
                with T.block("Y"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    Y[vi, vj] = T.if_then_else(G[t, vi, vj] == 0, T.float32(3), T.float32(4))
"""


def test_in_a_fragment():
    cores = family("mma")
    m, n, _ = cores.shape
    sch = tirsched.Schedule(tirsched.parse(HALF_FILLED.format(m=m, n=n)))
    sch.tensorize(sch.get_loops("G")[-2], cores.fill)
    placed = tirsched.lower(sch.program, "cuda")
    assert any(isinstance(s, ir.For) and s.var.name == "cell" for s in ir.walk(*placed.body))
    y = np.zeros((m, n), "float32")
    tirsched.simulate(placed, y)
    assert (y == 3).all()


def test_simulating_a_schedule_still_finds_a_read_that_matters():
    text = TWO_STAGES.format(n=3, scope="local", use="B[vj] + D[vj]")
    sch = tirsched.Schedule(tirsched.parse(text.replace("i in range(n)", "i in range(n - 1)")))
    sch.bind(sch.get_loops("B")[0], "blockIdx.x")
    with pytest.raises(tirsched.SimulationError, match="uninitialised"):
        result(lambda *arrays: tirsched.simulate(sch.program, *arrays))


@pytest.mark.parametrize("guard", ["i * i < 64", "A[i] < 8"])
def test_scratch_under_a_guard_that_is_not_affine(guard):
    text = f"""
@T.prim_func
def f(A: T.Buffer((16,), "int32"), C: T.Buffer((8,), "int32")):
    U = T.alloc_buffer((8,), "int32")
    for i in range(16):
        if {guard}:
            U[i] = A[i] + 1
    for i in range(8):
        C[i] = U[i]
"""
    c = np.zeros(8, "int32")
    tirsched.build(tirsched.parse(text))(np.arange(16, dtype="int32"), c)
    assert c.tolist() == list(range(1, 9))


def test_scratch_whose_size_and_use_come_from_data():
    text = """
@T.prim_func
def f(L: T.Buffer((3,), "int32"), A: T.Buffer((3, 4), "int32"), C: T.Buffer((3,), "int32")):
    for b in range(3):
        if A[L[b], 0] > 0:
            if b > 0:
                S = T.alloc_buffer((4,), "int32")
                for i in range(L[b]):
                    S[i] = A[b, i]
                for i in range(L[b]):
                    C[b] = C[b] + S[L[b] - 1 - i]
"""
    c = np.zeros(3, "int32")
    a = np.arange(12, dtype="int32").reshape(3, 4)
    tirsched.build(tirsched.parse(text))(np.array([1, 2, 1], "int32"), a, c)
    assert c.tolist() == [0, 9, 8]
