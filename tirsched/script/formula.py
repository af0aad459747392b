"""Reads one expression, over the names of a program that is already parsed."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from tirsched.errors import ParseError
from tirsched.ir import Buffer, Expr, Var
from tirsched.script.arithmetic import convert
from tirsched.script.expressions import Evaluator
from tirsched.script.scope import Scope
from tirsched.script.source import SourceText


def parse_expression(text: str, names: Mapping[str, Buffer | Var], dtype: str) -> Expr:
    source, nothing = SourceText(text.strip(), "<expression>"), dict[str, object]()
    scope = Scope(nothing.__getitem__)
    for name, value in names.items():
        scope.define(name, value)
    match source.statements():
        case [ast.Expr(value=node)]:
            return convert(Evaluator(source, scope)(node), dtype)
    raise ParseError(f"expected one expression, not {text!r}")
