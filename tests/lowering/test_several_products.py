"""Loops with several products: their waits, their rings, and blocks that run an iteration late."""

import re
from dataclasses import replace
from functools import cache, partial
from itertools import groupby

import numpy as np
import pytest

import tirsched
from tirsched import IllegalSchedule, ScheduleError, ir, lowering
from tirsched.codegen import compile_placed
from tirsched.hardware.target import Target
from tirsched.intrinsics import family
from tirsched.simulator import execute

HOPPER, CDNA3 = Target("cuda", "sm_90a"), Target("rocm", "gfx942")
TILES = 4

# Tile `b` of the rows meets some tiles of the keys: O = relu(Q K^T) V.
CHAIN = """
@T.prim_func
def chain(
    Q: T.Buffer((4 * {rows}, 16), "float16"),
    K: T.Buffer((64, 16), "float16"),
    V: T.Buffer((64, 16), "float16"),
    O: T.Buffer((4 * {rows}, 16), "float32"),
):
    S = T.alloc_buffer((4, 4, {rows}, 16), "float32")
    X = T.alloc_buffer((4, 4, {rows}, 16), "float32")
    P = T.alloc_buffer((4, 4, {rows}, 16), "float16")
    A = T.alloc_buffer((4, {rows}, 16), "float32")
    for b in range(4):
        for i, d in T.grid({rows}, 16):
            with T.block("zero"):
                vb, vi, vd = T.axis.remap("SSS", [b, i, d])
                A[vb, vi, vd] = T.float32(0)
        for t in range({span}):
            for i, j, d in T.grid({rows}, 16, 16):
                with T.block("S"):
                    vb, vt, vi, vj, vd = T.axis.remap("SSSSR", [b, t, i, j, d])
                    with T.init():
                        S[vb, vt, vi, vj] = T.float32(0)
                    S[vb, vt, vi, vj] += (
                        T.Cast("float32", Q[vb * {rows} + vi, vd])
                        * T.Cast("float32", K[vt * 16 + vj, vd])
                    )
            for i, j in T.grid({rows}, 16):
                with T.block("X"):
                    vb, vt, vi, vj = T.axis.remap("SSSS", [b, t, i, j])
                    X[vb, vt, vi, vj] = T.max(S[vb, vt, vi, vj], T.float32(0))
            for i, j in T.grid({rows}, 16):
                with T.block("P"):
                    vb, vt, vi, vj = T.axis.remap("SSSS", [b, t, i, j])
                    P[vb, vt, vi, vj] = T.Cast("float16", X[vb, vt, vi, vj])
            for i, d, j in T.grid({rows}, 16, 16):
                with T.block("A"):
                    vb, vt, vi, vd, vj = T.axis.remap("SRSSR", [b, t, i, d, j])
                    A[vb, vi, vd] += (
                        T.Cast("float32", P[vb, vt, vi, vj])
                        * T.Cast("float32", V[vt * 16 + vj, vd])
                    )
        for i, d in T.grid({rows}, 16):
            with T.block("O"):
                vb, vi, vd = T.axis.remap("SSS", [b, i, d])
                O[vb * {rows} + vi, vd] = A[vb, vi, vd]
"""
SPANS = {
    "all": ("4", lambda b: range(4)),
    "one": ("1", lambda b: range(1)),
    "below": ("b", range),  # none, one, two, ...
    "band": ("T.max(b - 2, 0), T.min(b + 1, 3)", lambda b: range(max(b - 2, 0), min(b + 1, 3))),
}


def chain(using="wgmma", copy="tma", span="all", stages=2, late=(), producer=True, turns=0):
    rows = 64 if using == "wgmma" else 16
    sch = tirsched.Schedule(tirsched.parse(CHAIN.format(rows=rows, span=SPANS[span][0])))
    b, t = sch.get_loops("S")[:2]
    sch.in_registers("zero", "S", "X", "P")
    for block, name, loop in ("S", "Q", b), ("S", "K", t), ("A", "V", t):
        sch.fetch(block, name, loop, copy, family=using)
    for block in "SA":
        swapped = family("mfma", transpose_b=block == "S", swapped=True, load_scope="shared.dyn")
        sch.multiply(block, swapped if using == "mfma" else using)
    sch.pipeline(t, stages)
    if copy == "tma" and producer:
        sch.specialize(t)
    for block in late:
        sch.delay(block, t)
    if turns:
        sch.pipeline(sch.persist(b, 1)[1], turns)
    else:
        sch.bind(b, "blockIdx.x")
    return sch.program


KERNELS = {
    "plain": {},
    "three stages": {"stages": 3, "span": "below"},
    "delayed, one tile": {"late": "A", "span": "one"},
    "delayed, persistent": {"late": "A", "span": "band", "turns": 2},
    "delayed, no producer": {"late": "A", "span": "below", "producer": False},
    "two copies": {"late": "XPA", "span": "below"},
    "delayed, cp.async": {"late": "A", "span": "below", "copy": "cp.async", "stages": 3},
    "mma, delayed": {"using": "mma", "copy": "cp.async", "span": "below", "late": "A"},
    "mfma": {"using": "mfma", "copy": "vectors", "span": "band"},
}


@cache
def placement_of(name):
    return lowering.lower(chain(**KERNELS[name]), CDNA3 if "mfma" in name else HOPPER)


def assert_right(run, name):
    """Small integers, so that every sum is exact."""
    rng, options = np.random.default_rng(0), KERNELS[name]
    rows = 16 if "using" in options else 64
    q, k, v = (rng.integers(-1, 2, (TILES, n, 16)) for n in (rows, 16, 16))
    out = np.ones((TILES * rows, 16), "float32")
    run(*(x.reshape(-1, 16).astype("float16") for x in (q, k, v)), out)
    expected = np.zeros((TILES, rows, 16))
    for b in range(TILES):
        for t in SPANS[options.get("span", "all")][1](b):
            expected[b] += np.maximum(q[b] @ k[t].T, 0) @ v[t]
    np.testing.assert_array_equal(out, expected.reshape(-1, 16))


@pytest.mark.parametrize("name", KERNELS)
def test_a_chain_of_products_is_proved(name):
    assert [fault.summary for fault in placement_of(name).faults() if fault.is_fatal] == []


@pytest.mark.parametrize("name", ["two copies", "mma, delayed", "mfma"])
def test_a_chain_of_products_is_right(name):
    assert_right(partial(execute, placement_of(name).program), name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in KERNELS if "mfma" not in name])
def test_a_chain_of_products_is_right_on_a_gpu(name):
    assert_right(tirsched.build(chain(**KERNELS[name]), "cuda"), name)


def outline(body):
    """What the consumers do, in order: their waits and hand-offs, and which buffers they write."""

    def words(stmt):
        match stmt:
            case ir.Handoff(action="receive" | "release"):
                return [f"{stmt.action} {stmt.ring.name[0]}"]
            case ir.Wait():
                return [f"wait {stmt.pending}"]
            case ir.Commit() | ir.Barrier():
                return [type(stmt).__name__.lower()]
        return [b.name for b in ir.own_writes(stmt) if b.name in {*"SXPAOGU"}]

    return ", ".join(word for word, _ in groupby(w for s in ir.walk(*body) for w in words(s)))


def loop_of(program, name="t"):
    (loop,) = (s for s in ir.walk(*program.body) if isinstance(s, ir.For) and s.var.name == name)
    return loop


@pytest.mark.parametrize(
    "name, expected",
    [
        (
            "plain",
            "receive K, S, commit, wait 0, release K, X, P, "
            "receive V, A, commit, wait 0, release V",
        ),
        (  # the second product runs on into the next iteration
            "three stages",
            "receive K, S, commit, wait 0, release V, release K, X, P, receive V, A, commit",
        ),
        (
            "delayed, persistent",
            "receive K, S, commit, receive V, A, commit, "
            "wait 1, release K, X, wait 0, release V, P",
        ),
    ],
)
def test_a_wait_stands_before_the_first_conflict_and_releases_follow_it(name, expected):
    assert outline(loop_of(placement_of(name).program).body) == expected


def test_only_a_wait_that_follows_arithmetic_is_held_in_place():
    source = compile_placed(placement_of("delayed, persistent").program, HOPPER).source
    calls = re.findall(r"tirsched_(scheduling_barrier|mma_wait_\d)\(\);", source)
    assert calls == ["mma_wait_0", "mma_wait_1", "scheduling_barrier", "mma_wait_0", "mma_wait_0"]


def test_a_load_outside_the_loop_is_released_before_the_last_product_and_may_have_stages():
    program = placement_of("delayed, persistent").program
    assert outline(program.body).endswith("release Q, receive V, A, commit, wait 0, release V, O")
    (launch,) = program.body
    assert {ring.name[0]: ring.slots for ring, _ in launch.rings} == {"Q": 2, "K": 2, "V": 2}


@pytest.mark.parametrize("name", ["mma, delayed", "mfma"])
def test_two_fetches_and_two_products_share_one_barrier(name):
    assert outline(loop_of(placement_of(name).program).body).count("barrier") == 1


def test_without_any_one_wait_or_hand_off_the_kernel_is_refused():
    placement = placement_of("delayed, persistent")
    body = placement.program.body
    for piece in (s for s in ir.walk(*body) if isinstance(s, ir.Commit | ir.Wait | ir.Handoff)):
        changes = [()]
        if isinstance(piece, ir.Wait):
            changes.append(replace(piece, pending=piece.pending + 1))
        for change in changes:
            broken = replace(placement.program, body=ir.replace_stmt(body, piece, change))
            faults = (f for f in replace(placement, program=broken).faults() if f.is_fatal)
            fault = next(faults, None)
            assert fault, f"{piece} is not needed"
            assert fault.severity == "error" and fault.kind in ("race", "asynchrony")


GATED = """
@T.prim_func
def gated(X: T.Buffer((64, 64), "float16"), WG: T.Buffer((16, 64), "float16"),
          WU: T.Buffer((16, 64), "float16"), O: T.Buffer((64, 16), "float32")):
    G = T.alloc_buffer((64, 16), "float32")
    U = T.alloc_buffer((64, 16), "float32")
    for b in T.thread_binding(1, thread="blockIdx.x"):
        for t in range(4):
            {G}
            {U}
        for i, j in T.grid(64, 16):
            with T.block("O"):
                vi, vj = T.axis.remap("SS", [i, j])
                O[vi, vj] = G[vi, vj] * U[vi, vj]
"""
PRODUCT = """for i, j, k in T.grid(64, 16, 16):
                with T.block("{0}"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    vk = T.axis.reduce(64, t * 16 + k)
                    with T.init():
                        {0}[vi, vj] = T.float32(0)
                    {0}[vi, vj] += T.Cast("float32", X[vi, vk]) * T.Cast("float32", W{0}[vj, vk])
"""


def test_products_that_nothing_else_touches_run_on_into_the_next_iteration_together():
    text = GATED.format(G=PRODUCT.format("G"), U=PRODUCT.format("U"))
    sch = tirsched.Schedule(tirsched.parse(text))
    t = sch.get_loops("G")[1]
    for blocks, name in (["G", "U"], "X"), ("G", "WG"), ("U", "WU"):
        sch.fetch(blocks, name, t, family="wgmma")
    for block in "GU":
        sch.multiply(block, "wgmma")
    sch.pipeline(t, 3)
    sch.specialize(t)
    placed = lowering.place(sch.program, HOPPER)
    assert outline(loop_of(placed).body) == "receive X, G, U, commit, wait 1, release X"


# B passes from one block to the next, and R from one iteration to the next.
RUNNING = """
@T.prim_func
def running(X: T.Buffer(("n",), "int32"), Y: T.Buffer(("n",), "int32"),
            R: T.Buffer((1,), "int32")):
    B = T.alloc_buffer((n,), "int32")
    C = T.alloc_buffer((n,), "int32")
    for t in range(2, n):
        with T.block("B"):
            v = T.axis.spatial(n, t)
            B[v] = X[v] * 3 + R[0]
        with T.block("C"):
            v = T.axis.spatial(n, t)
            C[v] = B[v] - X[v - 2]
        with T.block("R"):
            v = T.axis.opaque(n, t)
            R[0] = C[v] % 7
        with T.block("Y"):
            v = T.axis.spatial(n, t)
            Y[v] = R[0] + B[v]
"""


def running(late):
    sch = tirsched.Schedule(tirsched.parse(RUNNING))
    (t,) = sch.get_loops("B")
    for block in late:
        sch.delay(block, t)
    return sch


@pytest.mark.parametrize("late", ["Y", "RY", "CRY"])
def test_a_delay_keeps_the_result_at_every_trip_count(late):
    placed = lowering.place(running(late).program, None)
    for n in range(1, 7):
        x = np.random.default_rng(n).integers(0, 99, n).astype("int32")
        y, r = np.zeros(n, "int32"), np.array([5], "int32")
        execute(placed, x, y, r)
        expected, carried = np.zeros(n, "int32"), 5
        for t in range(2, n):
            b = x[t] * 3 + carried
            carried = (b - x[t - 2]) % 7
            expected[t] = carried + b
        assert (y.tolist(), r[0]) == (expected.tolist(), carried)


def test_a_block_cannot_be_delayed_past_one_that_needs_it():
    with pytest.raises(ScheduleError, match="writes C, which the same iteration of loop t then"):
        lowering.place(running("C").program, None)
    with pytest.raises(IllegalSchedule) as refusal:
        lowering.place(running("R").program, None)
    assert refusal.value.witness.buffer == "R"


def test_a_delay_survives_printing_and_a_trace():
    sch, again = running("Y"), running("")
    assert tirsched.parse(sch.program.script()) == sch.program != again.program
    type(sch.trace).from_json(sch.trace.to_json()).apply_to_schedule(again)
    assert again.program == sch.program


@pytest.mark.parametrize(
    "block, loop, cause",
    [
        ("O", 1, "is not inside loop t"),
        ("S", 2, "holds only the nest"),
        ("A", 1, "delayed already"),
        ("O", 0, "its iterations have no order"),
    ],
)
def test_a_delay_that_cannot_apply_says_why(block, loop, cause):
    sch = tirsched.Schedule(tirsched.parse(CHAIN.format(rows=16, span=4)))
    loops = sch.get_loops("S")
    sch.delay("A", loops[1])
    sch.bind(loops[0], "blockIdx.x")
    with pytest.raises(ScheduleError, match=cause):
        sch.delay(block, loops[loop])
