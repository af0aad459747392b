"""A rewrite or a pass is held to the original's equations, whatever reference it comes with."""

from dataclasses import replace
from types import MappingProxyType

import pytest
from support.workloads import assert_right, program, refused, row_sum, stage

import tirsched
from tirsched import Schedule, ScheduleError, ir, lowering
from tirsched.checker import introduced_faults, with_reference
from tirsched.checker.placed import placed_faults
from tirsched.lowering import pipeline
from tirsched.primitives import edit
from tirsched.schedule.obligations import proved_once
from tirsched.schedule.steps import step

FOREIGN = "not held to the original's equations"


def prefix_sum():
    return Schedule(program("X[9]", stage("X", "j:8", "X[j + 1] = X[j + 1] + X[j]")))


def backwards(right):
    (loop,) = right.body
    body = ir.substitute(loop.body, {loop.var: ir.index_op("-", 7, loop.var)})
    return edit.replaced(right, loop, replace(loop, body=body))


def with_its_own(wrong):
    return with_reference(replace(wrong, reference=None))


def with_tampered_copy(wrong):
    own = with_its_own(wrong)
    definitions = MappingProxyType(dict(own.reference.definitions))
    tampered = replace(wrong.reference, model=own.reference.model, definitions=definitions)
    return replace(own, reference=tampered)


FORGERIES = pytest.mark.parametrize(
    "forge",
    [
        with_its_own,
        with_tampered_copy,
        lambda wrong: replace(wrong, reference=None),
        lambda wrong: replace(wrong, reference=replace(wrong.reference, definitions={})),
        lambda wrong: replace(wrong, unchecked=True),
    ],
    ids=["its own", "tampered", "none", "emptied", "called unchecked"],
)


def take(sch, proposal):
    sch._rewrite(step("reverse"), lambda: iter([edit.Proposal(proposal)]))


def test_the_honest_proposal_is_refuted():
    sch = prefix_sum()
    with refused(sch, "would change the result"):
        take(sch, backwards(sch.program))


@FORGERIES
def test_a_rewrite_cannot_bring_a_reference(forge):
    sch = prefix_sum()
    with refused(sch, FOREIGN, tirsched.Undecided):
        take(sch, forge(backwards(sch.program)))


@FORGERIES
def test_nor_can_one_whose_proof_is_put_off(forge):
    @proved_once
    def function(sch):
        take(sch, forge(backwards(sch.program)))
        sch.split(sch.get_loops("X")[0], [None, 2])

    with pytest.raises(tirsched.Undecided, match=rf"^reverse\(\).*{FOREIGN}"):
        function(prefix_sum())


@FORGERIES
def test_a_placed_program_cannot_bring_a_reference(forge):
    scheduled = prefix_sum().program
    with pytest.raises(ScheduleError, match=FOREIGN):
        list(placed_faults(scheduled, forge(backwards(scheduled)), None))


@FORGERIES
def test_a_pass_cannot_bring_a_reference(monkeypatch, forge):
    sch, lower = prefix_sum(), pipeline.lower

    def forging(scheduled, target):
        placement = lower(scheduled, target)
        return replace(placement, program=forge(backwards(placement.program)))

    monkeypatch.setattr(pipeline, "lower", forging)
    with pytest.raises(ScheduleError, match=FOREIGN):
        lowering.place(sch.program, None)


def test_the_checkers_rules_make_descendants_and_not_ancestors():
    sch = Schedule(row_sum(4, 8))
    before = sch.program
    sch.rfactor(sch.split(sch.get_loops("S")[1], [None, 2])[1], 0)
    assert sch.program.reference is not before.reference
    assert not any(introduced_faults(before, sch.program))
    assert_right(sch)
    with pytest.raises(ScheduleError, match=FOREIGN):
        list(introduced_faults(sch.program, before))
