"""Placed kernels: scopes, barriers, cross-thread reductions and shared memory."""

import itertools
import random

import numpy as np
import pytest

from tirsched.errors import SimulationError
from tirsched.ir import (
    Allocate,
    Barrier,
    Binary,
    Buffer,
    Cast,
    Const,
    For,
    If,
    Launch,
    LaunchAxis,
    Load,
    Program,
    Store,
    ThreadReduce,
    Var,
    index_op,
)
from tirsched.simulator import execute

BX, TY, TX = Var("bx"), Var("ty"), Var("tx")
X = Buffer("X", (Const(64),), "int32")
Y = Buffer("Y", (Const(64),), "int32")
INPUT = np.arange(100, 164, dtype=np.int32)
ZERO = Const(0)


def scratch(name, scope, size=64, dtype="int32"):
    return Buffer(name, (Const(size),), dtype, scope)


S, L, R = scratch("S", "shared"), scratch("L", "local", 1), scratch("R", "local", 1)


def at(buffer, *indices):
    return Load(buffer, indices)


def put(buffer, index, value):
    return Store(buffer, (index,), value)


def when(op, a, b, *body):
    return If(Binary(op, a, Const(b)), body)


def launch(*body, blocks=1, rows=1, threads=64, warp_size=32):
    extents = ((BX, "blockIdx.x", blocks), (TY, "threadIdx.y", rows), (TX, "threadIdx.x", threads))
    return Launch(tuple(LaunchAxis(v, axis, Const(n)) for v, axis, n in extents), body, warp_size)


def run(*body, **options):
    y = np.full(64, -1, np.int32)
    execute(Program("f", (X, Y), body), INPUT.copy(), y, **options)
    return y


def fault(*body):
    with pytest.raises(SimulationError) as raised:
        run(*body)
    return raised.value


def exchange(partner, *between):
    return Allocate(S), put(S, TX, at(X, TX)), *between, put(Y, TX, at(S, partner))


MIRROR, NEIGHBOUR = index_op("-", 63, TX), index_op("^", TX, 1)


def test_a_block_barrier_orders_an_exchange():
    assert run(launch(*exchange(MIRROR, Barrier()))).tolist() == INPUT[::-1].tolist()


def test_an_exchange_without_a_barrier_names_both_threads():
    error = fault(launch(*exchange(MIRROR)))
    witness = error.witness
    assert (witness.kind, witness.buffer, witness.cell) == ("race", "S", (32,))
    actors = [(event.action, event.thread["threadIdx.x"]) for event in witness.events]
    assert actors == [("reads", 31), ("writes", 32)]
    assert "threadIdx.x=31" in str(error)


def test_a_warp_barrier_orders_only_its_own_lanes():
    assert run(launch(*exchange(NEIGHBOUR, Barrier("warp"))))[:4].tolist() == [101, 100, 103, 102]
    assert "no block barrier" in str(fault(launch(*exchange(MIRROR, Barrier("warp")))))
    assert run(launch(*exchange(MIRROR, Barrier("warp")), warp_size=64))[0] == 163


def test_refilling_needs_a_second_barrier():
    def refill(*last):
        allocation, *steps = exchange(MIRROR, Barrier())
        return launch(allocation, For(Var("t"), ZERO, Const(2), (*steps, *last)))

    assert fault(refill()).witness.kind == "race"
    assert run(refill(Barrier()))[0] == 163


def test_allocating_again_does_not_hide_a_race():
    loop = For(Var("t"), ZERO, Const(2), exchange(MIRROR, Barrier()))
    assert fault(launch(loop)).witness.kind == "race"


def test_stores_of_one_value_still_race():
    kernel = launch(put(Y, ZERO, Const(7)))
    assert fault(kernel).witness.kind == "race"
    assert run(kernel, check_races=False)[0] == 7


def test_only_the_end_of_a_kernel_orders_thread_blocks():
    first, second = put(Y, BX, at(X, BX)), put(X, BX, at(Y, index_op("-", 1, BX)))
    assert "thread blocks" in str(fault(launch(first, Barrier(), second, blocks=2, threads=1)))
    kernels = [launch(stmt, blocks=2, threads=1) for stmt in (first, second, first)]
    assert run(*kernels)[:2].tolist() == [101, 100]


def test_local_storage_belongs_to_a_thread():
    fill = when("==", TX, 0, put(L, ZERO, Const(1)))
    error = fault(launch(Allocate(L), fill, Barrier(), put(Y, TX, at(L, ZERO))))
    assert error.witness.kind == "uninitialised"
    assert error.witness.events[0].thread["threadIdx.x"] == 1


def test_shared_storage_belongs_to_a_thread_block():
    fill = when("==", BX, 0, put(S, ZERO, Const(1)))
    error = fault(launch(Allocate(S), fill, put(Y, BX, at(S, ZERO)), blocks=2, threads=1))
    assert error.witness.events[0].thread["blockIdx.x"] == 1


@pytest.mark.parametrize(
    "body",
    [
        [when("<", TX, 5, Barrier())],
        [when("<", TX, 5, Barrier("warp"))],
        [If(Binary("<", TX, Const(32)), (Barrier(),), (Barrier(),))],
        [
            For(
                T := Var("t"),
                ZERO,
                Const(2),
                (If(Binary("==", T, index_op("%", TX, 2)), (Barrier(),)),),
            )
        ],
        [Allocate(L), Allocate(R), when("<", TX, 5, ThreadReduce(R, L, "+", ("threadIdx.x",)))],
    ],
)
def test_threads_must_meet_at_the_same_place(body):
    assert fault(launch(*body)).witness.kind == "divergence"


def test_a_whole_warp_may_skip_its_barrier():
    kernel = launch(when("<", TX, 32, *exchange(NEIGHBOUR, Barrier("warp"))))
    assert run(kernel)[30:33].tolist() == [131, 130, -1]


@pytest.mark.parametrize(
    ("op", "along", "expected"),
    [
        ("+", ("threadIdx.x",), lambda grid: grid.sum(1, keepdims=True)),
        ("max", ("threadIdx.y",), lambda grid: grid.max(0, keepdims=True)),
        ("^", ("threadIdx.y", "threadIdx.x"), lambda grid: np.bitwise_xor.reduce(grid, None)),
    ],
)
def test_every_thread_gets_its_reduction(op, along, expected):
    own = index_op("+", index_op("*", TY, 7), TX)
    body = put(L, ZERO, at(X, own)), ThreadReduce(R, L, op, along), put(Y, own, at(R, ZERO))
    y = run(launch(Allocate(L), Allocate(R), *body, rows=3, threads=7))
    assert (y[:21].reshape(3, 7) == expected(INPUT[:21].reshape(3, 7))).all()


def test_a_reduction_is_not_a_barrier():
    between = put(L, ZERO, TX), ThreadReduce(R, L, "+", ("threadIdx.x",))
    kernel = launch(Allocate(L), Allocate(R), *exchange(MIRROR, *between))
    assert fault(kernel).witness.kind == "race"


def pooled(offset, *between):
    """Writes S, then a narrower buffer at `offset` bytes into the same pool, then reads S."""
    narrow = scratch("N", "shared", dtype="int8")
    return launch(
        Allocate(S, pool_offset=0),
        Allocate(narrow, pool_offset=offset),
        put(S, TX, at(X, TX)),
        *between,
        put(narrow, TX, Cast("int8", TX)),
        *between,
        put(Y, TX, at(S, TX)),
    )


def test_buffers_that_overlap_in_the_pool_race_and_clobber():
    assert run(pooled(256)).tolist() == INPUT.tolist()
    assert fault(pooled(255)).witness.kind == "race"
    clobbered = fault(pooled(255, Barrier())).witness
    assert (clobbered.kind, clobbered.buffer, clobbered.cell) == ("uninitialised", "S", (63,))


def test_padded_strides_take_room_in_the_pool():
    def kernel(offset):
        padded = Buffer("P", (Const(8), Const(8)), "int32", "shared", (Const(9), Const(1)))
        cell = (index_op("//", TX, 8), index_op("%", TX, 8))
        return launch(
            Allocate(padded, pool_offset=0),
            Allocate(S, pool_offset=offset),
            Store(padded, cell, at(X, TX)),
            put(S, TX, ZERO),
            put(Y, TX, at(padded, *cell)),
        )

    assert run(kernel(71 * 4)).tolist() == INPUT.tolist()
    assert fault(kernel(70 * 4)).witness.kind == "race"


def test_barriers_work_below_many_loops():
    allocation, *body = exchange(MIRROR, Barrier())
    for level in range(64):
        body = [For(Var(f"i{level}"), ZERO, Const(1), tuple(body))]
    assert run(launch(allocation, *body))[0] == 163


def test_races_agree_with_comparing_every_pair_of_accesses():
    rng, verdicts = random.Random(0), []
    for _ in range(1500):
        body, accesses = [Allocate(L)], []
        for position in range(rng.randint(3, 8)):
            warp = rng.randrange(2)
            if rng.random() < 0.4:
                warp_barrier = when("==", index_op("//", TX, 2), warp, Barrier("warp"))
                body.append(rng.choice((Barrier(), warp_barrier, warp_barrier)))
                accesses.append((position, "block" if isinstance(body[-1], Barrier) else warp))
                continue
            block, thread, writes = (
                rng.random() < 0.05,
                rng.choice((0, 0, 1, 1, 2, 3)),
                rng.random() < 0.3,
            )
            access = put(Y, ZERO, TX) if writes else put(L, ZERO, at(Y, ZERO))
            body.append(when("==", BX, int(block), when("==", TX, thread, access)))
            accesses.append((position, block, thread, writes))
        barriers = [item for item in accesses if len(item) == 2]
        expected = False
        for a, b in itertools.combinations([item for item in accesses if len(item) == 4], 2):
            between = {scope for position, scope in barriers if a[0] < position < b[0]}
            same_warp = a[2] // 2 == b[2] // 2 and a[2] // 2 in between
            ordered = a[1] == b[1] and (a[2] == b[2] or "block" in between or same_warp)
            expected |= (a[3] or b[3]) and not ordered
        try:
            run(launch(*body, blocks=2, threads=4, warp_size=2))
            verdicts.append(False)
        except SimulationError:
            verdicts.append(True)
        assert verdicts[-1] == expected, accesses
    assert 300 < sum(verdicts) < 1200
