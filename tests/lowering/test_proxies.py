"""An ordinary access and an asynchronous one to the same cell need a proxy fence between them."""

from dataclasses import replace

import numpy as np
import pytest
from support.workloads import program, stage

import tirsched
from tirsched import ir, lowering
from tirsched import script as T


@T.prim_func
def smooth(X: T.Buffer((34, 64), "float32"), Y: T.Buffer((32, 64), "float32")):
    for i, j in T.grid(32, 64):
        with T.block("smooth"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = X[vi, vj] + X[vi + 1, vj] + X[vi + 2, vj]


def stencil(specialize):
    sch = tirsched.Schedule(smooth)
    i, j = sch.get_loops("smooth")
    step, _ = sch.split(i, factors=[None, 4])
    sch.bind(j, "threadIdx.x")
    tile = sch.cache_read("smooth", 0, "shared")
    sch.compute_at(tile, step)
    sch.async_copy(tile, "tma")
    sch.pipeline(step, 3)
    if specialize:
        sch.specialize(step)
    return sch.program


@pytest.mark.parametrize("specialize", [False, True])
def test_a_slot_that_ordinary_loads_read_is_fenced_before_its_release(specialize):
    ptx = tirsched.build(stencil(specialize), "cuda", arch="sm_90a").assembly
    after_the_loads = ptx[ptx.rindex("ld.shared") :]
    assert "fence.proxy.async" in after_the_loads[: after_the_loads.index("mbarrier.arrive")]


def reversed_and_sent(reads_output):
    """Threads fill a tile that TMA stores. They may first read the very cells that it goes to."""
    old = " + Y[vi, vj]" * reads_output
    sch = tirsched.Schedule(
        tirsched.parse(f"""
@T.prim_func
def f(X: T.Buffer((4, 64)), Y: T.Buffer((4, 64))):
    S = T.alloc_buffer((4, 64), scope="shared")
    for i in range(4):
        for j in T.thread_binding(64, thread="threadIdx.x"):
            with T.block("S"):
                vi, vj = T.axis.remap("SS", [i, j])
                S[vi, vj] = X[vi, 63 - vj]{old}
        for j in range(64):
            with T.block("Y"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = S[vi, vj]
""")
    )
    sch.async_copy("Y", "tma")
    return sch.program


CASES = {
    "refill": (lambda: stencil(False), "shared"),
    "refill by a producer warp": (lambda: stencil(True), "shared"),
    "store": (lambda: reversed_and_sent(False), "shared"),
    "store over cells that were read": (lambda: reversed_and_sent(True), "global"),
}


def tamperings(body, fence):
    """The fence is gone, too early, too late or too weak."""
    siblings = next(ir.children(s) for s in ir.walk(*body) if fence in ir.children(s))
    before, after = siblings[siblings.index(fence) - 1], siblings[siblings.index(fence) + 1]
    without = ir.replace_stmt(body, fence, ())
    yield without
    yield ir.replace_stmt(without, before, (fence, before))
    if isinstance(after, ir.Barrier):
        yield ir.replace_stmt(without, after, (after, fence))
    if fence.kind == "global":
        yield ir.replace_stmt(body, fence, ir.Fence("shared"))


@pytest.mark.parametrize("case", CASES)
def test_the_checker_and_the_simulator_both_notice_a_fence_that_is_gone_or_astray(case):
    make, kind = CASES[case]
    placement = lowering.lower(make(), None)
    placed = placement.program
    arrays = [np.ones([extent.value for extent in b.shape], b.dtype) for b in placed.buffers]
    assert not list(placement.faults())
    tirsched.simulate(placed, *arrays)
    (fence,) = (stmt for stmt in ir.walk(*placed.body) if isinstance(stmt, ir.Fence))
    assert fence.kind == kind
    for body in tamperings(placed.body, fence):
        broken = replace(placed, body=body)
        (fault,) = replace(placement, program=broken).faults()
        assert (fault.kind, fault.severity) == ("race", "error")
        assert "no proxy fence" in fault.details[-1]
        with pytest.raises(tirsched.SimulationError, match="no proxy fence"):
            tirsched.simulate(broken, *arrays)


def test_consumers_number_their_threads_in_32_bits():
    total = stage("S", "i:16 k+80", "S[i] = S[i] + X[i, k]", init="S[i] = 0")
    sch = tirsched.Schedule(program("X[16, 80] S[16]", total, dtype="float32"))
    rows, terms = sch.get_loops("S")
    step, row = sch.split(rows, factors=[None, 2])
    sch.bind(row, "threadIdx.y")
    sch.bind(sch.split(terms, factors=[None, 40])[1], "threadIdx.x")
    tile = sch.cache_read("S", 0, "shared")
    sch.compute_at(tile, step)
    sch.async_copy(tile, "tma")
    sch.pipeline(step, 2)
    sch.specialize(step)
    assert "(int64_t)" not in tirsched.build(sch.program, "cuda", arch="sm_90a").source
