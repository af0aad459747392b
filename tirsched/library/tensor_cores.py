"""One schedule for a product on tensor cores: wmma, mma.sync, wgmma or mfma."""

from __future__ import annotations

from tirsched.hardware.families import Family, family
from tirsched.ir import dtypes
from tirsched.library.epilogues import fused_output
from tirsched.library.tilings import Problem, Tiling
from tirsched.schedule import Schedule
from tirsched.schedule.handles import BlockHandle, LoopHandle

_VECTOR_BYTES = 16


def schedule_product(sch: Schedule, block: BlockHandle, problem: Problem, tiling: Tiling) -> None:
    """`block` is `C[..., i, j] += A[..., i, k] * B[..., j, k]`. Its producers and consumers, which
    must be elementwise, are fused into the kernel.
    """
    scope = "shared" if problem.using == "mfma" else "shared.dyn"
    unit = family(
        problem.using,
        problem.dtype,
        shape=(*tiling.cells, 16) if problem.using == "wgmma" else None,
        transpose_b=True,
        load_scope=scope,
        store_scope=scope,
        arch=problem.arch,
    )
    (warps_m, warps_n), (cells_m, cells_n) = tiling.warps, tiling.cells
    (m, n, k), rows, columns = unit.shape, warps_m * cells_m, warps_n * cells_n

    # A thread block takes a tile of the result, a warp a part of that, an instruction a fragment.
    sch.pad_einsum(block, [1] * (len(sch.get_loops(block)) - 3) + [rows, columns, tiling.depth])
    *batch, i, j, terms = sch.get_loops(block)
    i0, i1, i2, i3 = sch.split(i, factors=[None, warps_m, cells_m // m, m])
    j0, j1, j2, j3 = sch.split(j, factors=[None, warps_n, cells_n // n, n])
    k0, k1, k2 = sch.split(terms, factors=[None, tiling.depth // k, k])
    sch.reorder(i0, j0, i1, j1, k0, k1, i2, j2, i3, j3, k2)
    warp = sch.fuse(i1, j1)
    sch.bind(warp, "threadIdx.y")
    sch.unroll(k1)

    for index, (fragments, load) in enumerate(
        [(unit.scope_a, unit.load_a), (unit.scope_b, unit.load_b)]
    ):
        _fetch(sch, sch.cache_read(block, index, scope), k0, problem, tiling, unit)
        if load:  # wgmma reads shared memory itself
            copy = sch.cache_read(block, index, fragments)
            sch.compute_at(copy, k1, preserve_unit_loops=True)
            sch.tensorize(_fragments(sch, copy, unit.shape[index], k)[-1], load)
    _finish(sch, block, warp, scope, problem, tiling, unit)
    init = sch.decompose_reduction(block, k0)
    sch.tensorize(sch.get_loops(init)[-2], unit.fill)
    sch.tensorize(i3, unit.compute)

    tall = -(-problem.m // rows)
    tile = sch.group(i0, j0, max(size for size in range(1, tiling.band + 1) if tall % size == 0))
    tile = sch.fuse(*batch, tile) if batch else tile
    if tiling.blocks:
        sch.persist(tile, tiling.blocks)
    else:
        sch.bind(tile, "blockIdx.x")
    if tiling.stages > 1:
        sch.pipeline(k0, tiling.stages, ahead=tiling.ahead)
        if problem.has_tensor_maps(problem.k):
            sch.specialize(k0)
        if unit.load_a and tiling.fragment_stages > 1:
            sch.pipeline(k1, tiling.fragment_stages)


def _fetch(
    sch: Schedule, copy: BlockHandle, at: LoopHandle, problem: Problem, tiling: Tiling, unit: Family
) -> None:
    """Brings a stage of one operand into shared memory."""
    sch.compute_at(copy, at, preserve_unit_loops=True)
    while producers := sch.get_producers(copy):
        sch.compute_inline(producers[0])
    size = dtypes.itemsize(problem.dtype)
    vector = _VECTOR_BYTES // size
    if problem.using in ("mma", "wgmma"):
        sch.swizzle(copy, 0, tiling.depth * size)
    else:
        sch.storage_align(copy, 0, axis=-2, factor=2 * vector, offset=vector)
    if problem.has_tensor_maps(problem.k):
        sch.async_copy(copy, "tma")
        return
    _spread(sch, copy, unit.lanes, vector, tiling.warps[0] * tiling.warps[1])
    if problem.using != "mfma":
        sch.async_copy(copy)


def _finish(
    sch: Schedule,
    block: BlockHandle,
    warp: LoopHandle,
    scope: str,
    problem: Problem,
    tiling: Tiling,
    unit: Family,
) -> None:
    """Takes the sums from the accumulators, through the epilogue, to the result."""
    output = fused_output(sch, block)
    if problem.using == "wmma":  # its layout is not published, so sums go through shared memory
        sch.set_scope(block, 0, scope)
        store = sch.cache_write(block, 0, unit.scope_c)
        sch.reverse_compute_at(store, warp, preserve_unit_loops=True)
        row, _, fragment = _fragments(sch, store, *unit.shape[:2])
        sch.storage_align(store, 0, axis=-2, factor=32, offset=8)
        sch.reverse_compute_at(output, row, preserve_unit_loops=True)
        _spread(sch, output, unit.lanes, 4)
        sch.tensorize(fragment, unit.store)
        return

    sch.set_scope(block, 0, unit.scope_c)
    sch.reverse_compute_at(output, warp, preserve_unit_loops=True)
    if problem.has_tensor_maps(problem.n) and min(problem.m, problem.n) >= max(tiling.cells):
        store = sch.cache_write(output, 0, scope)
        i, j = sch.get_loops(output)[-2:]
        chunk, j = sch.split(j, factors=[None, tiling.chunk])
        sch.reorder(chunk, i)
        sch.unroll(chunk)
        sch.reverse_compute_at(store, chunk, preserve_unit_loops=True)
        sch.swizzle(output, 0, 128)
        sch.async_copy(store, "tma")
        sch.pipeline(chunk, tiling.chunks)


def _spread(sch: Schedule, copy: BlockHandle, lanes: int, vector: int, warps: int = 0) -> None:
    """Shares out a tile's cells, in vectors, among a warp's lanes or among all the threads."""
    cells = sch.fuse(*sch.get_loops(copy)[-2:])
    turn, *warp, lane, cell = sch.split(
        cells, factors=[None, *[warps] * bool(warps), lanes, vector]
    )
    for loop in warp:
        sch.bind(loop, "threadIdx.y")
    sch.bind(lane, "threadIdx.x")
    sch.vectorize(cell)
    sch.unroll(turn)


def _fragments(sch: Schedule, copy: BlockHandle, rows: int, columns: int) -> list[LoopHandle]:
    """Cuts a copy into fragments. Returns the two loops over them, and the first loop of one."""
    i, j = sch.get_loops(copy)[-2:]
    i0, i1 = sch.split(i, factors=[None, rows])
    j0, j1 = sch.split(j, factors=[None, columns])
    sch.reorder(i0, j0, i1, j1)
    return [i0, j0, i1]
