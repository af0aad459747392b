"""A ring is two mbarriers for each slot: one opens when it is full, and one when it is empty."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tirsched import ir
from tirsched.codegen.nodes import Node
from tirsched.codegen.nvidia import ptx
from tirsched.hardware.synchronisation import EXPECT_BYTES, HANDOFFS, INITIALISE, Ptx
from tirsched.hardware.thread_axes import thread_count
from tirsched.ir import index_op

if TYPE_CHECKING:
    from tirsched.codegen.nvidia.emitter import CudaEmitter

_FULL, _EMPTY = ir.integer(0), ir.integer(1)


class RingBarriers:
    def __init__(self, emitter: CudaEmitter, ring: ir.Ring) -> None:
        self._emitter, self._slots = emitter, ring.slots
        shape = ir.integer(2), ir.integer(ring.slots)
        self.buffer = ir.Buffer(f"{ring.name}_barriers", shape, "uint64", "shared")

    def initialise(self) -> None:
        """For one thread. The producer arrives at a full barrier, and each warp at an empty one."""
        threads = thread_count(self._emitter.launch)
        warps = index_op("//", index_op("+", threads, 31), 32)
        for slot in map(ir.integer, range(self._slots)):
            for which, arrivals in ((_FULL, ir.integer(1)), (_EMPTY, warps)):
                self._run(INITIALISE, which, slot, arrivals)

    def full(self, number: ir.Expr) -> Node:
        return self._address(_FULL, number)

    def expect(self, number: ir.Expr, size: int) -> None:
        """Keeps an item from being full until that many more bytes have come."""
        self._run(EXPECT_BYTES, _FULL, number, ir.integer(size))

    def hand_off(self, action: str, number: ir.Expr) -> None:
        emitter, lap = self._emitter, index_op("&", index_op("//", number, self._slots), 1)
        if action == "acquire":  # a new barrier counts the lap before its first as complete
            self._run(HANDOFFS[action], _EMPTY, number, index_op("^", lap, 1))
        elif action == "publish":
            self._run(HANDOFFS[action], _FULL, number, ir.integer(1))
        elif action == "receive":
            self._run(HANDOFFS[action], _FULL, number, lap)
        else:  # each warp gathers, and its first lane arrives for all
            emitter.converge()
            is_first = index_op("==", emitter.lane(32), 0)
            self._run(HANDOFFS[action], _EMPTY, number, is_first)

    def _address(self, which: ir.Expr, number: ir.Expr) -> Node:
        return self._emitter.address(self.buffer, (which, index_op("%", number, self._slots)))

    def _run(self, record: Ptx, which: ir.Expr, number: ir.Expr, value: ir.Expr) -> None:
        word = self._emitter.evaluate(value).cast_node("uint32")
        ptx.emit(self._emitter, record, self._address(which, number), word)
