"""Placed programs with asynchronous statements, built by hand, and what nvcc makes of them."""

import subprocess
from dataclasses import dataclass
from functools import partialmethod

import numpy as np

from support.fragments import expanded, laid_out
from support.launches import compile_placed
from tirsched import ir
from tirsched.hardware.target import Target
from tirsched.intrinsics import family
from tirsched.runtime import toolchain
from tirsched.simulator.arithmetic import numpy_type

HOPPER = Target("cuda", "sm_90a")


class Index:
    """An index expression with Python's operators."""

    def __init__(self, expr):
        self.expr = ir.Var(expr) if isinstance(expr, str) else expr

    def apply(self, op, other):
        return Index(ir.index_op(op, self.expr, plain(other)))

    __add__ = __radd__ = partialmethod(apply, "+")
    __mul__ = __rmul__ = partialmethod(apply, "*")
    __sub__ = partialmethod(apply, "-")
    __floordiv__ = partialmethod(apply, "//")
    __mod__ = partialmethod(apply, "%")
    __lt__ = partialmethod(apply, "<")
    __gt__ = partialmethod(apply, ">")


def plain(value):
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return ir.integer(value) if isinstance(value, int) else getattr(value, "expr", value)


def flat(*items):
    """Statements, from any nesting of sequences of them."""
    nested = (flat(*item) if isinstance(item, tuple | list) else (item,) for item in items)
    return tuple(stmt for part in nested for stmt in part)


def buffer(name, shape, dtype, scope="global", **options):
    least = {"global": 16, "shared": 128, "shared.dyn": 128}.get(scope, 0)
    return ir.Buffer(name, plain(shape), dtype, scope, alignment=least, **options)


def loop(extent, body, kind="serial"):
    var = Index(body.__code__.co_varnames[0])
    return ir.For(var.expr, plain(0), plain(extent), flat(body(var)), kind)


def unrolled(extent, body):
    return loop(extent, body, "unrolled")


def when(condition, *body):
    return ir.If(plain(condition), flat(*body))


def load(source, *indices):
    return ir.Load(source, plain(indices))


def store(target, indices, value, **options):
    return ir.Store(target, plain(indices), value, **options)


def tile(source, *origin, rank=2):
    """Along the last dimensions."""
    return ir.Tile(source, plain(origin), tuple(range(len(origin) - rank, len(origin))))


def call(name, *tiles):
    return ir.IntrinsicCall(name, tiles)


def handoff(ring, action, number):
    return ir.Handoff(ring, action, plain(number))


def produce(ring, number, *copies):
    """Each copy is its tiles and its extents."""
    items = (ir.BulkCopy((a, b), extents, ring, plain(number)) for a, b, extents in copies)
    return ir.Producer((handoff(ring, "acquire", number), *items, handoff(ring, "publish", number)))


def launch(axes, scratch, *body, specialized=False):
    """`axes` maps the name of each to its variable and its extent."""
    spelled = tuple(ir.LaunchAxis(v.expr, name, plain(n)) for name, (v, n) in axes.items())
    body = flat(list(map(ir.Allocate, scratch)), body)
    return laid_out(ir.Launch(spelled, body, 32, specialized))


def random_arrays(buffers, **sizes):
    """Small integers, so that sums and products are exact."""
    rng = np.random.default_rng(0)
    shapes = ([ir.constant_value(n) or sizes[n.name] for n in b.shape] for b in buffers)
    return [
        rng.integers(-2, 3, shape).astype(numpy_type(b.dtype)) for b, shape in zip(buffers, shapes)
    ]


@dataclass(frozen=True)
class WgmmaMatmul:
    """C = A @ B.T by persistent thread blocks, whose warpgroups take 64 rows each."""

    m: int
    n: int
    k: int
    columns: int = 256
    groups: int = 2
    stages: int = 4
    blocks: int = 132
    specialized: bool = True
    bulk_store: bool = True
    swizzle: int = 128
    dtype: str = "float16"
    transpose_a: bool = False
    transpose_b: bool = True

    def expected(self, a, b):
        a, b = a.astype("float32"), b.astype("float32")
        product = (a.T if self.transpose_a else a) @ (b.T if self.transpose_b else b)
        return product.astype(numpy_type(self.dtype))

    def program(self):
        rows, columns, stages, dtype = 64 * self.groups, self.columns, self.stages, self.dtype
        flip_a, flip_b = (-1 if self.transpose_a else 1), (1 if self.transpose_b else -1)
        cores = family(
            "wgmma",
            dtype,
            shape=(64, columns, 16),
            transpose_a=self.transpose_a,
            transpose_b=self.transpose_b,
            store_dtype=dtype,
        )
        a = buffer("A", (self.m, self.k)[::flip_a], dtype)
        b = buffer("B", (self.n, self.k)[::flip_b], dtype)
        c = buffer("C", (self.m, self.n), dtype)
        box_a, box_b = (rows, 64)[::flip_a], (columns, 64)[::flip_b]
        sa = buffer("A_shared", (stages, *box_a), dtype, "shared.dyn", swizzle=self.swizzle)
        sb = buffer("B_shared", (stages, *box_b), dtype, "shared.dyn", swizzle=self.swizzle)
        total = buffer("total", (64, columns), "float32", "warp")
        block, group, lane, ring = (
            Index("block"),
            Index("group"),
            Index("lane"),
            ir.Ring("A", stages),
        )
        down, across, steps = -(-self.m // rows), -(-self.n // columns), -(-self.k // 64)
        blocks, band = min(self.blocks, down * across), np.gcd(down, 8).item()

        def one_tile(turn):
            number = turn * blocks + block
            top = (number // (band * across) * band + number % band) * rows
            left = number // band % across * columns

            def fetch(k):
                item = turn * steps + k
                return produce(
                    ring,
                    item,
                    (tile(a, *(top, k * 64)[::flip_a]), tile(sa, item % stages, 0, 0), box_a),
                    (tile(b, *(left, k * 64)[::flip_b]), tile(sb, item % stages, 0, 0), box_b),
                )

            def step(k):
                item = turn * steps + k
                multiply = unrolled(
                    4,
                    lambda r: call(
                        cores.compute,
                        tile(sa, item % stages, *(group * 64, r * 16)[::flip_a]),
                        tile(sb, item % stages, *(0, r * 16)[::flip_b]),
                        tile(total, 0, 0),
                    ),
                )
                ahead = fetch(k) if self.specialized else when(k + 1 < steps, fetch(k + 1))
                return [
                    ahead,
                    handoff(ring, "receive", item),
                    multiply,
                    ir.Commit("mma"),
                    ir.Wait("mma", 1),
                    when(k > 0, handoff(ring, "release", item - 1)),
                ]

            finish = call(cores.store, tile(total, 0, 0), tile(c, top + group * 64, left))
            if self.bulk_store:
                finish = self._bulk_store(total, c, group, lane, top, left)
            return when(
                number < down * across,
                ir.Allocate(total),
                call(cores.fill, tile(total, 0, 0)),
                [] if self.specialized else fetch(Index(plain(0))),
                loop(steps, step),
                ir.Wait("mma", 0),
                handoff(ring, "release", turn * steps + (steps - 1)),
                finish,
            )

        axes = {
            "blockIdx.x": (block, blocks),
            "threadIdx.y": (group, self.groups),
            "threadIdx.x": (lane, 128),
        }
        body = loop(-(-down * across // blocks), one_tile)
        kernel = launch(axes, (sa, sb), body, specialized=self.specialized)
        return ir.Program("matmul", (a, b, c), (kernel,))

    def _bulk_store(self, total, c, group, lane, top, left):
        """64 columns at a time, through two shared tiles in turn."""
        rows, parts = 64 * self.groups, self.columns // 64
        staged = buffer("C_shared", (2, rows, 64), self.dtype, "shared.dyn", swizzle=128)
        row = lane // 32 * 16 + lane % 32 // 4

        def pair(part, j, h):
            def one(v):
                down, across = row + h * 8, j * 8 + lane % 4 * 2 + v
                value = ir.Cast(self.dtype, load(total, down, part * 64 + across))
                return store(staged, (part % 2, group * 64 + down, across), value)

            return loop(2, one, "vectorized")

        def one_part(part):
            tiles = tile(staged, part % 2, 0, 0), tile(c, top, left + part * 64)
            return [
                ir.Wait("store", 1 - parts % 2),
                ir.Barrier(),
                loop(8, lambda j: loop(2, lambda h: pair(part, j, h))),
                ir.Barrier(),
                when(group * 128 + lane < 1, ir.BulkCopy(tiles, (rows, 64))),
                ir.Commit("store"),
            ]

        return [ir.Allocate(staged), loop(parts, one_part)]


def mma_matmul(m, n, k, rows=128, columns=256, stages=3, swizzle=128):
    """C = A @ B.T by mma.sync, from a ring that cp.async fills. The last step of k may overhang."""
    cores = family("mma", transpose_b=True, store_dtype="float16")
    shapes = {"A": (m, k), "B": (n, k), "C": (m, n)}
    a, b, c = (buffer(name, shape, "float16") for name, shape in shapes.items())
    sa = buffer("A_shared", (stages, rows, 64), "float16", "shared.dyn", swizzle=swizzle)
    sb = buffer("B_shared", (stages, columns, 64), "float16", "shared.dyn", swizzle=swizzle)
    fa, fb = (buffer(name, (64, 16), "float16", "warp") for name in ("A_held", "B_held"))
    total = buffer("total", (64, 64), "float32", "warp")
    bi, bj, wi, wj, lane = map(Index, ("bi", "bj", "wi", "wj", "lane"))
    thread, threads = (wi * (columns // 64) + wj) * 32 + lane, rows * columns // 128
    steps = -(-k // 64)

    def fetch(step):
        def vector(source, target, first, turn):
            row, column = turn * (threads // 8) + thread // 8, thread % 8 * 8

            def one(v):
                value = load(source, first + row, step * 64 + column + v)
                if k % 64:
                    value = ir.Select(
                        plain(step * 64 + column < k), value, ir.Const(0.0, "float16")
                    )
                return store(target, (step % stages, row, column + v), value, is_async=True)

            return loop(8, one, "vectorized")

        return [
            when(
                step < steps,
                unrolled(rows * 8 // threads, lambda t: vector(a, sa, bi * rows, t)),
                unrolled(columns * 8 // threads, lambda t: vector(b, sb, bj * columns, t)),
            ),
            ir.Commit("copy"),
        ]

    def each_fragment(body):
        return loop(4, lambda i: loop(4, lambda j: body(i * 16, j * 16)))

    def multiply(slot, r):
        def read(name, source, warp, held):
            return loop(
                4,
                lambda i: call(
                    name, tile(source, slot, warp * 64 + i * 16, r * 16), tile(held, i * 16, 0)
                ),
            )

        products = each_fragment(
            lambda i, j: call(cores.compute, tile(fa, i, 0), tile(fb, j, 0), tile(total, i, j))
        )
        return read(cores.load_a, sa, wi, fa), read(cores.load_b, sb, wj, fb), products

    def step(ko):
        work = unrolled(4, lambda r: multiply(ko % stages, r))
        return ir.Wait("copy", stages - 2), ir.Barrier(), fetch(ko + (stages - 1)), work

    def finish(i, j):
        place = tile(c, bi * rows + wi * 64 + i, bj * columns + wj * 64 + j)
        return call(cores.store, tile(total, i, j), place)

    axes = {
        "blockIdx.y": (bj, n // columns),
        "blockIdx.x": (bi, m // rows),
        "threadIdx.z": (wi, rows // 64),
        "threadIdx.y": (wj, columns // 64),
        "threadIdx.x": (lane, 32),
    }
    kernel = launch(
        axes,
        (sa, sb, fa, fb, total),
        each_fragment(lambda i, j: call(cores.fill, tile(total, i, j))),
        unrolled(stages - 1, fetch),
        loop(steps, step),
        each_fragment(finish),
    )
    return ir.Program("matmul", (a, b, c), (kernel,))


@dataclass(frozen=True)
class Compiled:
    source: str
    ptx: str
    report: str  # ptxas's, with its warnings


def compiled(program, folder, target=HOPPER):
    kernel = compile_placed(expanded(program, target), target)
    (folder / "kernel.cu").write_text(kernel.source)
    code = f"arch={target.arch.replace('sm', 'compute')},code={target.arch}"
    command = [toolchain.find_nvcc(), "--cubin", "--keep", "-Xptxas=-v", "-gencode", code]
    result = subprocess.run([*command, "kernel.cu"], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return Compiled(kernel.source, (folder / "kernel.ptx").read_text(), result.stderr)
