"""The maths functions that ROCm kernels carry with them, over their whole range."""

import itertools
import math

import numpy as np
import pytest
from support.launches import placed

from tirsched.codegen.rocm import maths

COUNT = 64 * 256
BINARY = ("pow", "atan2", "hypot", "fmod")
ENDS = [0.0, 5e-324, 1e-300, 0.5, 1.0, 2.0, 3.0, 6.0, 709.7, 710.4, 745.0, 2.0**53, 1.7e308]
SPECIAL = [np.nan, *(sign * x for x in (*ENDS, np.inf) for sign in (1, -1))]
NEAREST_TO_A_QUARTER_TURN = math.ldexp(6381956970095103, 797)
REFERENCES = {
    "exp10": lambda x: np.power(np.longdouble(10), x),
    "erf": np.vectorize(lambda x: math.erf(float(x))),
}


def operands():
    rng = np.random.default_rng(0)

    def scattered(low, high):
        return rng.choice([-1, 1], 2000) * np.exp2(rng.uniform(low, high, 2000))

    near_one = 1 + scattered(-53, -1)
    turns = [*np.arange(1, 500) * (np.pi / 2), NEAREST_TO_A_QUARTER_TURN]
    pairs = [
        np.array(list(itertools.product(SPECIAL, repeat=2))).T,
        (scattered(-1074, 1023), scattered(-1074, 1023)),
        (scattered(-60, 11), scattered(-5, 5)),
        (near_one, rng.uniform(-700, 700, 2000) / np.log(np.where(near_one == 1, 2, near_one))),
        (rng.uniform(0.5, 2, 2000), rng.uniform(-1000, 1000, 2000)),
        (turns, np.arange(500) - 250.0),
        rng.uniform(-7, 7, (2, COUNT)),
    ]
    return np.ascontiguousarray(np.concatenate(pairs, axis=1)[:, :COUNT])


@pytest.fixture(scope="module")
def evaluate(stand_in):
    stores = "".join(
        f"\n            R[{row}, b * 256 + t] = T.{name}(x{', y' * (name in BINARY)})"
        for row, name in enumerate(maths.FUNCTIONS)
    )
    text = f"""
@T.prim_func
def every(X: T.Buffer((2, {COUNT}), "float64"),
          R: T.Buffer(({len(maths.FUNCTIONS)}, {COUNT}), "float64")):
    for b in T.thread_binding({COUNT // 256}, thread="blockIdx.x"):
        for t in T.thread_binding(256, thread="threadIdx.x"):
            x = X[0, b * 256 + t]
            y = X[1, b * 256 + t]{stores}
"""
    kernel = stand_in.compile(placed(text, on_gpu=True))

    def run(given):
        results = np.zeros((len(maths.FUNCTIONS), COUNT))
        kernel(given, results)
        return dict(zip(maths.FUNCTIONS, results))

    return run


@pytest.mark.parametrize("name", maths.FUNCTIONS)
def test_a_function_is_within_three_units_in_the_last_place(gpu, evaluate, name):
    given = operands()
    got = evaluate(given)[name]
    with np.errstate(all="ignore"):
        args = given[: 1 + (name in BINARY)].astype(np.longdouble)
        precise = (REFERENCES.get(name) or getattr(np, name))(*args)
        wanted = precise.astype(np.float64)
        errors = np.abs(got - precise) / np.spacing(np.abs(wanted))
    is_special = ~np.isfinite(wanted) | (precise == 0)
    np.testing.assert_array_equal(got[is_special], wanted[is_special])
    assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all()
    errors[is_special] = 0
    worst = errors.argmax()
    assert errors[worst] <= (0 if name == "fmod" else 3), given[:, worst]


def test_results_that_are_whole_numbers_are_exact(gpu, evaluate):
    """Integer programs truncate them."""
    cases = [(x, y) for x in range(-20, 60) for y in range(54) if abs(x) ** y < 2**53]
    cases += [(2.0**n, 0) for n in range(-1074, 1024)] + [(10.0**n, 0) for n in range(23)]
    x, y = given = np.resize(np.array(cases, float), (COUNT, 2)).T.copy()
    results = evaluate(given)
    np.testing.assert_array_equal(results["pow"], x**y)
    for name, base in (("2", 2.0), ("10", 10.0)):
        powers = np.isin(x, base ** np.arange(23))
        np.testing.assert_array_equal(base ** results[f"log{name}"][powers], x[powers])
        small = np.isin(x, np.arange(23))
        np.testing.assert_array_equal(results[f"exp{name}"][small], base ** x[small])
