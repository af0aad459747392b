"""What a block means, as plain statements."""

from __future__ import annotations

from tirsched.ir.build import all_of, index_op
from tirsched.ir.expr import TRUE
from tirsched.ir.rewrite import map_stmts, substitute
from tirsched.ir.spelling import leading_allocations
from tirsched.ir.stmt import Block, Body, If, Let, Stmt
from tirsched.ir.traverse import loads


def block_body(block: Block) -> Body:
    """The body, with the init in its place and under its condition."""
    if not block.init:
        return block.body
    first = all_of(index_op("==", a.var, a.start) for a in block.axes if a.kind == "reduce")
    count = leading_allocations(block.body)
    return *block.body[:count], If(first, block.init, (), block.location), *block.body[count:]


def without_blocks(body: Body) -> Body:
    """Guards become conditions. A binding is substituted, unless it reads memory."""

    def flatten(stmt: Stmt) -> Stmt | Body:
        if not isinstance(stmt, Block):
            return stmt
        lets = tuple(Let(a.var, a.binding, stmt.location) for a in stmt.axes if loads(a.binding))
        values = {axis.var: axis.binding for axis in stmt.axes if not loads(axis.binding)}
        inner = lets + substitute(block_body(stmt), values)
        return inner if stmt.guard == TRUE else If(stmt.guard, inner, (), stmt.location)

    return map_stmts(body, flatten)
