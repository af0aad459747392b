"""A block is inlined whatever its one-to-one index. Compiled kernels are compared with NumPy."""

import re

import numpy as np
import pytest

import tirsched

# The index of B, over 0 <= vi < n and 0 <= vj < 4, and B's shape.
MAPS = {
    "shifted": ("vi + 2, vj + 1", "n + 2, 5"),
    "mirrored": ("n - 1 - vi, 3 - vj", "n, 4"),
    "permuted": ("vj, vi", "4, n"),
    "strided": ("2 * vi + 1, 3 * vj", "2 * n, 12"),
    "fused": ("vi * 4 + vj", "n * 4"),
    "fused with gaps": ("vi * 7 + vj * 2", "n * 7"),
    "fused and mirrored": ("(n - 1 - vi) * 4 + (3 - vj)", "n * 4"),
    "interleaved": ("vi * 4 + vj * 3", "n * 4 + 9"),
    "split": ("vi // 4, vi % 4, vj", "n // 4 + 1, 4, 4"),
    "split and permuted": ("vi % 3, vj // 2, vi // 3, vj % 2", "3, 2, n // 3 + 1, 2"),
    "refolded": ("(vi * 4 + vj) // 3, (vi * 4 + vj) % 3", "n * 4 // 3 + 1, 3"),
    "skewed": ("vi + vj, vj", "n + 3, 4"),
    "rotated": ("vi + vj, vi - vj + 3", "n + 3, n + 3"),
    "cyclic": ("vi, (vj + 1) % 4", "n, 4"),
    "cyclic by row": ("vi, (vi + vj) % 4", "n, 4"),
    "scrambled": ("vi, vj * 3 % 4", "n, 4"),
    "deinterleaved": ("vi, vj % 2 * 2 + vj // 2", "n, 4"),
    "constant and unit": ("0, vi, 2, vj", "1, n, 3, 4"),
    "diagonal": ("vi, vj, vj", "n, 4, 4"),
    "in pieces": ("vi, T.if_then_else(vj < 1, 3, vj - 1)", "n, 4"),
    "bent": ("vi, T.max(vj, 3 * vj - 3)", "n, 7"),
}
TEXT = """
@T.prim_func
def f(a: T.handle, c: T.handle):
    {size}
    A = T.match_buffer(a, (n, 4), "int32")
    C = T.match_buffer(c, (n, 4), "int32")
    B = T.alloc_buffer(({shape},), "int32")
    for i, j in T.grid(n, 4):
        with T.block("B"):
            vi, vj = T.axis.remap("SS", [i, j])
            B[{index}] = A[vi, vj] * 3 + vi * 5 + vj
    for i, j in T.grid(n, 4):
        with T.block("C"):
            vi, vj = T.axis.remap("SS", [i, j])
            C[vi, vj] = B[{read}] + vj
"""


def schedule(index, shape, read, is_symbolic):
    text = TEXT.format(size="SIZE", index=index, shape=shape, read=read)
    if is_symbolic:
        return tirsched.Schedule(tirsched.parse(text.replace("SIZE", "n = T.int32()")))
    return tirsched.Schedule(tirsched.parse(re.sub(r"\bn\b", "6", text.replace("SIZE", ""))))


@pytest.mark.parametrize("step", ["compute_inline", "reverse_compute_inline"])
@pytest.mark.parametrize("name", MAPS)
def test_a_one_to_one_index_is_inverted(name, step):
    index, shape = MAPS[name]
    read = index.replace("vi", "(n - 1 - vi)").replace("vj", "((vj + 3) % 4)")
    schedules = [schedule(index, shape, read, is_symbolic) for is_symbolic in (False, True)]
    for sch in schedules:
        getattr(sch, step)("B" if step == "compute_inline" else "C")
        assert "B[" not in str(sch.program)
    sch = schedules[
        (list(MAPS).index(name) + (step == "compute_inline")) % 2
    ]  # compiling both takes too long
    a = np.random.default_rng(0).integers(-99, 99, (6, 4), np.int32)
    c, (i, j) = np.zeros_like(a), np.indices(a.shape)
    tirsched.build(sch.program)(a, c)
    np.testing.assert_array_equal(c, np.roll((a * 3 + i * 5 + j)[::-1], 1, axis=1) + j)
