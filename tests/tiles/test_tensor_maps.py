"""Tensor maps, and the rules that they share with Triton's descriptors."""

import ctypes
import random

import pytest
from tile_cases import matmul, run_manual, text, tiled

from tirsched import ir
from tirsched.errors import ScheduleError
from tirsched.tiles import TensorMap, tensor_map
from tirsched.tiles.tensor_maps import DATA_TYPES, SWIZZLES


def test_the_arguments_are_in_the_order_of_the_driver():
    assert tensor_map((4096, 1000), (1024, 1), "float16", (128, 64), swizzle=128) == TensorMap(
        data_type=6,
        global_dim=(1000, 4096),
        global_strides=(2048,),
        box_dim=(64, 128),
        swizzle=3,
        dims=(1, 0),
        box_bytes=16384,
        shared_alignment=1024,
    )
    column_major = tensor_map((100, 7), (1, 100), "float32", (8, 2))
    assert (column_major.global_dim, column_major.dims) == ((100, 7), (0, 1))
    assert tensor_map((1, 5), None, "int8", (1, 16)).global_strides == (16,)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (
            ((8, 6), None, "float32", (4, 4)),
            "outer stride in bytes is 24, but must be a multiple of",
        ),
        (((8, 8), (16, 2), "float32", (4, 4)), "innermost stride is 2, but must be 1"),
        (((512, 8), None, "float32", (257, 4)), "side of the box is 257, but must be at most 256"),
        (((8, 8), None, "float32", (4, 2)), "row in bytes is 8, but must be a multiple of 16"),
        (
            ((8, 64), None, "float32", (4, 32), 64),
            "swizzled row in bytes is 128, but must be at most",
        ),
        (((4,) * 6, None, "float32", (4,) * 6), "rank is 6"),
        (((), None, "float32", ()), "rank is 0"),
        (((0, 8), None, "float32", (4, 4)), "extent is 0"),
        (((2, 8), (2**38, 1), "float32", (1, 4)), "at most 1099511627775"),
        (((256, 256), None, "float32", (256, 256)), "box in bytes is 262144"),
        (((8, 8), None, "float32", (4,)), "differ in rank"),
        (((8, 8), None, "float8", (4, 4)), "not 'float8'"),
        (((8, 8), None, "float32", (4, 4), 3), "a swizzle is 0, 32, 64 or 128 bytes, not 3"),
        (((8, 8.5), None, "float32", (4, 4)), "shape must be a sequence of integers"),
    ],
)
def test_each_limit_is_named(arguments, message):
    with pytest.raises(ScheduleError, match=message):
        tensor_map(*arguments)


def test_limits_on_symbolic_sizes_are_left_as_conditions():
    encoded = tensor_map((64, ir.Var("n")), None, "float16", (64, 64))
    assert text(encoded.global_strides) == ("n * 2",)
    holds = {n: all(condition(n=n) for condition in encoded.requires) for n in (8, 12, 2**33)}
    assert holds == {8: True, 12: False, 2**33: False}


def test_a_large_tile_takes_several_copies():
    sch, (*_, k) = matmul(1024, 64, 256, (512, 64, 64))
    encoded = sch.tiles(k)["A"].at(i_0=1, k_0=2).tensor_map(swizzle=128)
    assert encoded.box_dim == (32, 256)
    assert encoded.copies == ((128, 512), (160, 512), (128, 768), (160, 768))


def test_a_base_or_an_offset_must_be_aligned():
    shifted = tiled({"A": (8, 64), "B": (8, 32)}, (8, 32), "B[i, j] = A[i, j + 1]", (4, 8))
    with pytest.raises(ScheduleError, match="innermost offset"):
        shifted["A"].tensor_map()
    with pytest.raises(ScheduleError, match="innermost offset"):
        shifted["A"].triton("descriptor")
    assert [tile.triton().using for tile in shifted] == ["pointers", "descriptor"]


def test_a_store_may_not_end_inside_sixteen_bytes():
    a, b = tiled({"A": (8, 32), "B": (8, 32)}, (8, 21), "B[i, j] = A[i, j]", (4, 16))
    assert (a.triton().using, b.triton().using) == ("descriptor", "pointers")
    request = (8, 21), (32, 1), "float32", (4, 16)
    assert a.tensor_map().global_dim == tensor_map(*request).global_dim == (21, 8)
    for store in (b.tensor_map, lambda: tensor_map(*request, for_stores=True)):
        with pytest.raises(ScheduleError, match="row that is stored to is 84"):
            store()


def test_triton_takes_a_descriptor_by_default_only_if_it_is_sure():
    sch, (_, j, k) = matmul("m", "n", "p", (16, 16, 16))
    a = sch.tiles(k)["A"]
    assert text(a.triton("descriptor").requires) == ("p * 4 % 16 == 0",)
    forms = [tile.triton().using for tile in (a, a.at(p=20), a.at(p=21))]
    assert forms == ["pointers", "descriptor", "pointers"]
    with pytest.raises(ScheduleError, match=r"needs a constant block.*call at\(p=...\)"):
        sch.tiles(j)["A"].triton()
    odd = tiled({"A": (8, 64), "B": (8, 64)}, (8, 64), "B[i, j] = A[i, j]", (3, 8))["A"]
    assert odd.triton().using == "pointers"
    assert text(odd.triton("descriptor").shape) == ("min(8, x_0 * 3 + 3)", 64)
    with pytest.raises(ScheduleError, match="using must be one of"):
        a.triton("tma")


def random_request(rng):
    """Mostly legal values, and now and then one at a limit or just past it."""

    def pick(usual, *rare):
        return rng.choice(rare if rng.random() < 0.08 else usual)

    rank, dtype = pick((1, 2, 2, 3, 4, 5), 6), rng.choice(sorted(DATA_TYPES))
    size = ir.dtypes.itemsize(dtype)
    shape = [pick((2, 7, 100, 4096), 0, 2**31, 2**32, 2**32 + 1) for _ in range(rank)]
    strides = [pick((16, 48, 8192), 0, 24, 2**40 - 16, 2**40) // size for _ in range(rank - 1)]
    box = [pick((1, 2, 3, 8, 57, 227, 228, 229), 0, 256, 257) for _ in range(rank - 1)]
    row = pick((16, 32, 48, 64, 128, 256, 1024), 8, 24, 272) // size
    return shape, [*strides, 1], dtype, [*box, row], rng.choice((0, 0, 0, 32, 64, 128))


@pytest.mark.gpu
def test_the_limits_are_those_of_the_driver():
    driver, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    assert not driver.cuCtxSetCurrent(context)
    assert not driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(1024))
    space = ctypes.create_string_buffer(256)
    place = ctypes.c_void_p(-(-ctypes.addressof(space) // 128) * 128)

    def driver_accepts(shape, strides, dtype, box, swizzle):
        wide, narrow = ctypes.c_uint64 * 8, ctypes.c_uint32 * 8
        in_bytes = [stride * ir.dtypes.itemsize(dtype) for stride in strides[:-1]]
        arrays = wide(*shape[::-1]), wide(*in_bytes[::-1]), narrow(*box[::-1]), narrow(*[1] * 8)
        options = 0, SWIZZLES[swizzle][0], 0, 0
        head = place, DATA_TYPES[dtype], len(shape), address
        return not driver.cuTensorMapEncodeTiled(*head, *arrays, *options)

    def we_accept(*request):
        try:
            return bool(tensor_map(*request))
        except ScheduleError:
            return False

    rng = random.Random(0)
    requests = [random_request(rng) for _ in range(20_000)]
    verdicts = [driver_accepts(*request) for request in requests]
    driver.cuMemFree_v2(address)
    assert [(x, ok) for x, ok in zip(requests, verdicts) if we_accept(*x) != ok] == []
    assert 2000 < sum(verdicts) < 18_000


def test_the_manual(tmp_path, capsys):
    run_manual("CUDA", tmp_path, capsys)
