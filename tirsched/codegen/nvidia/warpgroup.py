"""The fences around wgmma, which writes its accumulators behind the compiler's back."""

from __future__ import annotations

from collections.abc import Iterable

from tirsched import ir
from tirsched.codegen import nodes
from tirsched.codegen.emitter import Emitter
from tirsched.codegen.instructions.fragments import register_array
from tirsched.codegen.nvidia import ptx
from tirsched.hardware.registry import lookup
from tirsched.ir import layout

_PIN = """#pragma unroll
  for (int i = 0; i < count; ++i)
    asm volatile("" : "+{constraint}"(static_cast<{word}*>(registers)[i]) :: "memory");"""


def asynchronous_calls(*stmts: ir.Stmt) -> list[ir.IntrinsicCall]:
    calls = (stmt for stmt in ir.walk(*stmts) if isinstance(stmt, ir.IntrinsicCall))
    return [call for call in calls if lookup(call.intrinsic).asynchronous]


def only_issues(stmt: ir.Stmt) -> bool:
    """Whether the statement does nothing between its asynchronous calls that needs a new fence."""
    return all(
        isinstance(inner, ir.For | ir.If | ir.Let) or inner in asynchronous_calls(inner)
        for inner in ir.walk(stmt)
    )


def fragments_of(calls: Iterable[ir.IntrinsicCall]) -> list[ir.Buffer]:
    buffers = (tile.buffer for call in calls for tile in call.tiles)
    return list(dict.fromkeys(buffer for buffer in buffers if buffer.is_fragment))


def pin(emitter: Emitter, fragments: Iterable[ir.Buffer]) -> None:
    """Keeps the compiler from moving a use of their registers past this point."""
    for fragment in fragments:
        array = register_array(fragment)
        word, constraint = ("float", "f") if array.dtype == "float32" else ("unsigned", "r")
        body = _PIN.format(word=word, constraint=constraint)
        name = ptx.function(emitter, f"pin_{word}", "void* registers, int count", body)
        count = nodes.integer((layout.size_in_bytes(array) or 0) // 4)
        first = emitter.address(fragment, (ir.integer(0),) * len(fragment.shape))
        emitter.code.add(emitter.call(name, first, count))


def fence(emitter: Emitter, fragments: Iterable[ir.Buffer]) -> None:
    pin(emitter, fragments)
    ptx.run(emitter, "mma_fence", "wgmma.fence.sync.aligned;")
