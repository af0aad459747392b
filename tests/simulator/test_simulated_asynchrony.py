"""Copies and products in flight, rings and their producers: right programs, and each wrong kind."""

from dataclasses import replace

import numpy as np
import pytest
from support.fragments import laid_out

from tirsched import ir
from tirsched.errors import SimulationError
from tirsched.intrinsics import lookup
from tirsched.ir import Allocate, Barrier, Commit, Const, If, Load, Producer, Store, Var, Wait
from tirsched.simulator import execute

BLOCK, THREAD, STEP, TURN = Var("block"), Var("thread"), Var("step"), Var("turn")


def buffer(name, shape, scope="global", dtype="float32"):
    return ir.Buffer(name, tuple(map(Const, shape)), dtype, scope)


def at(*indices):
    return tuple(Const(index) if isinstance(index, int) else index for index in indices)


def op(name, a, b):
    return ir.Binary(name, *at(a, b))


def loop(var, extent, *body):
    return ir.For(var, Const(0), Const(extent), present(body))


def when(condition, *body):
    return If(condition, present(body))


def present(body):
    return tuple(stmt for stmt in body if stmt)


def tile(target, *origin):
    return ir.Tile(target, at(*origin), (len(origin) - 2, len(origin) - 1))


def kernel(params, *body, threads=4, blocks=1, specialized=False):
    axes = (
        ir.LaunchAxis(BLOCK, "blockIdx.x", Const(blocks)),
        ir.LaunchAxis(THREAD, "threadIdx.x", Const(threads)),
    )
    launch = ir.Launch(axes, present(body), specialized=specialized)
    return ir.Program("f", params, (laid_out(launch),))


def run(program, **options):
    rng = np.random.default_rng(0)
    shapes = [[extent.value for extent in x.shape] for x in program.params]
    arrays = [rng.integers(1, 9, s).astype(x.dtype) for s, x in zip(shapes, program.params)]
    execute(program, *arrays, **options)
    return arrays


def fault(program):
    with pytest.raises(SimulationError) as raised:
        run(program)
    return raised.value


X, Y = buffer("X", (6, 4)), buffer("Y", (6, 4))
FIRST = op("==", THREAD, 0)
MIRROR = op("-", 3, THREAD)


def pipeline(stages=3, ahead=2, pending=None, commits="before", barrier=True, lane=MIRROR):
    """Mirrors each row of X, fetching `ahead` rows in advance."""
    staged = buffer("Xs", (stages, 4), "shared")

    def fetch(row):
        source = Load(X, (row, THREAD))
        return Store(staged, (op("%", row, stages), THREAD), source, is_async=True)

    later = op("+", STEP, ahead)
    wait = pending != "never" and Wait("copy", ahead - 1 if pending is None else pending)
    each = (
        wait,
        barrier and Barrier(),
        when(op("<", later, 6), fetch(later)),
        commits and Commit("copy"),
        Store(Y, (STEP, THREAD), Load(staged, (op("%", STEP, stages), lane))),
    )
    prologue = loop(TURN, ahead, fetch(TURN), commits and Commit("copy"))
    return kernel((X, Y), Allocate(staged), prologue, loop(STEP, 6, *each))


@pytest.mark.parametrize(("stages", "ahead"), [(2, 1), (3, 2), (4, 2), (5, 4)])
def test_a_pipeline_of_asynchronous_copies(stages, ahead):
    x, y = run(pipeline(stages, ahead))
    assert (y == x[:, ::-1]).all()


def test_a_thread_needs_no_barrier_for_its_own_copies():
    x, y = run(pipeline(barrier=False, lane=THREAD))
    assert (y == x).all()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"stages": 2}, "keeps an asynchronous copy from starting too soon"),
        ({"pending": "never"}, "no wait has covered its group"),
        ({"pending": "never", "lane": THREAD}, "no wait has covered its group"),
        ({"pending": 2}, "no wait has covered its group"),
        ({"commits": False, "pending": 0}, "it has not been committed"),
        ({"barrier": False}, "no barrier or hand-off"),
    ],
)
def test_a_wrong_pipeline(mistake, message):
    error = fault(pipeline(**mistake))
    assert (error.witness.kind, error.witness.buffer) == ("race", "Xs")
    assert message in str(error)


ROW = buffer("Xs", (4,), "shared")
FETCH = Store(ROW, (THREAD,), Load(X, at(0, THREAD)), is_async=True)
USE = Store(Y, at(0, THREAD), Load(ROW, (MIRROR,)))
SPOIL = Store(X, at(0, THREAD), Const(0.0, "float32"))
COMMIT, DRAIN = Commit("copy"), Wait("copy", 0)


def straight(*body):
    return kernel((X, Y), Allocate(ROW), *body)


def test_the_story_of_a_wait_before_its_commit():
    assert str(fault(straight(FETCH, DRAIN, COMMIT, Barrier(), USE))).splitlines() == [
        "race on Xs[3]: an asynchronous copy may still be in flight: no wait has covered its group",
        "  thread (blockIdx.x=0, threadIdx.x=3) starts an asynchronous copy that writes Xs[3]",
        "  thread (blockIdx.x=0, threadIdx.x=0) reads Xs[3]",
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ((FETCH, COMMIT, Barrier(), DRAIN, USE), "Xs[3]: an asynchronous copy may still"),
        ((FETCH, COMMIT, Wait("mma", 0), Barrier(), USE), "no wait has covered"),
        ((FETCH, COMMIT, SPOIL, DRAIN), "X[0, 0]: an asynchronous copy may still"),
        ((FETCH, FETCH, COMMIT, DRAIN), "Xs[0]: an asynchronous copy may still"),
        ((FETCH, COMMIT, DRAIN, Barrier(), USE, FETCH), "starts an asynchronous copy that writes"),
        ((FETCH, when(FIRST, COMMIT)), "only some threads"),
        ((FETCH, when(op("==", THREAD, 3), COMMIT)), "only some threads"),
        ((If(FIRST, (COMMIT,), (DRAIN,)),), "different commits, waits or fences"),
    ],
)
def test_misuse_of_the_copy_queue(body, message):
    assert message in str(fault(straight(*body)))


def test_an_empty_group_counts_and_the_source_is_free_after_the_wait():
    x, y = run(straight(FETCH, COMMIT, COMMIT, Wait("copy", 1), SPOIL, Barrier(), USE))
    assert not x[0].any() and y[0].all()


def test_the_index_of_an_asynchronous_copy_is_read_at_once():
    rows = buffer("R", (4,), dtype="int32")
    gather = replace(FETCH, value=Load(X, (op("%", Load(rows, (THREAD,)), 1), THREAD)))
    body = gather, Store(rows, (THREAD,), Const(0)), COMMIT, DRAIN, Barrier(), USE
    x, y, _ = run(kernel((X, Y, rows), Allocate(ROW), *body))
    assert (y[0] == x[0, ::-1]).all()


def test_memory_of_the_pool_is_not_reused_under_a_copy():
    other = buffer("Ys", (4,), "shared")
    reuse = Allocate(other, pool_offset=0), Store(other, (THREAD,), Const(1.0, "float32"))
    error = fault(kernel((X, Y), Allocate(ROW, pool_offset=0), FETCH, COMMIT, Barrier(), *reuse))
    assert "Ys[0]: an asynchronous copy may still be in flight" in str(error)


def ringed(order="acquire copy publish | receive use fence release", slots=2, stages=2, **launch):
    """Mirrors each row of X through a ring. An action may be shifted, as in `release+1`."""
    ring, staged = ir.Ring("rows", slots), buffer("Xs", (stages, 1, 4), "shared")
    slot = Var("slot")

    def statement(word):
        action, _, shift = word.partition("+")
        number = op("+", STEP, int(shift or 0))
        if action == "copy":
            return ir.BulkCopy((tile(X, STEP, 0), tile(staged, slot, 0, 0)), (1, 4), ring, number)
        if action in ("use", "late_use"):
            use = Store(Y, (STEP, THREAD), Load(staged, at(slot, 0, MIRROR)))
            return use if action == "use" else when(op("==", THREAD, 2), use)
        if action == "fence":
            return ir.Fence("shared")
        return Barrier() if action == "barrier" else ir.Handoff(ring, action, number)

    produce, consume = (tuple(map(statement, part.split())) for part in order.split("|"))
    lets = ir.Let(Var("unused"), THREAD), ir.Let(slot, op("%", STEP, stages))
    each = loop(STEP, 6, *lets, Producer(produce), *consume)
    return kernel((X, Y), Allocate(staged), each, **launch)


EITHER_PRODUCER = pytest.mark.parametrize("specialized", [False, True])


@EITHER_PRODUCER
@pytest.mark.parametrize(("slots", "stages"), [(1, 1), (2, 2), (2, 3), (8, 6)])
def test_a_ring(slots, stages, specialized):
    x, y = run(ringed(slots=slots, stages=stages, specialized=specialized))
    assert (y == x[:, ::-1]).all()


@EITHER_PRODUCER
@pytest.mark.parametrize(
    ("order", "kind", "message"),
    [
        ("acquire copy publish | receive release use", "race", "starts a bulk copy that writes"),
        (
            "acquire copy publish | receive use fence release late_use",
            "race",
            "starts a bulk copy that writes",
        ),
        ("acquire copy publish | use receive release", "race", "starts a bulk copy that writes"),
        ("acquire copy publish | receive use release", "race", "no proxy fence"),
        ("acquire copy publish | receive fence use release", "race", "no proxy fence"),
        ("acquire copy publish | receive use", "deadlock", "every thread to release it"),
        ("acquire copy | receive use release", "deadlock", "which is not published"),
        ("acquire publish copy | receive use release", "handoff", "between the acquire and"),
        ("copy acquire publish | receive use release", "handoff", "between the acquire and"),
        ("acquire copy+1 publish | receive use release", "handoff", "between the acquire and"),
        ("publish acquire | receive release", "handoff", "acquire an item, and then publish"),
        ("acquire copy publish | release receive", "handoff", "receive an item, and then release"),
        ("acquire copy publish | receive use release+1", "handoff", "would release slot 1"),
        ("acquire copy publish | receive release release", "handoff", "would release slot 0"),
        ("acquire copy copy publish | receive use release", "race", "a bulk copy may still"),
    ],
)
def test_a_wrong_ring(order, kind, message, specialized):
    error = fault(ringed(order, specialized=specialized))
    assert error.witness.kind == kind
    assert message in str(error)


@EITHER_PRODUCER
def test_a_ring_with_too_few_stages(specialized):
    witness = fault(ringed(slots=3, stages=2, specialized=specialized)).witness
    assert (witness.kind, witness.buffer) == ("race", "Xs")


def test_a_barrier_holds_back_only_a_producer_that_is_a_thread():
    order = "acquire copy publish | receive release use fence barrier"
    x, y = run(ringed(order))
    assert (y == x[:, ::-1]).all()
    story = str(fault(ringed(order, specialized=True))).splitlines()[-1]
    assert story == (
        "  the producer in thread block (blockIdx.x=0) in iteration (step=2) "
        "starts a bulk copy that writes Xs[0, 0, 0]"
    )


def test_only_a_specialized_producer_can_outrun_its_ring():
    ring = ir.Ring("rows", 2)
    acquire, publish, receive, release = (
        ir.Handoff(ring, action, STEP) for action in ("acquire", "publish", "receive", "release")
    )
    body = Producer((loop(STEP, 3, acquire, publish),)), loop(STEP, 3, receive, release)
    run(kernel((X,), *body, specialized=True))
    assert fault(kernel((X,), *body)).witness.kind == "deadlock"


@EITHER_PRODUCER
def test_an_item_that_nobody_receives(specialized):
    error = fault(ringed("acquire copy publish |", 6, 6, specialized=specialized))
    assert "nobody receives slot 0 of the ring rows" in str(error)


@pytest.mark.parametrize(
    ("order", "message"),
    [("barrier |", "cannot stand in a producer"), ("| acquire", "only the producer can acquire")],
)
def test_statements_in_the_wrong_role(order, message):
    with pytest.raises(ValueError, match=message):
        run(ringed(order))


BOX = buffer("Box", (4, 4), "shared")
ONCE = ir.Ring("once", 1)


def load_box(row, column):
    copy = ir.BulkCopy((tile(X, row, column), tile(BOX, 0, 0)), (4, 4), ONCE)
    acquire, publish, receive = (
        ir.Handoff(ONCE, action, Const(0)) for action in ("acquire", "publish", "receive")
    )
    return Allocate(BOX), Producer((acquire, copy, publish)), receive


def store_box(row=0, column=0):
    return ir.BulkCopy((tile(BOX, 0, 0), tile(Y, row, column)), (4, 4))


FLUSH = Commit("store"), Wait("store", 0)
TOUCH = Store(BOX, at(0, THREAD), Const(0.0, "float32"))


@pytest.mark.parametrize(("source", "target"), [((4, -1), (0, 0)), ((0, 0), (-1, 2))])
def test_bulk_copies_fill_with_zeros_and_clip(source, target):
    expected = np.pad(run(kernel((X, Y)))[1], 4)
    x, y = run(kernel((X, Y), *load_box(*source), when(FIRST, store_box(*target)), *FLUSH))
    old, new = (tuple(slice(n + 4, n + 8) for n in corner) for corner in (source, target))
    expected[new] = np.pad(x, 4)[old]
    assert (y == expected[4:-4, 4:-4]).all()


SEND = when(FIRST, store_box())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ((SEND, FLUSH[0], Barrier(), TOUCH, FLUSH[1]), "no wait has covered its group"),
        ((SEND, *FLUSH, TOUCH), "no barrier or hand-off follows the wait for it"),
        ((TOUCH, SEND, *FLUSH), "a bulk copy"),
        ((SEND, *FLUSH, Barrier(), Store(X, at(0, THREAD), Load(Y, at(0, 0)))), "with the kernel"),
        ((store_box(), *FLUSH), "race on Y[0, 0]"),
        ((SEND, FLUSH[0]), "when its shared memory is given up"),
    ],
)
def test_misuse_of_a_bulk_store(body, message):
    assert message in str(fault(kernel((X, Y), *load_box(0, 0), *body)))


def test_the_source_of_a_bulk_store_is_free_after_a_wait_and_a_barrier():
    x, y = run(kernel((X, Y), *load_box(0, 0), SEND, *FLUSH, Barrier(), TOUCH))
    assert (y[:4] == x[:4]).all()


def gemm(m, n, k, depth=16, pending=0, lag=0, drains=True, is_plain=True, specialized=True):
    """C = A @ B, with a warpgroup for every 64 rows. It releases an item `lag` steps late."""
    a, b = buffer("A", (m, k), dtype="float16"), buffer("B", (k, n), dtype="float16")
    c, total = buffer("C", (m, n)), buffer("Cf", (64, n), "warp")
    a_tile = replace(buffer("As", (2, m, depth), "shared", "float16"), swizzle=32)
    b_tile = replace(buffer("Bs", (2, depth, n), "shared", "float16"), swizzle=32)
    multiply = f"wgmma_async_64x{n}x16_f16f16f32"
    ring, slot, start = ir.Ring("tiles", 2), op("%", STEP, 2), op("*", STEP, depth)
    row, term = op("*", op("//", THREAD, 128), 64), op("*", TURN, 16)
    produce = (
        ir.Handoff(ring, "acquire", STEP),
        ir.BulkCopy((tile(a, 0, start), tile(a_tile, slot, 0, 0)), (m, depth), ring, STEP),
        ir.BulkCopy((tile(b, start, 0), tile(b_tile, slot, 0, 0)), (depth, n), ring, STEP),
        ir.Handoff(ring, "publish", STEP),
    )
    operands = tile(a_tile, slot, row, term), tile(b_tile, slot, term, 0), tile(total, 0, 0)
    each = (
        Producer(produce),
        ir.Handoff(ring, "receive", STEP),
        ir.Fence("mma"),
        loop(TURN, depth // 16, ir.IntrinsicCall(multiply, operands)),
        Commit("mma"),
        Wait("mma", pending),
        when(op(">=", STEP, lag), ir.Handoff(ring, "release", op("-", STEP, lag))),
    )
    store = [ir.IntrinsicCall(f"wgmma_store_64x{n}x16_f32", (tile(total, 0, 0), tile(c, row, 0)))]
    if is_plain:
        # Where the PTX ISA says that each register of the accumulator belongs.
        down = op("+", op("*", op("//", THREAD, 32), 16), op("//", op("%", THREAD, 32), 4))
        down = op("+", down, op("*", op("%", op("//", TURN, 2), 2), 8))
        across = op("+", op("*", op("%", THREAD, 4), 2), op("%", TURN, 2))
        across = op("+", across, op("*", op("//", TURN, 4), 8))
        own = Load(total, (op("%", down, 64), across))
        store = [loop(TURN, n // 2, Store(c, (down, across), own))]
    body = (
        *map(Allocate, (a_tile, b_tile, total)),
        ir.IntrinsicCall(f"wgmma_fill_64x{n}x16_f32", (tile(total, 0, 0),)),
        loop(STEP, k // depth, *each),
        drains and Wait("mma", 0),
        *store,
    )
    return kernel((a, b, c), *body, threads=m * 2, specialized=specialized)


@pytest.mark.parametrize(
    "program",
    [
        gemm(128, 256, 256, depth=64),
        gemm(128, 8, 64, pending=1, lag=1),
        gemm(128, 8, 64, pending=1, lag=1, specialized=False),
        gemm(64, 16, 64, is_plain=False),
    ],
)
def test_a_wgmma_product(program):
    a, b, c = run(program)
    assert (c == a.astype(np.float32) @ b.astype(np.float32)).all()


@pytest.mark.parametrize(
    ("mistake", "name"),
    [
        ({"pending": 1}, "As"),
        ({"pending": 2, "lag": 1}, "As"),
        ({"pending": 1, "lag": 1, "drains": False}, "Cf"),
        ({"pending": 1, "lag": 1, "drains": False, "is_plain": False}, "Cf"),
    ],
)
def test_a_wgmma_product_that_does_not_wait(mistake, name):
    error = fault(gemm(64, 8, 64, **mistake))
    assert (error.witness.kind, error.witness.buffer) == ("race", name)
    assert "an asynchronous intrinsic may still be in flight" in str(error)


def test_a_lane_reads_its_own_cells_of_each_tile():
    load = "mma_load_16x16x16_f16_a"
    intrinsic = lookup(load)
    layout = intrinsic.operands[intrinsic.meaning.buffers[1].name].layout
    source = buffer("A", (2, 16, 32), dtype="float16")
    staged = buffer("As", (2, 16, 32), "shared", "float16")
    fragments = buffer("Af", (2, 16, 32), "warp", "float16")
    out = buffer("Out", (32, 2, 2, 8), dtype="float16")
    element = Var("element")
    cell, corner = (STEP, element, THREAD), (STEP, 0, op("*", TURN, 16))
    down = op("+", op("//", THREAD, 4), ir.digit(element, 2, 2, 8))
    across = op("+", ir.digit(THREAD, 1, 4, 2), op("%", element, 2))
    across = op("+", across, op("+", ir.digit(element, 4, 2, 8), op("*", TURN, 16)))
    spill = Store(out, (THREAD, STEP, TURN, element), Load(fragments, (STEP, down, across)))
    call = ir.IntrinsicCall(load, (tile(staged, *corner), tile(fragments, *corner)))
    body = (
        *map(Allocate, (staged, fragments)),
        loop(STEP, 2, loop(element, 16, Store(staged, cell, Load(source, cell)))),
        Barrier(),
        loop(STEP, 2, loop(TURN, 2, call)),
        loop(STEP, 2, loop(TURN, 2, loop(element, 8, spill))),
    )
    a, result = run(kernel((source, out), *body, threads=32))
    for lane, step, turn, register in np.ndindex(result.shape):
        row, column = layout(lane, register)
        assert result[lane, step, turn, register] == a[step, row, turn * 16 + column]


def test_a_condition_is_exact_unless_it_loads():
    numbers = buffer("N", (2,), dtype="int32")
    big = Const(2**31 - 1)
    tests = [op(">", op("+", big, x), 0) for x in (op("+", THREAD, 1), Load(numbers, at(1)))]
    body = [when(test, Store(numbers, at(n), Const(0))) for n, test in enumerate(tests)]
    (result,) = run(kernel((numbers,), *ir.decide_integers(tuple(body)), threads=1))
    assert result[0] == 0 != result[1]
