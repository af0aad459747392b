"""What a block means, as plain statements."""

from __future__ import annotations

from tirsched.ir import dtypes
from tirsched.ir.build import all_of, as_type, index_op
from tirsched.ir.expr import TRUE, Cast, Expr, Load, Select, Var
from tirsched.ir.rewrite import map_stmts, substitute
from tirsched.ir.spelling import leading_allocations
from tirsched.ir.stmt import Block, Body, If, Let, Stmt
from tirsched.ir.traverse import subexpressions


def block_body(block: Block) -> Body:
    """The body, with the init in its place and under its condition."""
    if not block.init:
        return block.body
    first = all_of(index_op("==", a.var, a.start) for a in block.axes if a.kind == "reduce")
    count = leading_allocations(block.body)
    return *block.body[:count], If(first, block.init, (), block.location), *block.body[count:]


def without_blocks(body: Body) -> Body:
    """Guards become conditions. A binding is substituted, unless it reads memory or may wrap."""

    def flatten(stmt: Stmt) -> Stmt | Body:
        if not isinstance(stmt, Block):
            return stmt
        lets, values = [], {}
        for axis in stmt.axes:
            values[axis.var] = value = axis.binding
            if any(map(_is_data, subexpressions(value))):
                # A named value converts to its type, and an iterator does not.
                if isinstance(value, Select) and dtypes.bits(value.dtype) < 64:
                    value = as_type(value, "int64")
                values[axis.var] = var = Var(axis.var.name, value.dtype)
                lets.append(Let(var, value, stmt.location))
        inner = tuple(lets) + substitute(block_body(stmt), values)
        return inner if stmt.guard == TRUE else If(stmt.guard, inner, (), stmt.location)

    return map_stmts(body, flatten)


def _is_data(expr: Expr) -> bool:
    return isinstance(expr, Load) or isinstance(expr, Cast) and not expr.exact
