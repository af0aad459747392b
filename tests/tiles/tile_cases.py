"""Small programs for the tile tests, and the cells that they touch, found by running them."""

import itertools
import math
import operator
import pathlib
import re
import runpy
from collections import defaultdict

from tirsched import ir
from tirsched.schedule import Schedule
from tirsched.script import parse
from tirsched.tiles import Formula, describe


def program(buffers, loops, *body):
    """`buffers` gives each one's arguments, and `loops` each one's arguments to `range`."""
    params = ", ".join(f"{name}_handle: T.handle" for name in buffers)
    sizes = sorted(set(re.findall(r"\b[mnp]\b", str([*buffers.values()]))))
    lines = [f"{size} = T.int32()" for size in sizes]
    lines += [f"{name} = T.match_buffer({name}_handle, {args})" for name, args in buffers.items()]
    lines += ["    " * n + f"for {x} in range({loops[x]}):" for n, x in enumerate(loops)]
    lines += ["    " * len(loops) + line for line in body]
    return parse("\n    ".join([f"@T.prim_func\ndef main({params}):", *lines]))


def loop_named(program, name):
    return next(s for s in ir.walk(*program.body) if isinstance(s, ir.For) and s.var.name == name)


def tiles_at(program, name):
    return describe(program, loop_named(program, name))


def elementwise(buffers, extents, store):
    """A schedule of one block, whose iterators are i, j and k, and its loops."""
    loops = dict(zip("xyz", extents))
    axes = [f"    {v} = T.axis.spatial({loops[x]}, {x})" for v, x in zip("ijk", loops)]
    sch = Schedule(program(buffers, loops, 'with T.block("b"):', *axes, f"    {store}"))
    return sch, sch.get_loops("b")


def tiled(buffers, extents, store, factors):
    """The tiles of an elementwise block whose loops are all split."""
    sch, loops = elementwise(buffers, extents, store)
    outer, inner = zip(*(sch.split(x, [None, factor]) for x, factor in zip(loops, factors)))
    sch.reorder(*outer, *inner)
    return sch.tiles(outer[-1])


def matmul(m, n, k, factors, transposed=False):
    """A schedule of C = A @ B, or of A @ B.T, and its three outer loops."""
    b, shape = ("B[vj, vk]", f"({n}, {k})") if transposed else ("B[vk, vj]", f"({k}, {n})")
    sch = Schedule(
        program(
            {"A": f"({m}, {k})", "B": shape, "C": f"({m}, {n})"},
            {"i": m, "j": n, "k": k},
            'with T.block("C"):',
            '    vi, vj, vk = T.axis.remap("SSR", [i, j, k])',
            "    with T.init():",
            "        C[vi, vj] = 0",
            f"    C[vi, vj] += A[vi, vk] * {b}",
        )
    )
    outer, inner = zip(*(sch.split(x, [None, f]) for x, f in zip(sch.get_loops("C"), factors)))
    sch.reorder(*outer, *inner)
    return sch, outer


_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "min": min,
    "max": max,
    "//": operator.floordiv,
    "%": operator.mod,
    "and": operator.and_,
    "or": operator.or_,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&": operator.and_,
    "^": operator.xor,
}


class Run:
    """`cells[iteration][buffer, is_write]` holds addresses. Every element's value is 1."""

    def __init__(self, program, loop, sizes):
        self.values = {size: sizes[size.name] for size in program.sizes}
        self.loop, self.cells, self.current = loop, {}, None
        self.body(program.body, ())

    def body(self, body, iteration):
        for stmt in body:
            match stmt:
                case ir.For():
                    start = self.value(stmt.start)
                    for n in range(start, start + self.value(stmt.extent)):
                        self.values[stmt.var] = n
                        if stmt is self.loop:
                            self.current = self.cells[(*iteration, n)] = defaultdict(set)
                        self.body(stmt.body, (*iteration, n))
                    self.current = None if stmt is self.loop else self.current
                case ir.If():
                    self.body(
                        stmt.body if self.value(stmt.condition) else stmt.otherwise, iteration
                    )
                case ir.Block() if self.value(stmt.guard):
                    self.values.update({a.var: self.value(a.binding) for a in stmt.axes})
                    reducing = (a for a in stmt.axes if a.kind == "reduce")
                    if all(self.values[a.var] == self.value(a.start) for a in reducing):
                        self.body(stmt.init, iteration)
                    self.body(stmt.body, iteration)
                case ir.Let():
                    self.values[stmt.var] = self.value(stmt.value)
                case ir.Store():
                    self.value(stmt.value)
                    self.touch(stmt, True)

    def touch(self, access, is_write):
        shape = [self.value(extent) for extent in access.buffer.shape]
        strides = [math.prod(shape[d + 1 :]) for d in range(len(shape))]
        if access.buffer.strides:
            strides = map(self.value, access.buffer.strides)
        address = sum(self.value(index) * stride for index, stride in zip(access.indices, strides))
        if self.current is not None:
            self.current[access.buffer.name, is_write].add(address)

    def value(self, expr):
        match expr:
            case ir.Const():
                return expr.value
            case ir.Var():
                return self.values[expr]
            case ir.Cast():
                return self.value(expr.value)
            case ir.Select():
                return self.value(expr.then if self.value(expr.condition) else expr.otherwise)
            case ir.Call(name="not" | "neg"):
                return (operator.not_ if expr.name == "not" else operator.neg)(
                    self.value(expr.args[0])
                )
            case ir.Binary() if expr.op in _OPERATORS:
                return _OPERATORS[expr.op](self.value(expr.a), self.value(expr.b))
            case ir.Load():
                self.touch(expr, False)
        for operand in () if isinstance(expr, ir.Load) else ir.operands(expr):
            self.value(operand)
        return 1


def described_cells(tile):
    """The addresses of a tile that has all its values, checking only the edges that it names."""
    if not tile.guard:
        return set()
    ranges = [range(start, start + size) for start, size in zip(tile.offsets, tile.block_shape)]
    for d in tile.boundary_check:
        ranges[d] = [index for index in ranges[d] if 0 <= index < tile.shape[d]]
    assert all(0 <= x < size for xs, size in zip(ranges, tile.shape) for x in xs), tile
    return {
        tile.base + sum(map(operator.mul, at, tile.strides)) for at in itertools.product(*ranges)
    }


def assert_matches_enumeration(program, loop, /, **sizes):
    """Regular tiles are exactly the cells touched, and irregular ones enclose theirs."""
    tiles = describe(program, loop)
    for iteration, touched in Run(program, loop, sizes).cells.items():
        values = dict(zip(tiles.loops, iteration, strict=True), **sizes)
        exact, enclosing = defaultdict(set), defaultdict(set)
        for tile in tiles:
            cells = described_cells(tile.at(**values))
            for is_write in [False] * tile.reads + [True] * tile.writes:
                enclosing[tile.buffer, is_write] |= cells
                exact[tile.buffer, is_write] |= set() if tile.irregular else cells
        for key in {*touched, *enclosing}:
            assert exact[key] <= touched[key] <= enclosing[key], (key, values, tiles, program)
    return tiles


def run_manual(heading, folder, capsys):
    """Runs the manual's first example and that of one section, and checks what they print."""
    first, *sections = (
        (pathlib.Path(__file__).parents[2] / "docs/tiles.md").read_text("utf-8").split("\n## ")
    )
    page = first + next(section for section in sections if section.startswith(heading))
    code, shown = (re.findall(f"```{kind}\n(.*?)```", page, re.S) for kind in ("python", "text"))
    assert len(code) == 2
    (folder / "example.py").write_text("\n".join(code))
    runpy.run_path(str(folder / "example.py"))
    assert capsys.readouterr().out == "".join(shown)


def text(numbers):
    return tuple(str(number) if isinstance(number, Formula) else number for number in numbers)
