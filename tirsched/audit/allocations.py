"""TVM's build allocates scratch in the innermost loop that holds all its uses, and checks nothing.

A function that is right as written then goes wrong if a value had to outlive an iteration, or if
the iterations of a parallel loop each needed a copy.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from tirsched import ir
from tirsched.analysis import model_of
from tirsched.checker import Fault
from tirsched.checker.independence import can_be_private, race_on
from tirsched.diagnostics import explained


def risky_moves(program: ir.Program) -> list[tuple[ir.Allocate, ir.For]]:
    """The allocations that TVM would move into a loop which carries some of their values."""
    model, paths = model_of(program), list(ir.walk_paths(program.body))
    moves = []
    for *above, allocation in paths:
        if isinstance(allocation, ir.Allocate):
            uses = [path for path in paths if _touches(path[-1], allocation.buffer)]
            loops = [loop for loop in _loops_entered(uses) if loop not in above]
            if loops and not can_be_private(model, model.site(loops[-1]), allocation.buffer):
                moves.append((allocation, loops[-1]))
    return moves


def unshielded_races(
    program: ir.Program, stays: Callable[[ir.Buffer], bool]
) -> Iterator[tuple[ir.Buffer, Fault]]:
    """The races on scratch that TVM leaves outside a loop, where `build` would make it private."""
    model, paths = model_of(program), list(ir.walk_paths(program.body))
    for *above, allocation in paths:
        if not isinstance(allocation, ir.Allocate):
            continue
        buffer = allocation.buffer
        uses = [path for path in paths if _touches(path[-1], buffer)]
        around = (s for path in uses for s in path if isinstance(s, ir.For) and s not in above)
        for loop in dict.fromkeys(s for s in around if s.kind in ("parallel", "vectorized")):
            if not (race := race_on(model.site(loop), buffer)):
                continue
            if stays(buffer) or any(loop not in path for path in uses):
                yield buffer, explained(race, program)
            elif loop not in _loops_entered(uses):
                yield buffer, replace(race, severity="undecided")


def moved(program: ir.Program, allocation: ir.Allocate, loop: ir.For) -> ir.Program:
    body = ir.replace_stmt(program.body, allocation, ())
    inside = next(s for s in ir.walk(*body) if isinstance(s, ir.For) and s.var is loop.var)
    body = ir.replace_stmt(body, inside, replace(inside, body=(allocation, *inside.body)))
    return replace(program, body=body)


def _touches(stmt: ir.Stmt, buffer: ir.Buffer) -> bool:
    is_written = isinstance(stmt, ir.Store) and stmt.buffer is buffer
    return is_written or any(load.buffer is buffer for load in ir.loads(*ir.expressions(stmt)))


def _loops_entered(uses: list[ir.Body]) -> Iterator[ir.For]:
    """The loops around every use, as far down as TVM is sure to go.

    It may stay outside a bound loop, and outside one that feeds an iterator that is not spatial.
    """
    axes = [axis for path in uses for s in path if isinstance(s, ir.Block) for axis in s.axes]
    held = set(ir.variables(*(axis.binding for axis in axes if axis.kind != "spatial")))
    for first, *others in zip(*(path[:-1] for path in uses)):
        is_shared = all(other is first for other in others)
        if is_shared and isinstance(first, ir.Block) and not first.axes:
            continue
        if not is_shared or not isinstance(first, ir.For):
            return
        if first.var in held or first.kind == "bound":
            return
        yield first
