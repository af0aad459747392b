"""stmatrix takes the place of plain stores from fragments to shared memory, where it can."""

import re

import numpy as np
import pytest
from support.hopper import random_arrays

import tirsched
from tirsched import ir
from tirsched.intrinsics import family, lookup
from tirsched.simulator import execute


def staged(using, dtype="float16", transposed=False, columns=32, padding=None, explicit=False):
    """Y = 0 + X in an accumulator, which is narrowed into shared memory and copied from there."""
    cores = family(using, **({"shape": (64, columns, 16)} if using == "wgmma" else {}))
    rows, order = cores.shape[0], -1 if transposed else 1
    cell = ", ".join(("vi", "vj")[::order])
    sch = tirsched.Schedule(
        tirsched.parse(f"""
@T.prim_func
def f(X: T.Buffer(({rows}, {columns})), Y: T.Buffer({(rows, columns)[::order]}, "{dtype}")):
    C = T.alloc_buffer(({rows}, {columns}), scope="warp")
    S = T.alloc_buffer({(rows, columns)[::order]}, "{dtype}", scope="shared")
    for _ in T.thread_binding(1, thread="blockIdx.x"):
        for i, j in T.grid({rows}, {columns}):
            with T.block("C"):
                vi, vj = T.axis.remap("SS", [i, j])
                C[vi, vj] = 0.0
        for i, j in T.grid({rows}, {columns}):
            with T.block("S"):
                vi, vj = T.axis.remap("SS", [i, j])
                S[{cell}] = T.Cast("{dtype}", C[vi, vj] + X[vi, vj])
        for i, j in T.grid{(rows, columns)[::order]}:
            with T.block("Y"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = S[vi, vj]
""")
    )

    def tensorize(block, width, name):
        i, j = sch.get_loops(block)[-2:]
        sch.reorder(sch.split(j, [None, width])[0], i)
        sch.tensorize(i, name)

    tensorize("C", cores.shape[1], cores.fill)
    if padding is None:
        sch.swizzle("S", 0, 32)
    else:
        sch.storage_align("S", 0, axis=0, factor=16, offset=padding)
    if explicit:
        tensorize(sch.cache_write("S", 0, "warp"), 16, f"stmatrix_{rows}x16_f16")
    _, lane = sch.split(sch.fuse(*sch.get_loops("Y")[-2:]), [None, cores.lanes])
    sch.bind(lane, "threadIdx.x")
    return sch.program


def calls(placed):
    return [s.intrinsic for s in ir.walk(*placed.body) if isinstance(s, ir.IntrinsicCall)]


def assert_copies(run, program, transposed):
    x, y = random_arrays(program.params)
    x = np.random.default_rng(0).integers(0, 256, x.shape).astype("float32")
    run(x, y)
    np.testing.assert_array_equal(y.astype("float32"), x.T if transposed else x)


CASES = {
    "stmatrix_16x16_f16": {"using": "mma", "padding": 8},
    "stmatrix_16x16_bf16_trans": {"using": "mma", "dtype": "bfloat16", "transposed": True},
    "stmatrix_64x16_f16": {"using": "wgmma", "explicit": True},
    "stmatrix_64x16_f16_trans": {"using": "wgmma", "transposed": True, "padding": 8},
}


@pytest.mark.parametrize("name", CASES)
def test_a_fragment_goes_to_shared_memory_by_stmatrix(name):
    placed = tirsched.lower(staged(**CASES[name]), "cuda", arch="sm_90a")
    assert calls(placed) == [name]
    assert_copies(lambda *args: execute(placed, *args), placed, "trans" in name)


@pytest.mark.parametrize(
    ("options", "arch"),
    [
        ({"using": "mma"}, "sm_80"),
        ({"using": "mma", "padding": 2}, "sm_90"),
        ({"using": "wgmma", "columns": 24, "padding": 8}, "sm_90a"),
    ],
)
def test_plain_stores_stay_where_stmatrix_cannot_serve(options, arch):
    assert calls(tirsched.lower(staged(**options), "cuda", arch=arch)) == []


@pytest.mark.parametrize("name", CASES)
def test_the_instruction_stores_each_cell_where_the_meaning_does(name):
    """By the PTX ISA: lane 8 m + r names row r of matrix m, and register m of lane 4 r + p holds
    columns 2 p and 2 p + 1 of that row. With .trans, rows and columns change places.
    """
    record = lookup(name)
    held, address = record.operands["X"].layout, record.operands["Y"].lane_address
    flips = bool(re.search(r"\.x4\.trans\.", record.implementation["cuda"]))
    for lane, element in np.ndindex(record.lanes, 8):
        place = (lane % 32 // 4, lane % 4 * 2 + element % 2)
        r, column = place[::-1] if flips else place
        row, first = address(lane // 32 * 32 + element // 2 * 8 + r)
        assert (row, first + column) == held(lane, element)[:: -1 if "trans" in name else 1]


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_the_hardware_stores_matrices(name):
    program = staged(**CASES[name])
    assert_copies(tirsched.build(program, "cuda", arch="sm_90a"), program, "trans" in name)
