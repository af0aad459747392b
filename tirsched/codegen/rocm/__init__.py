"""Kernels for AMD GPUs: TVM writes LLVM IR and an object file, which is linked on demand."""

from tirsched.codegen.rocm.binary import RocmBinary, RocmKernel

__all__ = ["RocmBinary", "RocmKernel"]
