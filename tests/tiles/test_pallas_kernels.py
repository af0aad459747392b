"""Kernels written from tiles, in Pallas's TPU interpreter, with specs that export for a TPU."""

import numpy as np
import pytest
from tile_cases import matmul, program, run_manual, tiled, tiles_at

from tirsched.errors import ScheduleError
from tirsched.tiles.pallas import TPU

jax = pytest.importorskip("jax")
pl = pytest.importorskip("jax.experimental.pallas")
pltpu = pytest.importorskip("jax.experimental.pallas.tpu")
jnp = jax.numpy


def export_for_tpu(function, *arrays):
    device = jax.sharding.AbstractDevice(device_kind="TPU v5e", num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        return jax.export.export(jax.jit(function), platforms=["tpu"])(*arrays)


def run(call, kernel, *arrays):
    arrays = [
        array.reshape(operand.shape) for array, operand in zip(arrays, call.inputs, strict=True)
    ]
    specs = {name: getattr(call, name) for name in ("grid", "in_specs", "out_specs", "out_shape")}
    assert (
        "tpu_custom_call" in export_for_tpu(pl.pallas_call(kernel, **specs), *arrays).mlir_module()
    )
    (result,) = pl.pallas_call(kernel, **specs, interpret=pltpu.InterpretParams())(*arrays)
    return np.asarray(result)


def numbers(*shape):
    return np.random.default_rng(0).integers(1, 9, shape).astype("float32")


def doubled(call, x, arrange=lambda tile: tile):
    def kernel(a, b):
        b[call["B"].index()] = 2 * arrange(a[call["A"].index()])

    return run(call, kernel, x)


def test_leading_grid_indices_get_blocks_of_one():
    buffers = {"x": (3, 4, 64, 32), "y": (32, 16), "out": (3, 4, 64, 16)}
    loops = {"b0": 3, "b1": 4, "i": 64, "j": 16}
    body = "out[b0, b1, i, j] = 0", "for k in range(32):"
    update = "    out[b0, b1, i, j] += x[b0, b1, i, k] * y[k, j]"
    call = tiles_at(program(buffers, loops, *body, update), "b1").pallas()
    assert repr(call).splitlines() == [
        "PallasCall over (b0=3, b1=4), 14,336 bytes on chip:",
        "  in  x: block (1, 1, 64, 32) number (b0, b1, 0, 0) "
        "of float32 (3, 4, 64, 32), whole (2, 3)",
        "  in  y: block (32, 16) number (0, 0) of float32 (32, 16), whole (0, 1)",
        "  out out: block (1, 1, 64, 16) number (b0, b1, 0, 0) "
        "of float32 (3, 4, 64, 16), whole (2, 3)",
    ]
    assert isinstance(call["x"].spec, pl.BlockSpec) and call["x"].spec.block_shape == (1, 1, 64, 32)

    def kernel(x, y, out):
        out[0, 0] = x[0, 0] @ y[...]

    x, y = numbers(3, 4, 64, 32), numbers(32, 16)
    np.testing.assert_array_equal(run(call, kernel, x, y), x @ y)


@pytest.mark.parametrize(
    "shape, transposed, symbolic",
    [((16, 256, 256), False, False), ((12, 200, 130), False, False), ((12, 200, 130), True, True)],
    ids=["even", "ragged", "transposed and symbolic"],
)
def test_matmul(shape, transposed, symbolic):
    sch, (*_, k) = matmul(*("mnp" if symbolic else shape), (8, 128, 128), transposed)
    call = sch.tiles(k).pallas(**dict(zip("mnp", shape)) if symbolic else {})
    assert (call.grid, [x.buffer for x in call.inputs]) == ((2, 2, 2), ["A", "B"])

    def kernel(a, b, c):
        left, right = (jnp.where(call[x].mask(), ref[...], 0) for x, ref in (("A", a), ("B", b)))
        first = pl.program_id(call.axes.index("k_0")) == 0
        c[...] = jnp.where(first, 0, c[...]) + left @ (right.T if transposed else right)

    x, y = numbers(shape[0], shape[2]), numbers(shape[2], shape[1])
    np.testing.assert_array_equal(run(call, kernel, x, y.T if transposed else y), x @ y)


def test_one_awkward_dimension_leaves_the_rest_tiled():
    shape = (2, 3, 256)
    store = "B[i, j, k] = 2 * A[i, j, k]"
    call = tiled({"A": shape, "B": shape}, shape, store, (1, 1, 128)).pallas()
    assert (call["B"].block_shape, call["B"].whole) == ((1, 3, 128), (1,))
    # In the order written, the grid would come back to a block that it had left.
    assert (call.axes, call.grid) == (("x_0", "z_0", "y_0"), (2, 2, 3))
    x = numbers(*shape)
    np.testing.assert_array_equal(doubled(call, x), 2 * x)


def test_a_whole_dimension_is_padded_for_its_ragged_tile():
    call = tiled(
        {"A": (10, 128), "B": (10, 128)}, (10, 128), "B[i, j] = 2 * A[i, j]", (3, 128)
    ).pallas()
    assert (call["A"].block_shape, call["A"].whole) == ((16, 128), (0, 1))
    x = numbers(10, 128)
    np.testing.assert_array_equal(doubled(call, x), 2 * x)


def test_a_transpose():
    buffers = {"A": (130, 200), "B": (200, 130)}
    call = tiled(buffers, (200, 130), "B[i, j] = 2 * A[j, i]", (128, 128)).pallas()
    x = numbers(130, 200)
    np.testing.assert_array_equal(doubled(call, x, jnp.transpose), 2 * x.T)


def test_a_flat_buffer_is_reshaped():
    buffers = {"A": (16 * 256,), "B": (16, 256)}
    call = tiled(buffers, (16, 256), "B[i, j] = 2 * A[i * 256 + j]", (8, 128)).pallas()
    assert (call["A"].shape, call["A"].block_shape) == ((16, 256), (8, 128))
    x = numbers(16, 256)
    np.testing.assert_array_equal(doubled(call, x.ravel()), 2 * x)


def test_two_places_and_an_update_in_place():
    buffers = {"A": (32, 256), "B": (16, 256)}
    call = tiled(buffers, (16, 256), "B[i, j] += A[i, j] * A[i + 16, j]", (8, 128)).pallas()
    assert [(x.buffer, x.block_shape) for x in call.inputs] == [("A", (32, 128)), ("B", (8, 128))]

    def kernel(a, old, b):
        b[...] = old[...] + a[call["A", 0].index()] * a[call["A", 1].index()]

    x, y = numbers(32, 256), numbers(16, 256)
    np.testing.assert_array_equal(run(call, kernel, x, y), y + x[:16] * x[16:])


def test_an_irregular_dimension_is_whole():
    buffers = {"A": (16, 128), "B": (16, 128)}
    call = tiled(buffers, (16, 128), "B[i, j] = 2 * A[i, (j + 3) % 128]", (8, 128)).pallas()
    assert call["A"].block_shape == (8, 128)
    x = numbers(16, 128)
    result = doubled(call, x, lambda tile: jnp.roll(tile, -3, axis=1))
    np.testing.assert_array_equal(result, 2 * np.roll(x, -3, axis=1))


def test_loops_that_do_not_start_at_zero():
    loops = {"i": "1, 3", "j": 8, "k": 128}
    rows = program({"A": (3, 8, 128), "B": (2, 8, 128)}, loops, "B[i - 1, j, k] = 2 * A[i, j, k]")
    x = numbers(3, 8, 128)
    np.testing.assert_array_equal(doubled(tiles_at(rows, "i").pallas(), x), 2 * x[1:])


def test_outputs_that_disagree_on_the_order_give_up_a_dimension():
    buffers = {"A": (2, 3, 8, 128), "R": (2, 8, 128), "C": (3, 8, 128)}
    body = "R[i, u, v] += A[i, j, u, v]", "C[j, u, v] += A[i, j, u, v]"
    call = tiles_at(program(buffers, {"i": 2, "j": 3, "u": 8, "v": 128}, *body), "j").pallas()
    assert call.axes == ("i", "j")
    assert [x.block_shape for x in call.outputs] == [(1, 8, 128), (3, 8, 128)]


@pytest.mark.parametrize(
    "block, dtype",
    [((n,), t) for n in (64, 128, 384, 3072) for t in ("float32", "bfloat16")]
    + [(block, "float32") for block in [(8, 128), (4, 128), (8, 64), (1, 24, 384), (3, 1, 128)]],
)
def test_the_block_rules_are_those_of_jax(block, dtype):
    array = jax.ShapeDtypeStruct(tuple(2 * side for side in block), dtype)
    spec = pl.BlockSpec(block, lambda i: (i,) * len(block))
    function = pl.pallas_call(lambda a, b: None, array, grid=(2,), in_specs=[spec], out_specs=spec)
    if all(TPU.allows(side, len(block), d, array.dtype.itemsize) for d, side in enumerate(block)):
        assert export_for_tpu(function, array).platforms == ("tpu",)
    else:
        with pytest.raises(ValueError, match="block shape"):
            export_for_tpu(function, array)


def test_refusals():
    sch, (*_, k) = matmul("m", 8, 8, (4, 4, 4))
    with pytest.raises(ScheduleError, match=r"call pallas\(m=...\)"):
        sch.tiles(k).pallas()
    with pytest.raises(TypeError, match="there is no size 'i_0'"):
        sch.tiles(k).pallas(i_0=1)
    with pytest.raises(ScheduleError, match="more than 16,777,216 steps"):
        sch.tiles(k).pallas(m=2**30)
    with pytest.raises(ScheduleError, match="the bounds of loop j vary"):
        tiles_at(program({"A": (4, 4)}, {"i": 4, "j": "i"}, "A[i, j] = 0"), "j").pallas()


def test_the_manual(tmp_path, capsys):
    run_manual("Pallas", tmp_path, capsys)
