"""An annotation that affects code is honoured or reported."""

import pytest
from support.workloads import two_maps

import tirsched

UNROLL = "pragma_auto_unroll_max_step"
PADDED = "T.if_then_else(i + j > 1, U[i, j], 0)"
pytestmark = pytest.mark.filterwarnings("error")


def _annotated(key, value):
    sch = tirsched.Schedule(two_maps(4, 6))
    sch.annotate(sch.get_loops("U")[0], key, value)
    return sch


@pytest.mark.parametrize(
    ("key", "value"), [("pragma_import_llvm", "x"), (UNROLL, "all"), ("software_pipeline_stage", 1)]
)
def test_check_and_build_report_what_they_ignore(key, value):
    program = _annotated(key, value).program
    (finding,) = tirsched.check(program, "cpu")
    assert f"{key!r} on loop i is not honoured" in finding.message
    with pytest.warns(UserWarning, match="is not honoured"):
        tirsched.build(program)


def test_an_annotation_outlives_a_split_and_a_fusion():
    sch = _annotated(UNROLL, 64)
    i, j = sch.get_loops("U")
    sch.annotate(j, UNROLL, 64)
    sch.split(sch.fuse(i, j), [None, 4])
    assert tirsched.lower(sch.program).script().count("T.unroll(") == 2


@pytest.mark.parametrize(
    "step",
    [lambda sch: sch.compute_inline("U"), lambda sch: sch.compute_at("U", sch.get_loops("Y")[0])],
)
def test_a_step_reports_an_annotation_that_goes_with_its_loop(step):
    with pytest.warns(UserWarning, match=f"drops the annotation '{UNROLL}'") as caught:
        step(_annotated(UNROLL, 64))
    assert caught[0].filename == __file__
    step(_annotated("schedule_rule", "None"))


@pytest.mark.parametrize(("read", "unrolled"), [("U[i, j]", 1), (PADDED, 0)])
def test_unrolling_counts_each_lane_of_a_vector_that_branches(read, unrolled):
    """Or a padded convolution takes LLVM over a minute."""
    sch = tirsched.Schedule(two_maps(4, 8, read=read))
    i, j = sch.get_loops("Y")
    sch.vectorize(j)
    sch.annotate(i, UNROLL, 16)
    assert tirsched.lower(sch.program).script().count("T.unroll(4") == unrolled
