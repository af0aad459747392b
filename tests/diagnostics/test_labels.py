"""What `check` says about a program's claims."""

import random

import pytest
from support.programs import random_nest, random_pipeline
from support.workloads import (
    assert_right,
    blur,
    convolution,
    matmul,
    program,
    refused,
    softmax,
    stage,
    tile,
)

import tirsched
from tirsched import Schedule, check

SUM = "S[i] = S[i] + X[i, k]"


def kinds(program, target=None):
    return [finding.kind for finding in check(program, target)]


def test_a_spatial_axis_that_carries_a_dependence():
    (finding,) = check(program("A[9]", stage("A", "i:8", "A[i + 1] = A[i] + 1")))
    assert (finding.kind, finding.severity) == ("spatial", "warning")
    assert finding.witness.iterations == ({"i": 0}, {"i": 1}) and finding.witness.cell == (1,)
    assert "vi" in finding.message and finding.location.text == "A[vi + 1] = A[vi] + 1"


@pytest.mark.parametrize(
    "body",
    [["S[i] = S[i] * 2 + X[i, k]"], ["S[i] = X[i, k]"], [SUM, "C[i, k] = S[i]"]],
    ids=["not associative", "overwritten", "partial values are read"],
)
def test_a_reduction_that_is_not_one(body):
    assert kinds(program("X[4, 4] S[4] C[4, 4]", stage("S", "i:4 k+4", *body))) == ["reduction"]


@pytest.mark.parametrize(
    ("reads", "writes", "expected"),
    [
        ("X[i : i + 2]", "Y[i]", []),
        ("X[0:9]", "Y[0:8]", []),
        ("X[i]", "Y[i]", ["reads"]),
        ("", "Y[i]", ["reads"]),
        ("X[i : i + 2], Z[i]", "Y[i]", ["reads"]),
        ("X[i : i + 2]", "Y[0]", ["writes"]),
    ],
)
def test_declared_regions(reads, writes, expected):
    block = stage("Y", "i:8", f"T.reads({reads})", f"T.writes({writes})", "Y[i] = X[i] + X[i + 1]")
    assert kinds(program("X[9] Y[8] Z[8]", block)) == expected


def test_an_access_out_of_bounds_is_an_error_that_no_step_answers_for():
    sch = Schedule(program("X[8] Y[8]", stage("Y", "i:8", "Y[i] = X[i + 1]")))
    (finding,) = check(sch.program)
    assert (finding.severity, finding.witness.buffer, finding.witness.cell) == ("error", "X", (8,))
    sch.split(sch.get_loops("Y")[0], [None, 3])
    with refused(sch, r"X\[8\]"):
        tirsched.build(sch.program)


def test_a_read_of_uninitialised_scratch():
    stages = stage("U", "i:7", "U[i] = X[i]"), stage("Y", "i:8", "Y[i] = U[i]")
    (finding,) = check(program("X[8] Y[8] | U[8]", *stages))
    assert (finding.kind, finding.witness.cell) == ("uninitialised", (7,))


def test_a_wrong_label_neither_permits_nor_forbids_a_step():
    sch = Schedule(program("A[4, 9]", stage("A", "j:8 i+4", "A[i, j + 1] = A[i, j] + 1")))
    j, i = sch.get_loops("A")
    with refused(sch):
        sch.parallel(j)
    sch.parallel(i)
    assert_right(sch)


def test_a_running_sum_may_be_swapped_but_not_treated_as_a_reduction():
    block = stage("A", "i:4 k+4", "A[i] = A[i] + B[i, k]", "C[i] = A[i]")
    sch = Schedule(program("A[4] B[4, 4] C[4]", block))
    i, k = sch.get_loops("A")
    with refused(sch, error=tirsched.ScheduleError):
        sch.rfactor(k, 0)
    threads = sch.copy()
    with pytest.raises(tirsched.IllegalSchedule):
        threads.bind(k, "threadIdx.x")
        tirsched.lower(threads.program, "cuda")
    sch.reorder(k, i)
    assert_right(sch)


def test_right_programs_have_no_findings():
    texts = [random_pipeline(random.Random(seed), symbolic=seed % 4 == 0) for seed in range(20)]
    ordinary = [matmul(5, 6, 7), blur("m", "n"), convolution(6, 2, 3), softmax(4, 9)]
    for right in [*map(tirsched.parse, texts), *ordinary]:
        assert check(right, "cpu") == []


def test_truthful_labels_are_never_called_wrong():
    for seed in range(30):
        assert "spatial" not in kinds(tirsched.parse(random_nest(random.Random(seed), "truthful")))


def test_right_schedules_have_no_findings():
    sch = Schedule(convolution(7, 2, 5))
    y, x, f, r, s, c = sch.get_loops("Y")
    y0, x0, y1, _ = tile(sch, y, x, 4, 3)
    sch.compute_at("P", x0)
    sch.reverse_compute_at(sch.cache_write("Y", 0, "local"), x0)
    assert check(sch.program, "cpu") == []
    sch.decompose_reduction("Y", y1)
    sch.parallel(sch.fuse(y0, x0))
    sch.blockize(r)
    assert check(sch.program, "cpu") == []
    sch = Schedule(matmul(5, 6, 7))
    sch.rfactor(sch.split(sch.get_loops("C")[2], [None, 3])[1], 0)
    assert check(sch.program, "cpu") == []


@pytest.mark.parametrize(("using", "target"), [("cpu", "cpu"), ("wmma", "cuda")])
def test_library_schedules_have_no_findings(using, target):
    assert check(tirsched.library.matmul(100, 72, 40, using=using).program, target) == []
