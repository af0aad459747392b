"""The `demo` command: a short tour, in which every claim is checked as it is made."""

from __future__ import annotations

import argparse
import textwrap
from typing import TYPE_CHECKING

import tirsched
from tirsched.cli.report import Report
from tirsched.errors import IllegalSchedule, ToolchainError
from tirsched.hardware.target import present_cuda_arch

if TYPE_CHECKING:
    from tirsched.runtime.kernel import Kernel
    from tirsched.schedule.handles import LoopHandle

_SIZE = 256
_MATMUL = f"""\
@T.prim_func
def matmul(A: T.Buffer(({_SIZE}, {_SIZE})), B: T.Buffer(({_SIZE}, {_SIZE})), \
C: T.Buffer(({_SIZE}, {_SIZE}))):
    for i, j, k in T.grid({_SIZE}, {_SIZE}, {_SIZE}):
        with T.block("C"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = T.float32(0)
            C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vj, vk]"""


def demo(options: argparse.Namespace, report: Report) -> None:
    """schedule a matrix product, see a step refused, and run the kernels"""
    _section(report, "1. A matrix product, C = A @ B.T", _MATMUL)
    sch = tirsched.Schedule(tirsched.parse(_MATMUL, filename="matmul.py"))
    i, j, k = sch.get_loops("C")
    i0, i1 = sch.split(i, factors=[None, 4])
    j0, j1 = sch.split(j, factors=[None, 16])
    sch.reorder(i0, j0, k, i1, j1)
    sch.parallel(i0)
    sch.vectorize(j1)
    sch.decompose_reduction("C", k)
    steps = "\n".join(f"sch.{step}" for step in sch.trace if step.rewrites)
    _section(report, "2. A schedule, each step proved as it is taken", steps)
    _section(report, "3. A wrong step is refused, with a counterexample", _refusal(sch, k))
    _section(report, "4. The CPU kernel")
    report.facts["cpu_error"] = _compare(tirsched.build(sch.program, "cpu"), "float32", report)
    _section(report, "5. The same product in float16, scheduled onto tensor cores")
    _tensor_cores(report)


def _section(report: Report, title: str, body: str = "") -> None:
    report.say(f"{title}\n" if title.startswith("1") else f"\n{title}\n")
    if body:
        _show(report, body)


def _show(report: Report, text: str) -> None:
    report.say(textwrap.indent(text, "    "))


def _refusal(sch: tirsched.Schedule, reduction_loop: LoopHandle) -> str:
    try:
        sch.parallel(reduction_loop)
    except IllegalSchedule as refusal:
        return f"IllegalSchedule: {refusal}"
    raise AssertionError("a reduction was run in parallel")


def _tensor_cores(report: Report) -> None:
    sch = tirsched.library.matmul(_SIZE, _SIZE, _SIZE, using="wmma")
    kernel = tirsched.build(sch.program, "cuda")
    lines = kernel.source.splitlines()
    steps = sum(step.rewrites for step in sch.trace)
    _show(report, f"{steps} proved steps give {len(lines)} lines of CUDA, among them:")
    calls = (line.strip() for line in lines if "wmma::" in line and "_sync" in line)
    for call in dict.fromkeys(calls):
        _show(report, "  " + textwrap.shorten(call, 92, placeholder=" ..."))
    report.facts.update(cuda_compiled=False, cuda_error=None)
    try:
        count = kernel.assembly.count("wmma.mma.sync")
    except ToolchainError as error:
        _show(report, f"Not compiled: {error}")
        return
    report.facts["cuda_compiled"] = True
    _show(report, f"Compiled for {kernel.target.arch}: the PTX has {count} wmma.mma instructions.")
    if present_cuda_arch():
        report.facts["cuda_error"] = _compare(kernel, "float16", report)
    else:
        _show(report, "Not run: there is no NVIDIA GPU here.")


def _compare(kernel: Kernel, dtype: str, report: Report) -> float:
    import numpy as np

    a, b, c = np.random.default_rng(0).uniform(-1, 1, (3, _SIZE, _SIZE)).astype(dtype)
    kernel(a, b, c)
    expected = a.astype(np.float64) @ b.astype(np.float64).T
    error = float(np.abs(c - expected).max() / np.abs(expected).max())
    # The sum is rounded in float32 at each term, and once more to the result's type.
    if not error <= _SIZE * np.finfo(np.float32).eps + np.finfo(dtype).eps:
        raise AssertionError(f"the {kernel.target} kernel is wrong, by {error:.1e}")
    _show(report, f"Ran on {kernel.target}, and matches NumPy: relative error {error:.1e}.")
    return error
