"""Kernels made of recipes, against NumPy."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import tirsched
from tirsched.library.programs import _function, _stage

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
TARGETS = {"wgmma": ("cuda", "sm_90a"), "mfma": ("rocm", "gfx942")}
ROWS = {"wgmma": 64, "mma": 16, "wmma": 16, "mfma": 16}  # of an instruction


def placed(sch, family):
    target, arch = TARGETS.get(family, ("cuda", "sm_80"))
    return tirsched.lower(sch.program, target, arch=arch)


def result(sch, family, *inputs, on_gpu=False):
    last = sch.program.buffers[-1]
    output = np.full([extent.value for extent in last.shape], np.nan, last.dtype)
    if on_gpu:
        tirsched.build(sch.program, "cuda")(*inputs, output)
    else:
        tirsched.simulate(placed(sch, family), *inputs, output)
    return output


def where(*simulated):
    """The families to simulate, and NVIDIA's on a GPU."""
    run = [pytest.param(family, True, marks=pytest.mark.gpu) for family in ("wgmma", "mma")]
    return pytest.mark.parametrize("family, on_gpu", [(x, False) for x in simulated] + run)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype("float16") for shape in shapes]


def f32(load):
    return f'T.Cast("float32", {load})'


def textbook_attention(queries, keys, depth, mask):
    cells, scores, row = (
        {"i": queries, "j": keys},
        ((queries, keys), "float32"),
        ((queries,), "float32"),
    )
    q, k = ((queries, depth), "float16"), ((keys, depth), "float16")
    x = "S[vi, vj] * 0.25"
    x = f'T.if_then_else({mask}, {x}, T.float32("-inf"))' if mask else x
    return _function(
        "attention",
        {"Q": q, "K": k, "V": k, "O": q},
        {"S": scores, "X": scores, "M": row, "E": scores, "L": row}
        | {"P": (scores[0], "float16"), "A": (q[0], "float32")},
        _stage(
            "S",
            {**cells, "d": depth},
            f"S[vi, vj] += {f32('Q[vi, vd]')} * {f32('K[vj, vd]')}",
            "S[vi, vj] = 0",
            1,
        ),
        _stage("X", cells, f"X[vi, vj] = {x}"),
        _stage("M", cells, "M[vi] = T.max(M[vi], X[vi, vj])", 'M[vi] = T.float32("-inf")', 1),
        _stage("E", cells, "E[vi, vj] = T.exp(X[vi, vj] - M[vi])"),
        _stage("L", cells, "L[vi] += E[vi, vj]", "L[vi] = 0", 1),
        _stage("P", cells, "P[vi, vj] = T.Cast('float16', E[vi, vj] / L[vi])"),
        _stage(
            "A",
            {"i": queries, "d": depth, "j": keys},
            f"A[vi, vd] += {f32('P[vi, vj]')} * {f32('V[vj, vd]')}",
            "A[vi, vd] = 0",
            1,
        ),
        _stage("O", {"i": queries, "d": depth}, "O[vi, vd] = T.Cast('float16', A[vi, vd])"),
    )


def attended(q, k, v, visible):
    scores = np.where(visible, q.astype(float) @ k.T.astype(float) * 0.25, -np.inf)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True) @ v.astype(float)


@where("wgmma", "mfma")
def test_attention_of_any_lengths(family, on_gpu):
    # For mfma, neither length fills the first tile.
    (queries, keys), depth = (5, 7) if family == "mfma" else (ROWS[family] + 9, 75), 32
    program = textbook_attention(queries, keys, depth, "vj <= vi + 55")
    sch = tirsched.Schedule(program, algebra="real")
    i, j, _ = sch.get_loops("S")
    (tile, warp, i), (t, j) = sch.split(i, [None, 2, ROWS[family]]), sch.split(j, [None, 32])
    sch.reorder(tile, warp, t, i, j)
    sch.bind(warp, "threadIdx.y")
    sch.online(["M", "L", "A"], t)
    sch.reverse_compute_at("O", warp)
    for block, operand, loop in ("S", "Q", warp), ("S", "K", t), ("A", "V", t):
        sch.fetch(block, operand, loop, family=family)
    sch.in_registers("X", "M", "M_previous", "E", "M_ratio", "L", "P")
    sch.multiply("S", family)
    sch.multiply("A", family)
    sch.stage_output("O", family=family)
    for block in "XEP":
        sch.unmask(block, t)
    sch.bind(tile, "blockIdx.x")
    if family != "mfma":
        sch.pipeline(t, 2)
    if family == "wgmma":
        sch.specialize(t)

    q, k, v = normal((queries, depth), (keys, depth), (keys, depth))
    expected = attended(q, k, v, np.tri(queries, keys, 55, dtype=bool))
    np.testing.assert_allclose(result(sch, family, q, k, v, on_gpu=on_gpu), expected, atol=2e-3)


WRITTEN_ONLINE = """
@T.prim_func
def online(
    Q: T.Buffer((2 * N, 32), "float16"),
    K: T.Buffer((2 * N, 32), "float16"),
    V: T.Buffer((2 * N, 32), "float16"),
    O: T.Buffer((2 * N, 32), "float16"),
):
    for b in range(2):
        S = T.alloc_buffer((N, N), "float32")
        P = T.alloc_buffer((N, N), "float16")
        A = T.alloc_buffer((N, 32), "float32")
        Top = T.alloc_buffer((N,), "float32")
        Best = T.alloc_buffer((N,), "float32")
        Part = T.alloc_buffer((N,), "float32")
        Whole = T.alloc_buffer((N,), "float32")
        for i in range(N):
            with T.block("start"):
                vi = T.axis.remap("S", [i])
                Best[vi] = -1e30
                Whole[vi] = 0.0
        for i, d in T.grid(N, 32):
            with T.block("clear"):
                vi, vd = T.axis.remap("SS", [i, d])
                A[vi, vd] = 0.0
        for t in range(b + 1):
            for i, j, d in T.grid(N, N, 32):
                with T.block("S"):
                    vi, vj, vd = T.axis.remap("SSR", [i, j, d])
                    with T.init():
                        S[vi, vj] = 0.0
                    S[vi, vj] += T.float32(Q[b * N + vi, vd]) * T.float32(K[t * N + vj, vd])
            for i, j in T.grid(N, N):
                with T.block("Top"):
                    vi, vj = T.axis.remap("SR", [i, j])
                    with T.init():
                        Top[vi] = -1e30
                    Top[vi] = T.max(Top[vi], T.if_then_else(SEEN, S[vi, vj] * 0.25, -1e30))
            for i, j in T.grid(N, N):
                with T.block("P"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    P[vi, vj] = T.float16(T.if_then_else(SEEN, T.exp(S[vi, vj] * 0.25 - NEW), 0.0))
            for i, j in T.grid(N, N):
                with T.block("Part"):
                    vi, vj = T.axis.remap("SR", [i, j])
                    with T.init():
                        Part[vi] = 0.0
                    Part[vi] += T.float32(P[vi, vj])
            for i, d in T.grid(N, 32):
                with T.block("rescale"):
                    vi, vd = T.axis.remap("SS", [i, d])
                    A[vi, vd] = A[vi, vd] * T.exp(Best[vi] - NEW)
            for i in range(N):
                with T.block("carry"):
                    vi = T.axis.remap("S", [i])
                    Whole[vi] = Whole[vi] * T.exp(Best[vi] - NEW) + Part[vi]
                    Best[vi] = NEW
            for i, d, j in T.grid(N, 32, N):
                with T.block("A"):
                    vi, vd, vj = T.axis.remap("SSR", [i, d, j])
                    A[vi, vd] += T.float32(P[vi, vj]) * T.float32(V[t * N + vj, vd])
        for i, d in T.grid(N, 32):
            with T.block("O"):
                vi, vd = T.axis.remap("SS", [i, d])
                O[b * N + vi, vd] = T.float16(A[vi, vd] / Whole[vi])
""".replace("SEEN", "t * N + vj <= b * N + vi").replace("NEW", "T.max(Top[vi], Best[vi])")


@where("mma")
def test_attention_that_is_written_online_keeps_only_its_operands_in_shared_memory(family, on_gpu):
    sch = tirsched.Schedule(tirsched.parse(f"N = {ROWS[family]}\n{WRITTEN_ONLINE}"))
    b, t = sch.get_loops("S")[:2]
    sch.bind(b, "blockIdx.x")
    for block, operand, loop in ("S", "Q", b), ("S", "K", t), ("A", "V", t):
        sch.fetch(block, operand, loop, family=family)
    sch.in_registers("Top", "P", "Part", "carry")
    sch.multiply("S", family)
    sch.multiply("A", family)
    sch.unmask("P", t)

    in_memory = re.findall(
        r"(\w+) = T.alloc_buffer(?!.*scope=.(?:local|warp))", str(placed(sch, family))
    )
    assert sorted(in_memory) == ["K_shared_dyn", "Q_shared_dyn", "V_shared_dyn"]
    q, k, v = normal(*[(2 * ROWS[family], 32)] * 3)
    expected = attended(q, k, v, np.tri(len(q), dtype=bool))
    np.testing.assert_allclose(result(sch, family, q, k, v, on_gpu=on_gpu), expected, atol=2e-3)


@where("wgmma")
def test_swiglu_is_one_kernel(family, on_gpu, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    swiglu = importlib.import_module("swiglu").schedule
    sch = swiglu(70, 56, 72, family, 1, ROWS[family], 32, 32, stages=2, band=1, blocks=3)
    assert str(placed(sch, family)).count("T.launch(") == 1
    x, gate, up = normal((70, 72), (56, 72), (56, 72))
    g, u = (x.astype(float) @ weights.T.astype(float) for weights in (gate, up))
    found = result(sch, family, x, gate, up, on_gpu=on_gpu)
    np.testing.assert_allclose(found, g / (1 + np.exp(-g)) * u, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "family, a, b",
    [("wgmma", "ki", "kj"), ("mma", "ki", "jk"), ("mfma", "ik", "kj"), ("wmma", "ik", "kj")],
)
def test_a_product_into_a_parameter_with_any_transposes(family, a, b):
    sizes = {"i": ROWS[family], "j": 32, "k": 40}
    shapes = [tuple(sizes[x] for x in order) for order in (a, b, "ij")]
    buffers = dict(zip("ABC", zip(shapes, ("float16", "float16", "float32"))))
    term = f"{f32(f'B[v{b[0]}, v{b[1]}]')} * {f32(f'A[v{a[0]}, v{a[1]}]')}"
    stage = _stage("C", sizes, f"C[vi, vj] += {term}", "C[vi, vj] = 0", 1)
    sch = tirsched.Schedule(_function("product", buffers, {}, stage))
    i, j, k = sch.get_loops("C")
    (tile, i), (step, k) = sch.split(i, [1, None]), sch.split(k, [None, 32])
    sch.reorder(step, j, k, i)
    sch.bind(tile, "blockIdx.x")
    for operand in "AB":
        sch.fetch("C", operand, step, family=family)
    sch.multiply("C", family)
    x, y = (np.round(array * 2) for array in normal(*shapes[:2]))
    np.testing.assert_array_equal(result(sch, family, x, y), np.einsum(f"{a},{b}->ij", x, y))
