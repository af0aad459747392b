"""Names for variables and buffers that are valid Python and never shadow one another."""

from __future__ import annotations

import keyword
import unicodedata
from collections import Counter
from collections.abc import Iterable

from tirsched.ir.effects import own_reads, own_writes
from tirsched.ir.expr import Buffer, Expr, Load, Var
from tirsched.ir.stmt import (
    Allocate,
    Block,
    Body,
    For,
    If,
    Launch,
    Let,
    Producer,
    Stmt,
)
from tirsched.ir.traverse import children, expressions, subexpressions, walk

Names = dict[Var | Buffer, str]

_RESERVED = ("T", "range", "__debug__")


def identifier(name: str) -> str:
    """`name`, or something like it that Python reads as one unchanged identifier."""
    if not (name.isascii() and name.isidentifier()):
        name = unicodedata.normalize("NFKC", name)
        name = "".join(c if f"_{c}".isidentifier() else "_" for c in name)
        name = name if name.isidentifier() else f"v{name}"
    return f"{name}_" if keyword.iskeyword(name) or name in _RESERVED else name


class NamePool:
    """Hands out identifiers that are not in use."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._suffixes: Counter[str] = Counter()

    def take(self, wanted: str) -> str:
        name = stem = identifier(wanted)
        while name in self._taken:
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._taken.add(name)
        return name

    def release(self, name: str) -> None:
        self._taken.discard(name)
        self._suffixes.pop(name.rpartition("_")[0], None)


def choose_names(body: Body, outer: Iterable[Buffer | Expr] = ()) -> Names:
    """Names everything in `outer`, then everything in `body`.

    Buffers and free variables get a name each. Variables of disjoint scopes may share one.
    """
    statements = list(walk(*body))
    definitions = Counter(var for stmt in statements for var in _defined(stmt))
    pool = NamePool()
    names: Names = {}
    mentions = [*outer, *(item for stmt in statements for item in _mentioned(stmt)), *definitions]
    for symbol in _symbols(mentions):
        if isinstance(symbol, Buffer) or definitions[symbol] != 1:
            names[symbol] = pool.take(symbol.name)

    def name_scope(variables: Iterable[Var], scope: Body) -> None:
        local = [var for var in variables if var not in names]
        names.update((var, pool.take(var.name)) for var in local)
        for stmt in scope:
            if isinstance(stmt, Let) and stmt.var not in names:
                local.append(stmt.var)
                names[stmt.var] = pool.take(stmt.var.name)
            elif isinstance(stmt, If):
                name_scope((), stmt.body)
                name_scope((), stmt.otherwise)
            elif isinstance(stmt, For | Block | Launch | Producer):
                name_scope(_defined(stmt), children(stmt))
        for var in local:
            pool.release(names[var])

    name_scope((), body)
    return names


def _defined(stmt: Stmt) -> list[Var]:
    if isinstance(stmt, Block | Launch):
        return [axis.var for axis in stmt.axes]
    return [stmt.var] if isinstance(stmt, For | Let) else []


def _mentioned(stmt: Stmt) -> list[Buffer | Expr]:
    found: list[Buffer | Expr] = []
    match stmt:
        case Allocate():
            found.append(stmt.buffer)
        case Block():
            for region in (*(stmt.reads or ()), *(stmt.writes or ())):
                found += region.buffer, *region.starts, *region.extents
    return [*found, *own_writes(stmt), *expressions(stmt), *own_reads(stmt)]


def _symbols(items: Iterable[Buffer | Expr]) -> Iterable[Var | Buffer]:
    """The variables and buffers in the items, once each, in order of appearance."""
    found: dict[Var | Buffer, None] = {}

    def add(item: Buffer | Expr) -> None:
        if not isinstance(item, Buffer):
            for node in subexpressions(item):
                if isinstance(node, Var):
                    found[node] = None
                elif isinstance(node, Load):
                    add(node.buffer)
        elif item not in found:
            found[item] = None
            for extent in (*item.shape, *(item.strides or ())):
                add(extent)

    for item in items:
        add(item)
    return found
