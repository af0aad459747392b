"""What `verify` proves, refutes, leaves undecided and refuses, on programs written by hand."""

from dataclasses import replace
from itertools import permutations
from textwrap import dedent, indent

import pytest
from random_steps import disguised, reparsed

from tirsched.audit import verify
from tirsched.errors import IllegalSchedule, ScheduleError, Undecided
from tirsched.schedule import Schedule
from tirsched.script import parse

SIZES = pytest.mark.parametrize("n", [6, 1 << 20])


def program(body, n=8, dtype="float32", params="A: {vector}, B: {vector}"):
    signature = params.format(vector=f'T.Buffer(({n!r},), "{dtype}")')
    text = indent(dedent(body).strip("\n").replace("N", str(n)), "    ")
    return parse(f"@T.prim_func\ndef f({signature}):\n{text}\n")


def loop(statement, over="range(N)", **options):
    return program(f"for i in {over}:\n    {statement}", **options)


def refutation(before, after):
    with pytest.raises(IllegalSchedule) as caught:
        verify(before, after)
    assert len(str(caught.value).splitlines()) <= 12
    return caught.value.witness


def matmul(n=8, term="A[vi, vk] * B[vk, vj]", extent=None):
    square = f'T.Buffer(({n}, {n}), "float32")'
    body = f"""
        for i, j, k in T.grid(N, N, {extent or n}):
            with T.block("C"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    C[vi, vj] = T.float32(0)
                C[vi, vj] = C[vi, vj] + {term}
    """
    return program(body, n, params=f"A: {square}, B: {square}, C: {square}")


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ("A: {vector}, B: {vector}, x: T.int32", "2 parameters and the second has 3"),
        ('A: {vector}, B: T.Buffer((9,), "float32")', r"parameter 1:\n.*\[8\]\n.*\[9\]"),
        ('A: T.Buffer((8,), "float64"), B: {vector}', "parameter 0"),
        ('A: T.Buffer((8,), "float32", strides=(2,)), B: {vector}', "with strides"),
        ("A: T.float32, B: {vector}", "after   A: float32"),
    ],
)
def test_a_different_signature_is_refused(params, message):
    with pytest.raises(ScheduleError, match=message) as caught:
        verify(loop("B[i] = 1"), loop("B[i] = 1", params=params))
    assert type(caught.value) is ScheduleError


def test_strides_are_the_same_whatever_the_order_of_their_factors():
    def filled(strides):
        return parse(f"""
@T.prim_func
def f(a: T.handle):
    k, m, n = T.int32(), T.int32(), T.int32()
    A = T.match_buffer(a, (k, m, n), "float32"{f", strides={strides}" if strides else ""})
    for i in range(k):
        A[i, 0, 0] = 1.0
""")

    spellings = [None, "(m * n, n, 1)", "(n * m, n, 1)"]
    for before, after in permutations(spellings, 2):
        verify(filled(before), filled(after))
    for before in spellings:
        with pytest.raises(ScheduleError, match="signatures differ"):
            verify(filled(before), filled("(n * n, n, 1)"))


def test_only_programs_are_taken():
    with pytest.raises(TypeError, match="`after` must be a Program.*not Schedule"):
        verify(matmul(), Schedule(matmul()))


def test_sizes_and_scalars_pair_by_position():
    def axpy(size, x, y, value, over):
        params = f"A: {{vector}}, B: {{vector}}, {x}: T.float32, {y}: T.float32"
        return loop(f"B[{over}] = {value}", n=size, params=params)

    before = axpy("n", "a", "b", "A[i] * a + b", "i")
    verify(before, axpy("m", "b", "a", "A[m - 1 - i] * b + a", "m - 1 - i"))
    witness = refutation(before, axpy("m", "b", "a", "A[i] * a + b", "i"))
    assert witness.sizes == {"n": 1}
    assert refutation(before, axpy("m", "a", "b", "A[i % 40] * a + b", "i")).sizes == {"n": 41}


def test_two_sizes_are_not_one():
    two = 'A: T.Buffer(("m",), "float32"), B: {vector}'
    for pair in ((two, "A: {vector}, B: {vector}"), ("A: {vector}, B: {vector}", two)):
        with pytest.raises(ScheduleError, match="signatures differ"):
            verify(*(loop("B[i] = 1", n="n", params=params) for params in pair))


def test_what_a_program_carries_is_not_believed():
    before, other = matmul(), Schedule(matmul(term="A[vi, vk] * B[vj, vk]"))
    assert refutation(before, other.program).buffer in "BC"
    verify(replace(before, reference=other.program.reference, unchecked=True), disguised(before))


@pytest.mark.filterwarnings("ignore:.*is not checked")
def test_an_unchecked_step_is_judged_like_any_other():
    sch = Schedule(matmul())
    i, _, k = sch.get_loops("C")
    with sch.unchecked():
        sch.parallel(i)
        verify(matmul(), sch.program)
        sch.parallel(k)
    assert refutation(matmul(), sch.program).kind == "race"


@pytest.mark.parametrize("n", [6, 1024])
def test_a_reduction_without_blocks_and_in_reverse_is_proved(n):
    square = f'T.Buffer(({n}, {n}), "float32")'
    body = """
        for j, i in T.grid(N, N):
            total = T.alloc_buffer((1,), "float32")
            total[0] = T.float32(0)
            for k in range(N // 2):
                total[0] = total[0] + B[N - 1 - k, j] * A[i, N - 1 - k]
            for k in range(N // 2):
                total[0] = A[i, k] * B[k, j] + total[0]
            C[i, j] = total[0]
    """
    verify(matmul(n), program(body, n, params=f"A: {square}, B: {square}, C: {square}"))
    assert refutation(matmul(n), matmul(n, extent=n - 1)).kind == "reduction"


@pytest.mark.parametrize("n", [6, 256])
def test_rounding_in_a_reordered_sum_refutes_nothing(n):
    after = matmul(n, term="A[vi, N - 1 - vk] * B[N - 1 - vk, vj] * T.float32(1)")
    with pytest.raises(Undecided, match="agree"):
        verify(matmul(n), after)


@SIZES
def test_equality_by_algebra_is_undecided(n):
    with pytest.raises(Undecided, match="agree"):
        verify(loop("B[i] = A[i] * 2", n=n), loop("B[i] = A[i] + A[i]", n=n))
    assert refutation(loop("B[i] = A[i] * 3", n=n), loop("B[i] = A[i] + A[i]", n=n)).cell == (0,)


def test_an_unlabelled_sum_may_not_be_reordered_but_only_floats_show_it():
    def sums(dtype):
        return (loop(f"B[0] = B[0] + A[{i}]", n=300, dtype=dtype) for i in ("i", "N - 1 - i"))

    with pytest.raises(Undecided):
        verify(*sums("int32"))
    assert refutation(*sums("float32")).buffer in "AB"


@SIZES
def test_one_wrong_cell_is_found_among_many(n):
    before = loop("B[i] = A[i] + 1", n=n)
    witness = refutation(before, loop("if i != N // 3: B[i] = A[i] + 1", n=n))
    assert (witness.kind, witness.cell) == ("unwritten", (n // 3,))
    body = """
        U = T.alloc_buffer((N,), "float32")
        for i in range(N):
            U[N - 1 - i] = T.if_then_else(i == N // 3, A[0], A[i])
        for i in range(N):
            B[i] = U[N - 1 - i] + 1
    """
    assert refutation(before, program(body, n)).events


@SIZES
def test_bounds_and_races_count_unless_the_original_has_them(n):
    safe = loop("B[i] = A[i]", n=n)
    assert refutation(safe, loop("B[i] = A[i]", "range(N + 1)", n=n)).kind == "bounds"
    before = loop("B[i] = A[i + 1]", n=n)
    verify(before, loop("B[N - 1 - i] = A[N - i]", n=n))
    with pytest.raises(Undecided, match="out of bounds too"):
        verify(loop("B[i] = A[i]", "range(N + 1)", n=n), loop("B[i] = A[i]", "range(N + 2)", n=n))
    shift = "B[i] = B[i + 1] + A[i]"
    for mark in "T.parallel(N - 1)", "T.vectorized(N - 1)", 'T.thread_binding(N - 1, "blockIdx.x")':
        assert refutation(loop(shift, "range(N - 1)", n=n), loop(shift, mark, n=n)).kind == "race"
    racy = "T.parallel(N - 1)"
    verify(loop(shift, racy, n=n), loop("B[i] = A[i] + B[i + 1]", racy, n=n))


def test_a_blockized_recurrence_is_proved():
    body = """
        for i in range(4):
            for j, k in T.grid(i + 1, 4):
                with T.block("update"):
                    vi = T.axis.opaque(4, i)
                    vj = T.axis.opaque(4, j)
                    vk = T.axis.opaque(4, k)
                    B[vi * 2 + vj] = B[vi * 2 + vj + 2] * 3 + B[vi * 2 + vj] * 5 + A[vk]
    """
    sch = Schedule(program(body, 12))
    for _ in range(2):
        sch.blockize(sch.get_loops("update")[0])
    assert verify(program(body, 12), reparsed(sch.program)) is None


def test_a_gather_is_proved_through_a_cache():
    params = 'A: {vector}, I: T.Buffer((8,), "int32"), B: {vector}'
    before = loop("B[i] = A[I[i]] * 2", params=params)
    body = """
        U = T.alloc_buffer((N,), "float32")
        for i in range(N):
            U[i] = A[i]
        for i in range(N):
            B[i] = U[I[{}]] * 2
    """
    verify(before, program(body.format("i"), params=params))
    assert refutation(before, program(body.format("7 - i"), params=params))


@pytest.mark.parametrize("factor_axis", [0, 2])
def test_our_rfactor_is_proved_from_its_text(factor_axis):
    sch = Schedule(matmul(10))
    sch.rfactor(sch.split(sch.get_loops("C")[2], [None, 4])[factor_axis // 2], factor_axis)
    assert verify(matmul(10), disguised(sch.program)) is None


def test_threads_are_checked_once_placed():
    sch = Schedule(matmul())
    i, j, _ = sch.get_loops("C")
    sch.bind(i, "blockIdx.x")
    sch.bind(j, "threadIdx.x")
    copy = sch.cache_read("C", 0, "shared")
    sch.compute_at(copy, i)
    sch.bind(sch.get_loops(copy)[-1], "threadIdx.x")
    verify(matmul(), reparsed(sch.program))
    private = parse(sch.program.script().replace('"shared"', '"local"'))
    assert refutation(matmul(), private).kind == "scope"


def test_threads_may_share_a_reduction():
    sch = Schedule(matmul())
    i, _, k = sch.get_loops("C")
    sch.bind(i, "blockIdx.x")
    sch.bind(k, "threadIdx.x")
    assert verify(matmul(), disguised(sch.program)) is None


def test_scratch_whose_cells_overlap_is_not_proved():
    text = """
@T.prim_func
def f(A: T.Buffer((4, 4)), B: T.Buffer((4, 4))):
    S = T.alloc_buffer((4, 4), strides=({}, 1))
    for i, j in T.grid(4, 4):
        S[i, j] = A[i, j] * 2
    for i, j in T.grid(4, 4):
        B[i, j] = S[i, j] + 1
"""
    dense, padded, folded = (parse(text.format(stride)) for stride in (4, 5, 2))
    verify(dense, padded)
    with pytest.raises(ScheduleError, match="strides of S could make its cells overlap"):
        verify(dense, folded)
