"""A split or a fuse is proved by a short argument, which no broken one gets past."""

import random
from dataclasses import replace

import pytest
from support.oracle import same_result
from support.programs import random_nest
from support.schedules import random_schedule
from support.workloads import matmul, nodes, program, refused, stage
from test_sabotage import mutated

import tirsched
from tirsched import Schedule, ir
from tirsched.checker import introduced_faults, program_faults
from tirsched.checker.renumbering import renumbered_loops
from tirsched.primitives import edit, loops

PLAIN = """
@T.prim_func
def f(X: T.Buffer((12, 12), "int32")):
    for i in range(2, 11):
        for j in range(1, 7):
            X[i, j] = X[i - 1, j + 1] * 2 + X[i, j - 1] + i
"""


def recurrence(rows=6):
    """Any other order of its iterations gives another result."""
    update = "X[i + 1, j + 1] = X[i + 1, j] * 2 + X[i, j + 2] + X[i, 6]"
    return program(f"X[{rows} + 2, 9]", stage("X", f"i:{rows} j:6", update))


def proposed(rewrite):
    after = next(rewrite).program
    return replace(after, body=ir.decide_integers(after.body))


@pytest.mark.parametrize(
    "plain",
    [recurrence(), recurrence("n"), matmul(6, 6, 6), tirsched.parse(PLAIN)],
    ids=["recurrence", "symbolic", "reduction", "without blocks"],
)
def test_splits_fuses_and_marks_need_no_other_argument(plain):
    before = Schedule(plain).program
    i, j, *_ = nodes(before, ir.For)
    for rewrite in (
        loops.split(before, i, [None, 3], False),
        loops.split(before, i, [None, 2, 4], False),
        loops.split(before, j, [4, None], False),
        loops.fuse(before, [i, j]),
        loops.mark(before, j, "unrolled"),
    ):
        assert renumbered_loops(before, proposed(rewrite))


def backwards(loop):
    last = ir.index_op("-", loop.extent, 1)
    return replace(
        loop, body=ir.substitute(loop.body, {loop.var: ir.index_op("-", last, loop.var)})
    )


def exchanged(outer):
    (inner,) = outer.body
    return replace(inner, body=(replace(outer, body=inner.body),))


def unguarded(loop):
    (loop,) = ir.map_stmts(
        (loop,), lambda s: replace(s, guard=ir.TRUE) if isinstance(s, ir.Block) else s
    )
    return loop


BREAKS = {
    "backwards": backwards,
    "short": lambda loop: replace(loop, extent=ir.index_op("-", loop.extent, 1)),
    "late": lambda loop: replace(loop, start=ir.Const(1)),
    "parallel": lambda loop: replace(loop, kind="parallel"),
}


def broken(primitive, damage):
    def rewrite(*args):
        after, result = next(primitive(*args))
        var = (result[0] if isinstance(result, list) else result).var
        (loop,) = (loop for loop in nodes(after, ir.For) if loop.var is var)
        yield edit.Proposal(edit.replaced(after, loop, damage(loop)), result)

    return rewrite


@pytest.mark.parametrize("name", [*BREAKS, "exchanged", "unguarded"])
def test_a_broken_split_is_refuted(monkeypatch, name):
    damage = {**BREAKS, "exchanged": exchanged, "unguarded": unguarded}[name]
    monkeypatch.setattr(loops, "split", broken(loops.split, damage))
    sch = Schedule(recurrence())
    with refused(sch):
        sch.split(sch.get_loops("X")[1], [None, 4])


@pytest.mark.parametrize("name", [*BREAKS, "long"])
def test_a_broken_fuse_is_refuted(monkeypatch, name):
    damage = {**BREAKS, "long": lambda loop: replace(loop, extent=ir.Const(37))}[name]
    monkeypatch.setattr(loops, "fuse", broken(loops.fuse, damage))
    sch = Schedule(recurrence())
    with refused(sch):
        sch.fuse(*sch.get_loops("X"))


def test_a_split_that_only_some_sizes_fit_is_refuted():
    sch = Schedule(recurrence("n"))
    with refused(sch):
        sch.split(sch.get_loops("X")[0], [4, 4])


def test_a_new_loop_may_not_capture_a_variable():
    before = Schedule(recurrence()).program
    i, j = nodes(before, ir.For)
    captured = replace(j, var=i.var, body=ir.substitute(j.body, {j.var: i.var}))
    assert renumbered_loops(before, edit.replaced(before, j, captured)) is None


def test_an_old_loops_variable_may_not_linger():
    before = Schedule(recurrence()).program
    _, j = nodes(before, ir.For)
    assert renumbered_loops(before, edit.replaced(before, j, replace(j, var=ir.Var("k")))) is None


def test_a_named_value_is_not_the_index_that_was_converted_to_make_it():
    x, i, v = ir.Buffer("X", (ir.Const(200),), "int32"), ir.Var("i", "int8"), ir.Var("v", "int8")
    named = ir.Let(v, i)

    def storing(value):
        store = ir.Store(x, (i,), ir.Cast("int32", value))
        return ir.Program("f", (x,), (ir.For(i, ir.Const(0), ir.Const(200), (named, store)),))

    assert renumbered_loops(storing(v), storing(v)) == []
    assert renumbered_loops(storing(v), storing(i)) is None


def renumberings(rng, before):
    for loop in rng.sample(nodes(before, ir.For), 1):
        factors = [rng.randint(1, 4) for _ in range(rng.randint(1, 2))]
        factors.insert(rng.randint(0, 1), None)
        yield loops.split(before, loop, factors, False)
        if len(loop.body) == 1 and isinstance(loop.body[0], ir.For):
            yield loops.fuse(before, [loop, loop.body[0]])


def verdicts_of(seed):
    """For a random renumbering and its mutants, whether the short argument proves each."""
    rng = random.Random(seed)
    if seed % 4:
        before = Schedule(tirsched.parse(random_nest(rng))).program
    else:
        before = random_schedule(rng, steps=3)[1].program
    faulty = any(program_faults(before))
    for rewrite in renumberings(rng, before):
        try:
            right = proposed(rewrite)
        except tirsched.ScheduleError:
            continue
        for after in (right, *(mutated(rng, right) for _ in range(8))):
            is_proved = renumbered_loops(before, after) is not None
            if is_proved and not faulty and not any(introduced_faults(before, after)):
                assert same_result(before, after), f"seed {seed}\n{after}"
                assert not any(program_faults(after)), f"seed {seed}\n{after}"
            yield is_proved


def test_whatever_the_short_argument_proves_is_right():
    verdicts = [verdict for seed in range(20) for verdict in verdicts_of(seed)]
    assert 15 < sum(verdicts) < len(verdicts) / 2
