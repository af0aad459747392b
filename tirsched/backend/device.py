"""Emits one GPU kernel. A subclass for each vendor adds barriers and shuffles."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

import tvm
from tvm import tirx

from tirsched import ir
from tirsched.backend import layout, nodes, reduction
from tirsched.backend.emitter import Emitter
from tirsched.backend.floats import Floats
from tirsched.backend.integers import Integers, from_bool
from tirsched.backend.nodes import Node
from tirsched.backend.signature import written_buffers
from tirsched.backend.values import Value, constant
from tirsched.errors import ScheduleError
from tirsched.ir import dtypes

_DYNAMIC_POOL_ALIGNMENT = 1024
_KERNEL_CALLING_CONVENTION = 2


@dataclass(frozen=True)
class Parameter:
    """A kernel's parameter, and the host's expression for it. A pointer's dtype is None."""

    var: Node
    argument: Node
    dtype: str | None


class DeviceEmitter(Emitter):
    """What the kernel uses of the host's variables and buffers becomes its parameters."""

    def __init__(
        self, host: Emitter, launch: ir.Launch, floats: Floats, integers: Integers | None = None
    ) -> None:
        super().__init__(host.target, integers or Integers(), floats, host.helpers)
        self.host, self.launch = host, launch
        self.parameters: list[Parameter] = []
        self._prologue: list[Node] = []
        self._offsets, self._reduction_offset = _pool_offsets(launch)
        self.pool_bytes = self._reduction_offset + reduction.reduction_scratch_bytes(launch)
        if self.pool_bytes > self.target.max_shared_bytes:
            raise ScheduleError(
                f"a kernel needs {self.pool_bytes} bytes of shared memory, and {self.target} has "
                f"{self.target.max_shared_bytes}"
            )
        self._pool: Node = None

    def barrier(self, scope: str) -> Node:
        raise NotImplementedError

    def shuffle(self, word: Node, lane: Node) -> Node:
        """The uint32 `word` that another lane of the warp passes."""
        raise NotImplementedError

    @property
    def is_pool_dynamic(self) -> bool:
        asked = any(buffer.scope == "shared.dyn" for buffer in self._offsets)
        return asked or self.pool_bytes > self.target.max_static_shared_bytes

    @property
    def lane(self) -> ir.Expr:
        return ir.index_op("%", reduction.thread_index(self.launch), self.launch.warp_size)

    def kernel(self) -> Node:
        """The whole function. Afterwards, `parameters` is complete."""
        from tirsched.backend import instructions

        threads = [self._start_axis(axis) for axis in self.launch.axes]
        if self.pool_bytes:
            self._allocate_pool()
        body = self.body(instructions.unroll_fragment_loops(self.launch.body))
        body = nodes.sequence([*self._prologue, body])
        for thread, extent in reversed(threads):
            body = tirx.AttrStmt(thread, "thread_extent", extent, body)
        attributes = {
            "calling_conv": _KERNEL_CALLING_CONVENTION,
            "tirx.is_global_func": True,
            "tirx.kernel_launch_params": [axis.thread for axis in self.launch.axes],
            "tirx.noalias": not self._exchanges_through_global_memory(),
        }
        params = [parameter.var for parameter in self.parameters]
        return tirx.PrimFunc(params, body, tvm.ir.TupleType([])).with_attr(attributes)

    def _start_axis(self, axis: ir.LaunchAxis) -> tuple[Node, Node]:
        # The host launches nothing if an extent is below 1 or above the limit.
        extent = self.host.evaluate(axis.extent, exact=True)
        most = max(min(extent.high, self.target.max_extents[axis.thread]), 1)
        var = tirx.Var(axis.thread, "int32")
        self.variables[axis.var] = Value(var, "int32", 0, most - 1) if most > 1 else constant(0)
        node = nodes.integer(most)  # a bound is all that TVM needs, for `__launch_bounds__`
        if axis.thread in ir.THREAD_AXES and extent.constant is None:
            node = self.evaluate(axis.extent, exact=True).cast_node("int32")
        domain = tvm.ir.Range.from_min_extent(nodes.integer(0), node)
        return tirx.IterVar(domain, var, tirx.IterVar.ThreadIndex, axis.thread), node

    def _exchanges_through_global_memory(self) -> bool:
        """A compiler may move an access through a `restrict` pointer across a barrier."""
        stmts = list(ir.walk(*self.launch.body))
        if not any(isinstance(stmt, ir.Barrier) for stmt in stmts):
            return False
        read = {load.buffer for stmt in stmts for load in ir.loads(*ir.expressions(stmt))}
        for stmt in stmts:
            if isinstance(stmt, ir.IntrinsicCall):
                read.update({tile.buffer for tile in stmt.tiles} - written_buffers(stmt))
        return any(
            buffer in self.host.buffers for buffer in read & written_buffers(*self.launch.body)
        )

    def variable(self, var: ir.Var) -> Value:
        if var not in self.variables:
            self.variables[var] = self._receive(var.name, self.host.variable(var))
        return self.variables[var]

    def _receive(self, name: str, value: Value) -> Value:
        if value.constant is not None:
            return value
        # Only 32 and 64 bits are passed, which every language lays out alike.
        sent = from_bool(value)
        if dtypes.is_float(value.dtype) and dtypes.bits(value.dtype) < 32:
            sent = self.host.convert(value, "float32")
        var = tirx.Var(self.names.variable(name), sent.dtype)
        self.parameters.append(Parameter(var, sent.node, sent.dtype))
        received = replace(sent, node=var)
        return received if sent.dtype == value.dtype else self.convert(received, value.dtype)

    def buffer(self, buffer: ir.Buffer) -> Node:
        if buffer not in self.buffers:
            argument = tirx.buffer_data(self.host.buffer(buffer))
            node = self.new_buffer(buffer, "global")
            pointer = tirx.Var(self.names.buffer(buffer.name), tirx.buffer_data_pointer_type(node))
            self.parameters.append(Parameter(pointer, argument, None))
            self._prologue.append(tirx.DeclBuffer(node, data=pointer))
        return self.buffers[buffer]

    def placed_statement(self, stmt: ir.Stmt) -> list[Node]:
        match stmt:
            case ir.Barrier():
                return [self.barrier(stmt.scope)]
            case ir.ThreadReduce():
                return self._reduce(stmt)
            case ir.Allocate() if stmt.buffer.is_shared:
                return [self._in_pool(stmt.buffer, self._offsets[stmt.buffer])]
            case ir.Allocate() if stmt.buffer.is_fragment:
                from tirsched.backend import instructions

                calls = [
                    call
                    for call in ir.walk(*self.launch.body)
                    if isinstance(call, ir.IntrinsicCall)
                    and any(tile.buffer is stmt.buffer for tile in call.tiles)
                ]
                return list(instructions.allocate_fragment(self, stmt, calls))
            case ir.Allocate():
                return self.declare(stmt.buffer)
        return super().placed_statement(stmt)

    def _allocate_pool(self) -> None:
        alignment = max([reduction.SCRATCH_ALIGNMENT, *map(layout.alignment, self._offsets)])
        scope = "shared.dyn" if self.is_pool_dynamic else "shared"
        if self.is_pool_dynamic:
            alignment = _DYNAMIC_POOL_ALIGNMENT
        name = self.names.buffer("shared_memory")
        self._pool = nodes.flat_buffer(name, "uint8", self.pool_bytes, scope, alignment)
        self._prologue.append(tirx.AllocBuffer(self._pool))

    def _in_pool(self, buffer: ir.Buffer, offset: int) -> Node:
        node = self.new_buffer(buffer, self._pool.scope(), layout.constant_cells(buffer) or 1)
        return nodes.view(
            node, tirx.address_of(tirx.BufferLoad(self._pool, [nodes.integer(offset)]))
        )

    def _reduce(self, stmt: ir.ThreadReduce) -> list[Node]:
        plan = reduction.Reduction(self.launch, stmt)
        scratch = ir.Buffer("partials", (ir.integer(plan.slots),), stmt.result.dtype, "shared")
        view = [self._in_pool(scratch, self._reduction_offset)] if plan.slots else []
        return [*view, self.body(plan.expand(scratch))]

    def function(self, name: str, args: list[Value], dtype: str, exact: bool) -> Value:
        if name != reduction.SHUFFLE:
            return super().function(name, args, dtype, exact)
        stored, bits = self.storage(dtype), f"uint{dtypes.bits(dtype)}"
        lane = args[1].cast_node("int32")

        def exchange(whole: Node) -> Node:
            words = []
            for shift in range(0, dtypes.bits(dtype), 32):
                amount = nodes.integer(shift, bits)
                part = tirx.Cast("uint32", tirx.RShift(whole, amount) if shift else whole)
                moved = tirx.Cast(bits, self.shuffle(part, lane))
                words.append(tirx.LShift(moved, amount) if shift else moved)
            return reduce(tirx.BitwiseOr, words)

        node = nodes.shared(tirx.reinterpret(bits, self.to_memory(args[0], dtype)), exchange)
        return self.from_memory(tirx.reinterpret(stored, node), dtype)


def _pool_offsets(launch: ir.Launch) -> tuple[dict[ir.Buffer, int], int]:
    """Where each shared buffer starts, and where they end. One without an offset goes last."""
    shared = [s for s in ir.walk(*launch.body) if isinstance(s, ir.Allocate) and s.buffer.is_shared]
    offsets, end = {}, 0
    for stmt in sorted(shared, key=lambda stmt: stmt.pool_offset is None):
        buffer, offset = stmt.buffer, stmt.pool_offset
        cells, alignment = layout.constant_cells(buffer), layout.alignment(buffer)
        if cells is None:
            raise ScheduleError(f"{buffer.name} is in shared memory, so needs a fixed size")
        offsets[buffer] = layout.round_up(end, alignment) if offset is None else offset
        if offsets[buffer] % alignment:
            raise ValueError(f"the offset of {buffer.name} is not a multiple of {alignment} bytes")
        end = max(end, offsets[buffer] + cells * dtypes.itemsize(buffer.dtype))
    return offsets, layout.round_up(end, reduction.SCRATCH_ALIGNMENT)
