"""Cutting a loop into consecutive ones, and merging neighbouring loops into one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from tirsched import ir
from tirsched.errors import ScheduleError
from tirsched.polyhedra import Simplifier
from tirsched.primitives import edit
from tirsched.primitives.edit import Proposal, Proposals
from tirsched.primitives.loops import require_unbound


def loop_partition(program: ir.Program, loop: ir.For, factors: Sequence[int | None]) -> Proposals:
    """The parts stand in blocks without iterators, under the names that TVM gives them."""
    require_unbound(loop)
    known = edit.simplifier(program, edit.path_to(program, loop)[:-1])
    stem = "".join(f"{block.name}_" for block in edit.child_blocks(loop.body)[:1])
    cuts = [_clamped(known, cut, loop.extent) for cut in _cuts(loop, factors)]
    parts = []
    for n, (first, stop) in enumerate(pairwise([ir.integer(0), *cuts, loop.extent])):
        start = known.index(ir.index_op("+", loop.start, first))
        extent = known.index(ir.index_op("-", stop, first))
        parts.append(_part(loop, f"{loop.var.name}{n}", start, extent))
    wrapped = tuple(ir.Block(f"{stem}{part.var.name}_partition", (), (part,)) for part in parts)
    common = ir.Block(f"{stem}{loop.var.name}_common", (), wrapped, location=loop.location)
    yield Proposal(edit.replaced(program, loop, common), parts)


def _cuts(loop: ir.For, factors: Sequence[int | None]) -> list[ir.Expr]:
    """How many iterations come before each part but the first."""
    sizes = [factor for factor in factors if factor is not None]
    if not sizes or len(factors) - len(sizes) > 1 or min(sizes) < 1:
        raise ScheduleError(f"give positive lengths and at most one None, not {list(factors)}")
    extent, total = ir.constant_value(loop.extent), sum(sizes)
    if extent == total and None not in factors:
        return [ir.integer(cut) for cut in accumulate(sizes[:-1])]
    if total >= (2**62 if extent is None else extent):
        raise ScheduleError(f"the lengths add up to {total}, which leaves nothing of the loop")
    rest = factors.index(None) if None in factors else len(sizes)
    before = [ir.integer(cut) for cut in accumulate(sizes[:rest])]
    # Of a loop too short for them all, the last parts are the ones cut short.
    end = (
        loop.extent if extent is not None or not before else ir.index_op("max", loop.extent, total)
    )
    return [*before, *(ir.index_op("-", end, sum(sizes[n:])) for n in range(rest, len(sizes)))]


def _clamped(known: Simplifier, cut: ir.Expr, extent: ir.Expr) -> ir.Expr:
    if known.bounds(cut)[0] < 0:
        cut = ir.index_op("max", cut, 0)
    if known.bounds(ir.index_op("-", extent, cut))[0] < 0:
        cut = ir.index_op("min", cut, extent)
    return cut


def _part(loop: ir.For, name: str, start: ir.Expr, extent: ir.Expr) -> ir.For:
    def renamed(stmt: ir.Stmt) -> ir.Stmt:
        return replace(stmt, name=f"{stmt.name}_{name}") if isinstance(stmt, ir.Block) else stmt

    var = ir.Var(name, loop.var.dtype)
    body = ir.map_stmts(ir.substitute(ir.fresh_copy(loop.body), {loop.var: var}), renamed)
    start, extent = ir.as_type(start, var.dtype), ir.as_type(extent, var.dtype)
    return replace(loop, var=var, start=start, extent=extent, body=body)


def merge(program: ir.Program, loops: Sequence[ir.For]) -> Proposals:
    """Their bodies run in the order given, where the last loop stood if that is legal."""
    if len(set(loops)) < max(2, len(loops)):
        raise ScheduleError("give two different loops or more")
    paths = [edit.path_to(program, loop) for loop in loops]
    depth = sum(len(set(nodes)) == 1 for nodes in zip(*paths))
    above, nests = paths[0][:depth], [_nest(path, depth) for path in paths]
    tops = [nest[0] for nest in nests]
    siblings = ir.children(above[-1]) if above else program.body
    if len(set(tops)) < len(tops) or len({len(nest) for nest in nests}) > 1:
        raise ScheduleError("the loops must be in separate nests, and equally deep in them")
    if above and isinstance(above[-1], ir.If) and len({x in above[-1].body for x in tops}) > 1:
        raise ScheduleError("the loops are in different branches")
    merged, body = _merged(edit.simplifier(program, above), nests)
    new = edit.simplified(program, above, *edit.nest(merged, *body))
    end = max(map(siblings.index, tops))
    for top in reversed(tops):
        if any(isinstance(s, ir.Let | ir.Allocate) for s in siblings[siblings.index(top) : end]):
            continue  # a body might use what is defined there
        result = program
        for old in tops:
            result = edit.replaced(result, old, *(new if old is top else ()))
        yield Proposal(result, merged[-1])


def _nest(path: edit.Path, depth: int) -> list[ir.For]:
    nest = edit.only(ir.For, path[depth:])
    if not nest:
        raise ScheduleError("one of the loops is inside another")
    if len(nest) < len(path[depth:]) or any(len(loop.body) > 1 for loop in nest[:-1]):
        raise ScheduleError(
            f"loop {nest[-1].var.name} is not in a perfect nest beside the other loops"
        )
    return nest


def _merged(known: Simplifier, nests: list[list[ir.For]]) -> tuple[list[ir.For], ir.Body]:
    merged: list[ir.For] = []
    values: dict[ir.Var, ir.Expr] = {}
    for first, *others in zip(*nests):
        dtype = max((loop.var.dtype for loop in (first, *others)), key=ir.dtypes.bits)
        extent = ir.substitute_expr(first.extent, values)
        new = edit.serial(ir.Var(f"{first.var.name}_m", dtype), extent)
        for loop in others:
            names = f"loops {first.var.name} and {loop.var.name}"
            surplus = ir.index_op("-", extent, ir.substitute_expr(loop.extent, values))
            if known.bounds(surplus) != (0, 0):
                raise ScheduleError(f"{names} have different extents")
            if (loop.kind, loop.thread) != (first.kind, first.thread):
                raise ScheduleError(f"{names} are marked differently; mark them after merging")
        for loop in (first, *others):
            values[loop.var] = ir.index_op("+", new.var, ir.substitute_expr(loop.start, values))
        annotations = dict(item for loop in (first, *others) for item in loop.annotations)
        known.enter(new)
        merged.append(
            replace(
                first,
                var=new.var,
                start=new.start,
                extent=new.extent,
                annotations=tuple(annotations.items()),
            )
        )
    return merged, ir.substitute(tuple(stmt for nest in nests for stmt in nest[-1].body), values)
