"""The DLPack structures, read from and written to capsules with ctypes."""

from __future__ import annotations

import ctypes
from typing import Any

from tiledsl.diagnostics import Code, error
from tiledsl.ir import dtypes
from tiledsl.runtime import driver
from tiledsl.runtime.arrays import HOST, Array, row_major_strides

CPU, CUDA, CUDA_PINNED_HOST, CUDA_MANAGED = 1, 2, 3, 13

_VERSION = (1, 1)
_READ_ONLY = 1
_KIND_CODES = {"int": 0, "uint": 1, "float": 2, "bool": 6}
_OWN_CODES = {dtypes.bfloat16: 4, dtypes.float8_e4m3fn: 10, dtypes.float8_e5m2: 12, dtypes.float8_e8m0fnu: 14}
_CODES = {dtype: _OWN_CODES.get(dtype, _KIND_CODES[dtype.kind]) for dtype in dtypes.DTYPES}
_DTYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _CODES.items()} | {
    (17, 4, 2): dtypes.uint8
}  # Packed e2m1.


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, because the attributes of `ctypes.pythonapi` are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_capsule(value: object) -> bool:
    return type(value).__name__ == "PyCapsule"


def _open(capsule: object) -> tuple[_Tensor, int]:
    """The tensor in a capsule, and its flags."""
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(pointer), 0
    if name != b"dltensor_versioned" or (versioned := _Versioned.from_address(pointer)).major != _VERSION[0]:
        raise error(Code.ARGUMENTS, "uses a version of DLPack that is not supported")
    return versioned.tensor, versioned.flags


def read(producer: Any) -> Array:
    """The memory of `producer`, which on a GPU is made ready for work on the legacy default stream.

    The capsule is never marked as consumed. It stays the owner, and its destructor tells the producer when we are done.
    """
    device_type, ordinal = producer.__dlpack_device__()
    on_gpu = device_type in (CUDA, CUDA_MANAGED)
    if not on_gpu and device_type not in (CPU, CUDA_PINNED_HOST):
        raise error(Code.DEVICE, f"is neither on the host nor on a CUDA GPU (DLPack device type {int(device_type)})")
    ordering = {"stream": driver.LEGACY_STREAM} if on_gpu else {}
    try:
        capsule = producer.__dlpack__(**ordering, max_version=_VERSION, copy=False)
    except TypeError:
        capsule = producer.__dlpack__(**ordering)
    tensor, flags = _open(capsule)
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise error(Code.DTYPE, f"has an unsupported dtype (DLPack code {tensor.code}, {tensor.bits} bits)")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major_strides(shape)
    address, writable = tensor.data + tensor.byte_offset, not flags & _READ_ONLY
    if device_type == CUDA_MANAGED and address:  # DLPack gives all managed memory the ordinal 0.
        ordinal = driver.ordinal_of(address)
    return Array(address, dtype, shape, strides, ordinal if on_gpu else HOST, writable, capsule, ordering.get("stream"))


def export(array: Array, max_version: tuple[int, int] | None) -> object:
    """A capsule for an array on a GPU. NumPy builds it and manages its life; only device and dtype need correcting."""
    unsigned = array._replace(dtype=dtypes.BY_NAME[f"uint{8 * array.dtype.itemsize}"])
    versioned: dict[str, Any] = {"max_version": max_version} if max_version else {}
    capsule = unsigned.as_numpy().__dlpack__(**versioned)
    tensor, _ = _open(capsule)
    tensor.data = 0 if array.is_empty else array.address
    tensor.device_type, tensor.device_id = CUDA, array.device
    tensor.code = _CODES[array.dtype]
    return capsule
