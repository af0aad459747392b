"""`verify` on what TVM's own scheduler makes, right and wrong."""

import zlib

import numpy as np
import pytest
import tvm
from support.arrays import assert_same
from support.replay import inputs_and_results, results_of
from support.topi import WORKLOADS, sketches, workload
from tvm import te

from tirsched import build, parse, to_tvm
from tirsched.audit import verify
from tirsched.errors import IllegalSchedule
from tirsched.interop.from_tvm import from_tvm


def _refusal(function, sch):
    with pytest.raises(IllegalSchedule) as caught:
        verify(function, sch.mod)
    return caught.value


def _built_results(function, seed):
    rng = np.random.default_rng(seed)
    shapes = [[extent.value for extent in buffer.shape] for buffer in from_tvm(function).buffers]
    tensors = [tvm.runtime.tensor(rng.random(shape, "float32")) for shape in shapes]
    tvm.compile(function, target="llvm")["main"](*tensors)
    return np.concatenate([tensor.numpy().ravel() for tensor in tensors])


def _tvm_gets_it_wrong(function, sch):
    # Scratch is recycled, so no run before the scheduled one may have had the same inputs.
    seed = zlib.crc32(sch.mod.script().encode())
    return not np.allclose(_built_results(sch.mod, seed), _built_results(function, seed))


def _pair(m, n):
    a = te.placeholder((m, n), name="A")
    b = te.compute((m, n), lambda i, j: a[i, j] * 2, name="B")
    return a, te.compute((m, n), lambda i, j: b[i, j] + 1, name="C")


def _tiles_that_straddle_rows(m, n):
    function = te.create_prim_func(list(_pair(m, n)))
    sch = tvm.s_tir.Schedule(function)
    tile, _ = sch.split(sch.fuse(*sch.get_loops("B")), [None, 32])
    sch.reverse_compute_at("C", tile)
    return function, sch


def _init_above_overlapping_tiles(n, depth):
    a, k = te.placeholder((n + 1, depth), name="A"), te.reduce_axis((0, depth), "k")
    b = te.compute((n + 1,), lambda i: te.sum(a[i, k], k), name="B")
    function = te.create_prim_func([a, te.compute((n,), lambda i: b[i] + b[i + 1], name="C")])
    sch = tvm.s_tir.Schedule(function)
    tile, _ = sch.split(sch.get_loops("C")[0], [None, 4])
    sch.compute_at("B", tile)
    sch.decompose_reduction("B", tile)
    return function, sch


def _producer_below_its_consumer(m, n):
    a, c = _pair(m, n)
    function = te.create_prim_func([a, c, te.compute((m, n), lambda i, j: a[i, j] - 1, name="D")])
    sch = tvm.s_tir.Schedule(function)
    sch.reverse_compute_at("B", sch.get_loops("D")[0])
    return function, sch


@pytest.mark.parametrize(
    ("miscompile", "kind", "cell"),
    [
        (_tiles_that_straddle_rows, "uninitialised", (0, 0)),
        (_init_above_overlapping_tiles, "reduction", (4,)),
        (_producer_below_its_consumer, "dependence", (0, 0)),
    ],
)
def test_miscompiles_are_caught_at_any_size(miscompile, kind, cell):
    assert _tvm_gets_it_wrong(*miscompile(64, 48))
    witness = _refusal(*miscompile(64, 48)).witness
    assert (witness.kind, witness.buffer, witness.cell) == (kind, "B", cell)
    assert witness.lines
    assert _refusal(*miscompile(4096, 1200)).witness.buffer == "B"


def test_straddling_tiles_go_wrong_only_once_tvm_moves_the_allocation():
    function, sch = _tiles_that_straddle_rows(64, 48)
    assert "TVM's build allocates B afresh" in str(_refusal(function, sch))
    imported, parsed = from_tvm(sch.mod), parse(sch.mod["main"].script())
    cause = r"TVM's build allocates B afresh(.|\n)*B\[0, 0\]"
    with pytest.raises(IllegalSchedule, match=cause):
        verify(from_tvm(function), imported)
    with pytest.warns(UserWarning, match=cause):
        verify(from_tvm(function), parsed)
    for program in imported, parsed:
        inputs, expected = inputs_and_results(function)
        assert_same(expected, results_of(build(program), inputs))
    planned = tvm.s_tir.transform.PlanAndUpdateBufferAllocationLocation()(sch.mod)
    with pytest.raises(IllegalSchedule) as caught:
        verify(function, from_tvm(planned))
    assert caught.value.witness.iterations == _refusal(function, sch).witness.iterations


@pytest.mark.filterwarnings("error")
def test_tiles_of_whole_rows_are_right_in_tvm_too():
    function, sch = _tiles_that_straddle_rows(64, 16)
    verify(from_tvm(function), from_tvm(sch.mod))
    assert not _tvm_gets_it_wrong(function, sch)
    verify(function, sch.mod)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(WORKLOADS))[:11])
def test_metaschedule_design_space_is_proved(seed, name):
    function = workload(name, realistic=seed % 2)
    before, candidates = from_tvm(function), list(sketches(function, seed % 5))
    assert candidates
    for candidate in candidates[1::2][:3]:
        assert verify(before, candidate.mod) is None


def _relabel_iterators(sch):
    sch.transform_block_layout("T_matmul_NN", lambda i, j, k: (j, i, k))


def _fuse_iterators(sch):
    sch.transform_block_layout("T_matmul_NN", lambda i, j, k: (i * 15 + j, k // 7, k % 7))


def _blockize(sch):
    i, j, k = sch.get_loops("T_matmul_NN")
    (io, ii), (jo, ji), (ko, ki) = (sch.split(x, [None, n]) for x, n in ((i, 3), (j, 5), (k, 7)))
    sch.reorder(io, jo, ko, ii, ji, ki)
    sch.decompose_reduction(sch.blockize(ii), ko)


def _reindex_and_pad(sch):
    for buffer in ("read", 0), ("read", 1), ("write", 0):
        sch.reindex("T_matmul_NN", buffer)
    sch.pad_einsum("T_matmul_NN", [4, 4, 4])


def _repack(sch):
    for kind, cache in (("read", sch.cache_read), ("write", sch.cache_write)):
        cache("T_matmul_NN", 0, "global")
        sch.transform_layout("T_matmul_NN", (kind, 0), lambda i, j: (j * 2 + i // 3, i % 3))


def _partition(sch):
    sch.loop_partition(sch.get_loops("T_matmul_NN")[1], [4, None])


def _factor(sch):
    sch.rfactor(sch.split(sch.get_loops("T_matmul_NN")[2], [None, 4])[1], 0)


@pytest.mark.parametrize(
    "steps",
    [
        _relabel_iterators,
        _fuse_iterators,
        _blockize,
        _reindex_and_pad,
        _repack,
        _partition,
        _factor,
    ],
)
def test_steps_that_change_iterators_and_buffers_are_proved(steps):
    function = workload("matmul", realistic=False)
    sch = tvm.s_tir.Schedule(function)
    steps(sch)
    assert from_tvm(sch.mod) != from_tvm(function)
    verify(function, sch.mod)


def test_a_rolling_buffer_is_proved():
    a = te.placeholder((18,), name="A")
    b = te.compute((18,), lambda i: a[i] * 2, name="B")
    function = te.create_prim_func([a, te.compute((16,), lambda i: b[i] + b[i + 2], name="C")])
    sch = tvm.s_tir.Schedule(function)
    sch.compute_at("B", sch.split(sch.get_loops("C")[0], [None, 4])[0])
    sch.rolling_buffer("B", 0)
    assert not _tvm_gets_it_wrong(function, sch)
    verify(function, sch.mod)


def _reversals(kind, outputs):
    """Each output's rows go through the one row of scratch."""
    nests = (
        f"""
    for i in T.{kind}(8):
        for j in range(16):
            with T.block("S{name}"):
                vi, vj = T.axis.remap("SS", [i, j])
                S[vj] = A[vi, vj] * 2
        for j in range(16):
            with T.block("{name}"):
                vi, vj = T.axis.remap("SS", [i, j])
                {name}[vi, vj] = S[15 - vj] + 1"""
        for name in outputs
    )
    params = ", ".join(f"{name}: T.Buffer((8, 16))" for name in f"A{outputs}")
    head = f"@T.prim_func\ndef f({params}):\n    S = T.alloc_buffer((16,))"
    return to_tvm(parse(head + "".join(nests)))


def test_scratch_that_tvm_leaves_outside_a_parallel_loop_races():
    verify(_reversals("serial", "B"), _reversals("parallel", "B"))
    with pytest.raises(IllegalSchedule, match="TVM's build keeps one copy of S") as caught:
        verify(_reversals("serial", "BC"), _reversals("parallel", "BC"))
    assert caught.value.witness.kind == "race"
