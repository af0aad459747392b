"""Puts a bounds check on each access that only data keeps in bounds, unless it gives the index."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tirsched import ir
from tirsched.analysis import model_of
from tirsched.checker.bounds import is_assumed
from tirsched.checker.checks import missing_checks, without_checks
from tirsched.hardware.expansion import expand


def with_bounds_checks(program: ir.Program) -> ir.Program:
    if not next(missing_checks(program, model := model_of(program)), None):
        return program

    def opened(stmt: ir.Stmt) -> ir.Stmt | ir.Body:
        """An instruction has no place for a check, but its meaning does."""
        if not isinstance(stmt, ir.IntrinsicCall):
            return stmt
        is_doubtful = any(is_assumed(a) for s in model.inside(stmt) for a in s.accesses)
        return expand(stmt) if is_doubtful else stmt

    program = replace(program, body=ir.map_stmts(program.body, opened))
    # A checked load in a guard may no longer show that the access under it is in bounds.
    return _checked(_checked(program))


def _checked(program: ir.Program) -> ir.Program:
    tests: dict[tuple[ir.Load, bool], dict[ir.Expr, None]] = defaultdict(dict)
    for due, test in missing_checks(program, model_of(without_checks(program))):
        tests[ir.Load(due.buffer, due.indices), due.is_write][test] = None

    def loaded(expr: ir.Expr) -> ir.Expr:
        needed = tests.get((expr, False), ()) if isinstance(expr, ir.Load) else ()
        parts = ir.operands(expr)
        if (new := ir.map_each(loaded, parts)) is not parts:
            expr = ir.with_operands(expr, new)
        for test in needed:
            expr = ir.Select(test, expr, ir.reduction_identity("+", expr.dtype), is_check=True)
        return expr

    def checked(stmt: ir.Stmt) -> ir.Stmt:
        new = ir.map_children(stmt, lambda body: ir.map_each(checked, body))
        new = ir.map_own_exprs(new, loaded)
        if isinstance(new, ir.For) and new is not stmt and new.kind == "vectorized":
            return replace(new, kind="serial")
        if isinstance(stmt, ir.Store) and isinstance(new, ir.Store):
            needed = tests.get((ir.Load(stmt.buffer, stmt.indices), True), ())
            if needed or new is not stmt:
                new = replace(new, is_async=False)
            for test in needed:
                new = ir.If(test, (new,), (), stmt.location, is_check=True)
        return new

    return replace(program, body=ir.map_each(checked, program.body))
