"""Index maps, which users write as Python functions."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tirsched import ir
from tirsched.errors import ScheduleError
from tirsched.ir.printer import print_expr


@dataclass(frozen=True)
class IndexMap:
    params: tuple[ir.Var, ...]
    results: tuple[ir.Expr, ...]

    @staticmethod
    def of(function: IndexMap | Callable[..., Any], rank: int) -> IndexMap:
        """Finds out what a function of `rank` indices does, by calling it on variables."""
        if isinstance(function, IndexMap):
            mapped = function
        elif callable(function):
            mapped = _traced(function, rank)
        else:
            raise ScheduleError(f"an index map is a function of indices, not {function!r}")
        if len(mapped.params) != rank:
            raise ScheduleError(f"the index map takes {len(mapped.params)} indices, not {rank}")
        return mapped

    def __call__(self, indices: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
        values = dict(zip(self.params, indices, strict=True))

        def visit(expr: ir.Expr) -> ir.Expr:
            if isinstance(expr, ir.Binary):  # in the type of the indices, whatever that is
                return ir.index_op(expr.op, visit(expr.a), visit(expr.b))
            return values.get(expr, expr) if isinstance(expr, ir.Var) else expr

        return tuple(map(visit, self.results))

    def __str__(self) -> str:
        results = ", ".join(map(print_expr, self.results)) + "," * (len(self.results) == 1)
        return f"lambda {', '.join(var.name for var in self.params)}: ({results})"


def _traced(function: Callable[..., Any], rank: int) -> IndexMap:
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = sum(p.default is p.empty and p.name in names for p in parameters)
    if required > rank or len(names) < rank and all(p.kind != p.VAR_POSITIONAL for p in parameters):
        raise ScheduleError(f"the index map takes {len(names)} indices, not {rank}")
    params = tuple(ir.Var(names[n] if n < len(names) else f"i{n}") for n in range(rank))
    try:
        results = function(*map(_Index, params))
        listed = results if isinstance(results, tuple | list) else [results]
        return IndexMap(params, tuple(map(_expression, listed)))
    except TypeError as error:
        raise ScheduleError(f"an index map may use only integer arithmetic: {error}") from None


def _expression(value: Any) -> ir.Expr:
    return value.expr if isinstance(value, _Index) else ir.integer(operator.index(value))


def _apply(op: str, a: Any, b: Any) -> _Index:
    right = _expression(b)
    if op in ("//", "%") and ir.constant_value(right) == 0:
        raise ScheduleError("the index map divides by zero")
    return _Index(ir.index_op(op, _expression(a), right))


def _operators(op: str) -> tuple[Callable[[Any, Any], _Index], Callable[[Any, Any], _Index]]:
    return lambda a, b: _apply(op, a, b), lambda a, b: _apply(op, b, a)


@dataclass(frozen=True)
class _Index:
    expr: ir.Expr

    __add__, __radd__ = _operators("+")
    __sub__, __rsub__ = _operators("-")
    __mul__, __rmul__ = _operators("*")
    __floordiv__, __rfloordiv__ = _operators("//")
    __mod__, __rmod__ = _operators("%")
    __xor__, __rxor__ = _operators("^")
    __and__, __rand__ = _operators("&")
    __or__, __ror__ = _operators("|")
    __lshift__, __rlshift__ = _operators("<<")
    __rshift__, __rrshift__ = _operators(">>")

    def __neg__(self) -> _Index:
        return _apply("-", 0, self)

    def __divmod__(self, other: Any) -> tuple[_Index, _Index]:
        return _apply("//", self, other), _apply("%", self, other)

    def __bool__(self) -> bool:
        raise TypeError("an index has no truth value")
