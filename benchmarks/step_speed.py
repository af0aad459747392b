"""What checking costs: beside TVM's unchecked steps, and beside an earlier release.

    python benchmarks/step_speed.py [--release FOLDER] [--repeats N] [--only TEXT]

FOLDER holds a release's `tirsched` package. Times are of the processor, and the least of several
runs, in which the rivals take turns. Every schedule starts from a freshly parsed program, with the
checker's caches empty. Exo is measured too if it is installed.
"""

from __future__ import annotations

import argparse
import functools
import gc
import importlib.util
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import workloads

import tirsched
from tirsched import library

PROVING = ("polyhedra", "analysis", "checker", "schedule", "primitives")


def forget():
    """Empties the caches of any release. In 0.1.0 they have no owner to ask."""
    for name, module in list(sys.modules.items()):
        if name.startswith(tuple(f"tirsched.{package}" for package in PROVING)):
            for table in list(vars(module).values()):
                if hasattr(table, "cache_clear") and not isinstance(table, type):
                    table.cache_clear()
    gc.collect()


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


def timed_steps(sch, schedule):
    forget()
    timed = Timed(sch)
    schedule(timed)
    return timed.steps


def report(label, make_program, schedule, repeats):
    from tvm import s_tir

    runs = [
        (
            timed_steps(tirsched.Schedule(make_program()), schedule),
            timed_steps(s_tir.Schedule(tirsched.to_tvm(make_program())), schedule),
        )
        for _ in range(repeats)
    ]
    ours, theirs = ([min(step) for step in zip(*side)] for side in zip(*runs))
    total, unchecked = (sum(ms for ms, _ in steps) for steps in (ours, theirs))
    median, (longest, name) = statistics.median(ms for ms, _ in ours), max(ours)
    renumbering = statistics.mean(ms for ms, name in ours if name in ("split", "fuse"))
    print(
        f"{label:26}{len(ours):6}{median:8.1f}{renumbering:12.1f}{total:8.0f}{unchecked:8.1f}"
        f"{total / unchecked:7.1f}x   {name}, {longest:.0f}",
        flush=True,
    )


def scheduled_gemm():
    sch = tirsched.Schedule(workloads.matmul(4096, 4096, 4096, "float32"))
    gemm(sch)
    return sch


def replay(make):
    """What is timed is the function that is returned."""
    made = make()
    trace, start = tirsched.Trace.from_json(made.trace.to_json()), workloads.original(made).script()
    return functools.partial(trace.apply_to_schedule, tirsched.Schedule(tirsched.parse(start)))


def trial(function):
    """What tuning does with a candidate before it compiles it."""
    from tirsched.tuning.attempt import Attempt

    return functools.partial(Attempt(function, "cuda", None, None, None, None, []).schedule, {})


def product(using, dtype="float16", arch=None):
    return functools.partial(library.matmul, 4096, 4096, 4096, dtype, using, arch=arch)


WHOLE = {
    "library.matmul, cpu": lambda: product("cpu", "float32"),
    "library.matmul, wmma": lambda: product("wmma"),
    "library.matmul, mma": lambda: product("mma"),
    "library.matmul, wgmma": lambda: product("wgmma"),
    "library.matmul, mfma": lambda: product("mfma", arch="gfx942"),
    "library.conv2d": lambda: functools.partial(library.conv2d, (32, 56, 56, 64), 64, padding=1),
    "library.softmax": lambda: functools.partial(library.softmax, 4096, 4096),
    "library.layernorm": lambda: functools.partial(library.layernorm, 4096, 4096),
    "replay, GEMM": lambda: replay(scheduled_gemm),
    "replay, mma matmul": lambda: replay(product("mma")),
    "tuning trial, GEMM": lambda: trial(scheduled_gemm),
    "step by step, GEMM": lambda: scheduled_gemm,
}


def serve():
    """Times whatever it is asked to, in whichever release this process has imported."""
    for label in sys.stdin:
        function = WHOLE[label.strip()]()
        forget()
        start = time.process_time()
        function()
        print((time.process_time() - start) * 1e3, flush=True)


def compare(release, labels, repeats):
    def server(folder):
        return subprocess.Popen(
            [sys.executable, __file__, "--serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": str(folder)},
        )

    def ask(process, label):
        print(label, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    print(f"{'milliseconds':26}{'now':>8}{'release':>9}{'faster':>8}")
    with server(Path(tirsched.__file__).parents[1]) as now, server(release) as then:
        for label in labels:
            runs = [(ask(now, label), ask(then, label)) for _ in range(1 + repeats)]
            ours, theirs = map(min, zip(*runs[1:]))  # the first run loads modules
            print(f"{label:26}{ours:8.0f}{theirs:9.0f}{theirs / ours:7.1f}x", flush=True)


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


def interactive():
    for size in (256, 4096, 32768):
        make = functools.partial(workloads.matmul, size, size, size, "float32")
        yield f"GEMM {size}^3", make, gemm
    for size, channels in ((64, 512), (256, 4096)):
        make = functools.partial(workloads.convolution, size, channels, channels)
        yield f"convolution {size}^2 x {channels}", make, convolution
    for stages in (10, 30, 100):
        yield f"{stages} stages", *chain_of(stages)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--release", type=Path, help="a folder that holds an earlier tirsched")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", default="", help="measure the rows whose labels hold this")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve()
        return
    if args.release and not (args.release / "tirsched" / "__init__.py").is_file():
        parser.error(f"{args.release} holds no tirsched package")
    print(
        f"{'milliseconds':26}{'steps':>6}{'median':>8}{'split, fuse':>12}{'whole':>8}{'TVM':>8}"
        f"{'ratio':>8}   longest"
    )
    for label, make, schedule in interactive():
        if args.only in label:
            report(label, make, schedule, args.repeats)
    if not args.only and importlib.util.find_spec("exo"):
        steps = exo_steps()
        label, median = "Exo, GEMM 4096^3", statistics.median(steps)
        print(f"{label:26}{len(steps):6}{median:8.1f}{'':12}{sum(steps):8.0f}")
    if args.release:
        print()
        compare(args.release.resolve(), [x for x in WHOLE if args.only in x], args.repeats)


if __name__ == "__main__":
    main()
