"""Random schedules. Steps are chosen with no regard for whether they are legal."""

from collections import Counter

import tirsched
from support.arrays import assert_same, copy_arguments, random_arguments
from support.programs import random_pipeline
from tirsched import ir
from tirsched.primitives import edit
from tirsched.schedule.handles import handle_for
from tirsched.simulator import execute

_COPY = """
@T.prim_func
def copy(a: T.handle, c: T.handle):
    s, t = T.int32(), T.int32()
    A = T.match_buffer(a, (2,), "{dtype}", strides=(s,))
    C = T.match_buffer(c, (2,), "{dtype}", strides=(t,))
    for i in range(2):
        C[i] = A[i]
"""


class Scheduler:
    """Each public method tries one primitive."""

    def __init__(self, program, rng, gpu=False):
        self.sch, self.rng, self.gpu = tirsched.Schedule(program), rng, gpu

    def _nodes(self, kind):
        return edit.only(kind, ir.walk(*self.sch.program.body))

    def _pick(self, items):
        if not items:
            raise tirsched.ScheduleError("nothing to choose from")
        return self.rng.choice(items)

    def _block(self, test=lambda block: True):
        return handle_for(self._pick([block for block in self._nodes(ir.Block) if test(block)]))

    def _loop(self, block=None):
        if block:
            return self._pick(self.sch.get_loops(block))
        return handle_for(self._pick(self._nodes(ir.For)))

    def _scope(self):
        return self.rng.choice(["local", "shared" if self.gpu else "global", "global"])

    def _neighbour(self, block, kind):
        """A loop of a block that reads what this one writes, or the other way about."""
        node = self.sch._block(block)
        other = "write" if kind == "read" else "read"
        mine = set(edit.block_buffers(node, kind))
        return self._loop(
            self._block(lambda b: b is not node and mine & set(edit.block_buffers(b, other)))
        )

    def _is_reduction(self, block):
        return any(axis.kind == "reduce" for axis in block.axes)

    def split(self):
        factors = [self.rng.randint(1, 5) for _ in range(self.rng.choice([1, 1, 1, 2]))]
        factors.insert(self.rng.choice([0, 0, 0, len(factors)]), None)
        self.sch.split(self._loop(), factors=factors)

    def fuse(self):
        loops = self.sch.get_loops(self._block())
        first = self.rng.randrange(max(1, len(loops) - 1))
        self.sch.fuse(*loops[first : first + self.rng.choice([2, 2, 3])])

    def reorder(self):
        loops = self.sch.get_loops(self._block())[-4:]
        self.sch.reorder(*self.rng.sample(loops, min(len(loops), self.rng.randint(2, 4))))

    def compute_at(self):
        block = self._block()
        self.sch.compute_at(block, self._neighbour(block, "write"), self.rng.random() < 0.5)

    def reverse_compute_at(self):
        block = self._block()
        self.sch.reverse_compute_at(block, self._neighbour(block, "read"), self.rng.random() < 0.5)

    def compute_inline(self):
        self.sch.compute_inline(self._block())

    def reverse_compute_inline(self):
        self.sch.reverse_compute_inline(self._block())

    def cache_read(self):
        self.sch.cache_read(self._block(), self.rng.choice([0, 0, 1]), self._scope())

    def cache_write(self):
        self.sch.cache_write(self._block(), 0, self._scope())

    def decompose_reduction(self):
        block = self._block(lambda block: block.init)
        self.sch.decompose_reduction(block, self._loop(block))

    def rfactor(self):
        loops = self.sch.get_loops(self._block(self._is_reduction))
        self.sch.rfactor(self._pick(loops[-2:]), self.rng.choice([0, -1]))

    def blockize(self):
        self.sch.blockize(self._loop())

    def tensorize(self):
        def is_copy(block):
            return isinstance(getattr(ir.children(block)[-1], "value", None), ir.Load)

        block = self._block(is_copy)
        dtype = self.sch._block(block).body[-1].buffer.dtype
        tirsched.Intrinsic(f"copy_pair_{dtype}", _COPY.format(dtype=dtype)).register()
        _, pair = self.sch.split(self._pick(self.sch.get_loops(block)[-1:]), factors=[None, 2])
        self.sch.tensorize(pair, f"copy_pair_{dtype}")

    def pad_einsum(self):
        block = self._block()
        self.sch.pad_einsum(block, [self.rng.randint(1, 4) for _ in self.sch._block(block).axes])

    def transform_layout(self):
        size = self.rng.randint(2, 4)
        maps = [
            lambda *i: i[::-1],
            lambda *i: (*i[:-1], *(x for last in i[-1:] for x in divmod(last, size))),
            lambda *i: (*(first % size for first in i[:1]), *i[1:]),
            lambda *i: (sum(x * (size + 3) ** n for n, x in enumerate(i)),),
        ]
        pad = self.rng.choice([None, None, 0])
        self.sch.transform_layout(self._block(), ("write", 0), self.rng.choice(maps), pad)

    def set_scope(self):
        self.sch.set_scope(self._block(), 0, self._scope())

    def storage_align(self):
        self.sch.storage_align(self._block(), 0, self.rng.choice([0, -1]), 4, self.rng.randrange(4))

    def add_unit_loop(self):
        self.sch.add_unit_loop(self.rng.choice([self._block, self._loop])())

    def parallel(self):
        self.sch.parallel(self._loop())

    def vectorize(self):
        self.sch.vectorize(self._pick(self.sch.get_loops(self._block())[-2:]))

    def unroll(self):
        self.sch.unroll(self._loop())

    def bind(self):
        axes = ["threadIdx.x"] * 4 + ["blockIdx.x"] * 2 + ["threadIdx.y", "blockIdx.y"]
        self.sch.bind(self._loop(), self.rng.choice([*axes * self.gpu, "vthread.x"]))

    def run(self, steps):
        """Tries some steps, and counts those that were taken."""
        names = [name for name in vars(Scheduler) if not name.startswith("_") and name != "run"]
        names += ["split", "compute_at", "reverse_compute_at"] * 2 + ["reorder", "rfactor"]
        names += ["bind"] * 10 * self.gpu
        taken = Counter()
        for _ in range(steps):
            name = self.rng.choice(names)
            try:
                getattr(self, name)()
                taken[name] += 1
            except tirsched.ScheduleError:
                taken["(refused)"] += 1
        return taken


def random_schedule(rng, gpu=False, symbolic=False, steps=12):
    """A pipeline, a schedule of it, and a count of the steps taken."""
    program = tirsched.parse(random_pipeline(rng, symbolic=symbolic))
    scheduler = Scheduler(program, rng, gpu)
    return program, scheduler.sch, scheduler.run(steps)


def assert_runs_alike(program, placed, seed):
    """The placed program gives the unscheduled one's result, with no race or bad access."""
    expected = random_arguments(program, seed)
    actual = copy_arguments(expected)
    execute(program, *expected)
    execute(placed, *actual)
    assert_same(expected, actual)
