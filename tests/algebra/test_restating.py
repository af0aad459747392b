"""`hoist`, `rewrite` and `round`."""

from dataclasses import replace

import numpy as np
import pytest
from support import textbook
from support.textbook import run

from tirsched import IllegalSchedule, Schedule, ScheduleError, Undecided, ir, parse
from tirsched.primitives.algebra import stages as formula_stages

SIZES = {"i": 3, "j": 5, "k": 8}


def real(*args, **options):
    return Schedule(textbook.program(SIZES, *args, **options), algebra="real")


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, "f4") for shape in shapes]


def test_a_norm_moves_through_a_product():
    sch = real(
        "X:ik W:jk Y:ij",
        "Squares:i/k + X[i,k] * X[i,k]",
        "R:i = T.rsqrt(Squares[i] / 8 + 1e-5)",
        "N:ik = X[i,k] * R[i]",
        "Y:ij/k + N[i,k] * W[j,k]",
    )
    sch.hoist("Y", "R")
    assert "N[vi, vk] = X[vi, vk]\n" in sch.program.script()
    x, w = normal((3, 8), (5, 8))
    expected = x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) @ w.T
    np.testing.assert_allclose(run(sch.program, x, w), expected, atol=1e-5)


def test_a_zero_point_needs_one_more_sum():
    sch = real("X:ik W:jk Z:j S:j Y:ij", "Y:ij/k + X[i,k] * ((W[j,k] - Z[j]) * S[j])")
    sch.hoist("Y", "S")
    sch.hoist("Y", "Z")
    assert "X[vi, vk] * W[vj, vk]\n" in sch.program.script()
    x, w, z, s = normal((3, 8), (5, 8), 5, 5)
    expected = x @ ((w - z[:, None]) * s[:, None]).T
    np.testing.assert_allclose(run(sch.program, x, w, z, s), expected, atol=1e-5)


def test_a_scalar_moves_out():
    sch = real("X:ik Y:i", "Y:i/k + X[i,k] / s", scalars="s: T.float32")
    sch.hoist("Y", "s")
    (x,), y = normal((3, 8)), np.zeros(3, "f4")
    run(sch.program, x, y, 4.0)
    np.testing.assert_allclose(y, x.sum(1) / 4, atol=1e-6)


@pytest.mark.parametrize(
    ("term", "kind", "message"),
    [
        ("T.if_then_else(k < i, X[i,k] / C[i], 0.0)", Undecided, "0 / 0"),
        ("T.tanh(X[i,k] * C[i])", ScheduleError, "no repair"),
        ("T.exp(X[i,k] - C[i])", ScheduleError, "might overflow"),
        ("f32(f16(X[i,k] * C[i]))", ScheduleError, "might overflow"),
        ("X[i,k] * C[k % 3]", ScheduleError, "one cell"),
    ],
)
def test_what_cannot_move_out(term, kind, message):
    with pytest.raises(kind, match=message):
        real("X:ik C:i Y:i", f"Y:i/k + {term}").hoist("Y", "C")


def rewritten(old, new, **options):
    sch = real("A:i B:i Y:i", f"Y:i = {old}", **options)
    sch.rewrite("Y", new.replace("[i]", "[vi]"))
    return sch


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("T.exp(A[i])", "T.exp2(A[i] * T.log2e)"),
        ("A[i] * B[i] / B[i]", "A[i]"),
        ("A[i] * T.sigmoid(A[i])", "A[i] / (1 + T.exp(-A[i]))"),
        ("0.5 * (1 + T.tanh(A[i]))", "T.sigmoid(2 * A[i])"),
        ("T.max(A[i], 0)", "T.if_then_else(A[i] > 0, A[i], 0.0)"),
        ("A[i] / T.sqrt(B[i])", "A[i] * T.rsqrt(B[i])"),
    ],
)
def test_a_true_identity(old, new):
    sch, (a, b) = rewritten(old, new), normal(3, 3)
    original = textbook.program(SIZES, "A:i B:i Y:i", f"Y:i = {old}")
    np.testing.assert_allclose(run(sch.program, a, abs(b)), run(original, a, abs(b)), rtol=1e-5)
    assert sch.program != original and " = " in sch.numerics[1]


@pytest.mark.parametrize(
    ("old", "new", "numbers"),
    [
        ("T.exp(A[i])", "T.exp2(A[i] * 1.442695)", "original gives"),
        ("A[i]", "A[i] * B[i] / B[i]", "B = 0.*\n.*undefined"),
        ("T.sqrt(A[i] * A[i])", "A[i]", "A = -"),
        ("A[i] + B[i]", "A[i] + B[0]", "original gives"),
        ("T.log(A[i] * B[i])", "T.log(A[i]) + T.log(B[i])", "undefined"),
    ],
)
def test_a_false_identity_is_refused_with_numbers(old, new, numbers):
    with pytest.raises(IllegalSchedule, match=numbers):
        rewritten(old, new)


def test_a_mask_may_be_infinite():
    rewritten("B[i] + T.exp(A[i])", "B[i] + T.exp(A[i]) + A[i] - A[i]")
    with pytest.raises(IllegalSchedule, match="A = -Infinity"):
        rewritten("T.exp(A[i])", "T.exp(A[i]) + A[i] - A[i]", attributes={"masks": ["A"]})
    with pytest.raises(ScheduleError, match="names 'Bias', which is no buffer"):
        rewritten("A[i] * 2", "A[i] + A[i]", attributes={"masks": ["Bias"]})


@pytest.mark.parametrize(
    ("old", "new", "unread"),
    [
        ("B[i]", "B[i] + A[i] - A[i]", "A"),
        ("B[i]", "B[i] + 0 * Y[i]", "Y"),
        ("T.if_then_else(i < 2, A[i], 0.0)", "A[i] * T.if_then_else(vi < 2, 1.0, 0.0)", "A"),
        ("T.if_then_else(B[i] > 0, A[i], 0.0)", "A[i] * T.if_then_else(B[i] > 0, 1.0, 0.0)", "A"),
    ],
)
def test_a_cell_that_the_original_does_not_read_may_be_nan(old, new, unread):
    with pytest.raises(Undecided, match=f"reads {unread} where the original does not"):
        rewritten(old, new)


def test_a_factor_moves_out_only_of_sums_for_which_it_has_a_value():
    stages = "R:i = C[i] * 2", "Y:i/k + T.if_then_else(k < i, X[i,k] * R[i], 0.0)"
    sch = real("X:ik C:i Y:i", *stages)
    partly = sch.program.script().replace("for i in range(3)", "for i in range(1, 3)")
    for refused, name in (Schedule(parse(partly), algebra="real"), "R"), (sch, "C"):
        with pytest.raises(Undecided, match="has no term that reads"):
            refused.hoist("Y", name)
    sch.hoist("Y", "R")
    x, c = normal((3, 8), 3)
    np.testing.assert_allclose(run(sch.program, x, c), np.tril(x, -1).sum(1) * c * 2, atol=1e-6)


def test_indices_that_are_drawn_apart_refute_nothing():
    with pytest.raises(Undecided, match="could not prove"):
        rewritten("A[i] * f32(i + 1)", "A[i] * T.Cast('float32', vi) + A[i]")


def test_only_round_adds_a_rounding():
    with pytest.raises(ScheduleError, match="only round"):
        rewritten("A[i]", 'T.Cast("float32", T.Cast("float16", A[i]))')
    sch = real("A:i Y:i", "B:i = A[i] * 3", "Y:i = B[i] + 1")
    sch.round("B", "float16")
    (a,) = normal(3)
    np.testing.assert_array_equal(run(sch.program, a), (a * 3).astype("f2").astype("f4") + 1)
    assert sch.numerics == ("B is rounded to float16",)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("A[i]", "T.Select(vi < 0, B[I[vi]], A[vi])"),
        ("A[i]", "T.Select(vi < 0, B[vi * vi * 9], A[vi])"),
        ("T.if_then_else(i < 2, B[I[i]], 0.0)", "T.Select(vi < 2, B[I[vi]], 0.0)"),
        ("A[i]", "T.if_then_else(A[vi] > 0, T.Select(vi < 0, B[vi + 100], A[vi]), A[vi])"),
        (
            "T.if_then_else(A[i] > 0, B[i + 1], 0.0)",
            "T.if_then_else(A[vi] >= 0, T.Select(A[vi] > 0, B[vi + 1], 0.0), 0.0)",
        ),
    ],
)
def test_a_rewrite_adds_no_read_that_could_stray(old, new):
    with pytest.raises(Undecided, match="a read of B in bounds"):
        real("A:i B:i I:i:int32 Y:i", f"Y:i = {old}").rewrite("Y", new)


@pytest.mark.parametrize(
    "read", ["B[I[i]]", "S[I[i]]", "T.if_then_else(I[i] > 0, S[i + 1], S[0])", "B[i * i % 3]"]
)
def test_a_rewrite_keeps_the_reads_that_data_decides(read):
    sch = real("B:i X:ik I:i:int32 Y:i", "S:i/k + X[i,k]", f"G:i = {read}", "Y:i = G[i] * 2")
    inputs = *normal(3, (3, 8)), np.array([2, 1, 0], "int32")
    expected = run(sch.program, *inputs)
    sch.rewrite("Y", "G[vi] + G[vi]")
    np.testing.assert_array_equal(run(sch.program, *inputs), expected)


def test_a_float_that_gives_an_index_keeps_its_rounding():
    clamp, cell = "P:i = T.min(T.max(A[i], 0.0), 4095.0)", "R:i = T.floor(P[i])"
    stages = clamp, cell, "G:i = B[T.Cast('int32', R[i])]", "Y:i = G[i] * 2"
    sch = Schedule(textbook.program({"i": 3, "n": 4096}, "A:i B:n Y:i", *stages), algebra="real")
    with pytest.raises(Undecided, match="R keeps an access in bounds"):
        sch.round("P", "float16")  # 4095 would become 4096
    with pytest.raises(Undecided, match="P keeps an access in bounds"):
        sch.rewrite("P", "T.min(T.max(A[vi], 0.0), 4095.0) + 1e8 - 1e8")
    sch.rewrite("Y", "G[vi] + G[vi]")
    a, b = np.array([-1, 7.5, 5000], "f4"), np.arange(4096, dtype="f4")
    assert run(sch.program, a, b).tolist() == [0, 14, 8190]


def test_a_skipped_store_keeps_the_rounding_of_an_index():
    total = "P:i/k + T.if_then_else(k < 4, X[i,k], 0.0)"
    sch = real("X:ik B:k Y:i", total, "Y:i = B[T.Cast('int32', P[i])]")
    with pytest.raises(Undecided, match="P keeps an access in bounds"):
        sch.skip(sch.get_loops("P")[1])


def test_an_auxiliary_sum_must_have_every_term(monkeypatch):
    right = formula_stages.add_sum

    def short(program, *args):
        program, block = right(program, *args)
        fewer = replace(block, guard=ir.index_op("<", block.axes[-1].binding, 4))
        return replace(program, body=ir.replace_stmt(program.body, block, fewer)), fewer

    monkeypatch.setattr(formula_stages, "add_sum", short)
    with pytest.raises(ScheduleError, match="only sums over the same terms"):
        real("X:ik Z:i Y:i", "Y:i/k + X[i,k] * (X[i,k] - Z[i])").hoist("Y", "Z")
