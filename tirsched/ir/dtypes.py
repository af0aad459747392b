"""The scalar types, which the IR names by their strings."""

from functools import cache

INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
FLOATS = ("float16", "bfloat16", "float32", "float64")
ALL = ("bool", *INTEGERS, *FLOATS)
INDEX_TYPES = ("int32", "int64")


def is_integer(dtype: str) -> bool:
    return dtype in INTEGERS


def is_float(dtype: str) -> bool:
    return dtype in FLOATS


@cache
def bits(dtype: str) -> int:
    """The width in memory."""
    return 8 if dtype == "bool" else int(dtype.lstrip("bfloatuin"))


def itemsize(dtype: str) -> int:
    return bits(dtype) // 8


@cache
def integer_range(dtype: str) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    if dtype == "bool":
        return 0, 1
    if dtype.startswith("u"):
        return 0, 2 ** bits(dtype) - 1
    return -(2 ** (bits(dtype) - 1)), 2 ** (bits(dtype) - 1) - 1


@cache
def index_type(*spelled: str) -> str:
    """The index type in which integers of these types meet."""
    return "int32" if all(integer_range(dtype)[1] < 2**31 for dtype in spelled) else "int64"
