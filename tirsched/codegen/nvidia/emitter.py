"""The statements that are CUDA's own: barriers, queues, hand-offs and the roles of threads."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

from tvm import tirx

from tirsched import ir
from tirsched.codegen import nodes
from tirsched.codegen.device import DeviceEmitter
from tirsched.codegen.emitter import Emitter
from tirsched.codegen.nodes import Node
from tirsched.codegen.nvidia import async_stores, ptx, roles, warpgroup, wide
from tirsched.codegen.nvidia.copy_engine import CopyEngine
from tirsched.codegen.nvidia.numbers import CudaCode, CudaFloats, CudaIntegers
from tirsched.codegen.nvidia.rings import RingBarriers
from tirsched.codegen.values import Value, constant
from tirsched.errors import ScheduleError
from tirsched.hardware.thread_axes import thread_count, thread_index
from tirsched.ir import index_op, layout

# For each queue, the instructions that close a group and that wait.
_QUEUES = {
    "copy": ("cp.async.commit_group", "cp.async.wait_group"),
    "mma": ("wgmma.commit_group.sync.aligned", "wgmma.wait_group.sync.aligned"),
    "store": ("cp.async.bulk.commit_group", "cp.async.bulk.wait_group.read"),
}


class CudaEmitter(DeviceEmitter):
    code_type, integers_type, floats_type = CudaCode, CudaIntegers, CudaFloats

    def __init__(self, host: Emitter, launch: ir.Launch) -> None:
        super().__init__(host, launch)
        self.rings = {ring: RingBarriers(self, ring) for ring in self.shared.rings}
        if self.rings and self.target.compute_capability < 90:
            raise ScheduleError(f"a producer's ring needs sm_90 or later, not {self.target}")
        self._engine = CopyEngine(self)
        self._bulk_copies = [s for s in ir.walk(*launch.body) if isinstance(s, ir.BulkCopy)]
        self._accumulators = warpgroup.fragments_of(warpgroup.asynchronous_calls(launch))
        self._in_scope: list[ir.Buffer] = []  # of those
        self._is_fenced = False
        self._physical = thread_index(launch)
        if launch.specialized:
            self._add_producer()

    def _add_producer(self) -> None:
        """The thread block becomes one row: the producer's warpgroup, and then the consumers."""
        count = ir.constant_value(thread_count(self.launch))
        most = self.target.max_threads_per_block - roles.WARPGROUP
        if count is None or count > most:
            raise ScheduleError(
                f"a kernel with a producer warp needs a fixed number of other threads, up to {most}"
            )
        self._consumers, self._physical = count, ir.Var("thread")
        row = ir.LaunchAxis(self._physical, "threadIdx.x", ir.integer(count + roles.WARPGROUP))
        self.axes = (*(axis for axis in self.axes if axis.thread in ir.BLOCK_AXES), row)

    def whole_body(self, body: ir.Body) -> Node:
        with self.code.scope() as code:
            for ring, barriers in self.rings.items():
                self.place_in_pool(barriers.buffer, self.shared.rings[ring])
            with self.code.scope() as work:
                if self.launch.specialized:
                    self._both_roles(body)
                else:
                    self._consume(body)
            if self.rings:
                self._when(index_op("==", self._physical, 0), self._prepare)
                self.code.add(nodes.run("__syncthreads"))
        return nodes.sequence([*code, *work])

    def _prepare(self) -> None:
        self._engine.prefetch()
        for barriers in self.rings.values():
            barriers.initialise()
        ptx.run(self, "barriers_fence", "fence.mbarrier_init.release.cluster;")
        self._proxy_fence()

    def _when(
        self, test: ir.Expr, then: Callable[[], None], otherwise: Callable[[], None] | None = None
    ) -> None:
        condition, branches = self.evaluate(test), []
        for emit in (then, otherwise):
            with self.code.scope() as code:
                if emit:
                    emit()
            branches.append(nodes.sequence(code) if emit else None)
        self.code.add(tirx.IfThenElse(condition.node, *branches))

    def _both_roles(self, body: ir.Body) -> None:
        shares = self.target.arch == "sm_90a" and roles.register_shares(
            self.launch, self._consumers
        )

        def produce() -> None:
            if shares:
                self._set_registers("dec", shares[0])
            self.statement(ir.If(index_op("==", self._physical, 0), roles.producers_part(body)))

        def consume() -> None:
            if shares:
                self._set_registers("inc", shares[1])
            self._number_consumers()
            self._consume(roles.consumers_part(body))

        self._when(index_op("<", self._physical, roles.WARPGROUP), produce, consume)

    def _set_registers(self, direction: str, count: int) -> None:
        instruction = f"setmaxnreg.{direction}.sync.aligned.u32 {count};"
        ptx.run(self, f"{direction}_registers_to_{count}", instruction)

    def _number_consumers(self) -> None:
        # The mask changes nothing, but tells nvcc that the number is not negative.
        number = index_op("&", index_op("-", self._physical, roles.WARPGROUP), 1023)
        rest = replace(self.evaluate(number), high=self._consumers - 1)
        for axis in sorted(self.launch.axes, key=lambda axis: axis.thread):
            if axis.thread in ir.THREAD_AXES:
                extent = self.evaluate(axis.extent)
                self.note_bounds(axis.var, axis.extent)
                own, rest = (self.integers.apply(op, rest, extent) for op in ("%", "//"))
                self.variables[axis.var] = self.named(axis.var.name, own)

    def _consume(self, body: ir.Body) -> None:
        self.code.add(self.body(body))
        if any(copy.ring is None for copy in self._bulk_copies):
            instructions = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
            ptx.run(self, "finish_stores", instructions)

    def statements(self, body: ir.Body) -> None:
        """One fence serves a run of asynchronous calls, with the loops around them."""
        if self._is_fenced or not self._accumulators:
            super().statements(body)
            return
        outer = list(self._in_scope)
        for only_issues, group in itertools.groupby(body, warpgroup.only_issues):
            run = tuple(group)
            if only_issues and (calls := warpgroup.asynchronous_calls(*run)):
                warpgroup.fence(self, warpgroup.fragments_of(calls))
                self._is_fenced = True
            super().statements(run)
            self._is_fenced = False
        self._in_scope = outer

    def placed_statement(self, stmt: ir.Stmt) -> None:
        match stmt:
            case ir.Barrier() if self._accumulators or self._bulk_copies:
                self._proxy_fence()
                super().placed_statement(stmt)
            case ir.Allocate() if stmt.buffer in self._accumulators:
                self._in_scope.append(stmt.buffer)
                super().placed_statement(stmt)
            case ir.Handoff():
                if stmt.action == "release" and self._threads_touch(stmt.ring):
                    self._proxy_fence()  # their loads must be over before TMA refills the slot
                self.rings[stmt.ring].hand_off(stmt.action, stmt.number)
            case ir.BulkCopy():
                self._engine.copy(stmt)
            case ir.Producer():
                self.statement(ir.If(index_op("==", self._physical, 0), stmt.body))
                self.converge()
            case _:
                super().placed_statement(stmt)

    def _threads_touch(self, ring: ir.Ring) -> bool:
        slots = {copy.tiles[1].buffer for copy in self._bulk_copies if copy.ring is ring}
        return not slots.isdisjoint(_touched_by_threads(self.launch))

    def _proxy_fence(self) -> None:
        """Orders this thread's accesses with those of the copy engine and of wgmma."""
        tiles = (tile for copy in self._bulk_copies for tile in copy.tiles)
        by_engine = {tile.buffer for tile in tiles if not tile.buffer.is_shared}
        if by_engine.isdisjoint(_touched_by_threads(self.launch)):
            ptx.run(self, "shared_proxy_fence", "fence.proxy.async.shared::cta;")
        else:
            ptx.run(self, "proxy_fence", "fence.proxy.async;")

    def queue_step(self, stmt: ir.Commit | ir.Wait) -> None:
        has_queue = {
            "copy": self.target.compute_capability >= 80,
            "mma": self.target.arch == "sm_90a",
            "store": self.target.compute_capability >= 90,
        }
        if not has_queue[stmt.queue]:
            return
        commit, wait = _QUEUES[stmt.queue]
        if isinstance(stmt, ir.Commit):
            ptx.run(self, f"{stmt.queue}_commit", f"{commit};")
            return
        ptx.run(self, f"{stmt.queue}_wait_{stmt.pending}", f"{wait} {stmt.pending};")
        if stmt.queue == "mma":
            warpgroup.pin(self, self._in_scope)

    def store(self, store: ir.Store) -> None:
        fetch = async_stores.as_fetch(self, store)
        if fetch and fetch.can_move(1) and self.integers.width == 1:
            fetch.emit(self, 1)
        else:
            super().store(store)

    def barrier(self, scope: str) -> Node:
        if scope == "warp":
            return nodes.run("__syncwarp", self._present_lanes())
        if not self.launch.specialized:
            return nodes.run("__syncthreads")
        count = layout.round_up(self._consumers, 32)
        with self.code.scope() as code:
            ptx.run(self, f"barrier_of_{count}", f"bar.sync 1, {count};")
        return nodes.sequence(code)

    def converge(self) -> None:
        self.code.add(self.barrier("warp"))

    def shuffle(self, word: Node, lane: Node) -> Node:
        return nodes.call("__shfl_sync", self._present_lanes(), word, lane, result="uint32")

    def _present_lanes(self) -> Node:
        """The mask of this warp's threads: the last warp of a block may be partial."""
        everyone, count = nodes.integer(2**32 - 1, "uint32"), thread_count(self.launch)
        if self.constant(index_op("%", count, 32)) == 0:
            return everyone
        first = index_op("-", thread_index(self.launch), self.lane(32))
        absent = index_op("max", index_op("-", index_op("+", first, 32), count), 0)
        return tirx.RShift(everyone, self.evaluate(absent).cast_node("uint32"))

    def loop_annotations(self, loop: ir.For) -> dict[str, bool]:
        """Copies of a pipeline's steps gain nothing, unless they keep an array in registers."""
        inside = list(ir.walk(*loop.body))
        if not any(isinstance(stmt, ir.Commit | ir.Wait | ir.Handoff) for stmt in inside):
            return {}
        accesses = [ir.Load(s.buffer, s.indices) for s in inside if isinstance(s, ir.Store)]
        accesses += ir.loads(*(expr for stmt in inside for expr in ir.expressions(stmt)))
        indices = (
            x for access in accesses if access.buffer.scope == "local" for x in access.indices
        )
        return {} if loop.var in ir.variables(*indices) else {"disable_unroll": True}

    def unrolled_loop(self, loop: ir.For, start: Value, count: int) -> None:
        self.counted_loop(loop, start, constant(count), tirx.ForKind.UNROLLED)

    def vector_loop(self, loop: ir.For, start: Value, count: int) -> None:
        if count > wide.MOST_LANES:
            self.counted_loop(loop, start, constant(count))
        else:
            wide.WideLoop(self, loop, start, count).emit()


def _touched_by_threads(launch: ir.Launch) -> set[ir.Buffer]:
    issued = warpgroup.asynchronous_calls(launch)
    own = (s for s in ir.walk(launch) if s not in issued and not isinstance(s, ir.BulkCopy))
    return {buffer for stmt in own for buffer in ir.own_buffers(stmt)}
