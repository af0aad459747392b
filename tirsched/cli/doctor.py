"""The `doctor` command: tries each target on a tiny program."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import tirsched
from tirsched.cli.report import Report
from tirsched.errors import ToolchainError
from tirsched.hardware.target import present_cuda_arch

if TYPE_CHECKING:
    from tirsched.runtime.kernel import Kernel

_PACKAGES = ("apache-tvm", "apache-tvm-ffi", "islpy", "numpy", "ml_dtypes")
_DOUBLE = """
@T.prim_func
def double(A: T.Buffer((64,), "float32")):
    for i in {loop}:
        A[i] = A[i] * T.float32(2)
"""


def doctor(options: argparse.Namespace, report: Report) -> None:
    """say which targets work here, and what to install for the rest"""
    versions = {"tirsched": tirsched.__version__, "python": platform.python_version()}
    versions.update((name, _version(name)) for name in _PACKAGES)
    report.say(", ".join(f"{name} {version}" for name, version in versions.items()) + "\n")
    report.facts.update(versions=versions, targets={})
    for target in ("cpu", "cuda", "rocm"):
        kernel = cache(partial(_build, target))
        problems = report.facts["targets"][target] = {}
        for ability, attempt in {"build": repr, "export": _export, "run": _run}.items():
            problem = problems[ability] = _problem(attempt, kernel)
            report.say(f"{target:<5} {ability:<7}{f'no: {problem}' if problem else 'yes'}")
    if report.facts["targets"]["cpu"]["run"]:
        report.conclude("missing-tool")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "missing"


def _problem(attempt: Callable[[Kernel], object], kernel: Callable[[], Kernel]) -> str | None:
    try:
        attempt(kernel())
    except ImportError as error:
        return f"{error}. Install tirsched again, with its dependencies"
    except (ToolchainError, OSError) as error:
        return str(error)
    return None


def _build(target: str) -> Kernel:
    loop = "T.parallel(64)" if target == "cpu" else 'T.thread_binding(64, thread="threadIdx.x")'
    return tirsched.build(tirsched.parse(_DOUBLE.format(loop=loop)), target)


def _export(kernel: Kernel) -> None:
    with tempfile.TemporaryDirectory(prefix="tirsched-") as folder:
        kernel.export(Path(folder, "double.so"))


def _run(kernel: Kernel) -> None:
    import numpy as np

    if kernel.target.kind == "cuda" and not present_cuda_arch():
        raise ToolchainError("there is no NVIDIA GPU, or no driver. `simulate` needs neither")
    values = np.arange(64, dtype=np.float32)
    kernel(values)
    if not np.array_equal(values, 2 * np.arange(64)):
        raise ToolchainError("the kernel ran, but its result is wrong")
