"""Kernels for NVIDIA GPUs: TVM writes CUDA C++, and nvcc compiles it when it is first needed."""

from __future__ import annotations

import math
import os
import re
import shutil
import struct
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import tvm
from tvm import tirx

from tirsched import ir
from tirsched.backend import nodes, reduction, toolchain, wide
from tirsched.backend.code import Code
from tirsched.backend.device import DeviceEmitter
from tirsched.backend.floats import Floats
from tirsched.backend.gpu import GpuBinary
from tirsched.backend.integers import Integers, Make
from tirsched.backend.nodes import Node
from tirsched.backend.signature import written_buffers
from tirsched.backend.values import NotVectorizable, Value, constant
from tirsched.errors import ToolchainError
from tirsched.target import Target

_FIRST_KERNEL = 'extern "C" __global__'
_ENVIRONMENT = threading.Lock()


class CudaCode(Code):
    def keep_number(self, node: Node, name: str) -> Node:
        return self.bind(node, name)  # TVM only prints it


class CudaIntegers(Integers):
    def modular(self, make: Make, x: Node, y: Node, dtype: str, lanes: int) -> Node:
        unsigned = nodes.vector_type(f"u{dtype}", lanes)
        result = make(tirx.Cast(unsigned, x), tirx.Cast(unsigned, y))
        return tirx.Cast(nodes.vector_type(dtype, lanes), result)


class CudaFloats(Floats):
    def storage(self, dtype: str) -> str:
        is_native = dtype == "bfloat16" and self.target.compute_capability >= 80
        return dtype if is_native else super().storage(dtype)

    def library_call(self, name: str, dtype: str, lanes: int, *args: Node) -> Node:
        if lanes > 1:
            raise NotVectorizable
        return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *args)

    def add(self, dtype: str, lanes: int, a: Node, b: Node) -> Node:
        return tirx.Add(a, b)  # nvcc fuses

    def literal(self, value: float, dtype: str, lanes: int = 1) -> Node:
        # TVM prints a float64 to fifteen decimal places, which turns 1e-20 into 0.
        if dtype == "float64" and math.isfinite(value) and not _is_short(value):
            (bits,) = struct.unpack("q", struct.pack("d", value))
            word = nodes.integer(bits, "int64")
            return nodes.splat(tirx.call_pure_extern(dtype, "__longlong_as_double", word), lanes)
        return super().literal(value, dtype, lanes)


class CudaEmitter(DeviceEmitter):
    code_type, integers_type, floats_type = CudaCode, CudaIntegers, CudaFloats

    def barrier(self, scope: str) -> Node:
        if scope == "block":
            return nodes.run("__syncthreads")
        return nodes.run("__syncwarp", self._present_lanes())

    def shuffle(self, word: Node, lane: Node) -> Node:
        return nodes.call("__shfl_sync", self._present_lanes(), word, lane, result="uint32")

    def _present_lanes(self) -> Node:
        """The mask of this warp's threads: the last warp of a block may be partial."""
        everyone, count = nodes.integer(2**32 - 1, "uint32"), reduction.thread_count(self.launch)
        if self.constant(ir.index_op("%", count, 32)) == 0:
            return everyone
        first = ir.index_op("-", reduction.thread_index(self.launch), self.lane)
        absent = ir.index_op("max", ir.index_op("-", ir.index_op("+", first, 32), count), 0)
        return tirx.RShift(everyone, self.evaluate(absent, exact=True).cast_node("uint32"))

    def unrolled_loop(self, loop: ir.For, start: Value, count: int) -> None:
        self.counted_loop(loop, start, constant(count), tirx.ForKind.UNROLLED)

    def vector_loop(self, loop: ir.For, start: Value, count: int) -> None:
        if count > wide.MOST_LANES:
            self.counted_loop(loop, start, constant(count))
        else:
            wide.WideLoop(self, loop, start, count).emit()


class CudaBinary(GpuBinary):
    driver_header = "cuda_driver.h"

    def __init__(self, program: ir.Program, target: Target, fast_math: bool) -> None:
        super().__init__(program, target, CudaEmitter)
        self._fast_math = fast_math
        self._source = self._generate()

    def _generate(self) -> str:
        if not self.kernels:
            return "// The program launches no kernel.\n"
        target = tvm.target.Target({"kind": "cuda", "arch": self.target.arch})
        with _source_only():
            source = nodes.generate(self.kernels, target).inspect_source("cuda")
        header, first, kernels = source.partition(_FIRST_KERNEL)
        kernels = re.sub(r"(tirsched_\w+)\(.*\)(?=;\n| \{\n)", self._signature, kernels)
        return "\n".join([header.strip(), "", *self.helpers, first + kernels])

    def _signature(self, match: re.Match[str]) -> str:
        """TVM makes all pointers `restrict` or none. Those that are only read always can be."""
        text, device = match[0], self.devices.get(match[1])
        if device is not None:
            written = written_buffers(device.launch)
            for parameter in device.parameters:
                if parameter.buffer is not None and parameter.buffer not in written:
                    text = re.sub(rf"\* (?={parameter.var.name}\b)", "* __restrict__ ", text)
        return text

    def source(self) -> str:
        return self._source

    def assembly(self) -> str:
        return self._compile("--ptx").decode()

    def image(self) -> bytes:
        return self._fat_binary

    @cached_property
    def _fat_binary(self) -> bytes:
        """Machine code for the architecture, and PTX for later ones."""
        return self._compile("--fatbin")

    def _compile(self, product: str) -> bytes:
        nvcc = toolchain.find_nvcc()
        options = ["--std=c++17", "--disable-warnings", *["--use_fast_math"] * self._fast_math]
        real, virtual = self.target.arch, self.target.arch.replace("sm_", "compute_")
        code = virtual if product == "--ptx" else f"[{real},{virtual}]"
        with tempfile.TemporaryDirectory(prefix="tirsched-") as name:
            folder = Path(name)
            (folder / "kernel.cu").write_text(self._source, encoding="utf-8")
            command = [product, f"--generate-code=arch={virtual},code={code}", *options]
            try:
                toolchain.run([nvcc, *command, "kernel.cu", "-o", "kernel.out"], folder)
            except ToolchainError:
                if shutil.which("gcc") and shutil.which("g++"):
                    raise
                raise ToolchainError(
                    "nvcc needs gcc and g++. Install them (apt install build-essential)"
                ) from None
            return (folder / "kernel.out").read_bytes()


def _is_short(value: float) -> bool:
    return float(f"{value:.15f}") == float(f"{value:.15e}") == value


@contextmanager
def _source_only() -> Iterator[None]:
    """Where there is a GPU, TVM would compile the source itself, with fast math."""
    name = "TVM_COMPILE_FORCE_FALLBACK"
    with _ENVIRONMENT:
        os.putenv(name, "1")
        try:
            yield
        finally:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)
