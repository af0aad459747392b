"""An index that is computed never leaves its buffer, even if only data keeps it inside."""

import textwrap
from dataclasses import replace

import numpy as np
import pytest

import tirsched
from tirsched import Schedule, ir, lowering
from tirsched.hardware.target import Target

HEADER = """
@T.prim_func
def f(s: T.int32, M: T.Buffer((8,), "int32"), X: T.Buffer((8,), "int32"), Y: T.Buffer((8,), "int32")):
    U = T.alloc_buffer((8,), "int32")
    for i in range(8):
        with T.block("U"):
            v = T.axis.spatial(8, i)
            U[v] = M[v]
    for i in range(8):
        with T.block("Y"):
"""  # noqa: E501
MARGIN = 64  # cells on each side of an argument
BODIES = {
    "store": "if U[i] > 0:\n    Y[i + s] = X[i]",
    "load": "if U[i] > 0:\n    Y[i] = X[i + s]",
    "not affine": "if U[i] > 0:\n    Y[i * s] = X[i * i]",
    "operand": "Y[i] = T.if_then_else(U[i] > 0, X[i + s], 0)",
    "binding": "if U[i] > 0:\n    x = X[i - s]\n    Y[i] = x * x",
    "both branches": "if U[i] <= 0:\n    Y[i] = 1\nelse:\n    Y[i] = X[i + s]",
    "loop": "for k in range(U[i]):\n    Y[i] = Y[i] + X[k * s]",
    "condition": "if U[i] > 0 and X[i + s] > 0:\n    Y[i] = 1",
    "index of a gather": "if U[i] > 0:\n    Y[i] = X[M[i + s]]",
    "in the guard": "if U[i] > 0 and i + 3 < X[i + s] and X[i + s] <= 8:\n    Y[i + 3] = 1",
    "vector": "if U[i] > 0:\n    for k in T.vectorized(4):\n        Y[i + k] = X[k + s]",
    "whole vector": "if U[i] > 0:\n    for k in T.vectorized(4):\n        Y[k] = X[i + s] + k",
}
RIGHT, WRONG = [1, 2, 0, 0, 0, 0, 0, 0], [1, 2, 0, 3, 0, 1, 0, 6]


def parse(body):
    return tirsched.parse(HEADER + textwrap.indent(body, " " * 12))


class Cells(list):
    """What a checked access does. Python's own would raise, or count from the end."""

    def __getitem__(self, index):
        return super().__getitem__(index) if 0 <= index < 8 else 0

    def __setitem__(self, index, value):
        if 0 <= index < 8:
            super().__setitem__(index, value)


class T:
    vectorized = range

    def if_then_else(test, a, b):
        return a if test else b


def expected(body, s, mask):
    names = {"T": T, "s": s, "M": Cells(mask), "U": mask, "X": Cells(range(1, 9))}
    y = Cells([0] * 8)
    for i in range(8):
        exec(body, {**names, "Y": y, "i": i})
    return list(y)


def result(run, s, mask):
    memory = np.full((3, 8 + 2 * MARGIN), 5, "int32")
    m, x, y = memory[:, MARGIN:-MARGIN]
    m[:], x[:], y[:] = mask, range(1, 9), 0
    run(s, m, x, y)
    assert (memory[:, :MARGIN] == 5).all() and (memory[:, -MARGIN:] == 5).all()
    return y.tolist()


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_a_kernel_stays_in_its_buffers(body):
    kernel = tirsched.build(parse(body))
    for s, mask in (0, RIGHT), (2, RIGHT), (3, WRONG), (-3, WRONG):
        assert result(kernel, s, mask) == expected(body, s, mask)


@pytest.mark.parametrize("name", ["store", "not affine", "both branches", "loop", "vector"])
def test_a_call_is_refused_if_its_inputs_show_that_it_would_stray(name):
    body = BODIES[name].replace("U[", "M[")
    kernel = tirsched.build(parse(body))
    for run in kernel, lambda *args: tirsched.simulate(kernel.program, *args):
        assert result(run, 2, RIGHT) == expected(body, 2, RIGHT)
        y = np.zeros(8, "int32")
        with pytest.raises(ValueError, match="with these arguments, .* would be out of bounds"):
            run(3, np.array(WRONG, "int32"), np.ones(8, "int32"), y)
        assert not y.any()


def test_a_call_makes_no_reads_of_its_own():
    placement = lowering.lower(parse(BODIES["store"].replace("U[", "M[")), Target.resolve("cpu"))
    (needed,) = placement.program.requirements
    loop, *rest = needed.dry_run
    longer = replace(needed, dry_run=(replace(loop, extent=ir.integer(9)), *rest))
    tampered = replace(placement, program=replace(placement.program, requirements=(longer,)))
    assert [(f.kind, f.severity) for f in tampered.faults()] == [("bounds", "error")]


@pytest.mark.parametrize("name", ["store", "load", "operand", "binding", "loop"])
def test_a_gpu_kernel_stays_in_its_buffers(name):
    sch = Schedule(parse(BODIES[name]))
    sch.compute_inline("U")
    sch.bind(sch.get_loops("Y")[0], "threadIdx.x")
    placed = tirsched.build(sch.program, "cuda", arch="sm_90").program
    for s, mask in (0, RIGHT), (3, WRONG):
        found = result(lambda *args: tirsched.simulate(placed, *args), s, mask)
        assert found == expected(BODIES[name], s, mask)


def test_the_simulator_reports_what_a_kernel_skips():
    with pytest.raises(tirsched.SimulationError, match="out of bounds"):
        result(lambda *args: tirsched.simulate(parse(BODIES["store"]), *args), 3, WRONG)


def checks(program):
    stmts = list(ir.walk(*program.body))
    nodes = *stmts, *ir.subexpressions(*(e for stmt in stmts for e in ir.expressions(stmt)))
    return [node for node in nodes if getattr(node, "is_check", False)]


@pytest.mark.parametrize(
    "body",
    [
        "if U[i] > 0:\n    Y[7 - i] = X[i * i % 8]",
        "if U[i] > 0:\n    Y[i] = X[M[i]]",
        "if i < M[0] and M[0] < 8:\n    Y[i + 1] = 1",
        "if i * i < s:\n    Y[i + 1] = 1",
    ],
    ids=["proved", "from memory", "proved by the guard", "checked at the call"],
)
def test_no_other_access_pays_for_a_check(body):
    assert not checks(tirsched.lower(parse(body)))


def fatal_kinds(body, tamper):
    placement = lowering.lower(parse(body), Target.resolve("cpu"))
    assert checks(placement.program) and not any(f.is_fatal for f in placement.faults())
    program = replace(placement.program, body=tamper(placement.program.body))
    return {fault.kind for fault in replace(placement, program=program).faults() if fault.is_fatal}


def test_a_placed_program_that_lacks_a_check_is_refused():
    def without(stmt):
        return stmt.body if getattr(stmt, "is_check", False) else stmt

    assert fatal_kinds(BODIES["store"], lambda body: ir.map_stmts(body, without)) == {"bounds"}


@pytest.mark.parametrize("half, kind", [(0, "bounds"), (1, "bounds"), (None, "value")])
def test_a_check_of_something_else_is_refused(half, kind):
    def changed(stmt):
        if not getattr(stmt, "is_check", False):
            return stmt
        test = ir.negate(stmt.condition) if half is None else ir.conjuncts(stmt.condition)[half]
        return replace(stmt, condition=test)

    assert kind in fatal_kinds(BODIES["store"], lambda body: ir.map_stmts(body, changed))


def test_an_intrinsic_that_needs_a_check_gives_way_to_its_meaning():
    text = """
@T.prim_func
def f(M: T.Buffer((4,), "int32"), A: T.Buffer((64,), "int8"), Y: T.Buffer((4,), "int32")):
    for i in range(4):
        if M[i] > 0:
            for k in range(32):
                with T.block("Y"):
                    vi, vk = T.axis.remap("SR", [i, k])
                    Y[vi] = Y[vi] + T.Cast("int32", A[vk]) * T.Cast("int32", A[vi * 32 + vk])
"""
    sch = Schedule(tirsched.parse(text))
    sch.tensorize(sch.get_loops("Y")[-1], "dot_32_s8s8s32")
    kernel, y = tirsched.build(sch.program), np.zeros(4, "int32")
    kernel(np.array([1, 1, 0, 0], "int32"), np.full(64, 2, "int8"), y)
    assert y.tolist() == [128, 128, 0, 0] and len(checks(kernel.program)) == 1


ROWS = """
@T.prim_func
def f(s: T.int32, M: T.Buffer((8,), "int32"), X: T.Buffer((8, 4)), Y: T.Buffer((8, 4))):
    for i in LOOP:
        if M[i] > 0:
            for k in T.vectorized(4):
                Y[i + s, k] = X[i - s, k] * 2
"""


@pytest.mark.parametrize("target, arch", [("cpu", None), ("cuda", "sm_90"), ("rocm", "gfx942")])
def test_a_vector_whose_lanes_share_their_checks_stays_one(target, arch):
    loop = "range(8)" if target == "cpu" else 'T.thread_binding(8, "threadIdx.x")'
    kernel = tirsched.build(tirsched.parse(ROWS.replace("LOOP", loop)), target, arch=arch)
    vectors = [s for s in ir.walk(*kernel.program.body) if getattr(s, "kind", "") == "vectorized"]
    assert {b.name for b in ir.touched_buffers(*vectors)} >= {"X", "Y"}
    assert len(checks(kernel.program)) == 2
    run = kernel if target == "cpu" else lambda *args: tirsched.simulate(kernel.program, *args)
    x, y = np.arange(32, dtype="float32").reshape(8, 4), np.zeros((8, 4), "float32")
    run(2, np.array([0, 0, 1, 1, 1, 1, 0, 0], "int32"), x, y)
    assert not y[:4].any() and (y[4:] == 2 * x[:4]).all()


def test_a_placed_program_can_be_built_again():
    kernel = tirsched.build(tirsched.lower(parse(BODIES["load"])))
    assert result(kernel, 3, WRONG) == expected(BODIES["load"], 3, WRONG)
