"""The forms of wgmma beyond an accumulating product of two tiles in shared memory."""

import re
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support.hopper import (
    HOPPER,
    Index,
    buffer,
    call,
    compiled,
    launch,
    load,
    loop,
    random_arrays,
    store,
    tile,
    when,
)

import tirsched
from tirsched import ir
from tirsched.analysis import model_of
from tirsched.checker import with_reference
from tirsched.checker.hazards import race_faults
from tirsched.checker.placed import placed_faults
from tirsched.diagnostics import explained
from tirsched.intrinsics import family
from tirsched.simulator import execute


def product(
    n,
    k,
    *,
    transpose_a=False,
    transpose_b=False,
    a_in_registers=True,
    tiles=1,
    unrolled=False,
    plain_fill=False,
):
    """C = A @ B by one warpgroup, from 64 terms at a time in shared memory."""
    flip_a, flip_b = (-1 if flip else 1 for flip in (transpose_a, transpose_b))
    a, b = ", ".join(("vi", "vk")[::flip_a]), ", ".join(("vk", "vj")[::flip_b])
    sch = tirsched.Schedule(
        tirsched.parse(f"""
@T.prim_func
def f(
    A: T.Buffer({(64, k)[::flip_a]}, "float16"),
    B: T.Buffer({(k, n)[::flip_b]}, "float16"),
    C: T.Buffer((64, {n}), "float32"),
):
    for i, j, k in T.grid(64, {n}, {k}):
        with T.block("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = 0
            C[vi, vj] += T.Cast("float32", A[{a}]) * T.Cast("float32", B[{b}])
""")
    )
    order = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    cores = family("wgmma", shape=(64, n // tiles, 16), a_in_registers=a_in_registers, **order)
    i, j, k = sch.get_loops("C")
    (block, i), (outer, step, k) = sch.split(i, [1, 64]), sch.split(k, [None, 4, 16])
    across, j = sch.split(j, [tiles, None])
    sch.reorder(block, outer, step, across, i, j, k)
    if unrolled:
        sch.unroll(step)
    sch.bind(block, "blockIdx.x")
    result = sch.cache_write("C", 0, "warp")
    sch.reverse_compute_at(result, block)
    for name in "AB":
        copy = sch.cache_read("C", name, "shared")
        sch.compute_at(copy, outer)
        sch.swizzle(copy, 0, 128)
        sch.async_copy(copy, "tma")
    if a_in_registers:
        copy = sch.cache_read("C", "A_shared", cores.scope_a)
        sch.compute_at(copy, outer)
        rows, columns = sch.get_loops(copy)[-2:]
        outside, inside = sch.split(rows if transpose_a else columns, [None, 16])
        if not transpose_a:
            sch.reorder(outside, rows)
        sch.tensorize(inside if transpose_a else rows, cores.load_a)
    start = sch.decompose_reduction("C", outer)
    if not plain_fill:
        sch.tensorize(sch.get_loops(start)[-2], cores.fill)
    sch.tensorize(i, cores.compute)
    return sch.program


def assert_multiplies(run, program, transpose_a=False, transpose_b=False):
    a, b, c = random_arrays(program.params)
    run(a, b, c)
    a, b = a.astype("float32"), b.astype("float32")
    np.testing.assert_array_equal(c, (a.T if transpose_a else a) @ (b.T if transpose_b else b))


def test_a_product_takes_a_from_registers():
    placed = tirsched.lower(product(8, 128, transpose_b=True), "cuda", arch="sm_90a")
    assert_multiplies(partial(execute, placed), placed, transpose_b=True)


@pytest.mark.parametrize("missing", [None, "wait", "fence"])
def test_the_registers_of_a_are_read_asynchronously(missing):
    """A is loaded again between two products. Their accumulator needs neither wait nor fence."""
    cores, lane = family("wgmma", shape=(64, 8, 16), a_in_registers=True), Index("lane")
    x, inner = buffer("X", (64, 64), "float16"), buffer("S", (64, 64), "float16", "shared")
    inner = replace(inner, swizzle=128)
    held, total = buffer("A", (64, 16), "float16", "warp"), buffer("C", (64, 8), "float32", "warp")

    def step(column, lacks):
        return [
            [] if lacks == "wait" else ir.Wait("mma", 0),
            call(cores.load_a, tile(inner, 0, column), tile(held, 0, 0)),
            [] if lacks == "fence" else ir.Fence("mma"),
            call(cores.compute, tile(held, 0, 0), tile(inner, 0, 0), tile(total, 0, 0)),
            ir.Commit("mma"),
        ]

    kernel = launch(
        {"threadIdx.x": (lane, 128)},
        (inner, held, total),
        when(lane < 64, loop(64, lambda i: store(inner, (i, lane), load(x, i, lane)))),
        ir.Fence("shared"),
        ir.Barrier(),
        call(cores.fill, tile(total, 0, 0)),
        step(0, None),
        step(16, missing),
        ir.Wait("mma", 0),
    )
    program = ir.Program("f", (x,), (kernel,))
    faults = [(f.kind, f.severity, f.witness.buffer) for f in race_faults(model_of(program))]
    assert faults == ([("race", "error", "A")] if missing else [])
    raises = pytest.raises(tirsched.SimulationError, match=rf"race on A\[.* {missing}")
    with raises if missing else nullcontext():
        execute(program, *random_arrays([x]))


def test_a_product_of_another_shape_waits_for_its_accumulator():
    sch = tirsched.Schedule(
        tirsched.parse("""
@T.prim_func
def f(A: T.Buffer((64, 64), "float16"), C: T.Buffer((64, 16))):
    S = T.alloc_buffer((64, 64), "float16", scope="shared", swizzle=128)
    W = T.alloc_buffer((64, 16), scope="warp")
    for _ in T.thread_binding(1, thread="blockIdx.x"):
        for i in range(32):
            for t in T.thread_binding(128, thread="threadIdx.x"):
                S[i * 2 + t // 64, t % 64] = A[i * 2 + t // 64, t % 64]
        for i, j in T.grid(64, 16):
            W[i, j] = 0.0
        for r in range(2):
            for i, j, k in T.grid(64, 16, 16):
                with T.block("wide"):
                    W[i, j] += T.Cast("float32", S[i, k]) * T.Cast("float32", S[j, k])
            for i, j, k in T.grid(64, 8, 16):
                with T.block("narrow"):
                    W[i, j] += T.Cast("float32", S[i, k]) * T.Cast("float32", S[j + 8, k])
        for i, j in T.grid(64, 16):
            C[i, j] = W[i, j]
""")
    )
    for block, n in ("wide", 16), ("narrow", 8):
        cores = family("wgmma", shape=(64, n, 16), transpose_b=True)
        sch.tensorize(sch.get_loops(block)[-3], cores.compute)
    placed = tirsched.lower(sch.program, "cuda", arch="sm_90a")
    a, c = random_arrays(placed.params)
    execute(placed, a, c)
    wanted = 2 * a[:, :16].astype("float32") @ a[:16, :16].T
    wanted[:, :8] += wanted[:, 8:]
    np.testing.assert_array_equal(c, wanted)

    unwaited = ir.map_stmts(placed.body, lambda s: () if isinstance(s, ir.Wait) else s)
    (kernel,) = unwaited
    *products, result = kernel.body
    hasty = replace(placed, body=(replace(kernel, body=(*products, ir.Wait("mma", 0), result)),))
    faults = [(f.kind, f.severity, f.witness.buffer) for f in race_faults(model_of(hasty))]
    assert faults == [("race", "error", "W")]
    with pytest.raises(tirsched.SimulationError, match=r"race on W\["):
        execute(hasty, a, c)


def overwriting_calls(placed):
    calls = (stmt for stmt in ir.walk(*placed.body) if isinstance(stmt, ir.IntrinsicCall))
    return [call for call in calls if call.intrinsic.endswith("_overwriting")]


@pytest.mark.parametrize(
    ("k", "options", "count"),
    [
        (64, {"unrolled": True, "a_in_registers": False}, 1),
        (64, {"unrolled": True, "tiles": 2, "plain_fill": True}, 1),
        (64, {}, 0),
        (128, {"unrolled": True}, 0),
    ],
)
def test_the_first_product_of_an_unrolled_run_overwrites(k, options, count):
    placed = tirsched.lower(product(16, k, transpose_b=True, **options), "cuda", arch="sm_90a")
    assert len(overwriting_calls(placed)) == count
    assert ("T.float32(0.0)" in str(placed)) == (count == 0)
    if count:
        assert_multiplies(partial(execute, placed), placed, transpose_b=True)


def test_the_last_proof_refuses_a_later_product_that_overwrites():
    program = with_reference(product(8, 64, transpose_b=True, a_in_registers=False, unrolled=True))
    placed = tirsched.lower(program, "cuda", arch="sm_90a")
    (first,) = overwriting_calls(placed)

    def always(stmt):
        return first if isinstance(stmt, ir.If) and first in stmt.body else stmt

    broken = replace(placed, body=ir.map_stmts(placed.body, always))
    fault = explained(next(placed_faults(program, broken, HOPPER)), broken)
    assert (fault.kind, fault.severity) == ("reduction", "error")


def test_a_from_registers_is_not_serialized(tmp_path):
    result = compiled(
        tirsched.lower(product(128, 64, unrolled=True), "cuda", arch="sm_90a"), tmp_path
    )
    form = r"m64n128k16\S* {[^}]*}, {(?:%r\d+,? ?){4}}, %rd\d+, (\d), 1, 1, 1;"
    assert re.findall(form, result.ptx) == list("0111")
    assert "serialized" not in result.report
    assert " 0 bytes stack frame" in result.report


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "transpose_a", "transpose_b"),
    [(64, False, False), (128, False, False), (256, False, False), (72, True, True)],
)
def test_the_hardware_takes_a_from_registers(n, transpose_a, transpose_b):
    program = product(n, 192, transpose_a=transpose_a, transpose_b=transpose_b)
    kernel = tirsched.build(program, "cuda", arch="sm_90a")
    assert_multiplies(kernel, program, transpose_a, transpose_b)


@pytest.mark.gpu
@pytest.mark.parametrize("a_in_registers", [False, True])
def test_the_hardware_overwrites_an_accumulator(a_in_registers):
    program = product(256, 64, a_in_registers=a_in_registers, tiles=2, unrolled=True)
    assert_multiplies(tirsched.build(program, "cuda", arch="sm_90a"), program)
