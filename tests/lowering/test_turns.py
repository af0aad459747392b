"""Warpgroups that take turns, in a persistent product whose tiles have different depths."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import tirsched
from tirsched import ScheduleError, SimulationError, ir, lowering
from tirsched.simulator import execute

STAIRS = """
@T.prim_func
def stairs(
    A: T.Buffer(({rows}, 192), "float16"),
    B: T.Buffer((8, 192), "float16"),
    C: T.Buffer((3, {rows}, 8), "float32"),
):
    S = T.alloc_buffer((3, {rows}, 8), "float32", scope="warp")
    for b, w in T.grid(3, {groups}):
        for i, j in T.grid(64, 8):
            with T.block("zero"):
                S[b, w * 64 + i, j] = T.float32(0)
        for t in range(b + 1):
            for i, j, k in T.grid(64, 8, 64):
                with T.block("S"):
                    vb, vj = T.axis.remap("SS", [b, j])
                    vi = T.axis.spatial({rows}, w * 64 + i)
                    vk = T.axis.reduce(192, t * 64 + k)
                    S[vb, vi, vj] += T.Cast("float32", A[vi, vk]) * T.Cast("float32", B[vj, vk])
        for i, j in T.grid(64, 8):
            with T.block("C"):
                C[b, w * 64 + i, j] = S[b, w * 64 + i, j]
"""


def stairs(groups=2, specialized=True, order="cyclic"):
    sch = tirsched.Schedule(tirsched.parse(STAIRS.format(rows=64 * groups, groups=groups)))
    b, w, t, *_ = sch.get_loops("S")
    sch.bind(w, "threadIdx.y")
    for operand in "AB":
        sch.fetch("S", operand, t, family="wgmma")
    product = sch.multiply("S", "wgmma")
    sch.persist(b, 2, order=order)
    sch.pipeline(t, 2)
    if specialized:
        sch.specialize(t)
    return sch, w, product


@cache
def placement_of(*options):
    sch, w, product = stairs(*options)
    sch.alternate(w, [product])
    assert tirsched.parse(sch.program.script()) == sch.program
    return lowering.lower(sch.program, None)


def assert_right(run, groups=2):
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, (n, 192)).astype("float16") for n in (64 * groups, 8))
    c = np.ones((3, 64 * groups, 8), "float32")
    run(a, b, c)
    expected = [a[:, :k].astype("float32") @ b[:, :k].T for k in (64, 128, 192)]
    np.testing.assert_array_equal(c, expected)


def turns(body):
    return [stmt for stmt in ir.walk(*body) if isinstance(stmt, ir.Turn)]


WAYS = [(2, True, "cyclic"), (3, False, "snake")]


@pytest.mark.parametrize("way", WAYS)
def test_warpgroups_take_turns(way):
    placement = placement_of(*way)
    assert not any(fault.is_fatal for fault in placement.faults())
    actions = [turn.action for turn in turns(placement.program.body)]
    assert actions == ["open", "take", "pass", "close"]
    assert_right(lambda *arrays: execute(placement.program, *arrays), way[0])


def test_a_turn_is_a_named_barrier():
    program = placement_of(*WAYS[0]).scheduled
    kernel = tirsched.build(program, "cuda", arch="sm_90a").source.rpartition("__global__")[2]
    assert kernel.count("take_turn(") == kernel.count("pass_turn(") == 2


@pytest.mark.gpu
@pytest.mark.parametrize("way", [*WAYS, (3, True, "mirrored"), (2, False, "cyclic")])
def test_warpgroups_take_turns_on_a_gpu(way):
    assert_right(tirsched.build(placement_of(*way).scheduled, "cuda"), way[0])


def _changed(body, mistake):
    opening, take, passing, closing = turns(body)
    (launch,) = body
    if mistake.startswith("no "):
        return ir.replace_stmt(body, next(t for t in turns(body) if t.action == mistake[3:]), ())
    is_first = ir.index_op("<", launch.axes[-2].var, 1)
    old, new = {
        "two passes": (passing, (passing, ir.Turn("pass"))),
        "two takes": (take, (take, ir.Turn("take"))),
        "an early close": (opening, (opening, ir.Turn("close"))),
        "a late open": (closing, (ir.Turn("open"), closing)),
        "a barrier": (take, (take, ir.Barrier())),
        "a lone turn": (take, (ir.If(is_first, (ir.Turn("take"), ir.Turn("pass"))), take)),
    }[mistake]
    return ir.replace_stmt(body, old, new)


@pytest.mark.parametrize(
    "mistake",
    [
        *("no open", "no take", "no pass", "no close", "two passes", "two takes"),
        *("an early close", "a late open", "a barrier", "a lone turn", "a whole loop"),
    ],
)
def test_the_proof_and_the_simulator_refuse_a_wrong_turn(mistake):
    placement = placement_of(*WAYS[0])
    body = placement.program.body
    if mistake == "a whole loop":  # the first warpgroup then needs a slot that the second holds
        _, take, passing, _ = turns(body)
        body = ir.replace_stmt(ir.replace_stmt(body, take, ()), passing, ())
        loop = next(s for s in ir.walk(*body) if isinstance(s, ir.For) and s.var.name == "t")
        body = ir.replace_stmt(body, loop, (take, loop, passing))
    else:
        body = _changed(body, mistake)
    broken = replace(placement.program, body=body)
    fault = next(f for f in replace(placement, program=broken).faults() if f.is_fatal)
    kind = "divergence" if mistake == "a lone turn" else "asynchrony"
    assert (fault.kind, fault.severity) == (kind, "error")
    with pytest.raises(SimulationError) as error:
        assert_right(lambda *arrays: execute(broken, *arrays))
    assert error.value.witness.kind in ("deadlock", "handoff")


def test_misuse_names_the_cause():
    sch, w, product = stairs()
    for loop, blocks, cause in (
        (sch.get_loops("C")[0], [product], "must be bound to threadIdx.y"),
        (w, [], "give the blocks"),
        (w, ["C"], "has no asynchronous product"),
    ):
        with pytest.raises(ScheduleError, match=cause):
            sch.alternate(loop, blocks)
