"""The host's side of a GPU kernel: scratch, launches, and the library that holds them.

A vendor supplies a `DeviceEmitter`, a `GpuBinary` that compiles its kernels to an image, and a
header in `runtime/` that binds `gpu.c` to its driver.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tirsched import ir
from tirsched.backend import nodes, toolchain
from tirsched.backend.arguments import Arguments, Tensor
from tirsched.backend.device import DeviceEmitter
from tirsched.backend.emitter import Emitter
from tirsched.backend.host import HostEmitter
from tirsched.backend.names import identifier
from tirsched.backend.nodes import Node
from tirsched.backend.values import Value, constant
from tirsched.ir import dtypes
from tirsched.target import Target

_LAUNCH_AXES = (*ir.BLOCK_AXES, *ir.THREAD_AXES)
MakeDevice = Callable[[Emitter, ir.Launch], DeviceEmitter]


class GpuHostEmitter(HostEmitter):
    def __init__(self, program: ir.Program, target: Target, make_device: MakeDevice) -> None:
        super().__init__(program, target)
        self._make_device = make_device
        self.kernels: dict[str, Node] = {}
        self.dynamic_shared_bytes: dict[str, int] = {}

    def run(self, arguments: Arguments) -> list[Node]:
        before, after = [nodes.run("tirsched_begin", arguments.device.cast_node("int32"))], []
        for tensor in arguments.tensors:
            acquire, give_back = self._on_device(tensor)
            before += acquire
            after.append(give_back)
        body = self.body(self.program.body)
        return [*before, body, *after, nodes.propagate(nodes.call("tirsched_end"))]

    def _on_device(self, tensor: Tensor) -> tuple[list[Node], Node]:
        data = self.pointer(tensor.address)
        size = self.evaluate(tensor.byte_count).cast_node("int64")
        is_on_host = self.evaluate(tensor.is_on_host).cast_node("int32")
        code, pointer = self._obtain(tensor.buffer, "tirsched_acquire", data, size, is_on_host)
        is_written = nodes.integer(int(tensor.is_written))
        return code, nodes.run("tirsched_return", data, pointer, size, is_on_host, is_written)

    def _obtain(self, buffer: ir.Buffer, function: str, *args: Node) -> tuple[list[Node], Node]:
        pointer = tirx.Var(self.names.variable("memory"), nodes.pointer_type())
        binding = tirx.Bind(pointer, nodes.call(function, *args, result=nodes.pointer_type()))
        return [binding, *self.place(buffer, pointer)], pointer

    def body(self, body: ir.Body) -> Node:
        code, releases = [], []
        for stmt in body:
            if isinstance(stmt, ir.Allocate):
                size = self.byte_count(stmt.buffer)
                obtained, pointer = self._obtain(stmt.buffer, "tirsched_allocate", size)
                code += obtained
                releases.append(nodes.run("tirsched_release", pointer))
            else:
                code += self.statement(stmt)
        return nodes.sequence([*code, *reversed(releases)])

    def statement(self, stmt: ir.Stmt) -> list[Node]:
        if isinstance(stmt, ir.Store | ir.IntrinsicCall):
            raise ValueError(f"in a GPU program, a {type(stmt).__name__} must be inside a Launch")
        return super().statement(stmt)

    def read(self, buffer: ir.Buffer, offset: Value) -> Value:
        """The host waits for the device, and fetches the cell."""
        cell = tirx.address_of(tirx.BufferLoad(self.buffer(buffer), [offset.node]))
        size = dtypes.itemsize(buffer.dtype)
        word = nodes.call("tirsched_peek", cell, nodes.integer(size), result="uint64")
        bits = tirx.reinterpret(self.storage(buffer.dtype), tirx.Cast(f"uint{8 * size}", word))
        return self.from_memory(bits, buffer.dtype)

    def unrolled_loop(self, loop: ir.For, start: Value, count: int) -> list[Node]:
        return [self.counted_loop(loop, start, constant(count))]  # not a kernel for each iteration

    vector_loop = unrolled_loop

    def placed_statement(self, stmt: ir.Stmt) -> list[Node]:
        if not isinstance(stmt, ir.Launch):
            return super().placed_statement(stmt)
        extents = dict.fromkeys(_LAUNCH_AXES, constant(1))
        extents |= {axis.thread: self.evaluate(axis.extent, exact=True) for axis in stmt.axes}
        if any(extent.high < 1 for extent in extents.values()):
            return []
        number = len(self.kernels)
        name = f"tirsched_{identifier(self.program.name)}_{number}"
        device = self._make_device(self, stmt)
        self.kernels[name] = device.kernel()
        self.dynamic_shared_bytes[name] = device.pool_bytes if device.is_pool_dynamic else 0

        code: list[Node] = []
        cells = [
            self._array(code, p.dtype or "uint64", [p.argument if p.dtype else _bits(p.argument)])
            for p in device.parameters
        ]
        shape = self._array(
            code, "int64", [extent.cast_node("int64") for extent in extents.values()]
        )
        args = self._array(code, "uint64", list(map(_bits, cells)))
        return [*code, nodes.run("tirsched_launch", nodes.integer(number), shape, args)]

    def _array(self, code: list[Node], dtype: str, items: list[Node]) -> Node:
        """Adds to `code` what puts the items on the stack, and gives their address."""
        array = nodes.flat_buffer(self.names.buffer("launch"), dtype, len(items) or 1, "local", 8)
        code.append(tirx.AllocBuffer(array))
        code += [tirx.BufferStore(array, item, [nodes.integer(n)]) for n, item in enumerate(items)]
        return tirx.reinterpret(nodes.pointer_type(), tirx.address_of(array))


def _bits(pointer: Node) -> Node:
    return tirx.reinterpret("uint64", pointer)


class GpuBinary:
    """A call in this process goes through the very library that `export` writes."""

    driver_header: str  # a file in `runtime/`

    def __init__(self, program: ir.Program, target: Target, make_device: MakeDevice) -> None:
        self.target = target
        emitter = GpuHostEmitter(program, target, make_device)
        self._host_functions = emitter.functions()
        self._dynamic_shared_bytes = emitter.dynamic_shared_bytes
        self.kernels, self.helpers = emitter.kernels, list(emitter.helpers)

    def image(self) -> bytes:
        """What the driver loads."""
        raise NotImplementedError

    def load(self, name: str) -> Callable[..., None]:
        return self._library[name]

    @cached_property
    def _library(self) -> Any:
        return toolchain.load(self.link)

    def link(self, folder: Path) -> Path:
        (folder / "image.bin").write_bytes(self.image())
        (folder / "kernels.h").write_text(self._kernel_table())
        shutil.copy(toolchain.RUNTIME / self.driver_header, folder / "driver.h")
        host = nodes.generate(self._host_functions, tvm.target.Target({"kind": "llvm"}))
        host.write_to_file(str(folder / "host.o"))
        return toolchain.link(folder, [folder / "host.o", toolchain.RUNTIME / "gpu.c"], ["-I."])

    def _kernel_table(self) -> str:
        rows = "".join(
            f'{{"{name}", {size}}}, ' for name, size in self._dynamic_shared_bytes.items()
        )
        limits = ", ".join(str(self.target.max_extents[axis]) for axis in _LAUNCH_AXES)
        return (
            f'#define ARCH "{identifier(self.target.arch)}"\n'
            '#define IMAGE_FILE "image.bin"\n'
            f"enum {{ KERNEL_COUNT = {len(self.kernels)} }};\n"
            f"enum {{ MOST_THREADS = {self.target.max_threads_per_block} }};\n"
            f"static const Kernel kernels[] = {{{rows}{{0, 0}}}};\n"
            f"static const int64_t most_extents[] = {{{limits}}};\n"
        )
