"""The oracle that judges the checker is itself judged here, by hand and by the simulator."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
from support.arrays import assert_same, copy_arguments, random_arguments
from support.oracle import final_terms, loop_is_independent, same_result
from support.programs import LABELS, random_nest, random_pipeline

from tirsched.errors import SimulationError
from tirsched.ir import For, replace_stmt, walk
from tirsched.script import parse
from tirsched.simulator import execute


def program(*lines):
    params = 'X: T.Buffer((3, 4), "int32"), S: T.Buffer((4,), "int32"), Y: T.Buffer((4,), "int32")'
    body = "\n".join(['U = T.alloc_buffer((4,), "int32")', *lines]).replace("\n", "\n    ")
    return parse(f"@T.prim_func\ndef f({params}):\n    {body}\n")


def nest(order, kinds, *statements):
    extents = {"i": 3, "k": 4}
    return "\n".join(
        [
            f"for {', '.join(order)} in T.grid({', '.join(str(extents[x]) for x in order)}):",
            '    with T.block("b"):',
            f'        vi, vk = T.axis.remap("{kinds}", [i, k])',
            *(f"        {statement}" for statement in statements),
        ]
    )


SUM = "S[0] = S[0] + X[vi, vk]"


@pytest.mark.parametrize(
    ("kinds", "statements", "legal"),
    [
        ("RR", [SUM], True),
        ("SS", [SUM], False),
        ("SR", [SUM], False),
        ("RR", ["S[0] = T.max(X[vi, vk] + 1, S[0])"], True),
        ("RR", ["S[0] = S[0] + X[vi, vk] + vk"], True),
        ("RR", ["S[0] = S[0] * 2 + X[vi, vk]"], False),
        ("RR", ["S[0] = S[0] + S[0] * X[vi, vk]"], False),
        ("RR", ["S[0] = S[0] - X[vi, vk]"], False),
        ("RR", [SUM, "Y[0] = S[0]"], True),
        ("RR", [SUM, "U[vk] = S[0]"], True),
        ("RR", [SUM, "if vi == 0 and vk == 0:", "    Y[0] = S[0]"], False),
        ("SR", ["S[vi] = S[vi] + X[vi, vk]", "Y[vi] = S[vi]"], True),
        ("SS", ["Y[(vi + vk) // 2] = X[vi, vk]"], False),
        ("SS", ["Y[0] = X[vi, vk]"], True),
        ("SS", ["Y[vk] = S[X[vi, vk]]"], True),
        ("SS", ["Y[X[vi, vk]] = vi"], False),
        ("SS", ["if X[vi, vk] > 0:", "    Y[vk] = vi"], True),
        ("SS", ["if X[vi, vk] > 0:", "    Y[0] = vi"], False),
    ],
)
def test_swapping_two_loops(kinds, statements, legal):
    before, after = (program(nest(order, kinds, *statements)) for order in ("ik", "ki"))
    assert same_result(before, after) == legal


def test_a_reduction_may_be_regrouped_but_takes_each_term_once():
    def partial_sums(start, count):
        return program(
            f"for k in range(4):\n    U[k] = {start}",
            nest("ki", "SS", "U[vk] = U[vk] + X[vi, vk]"),
            f"for k in range({count}):\n    S[0] = U[k % 4] + S[0]",
        )

    before = program(nest("ik", "RR", SUM))
    assert same_result(before, partial_sums(0, 4))
    assert not any(same_result(before, partial_sums(*wrong)) for wrong in [(1, 4), (0, 3), (0, 5)])
    assert not same_result(partial_sums(0, 4), before)


def test_reassociation_stops_at_a_reductions_terms():
    before = program(nest("ik", "RR", "S[0] = S[0] + (X[vi, vk] + Y[vk])"), "Y[0] = S[0] * Y[1]")
    whole = program(nest("ki", "SS", "S[0] = (Y[vk] + X[vi, vk]) + S[0]"), "Y[0] = Y[1] * S[0]")
    apart = program(nest("ik", "RR", "S[0] = S[0] + X[vi, vk] + Y[vk]"), "Y[0] = S[0] * Y[1]")
    assert same_result(before, whole)
    assert not same_result(before, apart)


def test_copies_forward_values_and_dead_stores_do_not_matter():
    direct = program("Y[0] = S[0] + S[1]")
    assert final_terms(direct) == final_terms(
        program("Y[0] = U[3]\nU[0] = S[0]\nY[0] = S[1] + U[0]")
    )
    assert not same_result(direct, program("Y[0] = S[0] + U[1]"))
    assert not same_result(direct, program("for i in range(5):\n    U[i] = 0\nY[0] = S[0] + S[1]"))


@pytest.mark.parametrize(
    ("body", "after", "independent"),
    [
        ("Y[i] = Y[i] + S[0]", "", True),
        ("Y[0] = 1", "", False),
        ("Y[i] = Y[3 - i]", "", False),
        ("Y[i] = S[X[0, i]]", "", True),
        ("Y[X[0, i]] = 1", "", False),
        ("U[0] = S[i]\n    Y[i] = U[0]", "", True),
        ("U[0] = S[i]\n    Y[i] = U[0]", "S[0] = U[0]", False),
        ("U[i] = S[i]", "S[0] = U[0]", True),
        ("if i % 2 == 0:\n        U[0] = S[i]\n    Y[i] = U[0]", "", False),
    ],
)
def test_independence(body, after, independent):
    assert (
        loop_is_independent(program(f"for i in range(4):\n    {body}", after), "i") == independent
    )


def results(program, arguments):
    arguments = copy_arguments(arguments)
    execute(program, *arguments)
    return arguments


def nest_loops(program):
    return [stmt for stmt in walk(program.body[-1]) if isinstance(stmt, For)]


def reordered(program, loops):
    old = nest_loops(program)
    body = old[-1].body
    for loop in reversed(loops):
        body = (replace(loop, body=body),)
    return replace(program, body=replace_stmt(program.body, old[0], body))


def test_verdicts_on_random_nests_agree_with_running_them():
    rng, reorders, parallels = random.Random(1), [], []
    for seed in range(150):
        text = random_nest(rng, LABELS[seed % 3])
        before = parse(text)
        arguments = random_arguments(before, seed)
        expected, loops = results(before, arguments), nest_loops(before)
        for order in list(itertools.permutations(loops))[1:] if "i + 1):" not in text else ():
            after = reordered(before, order)
            reorders.append(same_result(before, after))
            if reorders[-1]:
                assert_same(expected, results(after, arguments))
        for loop in loops:
            parallels.append(loop_is_independent(before, loop.var))
            marked = replace_stmt(before.body, loop, replace(loop, kind="parallel"))
            try:
                results(replace(before, body=marked), arguments)
                assert parallels[-1], text
            except SimulationError as error:
                assert not parallels[-1] or error.witness.buffer == "U", text
    assert 0.35 < np.mean(reorders) < 0.65
    assert 0.35 < np.mean(parallels) < 0.65


@pytest.mark.parametrize("symbolic", [False, True])
def test_random_pipelines_run_and_write_their_outputs(symbolic):
    for seed in range(200):
        text = random_pipeline(random.Random(seed), symbolic)
        assert text == random_pipeline(random.Random(seed), symbolic)
        pipeline = parse(text)
        for sizes in [{"m": 1, "n": 1}, None][not symbolic :]:
            arguments = random_arguments(pipeline, seed, sizes)
            assert len(results(pipeline, arguments)) == len(pipeline.params)
        terms = final_terms(pipeline)
        last = max(position for position, _ in terms)
        written = [term for (position, _), term in terms.items() if position == last]
        assert all(term.op != "input" or term.value[0] != last for term in written), text


def test_comparison_is_exact_for_integers_and_allows_floats_their_rounding():
    floats = np.float32([1, 1000])
    assert_same(floats, np.nextafter(floats, np.float32(0)))
    for expected, actual in [(floats, floats + 0.1), (np.int64([2**60]), np.int64([2**60 + 1]))]:
        with pytest.raises(AssertionError):
            assert_same(expected, actual)
