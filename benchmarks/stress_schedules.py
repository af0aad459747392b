"""Random pipelined schedules of the stress run's programs. Every one of them must be accepted."""

import random
from dataclasses import dataclass

from stress_workloads import HALO, SOURCES, WORKLOADS

import tirsched

MULTIPROCESSORS = 132
SHARED_BYTES = 160 * 2**10
OUTPUT_CELLS = 2**26
VECTOR_BYTES = 16
ITEM_BYTES = {"float32": 4, "int32": 4, "float16": 2, "bfloat16": 2, "int8": 1}


@dataclass(frozen=True)
class Recipe:
    workload: str
    dtype: str
    tiles: int
    steps: int
    threads: int
    cells: int
    load: str  # "tma", "cp.async" or "plain"
    load_bytes: int  # that a thread copies at once, unless TMA loads
    store: str  # "tma" or "plain"
    stages: int
    ahead: int | None
    specialize: bool
    swizzle: int  # bytes, or 0
    inner: str  # the step that is taken on the loop over a thread's cells, if any
    blocks: int | None  # in a persistent grid

    def buffers(self):
        """The shape and the type of each parameter, by name."""
        workload = WORKLOADS[self.workload]
        shapes = workload.shapes(self.steps, self.threads, self.cells)
        wide = "int32" if self.dtype.startswith("int") else "float32"
        output = (self.tiles, *shapes.pop("Y")), wide if "R" in workload.axes else self.dtype
        inputs = {name: ((SOURCES, *shape), self.dtype) for name, shape in shapes.items()}
        return inputs | {"Y": output}

    def shared_bytes(self):
        """An upper bound."""
        tiles = len(self.buffers()) - (self.store == "plain")
        cells = (self.threads + HALO) * (self.cells + 2)
        return self.stages * tiles * cells * ITEM_BYTES[self.dtype]


def draw(seed, number):
    """Recipes take the workloads in turn, and each depends only on the seed and its number."""
    rng = random.Random(f"{seed} {number}")
    name = list(WORKLOADS)[number % len(WORKLOADS)]
    while (recipe := _draw(rng, name)).shared_bytes() > SHARED_BYTES:
        pass
    return recipe


def _draw(rng, name):
    is_sum = "R" in WORKLOADS[name].axes
    dtype = rng.choice(["float32", "float32", *ITEM_BYTES])
    # A stencil's tile is wider than its threads, and a side of a TMA box is at most 256.
    threads = rng.choice([32, 64, 128, 192 if name == "stencil" else 256])
    cells = rng.choice([32, 64, 128, 128, 256]) // ITEM_BYTES[dtype]
    tiles = MULTIPROCESSORS * rng.choice([8, 16])
    most_steps = 256 if is_sum else max(2, OUTPUT_CELLS // (tiles * threads * cells))
    load = rng.choice(["tma", "tma", "tma", "tma", "cp.async", "cp.async", "plain"])
    stages = rng.choice([2, 2, 2, 3, 4] if load != "plain" else [2])
    narrowest = min(threads, cells) * ITEM_BYTES[dtype]
    swizzles = [width for width in (32, 64, 128) if width <= narrowest and name != "stencil"]
    return Recipe(
        workload=name,
        dtype=dtype,
        tiles=tiles,
        steps=rng.randint(-(-most_steps // 4), most_steps),
        threads=threads,
        cells=cells,
        load=load,
        load_bytes=rng.choice([4, 8, 16, 16]),
        store="plain" if is_sum else rng.choice(["plain", "tma"]),
        stages=stages,
        ahead=rng.choice([None, rng.randint(1, stages - 1)]),
        specialize=load == "tma" and rng.random() < 0.6,
        swizzle=rng.choice(swizzles) if swizzles and rng.random() < 0.3 else 0,
        inner=rng.choice(["", "unroll", "unroll", "unroll" if is_sum else "vectorize"]),
        blocks=rng.choice([None, None, MULTIPROCESSORS * rng.randint(1, 5)]),
    )


def program(recipe):
    workload, buffers = WORKLOADS[recipe.workload], recipe.buffers()
    parameters = (
        f'{name}: T.Buffer({shape}, "{dtype}")' for name, (shape, dtype) in buffers.items()
    )
    cell, value = workload.cell, f'T.Cast("{buffers["Y"][1]}", {workload.value})'
    if "R" in workload.axes:
        body = f"with T.init():\n                {cell} = 0\n            {cell} += {value}"
    else:
        body = f"{cell} = {value}"
    return tirsched.parse(f"""
C = {recipe.cells}

@T.prim_func
def stress({", ".join(parameters)}):
    for tile, step, thread, cell in T.grid({recipe.tiles}, {recipe.steps}, {recipe.threads}, C):
        with T.block("work"):
            b, k, t, c = T.axis.remap("{workload.axes}", [tile, step, thread, cell])
            s = T.meta_var(b % {SOURCES})
            {body}
""")


def schedule(recipe):
    sch = tirsched.Schedule(program(recipe))
    tile, step, thread, cell = sch.get_loops("work")
    has_accumulator = WORKLOADS[recipe.workload].axes == "SRSR"
    if has_accumulator:
        sch.reorder(thread, step)
    sch.bind(thread, "threadIdx.x")
    if has_accumulator:
        sch.reverse_compute_at(sch.cache_write("work", 0, "local"), thread)
    for name in list(recipe.buffers())[:-1]:
        _fetch(sch, name, step, recipe)
    if recipe.store == "tma":
        store = sch.cache_write("work", 0, "shared.dyn")
        sch.reverse_compute_at(store, step)
        sch.async_copy(store, "tma")
        if recipe.swizzle:
            sch.swizzle("work", 0, recipe.swizzle)
    if recipe.inner == "unroll":
        sch.unroll(cell)
    elif recipe.inner == "vectorize":
        lanes = VECTOR_BYTES // ITEM_BYTES[recipe.dtype]
        sch.vectorize(sch.split(cell, factors=[None, lanes])[1])
    if has_accumulator:
        sch.decompose_reduction("work", step)
    if recipe.blocks:
        sch.persist(tile, recipe.blocks)
    else:
        sch.bind(tile, "blockIdx.x")
    sch.pipeline(step, recipe.stages, ahead=recipe.ahead)
    if recipe.specialize:
        sch.specialize(step)
    return sch


def _fetch(sch, name, step, recipe):
    copy = sch.cache_read("work", name, "shared.dyn")
    sch.compute_at(copy, step)
    if recipe.swizzle:
        sch.swizzle(copy, 0, recipe.swizzle)
    if recipe.load != "tma":
        lanes = recipe.load_bytes // ITEM_BYTES[recipe.dtype]
        cells = sch.fuse(*sch.get_loops(copy)[-2:])
        _, thread, lane = sch.split(cells, factors=[None, recipe.threads, lanes])
        sch.bind(thread, "threadIdx.x")
        sch.vectorize(lane)
    if recipe.load != "plain":
        sch.async_copy(copy, recipe.load)
