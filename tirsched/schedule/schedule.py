"""The steps, with TVM's names and parameters. Each hands a rewrite to the checker."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tirsched import ir
from tirsched.errors import ScheduleError
from tirsched.primitives import (
    annotating,
    blocks,
    caching,
    edit,
    inlining,
    placement,
    reductions,
    storage,
)
from tirsched.primitives import loops as nests
from tirsched.primitives.edit import Proposals
from tirsched.primitives.index_maps import IndexMap
from tirsched.primitives.padding import pad_einsum
from tirsched.schedule import advice
from tirsched.schedule.base import ScheduleBase, handles, integer, listed, step
from tirsched.schedule.handles import ROOT, BlockHandle, LoopHandle

if TYPE_CHECKING:
    from tirsched.tiles import Tiles

Block = BlockHandle | str
_REQUIRED = object()  # the default of an option that the trace always shows


class Schedule(ScheduleBase):
    """Rewrites a program step by step. A step is proved to keep the result, or is refused with a
    `ScheduleError` and changes nothing.
    """

    def get_block(self, name: str, func_name: str | None = None) -> BlockHandle:
        """The block with this name."""
        if not isinstance(name, str):
            raise ScheduleError(f"a block's name is a string, not {name!r}")
        return self._look_up(step("get_block", name), self._block_handle(name))

    get_sblock = get_block

    def get_loops(self, block: Block) -> list[LoopHandle]:
        """The loops around a block, outermost first, as far as the block that holds it."""
        handle = self._block_handle(block)
        found = [] if handle == ROOT else edit.loops_around(self._state.locate(handle))
        return self._look_up(step("get_loops", block), handles(found))

    def get_child_blocks(self, block_or_loop: Block | LoopHandle) -> list[BlockHandle]:
        """The outermost blocks inside a block or a loop."""
        handle = self._handle(block_or_loop)
        body = self.program.body if handle == ROOT else ir.children(self._state.locate(handle)[-1])
        return self._look_up(
            step("get_child_blocks", block_or_loop), handles(edit.child_blocks(body))
        )

    def split(
        self,
        loop: LoopHandle,
        factors: Sequence[int | None],
        preserve_unit_iters: bool = True,
        disable_predication: bool = False,
    ) -> list[LoopHandle]:
        """Replaces a loop by nested loops of these extents. One may be None, to be inferred."""
        sizes = [f if f is None else integer(f, "a factor") for f in listed(factors, "factors")]
        unguarded = (disable_predication, False)
        return self._rewrite(
            step("split", loop, factors=(sizes, _REQUIRED), disable_predication=unguarded),
            partial(nests.split, self.program, self._loop(loop), sizes, disable_predication),
        )

    def fuse(self, *loops: LoopHandle, preserve_unit_iters: bool = True) -> LoopHandle:
        """Replaces adjacent loops by one."""
        nodes = [self._loop(loop) for loop in loops]
        return self._rewrite(step("fuse", *loops), partial(nests.fuse, self.program, nodes))

    def reorder(self, *ordered_loops: LoopHandle) -> None:
        """Nests these loops in this order. Those between them stay where they are."""
        nodes = [self._loop(loop) for loop in ordered_loops]
        self._rewrite(
            step("reorder", *ordered_loops),
            partial(nests.reorder, self.program, nodes),
            lambda fault: advice.for_loop(self.program, nodes[-1], None, fault),
        )

    def add_unit_loop(self, block_or_loop: Block | LoopHandle) -> LoopHandle:
        """Puts a loop of one iteration around a block or a loop."""
        rewrite = partial(nests.add_unit_loop, self.program, self._stmt(block_or_loop))
        return self._rewrite(step("add_unit_loop", block_or_loop), rewrite)

    def parallel(self, loop: LoopHandle) -> None:
        """Runs a loop's iterations on CPU threads."""
        self._mark("parallel", loop, "parallel")

    def vectorize(self, loop: LoopHandle) -> None:
        """Runs a loop's iterations in the lanes of vector instructions."""
        self._mark("vectorize", loop, "vectorized")

    def unroll(self, loop: LoopHandle) -> None:
        """Writes out a loop's iterations."""
        self._mark("unroll", loop, "unrolled")

    def _mark(self, name: str, loop: LoopHandle, kind: ir.LoopKind) -> None:
        node = self._loop(loop)
        self._rewrite(
            step(name, loop),
            partial(nests.mark, self.program, node, kind),
            partial(advice.for_loop, self.program, node, None),
        )

    def bind(self, loop: LoopHandle, thread_axis: str) -> None:
        """Spreads a loop over a GPU axis, such as "blockIdx.x", "threadIdx.y" or "vthread.x"."""
        node = self._loop(loop)
        self._rewrite(
            step("bind", loop, thread_axis),
            partial(nests.bind, self.program, node, thread_axis),
            partial(advice.for_loop, self.program, node, thread_axis),
        )

    def compute_at(
        self, block: Block, loop: LoopHandle, preserve_unit_loops: bool = False, index: int = -1
    ) -> None:
        """Moves a producer into a loop, to compute in each iteration what that one reads."""
        self._move(placement.compute_at, block, loop, preserve_unit_loops, index)

    def reverse_compute_at(
        self, block: Block, loop: LoopHandle, preserve_unit_loops: bool = False, index: int = -1
    ) -> None:
        """Moves a consumer into a loop, to use in each iteration what that one wrote."""
        self._move(placement.reverse_compute_at, block, loop, preserve_unit_loops, index)

    def _move(
        self, move: Callable[..., Proposals], block: Block, loop: LoopHandle, keep: bool, index: int
    ) -> None:
        moved, target, index = self._block(block), self._loop(loop), integer(index, "index")

        def rewrite(at: ir.For) -> Proposals:
            return move(self.program, moved, at, bool(keep), index)

        name = move.__name__
        self._rewrite(
            step(name, block, loop, preserve_unit_loops=(bool(keep), False), index=(index, -1)),
            partial(rewrite, target),
            lambda _: advice.for_place(self.program, name, moved, target, rewrite),
        )

    def compute_inline(self, block: Block) -> None:
        """Replaces the reads of a block's result by its expression."""
        rewrite = partial(inlining.compute_inline, self.program, self._block(block))
        self._rewrite(step("compute_inline", block), rewrite)

    def reverse_compute_inline(self, block: Block) -> None:
        """Folds a block into its producer."""
        rewrite = partial(inlining.reverse_compute_inline, self.program, self._block(block))
        self._rewrite(step("reverse_compute_inline", block), rewrite)

    def cache_read(
        self,
        block: Block,
        read_buffer_index: int | str,
        storage_scope: str,
        consumer_blocks: Sequence[Block] | None = None,
    ) -> BlockHandle:
        """Has a block, and any `consumer_blocks`, read a copy of a buffer. Returns the copying."""
        return self._cache("read", block, read_buffer_index, storage_scope, consumer_blocks)

    def cache_write(
        self,
        block: Block,
        write_buffer_index: int | str,
        storage_scope: str,
        consumer_blocks: Sequence[Block] | None = None,
    ) -> BlockHandle:
        """Has a block write a new buffer, which any `consumer_blocks` read. Returns the copying."""
        return self._cache("write", block, write_buffer_index, storage_scope, consumer_blocks)

    def _cache(
        self, kind: str, block: Block, which: int | str, scope: str, others: Sequence[Block] | None
    ) -> BlockHandle:
        node, consumers = self._block(block), listed(others or (), "consumer_blocks")
        cache = caching.cache_read if kind == "read" else caching.cache_write
        buffer, readers = self._buffer(node, kind, which), list(map(self._block, consumers))
        return self._rewrite(
            step(f"cache_{kind}", block, which, scope, consumer_blocks=(consumers, [])),
            partial(cache, self.program, node, buffer, scope, readers),
        )

    def decompose_reduction(self, block: Block, loop: LoopHandle) -> BlockHandle:
        """Makes a block's init a block of its own, just before a loop. Returns the new block."""
        node, target = self._block(block), self._loop(loop)
        name, rewrite = (
            "decompose_reduction",
            partial(reductions.decompose_reduction, self.program, node),
        )
        return self._rewrite(
            step(name, block, loop),
            partial(rewrite, target),
            lambda _: advice.for_place(self.program, name, node, target, rewrite),
        )

    def rfactor(self, loop: LoopHandle, factor_axis: int) -> BlockHandle:
        """Gives each iteration of a reduce loop its own partial result. Returns their block."""
        axis = integer(factor_axis, "factor_axis")
        rewrite = partial(reductions.rfactor, self.program, self._loop(loop), axis)
        return self._rewrite(step("rfactor", loop, axis), rewrite)

    def blockize(
        self, target: LoopHandle | Sequence[Block], preserve_unit_iters: bool = True
    ) -> BlockHandle:
        """Wraps a loop, or some neighbouring blocks, in a new block."""
        if isinstance(target, LoopHandle):
            rewrite = partial(blocks.blockize, self.program, self._loop(target))
            return self._rewrite(step("blockize", target), rewrite)
        wrapped = listed(target, "what is not a loop")
        rewrite = partial(blocks.blockize_blocks, self.program, list(map(self._block, wrapped)))
        return self._rewrite(step("blockize", wrapped), rewrite)

    def tensorize(
        self,
        block_or_loop: Block | LoopHandle,
        tensor_intrin: str,
        preserve_unit_iters: bool = True,
    ) -> None:
        """Has a registered intrinsic do the work of a loop, or of the loops in a block."""
        rewrite = partial(blocks.tensorize, self.program, self._stmt(block_or_loop), tensor_intrin)
        self._rewrite(step("tensorize", block_or_loop, tensor_intrin), rewrite)

    def pad_einsum(self, block: Block, padding: Sequence[int]) -> None:
        """Rounds the extent of each of a block's iterators up to a multiple."""
        multiples = [integer(multiple, "padding") for multiple in listed(padding, "padding")]
        rewrite = partial(pad_einsum, self.program, self._block(block), multiples)
        self._rewrite(step("pad_einsum", block, multiples), rewrite)

    def set_scope(self, block: Block, buffer_index: int | str, storage_scope: str) -> None:
        """Moves a scratch buffer that a block writes to another kind of memory."""
        buffer = self._buffer(self._block(block), "write", buffer_index)
        rewrite = partial(storage.set_scope, self.program, buffer, storage_scope)
        self._rewrite(step("set_scope", block, buffer_index, storage_scope), rewrite)

    def storage_align(
        self, block: Block, buffer_index: int, axis: int, factor: int, offset: int
    ) -> None:
        """Pads a written buffer so that the stride of `axis` is `offset` modulo `factor`."""
        buffer = self._buffer(self._block(block), "write", buffer_index)
        numbers = [integer(n, "an axis, a factor or an offset") for n in (axis, factor, offset)]
        rewrite = partial(storage.storage_align, self.program, buffer, *numbers)
        self._rewrite(step("storage_align", block, buffer_index, *numbers), rewrite)

    def transform_layout(
        self,
        block: Block,
        buffer: tuple[str, int] | str,
        index_map: Callable[..., Any],
        pad_value: float | None = None,
        *,
        assume_injective_transform: bool = False,
    ) -> None:
        """Keeps each cell of a scratch buffer at `index_map` of its indices."""
        found = self._either_buffer(self._block(block), buffer)
        mapped = IndexMap.of(index_map, len(found.shape))
        if not isinstance(pad_value, int | float | None):
            raise ScheduleError(f"pad_value must be a number, not {pad_value!r}")
        self._rewrite(
            step("transform_layout", block, buffer, mapped, pad_value=(pad_value, None)),
            partial(storage.transform_layout, self.program, found, mapped, pad_value),
        )

    def annotate(self, block_or_loop: Block | LoopHandle, ann_key: str, ann_val: Any) -> None:
        """Attaches a value to a block or a loop."""
        value = annotating.checked_value(ann_key, ann_val)
        rewrite = partial(
            annotating.annotate, self.program, self._holder(block_or_loop), ann_key, value
        )
        self._rewrite(step("annotate", block_or_loop, ann_key, value), rewrite)

    def unannotate(self, block_or_loop: Block | LoopHandle, ann_key: str) -> None:
        """Removes an annotation."""
        rewrite = partial(
            annotating.annotate, self.program, self._holder(block_or_loop), ann_key, None
        )
        self._rewrite(step("unannotate", block_or_loop, ann_key), rewrite)

    def tiles(self, loop: LoopHandle) -> Tiles:
        """The tile of each buffer that one iteration of a loop uses."""
        from tirsched.tiles import describe

        return describe(self.program, self._loop(loop))

    def _holder(self, target: Block | LoopHandle) -> ir.For | ir.Block | None:
        return None if self._handle(target) == ROOT else self._stmt(target)
