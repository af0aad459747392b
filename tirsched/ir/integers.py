"""Which integer operations a program's text means to be exact. No other code knows the rule.

The *index positions* are subscripts, loop bounds, bindings, shapes, and the condition of a
`T.where` or an `if`. There an operation is exact, unless an operand comes from memory: from a load,
or from a named value or an iterator that was computed from one. Everywhere else it wraps.
"""

from __future__ import annotations

import operator
from dataclasses import replace

from tirsched.ir import dtypes
from tirsched.ir.expr import Binary, Call, Cast, Expr, Load, Var
from tirsched.ir.rewrite import map_children, map_own_exprs, updated, with_operands
from tirsched.ir.stmt import Block, Body, Let, Stmt, Store
from tirsched.ir.traverse import operands


def decide_integers(body: Body) -> Body:
    """The statements as their text means them. What is so already stays the same object."""
    return _Reader().body(body)


def decide_index(expr: Expr) -> Expr:
    """An expression on its own, as its text means it in an index position."""
    return _Reader().index(expr)


class _Reader:
    def __init__(self) -> None:
        self._from_memory: set[Var] = set()

    def body(self, body: Body) -> Body:
        new = tuple([self._statement(stmt) for stmt in body])
        return body if all(map(operator.is_, new, body)) else new

    def index(self, expr: Expr) -> Expr:
        return self._decided(expr, True)[0]

    def _statement(self, stmt: Stmt) -> Stmt:
        match stmt:
            case Let():
                return updated(stmt, value=self._bound(stmt.var, stmt.value, False))
            case Store():
                return map_own_exprs(stmt, self.index, lambda e: self._decided(e, False)[0])
            case Block():
                for axis in stmt.axes:
                    self._bound(axis.var, axis.binding, True)
        return map_children(map_own_exprs(stmt, self.index), self.body)

    def _bound(self, var: Var, value: Expr, is_index: bool) -> Expr:
        value, is_from_memory = self._decided(value, is_index)
        if is_from_memory:
            self._from_memory.add(var)
        return value

    def _decided(self, expr: Expr, is_index: bool) -> tuple[Expr, bool]:
        """The expression, and whether it comes from memory."""
        is_load, old = isinstance(expr, Load), operands(expr)
        if not old:
            return expr, is_load or isinstance(expr, Var) and expr in self._from_memory
        new, origins = zip(*[self._decided(operand, is_index or is_load) for operand in old])
        if not all(map(operator.is_, new, old)):
            expr = with_operands(expr, new)
        if isinstance(expr, Binary | Call | Cast):
            exact = is_index and not any(origins) and _may_be_exact(expr)
            expr = expr if expr.exact == exact else replace(expr, exact=exact)
        return expr, is_load or any(origins)


def _may_be_exact(expr: Binary | Call | Cast) -> bool:
    if isinstance(expr, Cast):  # one to a narrow or an unsigned type is there to wrap
        return expr.dtype in dtypes.INDEX_TYPES and dtypes.is_integer(expr.value.dtype)
    return dtypes.is_integer(expr.dtype)
