"""A ring is two mbarriers for each slot: one opens when it is full, and one when it is empty."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tirsched import ir
from tirsched.codegen.nodes import Node
from tirsched.codegen.nvidia import ptx
from tirsched.hardware.thread_axes import thread_count
from tirsched.ir import index_op

if TYPE_CHECKING:
    from tirsched.codegen.nvidia.emitter import CudaEmitter

_FULL, _EMPTY = ir.integer(0), ir.integer(1)
_BARRIER = "void* barrier, unsigned value", '"r"(tirsched_shared(barrier)), "r"(value)'
_WAIT = (
    "{ .reg .pred open; RETRY: mbarrier.try_wait.parity.shared::cta.b64 open, [%0], %1; "
    "@!open bra RETRY; }"
)
_ARRIVE_IF = (
    "{ .reg .pred arrives; setp.ne.u32 arrives, %1, 0; "
    "@arrives mbarrier.arrive.shared::cta.b64 _, [%0]; }"
)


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
                instruction = "mbarrier.init.shared::cta.b64 [%0], %1;"
                self._run("barrier_init", instruction, which, slot, arrivals)

    def full(self, number: ir.Expr) -> Node:
        return self._address(_FULL, number)

    def expect(self, number: ir.Expr, size: int) -> None:
        """Keeps an item from being full until that many more bytes have come."""
        instruction = "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;"
        self._run("expect_bytes", instruction, _FULL, number, ir.integer(size))

    def hand_off(self, action: str, number: ir.Expr) -> None:
        emitter, lap = self._emitter, index_op("&", index_op("//", number, self._slots), 1)
        if action == "acquire":  # a new barrier counts the lap before its first as complete
            self._run("barrier_wait", _WAIT, _EMPTY, number, index_op("^", lap, 1))
        elif action == "publish":
            self._run("arrive_if", _ARRIVE_IF, _FULL, number, ir.integer(1))
        elif action == "receive":
            self._run("barrier_wait", _WAIT, _FULL, number, lap)
        else:
            emitter.converge()
            is_first = index_op("==", emitter.lane(32), 0)
            self._run("arrive_if", _ARRIVE_IF, _EMPTY, number, is_first)

    def _address(self, which: ir.Expr, number: ir.Expr) -> Node:
        return self._emitter.address(self.buffer, (which, index_op("%", number, self._slots)))

    def _run(
        self, name: str, instruction: str, which: ir.Expr, number: ir.Expr, value: ir.Expr
    ) -> None:
        word = self._emitter.evaluate(value).cast_node("uint32")
        ptx.run(self._emitter, name, instruction, *_BARRIER, self._address(which, number), word)
