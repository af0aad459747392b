"""Random cascades of reductions under random steps, against an interpreter that does not round."""

import math
import random
from collections import Counter

import pytest
from support import ideal, textbook

from tirsched import Schedule, ScheduleError
from tirsched.checker.algebra import carry, equations, idle

MASKS = ["j <= i", "j < i", "j > i", "j >= 2", "j < i - 1", "j <= i and i < j + 2", "j < 9"]
REWRITES = ["Y[vi] * 1", "$ * C[vi] / C[vi]", "$ + M[vi] - M[vi]", "$ + 0 * X[vi, 0]", "2 * $ - $"]


def cascade(rng):
    """Stages that end in the reductions M, L and A, and the formula of the result."""
    mask = rng.choice(MASKS)

    def masked(term, other="0.0"):
        return f"T.if_then_else({mask}, {term}, {other})"

    kind = rng.choice(["softmax", "softmax", "moments", "scaled"])
    if kind == "softmax":
        score = rng.choice(["X[i,j]", "X[i,j] * 0.5", "X[i,j] + B[i,j]"])
        weight = "T.exp(S[i,j] - M[i])"
        stages = [
            f"S:ij = {masked(score, rng.choice(['-inf', '-inf', 'T.float32(-3)']))}",
            "M:i/j max S[i,j]",
            f"E:ij = {rng.choice([weight, masked(weight)])}",
            "L:i/j + E[i,j]",
            f"A:i/j + {rng.choice(['E[i,j]', 'E[i,j] / L[i]', masked('E[i,j] / L[i]')])} * V[j]",
        ]
    else:
        terms = ["(S[i,j] - M[i] / 4) * (V[j] - L[i] / 4)", "(S[i,j] - M[i]) * S[i,j] * C[i]"]
        if kind == "scaled":
            terms = [masked(x) for x in ("V[j] / L[i]", "V[j] * C[i]", "(V[j] - M[i]) / C[i]")]
        stages = [
            f"S:ij = {masked('X[i,j]')}",
            "M:i/j + S[i,j]",
            "L:i/j + S[i,j] * S[i,j]",
            f"A:i/j + {rng.choice(terms)}",
        ]
    empty = "T.if_then_else(M[i] == -inf, 0.0, A[i])"
    return stages, rng.choice(["A[i]", "A[i]", "A[i] / L[i]", "M[i] + T.log(L[i])", empty])


def trial(seed):
    """The steps that changed the program, the results that are defined, and those that differ."""
    rng = random.Random(seed)
    stages, result = cascade(rng)
    sizes, masks = {"i": 3, "j": rng.choice([4, 5])}, {"masks": ["B"]}
    params = "X:ij B:ij V:j C:i Y:i"
    program = textbook.program(sizes, params, *stages, f"Y:i = {result}", attributes=masks)
    sch, taken, wrong, defined = Schedule(program, algebra="real"), [], [], 0
    parts = [2] * (rng.random() < 0.3 and "M:i/j max S[i,j]" in stages)
    *_, t, _ = sch.split(sch.get_loops("S")[1], [*parts, None, 2])
    own = result.replace("[i]", "[vi]").replace("-inf", "T.float32('-inf')")
    steps = [
        ("rewrite", "Y", rng.choice(REWRITES).replace("$", f"({own})")),
        ("hoist", "A", rng.choice("MLC")),
        rng.choice([("online", list("MLA"), t)] * 4 + [("skip", sch.get_loops("A")[1])]),
        ("skip", t),
    ]
    for (name, *args), chance in zip(steps, (0.4, 0.5, 0.9, 0.8)):
        before = sch.program
        try:
            if rng.random() < chance:
                getattr(sch, name)(*args)
        except ScheduleError:
            continue
        taken += [name] * (sch.program != before)
    for _ in range(2 * bool(taken)):
        numbers = {"B": [0, -math.inf], "C": [0, 2, -0.5]}
        cells = (cell for buffer in program.params[:-1] for cell in ideal.cells(buffer))
        inputs = {c: rng.choice(numbers.get(c[0], [-2, -0.75, 0, 0.5, 1, 3])) for c in cells}
        found, count = ideal.differences(program, sch.program, inputs)
        wrong, defined = wrong + found, defined + count
    return taken, defined, wrong


def test_no_accepted_step_changes_a_result():
    trials = {seed: trial(seed) for seed in (*range(20), 32)}  # the last keeps a guard
    assert [seed for seed, (*_, wrong) in trials.items() if wrong] == []
    counts = Counter(name for taken, *_ in trials.values() for name in taken)
    assert len(counts) == 4 and sum(defined for _, defined, _ in trials.values()) > 50


WEAKENINGS = {
    "any last repair": (carry._Carry, "_vouches", lambda *_: True),
    "any store is silent": (idle._Iteration, "require_silent", lambda *_: None),
    "any formulas are equal": (equations, "refines", lambda *_: True),
}


@pytest.mark.parametrize(("weakening", "seed"), list(zip(WEAKENINGS, (18, 4, 3))))
def test_the_fuzzer_notices_a_weakened_rule(monkeypatch, weakening, seed):
    monkeypatch.setattr(*WEAKENINGS[weakening])
    assert trial(seed)[2]
