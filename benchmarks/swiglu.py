"""SwiGLU, `Y = silu(X @ Wg.T) * (X @ Wu.T)`, with both products in one kernel.

    python benchmarks/swiglu.py FOLDER [--only TEXT]

builds it with several tilings, for `gpu_measure.py`. It needs no GPU.
"""

from functools import partial

import gpu_build

import tirsched

SHAPE = (4096, 14336, 4096)


def program(m, n, k):
    product = """
    for i, j, k in T.grid(M, N, K):
        with T.block("{0}"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                {0}[vi, vj] = 0.0
            {0}[vi, vj] += T.Cast("float32", X[vi, vk]) * T.Cast("float32", {1}[vj, vk])"""
    return tirsched.parse(f"""
M, N, K = {m}, {n}, {k}

@T.prim_func
def swiglu(
    X: T.Buffer((M, K), "float16"),
    Wg: T.Buffer((N, K), "float16"),
    Wu: T.Buffer((N, K), "float16"),
    Y: T.Buffer((M, N), "float16"),
):
    G = T.alloc_buffer((M, N), "float32")
    U = T.alloc_buffer((M, N), "float32")
    {product.format("G", "Wg")}
    {product.format("U", "Wu")}
    for i, j in T.grid(M, N):
        with T.block("Y"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = T.Cast("float16", G[vi, vj] * T.sigmoid(G[vi, vj]) * U[vi, vj])
""")


def schedule(
    m, n, k, family="wgmma", warps=2, rows=64, columns=128, depth=64, stages=4, band=16, blocks=132
):
    """A warp holds `rows` × `columns` of each product. `band` rows of tiles go together, and
    `blocks`, unless None, is the size of a persistent grid.
    """
    sch = tirsched.Schedule(program(m, n, k))
    steps = []
    for block in "G", "U":
        i, j, terms = sch.get_loops(block)
        (i0, warp, i), (j0, j) = sch.split(i, [None, warps, rows]), sch.split(j, [None, columns])
        step, terms = sch.split(terms, [None, depth])
        sch.reorder(i0, j0, warp, step, i, j, terms)
        steps.append(step)
    step = sch.merge(*steps)
    i0, j0, warp = sch.get_loops("G")[:3]
    sch.bind(warp, "threadIdx.y")
    for readers, operand in (["G", "U"], "X"), ("G", "Wg"), ("U", "Wu"):
        sch.fetch(readers, operand, step, family=family)
    for block in "G", "U":
        sch.multiply(block, family)
    sch.stage_output("Y", warp, family=family, stages=2 if family == "wgmma" else 1)

    tile = sch.group(i0, j0, band)
    if blocks:
        sch.persist(tile, blocks)
    else:
        sch.bind(tile, "blockIdx.x")
    if stages > 1:
        sch.pipeline(step, stages)
        if family == "wgmma":
            sch.specialize(step)
    return sch


TILINGS = {
    "128×128": {},
    "128×128, bands of 32": {"band": 32},
    "128×128, bands of 8": {"band": 8},
    "128×128, 128 blocks": {"blocks": 128},
    "128×128, 8 stages of 32": {"depth": 32, "stages": 8},
    "256×64": {"rows": 128, "columns": 64, "band": 8, "stages": 3},
}

KERNELS = {
    f"swiglu {name}": ("swiglu", partial(schedule, *SHAPE, **tiling))
    for name, tiling in TILINGS.items()
}
KERNELS["swiglu 128×128, fast math"] = (*KERNELS["swiglu 128×128"], True)

if __name__ == "__main__":
    gpu_build.main(KERNELS)
