"""From a range as the text gives it to a loop with a start and an extent."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tirsched.ir import Body, Const, Expr, For, Location, Var, constant_value, index_op, loads
from tirsched.script.declarations import in_type
from tirsched.script.respelling import Respeller
from tirsched.script.values import Loop


@dataclass(frozen=True)
class OpenLoop:
    """A loop whose body is being read. One with a step counts its iterations from zero."""

    loop: Loop
    var: Var  # what the body's text refers to
    counter: Var  # the variable of the For
    start: Expr
    extent: Expr
    value: Expr  # of `var`, in terms of `counter`

    def close(self, body: Body, respeller: Respeller, location: Location | None) -> For:
        if self.var is not self.counter:
            body = respeller.substituted(body, self.var, self.value)
        marks = self.loop.kind, self.loop.thread, self.loop.annotations
        return For(self.counter, self.start, self.extent, body, *marks, location)


def open_loop(name: str, loop: Loop, respeller: Respeller, let: Callable[[Expr], Var]) -> OpenLoop:
    """`let` makes a named value ahead of the loop."""
    counter, rule = Var(name, loop.dtype), respeller.rule
    first, stop = rule.index(loop.start), rule.index(loop.stop)
    if loop.step == 1:
        start, extent = first, rule.extent(first, stop)
    else:
        start, extent = Const(0), respeller.trip_count(first, stop, loop.step)
    if (constant_value(extent) or 0) < 0:
        extent = Const(0)
    start, extent = in_type(start, loop.dtype), in_type(extent, loop.dtype)
    respeller.define_loop(counter, start, extent)
    if loop.step == 1:
        return OpenLoop(loop, counter, counter, start, extent, counter)
    if loads(first):  # the body may change what it reads
        first = respeller.named(first, let)
    value = index_op("+", first, index_op("*", counter, loop.step))
    var = Var(name, loop.dtype)
    respeller.define_stepped(var, value)
    return OpenLoop(loop, var, counter, start, extent, value)
