"""What checking costs: each step's time beside TVM's unchecked one, and how it grows.

Times are of the processor. Every schedule starts from a freshly parsed program, with the checker's
caches empty. Exo is measured too if it is installed.
"""

from __future__ import annotations

import functools
import importlib.util
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import workloads
from tvm import s_tir

import tirsched
from tirsched.polyhedra.caches import CACHES

REPEATS = 3


class Timed:
    """Passes calls on to a schedule, and keeps the milliseconds of those that rewrite."""

    def __init__(self, sch):
        self.sch, self.steps = sch, []

    def __getattr__(self, name):
        method = getattr(self.sch, name)

        def timed(*args, **options):
            start = time.process_time()
            result = method(*args, **options)
            self.steps.append(((time.process_time() - start) * 1e3, name))
            return result

        return method if name.startswith("get_") else timed


def tile_for_gpu(sch, block, rows, columns, depth):
    """Blocks, virtual threads and threads, with operands staged in shared memory and registers."""
    levels = list(zip(*(sch.split(loop, [None, 2, 16, 4]) for loop in (rows, columns))))
    k0, k1 = sch.split(depth, [None, 16])
    sch.reorder(*levels[0], *levels[1], *levels[2], k0, k1, *levels[3])
    fused = [sch.fuse(*level) for level in levels[:3]]
    for loop, axis in zip(fused, ("blockIdx.x", "vthread.x", "threadIdx.x")):
        sch.bind(loop, axis)
    sch.reverse_compute_at(sch.cache_write(block, 0, "local"), fused[2], True)
    for index in range(2):
        shared = sch.cache_read(block, index, "shared")
        sch.compute_at(shared, k0, True)
        _, threads, vector = sch.split(sch.fuse(*sch.get_loops(shared)[-2:]), [None, 256, 4])
        sch.bind(threads, "threadIdx.x")
        sch.vectorize(vector)
        sch.compute_at(sch.cache_read(block, index, "local"), k1, True)
    sch.unroll(k1)


def gemm(sch):
    block = sch.get_sblock("C")
    tile_for_gpu(sch, block, *sch.get_loops(block))
    sch.decompose_reduction(block, sch.get_loops(block)[3])


def convolution(sch):
    block = sch.get_sblock("Y")
    y, x, f, r, s, c = sch.get_loops(block)
    sch.bind(y, "blockIdx.y")
    c0, c1 = sch.split(c, [None, 16])
    levels = list(zip(*(sch.split(loop, [None, 16, 4]) for loop in (x, f))))
    sch.reorder(*levels[0], *levels[1], r, s, c0, c1, *levels[2])
    blocks, threads = sch.fuse(*levels[0]), sch.fuse(*levels[1])
    sch.bind(blocks, "blockIdx.x")
    sch.bind(threads, "threadIdx.x")
    sch.reverse_compute_at(sch.cache_write(block, 0, "local"), threads, True)
    for index in range(2):
        shared = sch.cache_read(block, index, "shared")
        sch.compute_at(shared, c0, True)
        _, lanes, vector = sch.split(sch.fuse(*sch.get_loops(shared)[-2:]), [None, 256, 4])
        sch.bind(lanes, "threadIdx.x")
        sch.vectorize(vector)
    sch.compute_inline(sch.get_sblock("P"))
    sch.decompose_reduction(block, r)


def chain_of(stages):
    names = ["X", *(f"U{n}" for n in range(1, stages)), "Y"]
    blocks = (
        workloads.stage(b, "i:1024 j:1024", f"{b}[i, j] = {a}[i, j] * 3 + 1")
        for a, b in zip(names, names[1:])
    )
    scratch = " ".join(f"{name}[1024, 1024]" for name in names[1:-1])

    def schedule(sch):
        for name in names[1:]:
            i, j = sch.get_loops(sch.get_sblock(name))
            sch.vectorize(sch.split(j, [None, 8])[1])
            sch.parallel(i)

    buffers = f"X[1024, 1024] Y[1024, 1024] | {scratch}"
    return functools.partial(workloads.program, buffers, *blocks), schedule


def best_steps(make_schedule, schedule, repeats=REPEATS):
    runs = []
    for _ in range(repeats):
        CACHES.clear()
        timed = Timed(make_schedule())
        schedule(timed)
        runs.append(timed.steps)
    return [min(step) for step in zip(*runs)]


def report(label, make_program, schedule, repeats=REPEATS):
    ours = best_steps(lambda: tirsched.Schedule(make_program()), schedule, repeats)
    theirs = best_steps(lambda: s_tir.Schedule(tirsched.to_tvm(make_program())), schedule, repeats)
    total, unchecked = (sum(ms for ms, _ in steps) for steps in (ours, theirs))
    median, (longest, name) = statistics.median(ms for ms, _ in ours), max(ours)
    print(
        f"{label:26}{len(ours):6}{median:8.1f}{total:9.0f}{unchecked:8.1f}"
        f"{total / unchecked:7.1f}x   {name}, {longest:.0f}",
        flush=True,
    )


def exo_steps():
    """A tiled, staged GEMM. Exo has no GPU threads."""
    from exo import proc
    from exo.stdlib import scheduling

    @proc
    def product(A: f32[4096, 4096], B: f32[4096, 4096], C: f32[4096, 4096]):  # noqa: F821
        for i in seq(0, 4096):  # noqa: F821
            for j in seq(0, 4096):  # noqa: F821
                for k in seq(0, 4096):  # noqa: F821
                    C[i, j] += A[i, k] * B[k, j]

    exo = Timed(scheduling)
    for loop in "ijk":
        product = exo.divide_loop(product, loop, 16, [f"{loop}0", f"{loop}1"], perfect=True)
    for pair in ("i1 j0", "j1 k0", "i1 k0", "j1 k1", "i1 k1"):
        product = exo.reorder_loops(product, pair)
    for buffer, rows, columns, loop in (
        ("C", "i", "j", "k0"),
        ("A", "i", "k", "k1"),
        ("B", "k", "j", "k1"),
    ):
        window = ", ".join(f"16 * {x}0 : 16 * {x}0 + 16" for x in (rows, columns))
        product = exo.stage_mem(
            product, f"for {loop} in _: _", f"{buffer}[{window}]", f"{buffer}_tile"
        )
    return [ms for ms, _ in exo.steps]


def main():
    print(
        f"{'milliseconds':26}{'steps':>6}{'median':>8}{'whole':>9}{'TVM':>8}{'ratio':>8}   longest"
    )
    for size in (256, 4096, 32768):
        report(
            f"GEMM {size}^3", functools.partial(workloads.matmul, size, size, size, "float32"), gemm
        )
    for size, channels in ((64, 512), (256, 4096)):
        make = functools.partial(workloads.convolution, size, channels, channels)
        report(f"convolution {size}^2 x {channels}", make, convolution)
    for stages in (10, 30, 100):
        report(f"{stages} stages", *chain_of(stages), repeats=1)
    if importlib.util.find_spec("exo"):
        steps = exo_steps()
        print(
            f"{'Exo, GEMM 4096^3':26}{len(steps):6}{statistics.median(steps):8.1f}{sum(steps):9.0f}"
        )


if __name__ == "__main__":
    main()
