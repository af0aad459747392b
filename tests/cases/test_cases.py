"""Every case file gets its verdict. See README.md."""

import tomllib
from pathlib import Path

import pytest
from support.oracle import same_result
from support.workloads import assert_right, original

import tirsched
from tirsched.lowering import is_for_gpu

CASES = sorted(Path(__file__).parent.glob("*.toml"))
# Refused for their form, or for what only the data could tell.
WITHOUT_WITNESS = ("tensorize-", "split-two-negative-factors", "scatter", "product-of-sizes")
NOT_AFFINE = ("scatter", "product-of-sizes")


def take_last_step(case):
    """The schedule, and the refusal of its last step, if any."""
    if "intrinsic" in case:
        meaning = tirsched.parse(case["intrinsic"])
        tirsched.Intrinsic(meaning.name, meaning).register()
    sch = tirsched.Schedule(tirsched.parse(case["program"]))
    *legal, judged = case["steps"].strip().splitlines()
    names = {"sch": sch}
    exec("\n".join(legal), names)
    before = sch.program
    try:
        exec(judged, names)
    except tirsched.ScheduleError as refusal:
        assert sch.program is before
        return sch, refusal
    try:
        if is_for_gpu(sch.program):
            tirsched.lower(sch.program, "cuda")
    except tirsched.ScheduleError as refusal:
        return sch, refusal
    return sch, None


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_case_gets_its_verdict(path):
    case = tomllib.loads(path.read_text())
    sch, refusal = take_last_step(case)
    assert case["verdict"] in ("reject" if refusal else "accept", "either"), refusal
    if not refusal:
        assert same_result(original(sch), sch.program)
        assert_right(sch, compiled=not is_for_gpu(sch.program))
        return
    assert len(str(refusal).splitlines()) <= 12
    if not any(word in path.stem for word in NOT_AFFINE):
        assert not isinstance(refusal, tirsched.Undecided)
    if case["verdict"] == "reject" and not any(word in path.stem for word in WITHOUT_WITNESS):
        assert refusal.witness.events and refusal.witness.lines
