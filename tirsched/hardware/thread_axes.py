"""How the threads of a block are numbered, and which of them a `ThreadReduce` combines."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import dropwhile, takewhile
from typing import NamedTuple

from tirsched import ir
from tirsched.ir import index_op


def thread_index(launch: ir.Launch) -> ir.Expr:
    """The position of a thread in its block, counting along x first."""
    return index_along(thread_axes(launch))


def thread_count(launch: ir.Launch) -> ir.Expr:
    total: ir.Expr = ir.integer(1)
    for axis in thread_axes(launch):
        total = index_op("*", total, axis.extent)
    return total


def thread_axes(launch: ir.Launch) -> list[ir.LaunchAxis]:
    """x first, leaving out those of extent 1."""
    axes = [
        a for a in launch.axes if a.thread in ir.THREAD_AXES and ir.constant_value(a.extent) != 1
    ]
    return sorted(axes, key=lambda axis: axis.thread)


def count_along(axes: Sequence[ir.LaunchAxis]) -> int:
    return math.prod(ir.constant_value(axis.extent) or 0 for axis in axes)


def index_along(axes: Sequence[ir.LaunchAxis]) -> ir.Expr:
    index: ir.Expr = ir.integer(0)
    for axis in reversed(axes):
        index = index_op("+", index_op("*", index, axis.extent), axis.var)
    return index


class Butterfly(NamedTuple):
    """Shuffles combine up to `width` neighbours in a team, which lie `stride` lanes apart."""

    stride: int
    width: int


def butterfly(launch: ir.Launch, threads: Sequence[str]) -> Butterfly:
    """The widest segments, of a power of two, that never straddle a warp."""
    axes = thread_axes(launch)
    stride = count_along(list(takewhile(lambda axis: axis.thread not in threads, axes)))
    upper = dropwhile(lambda axis: axis.thread not in threads, axes)
    evenly_spaced = count_along(list(takewhile(lambda axis: axis.thread in threads, upper)))
    if launch.warp_size % stride:
        return Butterfly(stride, 1)
    return Butterfly(stride, math.gcd(evenly_spaced, launch.warp_size // stride))


def is_shuffle(launch: ir.Launch, stmt: ir.ThreadReduce) -> bool:
    """Whether a reduction is one instruction."""
    span = (stmt.segment or 0) * stmt.stride
    return span > 0 and stmt.stride > 0 and butterfly(launch, stmt.threads).width % span == 0
