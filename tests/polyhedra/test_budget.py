"""Wherever isl's budget runs out, the question is undecided."""

from tirsched import Undecided
from tirsched import polyhedra as poly
from tirsched.polyhedra import engine
from tirsched.polyhedra.caches import CACHES


def test_every_budget_gives_the_answer_or_none(monkeypatch):
    n, x = poly.Dim("n", 0, 100), poly.Dim("x", 0, 100)
    region = poly.EVERYWHERE.where(n.value - x.value * 3, low=0)
    for budget in range(1, 5000):
        monkeypatch.setattr(engine, "MAX_OPERATIONS", budget)
        try:
            pieces = engine.lexmax(region, [x])
        except Undecided:
            continue
        break
    CACHES.clear()
    assert budget > 1
    assert [at.evaluate({n: 50}) for where, (at,) in pieces if where.contains({n: 50})] == [16]
