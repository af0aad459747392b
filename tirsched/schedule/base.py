"""A schedule's state, and how it reads the arguments of a step."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tirsched import ir
from tirsched.checker import Fault, with_reference
from tirsched.errors import ScheduleError
from tirsched.ir.recursion import deep_recursion
from tirsched.primitives import edit
from tirsched.primitives.edit import Proposals
from tirsched.schedule.handles import ROOT, BlockHandle, Handle, LoopHandle, handle_for
from tirsched.schedule.history import State, advance, undone
from tirsched.schedule.trace import Step, Trace


class ScheduleBase:
    @deep_recursion
    def __init__(self, program: ir.Program) -> None:
        if not isinstance(program, ir.Program):
            raise TypeError(f"a Schedule needs a tirsched Program, not {type(program).__name__}")
        self._state = State(with_reference(program))
        self._is_unchecked = False

    @property
    def program(self) -> ir.Program:
        """The program as scheduled so far."""
        return self._state.program

    @property
    def trace(self) -> Trace:
        """The steps so far."""
        return self._state.trace

    def undo(self) -> None:
        """Takes back the last step that rewrote the program, and revives its handles."""
        self._state = undone(self._state)

    @contextmanager
    def unchecked(self) -> Iterator[None]:
        """Takes steps even if they are not proved. The trace and the kernel then say so."""
        outside, self._is_unchecked = self._is_unchecked, True
        try:
            yield
        finally:
            self._is_unchecked = outside

    def _rewrite(
        self,
        step: Step,
        rewrite: Callable[[], Proposals],
        advice: Callable[[Fault], Iterable[str]] = lambda fault: (),
    ) -> Any:
        step = Step(step.name, step.args, step.options, unchecked=self._is_unchecked)
        self._state = advance(self._state, step, rewrite, advice)
        assert self._state.step
        return _copied(self._state.step.result)

    def _look_up(self, step: Step, result: Any) -> Any:
        recorded = Step(step.name, step.args, step.options, result, False, self._is_unchecked)
        self._state = State(self.program, recorded, self._state)
        return _copied(result)

    def _loop(self, loop: LoopHandle) -> ir.For:
        if not isinstance(loop, LoopHandle):
            raise ScheduleError(f"expected a loop, as get_loops returns, not {loop!r}")
        return self._outside_intrinsics(loop, ir.For)

    def _block(self, block: BlockHandle | str) -> ir.Block:
        handle = self._block_handle(block)
        if handle == ROOT:
            raise ScheduleError("the root block is the whole function; name a block inside it")
        return self._outside_intrinsics(handle, ir.Block)

    def _stmt(self, target: Handle | str) -> ir.For | ir.Block:
        return self._loop(target) if isinstance(target, LoopHandle) else self._block(target)

    def _outside_intrinsics(self, handle: Handle, kind: type[edit.Node]) -> edit.Node:
        *above, node = self._state.locate(handle)
        for block in edit.only(ir.Block, above):
            if block.intrinsic:
                raise ScheduleError(f"{str(handle)[1:-1]} is part of intrinsic {block.intrinsic}")
        assert isinstance(node, kind)
        return node

    def _handle(self, target: Handle | str) -> Handle:
        return target if isinstance(target, LoopHandle) else self._block_handle(target)

    def _block_handle(self, block: BlockHandle | str) -> BlockHandle:
        if isinstance(block, BlockHandle):
            return block
        if not isinstance(block, str):
            raise ScheduleError(f"expected a block or its name, not {block!r}")
        blocks = edit.only(ir.Block, ir.walk(*self.program.body))
        named = [candidate for candidate in blocks if candidate.name == block]
        if not named and block == ROOT.name:
            return ROOT
        if len(named) > 1:
            raise ScheduleError(
                f"{len(named)} blocks are called {block!r}; "
                "keep the handle that a step returns, or use get_child_blocks"
            )
        if not named:
            names = list(dict.fromkeys(repr(candidate.name) for candidate in blocks))
            listed = ", ".join(names[:12]) + ", ..." * (len(names) > 12)
            raise ScheduleError(f"there is no block {block!r}; the blocks are {listed or 'none'}")
        return BlockHandle(named[0].identity, named[0].name)

    def _buffer(self, block: ir.Block, kind: str, which: int | str) -> ir.Buffer:
        """A block's "read" or "write" buffer, by position or by name."""
        buffers = edit.block_buffers(block, kind)
        if isinstance(which, str):
            found = [buffer for buffer in buffers if buffer.name == which]
        else:
            index = integer(which, "a buffer index")
            found = buffers[index : index + 1] if index >= 0 else []
        if not found:
            listed = ", ".join(f"{n}: {buffer.name}" for n, buffer in enumerate(buffers))
            raise ScheduleError(
                f'block "{block.name}" has no {kind} buffer {which!r}; it has {listed or "none"}'
            )
        return found[0]

    def _either_buffer(self, block: ir.Block, which: tuple[str, int] | str) -> ir.Buffer:
        if isinstance(which, str):
            writes = any(buffer.name == which for buffer in edit.block_buffers(block, "write"))
            return self._buffer(block, "write" if writes else "read", which)
        if (
            not isinstance(which, tuple | list)
            or len(which) != 2
            or which[0] not in ("read", "write")
        ):
            raise ScheduleError(
                f'name a buffer, or give ("read", n) or ("write", n), not {which!r}'
            )
        return self._buffer(block, *which)


def handles(nodes: Iterable[ir.For | ir.Block]) -> list[Any]:
    return [handle_for(node) for node in nodes]


def _copied(result: Any) -> Any:
    return list(result) if isinstance(result, list) else result


def integer(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ScheduleError(f"{what} must be an integer, not {value!r}") from None


def listed(values: Any, what: str) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ScheduleError(f"{what} must be a list, not {values!r}")
    return list(values)


def step(name: str, *args: Any, **options: tuple[Any, Any]) -> Step:
    """Each option is a value and its default."""
    return Step(name, args, {key: new for key, (new, default) in options.items() if new != default})
