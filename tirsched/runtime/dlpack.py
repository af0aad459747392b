"""DLPack's codes, and the way into a tensor's description."""

from __future__ import annotations

import ctypes
from typing import Any

TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
DEVICE_TYPES = {"cpu": 1, "cuda": 2, "rocm": 10}
HOST_DEVICE_TYPES = (1, 3)  # ordinary and pinned memory

# By the name of a capsule, where its DLTensor starts.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Header(ctypes.Structure):
    """The first fields of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


def header(capsule: Any) -> Header:
    """Of a capsule that nobody has consumed. Setting a field changes the capsule."""
    name = _capsule_name(capsule)
    return Header.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name])
