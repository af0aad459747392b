"""Names for loops and blocks that outlive rewrites."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tirsched import ir


@dataclass(frozen=True, repr=False)
class LoopHandle:
    """A loop, wherever it moves, until a step replaces it."""

    _var: ir.Var

    @property
    def name(self) -> str:
        return self._var.name

    def __repr__(self) -> str:
        return f"<loop {self.name}>"

    def __deepcopy__(self, memo: object) -> LoopHandle:
        return self


@dataclass(frozen=True, repr=False)
class BlockHandle:
    """A block, wherever it moves, until a step removes it."""

    _identity: object
    name: str = field(compare=False)

    def __repr__(self) -> str:
        return f'<block "{self.name}">'

    def __deepcopy__(self, memo: object) -> BlockHandle:
        return self


class Sample(int):
    """An integer that was drawn. A trace names it, rather than repeating its value."""


Handle: TypeAlias = LoopHandle | BlockHandle
Block: TypeAlias = BlockHandle | str
Variable: TypeAlias = LoopHandle | BlockHandle | Sample  # what a trace gives a name
ROOT = BlockHandle("root", "root")  # the whole function, which TVM wraps in a block
# What `sample_compute_location` gives that is not a loop.
AT_ROOT = LoopHandle(ir.Var("root"))
INLINED = LoopHandle(ir.Var("inlined"))


def handle_for(node: ir.For | ir.Block) -> Handle:
    return (
        LoopHandle(node.var) if isinstance(node, ir.For) else BlockHandle(node.identity, node.name)
    )


def handles(nodes: Iterable[ir.For | ir.Block]) -> list[Any]:
    return [handle_for(node) for node in nodes]


def find(program: ir.Program, handle: Handle) -> ir.Body | None:
    """The path to what a handle names."""
    for path in ir.walk_paths(program.body):
        node = path[-1]
        if isinstance(handle, LoopHandle):
            if isinstance(node, ir.For) and node.var is handle._var:
                return path
        elif isinstance(node, ir.Block) and node.identity is handle._identity:
            return path
    return None
