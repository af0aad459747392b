"""Valid programs whose placed form the last proof must still recognise, run against NumPy."""

import numpy as np
import pytest

import tirsched


def built(text):
    return tirsched.build(tirsched.parse("@T.prim_func" + text), "cpu")


@pytest.mark.parametrize("s", [3, 300, 258])
def test_a_test_that_is_not_affine_in_a_loop_with_bounds_from_data(s):
    kernel = built("""
def f(s: T.int32, P: T.Buffer((2,), "int32"), C: T.Buffer((1,), "int32")):
    for k in range(P[0], P[1]):
        if T.Cast("uint8", s) < 10:
            C[0] = C[0] * 3 + k
""")
    c = np.ones(1, np.int32)
    kernel(s, np.array([2, 5], np.int32), c)
    assert c[0] == (((3 + 2) * 3 + 3) * 3 + 4 if s % 256 < 10 else 1)


def test_an_affine_test_still_leaves_a_loop_with_bounds_from_data():
    program = tirsched.parse("""@T.prim_func
def f(s: T.int32, P: T.Buffer((2,), "int32"), C: T.Buffer((1,), "int32")):
    for k in range(P[0], P[1]):
        if s < 10:
            C[0] = C[0] * 3 + k
""")
    text = tirsched.lower(program, "cpu").script()
    assert text.index("if s < 10") < text.index("for k")


def test_a_start_that_could_be_simplified_with_a_stop_from_data():
    kernel = built("""
def f(s: T.uint16, P: T.Buffer((1,), "int32"), C: T.Buffer((1,), "int32")):
    for k in range((s % 5 * 3 + 2) % 5, P[0]):
        C[0] = C[0] * 3 + k
""")
    c = np.ones(1, np.int32)
    kernel(7, np.array([5], np.int32), c)
    assert c[0] == (3 + 3) * 3 + 4


@pytest.mark.parametrize(
    "condition", ["A[i] > 0 and i < 9", "A[i] > 0 and i > 9", "i > 9 and A[i] > 0"]
)
def test_an_else_after_data_and_a_test_that_the_loop_decides(condition):
    kernel = built(f"""
def f(A: T.Buffer((4,), "int32"), B: T.Buffer((4,), "int32"), C: T.Buffer((1,), "int32")):
    for i in range(4):
        if {condition}:
            B[i * i % 4] = B[i * i % 4] + 1
        else:
            C[0] = C[0] * 2 + i
""")
    a, b, c = np.array([1, -1, 2, 0], np.int32), np.zeros(4, np.int32), np.zeros(1, np.int32)
    kernel(a, b, c)
    assert (b.tolist(), c[0]) == (([2, 0, 0, 0], 5) if "i < 9" in condition else ([0] * 4, 11))


@pytest.mark.parametrize("size", ["int32", "int64"])
@pytest.mark.parametrize("index", ["s % n", "T.min(s, n - 1)"])
def test_an_unsigned_scalar_confined_by_a_size(size, index):
    kernel = built(f"""
def f(s: T.uint64, a: T.handle, C: T.Buffer((1,), "int32")):
    n = T.{size}()
    A = T.match_buffer(a, (n,), "int32")
    C[0] = A[{index}]
""")
    a, c = np.arange(10, 17, dtype=np.int32), np.zeros(1, np.int32)
    for s in (3, 40, 2**64 - 1):
        kernel(s, a, c)
        assert c[0] == a[s % 7 if "%" in index else min(s, 6)]


def test_a_cast_of_a_size_that_may_wrap_is_not_taken_for_the_size():
    kernel = built("""
def f(a: T.handle, C: T.Buffer((256,), "int32")):
    n = T.int32()
    A = T.match_buffer(a, (n,), "int32")
    C[T.Cast("uint8", n)] = A[0]
""")
    c = np.zeros(256, np.int32)
    kernel(np.ones(300, np.int32), c)
    assert c.nonzero()[0].tolist() == [44]


def test_a_remainder_in_a_loop_whose_stop_is_not_affine_in_the_sizes():
    kernel = built("""
def f(n: T.int32, a: T.handle, C: T.Buffer((1,), "int32")):
    m = T.int32()
    A = T.match_buffer(a, (m,), "int32")
    for k in range(n * n % m):
        C[0] = C[0] * 10 + A[m - 1 - k % m]
""")
    c = np.zeros(1, np.int32)
    kernel(3, np.arange(1, 7, dtype=np.int32), c)
    assert c[0] == 654
