"""Fragments in placed programs: their layouts, plain accesses, and intrinsics with no source."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from support.cuda_on_host import compile_for_host
from support.fragments import laid_out

import tirsched
from tirsched import ir
from tirsched.analysis import model_of
from tirsched.checker.fragments import layout_faults
from tirsched.checker.placed import placed_faults
from tirsched.errors import IllegalSchedule, SimulationError, Undecided
from tirsched.hardware.contracts import fragment_layouts
from tirsched.hardware.target import Target
from tirsched.intrinsics import Intrinsic, Operand, family, lookup
from tirsched.ir import fragments
from tirsched.ir.fragments import Digit, Fragment, Opaque
from tirsched.lowering import lower
from tirsched.simulator import execute
from tirsched.simulator.expressions import evaluate_index

HOPPER = Target("cuda", "sm_90a")
MMA, WMMA = family("mma"), family("wmma")
LAYOUTS = {
    "pairs": lambda n, e: (n // 4 + e // 2 % 2 * 8, n % 4 * 2 + e % 2 + e // 4 * 8),
    "half rows": lambda n, e: (n // 2, n % 2 * 8 + e),
    "backwards": lambda n, e: (15 - n // 2, n % 2 * 8 + 7 - e),
    "shuffled": lambda n, e: (n // 2, n % 2 * 8 + (3, 0, 6, 1, 7, 2, 4, 5)[e]),
}


def copier(layout, direction, source="i, j", **memory):
    """A copy with no source, "in" to a fragment or "out" of one."""
    meaning = f"""
@T.prim_func
def copy(X: T.Buffer((16, 16)), Y: T.Buffer((16, 16))):
    for i, j in T.grid(16, 16):
        Y[i, j] = X[{source}]
"""
    needs = Operand(**memory), Operand(scope="warp", layout=LAYOUTS[layout])
    operands = dict(zip("XY" if direction == "in" else "YX", needs))
    name = f"{layout} {direction} from {source} {memory}"
    return Intrinsic(name, meaning, lanes=32, operands=operands).register().name


def schedule(*stores, **intrinsics):
    """Two warps, each with fragments F and G of 16 × 32. Blocks are named a, b, c and so on."""
    nests = "".join(
        f"""
        for i, j in T.grid(16, 32):
            with T.block("{name}"):
                vw, vi, vj = T.axis.remap("SSS", [w, i, j])
                {store.replace("[]", "[vw, vi, vj]")}"""
        for name, store in zip("abcd", stores)
    )
    text = f"""
@T.prim_func
def f(X: T.Buffer((2, 16, 33)), Y: T.Buffer((2, 16, 32))):
    F = T.alloc_buffer((2, 16, 32), scope="warp")
    G = T.alloc_buffer((2, 16, 32), scope="warp")
    for w in T.thread_binding(2, thread="threadIdx.y"):{nests}
"""
    sch = tirsched.Schedule(tirsched.parse(text))
    for block, intrinsic in intrinsics.items():
        _, i, j = sch.get_loops(block)
        sch.reorder(sch.split(j, [None, 16])[0], i)
        sch.tensorize(i, intrinsic)
    return sch.program


def arrays():
    x = np.random.default_rng(0).integers(-99, 99, (2, 16, 33)).astype("float32")
    return x, np.zeros((2, 16, 32), "float32")


def assert_computes(program, expected):
    """In the simulator, and in the generated code."""
    placed = tirsched.lower(program, "cuda", arch="sm_80")
    for run in (lambda *args: tirsched.simulate(placed, *args), compile_for_host(placed)):
        x, y = arrays()
        run(x, y)
        np.testing.assert_array_equal(y, expected(x))
    return placed


def calls(program):
    return [s.intrinsic for s in ir.walk(*program.body) if isinstance(s, ir.IntrinsicCall)]


@pytest.mark.parametrize(
    ("options", "operand", "dims"),
    [
        ({"using": "mma"}, 1, (1, 2)),
        ({"using": "mfma", "shape": (32, 32, 8)}, 2, (2, 0)),
        ({"using": "wgmma", "shape": (64, 24, 16)}, 2, (0, 1)),
    ],
)
def test_a_cells_lane_and_register_are_those_of_the_records_table(options, operand, dims):
    record = lookup(family(**options).compute)
    param = record.meaning.buffers[operand]
    table, sizes = record.operands[param.name].layout, dict(zip(dims, param.shape))
    extents = np.array([sizes[dim].value if dim in sizes else 1 for dim in range(3)])
    held = ir.Buffer("F", tuple(ir.integer(int(n)) for n in extents * (2, 1, 2)), scope="warp")
    other = ir.Tile(ir.Buffer("M", held.shape), (), dims)
    tiles = [ir.Tile(held, held.shape, dims) if n == operand else other for n in range(3)]
    ((_, layout),) = fragment_layouts(ir.IntrinsicCall(record.name, tuple(tiles)))
    held = replace(held, fragment=layout)
    assert fragments.register_count(held) == 4 * table.elements
    for (number, tile), lane, element in itertools.product(
        enumerate(np.ndindex(2, 1, 2)), range(0, record.lanes, 7), range(table.elements)
    ):
        cell = extents * tile
        cell[list(dims)] += table(lane, element)
        indices = [ir.integer(int(index)) for index in cell]
        found = (f(held, indices) for f in (fragments.lane_of, fragments.register_of))
        assert [evaluate_index(x, {}) for x in found] == [lane, number * table.elements + element]


@pytest.mark.parametrize(
    "element_digits",
    [(), (Digit(0, 1, 2, 1),), (Digit(0, 32, 2, 2),), (Digit(1, 32, 2, 1),)],
)
def test_a_layout_gives_each_cell_its_own_register(element_digits):
    lane_digits = (Digit(0, 1, 32, 1),)
    assert Fragment((64,), 32, lane_digits, (Digit(0, 32, 2, 1),)).elements == 2
    with pytest.raises(ValueError, match="a register of its own"):
        Fragment((64,), 32, lane_digits, element_digits)


@pytest.mark.parametrize("layout", ["pairs", "backwards", "shuffled"])
def test_intrinsics_without_source_copy_in_any_layout(layout):
    names = {"a": copier(layout, "in", "15 - i, j"), "b": copier(layout, "out")}
    program = schedule("F[] = X[vw, 15 - vi, vj + 1]", "Y[] = F[]", **names)
    placed = assert_computes(program, lambda x: x[:, ::-1, 1:])
    assert calls(placed) == ([] if layout == "pairs" else list(names.values()))


def test_plain_loops_read_and_write_several_fragments():
    load = copier("pairs", "in")
    stores = "F[] = X[]", "G[] = X[vw, vi, vj + 1]", "G[] = G[] * X[vw, vi, 0]", "Y[] = F[] - G[]"
    program = schedule(*stores, a=load, b=load)
    assert_computes(program, lambda x: x[..., :32] - x[..., 1:] * x[..., :1])


def refusal(program):
    with pytest.raises(IllegalSchedule) as caught:
        tirsched.lower(program, "cuda", arch="sm_80")
    return caught.value


@pytest.mark.parametrize(
    ("second", "value"),
    [("half rows", "F[] + G[]"), ("pairs", "F[] + G[vw, 15 - vi, vj]")],
)
def test_a_nest_whose_cells_lie_in_different_lanes_is_refused(second, value):
    names = {"a": copier("pairs", "in"), "b": copier(second, "in")}
    error = refusal(schedule("F[] = X[]", "G[] = X[]", f"Y[] = {value}", **names))
    assert (error.witness.kind, error.witness.buffer) == ("contract", "G")
    assert "in a register of lane" in str(error)


def test_data_cannot_choose_the_lane():
    load, index = copier("pairs", "in"), 'T.Cast("int32", X[vw, vi, 32])'
    program = schedule("F[] = X[]", "G[] = X[]", f"Y[] = F[] + G[vw, vi, {index}]", a=load, b=load)
    with pytest.raises(Undecided, match="might touch a cell of G that another holds"):
        tirsched.lower(program, "cuda")


def test_data_can_choose_the_tile():
    text = """
@T.prim_func
def f(X: T.Buffer((2, 16, 33)), Y: T.Buffer((2, 16, 32))):
    F = T.alloc_buffer((2, 16, 16), scope="warp")
    for b in T.thread_binding(1, thread="blockIdx.x"):
        for t, i, j in T.grid(2, 16, 16):
            with T.block("F"):
                vt, vi, vj = T.axis.remap("SSS", [t, i, j])
                F[vt, vi, vj] = X[vt, vi, vj]
        for t, i, j in T.grid(2, 16, 16):
            with T.block("Y"):
                vt, vi, vj = T.axis.remap("SSS", [t, i, j])
                Y[vt, vi, vj] = F[T.Cast("int32", X[vt, 0, 32]) % 2, vi, vj]
"""
    sch = tirsched.Schedule(tirsched.parse(text))
    sch.tensorize(sch.get_loops("F")[2], copier("pairs", "in"))
    padding = (0, 0), (0, 0), (0, 16)
    assert_computes(sch.program, lambda x: np.pad(x[x[:, 0, 32].astype(int) % 2, :, :16], padding))


def test_an_intrinsic_without_source_can_be_a_reductions_update():
    meaning = """
@T.prim_func
def add(X: T.Buffer((16, 16)), F: T.Buffer((16, 16))):
    for i, j in T.grid(16, 16):
        F[i, j] = F[i, j] + X[i, j]
"""
    operands = {"F": Operand(scope="warp", layout=LAYOUTS["pairs"])}
    Intrinsic("add_to_pairs", meaning, lanes=32, operands=operands).register()
    text = """
@T.prim_func
def f(X: T.Buffer((2, 16, 33)), Y: T.Buffer((2, 16, 32))):
    F = T.alloc_buffer((2, 16, 16), scope="warp")
    for w in T.thread_binding(2, thread="blockIdx.x"):
        for k, i, j in T.grid(17, 16, 16):
            with T.block("F"):
                vw, vk, vi, vj = T.axis.remap("SRSS", [w, k, i, j])
                with T.init():
                    F[vw, vi, vj] = T.float32(0)
                F[vw, vi, vj] = F[vw, vi, vj] + X[vw, vi, vj + vk]
        for i, j in T.grid(16, 16):
            with T.block("Y"):
                vw, vi, vj = T.axis.remap("SSS", [w, i, j])
                Y[vw, vi, vj] = F[vw, vi, vj]
"""
    sch = tirsched.Schedule(tirsched.parse(text))
    _, k, i, _ = sch.get_loops("F")
    sch.decompose_reduction("F", k)
    sch.tensorize(i, "add_to_pairs")

    def window_sums(x):
        return np.pad(sum(x[..., k : k + 16] for k in range(17)), ((0, 0), (0, 0), (0, 16)))

    assert calls(assert_computes(sch.program, window_sums)) == []


def test_plain_loops_cannot_touch_an_irregular_layout():
    program = schedule("F[] = X[]", "Y[] = F[]", a=copier("shuffled", "in"))
    assert "only intrinsics can touch" in str(refusal(program))


@pytest.mark.parametrize("other", ["half rows", "shuffled"])
def test_intrinsics_without_source_must_agree_about_a_layout(other):
    first, second = copier("pairs", "in"), copier(other, "out")
    error = refusal(schedule("F[] = X[]", "Y[] = F[]", a=first, b=second))
    assert f"{first} and {second} both use F, but keep its cells in different lanes" in str(error)


def test_an_intrinsic_without_source_keeps_its_contract():
    load = copier("pairs", "in", stride_alignment=8)
    error = refusal(schedule("F[] = X[]", "Y[] = F[]", a=load))
    assert error.witness.kind == "contract"
    assert f"{load} needs the stride of X" in str(error)


def test_a_lone_threads_intrinsic_without_source_becomes_its_meaning():
    text = """
@T.prim_func
def f(X: T.Buffer(({n},)), Y: T.Buffer(({n},))):
    for i in range({n}):
        with T.block("Y"):
            vi = T.axis.spatial({n}, i)
            Y[vi] = X[vi] * T.float32(2)
"""
    Intrinsic("twice_four", text.format(n=4)).register()
    sch = tirsched.Schedule(tirsched.parse(text.format(n=12)))
    sch.tensorize(sch.split(sch.get_loops("Y")[0], [None, 4])[1], "twice_four")
    kernel, x, y = tirsched.build(sch.program), np.arange(12, dtype="f4"), np.zeros(12, "f4")
    kernel(x, y)
    assert calls(kernel.program) == []
    np.testing.assert_array_equal(y, x * 2)


@pytest.mark.parametrize(
    ("scope", "first", "second", "words"),
    [
        ("wmma.matrix_a", WMMA.load_a, family("wmma", load_scope="global").load_a, None),
        ("warp", MMA.load_a, MMA.load_b.replace("_b", "_a"), None),
        ("wmma.matrix_a", WMMA.load_a, family("wmma", transpose_a=True).load_a, "different lanes"),
        ("wmma.matrix_a", WMMA.load_a, family("wmma", shape=(32, 8, 16)).load_a, "32 × 16"),
        ("warp", MMA.load_a, MMA.load_b, "different lanes"),
    ],
)
def test_calls_must_agree_about_a_fragment(scope, first, second, words):
    source, held = (buffer((32, 32), "float16", s) for s in ("shared", scope))
    tiles = corner(source, (0, 1)), corner(held, (0, 1))
    found = conflicts(source, held, *(ir.IntrinsicCall(name, tiles) for name in (first, second)))
    assert [words in summary for summary in found] == ([True] if words else [])


def test_calls_must_agree_about_the_dimensions_of_a_fragment():
    cube = buffer((16, 16, 16), "float32", "wmma.accumulator")
    for dims in ((1, 2), (2, 0)):
        fills = (ir.IntrinsicCall(WMMA.fill, (corner(cube, d),)) for d in ((0, 2), dims))
        assert len(conflicts(cube, *fills)) == 1


def buffer(shape, dtype, scope):
    return ir.Buffer("X", tuple(map(ir.integer, shape)), dtype, scope)


def corner(of, dims):
    return ir.Tile(of, (ir.integer(0),) * len(of.shape), dims)


def conflicts(*items):
    body = tuple(ir.Allocate(x) if isinstance(x, ir.Buffer) else x for x in items)
    launch = ir.Launch((ir.LaunchAxis(ir.Var("x"), "threadIdx.x", ir.integer(32)),), body)
    model = model_of(ir.Program("f", (), (laid_out(launch),)))
    return [fault.summary for fault in layout_faults(model)]


@pytest.fixture(scope="module", params=["mma", "wgmma"])
def product(request):
    scheduled = tirsched.library.matmul(64, 32, 32, using=request.param).program
    placement = lower(scheduled, HOPPER)
    assert not list(placement.faults())
    return placement


def multiplied(program):
    a, b = (np.random.default_rng(n).integers(-3, 4, (n, 32)).astype("f2") for n in (64, 32))
    c = np.zeros((64, 32), "f2")
    execute(program, a, b, c)
    return np.array_equal(c, a @ b.T)


def accumulator(program):
    buffers = ir.touched_buffers(*program.body)
    (found,) = (b for b in buffers if b.fragment and b.dtype == "float32")
    return found


def assert_both_refuse(placement, body, kind, by_checker, by_simulator):
    tampered = replace(placement.program, body=body)
    fault = next(placed_faults(placement.scheduled, tampered, HOPPER))
    assert (fault.kind, fault.severity) == (kind, "error")
    assert by_checker in fault.summary
    with pytest.raises(SimulationError, match=by_simulator):
        multiplied(tampered)


def with_layout(program, change):
    old = accumulator(program)
    return ir.replace_buffer(program.body, old, replace(old, fragment=change(old.fragment)))


def test_a_placed_product_simulates(product):
    assert multiplied(product.program)


def test_registers_in_another_order_are_refused(product):
    def swapped(layout):
        first, second, *rest = layout.element_digits
        digits = first._replace(step=second.step), second._replace(step=first.step), *rest
        return replace(layout, element_digits=digits)

    body = with_layout(product.program, swapped)
    assert_both_refuse(product, body, "contract", "in the layout", "in another layout")


def test_the_simulator_refuses_the_register_of_another_cell(product):
    total = accumulator(product.program)

    def shifted(by):
        def place(node):
            if not isinstance(node, ir.Store | ir.Load) or node.buffer is not total:
                return node
            register = fragments.register_of(total, node.indices)
            return replace(node, offset=ir.index_op("^", register, by))

        body = ir.map_stmts(product.program.body, place)
        return replace(product.program, body=ir.map_exprs(body, place))

    assert multiplied(shifted(0))
    with pytest.raises(SimulationError, match="the register of another cell"):
        multiplied(shifted(1))


def test_a_fragment_without_a_layout_is_refused(product):
    body = with_layout(product.program, lambda _: None)
    assert_both_refuse(product, body, "contract", "it has none", "only a collective")


@pytest.mark.parametrize(
    ("product", "action"),  # wgmma fills its accumulator itself
    [("mma", "reads"), ("mma", "writes"), ("wgmma", "reads")],
    indirect=["product"],
)
def test_a_lane_that_does_its_neighbours_work_is_refused(product, action):
    """Every cell still gets its value, so only the owner of the register shows the mistake."""
    program, total = product.program, accumulator(product.program)
    (launch,) = program.body
    lane = launch.axes[-1].var
    neighbour = ir.index_op("+", lane, ir.index_op("-", 1, ir.digit(lane, 1, 2, 2)))
    touched = ir.written_buffers if action == "writes" else ir.read_buffers

    def swap(stmt):
        is_hit = isinstance(stmt, ir.Store) and total in touched(stmt)
        return ir.substitute((stmt,), {lane: neighbour}) if is_hit else stmt

    body = ir.map_stmts(program.body, swap)
    assert_both_refuse(product, body, "contract", "that another holds", "in a register of lane 1")


def test_memory_cannot_have_a_fragments_layout(product):
    program = product.program
    shared = next(b for b in ir.touched_buffers(*program.body) if b.is_shared)
    layout = Fragment((1,) * (len(shared.shape) - 1) + (32,), 32, opaque=Opaque("any", ()))
    body = ir.replace_buffer(program.body, shared, replace(shared, fragment=layout))
    fault = next(placed_faults(product.scheduled, replace(program, body=body), HOPPER))
    assert (fault.kind, fault.severity) == ("contract", "error")
    assert "not in a kernel's registers" in fault.summary


@pytest.mark.parametrize("product", ["wgmma"], indirect=True)
def test_an_accumulator_cannot_be_read_while_a_product_is_in_flight(product):
    def later(stmt):
        is_wait = isinstance(stmt, ir.Wait) and stmt.queue == "mma"
        return replace(stmt, pending=stmt.pending + 1) if is_wait else stmt

    tampered = replace(product.program, body=ir.map_stmts(product.program.body, later))
    fault = next(placed_faults(product.scheduled, tampered, HOPPER))
    assert (fault.kind, fault.severity, fault.witness.buffer) == ("race", "error", "Sum_pad")
    with pytest.raises(SimulationError, match="race on Sum.* may still be in flight"):
        multiplied(tampered)
