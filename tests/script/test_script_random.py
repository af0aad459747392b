"""Seeded fuzzing: any IR prints and parses back, and any text parses or is refused."""

import ast
import random
import re
import struct
import tomllib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tirsched import ir
from tirsched.errors import ParseError
from tirsched.ir import dtypes
from tirsched.ir.expr import BITWISE, COMPARISONS
from tirsched.ir.printer import display_names, print_body
from tirsched.ir.spelling import rounded
from tirsched.script import parse, vocabulary

NAMES = [
    "i",
    "i",
    "i_1",
    "A",
    "a",
    "T",
    "range",
    "in",
    "None",
    "",
    "2d",
    "x.y",
    "ﬁ",
    "fi",
    "行",
    "_",
]
NAMES += ["max", "part", "math", "root", '"\\\n<b>', "__debug__"]
FLOATS = [0.0, -0.0, 0.1, -2.5, 1e-7, 60000.0, float("inf"), float("-inf"), float("nan")]


class RandomProgram:
    """Builds any well-typed IR. `scope` is a list of the variables and buffers in scope."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.pick = self.rng.choice

    def some(self, make, most=3):
        return tuple(make() for _ in range(self.rng.randint(0, most)))

    def var(self, types=dtypes.INDEX_TYPES):
        return ir.Var(self.pick(NAMES), self.pick(types))

    def const(self, dtype):
        if dtypes.is_float(dtype):
            return ir.Const(self.pick(FLOATS), dtype)
        low, high = dtypes.integer_range(dtype)
        return ir.Const(self.pick([low, high, 0, 1, 1, max(low, -3), min(high, 7)]), dtype)

    def expr(self, scope, dtype, depth=3):
        def sub(dtype=dtype):
            return self.expr(scope, dtype, self.rng.randrange(depth))

        typed = [symbol for symbol in scope if symbol.dtype == dtype]
        kind = (
            self.pick(["leaf", "binary", "binary", "cast", "select", "call"]) if depth else "leaf"
        )
        if kind == "leaf":
            symbol = self.pick([*typed, None])
            if isinstance(symbol, ir.Buffer):
                return ir.Load(symbol, self.indices(scope, symbol)) if depth else self.const(dtype)
            return symbol or self.const(dtype)
        if kind == "cast":
            return ir.Cast(dtype, sub(self.pick(dtypes.ALL)))
        if kind == "select":
            return ir.Select(sub("bool"), sub(), sub(), self.pick([False, True]))
        if dtype == "bool":
            other = self.pick(dtypes.ALL)
            if kind == "call":
                return self.pick([ir.Call("not", (sub(),)), ir.Call("isnan", (sub("float32"),))])
            if self.pick([False, True]):
                return ir.Binary(self.pick(COMPARISONS), sub(other), sub(other))
            return ir.Binary(self.pick(["and", "or", "&", "^"]), sub(), sub())
        floating = dtypes.is_float(dtype)
        if kind == "call":
            name = self.pick(["neg", "abs", *(["exp", "floor", "pow"] if floating else ["invert"])])
            return ir.Call(name, (sub(), sub()) if name == "pow" else (sub(),))
        more = ["/"] if floating else ["//", "%", "truncdiv", "truncmod", *BITWISE]
        a, b = sub(), sub()
        zero = b == ir.Const(0, dtype)
        return ir.Binary("+" if zero else self.pick(["+", "-", "*", "min", "max", *more]), a, b)

    def index(self, scope):
        return self.expr(scope, self.pick(dtypes.INDEX_TYPES), self.pick([0, 0, 1, 2]))

    def indices(self, scope, buffer):
        return tuple(self.index(scope) for _ in buffer.shape)

    def extent(self, scope):
        known = [v for v in scope if isinstance(v, ir.Var) and v.dtype in dtypes.INDEX_TYPES]
        base = self.pick([*known, ir.Const(self.rng.randint(0, 9), self.pick(dtypes.INDEX_TYPES))])
        op = self.pick([None, None, "+", "-" if base in known else "*"])
        return ir.Binary(op, base, ir.Const(2, base.dtype)) if op else base

    def start(self, scope):
        return self.pick([ir.Const(0), ir.Const(0, "int64"), ir.Const(-2), self.extent(scope)])

    def buffer(self, scope):
        shape = self.some(lambda: self.extent(scope), 2)
        return ir.Buffer(
            self.pick(NAMES),
            shape,
            self.pick([*dtypes.ALL, "int32", "int64"]),
            self.pick(ir.SCOPES),
            self.pick([None, None, tuple(self.extent(scope) for _ in shape)]),
            self.pick([(), (ir.AxisAlignment(0, 32, 8),)]) if shape else (),
            self.pick([0, 16]),
        )

    def attributes(self, prefixes=("",)):
        values = [1, True, -0.0, float("inf"), self.pick(NAMES), (), (1, ("a", 2.5))]
        pairs = self.some(lambda: (self.pick(prefixes) + self.pick(NAMES), self.pick(values)), 2)
        return tuple(dict(pairs).items())

    def body(self, scope, depth):
        scope, body = list(scope), []
        for _ in range(self.pick([0, 1, 1, 1, 2, 3])):
            kinds = [self.store, self.let, self.allocate]
            kinds += [self.loop, self.loop, self.branch, self.block, self.block] * bool(depth)
            body.append(self.pick(kinds)(scope, depth - 1))
        return tuple(body)

    def store(self, scope, depth):
        buffer = self.pick([symbol for symbol in scope if isinstance(symbol, ir.Buffer)])
        return ir.Store(buffer, self.indices(scope, buffer), self.expr(scope, buffer.dtype))

    def let(self, scope, depth):
        var = self.var(dtypes.ALL)
        value = self.expr(scope, var.dtype)
        scope.append(var)
        return ir.Let(var, value)

    def allocate(self, scope, depth):
        scope.append(self.buffer(scope))
        return ir.Allocate(scope[-1])

    def branch(self, scope, depth):
        return ir.If(self.expr(scope, "bool"), self.body(scope, depth), self.body(scope, depth))

    def loop(self, scope, depth):
        var = self.var()
        kind = self.pick(["serial"] * 5 + ["parallel", "vectorized", "unrolled", "bound"])
        bounds = self.start(scope), self.extent(scope)
        inner = [*scope, var]
        if depth and self.pick([False, True]):
            body = (self.block(inner, depth - 1, (var, *bounds)),)
        else:
            body = self.body(inner, depth)
        thread = self.pick(ir.THREAD_AXES + ir.VIRTUAL_AXES) if kind == "bound" else None
        return ir.For(var, *bounds, body, kind, thread, self.pick([(), (), self.attributes()]))

    def block(self, scope, depth, loop=None):
        def axis():
            kind = self.pick(["spatial", "reduce", "opaque"])
            if loop and self.pick([False, True, True]):
                return ir.Axis(self.var(), kind, loop[1], loop[2], loop[0])
            return ir.Axis(
                self.var(), kind, self.start(scope), self.extent(scope), self.index(scope)
            )

        def region():
            buffer = self.pick([symbol for symbol in scope if isinstance(symbol, ir.Buffer)])
            spans = [(self.start(inner), self.extent(inner)) for _ in buffer.shape]
            return ir.BufferRegion(buffer, *(tuple(span[n] for span in spans) for n in (0, 1)))

        axes = self.some(axis)
        inner = [*scope, *(axis.var for axis in axes)]
        reads, writes = (self.pick([None, self.some(region)]) for _ in range(2))
        leading = self.some(lambda: self.allocate(inner, 0), 1)
        return ir.Block(
            self.pick(NAMES),
            axes,
            leading + self.body(inner, depth),
            self.pick([(), self.body(inner, 0)]),
            self.pick([ir.TRUE, self.expr(scope, "bool")]),
            reads,
            writes,
            self.attributes(),
            self.pick([None, None, "wmma"]),
        )

    def program(self):
        scalars, sizes = self.some(lambda: self.var(dtypes.ALL), 2), self.some(self.var, 2)
        params = [self.buffer([*scalars, *sizes]) for _ in range(self.rng.randint(1, 3))] + [
            *scalars
        ]
        self.rng.shuffle(params)
        scope = list(dict.fromkeys([*params, *ir.Program("", tuple(params), ()).sizes]))
        body = self.body(scope, 4)
        if self.rng.random() < 0.1:
            body = (ir.Block("root", (), body),)
        body = ir.decide_integers(body)
        return ir.Program(self.pick(NAMES), tuple(params), body, self.attributes(("", "root.")))


@pytest.mark.parametrize("batch", range(10))
def test_any_program_parses_back(batch):
    for seed in range(batch * 60, batch * 60 + 60):
        program = RandomProgram(seed).program()
        text = program.script()
        again = parse(text)
        assert again == program, f"seed {seed}:\n{text}"
        assert again.script() == text, f"seed {seed}"
        names = display_names(program)
        buffers = [name for symbol, name in names.items() if isinstance(symbol, ir.Buffer)]
        assert len(set(buffers)) == len(buffers)


def corpus():
    paths = sorted((Path(__file__).parents[1] / "cases").glob("*.toml"))
    cases = [tomllib.loads(path.read_text())["program"] for path in paths]
    return cases + [RandomProgram(seed).program().script() for seed in range(60)]


ATOMS = [
    "0",
    "-1",
    "1e999",
    "2**64",
    "0.5",
    "True",
    "None",
    "...",
    "'n'",
    "''",
    "()",
    "[1, 2]",
    "{}",
]
ATOMS += [
    "{'a': i}",
    "T",
    "T.int32()",
    "T.handle",
    "A",
    "A[0]",
    "X[:]",
    "i",
    "b''",
    "range(3)",
    "f'{1}'",
]
ATOMS += ["'int8'", "T.float32('nan')", "T.bool(1)", "T.meta_var(1)", "T.uint64(1)", "(1, 2, 3)"]


def mutated(rng, text):
    """Replaces a piece of syntax, moves a line or breaks a token."""
    how = rng.randrange(6)
    lines = text.split("\n")
    if how == 0:
        lines.insert(rng.randrange(len(lines)), lines.pop(rng.randrange(len(lines))))
        return "\n".join(lines)
    if how == 1:
        tokens = re.findall(r"\w+|\s+|.", text)
        tokens[rng.randrange(len(tokens))] = rng.choice([*tokens, "", "*", "\\", "\f", "\u2028"])
        return "".join(tokens)
    nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.expr)]
    pieces = ATOMS + [ast.unparse(rng.choice(nodes)) for _ in range(20)]
    word = rng.choice(sorted(vocabulary.WORDS)).removeprefix("python.")
    arguments = ", ".join(rng.choices(pieces, k=rng.randrange(4)))
    call = f"{rng.choice(['T.', 'T.', 'T.', ''])}{word}({arguments})"
    op = rng.choice(["+", "*", "/", "%", "**", "<<", "<", "==", "and", "is"])
    new = rng.choice(
        [rng.choice(pieces), call, call, f"({rng.choice(pieces)} {op} {rng.choice(pieces)})"]
    )
    node = rng.choice(nodes)
    line = lines[node.lineno - 1].encode()
    line = line[: node.col_offset] + new.encode() + line[node.end_col_offset :]
    lines[node.lineno - 1] = line.decode(errors="ignore")
    return "\n".join(lines)


@pytest.mark.parametrize("seed", range(4))
def test_any_text_parses_or_is_refused(seed):
    rng, texts, accepted = random.Random(seed), corpus(), 0
    for _ in range(300):
        text = mutated(rng, rng.choice(texts))
        try:
            program = parse(text)
        except ParseError as error:
            assert 1 <= error.location.line <= text.count("\n") + 1, text
        else:
            accepted += 1
            assert parse(program.script()) == program, text
    assert accepted > 10


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_literals_round_like_numpy(dtype):
    rng = random.Random(0)
    values = [struct.unpack("f", rng.randbytes(4))[0] for _ in range(2000)]
    with np.errstate(all="ignore"):
        for value in [*values, 65519.0, 65520.0, 2049.0, 2051.0, 257.0, 2.0**-25]:
            expected = float(np.float32(value).astype(getattr(ml_dtypes, dtype, dtype)))
            assert repr(rounded(value, dtype)) == repr(expected)


def test_placed_statements_print():
    thread, shared = ir.Var("tx"), ir.Buffer("S", (ir.Const(4),), scope="shared")
    partial, total = ir.Buffer("part", (ir.Const(1),)), ir.Buffer("total", (ir.Const(1),))
    body = (
        ir.Allocate(shared, pool_offset=64),
        ir.Barrier(),
        ir.ThreadReduce(total, partial, "+", ("threadIdx.x",)),
        ir.IntrinsicCall("fill", (ir.Tile(shared, (thread,), (0, None)),)),
    )
    launch = ir.Launch((ir.LaunchAxis(thread, "threadIdx.x", ir.Const(4)),), body)
    assert print_body((launch,)).splitlines() == [
        "with T.launch(warp_size=32):",
        '    tx = T.launch_thread("threadIdx.x", 4)',
        '    S = T.alloc_buffer((4,), "float32", scope="shared", pool_offset=64)',
        '    T.barrier("block")',
        '    total[0] = T.thread_reduce("+", part[0], threads=["threadIdx.x"])',
        '    T.intrinsic("fill", T.tile(S[tx], dims=(0, None)))',
    ]
