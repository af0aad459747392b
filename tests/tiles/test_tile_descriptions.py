"""What `tiles` says about well-known accesses. Each answer is also checked by enumeration."""

import ast
import dataclasses
import pickle
import subprocess
import sys

import pytest
from tile_cases import (
    assert_matches_enumeration,
    elementwise,
    loop_named,
    matmul,
    program,
    text,
    tiled,
    tiles_at,
)

from tirsched import ir
from tirsched.errors import ScheduleError, Undecided
from tirsched.tiles import describe
from tirsched.tiles.windows import Footprint


def checked(program, name, /, **sizes):
    return assert_matches_enumeration(program, loop_named(program, name), **sizes)


def grid(buffers, m, n, /, *body, **sizes):
    """The 4 x 8 tiles of an m x n nest over i and j."""
    loops = {"x": f"({m} + 3) // 4", "y": f"({n} + 7) // 8", "u": 4, "v": 8}
    head = ["i = x * 4 + u", "j = y * 8 + v", f"if i < {m} and j < {n}:"]
    return checked(program(buffers, loops, *head, *(f"    {x}" for x in body)), "y", **sizes)


def faults(tile):
    return [(fault.dimension, fault.kind) for fault in tile.irregular]


def test_a_ragged_matmul():
    sch, (_, j, k) = matmul(100, 64, 40, (32, 32, 16))
    assert repr(sch.tiles(k)).splitlines() == [
        "Tiles for each (i_0, j_0, k_0):",
        "  reads A: block (32, 16) at (i_0 * 32, k_0 * 16) of float32 (100, 40), "
        "strides (40, 1), check (0, 1)",
        "  reads B: block (16, 32) at (k_0 * 16, j_0 * 32) of float32 (40, 64), "
        "strides (64, 1), check (0,)",
        "  reads and writes C: block (32, 32) at (i_0 * 32, j_0 * 32) of float32 (100, 64), "
        "strides (64, 1), check (0,)",
    ]
    assert sch.tiles(j)["A"].block_shape == (32, 40)
    assert sch.tiles(k)["A"].at(i_0=3, k_0=2).offsets == (96, 32)
    assert pickle.loads(pickle.dumps(sch.tiles(k)["A"])) == sch.tiles(k)["A"]


def test_symbolic_sizes_and_fused_tile_loops():
    sch, (i, j, _) = matmul("m", "n", "p", (4, 4, 2))
    sch.fuse(i, j)
    a = checked(sch.program, "i_0_j_0_fused", m=5, n=9, p=3)["A"]
    assert text(a.shape + a.strides + a.block_shape) == ("m", "p", "p", 1, 4, "p")
    assert str(a.offsets[0]) == "i_0_j_0_fused // ((n + 3) // 4) * 4"
    assert a.offsets[0](i_0_j_0_fused=4, n=9) == 4
    assert a.boundary_check == (0,)
    assert a.at(p=7).block_shape == (4, 7)


@pytest.mark.parametrize(
    "shape, factor, block, view",
    [
        ((6, 8), 16, (2, 8), (6, 8)),
        ((6, 8), 4, (1, 4), (6, 8)),
        ((6, 8), 10, (10,), (48,)),
        (("m", "n"), 10, (10,), ("m * n",)),
    ],
)
def test_loops_fused_and_split_again(shape, factor, block, view):
    declared = "({}, {})".format(*shape)
    sch, loops = elementwise({"A": declared, "B": declared}, shape, "B[i, j] = A[i, j]")
    sch.split(sch.fuse(*loops), [None, factor])
    sizes = {"m": 3, "n": 7} if "m" in shape else {}
    for tile in checked(sch.program, "x_y_fused_0", **sizes):
        assert (tile.block_shape, text(tile.shape), tile.irregular) == (block, view, ())


@pytest.mark.parametrize(
    "declared, index, base, shape, strides",
    [
        ("(5120,)", "i * 512 + j + 7", 7, (10, 30), (512, 1)),
        ("(300,)", "i * 30 + j", 0, (10, 30), (30, 1)),
        ("(300,)", "j * 10 + i", 0, (30, 10), (10, 1)),
        ("(10, 30), strides=(1, 16)", "i, j", 0, (10, 30), (1, 16)),
        ("(20, 90)", "2 * i + 1, 3 * j", 90, (10, 30), (180, 3)),
        ("(16, 64)", "i, j", 0, (10, 30), (64, 1)),
        ("(10, 30)", "9 - i, 29 - j", 0, (10, 30), (30, 1)),
        ("(10, 10, 30)", "i, i, j", 0, (10, 30), (330, 1)),
    ],
)
def test_views(declared, index, base, shape, strides):
    a = grid({"A": declared, "B": "(10, 30)"}, 10, 30, f"B[i, j] = A[{index}]")["A"]
    assert (a.base, a.shape, a.strides, a.boundary_check) == (base, shape, strides, (0, 1))
    assert not a.irregular


def test_flat_buffers_with_symbolic_strides():
    buffers = {"S": "(m, n)", "A": "(m * (n + 2),)", "B": "(m * n,)"}
    a, b = grid(buffers, "m", "n", "B[i * n + j] = A[i * (n + 2) + j + 1]", m=5, n=11)
    assert text((a.base, *a.shape, *a.strides)) == (1, "m", "n", "n + 2", 1)
    assert text((b.base, *b.shape, *b.strides)) == (0, "m", "n", "n", 1)
    assert a.block_shape == b.block_shape == (4, 8)


@pytest.mark.parametrize(
    "statement, expected",
    [
        ("B[i, j] = A[I[i], j]", (0, "indirect")),
        ("B[i, j] = A[i, (j + 3) % 16]", (1, "modular")),
        ("B[i, j] = A[i, j * j // 16]", (1, "modular")),
        ("B[i, j] = A[i * i, j]", (0, "nonlinear")),
        ("B[i, j] = T.if_then_else(j <= i, A[i, j], 0.0)", (1, "triangular")),
        ("B[i, j] = T.if_then_else(j != 2 and j != 3, A[i, j], 0.0)", (1, "gaps")),
    ],
)
def test_an_irregular_access_spoils_nothing_else(statement, expected):
    buffers = {"I": '(8,), "int32"', "A": "(64, 16)", "B": "(8, 16)"}
    tiles = grid(buffers, 8, 16, statement)
    assert faults(tiles["A"]) == [expected]
    other = 1 - expected[0]
    assert tiles["A"].block_shape[other] == tiles["B"].block_shape[other]
    assert (tiles["B"].block_shape, tiles["B"].irregular) == ((4, 8), ())
    for consumer in (tiles["A"].triton, tiles["A"].tensor_map):
        with pytest.raises(ScheduleError, match=f"plain pointers: dimension {expected[0]}: its"):
            consumer()


@pytest.mark.parametrize("n", [8, "n"])
@pytest.mark.parametrize("bounds", ["i + 1", "i, {n}", "i + 1, {n}"])
@pytest.mark.parametrize("loop", ["o", "i"])
def test_triangles(n, bounds, loop):
    loops = {"o": 1, "i": n, "j": bounds.format(n=n)}
    rows = program({"A": f"({n}, {n})", "B": f"({n},)"}, loops, "B[i] += A[i, j]")
    assert faults(checked(rows, loop, **{"n": 5} if n == "n" else {})["A"]) == [(1, "triangular")]


def test_a_roll_of_a_whole_row_is_still_a_roll():
    rows = program({"A": "(4, 8)", "B": "(4, 8)"}, {"i": 4, "j": 8}, "B[i, j] = A[i, (j + 3) % 8]")
    assert faults(checked(rows, "i")["A"]) == [(1, "modular")]
    assert text(checked(rows, "j")["A"].offsets) == ("i", "(j + 3) % 8")


def test_bounds_and_stores_that_depend_on_data():
    buffers = {"P": '(9,), "int32"', "A": "(20,)", "B": "(8,)"}
    tiles = tiles_at(program(buffers, {"i": 8, "j": "P[i], P[i + 1]"}, "B[i] = A[j]"), "i")
    assert [faults(tile) for tile in tiles] == [[], [(0, "indirect")], [(None, "conditional")]]
    scatter = tiles_at(program(buffers, {"i": 2, "j": 4}, "A[P[i * 4 + j]] = B[j]"), "i")
    assert [faults(tile) for tile in scatter] == [[], [(0, "indirect")], []]


def test_a_padded_stencil_has_one_tile_with_a_halo():
    left, right = "T.if_then_else(i > 0, A[i - 1], 0.0)", "T.if_then_else(i + 1 < n, A[i + 1], 0.0)"
    a = tiled({"A": "(n,)", "B": "(n,)"}, ["n"], f"B[i] = {left} + A[i] + {right}", [4])["A"]
    assert (a.block_shape, text(a.offsets), a.boundary_check) == ((6,), ("x_0 * 4 - 1",), (0,))


def test_unrelated_places_stay_apart():
    body = "A[i, j] = A[i, j] + A[i + 100, j]", "B[i, j] = S[i, j] + S[j, i]"
    tiles = grid({"A": "(116, 16)", "S": "(16, 16)", "B": "(16, 16)"}, 16, 16, *body)
    assert [(t.buffer, t.reads, t.writes, t.block_shape) for t in tiles] == [
        ("A", True, True, (4, 8)),
        ("A", True, False, (4, 8)),
        ("S", True, False, (4, 8)),
        ("S", True, False, (8, 4)),
        ("B", False, True, (4, 8)),
    ]
    assert tiles["A", 1].at(x=0, y=0).offsets == (100, 0)
    with pytest.raises(KeyError, match=r"choose among the tiles of A: \['A', 0\] <reads and"):
        tiles["A"]
    with pytest.raises(KeyError, match="no buffer 'C'; it touches A, S, B"):
        tiles["C"]
    assert "A" in tiles and "C" not in tiles


def test_two_cells_are_not_a_stride_and_a_read_does_not_widen_a_write():
    pairs = program({"A": "(600,)", "B": "(10,)"}, {"i": 10}, "B[i] = A[i] + A[i + 500]")
    assert [tile.block_shape for tile in checked(pairs, "i")] == [(1,)] * 3
    shift = program(
        {"A": "(9,)"}, {"o": 2, "i": 4}, "A[o * 4 + i] = A[o * 4 + i] + A[o * 4 + i + 1]"
    )
    assert [(t.writes, t.block_shape) for t in checked(shift, "o")] == [(False, (5,)), (True, (4,))]


def test_guards_strides_from_conditions_and_single_cells():
    body = "if i % 2 == 0 and j % 3 == 1:", "    B[()] += A[i, j]"
    a, b = checked(program({"A": "(8, 8)", "B": "()"}, {"i": 8, "j": 8}, *body), "i")
    assert (a.base, a.strides, a.block_shape, str(a.guard)) == (1, (8, 3), (1, 3), "i % 2 == 0")
    assert (b.block_shape, b.at(i=2).guard, b.at(i=3).guard) == ((), True, False)


def test_a_cyclic_distribution_moves_its_base():
    sch, (x,) = elementwise({"A": "(n,)", "B": "(n,)"}, ["n"], "B[i] = A[i]")
    sch.reorder(*reversed(sch.split(x, [None, 4])))
    a = checked(sch.program, "x_1", n=10)["A"]
    assert (str(a.base), a.strides, a.irregular) == ("x_1", (4,), ())


def test_a_question_that_is_too_hard_spoils_one_tile_only(monkeypatch):
    def give_up(self, forms):
        raise Undecided("out of budget")

    monkeypatch.setattr(Footprint, "obstacle", give_up)
    a, b = grid({"A": "(8, 16)", "B": "(8, 16)"}, 8, 16, "B[i, j] = A[i, (j + 3) % 16]")
    assert (faults(a), a.block_shape, faults(b)) == ([(None, "undecided")], (8, 16), [])


def test_bad_arguments():
    sch, (*_, k) = matmul("m", 8, 8, (4, 4, 4))
    a = sch.tiles(k)["A"]
    with pytest.raises(TypeError, match="no loop or size 'q'; give i_0, j_0, k_0, m"):
        a.at(q=1)
    with pytest.raises(TypeError, match="m must be an integer"):
        a.at(m=1.5)
    with pytest.raises(ValueError, match="m must be at least 1"):
        a.at(m=0)
    with pytest.raises(TypeError, match="needs a value for i_0"):
        a.offsets[0](m=3)
    with pytest.raises(TypeError, match="has no value yet"):
        bool(a.shape[0])
    with pytest.raises(ScheduleError, match="not one of this program's"):
        describe(sch.program, loop_named(matmul(4, 4, 4, (2, 2, 2))[0].program, "i_0"))


@pytest.mark.parametrize("name", ["tl", "min", "self", "for", "x); boom(", "a\nb", "9"])
def test_names_stay_names_in_source_text(name):
    buffer, outer, inner = ir.Buffer(name, (ir.Const(10),)), ir.Var(name), ir.Var(name)
    index = ir.index_op("+", ir.index_op("*", outer, 5), inner)
    body = ir.For(
        inner, ir.Const(0), ir.Const(5), (ir.Store(buffer, (index,), ir.Const(1.0, "float32")),)
    )
    loop = dataclasses.replace(body, var=outer, extent=ir.Const(2), body=(body,))
    tiles = describe(ir.Program("f", (buffer,), (loop,)), loop)
    tile, (variable,) = tiles[name], tiles.loops
    assert tile.at(**{variable: 1}).offsets == (5,)
    tree = ast.parse(tile.triton().load(), mode="eval")
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    assert used == {"tl", tile.buffer, variable} and len(used) == 3 and "min" not in used


def test_importing_loads_no_consumer():
    code = "import sys, tirsched.tiles; print({'jax', 'triton', 'tvm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
