"""An ordinary access and an asynchronous one to the same cell need a proxy fence between them."""

import pytest

import tirsched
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
