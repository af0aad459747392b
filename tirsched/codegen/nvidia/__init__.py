"""Emits one kernel for an NVIDIA GPU, with its asynchronous instructions and its threads' roles."""

from tirsched.codegen.nvidia.emitter import CudaEmitter

__all__ = ["CudaEmitter"]
