"""A float16 product is rounded before it is added, on every target."""

import re

import numpy as np
import pytest

import tirsched

TEXT = """
@T.prim_func
def f(A: T.Buffer((32,), "float16"), C: T.Buffer((32,), "float16"), D: T.Buffer((32,))):
    for t in {loop}:
        C[t] = A[t] * A[t] + C[t]
        D[t] = D[t] - T.Cast("float32", A[t] * A[t])
"""
ON_A_CPU = tirsched.parse(TEXT.format(loop="T.vectorized(32)"))
ON_A_GPU = tirsched.parse(TEXT.format(loop='T.thread_binding(32, thread="threadIdx.x")'))


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_product_overflows_before_the_sum_could_save_it(target):
    a, c = np.full(32, 300, "float16"), np.full(32, -60000, "float16")
    d = np.zeros(32, "float32")
    tirsched.build(ON_A_CPU if target == "cpu" else ON_A_GPU, target)(a, c, d)
    assert (c == np.inf).all() and (d == -np.inf).all()


@pytest.mark.parametrize(
    ("target", "arch"), [("cpu", "sapphirerapids"), ("rocm", "gfx90a"), ("rocm", "gfx942")]
)
def test_llvm_fuses_none(target, arch):
    assembly = tirsched.build(ON_A_CPU if target == "cpu" else ON_A_GPU, target, arch=arch).assembly
    assert re.search(r"\bv_?mul", assembly)
    assert not re.search(r"\bvfn?m(add|sub)|\bv_(pk_)?(fma|mad|mac)\w*_(f16|mix)", assembly)


def test_ptxas_may_fuse_none():
    """It fuses a product only if that has no rounding mode."""
    ptx = tirsched.build(ON_A_GPU, "cuda", arch="sm_80").assembly
    assert set(re.findall(r"(?:mul|fma)\S*\.f16\b", ptx)) == {"mul.rn.f16"}


def test_fast_math_lets_ptxas_fuse():
    ptx = tirsched.build(ON_A_GPU, "cuda", arch="sm_80", fast_math=True).assembly
    assert set(re.findall(r"(?:mul|fma)\S*\.f16\b", ptx)) == {"mul.f16"}
