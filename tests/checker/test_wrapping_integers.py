"""Integers wrap in values and are exact in indices, so moving one between the two is a trap."""

import numpy as np
import pytest
from support.workloads import assert_right, program, refused, stage

import tirsched
from tirsched import Schedule, ScheduleError

HASH = 1103515245


def masked_copy(extent, dtype, value, *test):
    """Copies where a test on the scratch U holds. Inlining U puts its value in a condition."""
    return program(
        f"X[{extent}] Y[{extent}] | U[{extent}]:{dtype}",
        stage("U", f"i:{extent}", f"U[i] = {value}"),
        stage("Y", f"i:{extent}", *test, "    Y[i] = X[i]"),
    )


@pytest.mark.parametrize(
    "dtype, value",
    [
        ("int32", f"i * {HASH}"),
        ("int32", "i << 30"),
        ("int32", "1 << (i + 28)"),
        ("int32", f'T.Cast("int32", T.Cast("int64", i) * T.int64({HASH}))'),
    ],
)
def test_a_value_that_wraps_is_not_inlined_into_a_condition(dtype, value):
    sch = Schedule(masked_copy(8, dtype, value, "if U[i] > 0:"))
    with refused(sch, error=ScheduleError):
        sch.compute_inline("U")


def test_a_value_that_fits_is_inlined_into_a_condition():
    sch = Schedule(masked_copy(8, "int32", "i * 3 - 7", "if U[i] > 0:"))
    sch.compute_inline("U")
    assert_right(sch)


def test_arithmetic_on_a_load_keeps_wrapping():
    sch = Schedule(masked_copy(8, "int32", "i + 1", f"if U[i] * {HASH} > 0:"))
    with refused(sch, error=ScheduleError):
        sch.compute_inline("U")


@pytest.mark.parametrize("value", ["i + 1", "i * i"])
def test_arithmetic_on_a_local_that_holds_a_load_keeps_wrapping(value):
    sch = Schedule(masked_copy(8, "int32", value, "h = U[i]", f"if h * {HASH} > 0:"))
    with refused(sch, error=ScheduleError):
        sch.compute_inline("U")


def test_an_unsigned_difference_wraps_below_zero():
    value = 'T.Cast("uint32", i) * T.Cast("uint32", i) - T.uint32(5)'
    sch = Schedule(masked_copy(8, "uint32", value, "if U[i] < T.uint32(20):"))
    with refused(sch, error=ScheduleError):
        sch.compute_inline("U")


def test_a_hash_wraps_under_a_symbolic_size():
    sch = Schedule(masked_copy("n", "int32", f"i * {HASH}", "if U[i] > 0:"))
    with refused(sch, error=ScheduleError):
        sch.compute_inline("U")


def test_a_branch_that_only_wrapping_reaches_can_race():
    body = "h = i * 1073741824", "if h >= 0:", "    Y[i] = X[i]", "else:", "    Y[i - 1] = X[i]"
    sch = Schedule(program("X[n] Y[n]", stage("Y", "i:n", *body)))
    _, lanes = sch.split(sch.get_loops("Y")[0], [None, 4])
    with refused(sch, error=ScheduleError):
        sch.vectorize(lanes)


@pytest.mark.parametrize("value", ["X[U[i]]", "X[U[i]] + 1"])
def test_an_index_that_the_program_computes_can_be_scheduled(value):
    table, gather = stage("U", "i:8", "U[i] = 7 - i"), stage("Y", "i:8", f"Y[i] = {value}")
    sch = Schedule(program("X[8] Y[8] | U[8]", table, gather))
    sch.split(sch.get_loops("Y")[0], [None, 4])
    assert_right(sch)


def test_a_narrow_cast_in_an_index_wraps():
    def gather(index):
        return program("X[300] Y[300]", stage("Y", "i:300", f"Y[i] = X[{index}] + 1"))

    wrapped = gather('T.Cast("int32", T.Cast("uint8", i))')
    sch = Schedule(wrapped)
    sch.split(sch.get_loops("Y")[0], [None, 4])
    x, y = np.arange(300, dtype="int32"), np.zeros(300, "int32")
    tirsched.simulate(sch.program, x, y)
    np.testing.assert_array_equal(y, x % 256 + 1)
    with pytest.raises(ScheduleError):
        tirsched.verify(wrapped, gather("i"))


def test_a_float_index_cast_to_two_widths_is_two_values():
    def using(dtype):
        index = f'T.Cast("{dtype}", T.Cast("float32", i) * T.float32(1e9)) % 7'
        return program("X[7] Y[8]", stage("Y", "i:8", f"Y[i] = X[{index}] + 1"))

    with pytest.raises(tirsched.ScheduleError):
        tirsched.verify(using("int64"), using("int32"))


def test_an_update_that_loses_its_name_is_undecided_and_not_unfolded_for_ever():
    sch = tirsched.Schedule(program("X[n, m] Y[1]", stage("Y", "i:n-3 j:m-3", "Y[0] = Y[0] + 1")))
    with pytest.raises(tirsched.Undecided):
        sch.fuse(*sch.get_loops("Y"))
