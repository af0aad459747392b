"""Places the barriers that a kernel needs, and no others."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tirsched import ir
from tirsched.analysis import Model, Site, Statement, model_of
from tirsched.checker.hazards import Hazard, block_hazards
from tirsched.lowering.guards import with_uniform_syncs

_MOST_BARRIERS = 512


def with_barriers(program: ir.Program) -> ir.Body:
    for launch in [stmt for stmt in ir.walk(*program.body) if isinstance(stmt, ir.Launch)]:
        body = ir.replace_stmt(program.body, launch, _Placer(program, launch).synchronised())
        program = replace(program, body=body)
    return program.body


class _Placer:
    def __init__(self, program: ir.Program, launch: ir.Launch) -> None:
        self.program, self.original = program, launch

    def _survey(self, launch: ir.Launch) -> tuple[Model, Site, list[Hazard]]:
        body = ir.replace_stmt(self.program.body, self.original, launch)
        model = model_of(replace(self.program, body=body))
        site = model.site(launch)
        return model, site, [h for h in block_hazards(model, site) if h.level is not None]

    def synchronised(self) -> ir.Launch:
        """Inner loops go first, since their barriers may also serve the outer ones."""
        launch = self.original
        for _ in range(_MOST_BARRIERS):
            model, site, hazards = self._survey(launch)
            if not hazards:
                return self._pruned(launch)
            is_one_warp = site.inside.thread_index.bounds[1] < launch.warp_size
            for hazard in sorted(hazards, key=partial(_urgency, model)):
                is_local = hazard.reach == "warp" and not is_one_warp
                barrier = ir.Barrier("warp" if is_local else "block")
                target = _place(model, launch, hazard)
                if not _follows(launch, target, barrier):
                    break
            else:
                break  # no barrier has helped, and the final check will say why
            body = ir.map_stmts(
                ir.replace_stmt(launch.body, target, (barrier, target)), _unvectored
            )
            launch = with_uniform_syncs(replace(launch, body=body))
        return launch

    def _pruned(self, launch: ir.Launch) -> ir.Launch:
        barriers = [stmt for stmt in ir.walk(launch) if isinstance(stmt, ir.Barrier)]
        for barrier in barriers if len(barriers) > 1 else ():
            without = replace(launch, body=ir.replace_stmt(launch.body, barrier, ()))
            if not self._survey(without)[2]:
                launch = without
        return launch


def _follows(launch: ir.Launch, stmt: ir.Stmt, barrier: ir.Barrier) -> bool:
    siblings = ir.children(next(s for s in ir.walk(launch) if stmt in ir.children(s)))
    previous = siblings[: siblings.index(stmt)][-1:]
    return any(isinstance(s, ir.Barrier) and s.scope == barrier.scope for s in previous)


def _unvectored(stmt: ir.Stmt) -> ir.Stmt:
    is_vector = isinstance(stmt, ir.For) and stmt.kind == "vectorized"
    if is_vector and any(isinstance(inner, ir.Barrier) for inner in ir.walk(stmt)):
        return ir.updated(stmt, kind="serial")
    return stmt


def _is_carried(hazard: Hazard) -> bool:
    first, second = hazard.pair.first.statement, hazard.pair.second.statement
    assert hazard.level is not None
    return hazard.level < min(first.common_depth(second), len(first.scope.loops))


def _urgency(model: Model, hazard: Hazard) -> tuple[int, bool, int, bool]:
    carried = _is_carried(hazard)
    depth = (hazard.level or 0) + carried
    return -depth, carried, model.position[hazard.pair.second.statement], hazard.reach == "warp"


def _path(model: Model, launch: ir.Launch, statement: Statement) -> list[ir.Stmt]:
    """The nodes of the kernel that stand for a statement, outermost first."""
    path: list[ir.Stmt] = []
    body = launch.body
    while found := [node for node in body if statement in model.inside(node)]:
        path.append(found[0])
        body = ir.children(found[0])
    return path


def _place(model: Model, launch: ir.Launch, hazard: Hazard) -> ir.Stmt:
    """The statement that the barrier goes before: the outermost that parts the two accesses."""
    first, second = hazard.pair.first.statement, hazard.pair.second.statement
    above, below = _path(model, launch, first), _path(model, launch, second)
    if queue := first.scope.queue:  # a barrier passes on only what has been waited for
        for holder, node in reversed(list(zip([launch, *below], below))):
            siblings = ir.children(holder)
            waits = (s for s in siblings[: siblings.index(node)] if isinstance(s, ir.Wait))
            if any(wait.queue == queue for wait in waits):
                return node
    if _is_carried(hazard):
        var = second.loops[hazard.level or 0].var
        loops = (n for n, node in enumerate(below[:-1]) if getattr(node, "var", None) is var)
        return below[next(loops, -2) + 1]
    return next((node for node in below if node not in above), below[-1])
