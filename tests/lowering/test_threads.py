"""Barriers, owners, cross-thread reductions, shared memory and launch limits."""

from dataclasses import replace

import pytest
from support.arrays import random_arguments
from support.workloads import (
    assert_right,
    matmul,
    nodes,
    program,
    refused,
    row_sum,
    shapes,
    softmax,
    stage,
    tile,
    two_maps,
)

import tirsched
from tirsched import Schedule, ir
from tirsched.simulator import execute


def assert_barriers_are_exact(sch, count):
    """There are enough, and the simulator meets a race without any one of them."""
    placed = assert_right(sch)
    assert len(nodes(placed, ir.Barrier)) == count
    for barrier in nodes(placed, ir.Barrier):
        without = replace(placed, body=ir.replace_stmt(placed.body, barrier, ()))
        with pytest.raises(tirsched.SimulationError):
            execute(without, *random_arguments(placed, 0))
    return placed


def sum_and_broadcast(scope):
    sch = Schedule(
        program(
            f"X[4, 8] Y[4, 8] | S[4]@shared U[4, 1]@{scope}",
            stage("S", "i:4 k+8", "S[i] = S[i] + X[i, k]", init="S[i] = 0"),
            stage("U", "i:4 j:1", "U[i, j] = S[i]"),
            stage("Y", "i:4 j:8", "Y[i, j] = U[i, 0] + X[i, j]"),
        )
    )
    sch.bind(sch.get_loops("S")[1], "threadIdx.x")
    for name in "UY":
        sch.bind(sch.fuse(*sch.get_loops(name)), "threadIdx.x")
    return sch


def test_a_broadcast_through_a_local_buffer_is_refused():
    sch = sum_and_broadcast("local")
    with refused(sch, '"shared" would work') as caught:
        tirsched.build(sch.program, "cuda")
    threads = [event.thread["threadIdx.x"] for event in caught.value.witness.events]
    assert caught.value.witness.buffer == "U" and len(set(threads)) == 2


def test_a_broadcast_through_shared_memory_is_right():
    placed = assert_barriers_are_exact(sum_and_broadcast("shared"), 2)
    (launch,) = nodes(placed, ir.Launch)
    barrier, last = launch.body[-2:]
    assert isinstance(barrier, ir.Barrier) and isinstance(last, ir.Store)


def exchange(read, scope="shared", width=64, rows="blockIdx.x"):
    sch = Schedule(two_maps(3, width, scope, read))
    i, j = sch.get_loops("Y")
    sch.compute_at("U", i)
    sch.bind(sch.get_loops("U")[-1], "threadIdx.x")
    sch.bind(j, "threadIdx.x")
    sch.bind(*((i, rows) if rows else (sch.add_unit_loop(i), "blockIdx.x")))
    return sch


@pytest.mark.parametrize(
    ("read", "needs", "barriers"),
    [
        ("U[i, j]", "nothing", []),
        ("U[i, j // 32 * 32 + 31 - j % 32]", "warp", ["warp"]),
        ("U[i, 63 - j]", "block", ["block"]),
    ],
)
def test_an_exchange_gets_the_least_that_it_needs(read, needs, barriers):
    sch = exchange(read)
    (found,) = tirsched.communication(sch.program)
    assert (found.producer, found.consumer, found.buffer, found.needs) == ("U", "Y", "U", needs)
    placed = assert_barriers_are_exact(sch, len(barriers))
    assert [barrier.scope for barrier in nodes(placed, ir.Barrier)] == barriers


def test_an_exchange_between_thread_blocks_needs_two_kernels():
    sch = Schedule(two_maps(3, 8, read="U[2 - i, j]"))
    for name in "UY":
        for loop, axis in zip(sch.get_loops(name), ("blockIdx.x", "threadIdx.x")):
            sch.bind(loop, axis)
    assert [found.needs for found in tirsched.communication(sch.program)] == ["kernels"]
    assert len(nodes(assert_barriers_are_exact(sch, 0), ir.Launch)) == 2
    sch.set_scope("U", 0, "shared")
    with refused(sch, '"global" would work'):
        tirsched.lower(sch.program, "cuda")


def test_a_refilled_buffer_also_needs_a_barrier_after_its_reads():
    assert_barriers_are_exact(exchange("U[i, 63 - j]", rows=None), 2)


def spread(sch, copy, loop, threads):
    sch.compute_at(copy, loop, preserve_unit_loops=True)
    _, *inner = sch.split(sch.fuse(*sch.get_loops(copy)[-2:]), [None, *threads])
    for each, axis in zip(inner[::-1], ("threadIdx.x", "threadIdx.y")):
        sch.bind(each, axis)


@pytest.mark.parametrize("sizes", [(16, 16, 8), (13, 10, 7), ("m", "n", "r")])
def test_a_tiled_matmul_has_two_barriers_and_none_under_its_tail_guards(sizes):
    sch = Schedule(matmul(*sizes))
    i, j, k = sch.get_loops("C")
    i0, j0, i1, j1 = tile(sch, i, j, 8, 8)
    k0, _ = sch.split(k, [None, 4])
    for loop, axis in zip(
        (i0, j0, i1, j1), ("blockIdx.y", "blockIdx.x", "threadIdx.y", "threadIdx.x")
    ):
        sch.bind(loop, axis)
    sch.reverse_compute_at(sch.cache_write("C", 0, "local"), j1)
    for index in range(2):
        spread(sch, sch.cache_read("C", index, "shared"), k0, [8, 8])
    sch.decompose_reduction("C", k0)
    placed = assert_right(sch, sizes=[{"m": 9, "n": 3, "r": 5}])
    assert len(nodes(placed, ir.Barrier)) == 2
    assert shapes(placed) == {"A_shared": (8, 4), "B_shared": (4, 8), "C_local": (1, 1)}


@pytest.mark.parametrize("threads", [1, 3, 32, 33, 100])
def test_a_sum_across_any_number_of_threads(threads):
    sch = Schedule(row_sum(2, 70))
    i, k = sch.get_loops("S")
    sch.bind(sch.split(k, [None, threads])[1], "threadIdx.x")
    sch.bind(i, "blockIdx.x")
    assert bool(nodes(assert_right(sch), ir.ThreadReduce)) == (threads > 1)


@pytest.mark.parametrize(
    "axes",
    [
        ("blockIdx.x", None, "threadIdx.y", "threadIdx.x"),
        ("threadIdx.y", None, None, "threadIdx.x"),
        ("threadIdx.x", "threadIdx.y", None, None),
        (None, "threadIdx.x", None, "threadIdx.z"),
    ],
)
@pytest.mark.parametrize("local", [False, True])
def test_reductions_over_several_axes_and_serial_loops(axes, local):
    sch = Schedule(row_sum(3, 29))
    i, k = sch.get_loops("S")
    if local:
        sch.reverse_compute_at(sch.cache_write("S", 0, "local"), i)
    for loop, axis in zip((i, *sch.split(k, [None, 3, 5])), axes):
        if axis:
            sch.bind(loop, axis)
    assert nodes(assert_right(sch), ir.ThreadReduce)


def test_a_serial_reduce_loop_outside_the_rows():
    sch = Schedule(row_sum(3, 12))
    i, k = sch.get_loops("S")
    k0, k1 = sch.split(k, [None, 5])
    sch.reorder(k0, i)
    sch.bind(k1, "threadIdx.x")
    assert_right(sch)


def test_rfactor_and_then_a_reduction_across_threads():
    sch = Schedule(row_sum(3, 70, "float32"))
    _, inner = sch.split(sch.get_loops("S")[1], [None, 32])
    partial = sch.rfactor(inner, 0)
    i, threads = sch.get_loops("S")
    sch.bind(i, "blockIdx.x")
    sch.bind(threads, "threadIdx.x")
    sch.compute_at(partial, threads)
    sch.set_scope(partial, 0, "local")
    assert_right(sch)


@pytest.mark.parametrize("scope", ["shared", "local"])
@pytest.mark.parametrize("sizes", [(3, 40), ("m", "n")])
def test_softmax_in_one_kernel(scope, sizes):
    sch = Schedule(softmax(*sizes))
    sch.compute_inline("E")
    i, j = sch.get_loops("Y")
    sch.bind(i, "blockIdx.x")
    sch.bind(sch.split(j, [None, 16])[1], "threadIdx.x")
    for name in "SM":
        sch.compute_at(name, i, preserve_unit_loops=True)
        sch.set_scope(name, 0, scope)
        sch.bind(sch.split(sch.get_loops(name)[-1], [None, 16])[1], "threadIdx.x")
    placed = assert_right(sch, sizes=[{"m": 2, "n": 19}])
    assert len(nodes(placed, ir.Launch)) == 1
    assert len(nodes(placed, ir.Barrier)) == 2 * (scope == "shared")


def chain(width, scope):
    stages = [
        stage(b, f"i:2 j:{width}", f"{b}[i, j] = {a}[i, {width - 1} - j] + 1")
        for a, b in zip("XUVW", "UVWY")
    ]
    scratch = " ".join(f"{name}[2, {width}]@{scope}" for name in "UVW")
    sch = Schedule(program(f"X[2, {width}] Y[2, {width}] | {scratch}", *stages))
    i, _ = sch.get_loops("Y")
    for name in "WVU":
        sch.compute_at(name, i)
    for name in "UVWY":
        sch.bind(sch.split(sch.get_loops(name)[-1], [None, 64])[1], "threadIdx.x")
    sch.bind(i, "blockIdx.x")
    return sch


def test_buffers_that_are_not_live_together_share_memory():
    placed = assert_right(chain(3072, "shared.dyn"))
    offsets = {stmt.buffer.name: stmt.pool_offset for stmt in nodes(placed, ir.Allocate)}
    assert offsets["U"] == offsets["W"] != offsets["V"]


def test_the_limits_on_shared_memory():
    sch = chain(8192, "shared")
    with refused(sch, '"shared.dyn" allows'):
        tirsched.lower(sch.program, "cuda", arch="sm_80")
    assert tirsched.check(chain(8192, "shared.dyn").program, "cuda", arch="sm_80") == []
    (finding,) = tirsched.check(chain(32768, "shared.dyn").program, "cuda", arch="sm_80")
    assert finding.kind == "limit" and "262,144" in finding.message


@pytest.mark.parametrize(
    ("sizes", "axes", "words"),
    [
        ((2, 1025), ("blockIdx.x", "threadIdx.x"), "1,025"),
        ((64, 32), ("threadIdx.y", "threadIdx.x"), "2,048"),
        ((65, 2), ("threadIdx.z", "threadIdx.x"), "threadIdx.z"),
        ((65536, 2), ("blockIdx.y", "threadIdx.x"), "blockIdx.y"),
    ],
)
def test_launch_limits(sizes, axes, words):
    sch = Schedule(two_maps(*sizes))
    sch.compute_inline("U")
    for loop, axis in zip(sch.get_loops("Y"), axes):
        sch.bind(loop, axis)
    with refused(sch, words):
        tirsched.build(sch.program, "cuda")


def test_storage_align_pads_the_narrowed_rows():
    sch = Schedule(two_maps(8, 32, "shared"))
    outer, _ = sch.split(sch.get_loops("Y")[0], [None, 4])
    sch.compute_at("U", outer)
    sch.storage_align("U", 0, 0, 32, 1)
    sch.bind(outer, "blockIdx.x")
    (allocation,) = nodes(assert_right(sch), ir.Allocate)
    assert list(map(ir.constant_value, allocation.buffer.strides)) == [33, 1]
