"""A matrix multiplication on the tensor cores that one warp drives: wmma, mma.sync and mfma."""

from __future__ import annotations

from typing import NamedTuple

from tirsched import intrinsics
from tirsched.ir import dtypes
from tirsched.library.programs import accumulator_type
from tirsched.schedule import Schedule
from tirsched.schedule.handles import BlockHandle, LoopHandle

_VECTOR_BYTES = 16


class Tiling(NamedTuple):
    """Along m and n: warps in a block and cells in a warp. Along k: cells in shared memory."""

    warps: tuple[int, int]
    cells: tuple[int, int]
    depth: int


def _tiling(m: int, n: int, k: int, step: int) -> Tiling:
    cells = 64 if m * n >= 2048 * 1024 else 32 if min(m, n) > 32 else 16
    return Tiling((2, 2), (cells, cells), max(step, 64 if k > 128 else 32))


def schedule_matmul(
    sch: Schedule, m: int, n: int, k: int, dtype: str, using: str, arch: str | None
) -> None:
    scope = "shared" if using == "mfma" else "shared.dyn"
    unit = intrinsics.family(
        using, dtype, transpose_b=True, load_scope=scope, store_scope=scope, arch=arch
    )
    tiling = _tiling(m, n, k, unit.shape[2])
    if using == "mfma" and dtype == "float32":
        tiling = tiling._replace(depth=32)  # what fits in shared memory
    (warps_m, warps_n), (cells_m, cells_n), depth = tiling
    rows, columns = warps_m * cells_m, warps_n * cells_n

    block = sch.get_block("matmul")
    sch.pad_einsum(block, [rows, columns, depth])
    i, j, k_loop = sch.get_loops(block)
    i0, i1, i2, i3 = sch.split(i, factors=[None, warps_m, cells_m // unit.shape[0], unit.shape[0]])
    j0, j1, j2, j3 = sch.split(j, factors=[None, warps_n, cells_n // unit.shape[1], unit.shape[1]])
    k0, k1, k2 = sch.split(k_loop, factors=[None, depth // unit.shape[2], unit.shape[2]])
    sch.reorder(i0, j0, i1, j1, k0, k1, i2, j2, i3, j3, k2)
    warp = sch.fuse(i1, j1)
    sch.bind(i0, "blockIdx.y")
    sch.bind(j0, "blockIdx.x")
    sch.bind(warp, "threadIdx.y")

    # Operands go from global memory to shared memory, and from there to fragments.
    vector = _VECTOR_BYTES // dtypes.itemsize(dtype)
    operands = (
        ("A", m % rows, unit.scope_a, unit.load_a, unit.shape[0]),
        ("B", n % columns, unit.scope_b, unit.load_b, unit.shape[1]),
    )
    for index, (name, is_ragged, fragment_scope, load, height) in enumerate(operands):
        shared = sch.cache_read(block, index, scope)
        sch.compute_at(shared, k0, preserve_unit_loops=True)
        if is_ragged or k % depth:
            sch.compute_inline(f"{name}_pad")
        sch.storage_align(shared, 0, axis=-2, factor=2 * vector, offset=vector)
        _spread(sch, shared, unit.lanes, vector, warps_m * warps_n)
        fragment = sch.cache_read(block, index, fragment_scope)
        sch.compute_at(fragment, k1, preserve_unit_loops=True)
        sch.tensorize(_tiles(sch, fragment, height, unit.shape[2])[2], load)

    # Results go through shared memory a fragment at a time, to be rounded and cropped.
    rounds = dtype not in ("int8", accumulator_type(dtype))
    if m % rows or n % columns:
        if rounds:
            sch.compute_inline("Sum_pad")
        output = sch.get_block("round" if rounds else "C_pad")
    else:
        output = sch.get_block("round") if rounds else sch.cache_write(block, 0, scope)
    sch.set_scope(block, 0, scope)
    store = sch.cache_write(block, 0, unit.scope_c)
    sch.reverse_compute_at(store, warp, preserve_unit_loops=True)
    _, column, tile = _tiles(sch, store, *unit.shape[:2])
    sch.reverse_compute_at(output, column, preserve_unit_loops=True)
    _spread(sch, output, unit.lanes, min(vector, unit.shape[0] * unit.shape[1] // unit.lanes))
    sch.tensorize(tile, unit.store)

    init = sch.decompose_reduction(block, k0)
    sch.tensorize(sch.get_loops(init)[-2], unit.fill)
    sch.tensorize(i3, unit.compute)


def _spread(sch: Schedule, copy: BlockHandle, lanes: int, vector: int, warps: int = 0) -> None:
    """Shares out a tile's cells, in vectors, among a warp's lanes or among all the threads."""
    cells = sch.fuse(*sch.get_loops(copy)[-2:])
    turn, *warp, lane, element = sch.split(
        cells, factors=[None, *[warps] * bool(warps), lanes, vector]
    )
    for loop in warp:
        sch.bind(loop, "threadIdx.y")
    sch.bind(lane, "threadIdx.x")
    sch.vectorize(element)
    sch.unroll(turn)


def _tiles(sch: Schedule, copy: BlockHandle, rows: int, columns: int) -> list[LoopHandle]:
    """Cuts a copy into fragments. Returns the two loops over them, and the loop of one."""
    i, j = sch.get_loops(copy)[-2:]
    i0, i1 = sch.split(i, factors=[None, rows])
    j0, j1 = sch.split(j, factors=[None, columns])
    sch.reorder(i0, j0, i1, j1)
    return [i0, j0, i1]
