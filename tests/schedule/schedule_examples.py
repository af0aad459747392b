"""Small programs for the schedule's tests, and the check that a step kept the result."""

import pytest
from support.arrays import assert_same, copy_arguments, random_arguments
from support.oracle import same_result

from tirsched import Schedule, ScheduleError, parse
from tirsched.simulator import execute


def _program(signature, *stages, scratch="", sizes=""):
    """Each stage is a block's name, its extents, the kinds of its iterators and its lines."""
    lines = [f"{size} = T.int32()" for size in sizes] + [scratch] * bool(scratch)
    for name, extents, kinds, *body in stages:
        loops = "ijk"[: len(kinds)]
        iterators = ", ".join(f"v{loop}" for loop in loops)
        lines += [
            f"for {', '.join(loops)} in T.grid({extents}):",
            f'    with T.block("{name}"):',
            f'        {iterators} = T.axis.remap("{kinds}", [{", ".join(loops)}])',
            *(f"        {line}" for line in body),
        ]
    params = ", ".join(f'{name}: T.Buffer({shape}, "float32")' for name, shape in signature.items())
    return parse(f"@T.prim_func\ndef main({params}):\n" + "".join(f"    {x}\n" for x in lines))


def _shape(rows, columns):
    return repr((rows, columns))


def pair(rows=8, columns=12, read="vi, vj"):
    sizes = [size for size in (rows, columns) if isinstance(size, str)]
    return _program(
        {"A": _shape(rows, columns), "C": _shape(rows, columns)},
        ("B", f"{rows}, {columns}", "SS", "B[vi, vj] = A[vi, vj] * 2.0"),
        ("C", f"{rows}, {columns}", "SS", f"C[vi, vj] = B[{read}] + 1.0"),
        scratch=f"B = T.alloc_buffer(({rows}, {columns}))",
        sizes=sizes,
    )


def matmul(rows=4, init=True):
    start = ["with T.init():", "    C[vi, vj] = 0.0"] * init
    return _program(
        {"A": _shape(rows, 6), "B": _shape(6, 5), "C": _shape(rows, 5)},
        ("C", f"{rows}, 5, 6", "SSR", *start, "C[vi, vj] = C[vi, vj] + A[vi, vk] * B[vk, vj]"),
        sizes=[rows] if isinstance(rows, str) else [],
    )


def blur(rows=8):
    return _program(
        {"A": repr((f"{rows} + 2" if rows == "n" else rows + 2, 10)), "C": _shape(rows, 8)},
        ("B", f"{rows} + 2, 10", "SS", "B[vi, vj] = A[vi, vj] * 2.0"),
        ("C", f"{rows}, 8", "SS", "C[vi, vj] = B[vi, vj] + B[vi + 2, vj + 2]"),
        scratch=f"B = T.alloc_buffer(({rows} + 2, 10))",
        sizes=[rows] if isinstance(rows, str) else [],
    )


def in_place(store):
    return _program({"A": _shape(6, 6), "C": _shape(5, 5)}, ("A", "5, 5", "SS", store))


def extents(sch, block):
    return [sch.get(loop).extent for loop in sch.get_loops(block)]


def names(sch, blocks):
    return [sch.get(block).name_hint for block in blocks]


def assert_kept(original, sch, sizes=None):
    """The oracle and the simulator agree on the result, and the text and the trace reproduce it."""
    assert same_result(original, sch.program, sizes)
    expected = random_arguments(original, 0, sizes)
    actual = copy_arguments(expected)
    execute(original, *expected)
    execute(sch.program, *actual)
    assert_same(expected, actual)
    assert parse(sch.program.script()) == sch.program
    assert_replays(original, sch)


def assert_replays(original, sch):
    printed, loaded = Schedule(original), Schedule(original)
    exec(str(sch.trace), {"sch": printed})
    sch.trace.from_json(sch.trace.to_json()).apply_to_schedule(loaded)
    assert printed.program == loaded.program == sch.program
    assert printed.trace == loaded.trace == sch.trace


def refusal(sch, step, *args, kind=ScheduleError, match=None, **options):
    program, trace = sch.program, sch.trace
    with pytest.raises(kind, match=match) as raised:
        getattr(sch, step)(*args, **options)
    assert sch.program is program and sch.trace == trace
    return raised.value
