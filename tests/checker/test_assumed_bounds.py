"""Data keeps the original's accesses in bounds. That excuses no access that a step adds."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from support.arrays import assert_same, copy_arguments
from support.workloads import original, program, refused, stage

import tirsched
from tirsched import Schedule, ScheduleError, ir, lowering

MASKED_GATHER = "T.if_then_else(P[i] >= 0, X[P[i]], 0)"
PADDED_IDS = [0, 1, -1, 3, 4, 5, -99, 7]


def assert_alike(sch, *values):
    """The simulator raises on an access out of bounds."""
    expected = [np.array(cells, "int32") for cells in values]
    actual = copy_arguments(expected)
    tirsched.simulate(original(sch), *expected)
    tirsched.simulate(sch.program, *actual)
    assert_same(expected, actual)


def test_an_inlined_gather_keeps_its_guard():
    stages = stage("U", "i:8", f"U[i] = {MASKED_GATHER}"), stage("Y", "i:8", "Y[i] = U[i] + 1")
    sch = Schedule(program("X[8] P[8] Y[8] | U[8]", *stages))
    sch.compute_inline("U")
    assert_alike(sch, range(8), PADDED_IDS, [0] * 8)


def test_reindex_takes_no_gather_out_of_its_guard():
    sch = Schedule(program("X[8] P[8] Y[8]", stage("Y", "i:8", f"Y[i] = {MASKED_GATHER}")))
    with suppress(ScheduleError):
        sch.reindex("Y", ("read", 1))
    assert_alike(sch, range(8), PADDED_IDS, [0] * 8)


def test_a_gather_gains_no_iterations():
    stages = stage("U", "i:10", "U[i] = X[P[i]]"), stage("Y", "i:10", "Y[i] = U[i] + 1")
    sch = Schedule(program("X[8] P[12] Y[10] | U[12]", *stages))
    with refused(sch, error=ScheduleError):
        sch.split(sch.get_loops("U")[0], [None, 4], disable_predication=True)


def test_a_store_that_data_keeps_in_bounds_gains_no_iterations():
    sch = Schedule(program("M[12] Y[10]", stage("Y", "i:10", "if M[i] > 0:", "    Y[i + 1] = 7")))
    with refused(sch, error=ScheduleError):
        sch.split(sch.get_loops("Y")[0], [None, 4], disable_predication=True)


def test_a_cached_scatter_leaves_the_other_cells_alone():
    sch = Schedule(program("P[8] X[8] Y[8]", stage("Y", "i:8", "Y[P[i]] = X[i] * 2")))
    sch.cache_write("Y", 0, "global")
    assert_alike(sch, [1, 1, 6, 1, 0, 6, 1, 1], range(8), [5] * 8)


def test_scratch_that_is_scattered_to_keeps_the_cells_that_nobody_reads():
    sch = Schedule(
        program(
            "P[8] X[8] Y[2] | U[8]",
            stage("Z", "i:2", "U[i] = 0"),
            stage("U", "i:8", "U[P[i]] = X[i] * 2"),
            stage("Y", "i:2", "Y[i] = U[i] + 1"),
        )
    )
    ids, y = np.arange(8, dtype="int32"), np.zeros(2, "int32")
    tirsched.simulate(tirsched.lower(sch.program), ids, ids.copy(), y)
    assert y.tolist() == [1, 3]


@pytest.mark.parametrize(
    "guarded, unguarded",
    [
        (["if P[i] >= 0:", "    Y[i] = X[P[i]]"], ["x = X[P[i]]", "if P[i] >= 0:", "    Y[i] = x"]),
        ([f"Y[i] = {MASKED_GATHER}"], ["Y[i] = T.Select(P[i] >= 0, X[P[i]], 0)"]),
        (["Y[i] = T.if_then_else(i < 5, X[P[i]], 0)"], ["Y[i] = T.Select(i < 5, X[P[i]], 0)"]),
        (
            ["if X[i] > 0:", "    if P[i] >= 0:", "        Y[i] = X[P[i]]"],
            ["if X[i] > 0:", "    x = X[P[i]]", "    if P[i] >= 0:", "        Y[i] = x"],
        ),
        (
            ["if X[i] > 0:", f"    Y[i] = {MASKED_GATHER}"],
            ["if X[i] > 0:", "    x = X[P[i]]", "    Y[i] = T.if_then_else(P[i] >= 0, x, 0)"],
        ),
        (
            ["if i * i < 30:", "    if i * i < 8:", "        Y[i] = X[i * i]"],
            ["if i * i < 30:", "    x = X[i * i]", "    if i * i < 8:", "        Y[i] = x"],
        ),
    ],
    ids=["hoisted", "eager", "eager on the loop", "past a guard", "past a choice", "not affine"],
)
def test_a_gather_is_not_made_before_its_guard(guarded, unguarded):
    before, after = (program("X[8] P[8] Y[8]", stage("Y", "i:8", *x)) for x in (guarded, unguarded))
    with pytest.raises(ScheduleError):
        tirsched.verify(before, after)


@pytest.mark.parametrize(
    "body", [["Y[0] = X[P[i, j]]"], ["V[i, j] = P[i, j] + 1", "Y[0] = X[V[i, j]]"]]
)
def test_a_dead_gather_still_needs_the_right_index(body):
    stages = stage("U", "i:2 j:2", "P[j, i] = P[j, i] + 4"), stage("Y", "i:2 j:2", *body)
    sch = Schedule(program("X[8] P[2, 2] Y[1] | V[2, 2]", *stages))
    with refused(sch, error=ScheduleError):
        sch.merge(sch.get_loops("U")[0], sch.get_loops("Y")[0])


def test_an_index_matters_even_if_what_it_gathers_in_place_does_not():
    def gathering(limit):
        index, gather = stage("U", "i:6", f"U[i] = P[i] % {limit}"), "U[i] = X[U[i]]"
        rest = stage("G", "i:6", gather), stage("Y", "i:6", "Y[i] = P[i] + 1")
        return program("X[6] P[6] Y[6] | U[6]", index, *rest)

    with pytest.raises(ScheduleError):
        tirsched.verify(gathering(6), gathering(600))


@pytest.mark.parametrize("producer", ["X[P[i]]", "X[i * i]", "X[P[i]] + 1"])
@pytest.mark.parametrize(
    "consumer",
    [
        ("Y[i] = U[i] * P[i]",),
        ("Y[i] = T.Select(P[i] > 0, U[i], X[Q[7 - i]])",),
        ("Y[i] = T.Select(i < 3, U[i], X[Q[7 - i]])",),
        ("y = U[i] + X[Q[7 - i]]", "Y[i] = T.if_then_else(i < 3, y, 0)"),
    ],
    ids=["product", "select", "affine select", "binding"],
)
def test_inlining_makes_no_gather_for_cells_that_were_never_written(producer, consumer):
    stages = stage("U", "i:3", f"U[i] = {producer}"), stage("Y", "i:8", *consumer)
    sch = Schedule(program("X[8] P[8] Q[8] Y[8] | U[8]", *stages))
    with refused(sch, error=ScheduleError):
        sch.compute_inline("U")


@pytest.mark.parametrize(
    "gather",
    [
        ("x = X[P[7 - i]]", "U[i] = x"),
        ("U[i] = T.Select(i >= 4, X[P[7 - i]], 0)",),
        ("x = X[P[7 - i]]", "U[i] = T.if_then_else(i >= 4, x, 0)"),
        ("x = T.if_then_else(P[7 - i] > 7, X[i + 8], 7)", "U[i] = T.if_then_else(i >= 4, x, 0)"),
    ],
    ids=["dead store", "select", "binding", "guard"],
)
def test_a_gather_whose_value_is_unused_keeps_its_index(gather):
    clamp, use = stage("P", "i:8", "P[i] = T.min(P[i], 7)"), stage("Y", "i:4", "Y[i] = U[i + 4]")
    sch = Schedule(program("X[8] P[8] Y[4] | U[8]", clamp, stage("U", "i:8", *gather), use))
    with refused(sch, error=ScheduleError):
        sch.merge(sch.get_loops("P")[0], sch.get_loops("U")[0])
    y = np.zeros(4, "int32")
    tirsched.build(sch.program)(np.arange(8, dtype="int32"), np.full(8, 99, "int32"), y)
    assert y.tolist() == [7] * 4


def test_fast_math_does_not_move_an_index():
    """In float32, 41 * (1 / 41) is less than 1."""
    text = """
@T.prim_func
def f(C: T.Buffer((4,), "int32")):
    for i in range(164):
        C[T.int32(T.floor(T.float32(i + 41) / T.float32(41))) - 1] += 1
"""
    cells = np.zeros(6, "int32")
    tirsched.build(tirsched.parse(text), fast_math=True)(cells[1:5])
    assert cells.tolist() == [0, 41, 41, 41, 41, 0]


def test_a_gather_that_moves_ahead_of_its_producer_is_refused():
    stages = stage("U", "i:8", "U[i] = X[i] + 1"), stage("Y", "i:8", "Y[i] = U[P[i]]")
    sch = Schedule(program("X[8] P[8] Y[8] | U[8]", *stages))
    with refused(sch, "depends on data", tirsched.Undecided):
        sch.reverse_compute_at("Y", sch.get_loops("U")[0])


@pytest.mark.parametrize(
    "use", ["if M[i] > 0:\n    Y[i] = {}", "Y[i] = T.if_then_else(M[i] > 0, {}, 0)"]
)
def test_a_gather_with_a_guard_of_its_own_is_not_hoisted_out_of_another(use):
    def written(*lines):
        return program("X[8] P[8] M[8] Y[8]", stage("Y", "i:8", *"\n".join(lines).split("\n")))

    inside, hoisted = (
        written(use.format(MASKED_GATHER)),
        written(f"x = {MASKED_GATHER}", use.format("x")),
    )
    tirsched.verify(hoisted, hoisted)
    with pytest.raises(tirsched.Undecided, match="in bounds"):
        tirsched.verify(inside, hoisted)


@pytest.mark.parametrize(
    "consumer",
    [("if M[i] > 0:", "    Y[i] = U[i]"), ("Y[i] = T.if_then_else(M[i] > 0, U[i], X[i])",)],
    ids=["guard", "beside a read that strays"],
)
def test_inlining_reads_no_parameter_past_its_end_for_cells_never_written(consumer):
    stages = stage("U", "i:3", "U[i] = X[i]"), stage("Y", "i:8", *consumer)
    sch = Schedule(program("X[3] M[8] Y[8] | U[8]", *stages))
    with refused(sch, error=ScheduleError):
        sch.compute_inline("U")


UNUSED_GATHERS = {
    "select": ("Y[i] = T.Select(i >= 4, X[U[i]], 0)",),
    "select on data": ("Y[i] = T.Select(P[i] > 0, X[U[i]], 0)",),
    "binding": ("x = X[U[i]]", "Y[i] = T.if_then_else(P[i] > 0, x, 0)"),
    "binding of few stores": ("x = X[U[i]]", "if i >= 4:", "    Y[i] = x"),
    "binding of no store": ("x = X[U[i]]", "Y[i] = U[i]"),
    "nested": ("Y[i] = T.Select(i >= 4, X[X[U[i]]], 0)",),
    "own guard": ("Y[i] = T.Select(i >= 4, T.if_then_else(U[i] < 7, X[P[i]], 0), 0)",),
    "guard": ("if U[i] < 7:", "    x = X[P[i]]", "    if i >= 4:", "        Y[i] = x"),
}
MOVES = {
    "merge": lambda sch: sch.merge(sch.get_loops("U")[0], sch.get_loops("Y")[0]),
    "compute_at": lambda sch: sch.compute_at("U", sch.get_loops("Y")[0]),
    "inline": lambda sch: sch.compute_inline("U"),
    "cache_read": lambda sch: sch.cache_read("U", 0, "local"),
    "cache_write": lambda sch: sch.cache_write("Y", 0, "local"),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("gather", UNUSED_GATHERS)
def test_a_gather_whose_value_may_be_unused_can_be_moved(gather, move):
    clamp = stage("U", "i:8", "U[i] = T.min(P[i], 7)")
    sch = Schedule(
        program("X[8] P[8] Y[8] | U[8]", clamp, stage("Y", "i:8", *UNUSED_GATHERS[gather]))
    )
    MOVES[move](sch)
    sch.split(sch.get_loops("Y")[0], [None, 3])
    values = [7, 6, 5, 4, 3, 2, 1, 0], [0, 99, 2, 3, 0, 99, 6, 1], [-1] * 8
    expected, actual = ([np.array(cells, "int32") for cells in values] for _ in range(2))
    tirsched.simulate(original(sch), *expected)
    tirsched.simulate(tirsched.lower(sch.program), *actual)
    assert_same(expected, actual)


@pytest.mark.parametrize("gather", UNUSED_GATHERS)
@pytest.mark.parametrize("clamped", ["T.min(P[i], 99)", "T.if_then_else(i < 4, 0, T.min(P[i], 7))"])
def test_what_only_an_unused_gather_depends_on_is_the_original_s(gather, clamped):
    before, after = (
        program(
            "X[8] P[8] Y[8] | U[8]",
            stage("U", "i:8", f"U[i] = {index}"),
            stage("Y", "i:8", *UNUSED_GATHERS[gather]),
        )
        for index in ("T.min(P[i], 7)", clamped)
    )
    with pytest.raises(ScheduleError):
        tirsched.verify(before, after)


@pytest.mark.parametrize(
    "wrong", ["X[P[i] + 1]", "T.if_then_else(P[i] >= -1, X[P[i]], 0)", "X[P[i]]"]
)
def test_a_pass_cannot_change_an_unused_gather(wrong):
    def written(gather):
        body = f"x = {gather}", "if i >= 4:", "    Y[i] = x"
        return program("X[8] P[8] Y[8]", stage("Y", "i:8", *body))

    with pytest.raises(tirsched.Undecided, match="in bounds"):
        tirsched.verify(
            written(MASKED_GATHER), written(f"T.if_then_else(i < 4, {wrong}, {MASKED_GATHER})")
        )


def test_lowering_cannot_take_a_binding_out_of_its_guard():
    body = "if M[i] > 0:", f"    x = {MASKED_GATHER}", "    Y[i] = x * x"
    sch = Schedule(program("X[8] P[8] M[8] Y[8]", stage("Y", "i:8", *body)))
    sch.bind(sch.get_loops("Y")[0], "threadIdx.x")
    placement = lowering.lower(sch.program, None)

    def hoisted(stmt):
        if isinstance(stmt, ir.If) and isinstance(stmt.body[0], ir.Let):
            return stmt.body[0], replace(stmt, body=stmt.body[1:])
        return stmt

    wrong = replace(placement.program, body=ir.map_stmts(placement.program.body, hoisted))
    assert not list(placement.faults())
    faults = replace(placement, program=wrong).faults()
    assert [(fault.kind, fault.severity) for fault in faults] == [("assumption", "undecided")]
