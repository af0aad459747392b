"""The decider against mpmath, and wrong proposals against the rules."""

import itertools
import math
import random

import mpmath
import pytest
from support import textbook

from tirsched import Schedule, Undecided, ir
from tirsched.checker.algebra import ideal
from tirsched.primitives.algebra import online, repairs, skipping

X, Y = ir.Var("x", "float32"), ir.Var("y", "float32")
LEAVES = [X, X, Y, Y, *(ir.Const(c, "float32") for c in (0.0, 1.0, -1.0, 2.0, -math.inf))]
FUNCTIONS = ["neg", "abs", "exp", "exp2", "log", "sqrt", "rsqrt", "tanh", "sigmoid"]
POINTS = list(itertools.product([0, -1, 0.75, 1, -math.inf], [0, 1, -1.25, 0.75]))


def ranges(leaf):
    return ideal.Range(frozenset([-math.inf] * (leaf is X)))


def tree(rng, depth):
    if not depth or rng.random() < 0.15:
        return rng.choice(LEAVES)
    a, b = tree(rng, depth - 1), tree(rng, depth - 1)
    op = rng.choice([*"++--***//", "max", "min", "select", *FUNCTIONS])
    if op == "select":
        return ir.Select(ir.Binary(rng.choice(["<", "<=", "=="]), a, b), tree(rng, depth - 1), b)
    return ir.Call(op, (a,)) if op in FUNCTIONS else ir.Binary(op, a, b)


def precise(expr, at):
    """Raises ArithmeticError where the value is undefined."""
    if isinstance(expr, ir.Const | ir.Var):
        return mpmath.mpf(at[expr] if isinstance(expr, ir.Var) else expr.value)
    if isinstance(expr, ir.Select):
        return precise(expr.then if precise(expr.condition, at) else expr.otherwise, at)
    a, b = [*(precise(x, at) for x in ir.operands(expr)), None][:2]
    name = getattr(expr, "op", None) or expr.name
    if b is not None and mpmath.isfinite(a) and abs(abs(a) - abs(b)) < 1e-45 * abs(a):
        b = abs(a) * mpmath.sign(b)  # they differ only by the working precision
    is_outside = {"log": a <= 0, "sqrt": a < 0, "rsqrt": a <= 0, "/": b == 0}.get(name)
    if is_outside or name in ("exp", "exp2") and a == math.inf:
        raise ArithmeticError
    result = {
        "+": lambda: a + b,
        "-": lambda: a - b,
        "*": lambda: a * b,
        "/": lambda: a / b,
        "<": lambda: a < b,
        "<=": lambda: a <= b,
        "==": lambda: a == b,
        "max": lambda: max(a, b),
        "min": lambda: min(a, b),
        "neg": lambda: -a,
        "abs": lambda: abs(a),
        "exp2": lambda: mpmath.exp(a * mpmath.ln2),
        "rsqrt": lambda: 1 / mpmath.sqrt(a),
        "sigmoid": lambda: 1 / (1 + mpmath.exp(-a)),
    }.get(name, lambda: getattr(mpmath, name)(a))()
    if mpmath.isnan(result):
        raise ArithmeticError
    return result


def values(expr):
    found = []
    for x, y in POINTS:
        try:
            found.append(precise(expr, {X: x, Y: y}))
        except ArithmeticError:
            found.append(None)
    return found


def accepted_and_wrong(count):
    """Pairs that agree at one ordinary point are the ones that might be wrongly accepted."""
    rng, alike, accepted, wrong = random.Random(0), {}, 0, []
    with mpmath.workdps(60):
        for _ in range(count):
            expr = tree(rng, rng.choice([1, 2, 2, 3]))
            try:
                alike.setdefault(mpmath.nstr(precise(expr, {X: 0.3, Y: 0.7}), 20), []).append(expr)
            except ArithmeticError:
                continue
        for old, new in (pair for same in alike.values() for pair in itertools.pairwise(same)):
            if old != new and ideal.refines(ranges, new, old):
                accepted += 1
                for a, b in zip(values(old), values(new)):
                    if a is not None and (b is None or a != b and not abs(a - b) < 1e-30):
                        wrong.append((old, new))
    return accepted, wrong


def test_no_accepted_identity_is_false():
    accepted, wrong = accepted_and_wrong(2500)
    assert accepted > 300 and wrong == []


def test_the_fuzzer_notices_a_forgotten_divisor(monkeypatch):
    monkeypatch.setattr(ideal.Case, "_is_zero", lambda self, x: not x)
    assert accepted_and_wrong(1200)[1]


def attention():
    score = "T.if_then_else(j <= i, S[i,j] * 0.25, -inf)"
    sch = Schedule(textbook.attention(8, 8, score), algebra="real")
    i, j, _ = sch.get_loops("S")
    (_, i), (t, _) = sch.split(i, [None, 4]), sch.split(j, [None, 4])
    sch.reorder(t, i)
    sch.hoist("A", "L")
    return sch, t


def moved(nests, name, before):
    stmt = nests.pop(name)
    return [new for key, old in nests.items() for new in [stmt] * (key == before) + [old]]


@pytest.mark.parametrize(
    "mutation",
    [
        lambda nests: [stmt for name, stmt in nests.items() if name != "A_rescale"],
        lambda nests: [*nests.values(), *ir.fresh_copy((nests["L_rescale"],))],
        lambda nests: [*nests.values(), *ir.fresh_copy((nests["L"],))],
        lambda nests: moved(nests, "A", "A_rescale"),
        lambda nests: moved(nests, "E", "M"),
        lambda nests: moved(nests, "M", "M_previous"),
    ],
    ids=["unrepaired", "repaired twice", "added twice", "repaired late", "stale", "no ratio"],
)
def test_a_wrong_online_program_is_refused(monkeypatch, mutation):
    right = online._Online._tile

    def wrong(self):
        blocks = ((next(s for s in ir.walk(x) if isinstance(s, ir.Block)), x) for x in right(self))
        return mutation({block.name: nest for block, nest in blocks})

    monkeypatch.setattr(online._Online, "_tile", wrong)
    sch, t = attention()
    with pytest.raises(Undecided):
        sch.online(["M", "L", "A"], t)


def test_a_wrong_repair_is_refused(monkeypatch):
    right = repairs.between

    def backwards(g, anchors):
        auxiliary, rows = right(g, anchors)
        swap = {**anchors, **{after: before for before, after in anchors.items()}}
        return auxiliary, [{n: ir.substitute_expr(h, swap) for n, h in rows[0].items()}]

    monkeypatch.setattr(repairs, "between", backwards)
    sch, t = attention()
    with pytest.raises(Undecided):
        sch.online(["M", "L", "A"], t)


def test_skipping_the_diagonal_is_refused(monkeypatch):
    def below(model, site):
        b, t = site.inside.dims
        yield site.inside.domain[0].where(b.value - t.value, low=1)

    sch, t = attention()
    sch.online(["M", "L", "A"], t)
    monkeypatch.setattr(skipping, "_unmasked", below)
    with pytest.raises(Undecided, match="a masked iteration may change M"):
        sch.skip(t)
