"""The proof takes integers as the program means them, and lowering keeps them provable."""

import numpy as np
import pytest
from support.reading import Reading

import tirsched
from tirsched.intrinsics import Intrinsic

pytestmark = pytest.mark.filterwarnings("ignore")


def text(params, *lines):
    return "\n".join(["@T.prim_func", f"def f({params}):", *(f"    {line}" for line in lines), ""])


def assert_compiles_right(source, program=None, **arguments):
    expected = Reading(source).run(arguments)
    program = program or tirsched.parse(source)
    for run in (tirsched.build(program), lambda *args: tirsched.simulate(program, *args)):
        copies = {k: np.copy(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}
        run(*copies.values())
        assert {name: copies[name].ravel().tolist() for name in expected} == expected


def assert_refuted(first, second):
    with pytest.raises(tirsched.IllegalSchedule) as refusal:
        tirsched.verify(tirsched.parse(first), tirsched.parse(second))
    assert refusal.value.witness.kind == "value"


def gather(index, dtype="int32", loop="range(8)"):
    params = f's: T.{dtype}, A: T.Buffer((8,), "int32"), C: T.Buffer((8,), "int32")'
    block = 'with T.block("b"):', "    v = T.axis.remap('S', [i])", f"    C[v % 8] = A[{index}]"
    return text(params, f"for i in {loop}:", *(f"    {line}" for line in block))


@pytest.mark.parametrize(
    ("index", "dtype", "scalar"),
    [
        ("(s % 7 * 3 + v) % 7", "int64", 2**62 + 12345),
        ("(s + v) % 8", "uint32", 2**32 - 3),
        ("(s - v) % 5", "uint8", 2),
        ("(v ^ 1) % 8 % 4", "int32", 0),
        ("v // 8 | 1", "int32", 0),
        ("(s & 4) + v % 2", "int32", -1),
        ("(1 + s + v // 8) * s % 7", "int32", 2**30 + 1),
        ("(v * v + (v + 1)) % 7", "int32", 0),
    ],
)
def test_an_index_builds_right_as_written_and_split(index, dtype, scalar):
    source = gather(index, dtype)
    arguments = {"s": scalar, "A": np.arange(8, dtype="int32"), "C": np.zeros(8, "int32")}
    assert_compiles_right(source, **arguments)
    sch = tirsched.Schedule(tirsched.parse(source))
    sch.split(sch.get_loops(sch.get_block("b"))[0], [None, 4])
    assert_compiles_right(source, sch.program, **arguments)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_inner_remainder_stays_if_dropping_it_takes_a_wider_type(dtype):
    sch = tirsched.Schedule(tirsched.parse(gather("(s % 7 * 3 + v) % 7", dtype)))
    sch.split(sch.get_loops(sch.get_block("b"))[0], [None, 2])
    assert "s % 7 * 3" in sch.program.script()


@pytest.mark.parametrize("count", ["v", "s % 2 + 32", "33"])
def test_an_exact_shift_takes_its_count_modulo_the_width_of_its_type(count):
    narrow, wide = (
        gather(f"(T.{dtype}(1) << {count}) % 7", loop="range(30, 38)")
        for dtype in ("int32", "int64")
    )
    with pytest.raises((tirsched.IllegalSchedule, tirsched.Undecided), match="differ|prove"):
        tirsched.verify(tirsched.parse(narrow), tirsched.parse(wide))
    for source in narrow, wide:
        assert_compiles_right(source, s=1, A=np.arange(8, dtype="int32"), C=np.zeros(8, "int32"))


def test_a_symbolic_loop_far_from_zero_may_wrap():
    def source(value):
        return text(
            "c: T.handle",
            "n = T.int32()",
            'C = T.match_buffer(c, (8, n), "int64")',
            "for i in range(8):",
            "    for j in range(i * 100000000, i * 100000000 + n):",
            f"        C[i, j - i * 100000000] = {value}",
        )

    assert_refuted(source('T.Cast("int64", j * 4)'), source('T.Cast("int64", j) * 4'))
    tirsched.verify(*map(tirsched.parse, [source('T.Cast("int64", j)'), source("j + 0")]))


@pytest.mark.parametrize(
    "through",
    [
        ("x = v", "C[i] = x"),
        ("S[0] = v", "C[i] = S[0]"),
        ("S[0] = v if i > 0 else 0", "C[i] = S[0]"),
    ],
)
def test_a_store_or_a_name_converts_an_index_to_its_type(through):
    def source(*lines):
        return text(
            'C: T.Buffer((4,), "int64")',
            'S = T.alloc_buffer((1,), "int32")',
            "for i in range(4):",
            '    with T.block("b"):',
            "        v = T.axis.opaque(4, i * 1073741824)",
            *(f"        {line}" for line in lines),
        )

    assert_refuted(source(*through), source("C[i] = v"))
    assert_compiles_right(source(*through), C=np.zeros(4, "int64"))


def test_a_loop_with_bounds_that_are_not_affine_may_leave_its_type():
    def source(value):
        return text(
            'C: T.Buffer((1,), "int64")',
            "for i in range(2, 4):",
            "    for k in range(i * i * 500000000, i * i * 500000000 + 2):",
            f"        C[0] = {value}",
        )

    exact, wrapped = source("k"), source("T.if_then_else(k < 0, 0, k + 0)")
    with pytest.raises((tirsched.IllegalSchedule, tirsched.Undecided)):
        tirsched.verify(tirsched.parse(exact), tirsched.parse(wrapped))
    assert_compiles_right(exact, C=np.zeros(1, "int64"))


@pytest.mark.parametrize("index", ["s % n", "(s * s + i - i) % n"])
def test_a_remainder_of_parameters_is_below_its_divisor(index):
    source = text(
        's: T.int32, a: T.handle, C: T.Buffer((2,), "int32")',
        "n = T.int32()",
        'A = T.match_buffer(a, (n,), "int32")',
        "for i in range(2):",
        f"    C[i] = A[{index}]",
    )
    assert_compiles_right(source, s=-100003, a=np.arange(5, dtype="int32"), C=np.zeros(2, "int32"))


def test_a_gather_whose_indices_are_equal():
    source = text(
        'P: T.Buffer((2,), "int32"), B: T.Buffer((4, 2), "int32"), C: T.Buffer((4,), "int32")',
        "for k in range(P[0], P[1]):",
        "    C[B[P[0], P[0]] % 4] = B[P[0], P[0]] + k",
    )
    table = np.arange(8, dtype="int32").reshape(4, 2)
    assert_compiles_right(source, P=np.array([1, 3], "int32"), B=table, C=np.zeros(4, "int32"))


def test_scratch_of_a_symbolic_size_that_data_fills():
    source = text(
        'L: T.Buffer((2,), "int32"), x: T.handle, Y: T.Buffer((2,), "int32")',
        "n = T.int32()",
        'X = T.match_buffer(x, (n, 64), "int32")',
        "for b in range(2):",
        '    S = T.alloc_buffer((n, 64), "int32")',
        "    for k in range(L[b]):",
        "        for h in range(64):",
        "            S[k, h] = X[k, h] + 1",
        "    for k in range(L[b]):",
        "        Y[b] = Y[b] + S[k, 63]",
    )
    rows = np.arange(192, dtype="int32").reshape(3, 64)
    assert_compiles_right(source, L=np.array([2, 3], "int32"), x=rows, Y=np.zeros(2, "int32"))


@pytest.mark.parametrize("index", ["Y[vo] * 4 + vi", "vi + Y[vo]"])
def test_a_tensorized_tile_may_start_where_data_says(index):
    def nest(params, loops, axes, store):
        block = ['with T.block("b"):', f"    {axes}", f"    {store}"]
        indent = "    " * len(loops)
        heads = ["    " * n + loop for n, loop in enumerate(loops)]
        return text(params, *heads, *(indent + line for line in block))

    meaning = nest(
        'A: T.Buffer((4,), "int32"), C: T.Buffer((4,), "int32")',
        ["for i in range(4):"],
        "vi = T.axis.remap('S', [i])",
        "C[vi] = A[vi] + 1",
    )
    Intrinsic("add_one_to_four", tirsched.parse(meaning)).register()
    source = nest(
        'Y: T.Buffer((2,), "int32"), X: T.Buffer((16,), "int32"), C: T.Buffer((2, 4), "int32")',
        ["for o in range(2):", "for i in range(4):"],
        "vo, vi = T.axis.remap('SS', [o, i])",
        f"C[vo, vi] = X[{index}] + 1",
    )
    sch = tirsched.Schedule(tirsched.parse(source))
    sch.tensorize(sch.get_loops(sch.get_block("b"))[1], "add_one_to_four")
    starts, table = np.array([3, 1], "int32"), np.arange(16, dtype="int32")
    assert_compiles_right(source, sch.program, Y=starts, X=table, C=np.zeros((2, 4), "int32"))


def test_a_call_is_refused_only_if_its_sizes_make_an_affine_value_wrap():
    def kernel(*lines):
        head = "n = T.int32()", 'C = T.match_buffer(c, (n,), "int8")', "for i in range(n - 2, n):"
        body = "    if i >= 0:", *(f"        {line}" for line in lines)
        return tirsched.build(tirsched.parse(text("c: T.handle", *head, *body)))

    fitting, larger = np.zeros(2**27, "int8"), np.zeros(2**27 + 1, "int8")
    named = kernel("x = i * 16", "C[x // 16] = 1")
    named(fitting)
    assert fitting[-3:].tolist() == [0, 1, 1]
    with pytest.raises(ValueError, match=r"i \* 16 must fit in int32"):
        named(larger)
    assert larger[-3:].tolist() == [0, 0, 0]
    kernel("C[i] = (i + 1) % 7")(larger)
    assert larger[-1] == len(larger) % 7
