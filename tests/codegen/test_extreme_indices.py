"""Verified kernels whose indices need all of 64 bits, against Python's own integers."""

import mmap
from functools import partial

import numpy as np
import pytest
from support.cuda_on_host import compile_for_host

import tirsched

LEAST, MOST, MOST_UNSIGNED = -(2**63), 2**63 - 1, 2**64 - 1
BOUND = 'T.thread_binding(4, thread="threadIdx.x")'


def lookup(params, index, loop="range(4)"):
    return tirsched.parse(f"""
@T.prim_func
def f({params}, A: T.Buffer((7,), "int32"), C: T.Buffer((4,), "int32")):
    for i in {loop}:
        C[i] = A[{index}]
""")


def results(kernel, *args):
    got = np.full(4, -1, "int32")
    try:
        kernel(*args, np.arange(7, dtype="int32"), got)
    except ValueError as error:
        assert "too large for the kernel's indices" in str(error) and (got == -1).all()
        return None
    return got.tolist()


def built(params, index, where):
    if where == "cpu":
        return tirsched.build(lookup(params, index))
    return compile_for_host(tirsched.lower(lookup(params, index, BOUND), "cuda", arch="sm_80"))


# The scalars' type, an index, the scalars that give the right result, and those that are refused.
CASES = [
    ("int64", "(s + i) % 7", [(MOST - 3, 0), (LEAST, 0)], [(MOST - 2, 0)]),
    ("int64", "(t - s * i) % 7", [(MOST // 3, -2), (-5, 3)], [(MOST // 3, -3), (-(2**62), 0)]),
    ("int64", "s // t % 7", [(LEAST, 1), (MOST, -1), (-9, 4)], [(LEAST, -1)]),
    ("uint64", "(s + i) % 7", [(MOST_UNSIGNED - 3, 0), (0, 0)], [(MOST_UNSIGNED - 2, 0)]),
    ("uint64", "(s * i + t) % 7", [(2**62, 2**62 - 1), (0, MOST_UNSIGNED)], [(2**62, 2**62)]),
    ("int32", "s * t * s % 7", [(2**21, -(2**21)), (-3, 5)], [(2**21, 2**21)]),
]


@pytest.mark.parametrize("where", ["cpu", "cuda on the host"])
@pytest.mark.parametrize(("dtype", "index", "fitting", "too_large"), CASES)
def test_a_call_is_right_or_is_refused(dtype, index, fitting, too_large, where):
    kernel = built(f"s: T.{dtype}, t: T.{dtype}", index, where)
    for s, t in fitting + too_large:
        want = [eval(index, {"s": s, "t": t, "i": i}) for i in range(4)]
        assert results(kernel, s, t) in ([want] if (s, t) in fitting else [want, None])
    if where != "cpu":  # which has no 128 bits to fall back on
        assert all(results(kernel, s, t) is None for s, t in too_large)


def test_a_difference_of_unsigned_scalars_has_65_bits():
    kernel = tirsched.build(tirsched.parse("""
@T.prim_func
def f(s: T.uint64, t: T.uint64, C: T.Buffer((4,), "int32")):
    for i in range(4):
        if s - t < i:
            C[i] = 1
"""))  # fmt: skip
    for s, t in [(2**63 + 5, 1), (0, 1), (0, MOST_UNSIGNED), (MOST_UNSIGNED, MOST_UNSIGNED - 2)]:
        got = np.zeros(4, "int32")
        kernel(s, t, got)
        assert got.tolist() == [s - t < i for i in range(4)]


def test_constants_past_64_bits_need_a_cpu():
    factor = 6364136223846793005
    index = f"(T.int64(i) * T.int64({factor}) ^ 5) % 7"
    kernel = built("s: T.int32", index, "cpu")
    assert results(kernel, 0) == [(i * factor ^ 5) % 7 for i in range(4)]
    with pytest.raises(tirsched.IllegalSchedule, match="may not fit in 64 bits"):
        built("s: T.int32", index, "cuda on the host")


def test_a_loop_may_range_over_any_64_bit_data():
    for dtype, start in [("int64", LEAST), ("int64", MOST - 3), ("uint64", MOST_UNSIGNED - 3)]:
        kernel = tirsched.build(tirsched.parse(f"""
@T.prim_func
def f(P: T.Buffer((2,), "{dtype}"), A: T.Buffer((7,), "int32"), C: T.Buffer((1,), "int32")):
    for k in range(P[0], P[1]):
        C[0] = C[0] * 10 + A[(k * k + 3) % 7]
"""))  # fmt: skip
        got = np.zeros(1, "int32")
        kernel(np.array([start, start + 3], dtype), np.arange(7, dtype="int32"), got)
        assert got[0] == int("".join(str((k * k + 3) % 7) for k in range(start, start + 3)))


def test_offsets_past_32_bits_in_a_strided_argument():
    kernel = tirsched.build(tirsched.parse("""
@T.prim_func
def f(a: T.handle):
    m, rows, columns = T.int32(), T.int32(), T.int32()
    A = T.match_buffer(a, (m, 3), "int8", strides=(rows, columns))
    for i, j in T.grid(m, 3):
        A[i, j] = T.int8(i * 3 + j + 1)
"""))  # fmt: skip
    memory = mmap.mmap(-1, 2**33, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000)  # unreserved
    array = np.ndarray((4, 3), "int8", memory, strides=(2**31 - 1, 2**29))
    kernel(array)
    assert array.ravel().tolist() == list(range(1, 13))


def test_int64_sizes_are_not_refused_and_add_few_checks():
    sch = tirsched.Schedule(tirsched.parse("""
@T.prim_func
def f(a: T.handle, b: T.handle):
    l, m, n = T.int64(), T.int64(), T.int64()
    A, B = T.match_buffer(a, (l, m, n), "int8"), T.match_buffer(b, (l, m, n), "int8")
    for i, j, k in T.grid(l, m, n):
        with T.block("B"):
            vi, vj, vk = T.axis.remap("SSS", [i, j, k])
            B[vi, vj, vk] = A[vi, vj, vk] + T.int8(1)
"""))  # fmt: skip
    assert not tirsched.lower(sch.program).requirements
    i, j, k = sch.get_loops("B")
    sch.split(k, [None, 8])
    kernel = tirsched.build(sch.program)
    assert len(kernel.program.requirements) <= 4
    for shape in (2, 3, 5), (1, 1, 2**22 + 1):
        a, b = np.ones(shape, "int8"), np.zeros(shape, "int8")
        kernel(a, b)
        assert (b == 2).all()


@pytest.mark.parametrize(
    ("dtype", "bounds", "fitting", "too_large"),
    [
        ("int64", "s, s + 4, 3", [MOST - 4, LEAST, 5], [MOST - 2, MOST]),
        ("int64", "s, s - 4, -3", [LEAST + 4, MOST], [LEAST + 2]),
        ("uint64", "s, s + 4, 3", [MOST - 4, 0], [MOST, MOST_UNSIGNED - 4]),
        ("int64", "s + j, s + j + 4, 3", [MOST - 5], [MOST - 3]),
        ("int64", "s * s // 2**40, s * s // 2**40 + 4, 3", [2**31], [2**40]),
    ],
)
def test_a_stepped_variable_that_is_used_as_data(dtype, bounds, fitting, too_large):
    program = tirsched.parse(f"""
@T.prim_func
def f(s: T.{dtype}, A: T.Buffer((7,), "int32"), C: T.Buffer((4,), "int32")):
    for j in range(2):
        for k in range({bounds}):
            C[0] = C[0] * 7 + k % 7
""")
    kernel = tirsched.build(program)
    for s in fitting + too_large:
        want = -1
        for k in (k for j in range(2) for k in eval(f"range({bounds})", {"s": s, "j": j})):
            want = want * 7 + k % 7
        for run in kernel, partial(tirsched.simulate, program):
            assert results(run, s) == ([want, -1, -1, -1] if s in fitting else None)


def test_small_arguments_are_not_refused_for_a_large_constant():
    index = "(T.int64(i) * s * (i + T.int64(9223372036854775804))) % 7"
    kernel = built("s: T.int64", index, "cpu")
    assert results(kernel, 4) == [i * 4 * (i + MOST - 3) % 7 for i in range(4)]


def test_a_guard_may_skip_a_product_of_huge_scalars():
    kernel = tirsched.build(tirsched.parse("""
@T.prim_func
def f(s: T.int64, A: T.Buffer((7,), "int32"), C: T.Buffer((4,), "int32")):
    if s < 100:
        C[0] = A[s * s % 7]
"""))  # fmt: skip
    assert [results(kernel, s)[0] for s in (3, MOST, LEAST)] == [2, -1, LEAST**2 % 7]


def test_a_loop_from_data_to_a_scalar_ends_at_the_scalar():
    kernel = tirsched.build(tirsched.parse("""
@T.prim_func
def f(s: T.uint32, A: T.Buffer((7,), "int32"), C: T.Buffer((4,), "int32")):
    for k in range(A[1], s % 5):
        C[k - 1] = A[k * k % 7]
"""))  # fmt: skip
    assert results(kernel, 4) == [1, 4, 2, -1]


def test_a_program_that_is_placed_again_still_checks_its_stepped_variable():
    placed = tirsched.lower(tirsched.parse("""
@T.prim_func
def f(s: T.int64, A: T.Buffer((7,), "int32"), C: T.Buffer((4,), "int32")):
    for k in range(s, s + 4, 3):
        C[0] = k % 7
"""), "cpu")  # fmt: skip
    kernel = tirsched.build(placed)
    assert results(kernel, MOST - 4) == [(MOST - 1) % 7, -1, -1, -1]
    assert results(kernel, MOST) is None
