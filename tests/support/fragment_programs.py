"""Seeded random programs that compute on fragments in plain loops, each with NumPy's result."""

import random
from contextlib import suppress
from typing import NamedTuple

import numpy as np

import tirsched
from tirsched.errors import ScheduleError
from tirsched.intrinsics import family

FAMILIES = [
    ({"using": "mma"}, "cuda", "sm_80"),
    ({"using": "wgmma", "shape": (64, 16, 16)}, "cuda", "sm_90a"),
    ({"using": "mfma"}, "rocm", "gfx942"),
    ({"using": "mma", "shape": (16, 8, 16)}, "cuda", "sm_80"),
    ({"using": "mfma", "shape": (32, 32, 8)}, "rocm", "gfx942"),
    ({"using": "mfma", "swapped": True}, "rocm", "gfx942"),
]
OPERATORS = {
    "+": ("({} + {})", np.add),
    "-": ("({} - {})", np.subtract),
    "max": ("T.max({}, {})", np.maximum),
    "min": ("T.min({}, {})", np.minimum),
}
KINDS = ("ij", "i", "j", "")  # the axes that a value has


class Value(NamedTuple):
    name: str
    kind: str
    array: np.ndarray  # of three dimensions: the warp, i and j

    @property
    def cell(self):
        return f"{self.name}[{', '.join('v' + axis for axis in 'w' + self.kind)}]"


class RandomProgram:
    """F is filled by an intrinsic, and every other layout follows from F's."""

    def __init__(self, seed):
        self.random = choose = random.Random(seed)
        options, self.target, self.arch = FAMILIES[seed % len(FAMILIES)]
        self.unit, self.warps = family(**options), choose.choice((1, 2))
        m, n, _ = self.unit.shape
        self.full = {"i": m * choose.choice((1, 2) if m == 16 else (1,)), "j": n}
        self.full["j"] *= choose.choice((1, 2, 3) if n < 32 else (1,))
        self.used = {
            axis: choose.choice((size, size, size - 1, choose.randint(2, size)))
            for axis, size in self.full.items()
        }
        self.lines, self.scratch, self.blocks, self.reductions = [], [], [], []
        numbers = np.random.default_rng(seed)
        self.inputs = [
            Value(name, kind, numbers.integers(-9, 10, self._shape(kind)).astype("f4"))
            for name, kind in (("X", "ij"), ("R", "i"), ("C", "j"))
        ]
        self.values = [Value("F", "ij", self.inputs[0].array)]
        self._stage("ij", [f"{self.values[0].cell} += {self.inputs[0].cell}"])
        for _ in range(choose.randint(2, 5)):
            choose.choice((self._map, self._map, self._reduce, self._reduce, self._update))()
        kept = [*choose.sample(self.values[:-1], min(1, len(self.values) - 1)), self.values[-1]]
        self.outputs = [value._replace(name=f"Y{n}") for n, value in enumerate(kept)]
        for value, output in zip(kept, self.outputs):
            self._stage(value.kind, [f"{output.cell} = {value.cell}"])

    def _shape(self, kind):
        return self.warps, *(self.used[axis] if axis in kind else 1 for axis in "ij")

    def _declared(self, kind):
        return self.warps, *(self.used[axis] for axis in kind)

    def _expression(self, kind, depth=2):
        """Its text and its value."""
        choose = self.random
        if not depth or choose.random() < 0.2:
            known = [v for v in self.inputs + self.values * 3 if set(v.kind) <= set(kind)]
            value = choose.choice(known) if known else None
            return (value.cell, value.array) if value else ("T.float32(3)", np.float32(3))
        (a, x), (b, y) = (self._expression(kind, depth - 1) for _ in "ab")
        if kind == "ij" and choose.random() < 0.25:
            _, i, j = np.indices(self._shape(kind))
            return f"T.if_then_else(vj <= vi + 1, {a}, {b})", np.where(j <= i + 1, x, y)
        text, function = choose.choice(list(OPERATORS.values()))
        return text.format(a, b), function(x, y)

    def _new(self, kind, array):
        value = Value(f"V{len(self.values)}", kind, np.broadcast_to(array, self._shape(kind)))
        scope = self.random.choice(["warp"] * 5 + ["local", "shared"])
        self.scratch.append(
            f'{value.name} = T.alloc_buffer({self._declared(kind)}, scope="{scope}")'
        )
        self.values.append(value)
        return value

    def _map(self):
        kind, stores = self.random.choice(("ij", *KINDS)), []
        for _ in range(self.random.choice((1, 1, 2))):
            text, array = self._expression(kind)
            if self.random.random() < 0.2:
                stores.append(f"t{len(self.values)} = {text}")
                text = f"t{len(self.values)}"
            stores.append(f"{self._new(kind, array).cell} = {text}")
        self._stage(kind, stores)

    def _update(self):
        n = self.random.randrange(len(self.values))
        old = self.values[n]
        (a, x), (b, y) = (self._expression(old.kind, 1) for _ in "ab")
        self.values[n] = old._replace(array=np.where(x > 0, old.array - y, old.array))
        self._stage(old.kind, [f"if {a} > 0:", f"    {old.cell} = {old.cell} - {b}"])

    def _reduce(self):
        choose = self.random
        source = choose.choice([value for value in self.values if value.kind])
        kind = choose.choice([k for k in KINDS if set(k) < set(source.kind)])
        text, function = OPERATORS[choose.choice(("+", "max", "min"))]
        (other, array), (seed, start) = self._expression(source.kind, 0), self._expression(kind, 0)
        axes = tuple(1 + n for n, axis in enumerate("ij") if axis not in kind)
        total = function.reduce(source.array - array, axes, keepdims=True)
        cell = self._new(kind, function(start, total)).cell
        update = [f"{cell} = {text.format(cell, f'({source.cell} - {other})')}"]
        if choose.random() < 0.5:
            self._stage(kind, [f"{cell} = {seed}"])
        else:
            update[:0] = "with T.init():", f"    {cell} = {seed}"
        self._stage(source.kind, update, kind)
        self.reductions.append(self.blocks[-1])

    def _stage(self, kind, stores, spatial=None):
        """A ragged edge is a short loop, or a guard in a whole one."""
        name, sizes = f"b{len(self.blocks)}", self.random.choice((self.used, self.full))
        lines = [f"for {axis} in range({sizes[axis]}):" for axis in kind]
        lines.append(f'with T.block("{name}"):')
        inside = [f"vw = T.axis.spatial({self.warps}, w)"]
        for axis in kind:
            how = "spatial" if spatial is None or axis in spatial else "reduce"
            inside.append(f"v{axis} = T.axis.{how}({self.used[axis]}, {axis})")
        if tests := [f"{x} < {self.used[x]}" for x in kind if sizes[x] > self.used[x]]:
            inside.append(f"T.where({' and '.join(tests)})")
        self.lines += ["    " * depth + line for depth, line in enumerate(lines)]
        self.lines += ["    " * len(lines) + line for line in inside + stores]
        self.blocks.append(name)

    def text(self):
        params = (
            f"{v.name}: T.Buffer({self._declared(v.kind)})" for v in self.inputs + self.outputs
        )
        rows, columns = self.full.values()
        return "\n".join(
            [
                f"@T.prim_func\ndef f({', '.join(params)}):",
                f'    F = T.alloc_buffer(({self.warps}, {rows}, {columns}), scope="warp")',
                *("    " + line for line in self.scratch),
                f'    for w in T.thread_binding({self.warps}, thread="threadIdx.y"):',
                f"        for i, j in T.grid({rows}, {columns}):",
                '            with T.block("fill"):',
                '                vw, vi, vj = T.axis.remap("SSS", [w, i, j])',
                "                F[vw, vi, vj] = T.float32(0)",
                *("        " + line for line in self.lines),
            ]
        )

    def scheduled(self):
        sch, (m, n, _) = tirsched.Schedule(tirsched.parse(self.text())), self.unit.shape
        _, i, j = sch.get_loops("fill")
        (_, i), (outer, _) = sch.split(i, [None, m]), sch.split(j, [None, n])
        sch.reorder(outer, i)
        sch.tensorize(i, self.unit.fill)
        for block in self.blocks:
            for _ in range(self.random.choice((0, 0, 1, 2))):
                with suppress(ScheduleError):
                    self._step(sch, block, sch.get_loops(block)[1:])
        return sch.program

    def _step(self, sch, block, loops):
        choose = self.random
        step = choose.choice(("split", "split", "fuse", "reorder", "join"))
        if loops and step == "split":
            sch.split(choose.choice(loops), [None, choose.choice((1, 2, 4, 8, 16, 3))])
        elif loops and step == "join" and block not in (self.blocks[-1], *self.reductions):
            sch.reverse_compute_at(self.blocks[self.blocks.index(block) + 1], loops[0])
        elif len(loops) > 1:
            n = choose.randrange(len(loops) - 1)
            sch.fuse(*loops[n : n + 2]) if step == "fuse" else sch.reorder(loops[n + 1], loops[n])

    def check(self, run):
        """`run` takes the arguments."""
        shapes = [self._declared(value.kind) for value in self.outputs]
        results = [np.full(shape, np.nan, "f4") for shape in shapes]
        run(*(v.array.reshape(self._declared(v.kind)).copy() for v in self.inputs), *results)
        for result, value in zip(results, self.outputs):
            np.testing.assert_array_equal(result, value.array.reshape(result.shape))
