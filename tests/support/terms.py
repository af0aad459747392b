"""Hash-consed terms: two computations are the same exactly when their terms are one object."""

import itertools
import weakref
from collections import Counter
from functools import cache

from tirsched.ir import Binary, Call, Cast, Var, dtypes, reduction_identity
from tirsched.ir.recursion import deep_recursion
from tirsched.simulator.arithmetic import numpy_type
from tirsched.simulator.expressions import binary_function, compile_expression

COMBINERS = ("+", "*", "min", "max", "and", "or", "&", "|", "^")

_table = weakref.WeakValueDictionary()
_serials = itertools.count()


class Term:
    """`op` on `args`. A leaf has a `value` instead: a constant's number, an input's place."""

    __slots__ = ("__weakref__", "args", "dtype", "op", "serial", "value")

    def __new__(cls, op, dtype, args=(), value=None):
        if op in COMBINERS:
            args = sorted(args, key=lambda arg: arg.serial)
        key = (op, dtype, repr(value), *(arg.serial for arg in args))
        term = _table.get(key)
        if term is None:
            term = _table[key] = super().__new__(cls)
            term.op, term.dtype, term.args, term.value = op, dtype, tuple(args), value
            term.serial = next(_serials)
        return term

    def __repr__(self):
        return self._show(depth=5)

    def _show(self, depth):
        if not self.args:
            return str(self.value) if self.op == "constant" else f"{self.op}{self.value or ''}"
        args = ", ".join(arg._show(depth - 1) for arg in self.args) if depth else "..."
        return f"{self.op}({args})"


def number(value, dtype):
    """A Python number in the form that `apply` works on."""
    return numpy_type(dtype)(value) if dtypes.is_float(dtype) else int(value)


def as_term(value, dtype):
    return value if type(value) is Term else Term("constant", dtype, value=number(value, dtype))


def apply(expr, args, exact):
    """The operation at the root of `expr` on `args`: a number if they all are, or else a term."""
    match expr:
        case Binary():
            op, operand_type = expr.op, expr.a.dtype
        case Call():
            op, operand_type = expr.name, expr.args[0].dtype
        case Cast():
            op, operand_type = expr.dtype, expr.value.dtype
    if op == operand_type:
        return args[0]
    if Term in map(type, args):
        return Term(op, expr.dtype, [as_term(arg, operand_type) for arg in args])
    return _function(type(expr), op, operand_type, len(args), exact)(*args)


@cache
def _function(kind, op, dtype, arity, exact):
    params = tuple(Var("operand", dtype) for _ in range(arity))
    expr = Call(op, params) if kind is Call else kind(op, *params)
    return compile_expression(expr, params, exact)


class Matcher:
    """Compares terms, allowing each key of `reductions` to combine its operands in any order."""

    def __init__(self, reductions):
        self._reductions = reductions
        self._known = {}

    @deep_recursion  # a recurrence is as deep as it is long
    def matches(self, original, other):
        return self._matches(original, other) if self._reductions else original is other

    def _matches(self, original, other):
        if original is other:
            return True
        if (original, other) not in self._known:
            compare = self._regrouped if original in self._reductions else self._same_root
            self._known[original, other] = compare(original, other)
        return self._known[original, other]

    def _same_root(self, original, other):
        roots = [(term.op, term.dtype, len(term.args)) for term in (original, other)]
        if roots[0] != roots[1] or not original.args:
            return False
        orders = (other.args, other.args[::-1]) if other.op in COMBINERS else (other.args,)
        return any(all(map(self._matches, original.args, order)) for order in orders)

    def _regrouped(self, original, other):
        """Whether `other` combines each operand once. Constants count by their total alone."""
        op, dtype = original.op, original.dtype
        combine = binary_function(op, dtype)
        expected = found = number(reduction_identity(op, dtype).value, dtype)
        missing = Counter()
        for operand in self._reductions[original]:
            if operand.op == "constant":
                expected = combine(expected, operand.value)
            else:
                missing[operand] += 1
        pending = [other]
        while pending:
            term = pending.pop()
            if term.op == "constant":
                found = combine(found, term.value)
            elif operand := self._counterpart(term, missing):
                missing[operand] -= 1
            elif term.op == op:
                pending += term.args
            else:
                return False
        return not missing.total() and expected == found

    def _counterpart(self, term, missing):
        if missing[term]:
            return term
        return next((t for t, count in missing.items() if count and self._matches(t, term)), None)
