"""Rebuilding the IR. What does not change stays the same object, which the checker's caches use."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from tirsched.ir.dtypes import is_integer
from tirsched.ir.expr import Binary, Buffer, Call, Cast, Expr, Load, Select, Var, Width
from tirsched.ir.stmt import (
    Allocate,
    Block,
    Body,
    BufferRegion,
    BulkCopy,
    Claim,
    For,
    Handoff,
    If,
    IntrinsicCall,
    Launch,
    Let,
    Producer,
    Stmt,
    Store,
    ThreadReduce,
    Tile,
)
from tirsched.ir.traverse import operands, walk

T = TypeVar("T")
ExprMap = Callable[[Expr], Expr]


def map_each(function: Callable[[T], T], items: tuple[T, ...]) -> tuple[T, ...]:
    """The same tuple if no item changes."""
    mapped = tuple([function(item) for item in items])
    return items if all(map(operator.is_, mapped, items)) else mapped


def updated(node: T, **fields: Any) -> T:
    """`dataclasses.replace`, but the node itself if no field changes."""
    for name, value in fields.items():
        if getattr(node, name) is not value:
            return replace(node, **fields)  # type: ignore[type-var]
    return node


def with_operands(expr: Expr, new: tuple[Expr, ...], width: Width | None = None) -> Expr:
    """The old width or offset is dropped, since it was worked out for the old operands."""
    match expr:
        case Binary():
            return Binary(expr.op, new[0], new[1], expr.exact, width)
        case Load():
            return Load(expr.buffer, new)
        case Call():
            return Call(expr.name, new, expr.exact, width)
        case Cast():
            return Cast(expr.dtype, new[0], expr.exact, width)
        case Select():
            return Select(new[0], new[1], new[2], expr.eager, width)
    return expr


def map_expr(expr: Expr, function: ExprMap) -> Expr:
    """Applies `function` to every node, operands first."""
    old = operands(expr)
    if old:
        new = tuple([map_expr(operand, function) for operand in old])
        if not all(map(operator.is_, new, old)):
            expr = with_operands(expr, new)
    return function(expr)


def map_children(stmt: Stmt, function: Callable[[Body], Body]) -> Stmt:
    """Applies `function` to each body directly inside a statement."""
    match stmt:
        case For() | Launch() | Producer():
            return updated(stmt, body=function(stmt.body))
        case Block():
            return updated(stmt, init=function(stmt.init), body=function(stmt.body))
        case If():
            return updated(stmt, body=function(stmt.body), otherwise=function(stmt.otherwise))
    return stmt


def map_stmts(body: Body, function: Callable[[Stmt], Stmt | Body]) -> Body:
    """Replaces every statement, children first, with the statement or statements returned."""
    result: list[Stmt] = []
    for stmt in body:
        new = function(map_children(stmt, lambda inner: map_stmts(inner, function)))
        result.extend(new if isinstance(new, tuple) else (new,))
    same = len(result) == len(body) and all(map(operator.is_, result, body))
    return body if same else tuple(result)


def map_own_exprs(stmt: Stmt, function: ExprMap, on_value: ExprMap | None = None) -> Stmt:
    """Applies `function` to each whole expression of one statement, claims included.

    If there is an `on_value`, it takes a store's value instead.
    """

    def claim(old: Claim | None) -> Claim | None:
        return old and updated(old, name=map_each(function, old.name))

    def region(old: BufferRegion) -> BufferRegion:
        starts, extents = map_each(function, old.starts), map_each(function, old.extents)
        return updated(old, starts=starts, extents=extents)

    def tile(old: Tile) -> Tile:
        origin = map_each(function, old.origin)
        return old if origin is old.origin else replace(old, origin=origin, offset=None)

    def fields(node: T, *names: str) -> T:
        return updated(node, **{name: function(getattr(node, name)) for name in names})

    match stmt:
        case Store():
            indices, value = map_each(function, stmt.indices), (on_value or function)(stmt.value)
            stmt = updated(stmt, value=value, claim=claim(stmt.claim))
            return stmt if indices is stmt.indices else replace(stmt, indices=indices, offset=None)
        case Let():
            return fields(stmt, "value")
        case For():
            loop = fields(stmt, "start", "extent")
            return loop if loop is stmt else updated(loop, width=None)
        case If():
            return fields(stmt, "condition")
        case Block():
            return updated(
                stmt,
                axes=map_each(lambda axis: fields(axis, "start", "extent", "binding"), stmt.axes),
                guard=function(stmt.guard),
                reads=stmt.reads and map_each(region, stmt.reads),
                writes=stmt.writes and map_each(region, stmt.writes),
            )
        case Launch():
            return updated(stmt, axes=map_each(lambda axis: fields(axis, "extent"), stmt.axes))
        case ThreadReduce():
            return updated(stmt, claim=claim(stmt.claim))
        case IntrinsicCall():
            return updated(
                stmt, tiles=map_each(tile, stmt.tiles), claims=map_each(claim, stmt.claims)
            )
        case BulkCopy():
            return updated(stmt, tiles=map_each(tile, stmt.tiles), number=function(stmt.number))
        case Handoff():
            return fields(stmt, "number")
    return stmt


def map_exprs(body: Body, function: ExprMap) -> Body:
    """Applies `function` to every node of every expression in the statements."""
    return map_stmts(body, lambda stmt: map_own_exprs(stmt, lambda e: map_expr(e, function)))


def _substitution(values: Mapping[Var, Expr]) -> ExprMap:
    def visit(expr: Expr) -> Expr:
        if not isinstance(expr, Var) or expr not in values:
            return expr
        value = values[expr]
        if value.dtype == expr.dtype:
            return value
        return Cast(expr.dtype, value, is_integer(expr.dtype) and is_integer(value.dtype))

    return visit


def substitute_expr(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    """Replaces variables, keeping each value as it is, whatever its variable's type."""
    return map_expr(expr, _substitution(values))


def substitute(body: Body, values: Mapping[Var, Expr]) -> Body:
    """Replaces the uses of variables, but not their definitions."""
    return map_exprs(body, _substitution(values))


def replace_buffer(
    body: Body,
    old: Buffer,
    new: Buffer,
    reindex: Callable[[tuple[Expr, ...]], tuple[Expr, ...]] | None = None,
) -> Body:
    """Redirects the accesses and the allocation of `old`.

    `reindex` maps indices; the declared regions of a block that it affects are then dropped.
    """

    def moved(indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return reindex(indices) if reindex else indices

    def load(expr: Expr) -> Expr:
        hit = isinstance(expr, Load) and expr.buffer is old
        return Load(new, moved(operands(expr))) if hit else expr

    def tile(item: Tile) -> Tile:
        if item.buffer is not old:
            return item
        return replace(item, buffer=new, origin=moved(item.origin), offset=None)

    def declared(regions: tuple[BufferRegion, ...] | None) -> tuple[BufferRegion, ...] | None:
        if not regions or all(region.buffer is not old for region in regions):
            return regions
        if reindex:
            return None
        return tuple(replace(r, buffer=new) if r.buffer is old else r for r in regions)

    def visit(stmt: Stmt) -> Stmt:
        stmt = map_own_exprs(stmt, lambda expr: map_expr(expr, load))
        match stmt:
            case Store() if stmt.buffer is old:
                return replace(stmt, buffer=new, indices=moved(stmt.indices), offset=None)
            case Allocate() if stmt.buffer is old:
                return replace(stmt, buffer=new)
            case Block():
                return updated(stmt, reads=declared(stmt.reads), writes=declared(stmt.writes))
            case IntrinsicCall() | BulkCopy():
                return updated(stmt, tiles=map_each(tile, stmt.tiles))
        return stmt

    return map_stmts(body, visit)


def replace_stmt(body: Body, old: Stmt, new: Stmt | Body) -> Body:
    """Replaces one statement, found by identity, with any number."""
    for position, stmt in enumerate(body):
        if stmt is old:
            replacement = new if isinstance(new, tuple) else (new,)
        else:
            replacement = (map_children(stmt, lambda inner: replace_stmt(inner, old, new)),)
            if replacement[0] is stmt:
                continue
        return body[:position] + replacement + body[position + 1 :]
    return body


def fresh_copy(body: Body) -> Body:
    """A copy with its own variables, scratch buffers and block identities."""
    renamed: dict[Var, Var] = {}
    for stmt in list(walk(*body)):
        if isinstance(stmt, For | Let):
            renamed[stmt.var] = replace(stmt.var)
        elif isinstance(stmt, Block):
            renamed.update({axis.var: replace(axis.var) for axis in stmt.axes})
        elif isinstance(stmt, Allocate):
            body = replace_buffer(body, stmt.buffer, replace(stmt.buffer))

    def define(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For | Let):
            return replace(stmt, var=renamed[stmt.var])
        if isinstance(stmt, Block):
            axes = tuple(replace(axis, var=renamed[axis.var]) for axis in stmt.axes)
            return replace(stmt, axes=axes, identity=object())
        return stmt

    return map_stmts(substitute(body, renamed), define)
