"""An index that is not affine is proved, refuted or checked at the call."""

import itertools
import random
import textwrap
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import tirsched
from tirsched import IllegalSchedule, Schedule, Undecided, ir, lowering

FIXED = """
@T.prim_func
def f(P: T.Buffer((8,), "int32"), C: T.Buffer((SIZE,), "int32")):
    for i, j in T.grid(8, 4):
"""
SYMBOLIC = """
@T.prim_func
def f(n: T.int32, m: T.int32, s: T.int32, p: T.handle, c: T.handle):
    P = T.match_buffer(p, (n, m), "int32")
    C = T.match_buffer(c, (SIZE,), "int32")
    for i, j in T.grid(n, m):
"""
GUARD = 64  # cells on each side of an argument


def parse(header, size, *lines):
    body = textwrap.indent("\n".join(lines), " " * 8)
    return tirsched.parse(header.replace("SIZE", str(size)) + body)


def verdict(program):
    findings = tirsched.check(program)
    messages = " ".join(finding.message for finding in findings)
    if any(finding.severity != "note" for finding in findings):
        assert {(f.severity, f.kind) for f in findings} == {("error", "bounds")}
        return "refuted"
    if "assumed" in messages:
        return "assumed"
    if "the kernel checks" in messages:
        return "guarded"
    return "dry run" if "dry run" in messages else "checked" if findings else "proved"


@pytest.mark.parametrize(
    "lines, expected",
    [
        (["C[i ^ j] = 1"], "proved"),
        (["C[i * j // 3] = 1"], "proved"),
        (["C[(i * i - 7 * i + 12) // 2] = 1"], "proved"),
        (["C[(1 << i) % 8] = 1"], "proved"),
        (["C[i * j] = 1"], "refuted"),
        (["C[i | 8 * (j // 3)] = 1"], "refuted"),
        (["x = i * 1073741824", "C[x // 1073741824] = 1"], "refuted"),
        (["x = i * 1073741824", "C[x // 1073741824 + 2] = 1"], "proved"),
        (["if i * i < 8:", "    C[i + 5] = 1"], "proved"),
        (["if i * i < 8:", "    C[i + 6] = 1"], "refuted"),
        (["if i * j > 7:", "    C[0] = 1", "else:", "    C[i * j] = 1"], "proved"),
        (["C[i] = T.if_then_else(i * j < 8, P[i * j], 0)"], "proved"),
        (["C[i] = T.Select(i * j < 8, P[i * j], 0)"], "refuted"),
        (["if i * j < 8 and P[i * j] > 0:", "    C[i] = 1"], "proved"),
        (["if i * j < 8 or P[i * j] > 0:", "    C[i] = 1"], "refuted"),
        (["for k in range(i * i // 6):", "    C[k] = 1"], "proved"),
        (["for k in range(i * i // 5):", "    C[k] = 1"], "refuted"),
        (['C[T.Cast("int32", T.floor(T.Cast("float32", i) * T.float32(1.14)))] = 1'], "proved"),
        (['C[T.Cast("int32", T.Cast("float32", i) * T.float32(1.15))] = 1'], "refuted"),
        (['C[T.Cast("int32", T.exp(T.Cast("float32", j)))] = 1'], "dry run"),
        (['C[T.max(0, T.min(7, T.Cast("int32", T.exp(T.Cast("float32", j)))))] = 1'], "proved"),
        (["C[P[i] % 8] = 1"], "proved"),
        (["if 0 <= P[i] and P[i] < 8:", "    C[P[i]] = 1"], "proved"),
        (["if 0 <= C[i] and C[i] < 8:", "    C[i] = 99", "    C[C[i]] = 1"], "assumed"),
        (["C[P[i]] = 1"], "assumed"),
        (["C[0] = P[P[i * i] % 8]"], "refuted"),
        (["if P[i] > 0:", "    C[i * i] = 1"], "guarded"),
        (["for k in range(P[i]):", "    C[k] = 1"], "guarded"),
        (["for k in range(P[i], 8):", "    C[k] = 1"], "assumed"),
    ],
    ids=lambda x: " ".join(x) if isinstance(x, list) else x,
)
def test_the_verdict_with_fixed_sizes(lines, expected):
    assert verdict(parse(FIXED, 8, *lines)) == expected


@pytest.mark.parametrize(
    "lines, expected",
    [
        (["C[i * m + j] = 1"], "proved"),
        (["C[j * n + i] = 1"], "proved"),
        (["C[i * j] = 1"], "proved"),
        (["C[T.min(i + 1, n - 1) * m + j] = 1"], "proved"),
        (["C[i * m + (i * j + s) % m] = 1"], "proved"),
        (["C[P[i, j] % n] = 1"], "proved"),
        (["if i != 0:", "    C[(i - 1) * m + j] = 1"], "proved"),
        (["for k in range(n * m):", "    C[k % m * n + k // m] = 1"], "proved"),
        (["for k in range(i * m):", "    C[k + j] = 1"], "proved"),
        (["C[i * m + j + 1] = 1"], "refuted"),
        (["C[i * n + j] = 1"], "checked"),
        (["C[i * s + j] = 1"], "dry run"),
        (["C[P[i, j] * m + j] = 1"], "assumed"),
    ],
    ids=lambda x: " ".join(x) if isinstance(x, list) else x,
)
def test_the_verdict_with_symbolic_sizes(lines, expected):
    assert verdict(parse(SYMBOLIC, "n * m", *lines)) == expected


def test_build_refuses_with_a_witness():
    with pytest.raises(IllegalSchedule, match="an access to C is out of bounds") as refusal:
        tirsched.build(parse(FIXED, 8, "C[i * i] = 1"))
    witness = refusal.value.witness
    assert (witness.kind, witness.cell) == ("bounds", (9,))
    assert witness.events[0].iteration == {"i": 3, "j": 0}


def random_index(rng, names, depth):
    """Text that Python reads as we do. No divisor is 0, and nothing comes near overflow."""
    if not depth:
        return rng.choice([*names, *names, "1", "2", "3", "5"])
    a, b = random_index(rng, names, depth - 1), random_index(rng, names, rng.randrange(depth))
    name, divisor = rng.choice(names), rng.choice(["2", "4", "(j + 1)", *({"m"} & {*names})])
    return rng.choice(
        [
            *(f"({a} {op} {b})" for op in "++--***&|^"),
            *(f"({a} {op} {divisor})" for op in ("//", "%")),
            *(f"(({name} + {a}) {op} j)" for op in ("<<", ">>")),
            *(f"T.{op}({name} + {a}, {b})" for op in ("min", "max")),
            f"T.if_then_else({name} < {b}, {a}, {name})",
        ]
    )


class T:
    min, max = min, max

    def if_then_else(test, a, b):
        return a if test else b


def random_lines(rng, names):
    product = f"{rng.choice(names)} * {rng.choice('ij')}"
    index = f"{product} {rng.choice('+-^')} {random_index(rng, names, rng.randrange(3))}"
    limit = random_index(rng, names, 1)
    return rng.choice(
        [
            [f"C[{index}] = 1"],
            [f"C[T.max({index}, 0)] = 1"],
            [f"x = {index}", "C[x] = 1"],
            [f"if {product} {rng.choice(['<', '>=', '==', '!='])} {limit}:", f"    C[{index}] = 1"],
            [f"if {index} >= 0:", f"    C[{index}] = 1"],
            [f"for k in range({index}):", f"    C[k + {limit}] = 1"],
        ]
    )


def touched(lines, rows, columns, **values):
    """The cells of C that Python stores to."""
    cells, code = {}, compile("\n".join(lines), "body", "exec")
    for i, j in itertools.product(range(rows), range(columns)):
        exec(code, {"T": T, "C": cells, "i": i, "j": j, **values})
    return set(cells)


def test_fixed_sizes_are_decided_as_by_enumeration():
    rng, seen = random.Random(0), []
    for _ in range(60):
        lines = random_lines(rng, ["i", "j"])
        cells = touched(lines, 8, 4)
        size = max(1, max(cells, default=0) + rng.choice([0, 1, 1]))
        errors = tirsched.check(parse(FIXED, size, *lines))
        outside = cells - set(range(size))
        assert {(f.severity, f.kind) for f in errors} <= {("error", "bounds")}, lines
        assert bool(errors) == bool(outside), lines
        assert all(error.witness.cell[0] in outside for error in errors), lines
        seen.append(bool(errors))
    assert 12 < sum(seen) < 48


def compare_calls(lines, run, size="n * m"):
    """Whether each call is in bounds. `run` is None if none of them may be."""
    outcomes = []
    for n, m, s in itertools.product((1, 2, 5), (1, 3, 4), (-1, 0, 2, 4)):
        cells, count = touched(lines, n, m, n=n, m=m, s=s), eval(size)
        memory = np.zeros(count + 2 * GUARD, "int32")
        args = n, m, s, np.zeros((n, m), "int32"), memory[GUARD:-GUARD]
        outcomes.append(cells <= set(range(count)))
        if outcomes[-1]:
            assert run, (lines, n, m, s)
            run(*args)
        elif run:
            with pytest.raises(ValueError, match=r"C\[.*would be out of bounds"):
                run(*args)
        stored = set(np.flatnonzero(memory) - GUARD)
        assert stored == (cells if outcomes[-1] else set()), (lines, n, m, s)
    return outcomes


def test_a_simulated_call_is_refused_exactly_if_it_goes_out_of_bounds():
    rng, outcomes = random.Random(1), []
    for _ in range(40):
        lines, size = random_lines(rng, list("ijijnms")), rng.choice(["n * m", "n * m * 4 + 9"])
        try:
            placed = tirsched.lower(parse(SYMBOLIC, size, *lines))
        except IllegalSchedule as refusal:
            assert refusal.witness.kind == "bounds"
            outcomes += compare_calls(lines, None, size)
        except Undecided:  # lowering's own proof gave up, and that is not what we test here
            continue
        else:
            outcomes += compare_calls(lines, lambda *x: tirsched.simulate(placed, *x), size)  # noqa: B023
    assert len(outcomes) > 30 * 36 and 0.2 < np.mean(outcomes) < 0.8


@pytest.mark.parametrize(
    "lines",
    [
        ["C[i * n + j] = 1"],
        ["C[i * s + j] = 1"],
        ["x = i * m + (j ^ 1)", "C[x] = 1"],
        ["if i * j < s:", "    C[(i + 1) * (j + 1)] = 1"],
        ["for k in range(i * s):", "    C[k * j] = 1"],
    ],
    ids=" ".join,
)
def test_a_compiled_call_is_refused_exactly_if_it_goes_out_of_bounds(lines):
    assert set(compare_calls(lines, tirsched.build(parse(SYMBOLIC, "n * m", *lines)))) == {0, 1}


@pytest.mark.parametrize("stride", [2**62, -(2**62), 2**63 - 1])
def test_a_check_does_not_overflow(stride):
    header = SYMBOLIC.replace("s: T.int32", "s: T.int64")
    kernel, out = tirsched.build(parse(header, "n * m", "C[i * s] = 1")), np.zeros(10, "int32")
    with pytest.raises(ValueError):
        kernel(5, 2, stride, np.zeros((5, 2), "int32"), out)
    kernel(5, 2, 2, np.zeros((5, 2), "int32"), out)
    assert out.tolist() == [1, 0] * 5


def test_sizes_of_64_bits_are_checked_too():
    lines = ["C[i * n + j] = 1"]
    program = parse(SYMBOLIC.replace("T.int32", "T.int64"), "n * m", *lines)
    assert set(compare_calls(lines, tirsched.build(program))) == {0, 1}


def test_a_dry_run_evaluates_floats():
    index = 'T.Cast("int32", T.exp(T.Cast("float32", i)))'
    kernel = tirsched.build(parse(SYMBOLIC, "n * m", f"C[{index}] = 1"))
    out = np.zeros(9, "int32")
    with pytest.raises(ValueError, match="would be out of bounds"):
        kernel(3, 2, 0, np.zeros((3, 2), "int32"), out[:6])
    kernel(3, 3, 0, np.zeros((3, 3), "int32"), out)
    assert np.flatnonzero(out).tolist() == [1, 2, 7]


def test_a_schedule_keeps_the_check():
    lines = ['with T.block("C"):', "    C[i * n + j] = 1"]
    sch = Schedule(parse(SYMBOLIC, "n * m", *lines))
    sch.split(sch.get_loops("C")[0], [None, 4])
    assert set(compare_calls(["C[i * n + j] = 1"], tirsched.build(sch.program))) == {0, 1}


EXTRA_ITERATIONS = """
@T.prim_func
def f(A: T.Buffer((10,), "int32"), C: T.Buffer((10,), "int32")):
    U = T.alloc_buffer((12,), "int32")
    for i in range(10):
        with T.block("U"):
            vi = T.axis.spatial(10, i)
            U[vi] = HOLE
    for i in range(10):
        C[i] = U[i]
"""


@pytest.mark.parametrize(
    "value, error",
    [("A[vi ^ 1]", Undecided), ("T.Select(vi < 5, A[vi ^ 1], 0)", IllegalSchedule)],
    ids=["used", "not used"],
)
def test_a_proved_index_gains_no_iterations(value, error):
    sch = Schedule(tirsched.parse(EXTRA_ITERATIONS.replace("HOLE", value)))
    with pytest.raises(error, match="bounds"):
        sch.split(sch.get_loops("U")[0], [None, 4], disable_predication=True)


ROOM = """
@T.prim_func
def f(A: T.Buffer((16,), "int32"), C: T.Buffer((16,), "int32")):
    U = T.alloc_buffer((8,), "int32")
    for i in range(16):
        FILL
    for i in range(16):
        USE
"""


@pytest.mark.parametrize(
    "fill, use",
    [
        ("if i < 8: U[i] = A[i]", "C[i] = U[i * i % 7 + 1 ^ 2]"),
        ("if i < 4: U[i] = A[i]", "C[i] = U[i * i % 7 + 1 ^ 2]"),
        ("U[(i ^ 1) % 8] = A[i]", "C[i] = U[i % 4]"),
        ("if i * i < 64: U[i] = A[i]", "if i * i < 64: C[i] = U[i]"),
        ("if i * i < 64: U[i] = A[i]", "C[i] = T.if_then_else(i * i < 16, U[i], 0)"),
        ("if A[i] > 0: U[i] = A[i]", "if A[i] > 0: C[i] = U[i]"),
        ("for k in range(i * i // 28): U[k] = A[i]", "C[i] = U[i % 4]"),
        ("if i < 4: U[i] = A[i]", "C[i] = T.Select(i < 2, U[i * i % 7 + 1 ^ 2], 0)"),
    ],
    ids=["gather", "unwritten", "scatter", "guard", "one guard", "data", "loop bound", "unused"],
)
def test_scratch_that_is_made_too_small_is_refused(fill, use, monkeypatch):
    def too_narrow(program, *_):
        (scratch,) = (s.buffer for s in ir.walk(*program.body) if isinstance(s, ir.Allocate))
        return ir.replace_buffer(program.body, scratch, replace(scratch, shape=(ir.integer(5),)))

    program = tirsched.parse(ROOM.replace("FILL", fill).replace("USE", use))
    tirsched.lower(program)
    monkeypatch.setattr("tirsched.lowering.pipeline.narrowed", too_narrow)
    kinds = {fault.kind for fault in lowering.lower(program, None).faults() if fault.is_fatal}
    assert kinds and kinds <= {"bounds", "assumption", "value"}


def test_a_placed_program_without_its_check_is_refused():
    placement = lowering.lower(parse(SYMBOLIC, "n * m", "C[i * s] = 1"), None)
    (needed,) = placement.program.requirements
    for weaker in ((), (replace(needed, condition=ir.TRUE),)):
        tampered = replace(placement, program=replace(placement.program, requirements=weaker))
        assert [(f.kind, f.severity) for f in tampered.faults()] == [("bounds", "error")]


def test_under_a_guard_from_data_a_call_is_refused_exactly_if_it_goes_out_of_bounds():
    rng, outcomes = random.Random(2), []
    for _ in range(12):
        lines = ["if P[i, j] > 0:", *(f"    {x}" for x in random_lines(rng, list("ijijnms")))]
        placed = tirsched.lower(parse(SYMBOLIC, "n * m", *lines))
        for n, m, s in itertools.product((1, 4), (1, 3), (-1, 0, 2)):
            mask = np.array([[rng.random() < 0.4 for _ in range(m)] for _ in range(n)], "int32")
            cells, out = touched(lines, n, m, n=n, m=m, s=s, P=mask), np.zeros(n * m, "int32")
            outcomes.append(cells <= set(range(n * m)))
            with nullcontext() if outcomes[-1] else pytest.raises(ValueError, match="of bounds"):
                tirsched.simulate(placed, n, m, s, mask, out)
            assert set(np.flatnonzero(out)) == (cells if outcomes[-1] else set()), lines
    assert 0.2 < np.mean(outcomes) < 0.9
