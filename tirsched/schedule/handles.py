"""Names for loops and blocks that outlive rewrites."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tirsched import ir
from tirsched.polyhedra.caches import CACHES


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
    key = handle._var if isinstance(handle, LoopHandle) else handle._identity
    for nest in program.body:
        if path := _paths(nest).get(key):
            return path
    return None


@CACHES.memo(4096)
def _paths(nest: ir.Stmt) -> dict[object, ir.Body]:
    """To each loop and block. Most steps leave most nests alone."""
    paths: dict[object, ir.Body] = {}
    for path in ir.walk_paths((nest,)):
        node = path[-1]
        if type(node) is ir.For:
            paths.setdefault(node.var, path)
        elif type(node) is ir.Block:
            paths.setdefault(node.identity, path)
    return paths
