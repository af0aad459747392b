"""merge, loop_partition, reindex, transform_block_layout and rolling_buffer."""

import random
from collections import Counter

import pytest
from schedule_examples import assert_kept, blur, extents, in_place, matmul, names, pair, refusal
from support.programs import random_nest, random_pipeline

from tirsched import IllegalSchedule, Schedule, ScheduleError, parse

SIZES = [{"n": n} for n in (1, 3, 4, 9)]
SKEWED = "A[vi + 1, vj] = A[vi, vj + 1] + 1.0"


def shape_written(sch, block):
    return sch.get(block).writes[0].buffer.shape


@pytest.mark.parametrize("depth", [0, 1])
def test_merge_shares_the_loops_down_to_those_given(depth):
    sch = Schedule(pair())
    merged = sch.merge(sch.get_loops("B")[depth], sch.get_loops("C")[depth])
    assert names(sch, sch.get_child_blocks(merged)) == ["B", "C"]
    assert sch.get_loops("B")[depth] == sch.get_loops("C")[depth] == merged
    assert_kept(pair(), sch)


def test_merge_refuses_a_read_of_what_a_later_iteration_writes():
    sch = Schedule(pair(read="vi, 11 - vj"))
    (i, j), (other_i, other_j) = sch.get_loops("B"), sch.get_loops("C")
    assert refusal(sch, "merge", j, other_j, kind=IllegalSchedule).witness
    assert refusal(sch, "merge", other_i, i, kind=IllegalSchedule).witness
    refusal(sch, "merge", i, other_j, match="equally deep")
    refusal(sch, "merge", i, j, match="inside another")
    refusal(sch, "merge", i, i, match="two different")
    sch.parallel(i)
    refusal(sch, "merge", i, other_i, match="marked differently")
    sch.undo()
    outer, _ = sch.split(i, [2, 4])
    refusal(sch, "merge", outer, other_i, match="different extents")


@pytest.mark.parametrize(
    ("factors", "ranges"),
    [
        ([2, None, 3], [(0, 2), (2, 7), (9, 3)]),
        ([2, 3], [(0, 2), (2, 3), (5, 7)]),
        ([None, 1], [(0, 11), (11, 1)]),
        ([5, 7], [(0, 5), (5, 7)]),
    ],
)
def test_loop_partition(factors, ranges):
    sch = Schedule(pair())
    parts = sch.loop_partition(sch.get_loops("B")[1], factors)
    assert [(sch.get(part).min, sch.get(part).extent) for part in parts] == ranges
    assert sch.get_loops("B_j1") == [parts[1]]
    assert_kept(pair(), sch)


def test_the_parts_of_a_loop_are_scheduled_apart():
    sch = Schedule(matmul())
    first, rest = sch.loop_partition(sch.get_loops("C")[2], [2, None])
    sch.unroll(first)
    sch.split(rest, [None, 3])
    assert refusal(sch, "parallel", first, kind=IllegalSchedule).witness
    assert_kept(matmul(), sch)


@pytest.mark.parametrize("factors", [[], [None], [0, 2], [None, None, 1], [13], [12, None]])
def test_loop_partition_refuses_lengths_that_do_not_fit(factors):
    sch = Schedule(pair())
    refusal(sch, "loop_partition", sch.get_loops("B")[1], factors, match="lengths")


@pytest.mark.parametrize("init", [True, False])
def test_reindex_orders_dimensions_as_the_iterators(init):
    sch = Schedule(matmul(init=init))
    read, write = sch.reindex("C", "B"), sch.reindex("C", ("write", 0))
    assert names(sch, [read, write]) == ["B_reindex_reindex", "C_reindex"]
    assert (shape_written(sch, read), extents(sch, read)) == ((5, 6), [5, 6])
    assert ("C_reindex_preload" in names(sch, sch.get_producers("C"))) != init
    assert_kept(matmul(init=init), sch)


@pytest.mark.parametrize(
    "store", [SKEWED, "C[vi, vj] = T.if_then_else(vi > 0, A[vi - 1, vj], 0.0)"]
)
def test_reindex_copies_only_what_is_read_and_once_it_is_ready(store):
    sch = Schedule(in_place(store))
    sch.reindex("A", ("read", 0))
    assert_kept(in_place(store), sch)


def test_reindex_needs_one_index():
    refusal(Schedule(blur()), "reindex", "C", ("read", 0), match="at one index")


@pytest.mark.parametrize(
    ("index_map", "expected"),
    [
        (lambda i, j, k: (0, i * 5 + j, k), [1, 20, 6]),
        (lambda i, j, k: (k // 2, j, k % 2, i), [3, 5, 2, 4]),
        (lambda i, j, k: (i, j // 2, j % 2, k), [4, 3, 2, 6]),
        (lambda i, j, k: (i, i - j, 5 - k), [4, 8, 6]),
    ],
)
def test_transform_block_layout(index_map, expected):
    sch = Schedule(matmul())
    sch.transform_block_layout("C", index_map)
    assert extents(sch, "C") == expected
    assert_kept(matmul(), sch)


def test_transform_block_layout_refuses_lost_or_reordered_instances():
    sch = Schedule(in_place(SKEWED))
    for index_map in (lambda i, j: (j, i), lambda i, j: (i + j,), lambda i, j: (i,)):
        assert refusal(sch, "transform_block_layout", "A", index_map, kind=IllegalSchedule).witness
    sch.transform_block_layout("A", lambda i, j: (i + j, i))
    assert_kept(in_place(SKEWED), sch)
    sch = Schedule(matmul())
    refusal(sch, "transform_block_layout", "C", lambda i, j, k: (i, j * 6 + k), match="mixes")
    sch.parallel(sch.get_loops("C")[0])
    refusal(sch, "transform_block_layout", "C", lambda i, j, k: (j, i, k), match="marks")


def tiled_blur(rows, size):
    sch = Schedule(blur(rows))
    (i_0, i_1), (j_0, j_1) = (sch.split(loop, [None, size]) for loop in sch.get_loops("C"))
    sch.reorder(i_0, j_0, i_1, j_1)
    sch.compute_at("B", j_0)
    return sch, i_0


@pytest.mark.parametrize("size", [3, 4])
def test_rolling_buffer(size):
    sch, _ = tiled_blur(8, size)
    sch.rolling_buffer("B", 0)
    assert shape_written(sch, "B") == (size + 2, 10)
    assert_kept(blur(), sch)


def test_rolling_buffer_makes_its_loop_serial():
    sch, rows = tiled_blur(8, 4)
    sch.parallel(rows)
    assert refusal(sch, "rolling_buffer", "B", 0, kind=IllegalSchedule).witness
    refusal(sch, "rolling_buffer", "C", 0, match="parameter")
    refusal(Schedule(blur()), "rolling_buffer", "B", 0, match="compute_at first")


def rows_of(sch, block):
    return sch.get_loops(block)[0]


@pytest.mark.parametrize(
    ("program", "take"),
    [
        (pair("n"), lambda s: s.merge(rows_of(s, "B"), rows_of(s, "C"))),
        (pair("n"), lambda s: s.loop_partition(rows_of(s, "B"), [2, None, 2])),
        (pair("n"), lambda s: s.loop_partition(rows_of(s, "B"), [None, 4])),
        (pair("n"), lambda s: s.loop_partition(rows_of(s, "C"), [4])),
        (matmul("n"), lambda s: (s.reindex("C", "A"), s.reindex("C", "C"))),
        (matmul("n"), lambda s: s.transform_block_layout("C", lambda i, j, k: (0, i * 5 + j, k))),
        (
            matmul("n"),
            lambda s: s.transform_block_layout("C", lambda i, j, k: (i // 4, j, i % 4, k)),
        ),
        (
            blur("n"),
            lambda s: (
                s.compute_at("B", s.split(rows_of(s, "C"), [None, 4])[0]),
                s.rolling_buffer("B", 0),
            ),
        ),
    ],
)
def test_symbolic_sizes(program, take):
    sch = Schedule(program)
    take(sch)
    for sizes in SIZES:
        assert_kept(program, sch, sizes)


def random_step(rng, sch):
    """Takes a step, or is refused. Returns its name."""
    blocks = sch.get_child_blocks("root")
    block = rng.choice(blocks)
    other = rng.choice(sch.get_consumers(block) or blocks)
    loops, others, rank = sch.get_loops(block), sch.get_loops(other), len(sch.get(block).iter_vars)
    if not loops or not others:
        raise ScheduleError("no loop to work on")
    depth, order, width = (
        rng.randrange(len(loops)),
        rng.sample(range(rank), rank),
        rng.randint(2, 3),
    )
    index_map = rng.choice(
        [
            lambda *v: [v[n] for n in order],
            lambda *v: [v[0] // width, *v[1:], v[0] % width],
            lambda *v: [v[0] + v[-1], *v[1:]],
            lambda *v: [-v[0], *v[1:]],
        ]
    )
    name, *args = rng.choice(
        [
            *[("merge", loops[depth], others[min(depth, len(others) - 1)])] * 2,
            ("loop_partition", loops[depth], rng.sample([1, None, 2], 2)),
            ("reindex", block, (rng.choice(["read", "write"]), 0)),
            ("transform_block_layout", block, index_map),
            ("split", loops[depth], [None, width]),
            *[("rolling_buffer", other, 0)] * 2,
        ]
    )
    if name == "rolling_buffer":
        other = rng.choice(sch.get_producers(block) or blocks)
        sch.compute_at(other, loops[depth])
        args[0] = other
    getattr(sch, name)(*args)
    return name


def test_random_steps_keep_the_result():
    taken = Counter()
    for seed in range(60):
        rng = random.Random(seed)
        text = random_pipeline(rng, symbolic=seed % 6 == 1) if seed % 3 else random_nest(rng)
        program = parse(text)
        sch = Schedule(program)
        for _ in range(4):
            try:
                taken[random_step(rng, sch)] += 1
            except ScheduleError:
                taken["refused"] += 1
        assert_kept(program, sch)
    assert len(taken) == 7, taken
