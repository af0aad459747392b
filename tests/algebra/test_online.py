"""Online reductions and skipped tiles, against NumPy in float64."""

import numpy as np
import pytest
from support import textbook
from support.textbook import run, softmax

import tirsched
from tirsched import IllegalSchedule, Schedule, ScheduleError, Trace

CAUSAL = "T.if_then_else(j <= i, S[i,j] * 0.25, -inf)"


def inputs(queries, keys, scale=1):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((n, 4)).astype("float16") for n in (queries, keys, keys))
    return q * np.float16(scale), k * np.float16(scale), v


def tiled(program, parts=(), block="S", **options):
    sch = Schedule(program, algebra="real")
    i, j, *_ = sch.get_loops(block)
    b, i = sch.split(i, [None, 4])
    *outer, t, j = sch.split(j, [*parts, None, 4])
    sch.reorder(b, *outer, t, i, j)
    sch.online(options.pop("blocks", ["M", "L", "A"]), t, **options)
    return sch, t


def iterations(sch):
    """Of the loop over tiles of keys, counted by running its bounds."""
    line = next(x for x in sch.program.script().splitlines() if "for j_0" in x)
    bounds = line.partition(" in ")[2].rstrip(":").replace("T.", "")
    names = {"grid": lambda extent, *inner: range(extent)}
    return [list(eval(bounds, {"i_0": b, **names})) for b in range(3)]


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        ("S[i,j] / T.sqrt(T.float32(4))", lambda s, i, j: s / 2),
        (CAUSAL, lambda s, i, j: np.where(j <= i, s / 4, -np.inf)),
        ("2 * T.tanh(S[i,j] / 2)", lambda s, i, j: 2 * np.tanh(s / 2)),
        ("S[i,j] - 0.5 * f32(i - j)", lambda s, i, j: s - 0.5 * (i - j)),
        (
            "T.if_then_else(j < 9, -inf, S[i,j] * -3)",
            lambda s, i, j: np.where(j < 9, -np.inf, -3 * s),
        ),
    ],
    ids=["scaled", "causal", "soft-cap", "ALiBi", "first tiles masked"],
)
def test_attention_in_one_pass(score, expected):
    sch, _ = tiled(textbook.attention(10, 14, score))
    q, k, v = inputs(10, 14)
    x = expected(q.astype("f8") @ k.T.astype("f8"), *np.indices((10, 14)))
    np.testing.assert_allclose(run(sch.program, q, k, v), softmax(x) @ v, atol=3e-3)
    assert "T.exp(" not in sch.program.script()


def test_a_row_that_is_wholly_masked_is_nan_as_in_the_original():
    program = textbook.attention(6, 8, "T.if_then_else(j < i, S[i,j], -inf)")
    sch, t = tiled(program)
    sch.skip(t)
    ours, theirs = (run(p, *inputs(6, 8), compiled=True) for p in (sch.program, program))
    assert np.isnan(theirs[0]).all() and not np.isnan(theirs[1:]).any()
    np.testing.assert_allclose(ours, theirs, atol=2e-3)


def test_huge_scores_need_the_unfused_form():
    q, k, v = inputs(4, 8, scale=2e4)
    sch, _ = tiled(textbook.attention(4, 8), fused=False)
    expected = softmax(q.astype("f8") @ k.T.astype("f8") / 4) @ v
    np.testing.assert_allclose(run(sch.program, q, k, v, compiled=True), expected, atol=2e-3)


def test_a_window_skips_tiles_at_both_ends():
    score = "T.if_then_else(j <= i + 2 and i < j + 1, S[i,j], -inf)"
    sch, t = tiled(textbook.attention(12, 16, score))
    sch.skip(t)
    assert iterations(sch) == [[0, 1], [1, 2], [2, 3]]
    q, k, v = inputs(12, 16)
    i, j = np.indices((12, 16))
    x = np.where((j <= i + 2) & (i <= j), q.astype("f8") @ k.T.astype("f8"), -np.inf)
    np.testing.assert_allclose(run(sch.program, q, k, v), softmax(x) @ v, atol=3e-3)


def test_a_finite_mask_is_not_an_identity():
    sch, t = tiled(textbook.attention(8, 8, "T.if_then_else(j <= i, S[i,j], T.float32(-10))"))
    before = sch.program
    with pytest.raises(IllegalSchedule, match="false over the reals.*\n.*with .*\n.*gives"):
        sch.skip(t)
    assert sch.program is before


def test_split_keys_that_leave_a_tile_empty():
    sch, t = tiled(textbook.attention(11, 10, CAUSAL), parts=[2])
    sch.skip(t)
    sch.parallel(sch.get_loops("A_rf")[1])
    q, k, v = inputs(11, 10)
    i, j = np.indices((11, 10))
    x = np.where(j <= i, q.astype("f8") @ k.T.astype("f8") / 4, -np.inf)
    np.testing.assert_allclose(run(sch.program, q, k, v), softmax(x) @ v, atol=3e-3)


def test_the_lowest_float_as_a_mask_and_the_division_last():
    low = 'T.min_value("float32")'
    program = textbook.program(
        {"i": 12, "j": 12, "d": 4},
        "S:ij V:jd O:id",
        f"X:ij = T.if_then_else(j <= i, S[i,j], {low})",
        "M:i/j max@-3.4028234663852886e38 X[i,j]",
        "E:ij = T.if_then_else(j <= i, T.exp(X[i,j] - M[i]), T.float32(0))",
        "L:i/j + E[i,j]",
        "A:id/j + E[i,j] * V[j,d]",
        "O:id = A[i,d] / L[i]",
    )
    sch, t = tiled(program, block="X")
    sch.skip(t)
    assert iterations(sch) == [[0], [0, 1], [0, 1, 2]]
    rng = np.random.default_rng(1)
    s, v = rng.standard_normal((12, 12), "f4"), rng.standard_normal((12, 4), "f4")
    expected = softmax(np.where(np.tri(12), s, -np.inf)) @ v
    np.testing.assert_allclose(run(sch.program, s, v), expected, atol=1e-5)


def test_zeros_for_empty_rows_by_a_second_select():
    program = textbook.program(
        {"i": 4, "j": 8},
        "S:ij L:i",
        "X:ij = T.if_then_else(j < i, S[i,j], -inf)",
        "M:i/j max X[i,j]",
        "L:i/j + T.if_then_else(j < i, T.exp(X[i,j] - M[i]), 0.0)",
    )
    sch, _ = tiled(program, block="X", blocks=["M", "L"])
    assert run(sch.program, np.ones((4, 8), "f4")).tolist() == pytest.approx([0, 1, 2, 3])


def test_a_masked_block_moves_into_the_loop_of_its_scores():
    stages = "S:ij = A[i,j] * 2", "X:ij = T.if_then_else(j <= i, S[i,j], -inf)"
    sch = Schedule(textbook.program({"i": 8, "j": 8}, "A:ij X:ij", *stages))
    sch.reverse_compute_at("X", sch.split(sch.get_loops("S")[1], [2, 4])[0])
    expected = np.where(np.tri(8), 2, -np.inf)
    np.testing.assert_array_equal(run(sch.program, np.ones((8, 8), "f4")), expected)


def test_a_total_that_comes_too_late_must_be_listed():
    with pytest.raises(ScheduleError, match='"A" reads the total of "L".*list that block too'):
        tiled(textbook.attention(4, 8), blocks=["M", "A"])


def test_a_layer_norm_and_its_product_in_one_pass():
    program = textbook.program(
        {"i": 4, "j": 8, "d": 2},
        "X:ij B:j W:jd Y:id",
        "Sum:i/j + X[i,j]",
        "Squares:i/j + (X[i,j] - Sum[i] / 8) * (X[i,j] - Sum[i] / 8)",
        "R:i = T.rsqrt(Squares[i] / 8)",
        "Y:id/j + ((X[i,j] - Sum[i] / 8) * R[i] + B[j]) * W[j,d]",
    )
    sch, _ = tiled(program, block="Sum", blocks=["Sum", "Squares", "Y"])
    rng = np.random.default_rng(4)
    x, b, w = (rng.standard_normal(shape, "f4") for shape in ((4, 8), 8, (8, 2)))
    expected = ((x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) + b) @ w
    np.testing.assert_allclose(run(sch.program, x, b, w), expected, atol=1e-5)


def test_a_mask_from_memory_is_declared():
    program = textbook.attention(4, 8, "S[i,j] + B[i,j]", "B:ij", attributes={"masks": ["B"]})
    sch, _ = tiled(program)
    assert "-inf in B" in sch.numerics[0]
    q, k, v = inputs(4, 8)
    bias = np.where(np.arange(8) < 5, -np.inf, 0).astype("f4") * np.ones((4, 1), "f4")
    expected = softmax(q.astype("f8") @ k.T.astype("f8") + bias) @ v
    np.testing.assert_allclose(run(sch.program, q, k, v, bias), expected, atol=3e-3)


def test_totals_that_are_results_get_their_last_repair():
    program = textbook.program(
        {"i": 4, "j": 10},
        "X:ij M:i L:i Y:ij",
        "M:i/j max X[i,j]",
        "E:ij = T.exp(X[i,j] - M[i])",
        "L:i/j + E[i,j]",
        "Y:ij = E[i,j] / L[i]",
    )
    sch, _ = tiled(program, block="M", blocks=["M", "L"], base="e")
    x = np.random.default_rng(2).standard_normal((4, 10), "f4") * 30
    top, total, y = run(sch.program, x)
    np.testing.assert_array_equal(top, x.max(1))
    np.testing.assert_allclose(total, np.exp(x - top[:, None]).sum(1), rtol=1e-5)
    np.testing.assert_allclose(y, softmax(x.astype("f8")), atol=1e-6)


def test_variance_in_one_pass_keeps_its_digits():
    program = textbook.program(
        {"i": 4, "j": 30},
        "X:ij Y:i",
        "Sum:i/j + X[i,j]",
        "Mean:i = Sum[i] / 30",
        "Squares:i/j + (X[i,j] - Mean[i]) * (X[i,j] - Mean[i])",
        "Y:i = Squares[i] / 30",
    )
    sch, _ = tiled(program, block="Sum", blocks=["Sum", "Squares"])
    x = 3000 + np.random.default_rng(3).standard_normal((4, 30), "f4")
    np.testing.assert_allclose(run(sch.program, x, compiled=True), x.astype("f8").var(1), rtol=2e-3)
    assert sch.program.script().count("in range(30)") == 0


def test_an_exp_that_the_maximum_does_not_bound_is_refused():
    program = textbook.program(
        {"i": 4, "j": 8}, "X:ij L:i", "M:i/j max X[i,j]", "L:i/j + T.exp(M[i] - X[i,j])"
    )
    with pytest.raises(ScheduleError, match="might overflow"):
        tiled(program, block="M", blocks=["M", "L"])


@pytest.mark.parametrize(
    ("mask", "triangle", "tiles"),
    [("j <= i", np.tril, [[0], [0, 1], [0, 1, 2]]), ("j >= i", np.triu, [[0, 1, 2], [1, 2], [2]])],
)
def test_a_triangular_product_skips_its_zeros(mask, triangle, tiles):
    program = textbook.program(
        {"i": 12, "j": 12}, "A:ij X:j Y:i", f"Y:i/j + T.if_then_else({mask}, A[i,j], 0.0) * X[j]"
    )
    sch = Schedule(program, algebra="real")
    i, j = sch.get_loops("Y")
    (_, i), (t, _) = sch.split(i, [None, 4]), sch.split(j, [None, 4])
    sch.reorder(t, i)
    sch.skip(t)
    assert iterations(sch) == tiles
    a, x = np.arange(144, dtype="f4").reshape(12, 12), np.arange(12, dtype="f4")
    np.testing.assert_array_equal(run(sch.program, a, x), triangle(a) @ x)


def test_algebra_is_by_choice_and_on_the_record():
    program = textbook.attention(4, 8)
    sch, _ = tiled(program)
    assert any("running maximum" in line for line in sch.numerics)
    assert any("cast to float16" in line for line in sch.numerics)
    assert tirsched.build(sch.program).numerics == sch.numerics
    trace, plain = Trace.from_json(sch.trace.to_json()), Schedule(program)
    assert trace.algebra == "real" and '"algebra": "real"' in trace.to_json()
    with pytest.raises(ScheduleError, match='Schedule\\(program, algebra="real"\\)'):
        trace.apply_to_schedule(plain)
    assert (plain.numerics, plain.trace.algebra, plain.program) == ((), None, program)
    again = Schedule(program, algebra=trace.algebra)
    trace.apply_to_schedule(again)
    assert (again.program, again.numerics) == (sch.program, sch.numerics)
    sch.undo()
    assert sch.numerics == ()


@pytest.mark.parametrize("printed", [False, True])
def test_a_tile_s_terms_can_still_be_reordered(printed):
    sch, _ = tiled(textbook.attention(4, 8))
    sch = Schedule(tirsched.parse(sch.program.script())) if printed else sch
    for block in "MLA":
        sch.reorder(*reversed(sch.split(sch.get_loops(block)[-1], [2, 2])))
    q, k, v = inputs(4, 8)
    expected = softmax(q.astype("f8") @ k.T.astype("f8") / 4) @ v
    np.testing.assert_allclose(run(sch.program, q, k, v), expected, atol=3e-3)
