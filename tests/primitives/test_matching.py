"""A match is right when its expansion visits the same cells and computes the same values."""

import itertools
import math
import random
import tomllib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tirsched import ir
from tirsched.errors import ScheduleError
from tirsched.hardware.expansion import expand
from tirsched.intrinsics import Intrinsic, family, lookup
from tirsched.ir import without_blocks
from tirsched.primitives.matching.match import match
from tirsched.script import parse
from tirsched.simulator import execute


def program(buffers, *lines, dtype="int32"):
    """Each line is nested in the one before it, if that one ends in a colon."""
    declared = [
        f'{name}: T.Buffer({shape}, "{dtype}")' if isinstance(shape, tuple) else f"{name}: {shape}"
        for name, shape in buffers.items()
    ]
    text, depth = f"@T.prim_func\ndef f({', '.join(declared)}):\n", 1
    for line in lines:
        depth -= line.count("<<<")
        text += "    " * depth + line.replace("<<<", "") + "\n"
        depth += line.endswith(":")
    return parse(text)


def matched(intrinsic, source, loop):
    """The loop of that name, with every store claiming its loop variables, and its call."""
    paths = list(ir.walk_paths(source.body))
    for path in paths:
        if isinstance(path[-1], ir.Store):
            name = tuple(stmt.var for stmt in path if isinstance(stmt, ir.For))
            object.__setattr__(path[-1], "claim", ir.Claim(paths.index(path), name))
    *above, nest = next(p for p in paths if isinstance(p[-1], ir.For) and p[-1].var.name == loop)
    ranges = {s.var: (0, s.extent.value - 1) for s in above if isinstance(s, ir.For)}
    return nest, match(
        intrinsic.register() if intrinsic.name == "op" else intrinsic, (nest,), ranges
    )


def evaluate(expr, env):
    match expr:
        case ir.Const():
            return expr.value
        case ir.Var():
            return env[expr]
        case ir.Cast():
            return evaluate(expr.value, env)
        case ir.Call(name="not"):
            return not evaluate(expr.args[0], env)
    return eval(f"({evaluate(expr.a, env)}) {expr.op} ({evaluate(expr.b, env)})")


def instances(body, env):
    """Each store that runs, as its claim, its cell and the cells that it reads."""
    for stmt in body:
        if isinstance(stmt, ir.For):
            start = evaluate(stmt.start, env)
            for value in range(start, start + evaluate(stmt.extent, env)):
                yield from instances(stmt.body, {**env, stmt.var: value})
        elif isinstance(stmt, ir.If):
            yield from instances(
                stmt.body if evaluate(stmt.condition, env) else stmt.otherwise, env
            )
        elif isinstance(stmt, ir.Store):
            accesses = [ir.Load(stmt.buffer, stmt.indices), *ir.loads(stmt.value)]
            cells = [(a.buffer.name, *(evaluate(i, env) for i in a.indices)) for a in accesses]
            name = tuple(evaluate(part, env) for part in stmt.claim.name)
            yield stmt.claim.definition, name, cells[0], frozenset(cells[1:])


def assert_same_work(intrinsic, source, loop):
    nest, call = matched(intrinsic, source, loop)
    after = ir.replace_stmt(source.body, nest, expand(call))
    assert Counter(instances(after, {})) == Counter(instances(without_blocks(source.body), {}))
    return call


def assert_same_result(intrinsic, source, loop):
    nest, call = matched(intrinsic, source, loop)
    rng = np.random.default_rng(0)
    shapes = [[n.value for n in buffer.shape] for buffer in source.buffers]
    before = [rng.integers(0, 3, shape).astype("int32") for shape in shapes]
    after = [array.copy() for array in before]
    execute(source, *before)
    execute(replace(source, body=ir.replace_stmt(source.body, nest, expand(call))), *after)
    np.testing.assert_equal(after, before)


def refusal(intrinsic, source, loop):
    with pytest.raises(ScheduleError) as raised:
        matched(intrinsic, source, loop)
    return str(raised.value)


def gemm(m=4, n=2, k=6):
    shapes = {"A": (m, k), "B": (k, n), "C": (m, n)}
    lines = f"for i, j, k in T.grid({m}, {n}, {k}):", "C[i, j] = C[i, j] + A[i, k] * B[k, j]"
    return Intrinsic("op", program(shapes, *lines))


def add_one():
    return Intrinsic("op", program({"A": (4,), "C": (4,)}, "for i in range(4):", "C[i] = A[i] + 1"))


XYZ = {"X": (16, 16), "Y": (16, 16), "Z": (16, 16)}
XY = {"X": (16,), "Y": (16,)}


@pytest.mark.parametrize("seed", range(25))
def test_any_split_order_direction_and_fusion_of_the_loops_matches(seed):
    rng = random.Random(seed)
    factors = {"i": rng.choice([(4,), (2, 2), (1, 4)]), "j": rng.choice([(2,), (2, 1)])}
    factors["k"] = rng.choice([(6,), (2, 3), (3, 2)])
    loops = [(axis, n) for axis in factors for n in range(len(factors[axis]))]
    rng.shuffle(loops)
    extents = [factors[axis][n] for axis, n in loops]
    # All the loops are fused, and then split again at an unrelated place.
    inner = rng.choice([1, 3, 4, 5, 16, 48])
    fused = f"(p * {inner} + q)"
    index = {"i": "o * 4", "j": "3", "k": "o * 6 + 1"}
    for position, ((axis, n), extent) in enumerate(zip(loops, extents)):
        digit = f"{fused} // {math.prod(extents[position + 1 :])} % {extent}"
        digit = f"{extent - 1} - {digit}" if rng.random() < 0.3 else digit
        index[axis] += f" + ({digit}) * {math.prod(factors[axis][n + 1 :])}"
    z, x, y = (t.format(**index) for t in ("Z[{i}, {j}]", "X[{i}, {k}]", "Y[{k}, {j}]"))
    value = " + ".join(rng.sample([z, " * ".join(rng.sample([x, y], 2))], 2))
    grid = f"for o, p, q in T.grid(2, {-(-48 // inner)}, {inner}):"
    call = assert_same_work(gemm(), program(XYZ, grid, f"if {fused} < 48:", f"{z} = {value}"), "p")
    assert [tile.buffer.name for tile in call.tiles] == ["X", "Y", "Z"]


def test_batch_axes_and_packed_layouts_match_through_blocks():
    source = program(
        {"X": (2, 2, 2, 4, 6), "Y": (12, 1, 2), "Z": (2, 8, 2)},
        "for b, io, ko, ki, u, ii, j in T.grid(2, 2, 2, 6, 1, 4, 2):",
        'with T.block("Z"):',
        'vb, vj = T.axis.remap("SS", [b, j])',
        "vi = T.axis.spatial(8, io * 4 + ii + u)",
        "vk = T.axis.reduce(12, ko * 6 + ki)",
        "T.where(io * 4 + ii < 8)",
        "Z[vb, vi, vj] = Z[vb, vi, vj] + X[vb, vi // 4, vk // 6, vi % 4, vk % 6] * Y[vk, 0, vj]",
    )
    call = assert_same_work(gemm(), source, "ki")
    assert [tile.dims for tile in call.tiles] == [(3, 4), (0, 2), (1, 2)]


def test_one_buffer_can_play_two_operands():
    lines = "for i, j, k in T.grid(4, 2, 6):", "Z[i, j] = Z[i, j] + X[i, k] * X[k + 5, j + 9]"
    assert_same_work(gemm(), program(XYZ, *lines), "i")


def test_loops_may_start_anywhere():
    lines = "for o in range(3):", "for i in range(o * 4, o * 4 + 4):", "Y[i] = 1 + X[i + 2]"
    assert_same_work(add_one(), program(XY, *lines), "i")


def test_an_init_matches_an_init_in_either_spelling():
    block = 'with T.block("s"):', 'vi, vk = T.axis.remap("SR", [i, k])', "with T.init():"
    lines = "for i, k in T.grid(2, 4):", *block, "C[vi] = 0", "<<<C[vi] = C[vi] + A[vi, vk]"
    intrinsic = Intrinsic("op", program({"A": (2, 4), "C": (2,)}, *lines))
    source = program(
        {"X": (16, 16), "Y": (16,)},
        "for o, i in T.grid(2, 2):",
        "Y[o * 2 + i] = 0",
        "for k in range(4):",
        "Y[o * 2 + i] = X[o * 2 + i, k] + Y[o * 2 + i]",
    )
    assert_same_work(intrinsic, source, "i")
    assert_same_result(intrinsic, source, "i")


@pytest.mark.parametrize(
    ("meaning", "lines", "wrong"),
    [
        (["C[i, j] = A[i, j] * (i + 1)"], ["Z[i, j] = (1 + i) * X[i, j]"], ("1 + i", "1 + j")),
        (["if j <= i:", "C[i, j] = A[i, j]"], ["if i >= j:", "Z[i, j] = X[i, j]"], (">=", "<=")),
        (
            ["if A[i, j] > 0:", "C[i, j] = A[i, j]"],
            ["if X[i, j] > 0:", "Z[i, j] = X[i, j]"],
            ("> 0", "> 1"),
        ),
        (
            ["C[i, j] = A[i, j] + A[j, i]"],
            ["t = X[j + 4, i]", "Z[i, j] = t + X[i + 4, j]"],
            ("j + 4", "j + 5"),
        ),
    ],
)
def test_meanings_with_counters_guards_and_repeated_operands(meaning, lines, wrong):
    shapes = {"A": (4, 4), "C": (4, 4)}
    intrinsic = Intrinsic("op", program(shapes, "for i, j in T.grid(4, 4):", *meaning))
    assert_same_result(intrinsic, program(XYZ, "for j, i in T.grid(4, 4):", *lines), "j")
    broken = [line.replace(*wrong) for line in lines]
    assert "do not match" in refusal(
        intrinsic, program(XYZ, "for j, i in T.grid(4, 4):", *broken), "j"
    )


def test_an_origin_may_depend_on_data():
    lines = "for o, i in T.grid(2, 4):", "Z[o, i] = X[Y[o, 0], Y[o, 1] * 4 + i] + 1"
    assert_same_result(add_one(), program(XYZ, *lines), "i")


def test_an_operand_with_open_strides_may_be_a_column():
    declare = 'A = T.match_buffer(a, (4,), "int32", strides=[s])'
    lines = "s = T.int32()", declare, "for i in range(4):", "C[i] = A[i] + 1"
    intrinsic = Intrinsic("op", program({"a": "T.handle", "C": (4,)}, *lines))
    source = program(XYZ, "for o, i in T.grid(2, 4):", "Z[o, i] = X[i, o] + 1")
    assert [tile.dims for tile in assert_same_work(intrinsic, source, "i").tiles] == [(0,), (1,)]


UPDATE = "Z[i, j] = Z[i, j] + X[i, k] * Y[k, j]"


@pytest.mark.parametrize(
    ("grid", "lines", "words"),
    [
        ("4, 2, 3", [UPDATE], "k has extent 3, the intrinsic needs 6"),
        ("8, 2, 6", [UPDATE], "i has extent 8, the intrinsic needs 4; split it by 4"),
        ("4, 2, 1", [UPDATE], "they cover 4 cells of X, the intrinsic needs 4 × 6"),
        ("4096, 4096, 4096", [UPDATE], "split them"),
        ("4, 2, 6", ["if o * 4 + i < 7:", UPDATE], "pad_einsum"),
        ("4, 2, 6", ["if k < 5:", UPDATE], "k has extent 5 under its guard"),
        ("4, 2, 6", ["if o * 6 + k == 0:", "Z[i, j] = 0", "<<<" + UPDATE], "decompose_reduction"),
        ("4, 2, 6", [UPDATE.replace("Y[k, j]", "Y[j, k]")], "transposed"),
        ("4, 2, 6", [UPDATE.replace("Y[k, j]", "Y[5 - k, j]")], "Y[5 - k, j]"),
        (
            "4, 2, 6",
            [UPDATE.replace("*", "//")],
            "X[i, k] // Y[k, j] where the intrinsic has A[i, k] *",
        ),
        ("4, 2, 6", [UPDATE.replace("= Z", "= X")], "Z and X"),
        ("4, 2, 6", [UPDATE.replace("= Z[i", "= Z[o + i")], "not in one tile"),
        ("4, 2, 6", [UPDATE.replace("X[i, k]", "X[i, (o + k) % 6]")], "fixed origin"),
        ("4, 2, 6", [UPDATE.replace("X[i, k]", "X[i, Y[0, k]]")], "fixed origin"),
        ("4, 2, 6", ["for r in range(2):", UPDATE], "96 iterations, the intrinsic 48"),
        ("4, 2, o + 5", [UPDATE], "k has extent o + 5"),
    ],
)
def test_a_mismatch_names_the_difference(grid, lines, words):
    source = program(XYZ, "for o in range(2):", f"for i, j, k in T.grid({grid}):", *lines)
    message = refusal(gemm(), source, "i")
    assert words in message
    assert len(message.splitlines()) <= 4


def test_types_and_scopes_are_checked():
    load = lookup(family("wmma").load_a)
    lines = "for i, j in T.grid(16, 16):", "Y[i, j] = X[i, j]"
    assert "Y is float32, the intrinsic needs float16" in refusal(
        load, program(XYZ, *lines, dtype="float32"), "i"
    )
    assert "cache_read it into scope 'shared'" in refusal(
        load, program(XYZ, *lines, dtype="float16"), "i"
    )


def test_the_wrong_operand_order_of_a_square_tile_is_refused():
    source = program(
        {},
        'X = T.alloc_buffer((16, 16), "float16", scope="wmma.matrix_a")',
        'Y = T.alloc_buffer((16, 16), "float16", scope="wmma.matrix_b")',
        'Z = T.alloc_buffer((16, 16), "float16", scope="wmma.accumulator")',
        "for i, j, k in T.grid(16, 16, 16):",
        "Z[i, j] = Z[i, j] + Y[j, k] * X[i, k]",
    )
    assert "B[k, j]" in refusal(lookup("wmma_sync_16x16x16_f16f16f16"), source, "i")
    assert_same_work(lookup("wmma_sync_16x16x16_f16f16f16_trans"), source, "i")


def test_tvms_mfma_names_match_buffers_laid_out_by_lane():
    i, j, k = "(io * 16 + i)", "(16 + j)", "(ko * 4 + k)"
    z = f"Z[{i} // 16, {j} // 16, {j} % 16 + {i} % 16 // 4 * 16, {i} % 16 % 4]"
    x = f"X[{i} // 16, {k} // 4, {k} % 4 * 16 + {i} % 16, 0]"
    y = f"Y[{k} // 4, {j} // 16, {k} % 4 * 16 + {j} % 16, 0]"
    source = program(
        {},
        *(f'{name} = T.alloc_buffer((2, 2, 64, 1), scope="warp")' for name in "XY"),
        'Z = T.alloc_buffer((2, 2, 64, 4), scope="warp")',
        "for io, ko, i, j, k in T.grid(2, 1, 16, 16, 4):",
        f"{z} = {z} + {x} * {y}",
    )
    call = assert_same_work(lookup("rocm_mfma_f32f32f32"), source, "i")
    assert [tile.dims for tile in call.tiles] == [(2, None), (2, None), (2, 3)]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("column-as-contiguous", "contiguous"),
        ("different-constant", "they have 2 where the intrinsic has 1"),
        ("drops-inner-guard", "i has extent 3 under its guard"),
        ("unit-dimension", None),
    ],
)
def test_cases_that_bring_their_own_intrinsic(case, words):
    fields = tomllib.loads((Path(__file__).parents[1] / f"cases/tensorize-{case}.toml").read_text())
    intrinsic, source = Intrinsic("op", fields["intrinsic"]), parse(fields["program"])
    if words is None:
        assert_same_result(intrinsic, source, "i")
    else:
        assert words in refusal(intrinsic, source, "i")


def test_each_expansion_has_its_own_variables():
    _, call = matched(add_one(), program(XY, "for i in range(4):", "Y[i] = X[i] + 1"), "i")
    loops = [body[0].var for body in (expand(call), expand(call), lookup("op").meaning.body)]
    assert all(a is not b for a, b in itertools.combinations(loops, 2))
