"""Asynchronous statements are used as their meanings assume.

For a ring: every action takes the items in order, and whatever it waits for comes before it in the
lockstep execution. Each thread follows that order, so none can wait for ever.
"""

from __future__ import annotations

from collections.abc import Iterator

from tirsched import ir
from tirsched import polyhedra as poly
from tirsched.analysis import Model, Site, Statement, before
from tirsched.checker.faults import Example, Fault, details, who
from tirsched.checker.ordering import (
    Frontier,
    Syncs,
    Timeline,
    frontiers,
    is_fence,
    is_handoff,
    number_at,
    number_of,
    place_of,
    synchronisation,
    timeline,
)
from tirsched.errors import Witness
from tirsched.polyhedra import Affine, NotAffine, Region

_IN_A_PRODUCER = ir.For | ir.If | ir.Handoff | ir.BulkCopy
_WAITS_FOR = {
    "acquire": "release",
    "publish": "acquire",
    "receive": "publish",
    "release": "receive",
}


def asynchrony_faults(model: Model, launch: Site) -> Iterator[Fault]:
    inside = set(ir.walk(launch.node))
    written = {s.write.buffer for s in launch.statements if s.write}
    syncs, rings = synchronisation(model, launch), []
    for site in (site for site in model.sites if site.node in inside):
        node = site.node
        if problem := _misuse(site, written):
            yield Fault("asynchrony", problem, location=getattr(node, "location", None))
        elif isinstance(node, ir.Handoff):
            rings.append(node.ring)
            line = timeline(syncs, site.statements[0], place_of(model, site.statements[0]))
            yield from _handoff_faults(line, node)
        elif isinstance(node, ir.BulkCopy) and node.ring:
            line = _at_issue(model, syncs, site)
            for action, lag in (("acquire", 0), ("publish", 1)):
                problem = f"a copy into {node.ring.name} stands outside its item"
                yield from _expect(line, node.ring, action, -lag, -lag, problem)
        elif isinstance(node, ir.IntrinsicCall) and site.inside.queue == "mma":
            line = _at_issue(model, syncs, site)
            if line.last(line.now, is_fence("mma")).absent:
                summary = f"the first {node.intrinsic} has no wgmma fence before it"
                yield Fault("asynchrony", summary, location=node.location)
    end = Statement(None, launch.inside, launch.inside.loops, launch.inside.domain)
    final = tuple(s for s in syncs if not isinstance(s.node, ir.Wait) or s.node.writes)
    line = Timeline(end, final, len(final))
    for store in (s for s in launch.statements if s.scope.queue == "store"):
        if _outlasts(model, store, line):
            summary = "the kernel may end while a TMA store is still in flight"
            yield Fault("asynchrony", summary, location=store.location)
    for ring in dict.fromkeys(rings):
        begun = _numbers(line, ring, "acquire") + _numbers(line, ring, "publish")
        received = _numbers(line, ring, "receive")
        if any(
            poly.differing(a & b, [x], [y])
            for a, x in begun
            for b, y in received
            if not poly.is_empty(a & b)
        ):
            yield Fault(
                "asynchrony", f"the kernel may end while a copy into {ring.name} is in flight"
            )


def _at_issue(model: Model, syncs: Syncs, site: Site) -> Timeline:
    issue = Statement(site.node, site.outside, site.outside.loops, site.outside.domain)
    return timeline(syncs, issue, place_of(model, site.statements[0]))


def _outlasts(model: Model, store: Statement, end: Timeline) -> bool:
    open_ = list(store.domain)
    for moments, _ in frontiers(end, "store", None, "thread"):
        for where, sync, point in moments:
            first = model.is_earlier(store, sync)
            open_ = poly.subtract(open_, before(where, store, store.point, sync, point, first))
    return bool(open_)


def _misuse(site: Site, written: set[ir.Buffer]) -> str | None:
    node, scope = site.node, site.outside
    is_plain = isinstance(node, _IN_A_PRODUCER) and not ir.loads(*ir.expressions(node))
    if scope.is_producer and not scope.collective and not is_plain:
        return "a producer can only make TMA copies, at places that depend on no data"
    if isinstance(node, ir.Handoff | ir.BulkCopy):
        try:
            (_,) = scope.cases(node.number)
        except (NotAffine, ValueError):
            return "the items of a ring cannot be counted: too many loops have symbolic extents"
    if isinstance(node, ir.Handoff) and scope.is_producer != (
        node.action in ("acquire", "publish")
    ):
        return f"the wrong threads {node.action} the items of {node.ring.name}"
    if isinstance(node, ir.Store) and node.is_async and not node.buffer.is_shared:
        return f"an asynchronous store can fill only shared memory, not {node.buffer.name}"
    if isinstance(node, ir.BulkCopy):
        source, target = (tile.buffer for tile in node.tiles)
        if not target.is_shared == scope.is_producer == bool(node.ring):
            return "a TMA copy into shared memory, and no other, belongs to a producer's ring"
        if target.is_shared and source in written:
            return f"a TMA copy reads {source.name}, which the same kernel writes"
    return None


def _handoff_faults(line: Timeline, node: ir.Handoff) -> Iterator[Fault]:
    ring, action, other = node.ring, node.action, _WAITS_FOR[node.action]
    problem = f"the loops around the copies into {ring.name} skip iterations, so lose count"
    yield from _expect(line, ring, action, -1, -1, problem)
    problem = f"to {action} an item of {ring.name} would wait for ever for a later {other}"
    if action == "acquire":
        problem = f"{ring.name} has too few stages: a copy would wait for ever for a free one"
    yield from _expect(
        line, ring, other, -ring.slots * (action == "acquire"), poly.INFINITY, problem
    )


def _numbers(line: Timeline, ring: ir.Ring, action: str) -> list[tuple[Region, Affine]]:
    """The last item that an action has taken so far, which at first is -1."""
    last: Frontier = line.last(line.now, is_handoff(ring, action))
    none = [(region, poly.constant(-1)) for region in last.absent]
    return none + [(moment.region, number_at(moment)) for moment in last.moments]


def _expect(
    line: Timeline, ring: ir.Ring, action: str, low: int, high: poly.Bound, problem: str
) -> Iterator[Fault]:
    """That item, less the statement's own, lies between two limits."""
    statement, number = line.statement, number_of(line.statement)
    for region, last in _numbers(line, ring, action):
        if wrong := poly.subtract([region], [region.where(last - number, low, high)]):
            example = Example(wrong, statement)
            event = example.event(statement, statement.point, writes=True)
            mine, theirs = example.at([number, last])
            witness = Witness("ring", ring.name, (mine % ring.slots,), (event,), example.sizes)
            past = (
                f"its last {action} was of item {theirs}"
                if theirs >= 0
                else f"there is no {action} yet"
            )
            said = f"{who(event, witness)} is at item {mine}, and {past}"
            yield Fault("asynchrony", problem, details(witness, said), witness)
            return
