"""A thread's number in its block, and the block's size, from a launch's axes."""

from __future__ import annotations

from tirsched import ir
from tirsched.ir import index_op


def thread_index(launch: ir.Launch) -> ir.Expr:
    """The position of a thread in its block, counting along x first."""
    return index_along(thread_axes(launch))


def thread_count(launch: ir.Launch) -> ir.Expr:
    return count_along(thread_axes(launch))


def thread_axes(launch: ir.Launch) -> list[ir.LaunchAxis]:
    """x first, leaving out those of extent 1."""
    axes = [
        a for a in launch.axes if a.thread in ir.THREAD_AXES and ir.constant_value(a.extent) != 1
    ]
    return sorted(axes, key=lambda axis: axis.thread)


def count_along(axes: list[ir.LaunchAxis]) -> ir.Expr:
    total: ir.Expr = ir.integer(1)
    for axis in axes:
        total = index_op("*", total, axis.extent)
    return total


def index_along(axes: list[ir.LaunchAxis]) -> ir.Expr:
    index: ir.Expr = ir.integer(0)
    for axis in reversed(axes):
        index = index_op("+", index_op("*", index, axis.extent), axis.var)
    return index
