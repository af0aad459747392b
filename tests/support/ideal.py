"""Runs a program without rounding, on mpmath. None is the undefined value."""

import itertools
import math
import operator

import mpmath

from tirsched import ir

_OPERATIONS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
    "not": operator.not_,
    "neg": operator.neg,
    "abs": abs,
    "max": max,
    "min": min,
    "exp": lambda x: mpmath.exp(x) if x < math.inf else None,
    "exp2": lambda x: mpmath.exp(x * mpmath.ln2) if x < math.inf else None,
    "log": lambda x: mpmath.log(x) if x > 0 else None,
    "sqrt": lambda x: mpmath.sqrt(x) if x >= 0 else None,
    "rsqrt": lambda x: 1 / mpmath.sqrt(x) if x > 0 else None,
    "tanh": mpmath.tanh,
}


def value(expr, names, memory):
    if isinstance(expr, ir.Var):
        return names[expr]
    if isinstance(expr, ir.Const):
        return mpmath.mpf(expr.value) if "float" in expr.dtype else expr.value
    if isinstance(expr, ir.Select):
        test = value(expr.condition, names, memory)
        return None if test is None else value(expr.then if test else expr.otherwise, names, memory)
    args = [value(operand, names, memory) for operand in ir.operands(expr)]
    if any(arg is None for arg in args):
        return None
    if isinstance(expr, ir.Load):
        return memory.get((expr.buffer.name, *args))
    if isinstance(expr, ir.Cast):
        return mpmath.mpf(args[0]) if "float" in expr.dtype else args[0]
    name = expr.op if isinstance(expr, ir.Binary) else expr.name
    result = None if name == "/" and not args[1] else _OPERATIONS[name](*args)
    return result if result == result else None


def _run(body, names, memory):
    for stmt in body:
        if isinstance(stmt, ir.For):
            start, extent = (value(x, names, memory) for x in (stmt.start, stmt.extent))
            for names[stmt.var] in range(start, start + extent):
                _run(stmt.body, names, memory)
        elif isinstance(stmt, ir.If):
            holds = value(stmt.condition, names, memory)
            _run(stmt.body if holds else stmt.otherwise, names, memory)
        elif isinstance(stmt, ir.Block):
            names |= {axis.var: value(axis.binding, names, memory) for axis in stmt.axes}
            if value(stmt.guard, names, memory):
                terms = [axis for axis in stmt.axes if axis.kind == "reduce"]
                is_first = all(names[x.var] == value(x.start, names, memory) for x in terms)
                _run((*stmt.init, *stmt.body) if is_first else stmt.body, names, memory)
        elif isinstance(stmt, ir.Store):
            cell = (value(index, names, memory) for index in stmt.indices)
            memory[(stmt.buffer.name, *cell)] = value(stmt.value, names, memory)
        else:
            assert isinstance(stmt, ir.Allocate)


def cells(buffer):
    indices = itertools.product(*(range(extent.value) for extent in buffer.shape))
    return [(buffer.name, *index) for index in indices]


def differences(old, new, inputs):
    """The results that `old` defines and `new` gives otherwise, and how many `old` defines.

    `new` gets only the inputs that `old` reads.
    """

    class Watched(dict):
        def get(self, cell):
            read.add(cell)
            return super().get(cell)

    with mpmath.workdps(80):
        read, before = set(), Watched({cell: mpmath.mpf(x) for cell, x in inputs.items()})
        _run(old.body, {}, before)
        after = {cell: mpmath.mpf(x) for cell, x in inputs.items() if cell in read}
        _run(new.body, {}, after)
        results = [c for buffer in old.params for c in cells(buffer) if c not in inputs]
        pairs = {c: (before[c], after.get(c)) for c in results if before.get(c) is not None}
        wrong = [c for c, (a, b) in pairs.items() if b is None or a != b and not abs(a - b) < 1e-25]
    return wrong, len(pairs)
