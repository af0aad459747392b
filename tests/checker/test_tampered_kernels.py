"""A placed kernel is proved as it stands, so one wrong detail in it is refused."""

from dataclasses import replace

import pytest
from support.workloads import nodes, program, row_sum, stage

from tirsched import Schedule, ir, lowering
from tirsched.hardware.target import Target


def is_proved(placement, old=None, *new):
    placed = placement.program
    if old:
        placed = replace(placed, body=ir.replace_stmt(placed.body, old, new))
    return not any(fault.is_fatal for fault in replace(placement, program=placed).faults())


@pytest.fixture(scope="module")
def reversal():
    """Two warps reverse one row after another, through shared memory."""
    fill = stage("U", "i:3 j:40", "U[i, j] = X[i, j] * 2")
    use = stage("Y", "i:3 j:40", "Y[i, j] = U[i, 39 - j] + 1")
    sch = Schedule(program("X[3, 40] Y[3, 40] | U[3, 40]@shared", fill, use))
    sch.compute_at("U", sch.get_loops("Y")[0])
    for block in "UY":
        sch.bind(sch.get_loops(block)[-1], "threadIdx.x")
    placement = lowering.lower(sch.program, None)
    assert is_proved(placement)
    return placement


@pytest.fixture(scope="module")
def total():
    sch = Schedule(row_sum(2, 40))
    rows, terms = sch.get_loops("S")
    sch.bind(rows, "blockIdx.x")
    sch.bind(terms, "threadIdx.x")
    placement = lowering.lower(sch.program, None)
    assert is_proved(placement)
    return placement


@pytest.mark.parametrize("position", [0, 1])
def test_a_warp_barrier_does_not_order_two_warps(reversal, position):
    barrier = nodes(reversal.program, ir.Barrier)[position]
    assert not is_proved(reversal, barrier, ir.Barrier("warp"))


def test_a_barrier_that_one_thread_skips(reversal):
    (launch,), barrier = nodes(reversal.program, ir.Launch), nodes(reversal.program, ir.Barrier)[0]
    guarded = ir.If(ir.index_op("<", launch.axes[-1].var, 39), (replace(barrier),))
    assert not is_proved(reversal, barrier, guarded)


@pytest.mark.parametrize("position", [0, 1])
def test_a_barrier_that_the_middle_iteration_skips(reversal, position):
    (loop,) = nodes(reversal.program, ir.For)
    barrier = nodes(reversal.program, ir.Barrier)[position]
    guarded = ir.If(ir.index_op("!=", loop.var, 1), (replace(barrier),))
    assert not is_proved(reversal, barrier, guarded)


@pytest.mark.parametrize("threads", [39, 41])
def test_a_launch_with_the_wrong_number_of_threads(reversal, threads):
    (launch,) = nodes(reversal.program, ir.Launch)
    axes = (replace(launch.axes[-1], extent=ir.Const(threads)),)
    assert not is_proved(reversal, launch, replace(launch, axes=axes))


@pytest.mark.parametrize(
    "change", [{"op": "max"}, {"threads": ()}, {"segment": 4}, {"segment": 40}, {"segment": None}]
)
def test_a_reduction_across_threads_that_combines_otherwise(total, change):
    reduction, _ = nodes(total.program, ir.ThreadReduce)
    assert not is_proved(total, reduction, replace(reduction, **change))


def test_a_reduction_across_threads_that_overwrites_its_own_terms(total):
    for reduction in nodes(total.program, ir.ThreadReduce):
        assert not is_proved(total, reduction, replace(reduction, result=reduction.partial))


def test_a_barrier_between_the_lanes_of_a_vector():
    wave = stage("A", "i:64 j:4", "A[i + 1, j + 1, 0] = A[i, j, 0] + 1")
    sch = Schedule(program("A[65, 5, 2]", wave))
    rows, columns = sch.get_loops("A")
    sch.bind(rows, "threadIdx.x")
    sch.vectorize(columns)
    placement = lowering.lower(sch.program, None)
    assert is_proved(placement)
    (loop,) = nodes(placement.program, ir.For)
    assert not is_proved(placement, loop, replace(loop, kind="vectorized", body=loop.body[::-1]))


@pytest.mark.parametrize(
    "change",
    [{"warp_size": 64}, {"axes": "xy"}, {"axes": "xx"}],
    ids=["wide warps", "axes out of order", "one axis twice"],
)
def test_a_launch_numbers_its_threads_as_the_machine_does(change):
    sch = Schedule(program("X[2, 32] Y[2, 32]", stage("Y", "i:2 j:32", "Y[i, j] = X[i, j]")))
    for loop, axis in zip(sch.get_loops("Y"), "yx"):
        sch.bind(loop, f"threadIdx.{axis}")
    placement = lowering.lower(sch.program, Target.resolve("cuda", "sm_80"))
    (launch,) = placement.program.body
    axes = zip(launch.axes, change.get("axes", "yx"))
    change = {**change, "axes": tuple(replace(a, thread=f"threadIdx.{name}") for a, name in axes)}
    broken = replace(placement.program, body=(replace(launch, **change),))
    assert is_proved(placement)
    assert [fault.kind for fault in replace(placement, program=broken).faults()] == ["contract"]


def test_shared_memory_belongs_to_a_kernel(reversal):
    (launch,) = nodes(reversal.program, ir.Launch)
    (shared,) = (s for s in nodes(reversal.program, ir.Allocate) if s.buffer.is_shared)
    without = replace(launch, body=ir.replace_stmt(launch.body, shared, ()))
    assert not is_proved(reversal, launch, shared, without)
