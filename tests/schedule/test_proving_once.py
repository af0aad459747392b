"""The library, replay and tuning put off their proofs, and end as step by step would."""

import copy
import pickle
import random
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pytest
from support.schedules import random_schedule
from support.workloads import assert_right, original, program, stage, two_maps

import tirsched
from tirsched import IllegalSchedule, Schedule, ScheduleError, Trace, library
from tirsched.checker import programs
from tirsched.primitives import edit, loops
from tirsched.schedule.obligations import proved_once
from tirsched.schedule.steps import step
from tirsched.tuning.attempt import Attempt


def skewed(written="X[i + 1, j]"):
    """As it is by default, its loops may be neither exchanged nor, for `i`, run in parallel."""
    return Schedule(program("X[9, 9]", stage("X", "i:8 j:8", f"{written} = X[i, j + 1] + 1")))


def independent():
    return skewed("X[i, j + 1]")


def exchange(sch):
    i, j = sch.get_loops("X")[:2]
    sch.reorder(j, i)


def wrong_in_the_middle(sch):
    sch.annotate(sch.get_loops("X")[1], "note", 1)
    exchange(sch)
    sch.split(sch.get_loops("X")[1], [None, 2])
    return sch


def refusal(function, *args):
    with pytest.raises(IllegalSchedule) as caught:
        function(*args)
    return str(caught.value), caught.value.witness


def trial(function):
    attempt = Attempt(function, "cpu", None, None, None, None, [])
    attempt.schedule({})
    return attempt._schedule


@pytest.fixture
def proofs(monkeypatch):
    """The programs whose dataflow is proved."""
    proved, faults = [], programs.program_faults
    monkeypatch.setattr(programs, "program_faults", lambda p: proved.append(p) or faults(p))
    return proved


@pytest.mark.parametrize(
    "kernel",
    [
        partial(library.matmul, 50, 70, 40, "float32", "cpu"),
        partial(library.matmul, 100, 72, 200, using="mma"),
        partial(library.softmax, 8, 1000),
        partial(library.layernorm, 8, 1000),
    ],
    ids=["cpu", "mma", "softmax", "layernorm"],
)
def test_the_library_proves_once_what_step_by_step_makes(kernel, proofs):
    sch = kernel()
    assert len(proofs) == 1 and proofs[0] is sch.program
    slow = kernel.func.__wrapped__(*kernel.args, **kernel.keywords)
    assert len(proofs) > 3 and (sch.program, sch.trace) == (slow.program, slow.trace)


def test_replay_and_a_trial_prove_once(proofs):
    def staged():
        sch = Schedule(two_maps(8, 8))
        sch.compute_at("U", sch.get_loops("Y")[0])
        sch.cache_read("U", 0, "local")
        sch.cache_write("Y", 0, "local")
        return sch

    sch, again = trial(staged), Schedule(two_maps(8, 8))
    sch.trace.apply_to_schedule(again)
    assert list(map(id, proofs)) == [id(sch.program), id(again.program)]


@pytest.mark.parametrize("seed", range(5))
def test_a_replay_passes_through_the_programs_that_were_recorded(seed):
    plain, sch, _ = random_schedule(random.Random(seed), gpu=seed % 2, steps=8)
    again = Schedule(plain)
    Trace.from_json(sch.trace.to_json()).apply_to_schedule(again)
    while any(taken.rewrites for taken in sch.trace):
        assert again.program == sch.program
        again.undo()
        sch.undo()


def test_a_refusal_is_the_one_that_its_step_would_have_given():
    message, witness = refusal(wrong_in_the_middle, skewed())
    assert message.startswith("reorder(j, i) would change") and "still legal here" in message
    assert refusal(trial, lambda: wrong_in_the_middle(skewed())) == (message, witness)
    sch, trace = skewed(), wrong_in_the_middle(independent()).trace
    before = sch.program
    assert refusal(trace.apply_to_schedule, sch) == (
        f"{message}\n  in step 4 of the trace",
        witness,
    )
    assert sch.program is before and not sch.trace.steps


@pytest.mark.parametrize(
    "later",
    [
        lambda sch: sch.split(sch.get_loops("X")[0], [2, 2]),
        lambda sch: 1 / 0,
        lambda sch: sch.program,
        lambda sch: sch.copy().program,
        lambda sch: sch.undo(),
        lambda sch: (exchange(sch), sch.undo()),
        lambda sch: pickle.dumps(sch),
    ],
    ids=["refused", "raises", "program", "copy", "discarded", "undone", "pickled"],
)
def test_a_wrong_step_is_blamed_whatever_follows_it(later):
    seen = []

    def function():
        sch = skewed()
        exchange(sch)
        seen.append(later(sch))
        return skewed()

    assert refusal(trial, function) == refusal(exchange, skewed())
    assert seen in ([], [None])


def test_an_unchecked_step_does_not_excuse_the_one_before():
    def function():
        sch = skewed()
        exchange(sch)
        with sch.unchecked():
            sch.unroll(sch.get_loops("X")[0])
        return sch

    assert refusal(trial, function) == refusal(exchange, skewed())


def test_a_fault_is_not_inherited_from_a_program_that_was_never_proved():
    def racing():
        sch = skewed()
        i, j = sch.get_loops("X")
        sch.parallel(i)
        sch.split(j, [None, 2])
        sch.cache_read("X", 0, "local")

    assert refusal(proved_once(racing)) == refusal(racing)


def test_a_schedule_that_outlives_its_refusal_gives_nothing_away():
    kept = []
    expected = refusal(proved_once(lambda: kept.append(wrong_in_the_middle(skewed()))))
    (sch,) = kept
    assert refusal(lambda: sch.program) == expected
    assert refusal(lambda: copy.deepcopy(sch).program) == expected
    assert refusal(sch.unroll, sch.get_loops("X")[0]) == expected


def test_undo_does_not_go_back_to_a_wrong_program():
    recorded, sch = independent(), skewed()
    exchange(recorded)
    exchange(recorded)
    recorded.trace.apply_to_schedule(sch)
    message, _ = refusal(sch.undo)
    assert message.startswith("reorder(j, i) would change") and "in step 2" in message
    assert sch.program == original(sch)


@pytest.mark.parametrize("handler", ["except", "suppress", "callee"])
def test_a_function_that_handles_a_refusal_gets_it_at_its_step(handler):
    calls = []

    def function():
        calls.append(1)
        sch = skewed()
        sch.unroll(sch.get_loops("X")[1])
        i, j = sch.get_loops("X")
        if handler == "suppress":
            with suppress(ScheduleError):
                sch.reorder(j, i)
            sch.vectorize(j)
            return sch
        try:
            exchange(sch) if handler == "callee" else sch.reorder(j, i)
        except IllegalSchedule:
            sch.vectorize(j)
        return sch

    sch = trial(function)
    assert [taken.name for taken in sch.trace if taken.rewrites] == ["unroll", "vectorize"]
    assert calls == [1, 1]


def test_steps_under_a_handler_are_proved_once_if_none_is_wrong(proofs):
    calls = []

    def function():
        calls.append(1)
        sch = independent()
        with suppress(ScheduleError):
            wrong_in_the_middle(sch)
            sch.cache_read("X", 0, "local")
        return sch

    trial(function)
    assert (len(calls), len(proofs)) == (1, 1)


@pytest.mark.parametrize("caught", [ScheduleError, BaseException])
def test_a_handler_is_not_given_the_refusal_of_a_step_outside_it(caught):
    def function():
        sch = skewed()
        exchange(sch)
        with suppress(caught):
            sch.program.script()
        with suppress(caught):
            exchange(sch)
        return sch

    assert refusal(trial, function) == refusal(exchange, skewed())


def test_a_loop_that_only_a_refusal_ends_does_end():
    def function():
        sch = skewed()
        i, _ = sch.get_loops("X")
        with suppress(IllegalSchedule):
            for _ in range(1000):
                sch.parallel(i)
            pytest.fail("no step was refused")
        return sch

    assert not any(taken.rewrites for taken in trial(function).trace)


def test_a_later_proposal_is_taken_if_the_first_is_wrong_and_warnings_come_once():
    def either(before, loop):
        yield from loops.mark(before, loop, "parallel")
        yield edit.Proposal(edit.replaced(before, loop, replace(loop, kind="unrolled")))

    def function():
        sch = skewed()
        i, j = sch.get_loops("X")
        with sch.unchecked():
            sch.unroll(j)
        sch._rewrite(step("either", i), partial(either, sch._program, sch._loop(i)))
        with sch.unchecked():
            sch.unroll(j)
        return sch

    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        sch = proved_once(function)()
    assert sch.program.body[0].kind == "unrolled"
    assert [w.filename for w in given] == [__file__] * 2


def test_a_replay_falls_back_to_the_proposal_that_was_recorded(monkeypatch):
    def mark(before, loop, kind, right=loops.mark):
        yield from right(before, loop, "parallel")
        yield from right(before, loop, kind)

    monkeypatch.setattr(loops, "mark", mark)
    recorded, sch = skewed(), skewed()
    i, j = recorded.get_loops("X")
    recorded.split(j, [None, 2])
    recorded.unroll(i)
    recorded.trace.apply_to_schedule(sch)
    assert (sch.program, sch.trace) == (recorded.program, recorded.trace)
    assert_right(sch)


def test_a_library_schedule_can_be_undone_and_pickled():
    sch = library.softmax(4, 64)
    restored = pickle.loads(pickle.dumps(sch))
    for each in (sch, restored):
        each.undo()
        each.undo()
    assert restored.program == sch.program and not tirsched.check(sch.program)
