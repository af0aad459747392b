"""CUDA functions around single PTX instructions. A program gets those that it calls."""

from __future__ import annotations

from tirsched.codegen.emitter import Emitter
from tirsched.codegen.nodes import Node
from tirsched.hardware.synchronisation import Ptx

_DEVICE = "__device__ __forceinline__"
_SHARED = f"""\
{_DEVICE} unsigned tirsched_shared(const void* cell) {{
  return static_cast<unsigned>(__cvta_generic_to_shared(cell));
}}
"""
TENSOR_MAP = "struct __align__(64) TensorMap { unsigned long long words[16]; };\n"


def function(emitter: Emitter, name: str, parameters: str, body: str, result: str = "void") -> str:
    """Defines a function, and gives the name to call it by."""
    if "tirsched_shared" in body:
        emitter.helper(_SHARED)
    emitter.helper(f"{_DEVICE} {result} tirsched_{name}({parameters}) {{\n  {body}\n}}\n")
    return f"tirsched_{name}"


def emit(emitter: Emitter, record: Ptx, *args: Node) -> None:
    """Adds an instruction that no access to memory is moved across."""
    inputs = f"{record.inputs} " if record.inputs else ""
    body = f'asm volatile("{record.text}" :: {inputs}: "memory");'
    emitter.code.add(emitter.call(function(emitter, record.name, record.parameters, body), *args))
