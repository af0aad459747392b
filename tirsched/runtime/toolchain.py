"""Finds and runs the compilers outside Python."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tirsched.errors import ToolchainError

RUNTIME = Path(__file__).with_name("native")
_QUOTED_LINES = 20


def find_nvcc() -> Path:
    """TIRSCHED_NVCC, else the system's, else the one of the `cuda` extra."""
    if chosen := os.environ.get("TIRSCHED_NVCC"):
        if found := shutil.which(chosen):
            return Path(found).absolute()
        raise ToolchainError(
            f"TIRSCHED_NVCC names {chosen!r}, which is not a program. Point it at nvcc, or unset "
            "it and run: pip install 'tirsched[cuda]'"
        )
    for candidate in _nvcc_candidates():
        if found := shutil.which(candidate):
            return Path(found).absolute()
    raise ToolchainError(
        "compiling CUDA needs nvcc. Install the CUDA toolkit, or run: pip install 'tirsched[cuda]'"
    )


def _nvcc_candidates() -> list[str]:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    if (spec := importlib.util.find_spec("nvidia")) and spec.submodule_search_locations:
        homes += [f"{folder}/cu13" for folder in spec.submodule_search_locations]
    return ["nvcc", *(f"{home}/bin/nvcc" for home in homes if home)]


def find_cc() -> Path:
    """The C compiler that links libraries: CC, else the system's."""
    for candidate in (os.environ.get("CC"), "cc", "gcc", "clang"):
        if candidate and (found := shutil.which(candidate)):
            return Path(found).absolute()
    raise ToolchainError(
        "linking a kernel needs a C compiler. Install gcc and g++ (apt install build-essential)"
    )


def run(command: Sequence[str | Path], folder: Path) -> None:
    try:
        result = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
    except OSError as error:
        raise ToolchainError(f"cannot run {command[0]}: {error.strerror}") from None
    if result.returncode:
        lines = (result.stderr + result.stdout).decode(errors="replace").strip().splitlines()
        quoted = "".join(f"\n  {line[:300]}" for line in lines[:_QUOTED_LINES])
        raise ToolchainError(f"{Path(command[0]).name} failed:{quoted}")


def link(folder: Path, inputs: Sequence[Path], options: Sequence[str] = ()) -> Path:
    """Makes a shared library in `folder` from C files and objects."""
    # Never unloaded, since its worker threads and device modules outlive any one call.
    linking = ["-shared", "-Wl,-Bsymbolic,-z,nodelete,-z,noexecstack", "-pthread", "-lm", "-ldl"]
    run([find_cc(), "-O2", "-fPIC", *options, *inputs, *linking, "-o", "kernel.so"], folder)
    return folder / "kernel.so"


def load(make_library: Callable[[Path], Path]) -> Any:
    """Builds a library in a temporary folder, and loads it as a tvm-ffi module."""
    import tvm_ffi

    with tempfile.TemporaryDirectory(prefix="tirsched-") as folder:
        try:
            return tvm_ffi.load_module(str(make_library(Path(folder))))
        except ToolchainError:
            raise
        except RuntimeError as error:
            raise ToolchainError(f"the kernel's library does not load: {error}") from None
