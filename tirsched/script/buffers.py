"""Declaring, matching and indexing buffers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tirsched.errors import ParseError
from tirsched.ir import (
    Buffer,
    BufferRegion,
    Const,
    Expr,
    Load,
    constant_value,
    decide_index,
    loads,
)
from tirsched.ir.printer import print_expr
from tirsched.ir.spelling import plain_index, range_extent
from tirsched.script.limits import MAX_RANK
from tirsched.script.respelling import Respeller
from tirsched.script.values import BufferType, View, as_index


def declare(name: str, declared: BufferType, resolve: Callable[[str], Any]) -> Buffer:
    """`resolve` reads an extent that is given as a string, such as "n + 1"."""

    def extents(values: tuple[Any, ...], role: str) -> tuple[Expr, ...]:
        result = tuple(as_index(resolve(v) if isinstance(v, str) else v, role) for v in values)
        if any((constant_value(extent) or 0) < 0 for extent in result):
            raise ParseError(f"{role} of {name} is negative")
        if loads(*result):
            raise ParseError(f"{role} of {name} cannot depend on the contents of a buffer")
        return tuple(map(decide_index, result))

    if declared.shape is None:
        raise ParseError(f"{name} needs a shape")
    rank = len(declared.shape)
    if rank > MAX_RANK:
        raise ParseError(f"{name} has {rank} dimensions: the limit is {MAX_RANK}")
    shape = extents(declared.shape, "an extent")
    strides = None if declared.strides is None else extents(declared.strides, "a stride")
    if strides is not None and len(strides) != rank:
        raise ParseError(f"{name} has {_dimensions(rank)}, but {len(strides)} strides")
    for aligned in declared.options["axis_alignments"]:
        if not 0 <= aligned.axis < rank or aligned.factor < 1:
            raise ParseError(f"{name} cannot align axis {aligned.axis} to {aligned.factor}")
    return Buffer(name, shape, declared.dtype or "float32", strides=strides, **declared.options)


def match_region(
    name: str, region: BufferRegion, shape: tuple[Any, ...] | None, dtype: str | None
) -> View:
    """Lines the declared shape up with the region, from the right, passing over unit extents."""
    if dtype not in (None, region.buffer.dtype):
        source = f"{region.buffer.name} is {region.buffer.dtype}"
        raise ParseError(f"{name} is {dtype}, but {source}")
    if shape is None:
        return View(name, region, tuple(range(len(region.extents))))
    wanted = [None if isinstance(e, str) else as_index(e, "an extent") for e in shape]
    dims: list[int] = []
    for dim, extent in reversed(list(enumerate(region.extents))):
        if wanted and _may_equal(wanted[-1], extent):
            wanted.pop()
            dims.insert(0, dim)
        elif constant_value(extent) != 1:
            break
    else:
        if not wanted:
            return View(name, region, tuple(dims))
    extents = ", ".join(print_expr(plain_index(extent)) for extent in region.extents)
    raise ParseError(f"the shape of {name} is not that of the region it matches, ({extents})")


def _may_equal(declared: Expr | None, actual: Expr) -> bool:
    value = constant_value(actual)
    stated = None if declared is None else constant_value(declared)
    if stated is None:
        return value != 1
    return value == stated if value is not None else stated != 1


def subscript(
    target: Buffer | View, indices: tuple[Any, ...], respeller: Respeller
) -> Load | BufferRegion:
    """`target[indices]`: an element, or with any slice a region, of the underlying buffer."""
    shape = target.shape
    if len(indices) != len(shape):
        count = f"{len(indices)} {'index' if len(indices) == 1 else 'indices'}"
        raise ParseError(f"{target.name} has {_dimensions(len(shape))}, but is given {count}")
    spans = [_span(index, extent) for index, extent in zip(indices, shape)]
    if isinstance(target, View):
        whole = [(start, _ONE) for start in target.region.starts]
        limits = target.region.buffer.shape
        for dim, (start, extent) in zip(target.dims, spans):
            whole[dim] = respeller.offset(whole[dim][0], start, limits[dim]), extent
        target, spans = target.region.buffer, whole
    starts = tuple([start for start, _ in spans])
    if any(isinstance(index, slice) for index in indices):
        return BufferRegion(target, starts, tuple(extent for _, extent in spans))
    return Load(target, starts)


_ONE: Expr = Const(1)


def _span(index: Any, whole: Expr) -> tuple[Expr, Expr]:
    """The start and the extent."""
    if not isinstance(index, slice):
        return as_index(index), _ONE
    if index.step is not None and constant_value(as_index(index.step)) != 1:
        raise ParseError("a slice cannot have a step")
    start = as_index(0 if index.start is None else index.start)
    return start, range_extent(start, whole if index.stop is None else as_index(index.stop))


def _dimensions(rank: int) -> str:
    return f"{rank} dimension{'' if rank == 1 else 's'}"
