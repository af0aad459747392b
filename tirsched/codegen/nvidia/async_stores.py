"""A thread's own copies from global to shared memory, by cp.async."""

from __future__ import annotations

import math
from typing import NamedTuple

from tirsched import ir
from tirsched.codegen.emitter import Emitter
from tirsched.codegen.nvidia import ptx
from tirsched.ir import dtypes

_SIZES = (4, 8, 16)


class Fetch(NamedTuple):
    """The target gets the source where the condition holds, and zero bits elsewhere."""

    target: ir.Load
    source: ir.Load
    condition: ir.Expr

    def can_move(self, cells: int) -> bool:
        return cells * dtypes.itemsize(self.source.dtype) in _SIZES

    def emit(self, emitter: Emitter, cells: int) -> None:
        size = cells * dtypes.itemsize(self.source.dtype)
        name, parameters = f"fetch_{size}", "void* to, const void* from"
        inputs = '"r"(tirsched_shared(to)), "l"(__cvta_generic_to_global(from))'
        # Only the widest copy can pass by the first-level cache.
        instruction = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [%0], [%1], {size}"
        args = [emitter.address(end.buffer, end.indices) for end in (self.target, self.source)]
        if self.condition != ir.TRUE:
            name, parameters = f"{name}_or_zero", f"{parameters}, bool is_there"
            instruction, inputs = f"{instruction}, %2", f'{inputs}, "r"(is_there ? {size} : 0)'
            args.append(emitter.evaluate(self.condition).node)
        ptx.run(emitter, name, f"{instruction};", parameters, inputs, *args)


def as_fetch(emitter: Emitter, store: ir.Store) -> Fetch | None:
    """None if the store is to be an ordinary one, which is always right too."""
    if not store.is_async or not store.buffer.is_shared or emitter.target.compute_capability < 80:
        return None
    value: ir.Expr = store.value
    condition: ir.Expr = ir.TRUE
    if isinstance(value, ir.Select) and _is_zero_bits(value.otherwise):
        condition, value = value.condition, value.then
    if not isinstance(value, ir.Load) or value.buffer.scope != "global":
        return None
    if condition != ir.TRUE and ir.loads(*value.indices):
        return None  # the address is computed whatever the condition, and that load could go astray
    return Fetch(ir.Load(store.buffer, store.indices), value, condition)


def _is_zero_bits(expr: ir.Expr) -> bool:
    return isinstance(expr, ir.Const) and expr.value == 0 and math.copysign(1, expr.value) > 0
