"""Tensor-core schedules, as a user of TVM writes them, and each contract broken by one."""

import ml_dtypes
import numpy as np
import pytest
from support.workloads import (
    assert_right,
    extents,
    mixed_matmul,
    program,
    refused,
    shapes,
    stage,
    tile,
)

import tirsched
from tirsched import Schedule, ScheduleError

LOAD_A, LOAD_B = (f"wmma_load_16x16x16_f16_{x}_shared" for x in "ab")
FILL, MULTIPLY = "wmma_fill_16x16x16_f32", "wmma_sync_16x16x16_f16f16f32"
STORE = "wmma_store_16x16x16_f32_global"


def packed(i, j):
    return i // 16, j // 16, i % 16, j % 16


def wmma_schedule(m, n, k, blockize_first=True, pack=False, pad=8, lanes=32, fragments=2):
    """Two warps in a block, each with `fragments` squared accumulators."""
    sch = Schedule(mixed_matmul(m, n, k))
    block = sch.get_block("C")
    i, j, k = sch.get_loops(block)
    (i, i_in), (j, j_in), (k, k_in) = (sch.split(x, [None, 16]) for x in (i, j, k))
    sch.reorder(i, j, k, i_in, j_in, k_in)
    inner, block = block, sch.blockize(i_in) if blockize_first else block
    i0, warp, i2 = sch.split(i, [None, 2, fragments])
    j0, j2 = sch.split(j, [None, fragments])
    k0, k1 = sch.split(k, [None, 2])
    sch.reorder(i0, j0, warp, k0, k1, i2, j2)
    sch.bind(sch.fuse(i0, j0), "blockIdx.x")
    sch.bind(warp, "threadIdx.y")
    for index in range(2):
        copy = sch.cache_read(block, index, "shared")
        sch.compute_at(copy, k0)
        _, y, x, vector = sch.split(sch.fuse(*sch.get_loops(copy)[-2:]), [None, 2, lanes, 4])
        sch.bind(x, "threadIdx.x")
        sch.bind(y, "threadIdx.y")
        sch.vectorize(vector)
        sch.storage_align(copy, 0, axis=-2, factor=32, offset=pad)
    a, b = (sch.cache_read(block, n, f"wmma.matrix_{x}") for n, x in enumerate("ab"))
    sch.compute_at(a, k1)
    sch.compute_at(b, k1)
    store = sch.cache_write(block, 0, "wmma.accumulator")
    sch.reverse_compute_at(store, warp)
    init = sch.decompose_reduction(block, k0)
    tiles = [tile(sch, *sch.get_loops(copy)[-2:], 16, 16)[2] for copy in (a, b, store)]
    if pack:
        for owner in (a, b, block):
            sch.transform_layout(owner, ("write", 0), packed)
    for loop, name in zip(tiles, (LOAD_A, LOAD_B, STORE)):
        sch.tensorize(loop, name)
    if blockize_first:
        (init,) = sch.get_child_blocks(init)
    sch.tensorize(sch.get_loops(init)[-2], FILL)
    sch.tensorize(sch.get_loops(inner)[-3], MULTIPLY)
    return sch


@pytest.mark.parametrize("blockize_first", [True, False])
@pytest.mark.parametrize("pack", [False, True])
def test_plain_and_packed_fragments(blockize_first, pack):
    placed = assert_right(wmma_schedule(64, 32, 32, blockize_first, pack))
    assert shapes(placed)["C_wmma.accumulator"] == ((2, 2, 16, 16) if pack else (32, 32))


def test_fragments_whose_origins_are_not_zero():
    assert shapes(assert_right(wmma_schedule(64, 32, 64, fragments=1)))["A_shared"] == (32, 32)


def test_blockize_leaves_loops_as_in_tvm():
    sch = Schedule(mixed_matmul(32, 48, 64))
    loops = [sch.split(x, [None, 16]) for x in sch.get_loops("C")]
    sch.reorder(*(loop for level in zip(*loops) for loop in level))
    outer = sch.blockize(loops[0][1])
    assert (extents(sch, outer), extents(sch, "C")) == ([2, 3, 4], [16, 16, 16])
    init = sch.decompose_reduction(outer, loops[2][0])
    assert (extents(sch, init), extents(sch, "C_init")) == ([2, 3], [16, 16])
    assert sch.get_block("C_o_init") == init and sch.get_block("C_o_update") == outer


def assert_broken(sch, words, target="cuda", **options):
    with refused(sch, words) as caught:
        tirsched.lower(sch.program, target, **options)
    assert any(f.severity == "error" for f in tirsched.check(sch.program, target, **options))
    return caught.value.witness


def test_a_stride_of_34_halves():
    assert assert_broken(wmma_schedule(32, 16, 32, pad=2, fragments=1), "clause: stride")


def test_a_block_without_whole_warps():
    assert_broken(wmma_schedule(32, 16, 32, lanes=4, fragments=1), "clause: lanes")


def test_the_wrong_target():
    assert_broken(wmma_schedule(32, 16, 32, fragments=1), "clause: target", "rocm", arch="gfx942")


def fill_and_store(rows=16, row=0, column=0, where=None, outer="blockIdx.x"):
    """Stores a fragment from `row` of its buffer to `column` of the output."""
    sch = Schedule(
        program(
            f"Y[32, 16, 32] | F[32, {rows}, 16]@wmma.accumulator",
            stage("F", f"t:32 i:{rows} j:16", "F[t, i, j] = 0", where=where),
            stage(
                "Y", "t:32 i:16 j:16", f"Y[t, i, j + {column}] = F[t, i + {row}, j]", where=where
            ),
            dtype="float32",
        )
    )
    t = sch.merge(sch.get_loops("F")[0], sch.get_loops("Y")[0])
    sch.bind(t, outer)
    sch.tensorize(sch.split(sch.get_loops("F")[1], [None, 16])[1], FILL)
    sch.tensorize(sch.get_loops("Y")[1], STORE)
    return sch


def test_a_fragment_at_row_16_is_right_and_one_at_row_8_is_refused():
    assert_right(fill_and_store(rows=32, row=16))
    assert assert_broken(fill_and_store(rows=32, row=8), "clause: origin").cell[-2] == 8


def test_a_misaligned_address():
    assert assert_broken(fill_and_store(column=2), "clause: address").cell == (0, 0, 2)


def test_lanes_that_name_different_tiles():
    with pytest.raises(ScheduleError, match="lane"):
        tirsched.lower(fill_and_store(outer="threadIdx.x").program, "cuda")


def test_a_collective_under_a_guard_on_the_lane():
    with pytest.raises(ScheduleError, match="lane"):
        tirsched.lower(fill_and_store(where="t < 5", outer="threadIdx.x").program, "cuda")


def test_a_fragment_that_plain_loops_touch():
    sch = fill_and_store()
    sch.undo()
    assert_broken(sch, "only intrinsics")


def test_a_narrowed_shape_that_the_intrinsic_cannot_divide():
    meaning = program("A[4] C[4]", stage("C", "i:4", "C[i] = A[i] + 1"))
    operands = {"A": tirsched.Operand(shape_multiple=4)}
    tirsched.Intrinsic("add_one_to_rows_of_4", meaning, operands=operands).register()
    sch = Schedule(program("X[9] Y[8]", stage("Y", "i:8", "Y[i] = X[i] + 1")))
    sch.tensorize(sch.split(sch.get_loops("Y")[0], [None, 4])[1], "add_one_to_rows_of_4")
    assert_broken(sch, "clause: shape", "cpu")


def test_a_mismatch_shows_only_the_difference():
    sch = Schedule(mixed_matmul(16, 16, 8))
    for index, x in enumerate("ab"):
        sch.cache_read("C", index, f"wmma.matrix_{x}")
    sch.cache_write("C", 0, "wmma.accumulator")
    i, _, _ = sch.get_loops("C")
    sch.decompose_reduction("C", i)
    with refused(sch, "k has extent 8, the intrinsic needs 16", ScheduleError):
        sch.tensorize(i, MULTIPLY)


EVEN, UNEVEN = (32, 32, 32), (35, 19, 21)


@pytest.mark.parametrize(
    ("using", "dtype", "sizes"),
    [
        *(
            (using, "float16", sizes)
            for using in ("wmma", "mma", "mfma")
            for sizes in (EVEN, UNEVEN)
        ),
        *(("wmma", "bfloat16", EVEN), ("wmma", "int8", UNEVEN), ("mma", "bfloat16", (1, 1, 1))),
        *(("mfma", "bfloat16", UNEVEN), ("mfma", "float32", EVEN), ("mfma", "int8", UNEVEN)),
        *(("cpu", dtype, UNEVEN) for dtype in ("float16", "bfloat16", "float64", "int8")),
        *(("cpu", "float32", sizes) for sizes in ((64, 128, 32), (67, 131, 5), (1, 1, 1))),
    ],
)
def test_the_library_multiplies(using, dtype, sizes):
    (m, n, k), rng = sizes, np.random.default_rng(0)
    scheduled = tirsched.library.matmul(m, n, k, dtype, using).program
    kind = np.dtype(getattr(ml_dtypes, dtype, dtype))
    a, b = (rng.integers(-3, 4, (rows, k)).astype(kind) for rows in (m, n))
    c = np.ones((m, n), "int32" if dtype == "int8" else kind)
    if using == "cpu":
        tirsched.build(scheduled)(a, b, c)
    else:
        assert tirsched.check(scheduled, "rocm" if using == "mfma" else "cuda") == []
        tirsched.simulate(scheduled, a, b, c)
    np.testing.assert_array_equal(c, (a.astype(float) @ b.astype(float).T).astype(c.dtype))
