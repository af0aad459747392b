"""Kernels written from tiles, in real Triton: on a GPU if there is one, or else interpreted."""

import os
import runpy

import numpy as np
import pytest
from tile_cases import elementwise, matmul, program, run_manual, tiled, tiles_at

from tirsched.errors import ScheduleError
from tirsched.hardware.target import present_cuda_arch

DEVICE = "cuda" if present_cuda_arch() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
triton, torch = pytest.importorskip("triton"), pytest.importorskip("torch")

HAS_BLOCK_PTR = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)
FORMS = ["descriptor", "pointers"] + ["block_ptr"] * HAS_BLOCK_PTR
pytestmark = pytest.mark.filterwarnings("ignore:.*make_block_ptr")


@pytest.fixture
def launch(tmp_path):
    """Runs lines of Triton over a grid of the first loops, and returns the last array."""

    def run(loops, grid, body, **args):
        lines = [f"{loop} = tl.program_id({n})" for n, loop in enumerate(loops[: len(grid)])]
        head = "import triton\nimport triton.language as tl\n@triton.jit\n"
        path = tmp_path / "kernel.py"
        path.write_text("\n    ".join([f"{head}def kernel({', '.join(args)}):", *lines, *body]))
        arrays = {k: torch.tensor(x, device=DEVICE) for k, x in args.items() if np.ndim(x)}
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=DEVICE))
        runpy.run_path(str(path))["kernel"][grid](**args | arrays)
        return list(arrays.values())[-1].cpu().numpy()

    return run


def numbers(*shape):
    return np.random.default_rng(0).integers(1, 9, shape).astype("float32")


def add_to(tiles, using):
    """B += A. It shows a cell that is stored twice, as well as one that is stored wrongly."""
    a, b = tiles["A"].triton(using), tiles["B"].triton(using)
    return [b.store(f"{a.load()} + {b.load()}")]


@pytest.mark.parametrize("using", FORMS)
@pytest.mark.parametrize(
    "shape, factors, transposed, symbolic",
    [
        ((64, 64, 32), (32, 32, 16), False, False),
        ((50, 44, 40), (32, 32, 16), False, False),
        ((50, 44, 60), (24, 20, 28), True, False),
        ((50, 44, 40), (32, 32, 16), True, True),
    ],
    ids=["even", "ragged", "transposed, with odd tiles", "symbolic"],
)
def test_matmul(launch, using, shape, factors, transposed, symbolic):
    sch, (*_, k) = matmul(*("mnp" if symbolic else shape), factors, transposed)
    tiles = sch.tiles(k)
    a, b, c = (tile.triton(using) for tile in tiles)
    *grid, steps = (-(-size // factor) for size, factor in zip(shape, factors))
    body = [
        f"total = tl.zeros({c.block_shape}, tl.float32)",
        f"for k_0 in tl.range({steps}, num_stages=1):",  # 3.6 cannot pipeline a moving descriptor
        f"    total += tl.dot({a.load()}, {b.load()}{'.T' * transposed})",
        c.store("total"),
    ]
    m, n, p = shape
    x, y = numbers(m, p), numbers(p, n)
    arrays = {"A": x, "B": y.T.copy() if transposed else y, "C": numbers(m, n)}
    sizes = {"m": m, "n": n, "p": p} if symbolic else {}
    np.testing.assert_array_equal(launch(tiles.loops, tuple(grid), body, **arrays, **sizes), x @ y)


@pytest.mark.parametrize("using", FORMS)
def test_batched(launch, using):
    shape = (3, 10, 24)
    tiles = tiled({"A": shape, "B": shape}, shape, "B[i, j, k] += A[i, j, k]", (1, 4, 16))
    x = numbers(*shape)
    result = launch(tiles.loops, (3, 3, 2), add_to(tiles, using), A=x, B=x * 10)
    np.testing.assert_array_equal(result, x * 11)


@pytest.mark.parametrize("using", FORMS)
@pytest.mark.parametrize("factors, block", [((10, 300), (16, 512)), ((3, 100), (4, 128))])
def test_a_strided_view_rounds_up_and_leaves_its_surroundings(launch, using, factors, block):
    buffers = {"A": "(10, 300), strides=(512, 1)", "B": "(16 * 512,)"}
    tiles = tiled(buffers, (10, 300), "B[i * 512 + j] += A[i, j]", factors)
    assert tiles["A"].triton(using).block_shape == tiles["B"].triton(using).block_shape == block
    x = numbers(16, 512)
    expected = x * 10
    expected[:10, :300] += x[:10, :300]
    grid = (-(-10 // factors[0]), 300 // factors[1])
    result = launch(tiles.loops, grid, add_to(tiles, using), A=x, B=x * 10)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("using", [None, *FORMS[1:]])
def test_a_row_that_ends_inside_sixteen_bytes(launch, using):
    tiles = tiled({"A": (8, 32), "B": (8, 32)}, (8, 21), "B[i, j] = A[i, j]", (4, 16))
    x = numbers(8, 32)
    body = [tiles["B"].triton(using).store(tiles["A"].triton(using).load() + " + 1")]
    result = launch(tiles.loops, (2, 2), body, A=x, B=-x)
    np.testing.assert_array_equal(result, np.where(np.arange(32) < 21, x + 1, -x))


@pytest.mark.parametrize("using", FORMS)
def test_column_major_buffers(launch, using):
    buffers = {"A": "(20, 12), strides=(1, 20)", "B": "(20, 12), strides=(1, 20)"}
    tiles = tiled(buffers, (20, 12), "B[i, j] += A[i, j]", (8, 4))
    x = numbers(12, 20)
    result = launch(tiles.loops, (3, 3), add_to(tiles, using), A=x, B=x * 10)
    np.testing.assert_array_equal(result, x * 11)


@pytest.mark.parametrize("using", FORMS)
def test_a_tile_that_starts_before_the_buffer(launch, using):
    store = "B[i, j] += T.if_then_else(i >= 1, A[i - 1, j], 0.0)"
    tiles = tiled({"A": (10, 8), "B": (10, 8)}, (10, 8), store, (4, 8))
    x = numbers(10, 8)
    result = launch(tiles.loops, (3, 1), add_to(tiles, using), A=x, B=x * 0)
    np.testing.assert_array_equal(result, np.vstack([x[:1] * 0, x[:-1]]))


def test_the_mask_serves_a_maximum(launch):
    rows = program({"A": (6, 20), "B": (6,)}, {"i": 6, "j": 20}, "B[i] = T.max(B[i], A[i, j])")
    a, b = (tile.triton() for tile in tiles_at(rows, "i"))
    assert (a.using, b.using) == ("descriptor", "pointers")
    body = [b.store(f"tl.max(tl.where({a.mask}, {a.load()}, -100.0), axis=1)")]
    x = -numbers(6, 20)
    np.testing.assert_array_equal(launch(["i"], (6,), body, A=x, B=numbers(6)), x.max(axis=1))


def test_fused_loops_and_steps_fall_back_to_pointers(launch):
    sch, loops = elementwise({"A": (7, 18), "B": (7, 9)}, (7, 9), "B[i, j] += A[i, 2 * j]")
    tiles = sch.tiles(sch.split(sch.fuse(*loops), [None, 10])[0])
    assert [tile.triton().using for tile in tiles] == ["pointers"] * 2
    with pytest.raises(ScheduleError, match="the innermost stride is 2, but must be 1"):
        tiles["A"].triton("descriptor")
    x, y = numbers(7, 18), numbers(7, 9)
    result = launch(tiles.loops, (7,), add_to(tiles, None), A=x, B=y)
    np.testing.assert_array_equal(result, x[:, ::2] + y)


def test_a_gather_uses_plain_pointers_beside_descriptors(launch):
    buffers = {"I": '(8,), "int32"', "A": (20, 16), "B": (8, 16)}
    tiles = tiled(buffers, (8, 16), "B[i, j] = A[I[i], j]", (4, 8))
    columns = f"{tiles['A'].offsets[1]} + tl.arange(0, 8)[None, :]"
    gathered = f"tl.load(A + {tiles['I'].triton('descriptor').load()}[:, None] * 16 + {columns})"
    rows, x = np.int32([3, 19, 0, 3, 7, 8, 1, 2]), numbers(20, 16)
    body = [tiles["B"].triton("descriptor").store(gathered)]
    result = launch(tiles.loops, (2, 2), body, I=rows, A=x, B=numbers(8, 16))
    np.testing.assert_array_equal(result, x[rows])


def test_the_manual(tmp_path, capsys):
    run_manual("Triton", tmp_path, capsys)
