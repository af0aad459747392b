"""Asynchronous kernels: the code that nvcc makes of them, and their results on a GPU."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support.hopper import (
    HOPPER,
    Index,
    WgmmaMatmul,
    buffer,
    call,
    compiled,
    handoff,
    launch,
    load,
    loop,
    mma_matmul,
    plain,
    produce,
    random_arrays,
    store,
    tile,
    when,
)
from support.launches import EVERYWHERE, ON_CUDA, build, compile_placed
from support.synchronised import synchronised

from tirsched import ir
from tirsched.analysis import model_of
from tirsched.checker.launches import placement_faults
from tirsched.errors import ScheduleError
from tirsched.hardware.target import Target
from tirsched.intrinsics import family

THREAD = Index("thread")


def one_block(threads, scratch, *body, **options):
    return launch({"threadIdx.x": (THREAD, threads)}, scratch, *body, **options)


def together(*programs):
    params = tuple(param for program in programs for param in program.params)
    return ir.Program("f", params, tuple(stmt for program in programs for stmt in program.body))


@pytest.fixture(scope="module")
def matmuls(tmp_path_factory):
    """The PTX and ptxas's report for a wgmma kernel and an mma.sync one."""
    program = together(WgmmaMatmul(4096, 4096, 4096).program(), mma_matmul(4096, 4096, 4000))
    result = compiled(program, tmp_path_factory.mktemp("nvcc"))
    kernels = dict(re.findall(r"\.entry tirsched_f_(\d)(.*?)\n}\n", result.ptx, re.DOTALL))
    return {"wgmma": kernels["0"], "mma": kernels["1"], "report": result.report}


@pytest.mark.parametrize(
    ("kernel", "instruction", "count"),
    [
        ("wgmma", r"wgmma\.mma_async\S*m64n256k16", 4),
        ("wgmma", r"wgmma\.fence", 1),
        ("wgmma", r"shfl\.sync\.idx", 1),
        ("wgmma", r"cp\.async\.bulk\.tensor\.2d\.shared", 2),
        ("wgmma", r"cp\.async\.bulk\.tensor\.2d\.global", 4),
        ("wgmma", r"cp\.async\.bulk\.wait_group 0", 1),
        ("wgmma", r"fence\.proxy\.async\S*\s+(//.*\s+)*bar\.sync 1, 256", 8),
        ("wgmma", r"setmaxnreg\S* (40|232)", 2),
        ("wgmma", r"cvt\.rn\.f16x2", 64),
        ("wgmma", r"st\.shared\.[ub]32", 64),
        ("wgmma", r"\.param \.align 64 \.b8 \w+\[128\]", 3),
        ("mma", r"cp\.async\.cg\S* \[\S+\], \[\S+\], 16", 3 * 12),
        ("mma", r"ldmatrix", 32),
        ("mma", r"mma\.sync", 128),
        ("mma", r"st\.global\.[ub]32", 64),
    ],
)
def test_the_instructions(matmuls, kernel, instruction, count):
    assert len(re.findall(instruction, matmuls[kernel])) == count


def test_ptxas_neither_spills_nor_serialises(matmuls):
    assert matmuls["report"].count(" 0 bytes stack frame, 0 bytes spill stores") == 2
    assert not re.search(r"C75\d\d", matmuls["report"])
    assert "Used 168 registers" in matmuls["report"]  # with fewer, setmaxnreg would wait for ever


def test_a_producer_needs_hopper_and_room():
    with pytest.raises(ScheduleError, match="sm_90"):
        compile_placed(WgmmaMatmul(128, 256, 64, stages=2).program(), Target("cuda", "sm_80"))
    crowded = synchronised(WgmmaMatmul(512, 8, 64, 8, 8, 1, bulk_store=False).program(), HOPPER)
    faults = [fault.summary for fault in placement_faults(model_of(crowded), HOPPER)]
    assert any("threads in a block is 1,152" in summary for summary in faults)


@pytest.mark.parametrize("where", EVERYWHERE)
def test_a_condition_is_exact(where):
    text = """
@T.prim_func
def f(A: T.Buffer((4,), "int32")):
    for i in range(4):
        if i * 1073741824 > 1073741824:
            A[i] = 1
"""
    a = np.zeros(4, "int32")
    build(text, where)(a)
    assert a.tolist() == [0, 0, 1, 1]


def swizzled_order(shape, itemsize, swizzle):
    """For each cell in memory order, which one it is: by the definition, on byte offsets."""
    cells = np.arange(np.prod(shape)).reshape(*shape[:-1], -1, swizzle // itemsize)
    offsets = np.arange(cells.size) * itemsize
    offsets ^= offsets // 128 % (swizzle // 16) * 16
    return cells.swapaxes(-2, -3).reshape(-1)[offsets // itemsize]


@pytest.mark.parametrize("where", ON_CUDA)
def test_swizzled_cells_lie_where_the_hardware_expects(where):
    """Each buffer is filled by vectors, and read back by cells and through a plain alias."""
    cases = [("float16", 128, 8), ("float16", 64, 2), ("float32", 32, 8), ("uint8", 128, 1)]
    shape, programs = (2, 16, 256), []
    for dtype, swizzle, lanes in cases:
        x, same, raw = (buffer(name, shape, dtype) for name in "XYZ")
        inner = buffer("S", shape, dtype, "shared", swizzle=swizzle)
        alias = buffer("R", shape, dtype, "shared")

        def move(target, source, width):
            def one(*at):
                return store(target, at, load(source, *at))

            def vector(j):
                at = THREAD // 16, THREAD % 16
                return loop(width, lambda v: one(*at, j * width + v), "vectorized")

            return loop(256 // width, vector)

        places = [ir.Allocate(each, pool_offset=0) for each in (inner, alias)]
        body = move(inner, x, lanes), ir.Barrier(), move(same, inner, 1), move(raw, alias, 1)
        programs.append(ir.Program("f", (x, same, raw), (one_block(32, (), places, body),)))
    rng = np.random.default_rng(0)
    arrays = [rng.integers(0, 250, shape).astype(dtype) for dtype, _, _ in cases for _ in range(3)]
    kernel = build(together(*programs), where)
    kernel(*arrays)
    assert "__shared__ alignas(1024)" in kernel.source
    for n, (_, swizzle, _) in enumerate(cases):
        x, same, raw = arrays[3 * n : 3 * n + 3]
        np.testing.assert_array_equal(same, x)
        order = swizzled_order(shape, x.itemsize, swizzle)
        np.testing.assert_array_equal(raw.reshape(-1), x.reshape(-1)[order])


def padded_copy(dtype, lanes, limit, filler=0.0):
    """Y gets X below `limit`, and the filler from there on."""
    x, y = buffer("X", (limit,), dtype), buffer("Y", (32 * lanes,), dtype)
    inner = buffer("S", (32 * lanes,), dtype, "shared")

    def fetch(v):
        at, is_there = THREAD * lanes + v, THREAD * lanes + (v if limit % lanes else 0) < limit
        value = ir.Select(plain(is_there), load(x, at), ir.Const(filler, dtype))
        return store(inner, (at,), value, is_async=True)

    back = loop(lanes, lambda v: store(y, (v * 32 + THREAD,), load(inner, v * 32 + THREAD)))
    body = loop(lanes, fetch, "vectorized"), ir.Commit("copy"), ir.Wait("copy", 0), ir.Barrier()
    return ir.Program("f", (x, y), (one_block(32, [inner], body, back),))


# The sizes of the copies. Only the vector that straddles the limit is taken cell by cell.
PADDED_COPIES = {
    ("float16", 8, 200): ["16"],
    ("float16", 4, 100): ["8"],
    ("float32", 8, 200): ["16"],
    ("float32", 1, 20): ["4"],
    ("float32", 4, 101): ["16", "4"],
    ("float16", 8, 203): ["16"],
    ("float16", 1, 20): [],
    ("float32", 4, 100, -0.0): [],
    ("float32", 4, 100, 1.0): [],
}


@pytest.mark.parametrize(("case", "sizes"), PADDED_COPIES.items())
def test_a_store_is_asynchronous_where_it_can_be(case, sizes):
    source = build(padded_copy(*case), "cuda on the host", arch="sm_80").source
    assert re.findall(r"cp\.async\.c\S+ \S+ \S+ (\d+)", source) == sizes
    assert "cp.async" not in build(padded_copy(*case), "cuda on the host", arch="sm_75").source


@pytest.mark.parametrize("where", ON_CUDA)
def test_asynchronous_stores_fill_with_zeros(where):
    program = together(*(padded_copy(*case) for case in PADDED_COPIES))
    arrays = random_arrays(program.params)
    build(program, where)(*arrays)
    for case, x, y in zip(PADDED_COPIES, arrays[::2], arrays[1::2]):
        expected = np.full_like(y, (*case, 0.0)[3])
        expected[: len(x)] = x
        assert y.tobytes() == expected.tobytes()


@pytest.mark.gpu
@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_mma_sync_multiplies_from_a_ring_of_copies(swizzle):
    program = mma_matmul(256, 256, 328, 128, 128, swizzle=swizzle)
    a, b, c = random_arrays(program.params)
    build(program, "cuda")(a, b, c)
    np.testing.assert_array_equal(c, a.astype("float32") @ b.astype("float32").T)


@pytest.mark.gpu
def test_an_mma_sync_accumulator_is_unpacked():
    cores = family("mma")
    x, y = buffer("X", (32, 16), "float16"), buffer("Y", (32, 2, 8), "float32")
    inner, held = (
        buffer("S", (32, 16), "float16", "shared"),
        buffer("F", (16, 16), "float16", "warp"),
    )
    other, total = replace(held), buffer("C", (16, 32), "float32", "warp")

    def multiply(n):
        return [
            call(cores.fill, tile(total, 0, n * 16)),
            call(cores.load_b, tile(inner, n * 16, 0), tile(other, 0, 0)),
            call(cores.compute, tile(held, 0, 0), tile(other, 0, 0), tile(total, 0, n * 16)),
        ]

    def own(n, e):
        row, column = THREAD // 4 + e // 2 % 2 * 8, THREAD % 4 * 2 + e % 2 + e // 4 * 8
        return load(total, row, n * 16 + column)

    kernel = one_block(
        32,
        (inner, held, other, total),
        loop(16, lambda j: store(inner, (THREAD, j), load(x, THREAD, j))),
        ir.Barrier(),
        call(cores.load_a, tile(inner, 0, 0), tile(held, 0, 0)),
        loop(2, multiply),
        loop(2, lambda n: loop(8, lambda e: store(y, (THREAD, n, e), own(n, e)))),
    )
    a, result = random_arrays((x, y))
    build(ir.Program("f", (x, y), (kernel,)), "cuda")(a, result)
    lane, n, e = np.indices(result.shape)
    rows, columns = lane // 4 + e // 2 % 2 * 8, lane % 4 * 2 + e % 2 + e // 4 * 8
    np.testing.assert_array_equal(result, (a[:16] @ a.reshape(2, 16, 16))[n, rows, columns])


SMALL = WgmmaMatmul(384, 512, 320, blocks=2)
DIRECT = replace(SMALL, m=256, n=256, columns=128, bulk_store=False)
MATMULS = {
    "persistent": SMALL,
    "uneven": replace(SMALL, m=300, n=328, k=200),
    "inline producer": replace(SMALL, specialized=False, stages=3),
    "one warpgroup": replace(SMALL, groups=1, columns=64, dtype="bfloat16"),
    "three warpgroups": replace(SMALL, groups=3, columns=192, stages=3),
    "narrow": replace(DIRECT, n=48, columns=24),
    **{
        f"swizzle {swizzle}{' transposed' * flip}": replace(
            DIRECT, swizzle=swizzle, transpose_a=flip, transpose_b=not flip
        )
        for swizzle in (32, 64, 128)
        for flip in (False, True)
    },
}


@pytest.mark.gpu
@pytest.mark.parametrize("case", MATMULS.values(), ids=MATMULS)
def test_wgmma_multiplies(case):
    program = case.program()
    a, b, c = random_arrays(program.params)
    build(program, "cuda")(a, b, c)
    np.testing.assert_array_equal(c, case.expected(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("columns", "transpose_b", "origin"),
    [(24, False, (8, 40)), (72, False, (16, 0)), (16, True, (8, 80))],
)
def test_wgmma_takes_any_tile_that_its_contract_allows(columns, transpose_b, origin):
    cores = family("wgmma", shape=(64, columns, 16), transpose_b=transpose_b)
    x, y = buffer("X", (128, 128), "float16"), buffer("Y", (64, columns), "float32")
    inner = buffer("S", (128, 128), "float16", "shared", swizzle=128)
    total = buffer("C", (64, columns), "float32", "warp")
    kernel = one_block(
        128,
        (inner, total),
        loop(128, lambda i: store(inner, (i, THREAD), load(x, i, THREAD))),
        ir.Barrier(),
        call(cores.fill, tile(total, 0, 0)),
        call(cores.compute, tile(inner, 24, 112), tile(inner, *origin), tile(total, 0, 0)),
        ir.Commit("mma"),
        ir.Wait("mma", 0),
        call(cores.store, tile(total, 0, 0), tile(y, 0, 0)),
    )
    a, result = random_arrays((x, y))
    build(ir.Program("f", (x, y), (kernel,)), "cuda")(a, result)
    b = a[origin[0] :, origin[1] :]
    b = b[:columns, :16].T if transpose_b else b[:16, :columns]
    np.testing.assert_array_equal(result, a[24:88, 112:] @ b)


def moved_box(dtype, shape, origin, extents, swizzle=0, room=None, order=None):
    """Loads a box of X. Threads copy it to Y, and the engine stores it at the start of Z.

    The shared buffer has the shape `room`, and its dimensions are those of X in `order`.
    """
    rank, zeros, cells = len(extents), (0,) * len(extents), int(np.prod(extents))
    x, y, z = buffer("X", shape, dtype), buffer("Y", (cells,), dtype), buffer("Z", shape, dtype)
    inner, ring = (
        buffer("S", room or extents, dtype, "shared.dyn", swizzle=swizzle),
        ir.Ring("r", 1),
    )
    dims = order or tuple(range(len(shape) - rank, len(shape)))
    near = tile(inner, *zeros, rank=rank)

    def read(n):
        at = [n // int(np.prod(extents[d + 1 :])) % extents[d] for d in range(rank)]
        return store(y, (n,), load(inner, *at))

    kernel = one_block(
        32,
        [inner],
        produce(ring, 0, (ir.Tile(x, plain(origin), dims), near, extents)),
        handoff(ring, "receive", 0),
        loop(-(-cells // 32), lambda i: when(i * 32 + THREAD < cells, read(i * 32 + THREAD))),
        ir.Barrier(),
        when(THREAD < 1, ir.BulkCopy((near, ir.Tile(z, plain((0,) * len(shape)), dims)), extents)),
    )
    return ir.Program("f", (x, y, z), (kernel,)), dims


N = ir.Var("n")
BOXES = {
    "long row": ("uint8", (1504,), (-32,), (1024,)),
    "short row": ("float64", (6,), (2,), (8,)),
    "tall": ("float32", (300, 12), (-7, -4), (320, 8)),
    "panels": ("bfloat16", (40, 200), (30, 104), (16, 128), 128),
    "some rows": ("int32", (40, 48), (3, 8), (11, 32), 64, (16, 32)),
    "spaced rows": ("int16", (9, 48), (1, 8), (5, 24), 0, (5, 64)),
    "slice": ("int64", (3, 9, 10), (2, 4, 4), (8, 8), 32),
    "halo": ("float16", (2, 5, 7, 64), (1, -1, -1, 0), (4, 8, 64), 128),
    "rank five": ("int8", (2, 3, 2, 5, 32), (1, -1, 0, 3, 16), (2, 2, 2, 4, 32)),
    "permuted": ("float32", (5, 6, 8), (1, 2, 0), (4, 3, 8), 0, None, (1, 0, 2)),
    "symbolic": ("float16", (N, 72), (16, 16), (8, 64), 128),
    "far outside": ("float32", (4, 8), (2**32, 0), (4, 8)),
}


def test_every_box_compiles(tmp_path):
    program = together(*(moved_box(*case)[0] for case in BOXES.values()))
    ptx = compiled(program, tmp_path, Target("cuda", "sm_90")).ptx
    assert set(re.findall(r"tensor\.(\d)d\.shared", ptx)) == set("12345")


@pytest.mark.gpu
@pytest.mark.parametrize("case", BOXES.values(), ids=BOXES)
def test_the_copy_engine_moves_a_box(case):
    (program, dims), (_, _, origin, extents, *_) = moved_box(*case), case
    kernel = build(program, "cuda")
    for n in (21, 40):
        x, y, z = random_arrays(program.params, n=n)
        box, stored = np.zeros(extents, x.dtype), z.copy()
        for at in np.ndindex(*extents):
            steps = [dict(zip(dims, at)).get(dim, 0) for dim in range(x.ndim)]
            cell = tuple(first + step for first, step in zip(origin, steps))
            if all(0 <= index < size for index, size in zip(cell, x.shape)):
                box[at] = x[cell]
            if all(index < size for index, size in zip(steps, x.shape)):
                stored[tuple(steps)] = box[at]
        kernel(x, y, z)
        np.testing.assert_array_equal(y.reshape(extents), box)
        np.testing.assert_array_equal(z, stored)


def row_sums(specialized, width):
    """Three teams of threads each sum the rows of X that a producer brings them."""
    x, y = buffer("X", (N, 3, 96), "float32"), buffer("Y", (N, 3), "float32")
    inner, ring = buffer("S", (3, 3, 96), "float32", "shared"), ir.Ring("rows", 3)
    partial, result = (buffer(name, (1,), "float32", "local") for name in ("partial", "result"))
    team, slot = Index("team"), Index("slot")

    def step(i):
        term = load(inner, slot, team, THREAD)
        return [
            ir.Let(slot.expr, plain(i % 3)),
            produce(ring, i, (tile(x, i, 0, 0), tile(inner, slot, 0, 0), (3, 96))),
            handoff(ring, "receive", i),
            store(partial, (0,), term),
            handoff(ring, "release", i),
            ir.ThreadReduce(result, partial, "+", ("threadIdx.x",)),
            when(THREAD < 1, store(y, (i, team), load(result, 0))),
        ]

    axes = {"threadIdx.y": (team, 3), "threadIdx.x": (THREAD, width)}
    kernel = launch(axes, (inner, partial, result), loop(N, step), specialized=specialized)
    return ir.Program("f", (x, y), (kernel,))


def test_only_the_consumers_meet_at_a_barrier():
    source = compile_placed(row_sums(True, 50), HOPPER).source
    assert source.count("__syncthreads") == 1
    assert "bar.sync 1, 160;" in source
    assert "__launch_bounds__(278)" in source


@pytest.mark.gpu
@pytest.mark.parametrize("specialized", [False, True])
@pytest.mark.parametrize("width", [96, 50])
def test_a_reduction_runs_beside_a_producer(specialized, width):
    program = row_sums(specialized, width)
    x, y = random_arrays(program.params, n=100)
    build(program, "cuda")(x, y)
    np.testing.assert_array_equal(y, x[..., :width].sum(-1))
