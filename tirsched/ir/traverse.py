"""Walking the IR. `rewrite.py` rebuilds it."""

from __future__ import annotations

from collections.abc import Iterator

from tirsched.ir.expr import Binary, Call, Cast, Expr, Load, Select, Var
from tirsched.ir.stmt import (
    Block,
    Body,
    BulkCopy,
    For,
    Handoff,
    If,
    IntrinsicCall,
    Launch,
    Let,
    Producer,
    Stmt,
    Store,
)


def operands(expr: Expr) -> tuple[Expr, ...]:
    match expr:
        case Binary():
            return expr.a, expr.b
        case Load():
            return expr.indices
        case Call():
            return expr.args
        case Cast():
            return (expr.value,)
        case Select():
            return expr.condition, expr.then, expr.otherwise
    return ()


def subexpressions(*exprs: Expr) -> Iterator[Expr]:
    """Every node of the expressions, parents first and left to right."""
    pending = list(reversed(exprs))
    while pending:
        expr = pending.pop()
        yield expr
        pending.extend(reversed(operands(expr)))


def variables(*exprs: Expr) -> list[Var]:
    """The variables in the expressions, once each, in order of appearance."""
    return list(dict.fromkeys(e for e in subexpressions(*exprs) if isinstance(e, Var)))


def loads(*exprs: Expr) -> list[Load]:
    return [e for e in subexpressions(*exprs) if isinstance(e, Load)]


def children(stmt: Stmt) -> Body:
    """The statements directly inside one, in the order written."""
    match stmt:
        case For() | Launch() | Producer():
            return stmt.body
        case Block():
            return stmt.init + stmt.body
        case If():
            return stmt.body + stmt.otherwise
    return ()


def walk(*stmts: Stmt) -> Iterator[Stmt]:
    """The statements and everything inside them, in the order written."""
    pending = list(reversed(stmts))
    while pending:
        stmt = pending.pop()
        yield stmt
        pending.extend(reversed(children(stmt)))


def walk_paths(body: Body, above: Body = ()) -> Iterator[Body]:
    """Like `walk`, but each statement comes last in a tuple that starts with its ancestors."""
    pending = [(*above, stmt) for stmt in reversed(body)]
    while pending:
        path = pending.pop()
        yield path
        pending.extend((*path, child) for child in reversed(children(path[-1])))


def expressions(stmt: Stmt) -> tuple[Expr, ...]:
    """What a statement itself evaluates: not its children, its claim or its declared regions."""
    match stmt:
        case Store():
            return stmt.value, *stmt.indices
        case Let():
            return (stmt.value,)
        case For():
            return stmt.start, stmt.extent
        case If():
            return (stmt.condition,)
        case Block():
            return stmt.guard, *(e for a in stmt.axes for e in (a.binding, a.start, a.extent))
        case Launch():
            return tuple(axis.extent for axis in stmt.axes)
        case IntrinsicCall():
            return tuple(index for tile in stmt.tiles for index in tile.origin)
        case BulkCopy():
            return stmt.number, *(index for tile in stmt.tiles for index in tile.origin)
        case Handoff():
            return (stmt.number,)
    return ()


def conjuncts(condition: Expr) -> list[Expr]:
    """The operands of a chain of `and`."""
    if isinstance(condition, Binary) and condition.op == "and":
        return conjuncts(condition.a) + conjuncts(condition.b)
    return [condition]
