"""Every description of a random access matches the cells that running the program touches."""

import random

import pytest
from support.programs import random_nest, random_pipeline
from tile_cases import assert_matches_enumeration, elementwise

from tirsched import ir
from tirsched.script import parse
from tirsched.tiles.formula import Name, Operation, source

pytestmark = pytest.mark.filterwarnings("ignore:.* is not checked")


def loops_of(program):
    return [stmt for stmt in ir.walk(*program.body) if isinstance(stmt, ir.For)]


def strided_access(rng, m, n):
    """A buffer's declaration, and an access that has a strided form under rectangular tiles."""
    a, b, gap = rng.randint(1, 3), rng.randint(1, 2), rng.randint(0, 3)
    return rng.choice(
        [
            (f"({m}, {n})", "A[i, j]"),
            (f"({n}, {m})", "A[j, i]"),
            (f"({m}, {n})", f"A[{m} - 1 - i, j]"),
            (f"({m}, {n}), strides=(1, {m} + {gap})", "A[i, j]"),
            (f"({m} * {a} + {gap}, {n} * {b})", f"A[i * {a} + {gap}, j * {b}]"),
            (f"({m} * ({n} + {gap}),)", f"A[i * ({n} + {gap}) + j + {gap}]"),
            (f"({m} * {n} * {a},)", f"A[(j * {m} + i) * {a}]"),
            (f"({m} + {n},)", "A[i + j]"),
            (f"({n}, {m}, {n})", "A[j, i, j]"),
            (f"({m} + 2, {n})", "A[i, j] + A[i + 1, j] + A[i + 2, j]"),
            (f"({m}, {n})", f"T.if_then_else(j >= {a}, A[i, j - {a}], 0.0)"),
        ]
    )


def random_schedule(rng, access):
    sizes = {"m": rng.randint(1, 9), "n": rng.randint(4, 12)}
    m, n = sizes if (symbolic := rng.random() < 0.4) else sizes.values()
    declared, value = access(rng, m, n)
    sch, loops = elementwise({"B": f"({m}, {n})", "A": declared}, (m, n), f"B[i, j] = {value}")
    return sch, loops, sizes if symbolic else {}


@pytest.mark.parametrize("seed", range(50))
def test_a_strided_access_always_gets_its_exact_tile(seed):
    rng = random.Random(seed)
    sch, loops, sizes = random_schedule(rng, strided_access)
    with sch.unchecked():
        outer, inner = zip(*(sch.split(x, [None, rng.randint(1, 5)]) for x in loops))
        sch.reorder(*outer, *inner)
    tiles = assert_matches_enumeration(sch.program, loops_of(sch.program)[1], **sizes)
    # A window that slides with both loops is cut off by edges that move.
    assert "A[i + j]" in sch.program.script() or not any(tile.irregular for tile in tiles), tiles


def any_access(rng, m, n):
    def index(extent):
        form = f"{rng.randint(0, 2)} * i + {rng.randint(0, 2)} * j + {rng.randint(0, 3)}"
        return rng.choice(
            [f"({form}) % {extent}", f"T.min({form}, {extent} - 1)", f"({form}) // 8"]
        )

    if rng.random() < 0.5:
        return strided_access(rng, m, n)
    test = rng.choice(["i <= j", "i + j < 7", "j % 2 == 0", "i != 2", "i >= 0", "i // 2 == j // 3"])
    return "(8, 8)", f"T.if_then_else({test}, A[{index(8)}, {index(6)}], 0.0)"


@pytest.mark.parametrize("seed", range(50))
def test_any_access_under_any_loops(seed):
    rng = random.Random(seed)
    sch, loops, sizes = random_schedule(rng, any_access)
    with sch.unchecked():
        for _ in range(rng.randint(1, 3)):
            loops, step = sch.get_loops("b"), rng.random()
            at = rng.randrange(len(loops))
            if step < 0.5 or len(loops) == 1:
                sch.split(loops[at], [None, rng.randint(2, 5)])
            elif step < 0.75 and not sizes:
                sch.fuse(*loops[max(at - 1, 0) :][:2])
            else:
                sch.reorder(*rng.sample(loops, 2))
    assert_matches_enumeration(sch.program, rng.choice(loops_of(sch.program)), **sizes)


@pytest.mark.parametrize("seed", range(24))
def test_whole_programs(seed):
    rng = random.Random(seed)
    program = parse(random_nest(rng) if seed % 2 else random_pipeline(rng, symbolic=seed % 4 == 0))
    sizes = {size.name: rng.randint(2, 6) for size in program.sizes}
    for loop in loops_of(program)[:4]:
        assert_matches_enumeration(program, loop, **sizes)


class Truncating(int):
    """An integer that divides as C and Triton do."""

    def __floordiv__(self, other):
        return Truncating(int(int(self) / other))

    def __mod__(self, other):
        return Truncating(int(self) - self // other * other)

    def __add__(self, other):
        return Truncating(int(self) + other)

    def __sub__(self, other):
        return Truncating(int(self) - other)


@pytest.mark.parametrize("op", ["//", "%"])
def test_source_text_means_what_the_formula_does(op):
    for numerator in (Name("x", signed=True), Operation("-", Name("y"), Operation("+", 4, 1))):
        formula = Operation("*", 2, Operation(op, numerator, 3))
        for x in range(-7, 8):
            values = {"x": x, "y": abs(x)}
            as_in_c = {name: Truncating(value) for name, value in values.items()}
            assert eval(str(formula), {}, values) == formula(**values)
            assert eval(source(formula, truncating=True), {}, as_in_c) == formula(**values)
