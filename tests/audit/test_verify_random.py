"""`verify` is never wrong, in either direction."""

import random
from collections import Counter

import numpy as np
import pytest
from random_steps import disguised, mutated, reparsed, take_random_steps
from support.arrays import copy_arguments, random_arguments
from support.oracle import same_result
from support.programs import random_nest, random_pipeline

from tirsched.audit import verify
from tirsched.errors import IllegalSchedule, SimulationError, Undecided
from tirsched.schedule import Schedule
from tirsched.script import parse
from tirsched.simulator import execute


def _scheduled(seed, symbolic=False, marks=True):
    rng = random.Random(seed)
    text = random_nest(rng, "truthful") if seed % 4 == 3 else random_pipeline(rng, symbolic)
    before = parse(text)
    sch = Schedule(before)
    take_random_steps(sch, rng, 10, marks)
    return before, sch.program, rng


@pytest.mark.parametrize("seed", range(32))
def test_our_own_schedules_are_proved_from_their_text(seed):
    before, after, _ = _scheduled(seed, symbolic=seed % 4 == 2)
    assert verify(before, after) is None
    assert verify(before, reparsed(after)) is None
    assert verify(before, disguised(after)) is None
    assert verify(after, disguised(before)) is None


def _results_differ(before, after, tries):
    for seed in range(tries):
        expected = random_arguments(before, seed)
        if seed % 2:  # small values, which meet the programs' thresholds
            expected = [array % 3 for array in expected]
        actual = copy_arguments(expected)
        execute(before, *expected)
        try:
            execute(after, *actual)
        except SimulationError:
            return True
        if not all(np.array_equal(a, b) for a, b in zip(expected, actual)):
            return True
    return False


def test_mutants_get_no_wrong_verdict():
    verdicts = Counter()
    for seed in range(100, 140):
        before, after, rng = _scheduled(seed, marks=False)
        for _ in range(3):
            mutant = mutated(after, rng)
            try:
                verify(before, mutant)
            except IllegalSchedule as error:
                assert error.witness and _results_differ(before, mutant, 64), mutant
                verdicts["refuted"] += 1
            except Undecided:
                assert not _results_differ(before, mutant, 4), mutant
                verdicts["undecided"] += 1
            else:
                assert same_result(before, mutant), mutant
                verdicts["proved"] += 1
    assert min(verdicts["proved"], verdicts["refuted"]) > 30 and verdicts["undecided"]
