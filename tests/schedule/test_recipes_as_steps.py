"""A recipe is one step to `undo` and to a refusal, and many to a trace."""

import pickle

import pytest

import tirsched
from tirsched import ScheduleError
from tirsched.intrinsics import family
from tirsched.library import programs
from tirsched.schedule import obligations
from tirsched.schedule.steps import LOOK_UPS, REWRITES

PRODUCT = programs.matmul(64, 64, 64, "float16", None, None)


def tiled(rows=32):
    sch = tirsched.Schedule(PRODUCT)
    i, j, k = sch.get_loops("matmul")
    (warp, i), (step, k) = sch.split(i, [None, rows]), sch.split(k, [None, 32])
    sch.reorder(warp, step, i, j)
    sch.bind(warp, "threadIdx.y")
    return sch, warp, step


def test_each_is_one_undo_and_the_trace_holds_plain_steps():
    sch, warp, step = tiled()
    before = []
    for recipe in (
        lambda: sch.fetch("matmul", "A", step, family="mma"),
        lambda: sch.fetch("matmul", "B", step, "vectors"),
        lambda: sch.in_registers("matmul"),
        lambda: sch.multiply("matmul", "mma"),
        lambda: sch.stage_output("round", warp, family="mma"),
    ):
        before.append((sch.program, len(sch.trace.steps)))
        recipe()
    assert {step.name for step in sch.trace} <= {*LOOK_UPS, *REWRITES}
    replayed = tirsched.Schedule(PRODUCT)
    tirsched.Trace.from_json(sch.trace.to_json()).apply_to_schedule(replayed)
    assert replayed.program.script() == sch.program.script()

    unpickled = pickle.loads(pickle.dumps(sch))
    for program, steps in reversed(before):
        for schedule in sch, unpickled:
            schedule.get_loops("round")
            schedule.undo()
            assert schedule.program.script() == program.script()
        assert len(sch.trace.steps) == steps


def test_one_is_proved_once(monkeypatch):
    sch, _, step = tiled()
    proofs, follows = [], obligations._follows
    monkeypatch.setattr(
        obligations, "_follows", lambda *pair: proofs.append(pair) or follows(*pair)
    )
    sch.fetch("matmul", "A", step, family="mma")
    assert [after for _, after in proofs] == [sch.program]


@pytest.mark.parametrize(
    "rows, recipe, cause",
    [
        (32, lambda s, w, k: s.fetch("matmul", "A", k), "fetch: give the family"),
        (32, lambda s, w, k: s.fetch("matmul", "A", k, "dma"), "using must be one of"),
        (32, lambda s, w, k: s.fetch("matmul", "A", k, family="tpu"), "family must be a Family"),
        (32, lambda s, w, k: s.fetch([], "A", k), "at least one block"),
        (32, lambda s, w, k: s.multiply("round", "mma"), "last 3 loops"),
        (32, lambda s, w, k: s.multiply("matmul", None), "no tensor cores None"),
        (8, lambda s, w, k: s.multiply("matmul", "mma"), "8×64×32 is not made of whole"),
        (64, lambda s, w, k: s.multiply("matmul", "wgmma"), "A must be in shared memory"),
        (32, lambda s, w, k: s.multiply("matmul", family("wmma")), "multiply: tensorize"),
        (32, lambda s, w, k: s.in_registers("matmul", "round"), "C is a parameter"),
        (32, lambda s, w, k: s.stage_output("matmul", w, "tma"), "is a reduction"),
        (32, lambda s, w, k: s.stage_output("round", w, stages=2), "has stages"),
        (32, lambda s, w, k: s.stage_output("round", w, "tma", columns=0), "stage_output: split"),
    ],
)
def test_a_refused_one_changes_nothing(rows, recipe, cause):
    sch, warp, step = tiled(rows)
    program, steps = sch.program, sch.trace.steps
    with pytest.raises(ScheduleError, match=cause):
        recipe(sch, warp, step)
    assert sch.program is program and sch.trace.steps == steps
