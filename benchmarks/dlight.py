"""Times each of dlight's GPU schedules as tirsched builds it, and as TVM does. Needs torch.

    python benchmarks/dlight.py                    # build on every core, and measure
    python benchmarks/dlight.py 'float16.*Matmul'  # only the cases that match
    python benchmarks/dlight.py --build FOLDER     # needs no GPU
    python benchmarks/dlight.py --measure FOLDER [--earlier FOLDER]  # as another release built it

Both results are compared with a float64 reference. The kernels take turns in one process, each as a
CUDA graph of up to 50 calls on the same tensors, and the median of 9 rounds counts. It fails if a
result of ours is wrong, or if a kernel has less than 0.9 times the speed of TVM's or 0.97 times
the earlier release's.
"""

import argparse
import hashlib
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import tvm
import tvm_ffi
from support import topi
from support.replay import ROWS, replayed, trace_text
from tvm.support import nvcc

import tirsched
from tirsched import ir

LEAST_RATIO, LEAST_OF_EARLIER = 0.9, 0.97
ROUNDS, MOST_CALLS, GRAPH_MICROSECONDS = 9, 50, 2000
ROUNDING = {"float32": 1e-5, "float16": 2e-3}
CLEARLY_WRONG = 0.05  # long float16 sums round, in both builds, by up to about 0.02
# TVM builds with fast math, which only these feel. They are built both ways, and judged with it.
APPROXIMATED = ("softmax", "avg_pool", "layer_norm", "rms_norm", "rms_norm_by_rows")
APPROXIMATED += ("few_rows",)  # it is bound by float16 multiply-adds, which only fast math fuses
REFUSED = ("argmax", "GeneralReduction")  # see docs/from-tvm.md
# dlight uses tensor cores only where every extent is above 64.
FOR_TENSOR_CORES = {"batched": (12, 512, 512, 128), "conv2d": (128, 128, 56, 56, 1)}


class Case(NamedTuple):
    workload: str
    dtype: str
    rule: str

    def __str__(self):
        return "-".join(self)

    @property
    def builds(self):
        return ("tvm", "ours", "fast")[: 2 + (self.workload in APPROXIMATED)]

    def function(self):
        sizes = topi.WORKLOADS[self.workload][2]
        if self.dtype == "float16":
            sizes = FOR_TENSOR_CORES.get(self.workload, sizes)
        return topi.sized(self.workload, sizes, self.dtype)


def build(case, folder):
    """Exports the libraries. Returns whether the rule applies."""
    function = case.function()
    schedule = topi.dlight_schedule(function, case.rule)
    if schedule is None:
        return False
    program = replayed(function, trace_text(schedule))
    for name in case.builds[1:]:
        kernel = tirsched.build(program, "cuda", arch="sm_90", fast_math=name == "fast")
        kernel.export(folder / f"{case}.{name}.so")
    with tvm.target.Target(topi.H100) as target:
        executable = tvm.compile(schedule.mod, target)
        machine_code(executable.mod.imports[0].inspect_source("cuda"), folder)
    executable.export_library(str(folder / f"{case}.tvm.so"))
    return True


def machine_code(source, folder):
    """What TVM exports without a GPU holds only source. This spares compiling it on loading."""
    path = folder / f"{hashlib.sha256(source.encode()).hexdigest()}.fatbin"
    if not path.exists():
        with tvm.target.Target(topi.H100):
            path.write_bytes(nvcc.compile_cuda(source, "fatbin", compiler="nvcc"))
    return bytearray(path.read_bytes())


def start_measuring(folder):
    compiler = partial(machine_code, folder=folder)
    tvm_ffi.register_global_func("tvm_callback_cuda_compile", compiler, override=True)


def is_built(case, folder):
    return (folder / f"{case}.tvm.so").exists()  # the last to be written


def reference(name, *inputs):
    import torch
    from torch.nn import functional

    torch.backends.cudnn.enabled = False  # slow to load

    def rms_norm(a, weight):
        return functional.rms_norm(a, weight.shape, weight, 1e-5)

    formulas = {
        ("matmul", "vector_matrix"): torch.matmul,
        ("gemv", "widened", "few_rows", "batched"): lambda a, b: a @ b.mT,
        ("dense",): lambda a, b, bias: (a @ b.T + bias).relu(),
        ("conv2d",): lambda a, b: functional.conv2d(a, b, padding=1),
        ("depthwise",): lambda a, b: functional.conv2d(a, b, padding=1, groups=len(b)),
        ("softmax",): lambda a: a.softmax(1),
        ("row_sum",): lambda a: a.sum(1),
        ("column_sum",): lambda a: a.sum(0),
        ("transpose",): lambda a: a.T,
        ("max_pool",): lambda a: functional.max_pool2d(a, 3, 2, 1),
        ("avg_pool",): lambda a: functional.avg_pool2d(a, 3, 2, 1),
        ("layer_norm",): lambda a, scale, shift: functional.layer_norm(
            a, scale.shape, scale, shift
        ),
        ("rms_norm", "rms_norm_by_rows"): rms_norm,
        ("broadcast",): lambda a, row, column: (a + row) * column,
        ("argmax",): lambda a: a.argmax(1),
    }
    formula = next(formula for names, formula in formulas.items() if name in names)
    return formula(*(tensor.double() for tensor in inputs)).double()


def tensors_for(case):
    import torch

    torch.manual_seed(0)
    return [
        torch.randn(
            [ir.constant_value(extent) or ROWS["rows"] for extent in buffer.shape], device="cuda"
        ).to(getattr(torch, buffer.dtype))
        for buffer in tirsched.from_tvm(case.function()).params
    ]


def microseconds(graph):
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(200_000)  # so that the graph is queued before the clock starts
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def captured(kernel, tensors, calls):
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        kernel(*tensors)  # scratch is allocated at a stream's first call
        torch.cuda.synchronize()
        graph.capture_begin()
        for _ in range(calls):
            kernel(*tensors)
        graph.capture_end()
    microseconds(graph)
    return graph


def measure(case, folder, earlier):
    """A row of the table, and whether it passes."""
    if not is_built(case, folder):
        return f"| {case} | not built |", False
    *inputs, output = tensors = tensors_for(case)
    expected = reference(case.workload, *inputs)
    paths = [folder / f"{case}.{by}.so" for by in case.builds]
    if earlier:
        paths.append(earlier / f"{case}.ours.so")
    modules = [tvm.runtime.load_module(str(path)) for path in paths]
    kernels, errors = [module["main"] for module in modules], []
    for kernel in kernels:
        output.fill_(-1000)
        kernel(*tensors)
        errors.append(((output.double() - expected).norm() / expected.norm()).item())
    once = microseconds(captured(kernels[0], tensors, 1))
    calls = max(1, min(MOST_CALLS, int(GRAPH_MICROSECONDS / once)))
    graphs = [captured(kernel, tensors, calls) for kernel in kernels]
    rounds = [[microseconds(graph) / calls for graph in graphs] for _ in range(ROUNDS)]
    theirs, *ours = map(statistics.median, zip(*rounds))
    before = ours.pop() if earlier else ours[0]
    their_error, *our_errors = errors[: len(case.builds)]
    allowed = min(max(ROUNDING[case.dtype], 2 * their_error), CLEARLY_WRONG)
    is_right, is_fast = all(e <= allowed for e in our_errors), theirs / ours[-1] >= LEAST_RATIO
    notes = [f"{theirs / time:.2f} with fast_math" for time in ours[1:]]
    if earlier:
        is_fast &= before / ours[0] >= LEAST_OF_EARLIER
        notes.append(f"{before / ours[0]:.3f} of the earlier release")
    notes += ["wrong"] * (not is_right) + ["slow"] * (not is_fast)
    notes += ["TVM's is wrong"] * (not their_error <= CLEARLY_WRONG)
    cells = [f"{x:.2f}" for x in (ours[0], theirs, theirs / ours[0])]
    cells += [f"{error:.1e}" for error in (our_errors[0], their_error)]
    return f"| {' | '.join((str(case), *cells, ', '.join(notes)))} |", is_right and is_fast


def device_name():
    import torch

    return torch.cuda.get_device_name()


def measure_all(cases, folder, earlier=None):
    """In a process of its own, which is replaced if a kernel's fault has spoilt it."""

    def worker():
        return ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), start_measuring, [folder]
        )

    pool, failures = worker(), 0
    name = pool.submit(device_name)
    cases = list(cases)  # builds must end before anything is timed
    print(f"{name.result()}\n")
    print("| case | ours, µs | TVM, µs | speed ratio | our error | TVM's error | |")
    print("|---" * 7 + "|")
    for case in sorted(cases):
        try:
            row, passes = pool.submit(measure, case, folder, earlier).result()
        except Exception as error:
            row, passes = f"| {case} | failed: {' '.join(str(error).split())[:200]} |", False
            if isinstance(error, RuntimeError):
                pool.shutdown()
                pool = worker()
        failures += not passes
        print(row, flush=True)
    pool.shutdown()
    print(f"\n{len(cases) - failures} of {len(cases)} pass")
    return failures or not cases


def build_all(cases, folder):
    """Yields the cases that dlight has a schedule for, in no order."""
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("TVM_CUDA_COMPILE_MODE", "nvcc")  # the same compiler for both
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = {pool.submit(build, case, folder): case for case in cases}
        for job in as_completed(jobs):
            if error := job.exception():
                print(f"{jobs[job]} is not built: {' '.join(str(error).split())[:400]}")
            if error or job.result():
                yield jobs[job]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="as in softmax-float32-Fallback")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--build", type=Path, metavar="FOLDER", help="only export the libraries")
    mode.add_argument("--measure", type=Path, metavar="FOLDER", help="time what --build exported")
    parser.add_argument("--earlier", type=Path, metavar="FOLDER", help="another release's --build")
    options = parser.parse_args()
    # The tensor-core cases go first, since they take longest.
    dtypes = "float16", "float32"
    cases = (Case(w, d, rule) for rule in topi.RULES for d in dtypes for w in topi.WORKLOADS)
    cases = [case for case in cases if re.search(options.pattern, str(case))]
    cases = [case for case in cases if (case.workload, case.rule) != REFUSED]
    if options.build:
        return not all(
            is_built(case, options.build) for case in list(build_all(cases, options.build))
        )
    if folder := options.measure:
        return bool(measure_all([c for c in cases if is_built(c, folder)], folder, options.earlier))
    with tempfile.TemporaryDirectory() as name:
        return bool(measure_all(build_all(cases, Path(name)), Path(name)))


if __name__ == "__main__":
    sys.exit(main())
