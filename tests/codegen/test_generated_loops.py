"""Loops, vectors, guards and scratch in generated code, against the simulator."""

import re
import textwrap

import numpy as np
import pytest
from support.arrays import assert_same, copy_arguments, random_arguments
from support.launches import EVERYWHERE, build, placed, with_alignment

import tirsched
from tirsched import ir
from tirsched.errors import ScheduleError
from tirsched.lowering.unrolling import MAX_UNROLLED_STATEMENTS
from tirsched.simulator import execute

# Each writes its own row of B and reads what it likes of A. `k` is 3 and `I` is an index buffer.
SNIPPETS = {
    "late start": "for i in range(5, 20): B[@, i] = A[i - 5]",
    "negative start": "for i in range(-7, 3): B[@, i + 7] = A[i // 2 + 4] + A[i % 3]",
    "no iterations": "for i in range(k, 3): B[@, 0] = 0.0",
    "negative extent": "for i in T.parallel(k + 4, k): B[@, 0] = 0.0",
    "parallel, late start": "for i in T.parallel(k, k + 11): B[@, i] = A[i]",
    "triangle": "for i in range(6):\n for j in range(i, 4): B[@, i * 4 + j] = A[j - i]",
    "extent from data": "for i in range(I[0] % 5, I[1] % 5 + 9): B[@, i] = A[i]",
    "unrolled": "for i in T.unroll(2, 6): B[@, i] = B[@, i - 1] + A[i]",
    "unrolled, symbolic": "for i in T.unroll(k): B[@, i] = A[i]",
    "vector": "for i in range(3):\n for v in T.vectorized(8): B[@, i * 8 + v] = -A[i * 16 + v]",
    "vector copy": "for v in T.vectorized(16): B[@, v] = A[v + 16]",
    "vector, misaligned": "for v in T.vectorized(4): B[@, v + 1] = A[v + 2] + A[v + k]",
    "vector, late start": "for v in T.vectorized(3, 11): B[@, v] = A[v] + T.float32(v)",
    "vector, symbolic start": "for v in T.vectorized(k, k + 4): B[@, v] = A[v]",
    "vector, odd": "for v in T.vectorized(7): B[@, v] = A[v]",
    "vector, long": "for v in T.vectorized(131): B[@, v] = A[v] + 1.0",
    "vector, strided": "for v in T.vectorized(4): B[@, 2 * v] = A[9 - v] + A[3 * v]",
    "vector, gather": "for v in T.vectorized(8): B[@, v] = A[I[v] % 16] + A[I[0] % 4 + v]",
    "vector, fused": (
        "for i in range(8):\n for v in T.vectorized(4):\n"
        "  B[@, i * 4 + v] = A[(i * 4 + v) // 8 * 16 + (i * 4 + v) % 8] + A[(i * 4 + v) % 6]"
    ),
    "vector, swizzled": (
        "for i in range(8):\n for v in T.vectorized(4):\n"
        "  B[@, ((i * 4 + v) // 4 ^ 5) * 4 + (i * 4 + v) % 4] = A[i * 4 + v]"
    ),
    "vector, bindings": (
        "for v in T.vectorized(4):\n j = v + 8\n x = A[j] * 2.0\n y = A[0]\n"
        " B[@, j] = x + y\n B[@, v] = x * B[@, j]"
    ),
    "vector, inner loop": (
        "for v in T.vectorized(4):\n for r in range(k):\n  if r != 1: B[@, v] += A[r * 4 + v]\n"
        "  else: B[@, v] *= 2.0"
    ),
    "vector, lane's loop": "for v in T.vectorized(4):\n for r in range(v): B[@, v] += A[r]",
    "vector, lane's guard": "for v in T.vectorized(8):\n if v < k: B[@, v] = A[v]",
    "vector, choice": "for v in T.vectorized(8): B[@, v] = T.if_then_else(A[v] > 0.0, A[v], 0.0)",
    "vector, padded row": (
        "for i in range(4):\n for v in T.vectorized(4):\n"
        "  B[@, i * 4 + v] = T.if_then_else(i >= 1, A[i * 4 + v - 4], 0.0)"
    ),
    "vector, padded term": (
        "for i in range(4):\n for v in T.vectorized(4):\n"
        "  B[@, i * 4 + v] += A[v] * T.if_then_else(i < k, A[i * 4 + v], 2.0)"
    ),
    "padding in padding": (
        "for i in range(9):\n"
        " B[@, i] = T.if_then_else(i < 6, T.if_then_else(i >= k, A[i - k], 2.0), 2.0)\n"
        " B[@, i + 9] = T.if_then_else(i < 6, T.if_then_else(i >= k, A[i - k], 2.0), 5.0)"
    ),
    "vector, erf": "for v in T.vectorized(4): B[@, v] = T.erf(A[v])",
    "vector in vector": (
        "for u in T.vectorized(2):\n for v in T.vectorized(4): B[@, u * 4 + v] = A[v * 2 + u]"
    ),
    # Evaluating the wrong side of one of these would read gigabytes away.
    "lazy choice": (
        "for v in T.vectorized(4):\n B[@, v] = T.if_then_else(v < k - 2, A[v * 1000000000], 0.0)"
    ),
    "lazy and": "for v in range(4):\n if v < k - 2 and A[v * 1000000000] != 0.0: B[@, v] = 1.0",
    "lazy, nested": (
        "for v in range(4):\n B[@, v] = T.if_then_else("
        "v < k - 2, T.if_then_else(A[v * 1000000000] != 0.0, A[v], 0.0), 0.0)"
    ),
    "lazy or": (
        "for v in T.vectorized(4):\n"
        " B[@, v] = T.float32(k > 2 or T.if_then_else(k > 1, A[k * 400000000 + v], 0.0) > 0.0)"
    ),
    "lazy, in steps": (
        "for v in range(4):\n"
        " B[@, v] = T.if_then_else(v < k - 2, T.float32(T.int8(A[v * 1000000000])), 0.0)"
    ),
    "wrapped binding, vector": (
        "for i in range(8):\n for v in T.vectorized(4):\n  h = i * 1103515245 % 7 + v\n"
        "  if h < 4: B[@, i * 4 + v] = A[v]"
    ),
    "exact test of a binding, vector": (
        "for i in range(8):\n for v in T.vectorized(4):\n  h = (i * 4 + v) * (i * 4 + v)\n"
        "  if h * 1103515247 % 7 < 2: B[@, i * 4 + v] = A[v]"
    ),
    "exact test in an index, vector": (
        "for i in range(8):\n for v in T.vectorized(4):\n"
        "  B[@, i * 4 + v] = A[T.if_then_else(i * 1103515245 > 0, I[i % 2 * 4 + v] % 8, 0)]"
    ),
    "exact index": "for i in range(8): B[@, i] = A[i * 1000000007 * k % 101]",
    "scratch": (
        'for i in T.parallel(4):\n S = T.alloc_buffer((3,), "float32", scope="local")\n'
        " for j in range(3): S[j] = A[i + j]\n B[@, i] = S[0] * S[2]"
    ),
}


def function(signature, body):
    return f"@T.prim_func\ndef f({signature}):\n{textwrap.indent(body, '    ')}\n"


def aligned(array, alignment=64):
    raw = np.empty(array.nbytes + alignment, "uint8")
    start = -raw.ctypes.data % alignment
    result = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


def run_both(program, where, **sizes):
    expected = random_arguments(program, 0, sizes)
    actual = [aligned(a) if isinstance(a, np.ndarray) else a for a in copy_arguments(expected)]
    execute(program, *expected)
    build(program, where)(*actual)
    return expected, actual


@pytest.mark.parametrize("where", EVERYWHERE)
def test_loops_agree_with_the_simulator(where):
    signature = (
        f'A: T.Buffer((144,)), B: T.Buffer(({len(SNIPPETS)}, 144)), I: T.Buffer((8,), "int32")'
    )
    body = "\n".join(text.replace("@", str(row)) for row, text in enumerate(SNIPPETS.values()))
    program = placed(function(f"{signature}, k: T.int32", body), on_gpu=where != "cpu")
    expected, actual = run_both(with_alignment(program, 16), where, k=3)
    for name, wanted, got in zip(SNIPPETS, expected[1], actual[1]):
        np.testing.assert_allclose(got, wanted, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("where", EVERYWHERE)
def test_the_digits_of_one_number_are_rejoined_in_loads_as_in_stores(where):
    cell = "[i // 35, i // 7 % 5, i % 7]"
    body = f"for i in range(105):\n for r in range(2): B{cell} += A{cell} * T.float32(r + 1)"
    text = function("A: T.Buffer((3, 5, 7)), B: T.Buffer((3, 5, 7))", body)
    program = placed(text, on_gpu=where != "cpu")
    assert_same(*run_both(program, where))
    if where != "cpu":
        source = build(program, where).source
        assert "%" not in source[source.index("__global__") :]


@pytest.mark.parametrize("where", EVERYWHERE)
def test_the_digits_of_a_loaded_number_wrap(where):
    body = """\
for i in range(4):
    k = K[i]
    B[i] = A[(k + T.uint8(128)) // T.uint8(16), (k + T.uint8(128)) % T.uint8(16)]
    C[(k + T.uint8(128)) // T.uint8(16), (k + T.uint8(128)) % T.uint8(16)] = 1.0"""
    signature = 'K: T.Buffer((4,), "uint8"), A: T.Buffer((16, 16)), B: T.Buffer((4,))'
    program = placed(function(f"{signature}, C: T.Buffer((16, 16))", body), on_gpu=where != "cpu")
    keys, table = np.uint8([1, 100, 130, 255]), np.arange(512, dtype="float32").reshape(32, 16)
    found, marks = np.zeros(4, "float32"), np.zeros((32, 16), "float32")
    build(program, where)(keys, table[:16], found, marks[:16])
    assert found.tolist() == [129, 228, 2, 127]
    assert np.flatnonzero(marks).tolist() == [2, 127, 129, 228]


def test_heap_scratch_belongs_to_one_iteration():
    body = """\
n = T.int32()
A = T.match_buffer(a, (64, n))
B = T.match_buffer(b, (64, n))
G = T.alloc_buffer((64, n))
for i in T.parallel(64):
    S = T.alloc_buffer((n,))
    L = T.alloc_buffer((100000,))
    for j in range(n):
        S[j] = A[i, j]
        L[j * 1000] = A[i, j]
    for j in range(n):
        G[i, j] = S[n - 1 - j] + L[j * 1000]
for i, j in T.grid(64, n):
    B[i, j] = G[63 - i, j]"""
    assert_same(*run_both(placed(function("a: T.handle, b: T.handle", body)), "cpu", n=37))


@pytest.mark.parametrize("where", EVERYWHERE)
def test_scratch_that_cannot_be_had_raises(where):
    body = """\
S = T.alloc_buffer((n, n, n, n))
for _ in range(1):
    S[n - 1, n - 1, n - 1, A[0]] = 1.0
    A[1] = T.int32(S[n - 1, n - 1, n - 1, A[1]])"""
    kernel = build(function('A: T.Buffer((2,), "int32"), n: T.int32', body), where)
    cells = np.zeros(2, "int32")
    for n in (2**13, 2**16):  # the second size wraps to 0 in 64 bits
        with pytest.raises(MemoryError):
            kernel(cells, n)
    kernel(cells, 2)
    assert cells.tolist() == [0, 1]


def test_indices_widen_past_two_billion_cells():
    body = """\
m = T.int32()
n = T.int32()
A = T.match_buffer(a, (m, n), "int8")
for i in T.parallel(m - 2, m):
    for v in T.vectorized(4):
        A[i, n - 4 + v] = T.int8(7)
for i in range(m * n - 8, m * n + 8):
    if i + 4 < m * n:
        A[i // n, i % n] = T.int8(5)"""
    array = np.zeros((2**16 + 1, 2**16), "int8")  # untouched pages cost nothing
    build(function("a: T.handle", body))(array)
    assert array[-2:, -8:].tolist() == [[0] * 4 + [7] * 4, [5] * 4 + [7] * 4]


@pytest.mark.parametrize(("rows", "is_wide"), [(2**15, False), (2**15 + 1, True)])
def test_gpu_indices_are_32_bit_where_they_fit(rows, is_wide):
    body = f"""\
for i in T.thread_binding({rows}, thread="blockIdx.x"):
    for t in T.thread_binding(256, thread="threadIdx.x"):
        for j in range(256):
            A[i, j * 256 + t] = 0.0"""
    source = build(function(f"A: T.Buffer(({rows}, 65536))", body), "cuda").source
    assert ("int64_t" in source[source.index("__global__") :]) == is_wide


def test_a_register_tile_stays_in_registers():
    body = """\
for io, jo in T.grid(16, 4):
    tile = T.alloc_buffer((4, 16), scope="local")
    for i in T.unroll(4):
        for j in T.vectorized(16):
            tile[i, j] = 0.0
    for k in range(64):
        for i in T.unroll(4):
            for j in T.vectorized(16):
                tile[i, j] += A[io * 4 + i, k] * B[k, jo * 16 + j]
    for i in T.unroll(4):
        for j in T.vectorized(16):
            C[io * 4 + i, jo * 16 + j] = tile[i, j]"""
    kernel = build(function(", ".join(f"{name}: T.Buffer((64, 64))" for name in "ABC"), body))
    assert not re.search(r"alloca .*float", kernel.source)
    assert "llvm.fmuladd.v16f32" in kernel.source
    assert re.search(r"@tirsched_compute.*noalias", kernel.source)
    a, b, c = random_arguments(kernel.program, 0)
    kernel(a, b, c)
    np.testing.assert_array_equal(c, a @ b)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_unrolling_has_a_limit(target):
    outer = "range(2)" if target == "cpu" else 'T.thread_binding(2, thread="threadIdx.x")'
    body = f"""\
for t in {outer}:
    for i in T.unroll(1000):
        for j in T.unroll(1000):
            A[t, i, j] = 0.0"""
    with pytest.raises(ScheduleError, match=f"unrolling i .* limit is {MAX_UNROLLED_STATEMENTS}"):
        tirsched.build(tirsched.parse(function("A: T.Buffer((2, 1000, 1000))", body)), target)


@pytest.mark.parametrize("where", EVERYWHERE)
def test_a_thousand_terms(where):
    terms = " + ".join(f"A[{n % 8}]" for n in range(1000))
    signature = 'A: T.Buffer((8,), "bfloat16"), B: T.Buffer((1,), "bfloat16")'
    program = placed(function(signature, f"B[0] = {terms}"), on_gpu=where != "cpu")
    expected, actual = run_both(program, where)
    assert actual[1] == expected[1]


def test_a_chain_of_bindings_compiles_in_linear_time():
    steps = "".join(f"x{n + 1} = x{n} * x{n} + x{n}\n" for n in range(200))
    body = f"x0 = A[0]\n{steps}A[0] = x200"
    assert_same(*run_both(placed(function('A: T.Buffer((1,), "int32")', body)), "cpu"))


def test_fast_math_is_off_unless_asked_for():
    text = function("A: T.Buffer((3,))", "A[0] = A[1] + A[2] - A[2]")
    cells = np.array([0, 1, 1e30], "float32")
    build(text)(cells)
    assert cells[0] == 0
    build(text, fast_math=True)(cells)
    assert cells[0] == 1


@pytest.mark.parametrize("where", EVERYWHERE)
def test_hostile_names_stay_harmless(where):
    names = ["int", "threadIdx", "NULL", "é", "变量", "x", "x", "x_1", "", "a\n*/ }", "%s\0", "t"]
    buffers = [ir.Buffer(name, (ir.integer(2),), "int32") for name in names]
    body = []
    for name, source, target in zip(names, buffers, buffers[1:]):
        i, x = ir.Var(name), ir.Var(name)
        step = ir.Let(x, ir.Load(source, (i,))), ir.Store(target, (i,), ir.index_op("+", x, 1))
        body.append(ir.For(i, ir.integer(0), ir.integer(2), step))
    wrapped = tuple(body) if where == "cpu" else (ir.Launch((), tuple(body)),)
    kernel = build(ir.Program('main"); \n#error', tuple(buffers), wrapped), where)
    arrays = [np.zeros(2, "int32") for _ in names]
    kernel(*arrays)
    assert arrays[-1].tolist() == [len(names) - 1] * 2
    with pytest.raises(TypeError, match=re.escape(r"argument 11 ('%s\x00') must have dtype")):
        kernel(*arrays[:-2], np.zeros(2), arrays[-1])
