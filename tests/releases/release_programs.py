"""Programs that cover the language, and what each computes, in NumPy."""

import ml_dtypes
import numpy as np

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]

SOURCES = {
    **{
        dtype: f"""
def f(A: T.Buffer((8,), "{dtype}"), B: T.Buffer((8,), "{dtype}")):
    for i in range(8):
        B[i] = (A[i] * T.{dtype}(100) >> T.{dtype}(1)) // T.{dtype}(3) ^ A[i] % T.{dtype}(5)
"""
        for dtype in INTEGERS
    },
    **{
        dtype: f"""
def f(A: T.Buffer((8,), "{dtype}"), B: T.Buffer((8,), "{dtype}")):
    for i in range(8):
        B[i] = T.max(A[i] * T.{dtype}(0.5), T.min_value("{dtype}")) - T.abs(A[i]) / T.{dtype}(4)
"""
        for dtype in FLOATS
    },
    "conditions": """
def f(A: T.Buffer((8,), "int32"), M: T.Buffer((8,), "bool"), B: T.Buffer((8,), "int32")):
    for i in range(8):
        M[i] = -2 < A[i] <= 2 and not A[i] == 1 or i == 7
        if M[i]:
            B[i] = T.truncdiv(A[i], 2) + T.truncmod(A[i], 2)
        elif i > 0:
            B[i] = T.Select(A[i] > 0, A[i - 1], T.ceildiv(A[i], 3))
        else:
            B[i] = 9
""",
    "maths": """
def f(A: T.Buffer((8,), "float32"), B: T.Buffer((8,), "float64")):
    for i in T.unroll(8):
        B[i] = T.exp(A[i]) + T.tanh(A[i]) * T.sqrt(T.abs(A[i])) + T.floor(A[i] * 0.3)
""",
    "symbolic": """
def f(a: T.handle, b: T.handle, scale: T.float32):
    m, n = T.int32(), T.int64()
    A = T.match_buffer(a, (m, n + 2), "float32")
    B = T.match_buffer(b, (m, n), "float32")
    for i, j, k in T.grid(m, n, 3):
        with T.block("B"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            T.reads(A[vi, vj + vk])
            T.writes(B[vi, vj])
            with T.init():
                B[vi, vj] = 0.0
            B[vi, vj] += A[vi, vj + vk] * scale
""",
    "strides": """
def f(A: T.Buffer((3, 4), "float32", strides=(1, 3)), B: T.Buffer((3, 4), "float32", align=4)):
    for i in T.parallel(3):
        for j in T.vectorized(4):
            B[i, j] = A[i, j] + T.Cast("float32", j)
""",
    "views": """
def f(A: T.Buffer((4, 8), "int32"), B: T.Buffer((4,), "int32")):
    for i in range(4):
        with T.block("row"):
            vi = T.axis.spatial(4, i)
            V = T.match_buffer(A[vi, 2:6], (4,), "int32")
            B[vi] = V[0] - V[3]
""",
    "stepped": """
def f(A: T.Buffer((12,), "int32"), B: T.Buffer((12,), "int32")):
    for i in range(12):
        B[i] = 0
    for i in range(1, 12, 3):
        B[i] = A[i]
    for i in range(10, 0, -2):
        B[i] = B[i] + B[i + 1] + i
""",
    "loaded": """
def f(P: T.Buffer((4,), "int32"), A: T.Buffer((8,), "float32"), B: T.Buffer((3,), "float32")):
    for i in range(3):
        B[i] = A[P[i]]
        for k in range(P[i], P[i + 1]):
            B[i] = B[i] + A[k]
""",
    "bindings": """
def f(A: T.Buffer((8,), "int32"), B: T.Buffer((8,), "int64")):
    T.func_attr({"global_symbol": "f", "note": [1, 2]})
    S = T.alloc_buffer((), "int32", scope="local")
    for i in T.serial(8, annotations={"pragma_auto_unroll_max_step": 4}):
        with T.block("B"):
            vi = T.axis.opaque(8, i)
            T.block_attr({"note": "hot", "weight": 0.5})
            S[()] = A[vi]
            before = S[()]
            late = T.meta_var(S[()] * 2)
            wide: T.int64 = T.Cast("int64", before) * T.int64(5000000000)
            S[()] = 3
            B[vi] = wide + late + before
""",
}


def integers(*shape, dtype="float32", seed=0):
    values = np.random.default_rng(seed).integers(-4, 5, shape)
    return values.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def example(name):
    """The arguments of `SOURCES[name]`, and what the last array among them holds afterwards."""
    if name in INTEGERS:
        a = integers(8, dtype=name)
        return [a, np.zeros_like(a)], (a * 100 >> 1) // 3 ^ a % 5
    if name in FLOATS:
        a = integers(8, dtype=name)
        return [a, np.zeros_like(a)], a.astype(float) / 2 - abs(a.astype(float)) / 4
    return globals()[f"_{name}"]()


def _conditions():
    a = np.array([4, -1, 1, -4, 2, 3, 0, -3], "int32")
    mask = (a > -2) & (a <= 2) & (a != 1) | (np.arange(8) == 7)
    b = np.where(mask, np.trunc(a / 2) + np.fmod(a, 2), np.where(a > 0, np.roll(a, 1), -(-a // 3)))
    return [a, np.zeros(8, bool), np.zeros_like(a)], [9, *b[1:]]


def _maths():
    a = integers(8)
    return [a, np.zeros(8)], np.exp(a) + np.tanh(a) * np.sqrt(abs(a)) + np.floor(a * 0.3)


def _symbolic():
    a = integers(3, 7)
    return [a, np.zeros((3, 5), "float32"), 2.0], (a[:, :-2] + a[:, 1:-1] + a[:, 2:]) * 2


def _strides():
    a = integers(4, 3).T
    return [a, np.zeros((3, 4), "float32")], a + np.arange(4)


def _views():
    a = integers(4, 8, dtype="int32")
    return [a, np.zeros(4, "int32")], a[:, 2] - a[:, 5]


def _stepped():
    a, b = integers(12, dtype="int32"), np.zeros(12, "int32")
    b[1::3] = a[1::3]
    b[2:11:2] += b[3::2] + np.arange(2, 11, 2)
    return [a, np.ones_like(a)], b


def _loaded():
    p, a = np.array([0, 3, 3, 8], "int32"), integers(8)
    return [p, a, np.zeros(3, "float32")], [a[p[i]] + a[p[i] : p[i + 1]].sum() for i in range(3)]


def _bindings():
    a = integers(8, dtype="int32")
    return [a, np.zeros(8, "int64")], a.astype("int64") * 5000000001 + 6
