"""Holds the verdicts on a random nest, and their witnesses, to plain enumeration."""

from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import tirsched
from support.arrays import random_arguments
from support.oracle import loop_is_independent, same_result
from support.programs import random_nest
from tirsched import ir
from tirsched.primitives import loops
from tirsched.simulator.expressions import evaluate_index


class Touch(NamedTuple):
    action: str
    iteration: tuple  # sorted pairs of a loop's name and its value
    line: int


def touches(program, buffer, cell, sizes=None):
    """Every access to one cell, in the order that the program makes them."""

    def run(body, values, iteration):
        for stmt in body:
            if isinstance(stmt, ir.For):
                start, extent = (evaluate_index(e, values) for e in (stmt.start, stmt.extent))
                for n in range(start, start + extent):
                    yield from run(
                        stmt.body, values | {stmt.var: n}, iteration | {stmt.var.name: n}
                    )
            elif isinstance(stmt, ir.Block) and evaluate_index(stmt.guard, values):
                inner = values | {a.var: evaluate_index(a.binding, values) for a in stmt.axes}
                first = all(not inner[a.var] for a in stmt.axes if a.kind == "reduce")
                yield from run(stmt.init * first + stmt.body, inner, iteration)
            elif isinstance(stmt, ir.Store):
                for access in (*ir.loads(stmt.value), stmt):
                    at = tuple(evaluate_index(index, values) for index in access.indices)
                    if (access.buffer.name, at) == (buffer, cell):
                        action = "writes" if access is stmt else "reads"
                        yield Touch(action, tuple(sorted(iteration.items())), stmt.location.line)

    return list(run(program.body, {size: sizes[size.name] for size in program.sizes}, {}))


def replay(program, witness):
    """When each of a witness's events touches its cell. Raises if one never does."""
    seen = touches(program, witness.buffer, witness.cell, witness.sizes)
    return [
        seen.index(Touch(e.action, tuple(sorted(e.iteration.items())), e.location.line))
        for e in witness.events
    ]


def _swaps_its_events(before, after, witness):
    pairs = combinations(zip(replay(before, witness), replay(after, witness)), 2)
    return any((a < b) != (c < d) for (a, c), (b, d) in pairs)


def _is_race(program, loop, witness):
    first, second = witness.events
    outer = list(first.iteration)[: list(first.iteration).index(loop)]
    return (
        len(replay(program, witness)) == 2
        and "writes" in (first.action, second.action)
        and first.iteration[loop] != second.iteration[loop]
        and all(first.iteration[name] == second.iteration[name] for name in outer)
    )


def _simulator_sees_race(program):
    try:
        tirsched.simulate(program, *random_arguments(program, 0))
    except tirsched.SimulationError:
        return True
    return False


def _witness(sch, method, *handles):
    """None if the step is accepted. Anything but a refutation is an error."""
    try:
        getattr(sch.copy(), method)(*handles)
    except tirsched.IllegalSchedule as refusal:
        assert refusal.witness
        return refusal.witness
    return None


def disagreements(rng, labels, verdicts):
    """Judges a reorder and a mark on each loop. Appends to `verdicts` whether each is legal."""
    program = tirsched.parse(random_nest(rng, labels))
    sch, found = tirsched.Schedule(program), []
    handles = order = sch.get_loops("update")
    while order == handles:
        order = rng.sample(handles, len(handles))
    after = next(loops.reorder(sch.program, [sch._loop(x) for x in order])).program
    witness = _witness(sch, "reorder", *order)
    verdicts.append(same_result(program, after) or same_result(program, after, any_axis=True))
    if verdicts[-1] == bool(witness):
        found.append(f"the verdict on reorder{tuple(order)}")
    elif witness and not _swaps_its_events(program, after, witness):
        found.append(f"the witness against reorder{tuple(order)}: {witness}")
    for handle in handles:
        method = rng.choice(["parallel", "vectorize"])
        witness, loop = _witness(sch, method, handle), sch._loop(handle)
        verdicts.append(loop_is_independent(program, handle.name))
        marked = ir.replace_stmt(sch.program.body, loop, replace(loop, kind="parallel"))
        if verdicts[-1] == bool(witness):
            found.append(f"the verdict on {method}({handle.name})")
        elif witness and not _is_race(program, handle.name, witness):
            found.append(f"the witness against {method}({handle.name}): {witness}")
        elif bool(witness) != _simulator_sees_race(replace(sch.program, body=marked)):
            found.append(f"the simulator's view of {method}({handle.name})")
    return found
