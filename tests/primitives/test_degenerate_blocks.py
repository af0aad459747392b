"""Blocks that never run, or that stand far from their init, are scheduled or refused."""

import random

import pytest
from support.schedules import Scheduler, assert_runs_alike, placed_or_none
from support.workloads import assert_right, program, refused, row_sum, stage

from tirsched import Schedule, ScheduleError

SEEDS = 10


def pipeline(idle):
    def guard(name):
        return "i > 9" if name == idle else None

    return program(
        "X[4, 6] U[4, 6] S[4] Y[4]",
        stage("U", "i:4 j:6", "U[i, j] = X[i, j] * 2", where=guard("U")),
        stage("S", "i:4 k+6", "S[i] = S[i] + U[i, k]", init="S[i] = 0", where=guard("S")),
        stage("Y", "i:4", "Y[i] = S[i] + 1", where=guard("Y")),
    )


@pytest.mark.filterwarnings("ignore:.*annotation")
@pytest.mark.parametrize("idle", "USY")
def test_random_steps_around_a_block_that_never_runs(idle):
    for seed in range(SEEDS):
        source = pipeline(idle)
        scheduler = Scheduler(source, random.Random(seed), gpu=seed % 3 == 0)
        scheduler.run(6)
        if placed := placed_or_none(scheduler.sch.program):
            assert_runs_alike(source, placed, seed)


def test_an_empty_part_of_a_reduction_is_not_factored():
    sch = Schedule(row_sum(1, 6))
    rows, _ = sch.get_loops("S")
    sch.decompose_reduction("S", sch.split(rows, [2, None])[0])
    sch.loop_partition(sch.get_loops("S_update")[0], [1, None])
    _, second = sch.get_child_blocks(sch.get_child_blocks("root")[-1])
    with refused(sch, "never runs", error=ScheduleError):
        sch.rfactor(sch.get_loops(sch.get_child_blocks(second)[0])[-1], 0)


def test_caching_an_update_whose_init_is_under_fewer_loops():
    total = stage("S", "i:2 k+6", "S[i] = S[i] + X[i, k]", init="S[i] = 0")
    sch = Schedule(program("X[2, 6] Y[2] | S[2]", total, stage("Y", "i:2", "Y[i] = S[i] + 1")))
    _, terms = sch.get_loops("S")
    outer, _ = sch.split(terms, [None, 3])
    sch.decompose_reduction("S", outer)
    sch.reverse_compute_at("Y", outer)
    sch.cache_write("S_update", 0, "local")
    assert_right(sch)
