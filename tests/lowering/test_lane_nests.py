"""Plain loops on fragments: inferred layouts, reductions across lanes, and what is refused."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support.cuda_on_host import compile_for_host
from support.fragment_programs import FAMILIES, RandomProgram

import tirsched
from tirsched import ir
from tirsched.checker.placed import placed_faults
from tirsched.diagnostics import decisive
from tirsched.errors import IllegalSchedule, SimulationError
from tirsched.hardware.target import Target
from tirsched.intrinsics import family
from tirsched.lowering import lower

HOPPER = Target("cuda", "sm_90a")
MMA = family("mma")


def program(*stages, rows=16, columns=32, scratch=""):
    """F starts as X. A stage is a name, its axes' kinds (i, j; "-" for none) and its lines."""
    text = f"""
@T.prim_func
def f(X: T.Buffer(({rows}, {columns})), Y: T.Buffer(({rows}, {columns}))):
    F = T.alloc_buffer(({rows}, {columns}), scope="warp")
    G = T.alloc_buffer(({rows}, {columns}), scope="warp")
    R = T.alloc_buffer(({rows},), scope="warp")
    C = T.alloc_buffer(({columns},), scope="warp")
    {scratch}
    for b in T.thread_binding(1, thread="blockIdx.x"):"""
    for name, kinds, *lines in (("fill", "SS", "F[] = 0"), ("load", "SS", "F[] += X[]"), *stages):
        axes = [axis for axis, kind in zip("ij", kinds) if kind != "-"]
        loops, names = ", ".join(axes), ", ".join(f"v{axis}" for axis in axes)
        text += f"""
        for {loops} in T.grid({", ".join(str(rows if x == "i" else columns) for x in axes)}):
            with T.block("{name}"):
                {names} = T.axis.remap("{kinds.strip("-")}", [{loops}])"""
        text += "".join(f"\n{' ' * 16}{line.replace('[]', '[vi, vj]')}" for line in lines)
    return tirsched.Schedule(tirsched.parse(text))


def tensorized(sch, block, intrinsic, shape):
    *_, i, j = sch.get_loops(block)
    (_, i), (outer, _) = sch.split(i, [None, shape[0]]), sch.split(j, [None, shape[1]])
    sch.reorder(outer, i)
    sch.tensorize(i, intrinsic)
    return sch


def on_mma(*stages, **options):
    return tensorized(program(*stages, **options), "fill", MMA.fill, MMA.shape).program


def reduction(name, kinds, cell, start, update):
    return name, kinds, "with T.init():", f"    {cell} = {start}", f"{cell} = {update}"


ROW_MAX = reduction("max", "SR", "R[vi]", "-99", "T.max(R[vi], F[])")
COLUMN_SUM = reduction("sum", "RS", "C[vj]", "1", "C[vj] + F[]")
CENTRED = ROW_MAX, COLUMN_SUM, ("out", "SS", "Y[] = F[] - R[vi] + C[vj]")


def centred(x):
    return x - x.max(1, keepdims=True) + x.sum(0) + 1


def result(run, shape=(16, 32)):
    x, y = np.random.default_rng(0).integers(-99, 99, shape).astype("f4"), np.zeros(shape, "f4")
    run(x, y)
    return x, y


def assert_computes(program, expected, shape=(16, 32)):
    placed = tirsched.lower(program, "cuda", arch="sm_90a")
    x, y = result(partial(tirsched.simulate, placed), shape)
    np.testing.assert_array_equal(y, expected(x))
    return placed


def local_shapes(placed):
    buffers = (b for b in ir.touched_buffers(*placed.body) if b.scope == "local")
    return {b.name: tuple(extent.value for extent in b.shape) for b in buffers}


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_agree_with_numpy(seed):
    case = RandomProgram(seed)
    placed = tirsched.lower(case.scheduled(), case.target, arch=case.arch)
    case.check(partial(tirsched.simulate, placed))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [n for n in range(36) if FAMILIES[n % len(FAMILIES)][1] == "cuda"])
def test_random_programs_agree_with_numpy_on_a_gpu(seed):
    case = RandomProgram(seed)
    case.check(tirsched.build(case.scheduled(), "cuda", arch="sm_90a"))


@pytest.fixture(scope="module")
def placement():
    found = lower(on_mma(*CENTRED), HOPPER)
    assert not list(found.faults())
    return found


def test_rows_and_columns_reduce_in_the_simulator_and_in_generated_code(placement):
    for run in (partial(tirsched.simulate, placement.program), compile_for_host(placement.program)):
        x, y = result(run)
        np.testing.assert_array_equal(y, centred(x))


def test_a_lane_keeps_only_its_rows_and_columns(placement):
    shapes = local_shapes(placement.program)
    assert (shapes["R"], shapes["C"]) == ((2,), (8,))
    assert not any(isinstance(stmt, ir.Barrier) for stmt in ir.walk(*placement.program.body))


def test_a_column_of_a_warpgroup_is_reduced_across_its_warps():
    unit = family("wgmma", shape=(64, 8, 16))
    sch = tensorized(program(*CENTRED, rows=64, columns=8), "fill", unit.fill, unit.shape)
    assert_computes(sch.program, centred, (64, 8))


def test_a_local_copy_shrinks_to_the_lanes_share():
    sch = tensorized(program(("out", "SS", "Y[] = F[] * 2")), "fill", MMA.fill, MMA.shape)
    sch.cache_read("out", "F", "local")
    assert local_shapes(assert_computes(sch.program, lambda x: x * 2))["F_local"] == (2, 8)


def test_a_buffer_is_spread_as_its_readers_need():
    stages = ("bias", "-S", "C[vj] = X[0, vj]"), ("out", "SS", "Y[] = F[] + C[vj]")
    assert local_shapes(assert_computes(on_mma(*stages), lambda x: x + x[0]))["C"] == (8,)


def test_a_buffer_whose_readers_disagree_is_kept_whole():
    stages = ("bias", "-S", "C[vj] = X[0, vj]"), ("out", "SS", "Y[] = F[] + C[vj] * C[vi]")
    placed = assert_computes(on_mma(*stages), lambda x: x + x[0] * x[0, :16, None])
    assert local_shapes(placed)["C"] == (32,)


def test_one_column_can_go_to_memory():
    stages = ("pick", "S-", "R[vi] = F[vi, 3]"), ("out", "S-", "Y[vi, 0] = R[vi]")
    assert_computes(on_mma(*stages), lambda x: np.pad(x[:, 3:4], ((0, 0), (0, 31))))


def test_a_running_maximum_under_a_loop_and_a_uniform_test():
    text = """
@T.prim_func
def f(X: T.Buffer((16, 64)), Y: T.Buffer((16, 64))):
    F = T.alloc_buffer((16, 64), scope="warp")
    R = T.alloc_buffer((16,), scope="warp")
    for b in T.thread_binding(1, thread="blockIdx.x"):
        for t in range(4):
            for i, j in T.grid(16, 16):
                with T.block("fill"):
                    vi = T.axis.spatial(16, i)
                    vj = T.axis.spatial(64, t * 16 + j)
                    F[vi, vj] = T.float32(0)
            if t != 2:
                for i, j in T.grid(16, 16):
                    with T.block("max"):
                        vi = T.axis.spatial(16, i)
                        vj = T.axis.reduce(64, t * 16 + j)
                        with T.init():
                            R[vi] = T.float32(-99)
                        R[vi] = T.max(R[vi], F[vi, vj] + X[vi, vj])
        for i, j in T.grid(16, 64):
            with T.block("out"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = R[vi]
"""
    sch = tirsched.Schedule(tirsched.parse(text))
    sch.tensorize(sch.get_loops("fill")[-2], MMA.fill)

    def expected(x):
        return np.delete(x, np.s_[32:48], 1).max(1, keepdims=True) + 0 * x

    assert_computes(sch.program, expected, (16, 64))


def test_casts_into_a_fragment_round_in_pairs():
    stages = ("cast", "SS", 'H[] = T.Cast("float16", F[] * 33.25)'), ("out", "SS", "Y[] = H[]")
    text = 'H = T.alloc_buffer((16, 32), "float16", scope="warp")'
    meaning = """
@T.prim_func
def widen(H: T.Buffer((16, 16), "float16"), Y: T.Buffer((16, 16))):
    for i, j in T.grid(16, 16):
        Y[i, j] = H[i, j]
"""
    layout = tirsched.intrinsics.lookup(MMA.compute).operands["A"].layout
    operands = {"H": tirsched.intrinsics.Operand(scope="warp", layout=layout)}
    tirsched.intrinsics.Intrinsic("widen_pairs", meaning, lanes=32, operands=operands).register()
    sch = tensorized(program(*stages, scratch=text), "fill", MMA.fill, MMA.shape)
    placed = tirsched.lower(tensorized(sch, "out", "widen_pairs", MMA.shape).program, "cuda")
    kernel = compile_for_host(placed)
    x, y = result(kernel)
    np.testing.assert_array_equal(y, (x * 33.25).astype("f2"))
    assert re.search(r"tirsched_round_f16x2\(\(&\(b_H_ptr", kernel.source)


def wide_and_narrow(wide, narrow):
    whole, part = (family("wgmma", shape=(64, n, 16)) for n in (wide, narrow))
    sch = program(("out", "SS", "Y[] = F[]"), rows=64, columns=48)
    tensorized(sch, "fill", part.fill, part.shape)
    return tensorized(sch, "out", whole.store, whole.shape).program


@pytest.mark.parametrize(("first", "second"), [(48, 16), (8, 24)])
def test_a_call_may_take_a_slice_of_a_wider_fragment(first, second):
    assert_computes(wide_and_narrow(first, second), lambda x: x, (64, 48))


def refusal(program):
    with pytest.raises(IllegalSchedule) as caught:
        tirsched.lower(program, "cuda", arch="sm_90a")
    return caught.value


def test_slices_must_not_straddle_tiles():
    assert "cut it into fragments of 64 × 16 and of 64 × 24" in str(
        refusal(wide_and_narrow(24, 16))
    )


def test_a_disagreement_names_the_blocks():
    stages = ("copy", "SS", "G[] = F[]"), ("out", "SS", "Y[] = F[] + G[vj, vi]")
    error = refusal(on_mma(*stages, columns=16))
    assert (error.witness.kind, error.witness.buffer) == ("contract", "G")
    for words in ('in block "out"', f'{MMA.fill} in block "fill_o"', 'because of block "copy"'):
        assert words in str(error)


def test_a_scan_along_lanes_is_refused():
    start = "start", "S-", "R[vi] = 0"
    error = refusal(on_mma(start, ("scan", "SS", "R[vi] = R[vi] + F[]", "Y[] = R[vi]")))
    assert 'in block "scan", several lanes would each have a part of a cell of R' in str(error)


def on_shuffles(**fields):
    return lambda s: replace(s, **fields) if isinstance(s, ir.ThreadReduce) and s.op == "+" else s


def without_shuffles(stmt):
    if not isinstance(stmt, ir.ThreadReduce):
        return stmt
    return ir.Store(stmt.result, (ir.integer(0),), ir.Load(stmt.partial, (ir.integer(0),)))


def with_rows_swapped(stmt):
    def swap(expr):
        if not isinstance(expr, ir.Load) or expr.buffer.name != "R":
            return expr
        return ir.Load(expr.buffer, (ir.index_op("-", 1, expr.indices[0]),))

    is_last = isinstance(stmt, ir.Store) and stmt.buffer.name.startswith("Y")
    return ir.map_exprs((stmt,), swap) if is_last else stmt


@pytest.mark.parametrize(
    "tamper", [on_shuffles(stride=1), on_shuffles(segment=4), without_shuffles, with_rows_swapped]
)
def test_a_broken_pass_is_refuted(placement, tamper):
    broken = replace(placement.program, body=ir.map_stmts(placement.program.body, tamper))
    fault = decisive(placed_faults(placement.scheduled, broken, HOPPER), broken)
    assert fault.severity == "error"
    x, y = result(partial(tirsched.simulator.execute, broken))
    assert not np.array_equal(y, centred(x))


def test_a_shuffle_cannot_stride_out_of_its_warp(placement):
    body = ir.map_stmts(placement.program.body, on_shuffles(stride=8))
    fault = next(placed_faults(placement.scheduled, replace(placement.program, body=body), HOPPER))
    assert (fault.kind, fault.severity) == ("contract", "error")
    assert "would shuffle between warps" in fault.summary


def test_only_one_lane_may_add_a_row_to_memory():
    start = "start", "S-", "Y[vi, 0] = 5"
    found = lower(on_mma(start, ("sum", "SR", "Y[vi, 0] += F[]")), HOPPER)
    assert not list(found.faults())

    def unguarded(stmt):
        return stmt.body if isinstance(stmt, ir.If) and ir.read_buffers(stmt) else stmt

    broken = replace(found.program, body=ir.map_stmts(found.program.body, unguarded))
    assert decisive(placed_faults(found.scheduled, broken, HOPPER), broken).severity == "error"
    with pytest.raises(SimulationError, match="race on Y"):
        result(partial(tirsched.simulator.execute, broken))
