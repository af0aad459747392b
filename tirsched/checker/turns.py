"""Warpgroups that take turns cannot wait for ever, and leave no barrier half reached.

The kernel must have the form

    open  ...  (take  turn  pass)*  ...  close

where each take has its pass in the same body, and a turn holds nothing by which one warpgroup could
wait for another. All threads reach each step, so each warpgroup has the same number of turns.

Then one execution is the lockstep one, but for each turn being run by the producer and the first
warpgroup, then by the second, and so on. In it, every wait is for something that has happened: an
acquire in a turn is for releases before it. No step takes back what another waits for, so if one
execution ends, all do. There is one token, so nobody arrives twice at a barrier before it opens.
"""

from __future__ import annotations

from collections.abc import Iterator

from tirsched import ir
from tirsched.checker.faults import Fault
from tirsched.hardware.roles import WARPGROUP
from tirsched.hardware.thread_axes import count_along, thread_axes

_MOST_WARPGROUPS = 8  # each has a barrier


def turn_faults(launch: ir.Launch) -> Iterator[Fault]:
    if not any(isinstance(stmt, ir.Turn) for stmt in ir.walk(launch)):
        return
    groups, rest = divmod(count_along(thread_axes(launch)), WARPGROUP)
    if rest or not 2 <= groups <= _MOST_WARPGROUPS:
        yield Fault("contract", "only two or more whole warpgroups can take turns")
    match launch.body:
        case (ir.Turn("open"), *body, ir.Turn("close")):
            yield from (Fault("asynchrony", problem) for problem in _problems(tuple(body)))
        case _:
            yield Fault("asynchrony", "a kernel must open its turns first, and close them last")


def cannot_be_in_a_turn(stmt: ir.Stmt) -> bool:
    """Whether it holds a step that other warpgroups may have to make before this one goes on."""
    return any(
        isinstance(inner, ir.Turn | ir.ThreadReduce)
        or (isinstance(inner, ir.Barrier) and inner.scope == "block")
        or (isinstance(inner, ir.Handoff) and inner.action == "release")
        for inner in ir.walk(stmt)
    )


def _problems(body: ir.Body) -> Iterator[str]:
    due = "take"
    for stmt in body:
        if isinstance(stmt, ir.Turn):
            if stmt.action != due:
                yield f"warpgroups would {stmt.action} a turn where they must {due} one"
            due = "pass" if due == "take" else "take"
        elif due == "pass" and cannot_be_in_a_turn(stmt):
            yield "a warpgroup may wait for ever in its turn, for one whose turn has not come"
        elif isinstance(stmt, ir.If):
            yield from (*_problems(stmt.body), *_problems(stmt.otherwise))
        else:
            yield from _problems(ir.children(stmt))
    if due == "pass":
        yield "a turn must be passed on in the body where it is taken"
