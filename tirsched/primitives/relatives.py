"""Which blocks feed which, and where one could be computed.

Scripts unpack these lists and traces store positions in them, so they are TVM's lists: worked out
from the buffers that blocks name, not from the exact dataflow.
"""

from __future__ import annotations

from tirsched import ir
from tirsched.primitives import edit


def producers(program: ir.Program, block: ir.Block) -> list[ir.Block]:
    """The earlier blocks that write what this one reads or writes, buffer by buffer."""
    beside = siblings(program, block)
    earlier = [(b, edit.block_buffers(b, "write")) for b in beside[: beside.index(block)]]
    found = (other for buffer in _touched(block) for other, own in earlier if buffer in own)
    return list(dict.fromkeys(found))


def consumers(program: ir.Program, block: ir.Block) -> list[ir.Block]:
    """The later blocks that read or write what this one writes."""
    beside, written = siblings(program, block), set(edit.block_buffers(block, "write"))
    return [b for b in beside[beside.index(block) + 1 :] if written.intersection(_touched(b))]


def outputs(body: ir.Body) -> list[ir.Block]:
    """The outermost blocks of a body that write a buffer which outlives it."""
    own = {stmt.buffer for stmt in edit.only(ir.Allocate, ir.walk(*body))}
    return [b for b in edit.child_blocks(body) if not own.issuperset(ir.written_buffers(b))]


def is_movable(program: ir.Program, block: ir.Block) -> bool:
    """Whether the block alone writes its buffers, and they are scratch."""
    written = set(ir.written_buffers(block))
    others = (other for other in siblings(program, block) if other is not block)
    return block not in outputs(_scope_body(program, block)) and all(
        written.isdisjoint(ir.written_buffers(other)) for other in others
    )


def compute_locations(program: ir.Program, block: ir.Block) -> dict[int, ir.For]:
    """The loops worth computing a block at, by their positions around its first consumer.

    They hold every consumer. Loops of one iteration are left out, and so are spatial loops inside
    a reduce loop and the reduce loops that come after every spatial one.
    """
    nests = [edit.loops_around(edit.path_to(program, b)) for b in consumers(program, block)]
    shared = [loops[0] for loops in zip(*nests) if len(set(loops)) == 1]
    spatial = [_is_spatial(loop) for loop in shared]
    holding = edit.path_to(program, block)
    found, reducing = {}, False
    for n, loop in enumerate(shared):
        if ir.constant_value(loop.extent) == 1:
            continue
        if reducing and spatial[n] or not any(spatial[n:]):
            break
        reducing |= not spatial[n]
        if loop not in holding:
            found[n] = loop
    return found


def _is_spatial(loop: ir.For) -> bool:
    axes = (axis for block in edit.child_blocks(loop.body) for axis in block.axes)
    return all(axis.kind == "spatial" for axis in axes if loop.var in ir.variables(axis.binding))


def _touched(block: ir.Block) -> list[ir.Buffer]:
    return edit.block_buffers(block, "read") + edit.block_buffers(block, "write")


def _scope_body(program: ir.Program, block: ir.Block) -> ir.Body:
    path = edit.path_to(program, block)
    start = edit.scope_start(path)
    return ir.children(path[start - 1]) if start else program.body


def siblings(program: ir.Program, block: ir.Block) -> list[ir.Block]:
    """The blocks in the same enclosing block, this one too, in the order written."""
    return edit.child_blocks(_scope_body(program, block))
