"""Asks the rules for the equations of a plan, which give each accumulator a claim."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.checker.algebra import carry
from tirsched.checker.algebra.equations import Equations
from tirsched.errors import ScheduleError, Undecided
from tirsched.polyhedra import Dim
from tirsched.primitives.algebra import stages
from tirsched.primitives.algebra.plan import Plan
from tirsched.primitives.algebra.stages import Stage
from tirsched.primitives.algebra.tiling import Cut


@dataclass
class Accumulator:
    stage: Stage
    buffer: ir.Buffer  # the stage's own, or one with a cell for each part
    keys: int  # how many entries of the stage's claim are its key
    groups: carry.Groups
    number: int  # of the reduction that is carried
    final: int | None  # of the one that combines the parts
    chain: int = 0  # of its value after each tile


def accumulators(
    equations: Equations, plan: Plan, own: Sequence[Stage], cut: Cut
) -> dict[object, Accumulator]:
    """By the identities of their blocks."""
    found = {stage.block.identity: _accumulator(equations, stage, cut) for stage in own}
    for running in plan.running.values():
        for block, unit in zip(running.blocks, (running.unit, None)):
            each = found[block.identity]
            each.chain = carry.running(equations, each.number, each.groups, unit)
    for total in plan.sums:
        sums, anchors = [found[block.identity] for block in total.blocks], []
        for running, _, before, after in total.anchors:
            sources = [found[block.identity] for block in running.blocks]
            values = {ir.Var(s.stage.name, s.buffer.dtype): s.chain for s in sources}
            family = sources[0].stage.claim.definition
            anchors.append(carry.Anchor(family, before, after, running.anchor(*values), values))
        numbers, rows = [each.number for each in sums], total.rows
        try:
            chains = carry.carry(equations, numbers, sums[0].groups, anchors, rows, total.last)
        except Undecided:
            total.last = total.guarded()
            chains = carry.carry(equations, numbers, sums[0].groups, anchors, rows, total.last)
        for each, chain in zip(sums, chains):
            each.chain = chain
    return found


def _accumulator(equations: Equations, stage: Stage, cut: Cut) -> Accumulator:
    number, buffer = stage.claim.definition, stage.buffer
    whole = equations.reduction(number)
    if stage.terms[0].var not in stage.claim.name:
        raise ScheduleError(f'take this step before changing the iterators of "{stage.name}"')
    keys, term = len(whole.key_dims), whole.dims[stage.claim.name.index(stage.terms[0].var)].value
    if not cut.parts:
        groups = carry.Groups(term // cut.size, cut.tiles - 1)
        return Accumulator(stage, buffer, keys, groups, number, None)
    count, length = ir.constant_value(cut.parts.extent), cut.size * cut.tiles.constant
    if not count:
        raise ScheduleError(f"loop {cut.parts.var.name} must make a fixed number of parts")
    assignment = ((poly.EVERYWHERE, (term // length,)),)
    partial, final = equations.factor(number, Dim("part", 0, count - 1), assignment)
    name = stages.fresh_name(equations.program, f"{buffer.name}_rf")
    wider = ir.Buffer(name, (cut.parts.extent, *buffer.shape), buffer.dtype)
    groups = carry.Groups(term % length // cut.size, cut.tiles - 1)
    return Accumulator(stage, wider, keys, groups, partial, final)
