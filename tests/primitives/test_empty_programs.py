"""On buffers with no cells and loops of no iterations, a step is taken or properly refused."""

import random
from contextlib import suppress

import pytest
from support.schedules import PRIMITIVES, Scheduler, assert_runs_alike, placed_or_none
from support.workloads import program, stage

from tirsched import Schedule, ScheduleError

pytestmark = pytest.mark.filterwarnings("ignore:.*annotation")

# The extents of the two loops, and the shape of the buffers.
EMPTY = [(0, 4, "0, 4"), (4, 0, "4, 0"), (0, 0, "0, 0"), (0, 4, "4, 4"), (4, 0, "4, 4")]


def pipeline(rows, columns, shape):
    length = shape.split(",")[0]
    return program(
        f"X[{shape}] Y[{length}] | U[{shape}] S[{length}]",
        stage("U", f"i:{rows} j:{columns}", "U[i, j] = X[i, j] * 2"),
        stage("S", f"i:{rows} k+{columns}", "S[i] = S[i] + U[i, k]", init="S[i] = 0"),
        stage("Y", f"i:{rows}", "Y[i] = S[i] + 1" if columns else "Y[i] = 1"),
    )


def _bound(sch):
    i, j = sch.get_loops("U")
    sch.bind(i, "blockIdx.x")
    return i, j


def _staged(sch):
    sch.set_scope("U", 0, "shared")
    return "U"


# Those that `Scheduler` does not take.
OTHER_STEPS = [
    lambda sch: sch.pipeline(sch.get_loops("S")[1], 2),
    lambda sch: sch.specialize(sch.get_loops("S")[1]),
    lambda sch: sch.async_copy(sch.cache_read("U", 0, "shared")),
    lambda sch: sch.swizzle(_staged(sch), 0, 32),
    lambda sch: sch.group(*sch.get_loops("U"), 2),
    lambda sch: sch.persist(sch.get_loops("U")[0], 2),
    lambda sch: sch.persist(_bound(sch)[0], 2),
    lambda sch: sch.split(sch.get_loops("U")[0], sch.sample_perfect_tile(sch.get_loops("U")[0], 2)),
    lambda sch: sch.split(sch.get_loops("U")[1], [2, None]),
    lambda sch: sch.compute_at("U", sch.sample_compute_location("U")),
    lambda sch: sch.transform_layout("U", ("write", 0), lambda i, j: (j, i // 3, i % 3), 0),
]


@pytest.mark.parametrize("case", EMPTY, ids=str)
def test_every_step_gives_a_right_program_or_a_refusal(case):
    source, taken = pipeline(*case), []
    for seed, name in enumerate(PRIMITIVES):
        scheduler = Scheduler(source, random.Random(seed), gpu=seed % 3 == 0)
        with suppress(ScheduleError):
            getattr(scheduler, name)()
            taken.append(scheduler.sch.program)
    placed = [placed_or_none(scheduled) for scheduled in taken]
    for step in OTHER_STEPS:
        with suppress(ScheduleError):
            step(sch := Schedule(source))
            placed.append(placed_or_none(sch.program))  # which may refuse a pipeline
    assert len(taken) > 8
    for result in filter(None, placed):
        assert_runs_alike(source, result, 0)


def test_a_new_layout_of_no_cells_has_none():
    sch = Schedule(pipeline(0, 4, "0, 4"))
    sch.transform_layout("U", ("write", 0), lambda i, j: (j, i // 2, i % 2))
    assert "U = T.alloc_buffer((0, 0, 0)" in str(sch.program)
