"""Random programs that strain integer arithmetic, as text, with arguments at the types' edges."""

from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from math import prod

import numpy as np

from support.reading import RANGES

INTEGERS = [dtype for dtype in RANGES if dtype != "bool"]
TYPES = [*INTEGERS, "int32", "int32", "int32", "int64", "int64"]
SIZE_TYPES = {"n": "int32", "m": "int64"}
EDGES = [2**7, 2**8, 2**15, 2**16, 10**9, 2**30, 2**31, 2**32, 2**40, 2**62, 2**63, 2**64]
LITERALS = [100, 127, 255, 65537, 10**8, 2**30, 2**31 - 1, -(2**31), 2**31, 2**32 + 1]
LONG = 260  # a buffer that an 8-bit start plus an offset can index past 255


@dataclass
class Buffer:
    name: str
    shape: tuple  # of integers, and of the text of symbolic extents
    dtype: str
    holds: str = "data"  # or "bounds" of a range, "indices" below 4, or "starts" within LONG

    def declaration(self):
        return f'({", ".join(map(str, self.shape))},), "{self.dtype}"'


class IntegerProgram:
    """`text` is the program, and `arguments()` draws a value for each of its parameters.

    Every index that depends on no data is in bounds, unless `may_stray`.
    """

    def __init__(self, rng):
        self.rng = rng
        self.numbers = count()
        self.scalars, self.sizes, self.buffers = {}, set(), []
        self.variables = []  # in scope: a name, and an extent if 0 <= name < extent
        self.readable = []
        self.lines, self.depth = [], 1
        self.may_stray = self.invites_merge = False
        kinds = {self.nest: 10, self.pipeline: 3.5, self.reduction: 1.5, self.dead_reads: 1}
        kinds |= {self.flattened: 0.7, self.stray: 0.7}
        for _ in range(1 + self.chance(0.08)):
            self.pick(kinds)
        self.text = "\n".join([*self.header(), *self.lines, ""])

    def header(self):
        extents = {extent for buffer in self.buffers for extent in buffer.shape}
        self.scalars |= {
            size: SIZE_TYPES[size]
            for size in sorted(self.sizes)
            if size not in extents or self.chance(0.3)
        }
        parameters = [f"{name}: T.{dtype}" for name, dtype in self.scalars.items()]
        lines = [f"{n} = T.{SIZE_TYPES[n]}()" for n in sorted(self.sizes - set(self.scalars))]
        for buffer in self.buffers:
            name = self.parameter(buffer)
            if name == buffer.name:
                parameters.append(f"{name}: T.Buffer({buffer.declaration()})")
            else:
                parameters.append(f"{name}: T.handle")
                lines.append(f"{buffer.name} = T.match_buffer({name}, {buffer.declaration()})")
        return ["@T.prim_func", f"def f({', '.join(parameters)}):", *(f"    {x}" for x in lines)]

    @staticmethod
    def parameter(buffer):
        fixed = all(isinstance(extent, int) for extent in buffer.shape)
        return buffer.name if fixed else buffer.name.lower()

    # Arguments

    def arguments(self):
        rng = self.rng
        sizes = {"n": rng.randint(1, 6), "m": rng.randint(1, 6)}
        sizes["n * m"] = sizes["n"] * sizes["m"]
        extreme = rng.choice([0, 0.5, 0.9, 0.9])
        arguments = {
            name: sizes.get(name) or self.number(dtype, extreme)
            for name, dtype in self.scalars.items()
        }
        for buffer in self.buffers:
            shape = [sizes.get(extent, extent) for extent in buffer.shape]
            cells = self.contents(buffer, prod(shape), extreme)
            arguments[self.parameter(buffer)] = np.array(cells, buffer.dtype).reshape(shape)
        return arguments

    def number(self, dtype, extreme):
        rng, (low, high) = self.rng, RANGES[dtype]
        if not self.chance(extreme):
            return rng.randint(max(low, -9), min(high, 12))
        if self.chance(0.2):
            return rng.randint(low, high)
        edges = [sign * edge for edge in EDGES for sign in (1, -1) if low <= sign * edge <= high]
        edge = rng.choice([low, high, high, *edges[-4:], rng.choice(edges or [0])])
        return min(max(edge + rng.choice([-3, -2, -1, 0, 0, 1, 2, 5, 12345]), low), high)

    def contents(self, buffer, length, extreme):
        rng, (low, high) = self.rng, RANGES[buffer.dtype]
        if buffer.holds == "indices":
            return [rng.randrange(4) for _ in range(length)]
        if buffer.holds == "starts":
            return [min(high, rng.choice([0, 5, 126, 127, 254, 255])) for _ in range(length)]
        if buffer.holds == "bounds" and self.chance(0.75):
            first = self.number(buffer.dtype, extreme)
            return [first, min(max(first + rng.randint(-5, 7), low), high)]
        if length == LONG:
            return [cell % (high + 1) for cell in range(length)]
        return [self.number(buffer.dtype, extreme) for _ in range(length)]

    # Names and lines

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, weighted):
        """Calls one of the functions."""
        return self.rng.choices(list(weighted), list(weighted.values()))[0]()

    def one(self, *options):
        return self.rng.choice(options)

    def fresh(self, prefix):
        return f"{prefix}{next(self.numbers)}"

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def inside(self, header):
        self.line(header)
        outer = self.variables[:], self.readable[:]
        self.depth += 1
        yield
        self.depth -= 1
        self.variables, self.readable = outer

    def block(self):
        return self.inside(f'with T.block("{self.fresh("b")}"):')

    def extent(self):
        extent = self.one(3, 3, 4, 4, 5, 5, 7, 7, 7, 8, 8, "n", "m")
        if extent in SIZE_TYPES:
            self.sizes.add(extent)
        return extent

    def scalar(self):
        if not self.scalars or (len(self.scalars) < 3 and self.chance(0.3)):
            self.scalars[self.fresh("s")] = self.one(*TYPES)
        return self.one(*self.scalars)

    def buffer(self, prefix, shape, dtype=None, holds="data"):
        self.buffers.append(Buffer(self.fresh(prefix), shape, dtype or self.one(*TYPES), holds))
        return self.buffers[-1]

    def output(self, *shape):
        return self.buffer("C", shape, self.one(*TYPES, *["int64"] * 8, "bool"))

    def scratch(self, *shape):
        buffer = Buffer(self.fresh("S"), shape, self.one(*TYPES))
        self.line(f"{buffer.name} = T.alloc_buffer({buffer.declaration()})")
        return buffer

    def source(self):
        if not self.readable or self.chance(0.25):
            shape = [self.extent() for _ in range(self.one(1, 1, 1, 2))]
            self.readable.append(self.buffer("A", tuple(shape)))
        return self.one(*self.readable)

    # Expressions. None is made of bare constants alone.

    def literal(self):
        if self.chance(0.12):
            dtype = self.one(*INTEGERS)
            return f"T.{dtype}({min(self.number(dtype, 0.5), 2**63 - 1)})"
        return str(self.one(*LITERALS) if self.chance(0.25) else self.one(-3, -1, 1, 2, 3, 3, 4, 5))

    def variable(self):
        if self.variables and self.chance(0.65):
            return self.one(*self.variables, self.variables[-1])[0]
        if self.sizes and self.chance(0.2):
            return self.one(*sorted(self.sizes))
        return self.scalar()

    def cell(self, buffer, depth=1):
        return f"{buffer.name}[{', '.join(self.index(extent, depth) for extent in buffer.shape)}]"

    def value(self, depth, loads=0.4):
        """An integer. `loads` is the share of its leaves that read memory."""
        if depth <= 0 or self.chance(0.1):
            return self.cell(self.source(), depth + 1) if self.chance(loads) else self.variable()

        def a():
            return self.value(depth - 1, loads)

        def b():
            return (
                self.literal() if self.chance(0.55) else self.value(self.one(0, depth - 1), loads)
            )

        def either(form):
            return form.format(*self.rng.sample([a(), b()], 2))

        def divisor():
            if self.chance(0.8):
                return self.one(2, 3, 4, 7, 7, 8, -1, -3, 1000, 2**31 - 1, self.extent())
            return f"({self.value(0, loads)} | 1)"

        def count():
            return self.one(1, 3, 7, 20, 31, 33, 63) if self.chance(0.6) else self.value(0, loads)

        def test():
            return self.condition(depth - 1, loads)

        def through_float():
            real = f'T.Cast("{self.one("float32", "float64")}", {a()}){self.one("", " * 0.5")}'
            return f'T.Cast("{self.one(*TYPES)}", {real})'

        return self.pick(
            {
                lambda: either(f"({{}} {self.one('+', '+', '-')} {{}})"): 8,
                lambda: either("({} * {})"): 5,
                lambda: f"({a()} {self.one('//', '%')} {divisor()})": 4,
                lambda: f"T.{self.one('truncdiv', 'truncmod')}({a()}, {divisor()})": 1,
                lambda: either(f"T.{self.one('min', 'max')}({{}}, {{}})"): 1.5,
                lambda: either(f"({{}} {self.one('&', '|', '^')} {{}})"): 1.5,
                lambda: f"({a()} {self.one('<<', '>>')} {count()})": 1.5,
                lambda: f"({self.literal()} << {a()})": 0.3,
                lambda: f"{self.one('-', '~', 'T.abs')}({a()})": 0.8,
                lambda: f'T.Cast("{self.one(*TYPES)}", {a()})': 2.5,
                lambda: f'T.Cast("{self.one(*TYPES)}", {test()})': 0.4,
                lambda: f"T.{self.one('if_then_else', 'Select')}({test()}, {a()}, {b()})": 1,
                lambda: f"({b()} if {test()} else {a()})": 0.4,
                through_float: 0.4,
            }
        )

    def condition(self, depth, loads=0.2):
        if depth > 0 and self.chance(0.25):
            a, b = self.condition(depth - 1, loads), self.condition(depth - 1, loads)
            return self.one(f"({a} and {b})", f"({a} or {b})", f"(not {a} or {b})")
        if self.chance(loads / 5):
            return self.cell(self.buffer("F", (self.extent(),), "bool"))
        other = self.one(0, 0, 2, 5, self.literal()) if self.chance(0.7) else self.value(0, loads)
        return f"({self.value(depth, loads)} {self.one('<', '<', '<=', '>', '>=', '!=')} {other})"

    def index(self, extent, depth=2):
        """A value from 0 up to `extent`."""
        fixed = isinstance(extent, int)
        within = [
            name
            for name, limit in self.variables
            if limit == extent or (fixed and isinstance(limit, int) and limit <= extent)
        ]
        if within and self.chance(0.5):
            return self.one(*within, *within, f"({extent} - 1 - {within[-1]})")
        if depth <= 0:
            return self.one(str(self.rng.randrange(extent)) if fixed else "0", *within)

        def e():
            return self.value(self.one(depth - 1, depth), self.one(0, 0, 0.3))

        def nested_remainder():
            # Without its inner remainder, which a simplifier may drop, this overflows.
            large = [name for name, limit in self.variables if not limit] or [self.scalar()]
            inner = f"{self.one(*large)} % {extent} * {self.one(2, 3, 5)}"
            return f"({inner} + {self.one(1, 2, *within)}) % {extent}"

        def gathered():
            return self.cell(self.buffer("I", (self.extent(),), holds="indices"), 0)

        return self.pick(
            {
                lambda: f"{e()} % {extent}": 6,
                lambda: f"T.max(T.min({e()}, {extent} - 1), 0)": 1,
                lambda: f"{(x := self.variable())} * {x} % {extent}": 0.7,
                nested_remainder: 4 if extent in (3, 5, 7) else 0.5,
                lambda: f"({e()} & 3)": 0.7 * (fixed and extent >= 4),
                gathered: 0.7 * (fixed and extent >= 4),
            }
        )

    # Statements

    def store(self, target=None):
        """Stores to a cell for each iteration, or folds the iterations into a few cells."""
        own = [variable for variable in self.variables if variable[1]][:2]
        value = self.value(self.one(0, 1, 1, 2, 2, 3))
        if not target and own and self.chance(0.6):
            buffer = self.output(*(extent for _, extent in own))
            self.line(f"{buffer.name}[{', '.join(name for name, _ in own)}] = {value}")
            return
        cell = self.cell(target or self.output(self.extent()), self.one(0, 1, 1, 2))
        self.line(self.one(f"{cell} = {cell} * 3 + {value}", f"{cell} = {cell} + {value} + 1"))

    def statements(self, depth):
        for _ in range(1 + self.chance(0.12)):
            self.pick(
                {
                    self.store: 5,
                    lambda: (self.name_value(), self.store()): 2,
                    self.guarded_access: 0.6,
                    self.view: 1.2,
                    lambda: self.branch(depth - 1): 2.5 * (depth > 0),
                    lambda: self.nest(depth - 1): 2 * (depth > 0),
                    lambda: self.guarded_block(depth - 1): 3 * (depth > 0),
                }
            )

    def name_value(self, loads=0.3):
        name, value = self.fresh("x"), self.value(self.one(1, 1, 2), loads)
        forms = [f"{name} = {value}"] * 3 + [f"{name}: T.{self.one(*TYPES)} = {value}"]
        self.line(self.one(*forms, f"{name} = T.meta_var({value})"))
        self.variables.append((name, None))
        return name

    def branch(self, depth):
        with self.inside(f"if {self.condition(self.one(1, 1, 2))}:"):
            self.statements(depth)
        if self.chance(0.3):
            with self.inside("else:"):
                self.store()

    def guarded_access(self):
        extent = self.extent()
        source, target = self.buffer("A", (extent,)), self.output(extent)
        if self.chance(0.6):
            at = self.value(self.one(1, 2), 0.1)
            with self.inside(f"if {at} >= 0 and {at} < {extent}:"):
                self.line(f"{target.name}[{at}] = {self.cell(source)}")
        else:
            at = self.scalar()
            value = f"T.if_then_else({at} >= 0 and {at} < {extent}, {source.name}[{at}], 1)"
            self.line(f"{self.cell(target)} = {value}")

    def view(self):
        starts = None
        if self.chance(0.5):
            starts = self.buffer("P", (1,), self.one("int8", "uint8", *TYPES), "starts")
            base, start = self.buffer("A", (LONG,)), f"{starts.name}[0]"
        else:
            base, start = self.buffer("A", (*self.one((), (3,)), 8)), f"({self.index(5)})"
        row = "".join(f"{self.index(extent, 1)}, " for extent in base.shape[:-1])
        view = Buffer(self.fresh("V"), (4,), base.dtype)
        region = f"{base.name}[{row}{start}:{start} + 4]"
        self.line(f"{view.name} = T.match_buffer({region}, {view.declaration()})")
        if starts and self.chance(0.4):
            self.line(f"{start} = 1")
        self.readable.append(view)
        self.store(view)

    def guarded_block(self, depth):
        with self.block():
            for name, extent in self.variables[:]:
                if extent and name.startswith("i"):
                    self.line(f"v{name}_{self.depth} = T.axis.spatial({extent}, {name})")
                    self.variables.insert(0, (f"v{name}_{self.depth}", extent))
                    self.variables.remove((name, extent))
            if self.chance(0.3):
                axis, extent = self.fresh("v"), self.extent()
                self.line(f"{axis} = T.axis.opaque({extent}, {self.index(extent)})")
                self.variables.append((axis, extent))
            if self.chance(0.35):
                self.line(f"T.where({self.name_value(0.1)} {self.one('>=', '<')} {self.one(0, 3)})")
            elif self.chance(0.4):
                self.line(f"T.where({self.condition(self.one(1, 2), 0.1)})")
            self.statements(min(depth, 1))

    @contextmanager
    def loop(self, extent):
        name = self.fresh("i")
        with self.inside(f"for {name} in range({extent}):"):
            self.variables.append((name, extent))
            yield name

    def nest(self, depth=2):
        if self.chance(0.5):
            with self.loop(self.extent()):
                self.statements(depth)
            return
        step = self.one(1, 1, 1, 1, 2, 3, -1, -2)
        bounds = self.buffer("P", (2,), self.one(*TYPES, "int32", "int32", "int8"), "bounds")
        first, second = f"{bounds.name}[0]", f"{bounds.name}[1]"

        def near(start):
            return start, f"{start} {'+' if step > 0 else '-'} {self.extent()}"

        def literals():
            start = self.one(0, 5, -4, 30, 2**31 - 3, 2**31 + 1, -(2**31), 2**40)
            return start, start + self.rng.randint(-1, 7) * (1 if step > 0 else -1)

        start, stop = self.pick(
            {
                lambda: (first, second): 5,
                lambda: near(first): 1,
                lambda: self.one((first, 8), (2, second)): 1.5,
                lambda: near(self.value(self.one(0, 1), 0)): 2.5,
                lambda: (self.index(self.extent(), 1), self.index(self.extent(), 1)): 1.5,
                lambda: (self.variable(), self.variable()): 0.5,
                literals: 1.5,
            }
        )
        name, text = self.fresh("k"), f"{start}, {stop}" + (f", {step}" if step != 1 else "")
        with self.inside(f"for {name} in range({text}):"):
            self.variables.append((name, None))
            if bounds.name not in text:
                self.buffers.remove(bounds)
            elif self.chance(0.3):
                self.line(f"{self.one(first, second)} = {self.one(0, 1, 3)}")
            self.statements(depth)

    @contextmanager
    def stage(self, shape, kinds=None):
        """A perfect nest around a block. Yields the block's axes."""
        outer = self.variables, self.readable[:], self.depth
        loops = [self.fresh("i") for _ in shape]
        for name, extent in zip(loops, shape):
            self.line(f"for {name} in range({extent}):")
            self.depth += 1
        with self.block():
            axes = [f"v{name}" for name in loops]
            kinds = kinds or "S" * len(shape)
            self.line(f'{", ".join(axes)} = T.axis.remap("{kinds}", [{", ".join(loops)}])')
            self.variables = list(zip(axes, shape))
            yield axes
        self.variables, self.readable, self.depth = outer

    def using(self, cell):
        """A value that depends on `cell`."""
        other = self.value(self.one(0, 1, 2))
        return self.pick(
            {
                lambda: f"{cell} {self.one('+', '-', '*', '^')} {other}": 3,
                lambda: f"{cell} {self.one('//', '%', '>>')} 3 + {other}": 2,
                lambda: f"T.if_then_else({cell} > 2, {other}, 7)": 2,
                lambda: f"{self.buffer('A', (7,)).name}[{cell} % 7] + {other}": 1,
            }
        )

    def pipeline(self):
        shape = [self.extent() for _ in range(self.one(1, 1, 2))]
        between = self.scratch(*shape)
        with self.stage(shape) as axes:
            value = self.value(self.one(1, 2, 3), self.one(0, 0.4))
            self.line(f"{between.name}[{', '.join(axes)}] = {value}")
        with self.stage(shape) as axes:
            at = ", ".join(axes)
            cell = f"{between.name}[{at}]" if self.chance(0.7) else self.cell(between)
            self.line(f"{self.output(*shape).name}[{at}] = {self.using(cell)}")

    def reduction(self):
        shape = self.extent(), self.extent()
        with self.stage(shape, "SR") as (row, _):
            cell = f"{self.output(shape[0]).name}[{row}]"
            with self.inside("with T.init():"):
                self.line(f"{cell} = {self.one(0, 0, 1, 5)}")
            form = self.one("{} + {}", "{} + {}", "T.max({}, {})", "T.min({}, {})", "{} ^ {}")
            self.line(f"{cell} = {form.format(cell, self.value(self.one(1, 2)))}")

    def dead_reads(self):
        """Rounds that overwrite one another. If merged, all but the last read unwritten cells."""
        extent = self.one(3, 4)
        between, target = self.scratch(extent), self.output(extent)

        def consume(at):
            chosen = f"{self.buffer('A', (extent,)).name}[{at}]"
            value = f"T.if_then_else({between.name}[{at}] {self.one('>', '==')} 2, {chosen}, 7)"
            self.line(f"{target.name}[{at}] = {value}")

        if self.chance(0.4):
            with self.loop(extent) as i:
                self.line(f"{between.name}[{i}] = {self.value(1)}")
                with self.loop(extent) as j:
                    consume(j)
        else:
            self.invites_merge = True
            with self.stage([extent]) as (i,):
                self.line(f"{between.name}[{i}] = {self.value(1)}")
            with self.stage([extent, extent]) as (_, j):
                consume(j)

    def flattened(self, stride="m"):
        self.sizes |= {"n", "m"}
        with self.stage(["n", "m"]) as (i, j):
            self.line(f"{self.output('n * m').name}[{i} * {stride} + {j}] = {self.value(1)}")

    def stray(self):
        """An index without a load that is out of bounds, for some arguments at least."""
        self.may_stray = True
        if self.chance(0.25):
            self.flattened(stride="n")
            return
        extent = self.extent()
        with self.loop(extent) as i:
            s = self.scalar()
            at = self.one(f"{i} * {i}", f"{i} + 1", f"{i} << 1", f"{i} ^ 9", f"{i} * {s} % 11")
            at = self.one(at, at, f"{i} + {s} % 3", f"T.truncmod({s}, {extent})", f"{s} & 15")
            source, target = self.buffer("A", (extent,)).name, self.output(extent).name
            written, read = self.rng.sample([at, i], 2)
            self.line(f"{target}[{written}] = {source}[{read}]")
