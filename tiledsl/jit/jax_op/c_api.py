"""The part of XLA's `xla/ffi/api/c_api.h` that a handler needs, for ctypes.

Within a major version XLA only appends fields, so each structure here stops at the last field that is used.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

from tiledsl.diagnostics import Code, error
from tiledsl.ir import dtypes

MAJOR, MINOR = 0, 3
METADATA_EXTENSION, BUFFER, STRING, EXECUTE = 1, 1, 4, 3
CANCELLED, UNKNOWN = 1, 2
MAX_ALIGNMENT = 16
"""The most that XLA's allocator may be asked for."""
DTYPES = {
    1: dtypes.bool_,
    2: dtypes.int8,
    3: dtypes.int16,
    4: dtypes.int32,
    5: dtypes.int64,
    6: dtypes.uint8,
    7: dtypes.uint16,
    8: dtypes.uint32,
    9: dtypes.uint64,
    10: dtypes.float16,
    11: dtypes.float32,
    12: dtypes.float64,
    16: dtypes.bfloat16,
    19: dtypes.float8_e5m2,
    20: dtypes.float8_e4m3fn,
    33: dtypes.float8_e8m0fnu,
}

Function = ctypes.CFUNCTYPE(c_void_p, c_void_p)
"""A handler, or one of XLA's functions: from a structure to an error or null. A call releases the GIL."""
_Procedure = ctypes.CFUNCTYPE(None, c_void_p)


def _struct(name: str, /, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


def _sized(name: str, /, **fields: Any) -> Any:
    """A structure that starts with its own size. Its `least` leaves out the padding after the last field."""
    kind = _struct(name, struct_size=c_size_t, extension_start=c_void_p, **fields)
    last = getattr(kind, list(fields)[-1])
    kind.least = last.offset + last.size
    return kind


Version = _sized("XLA_FFI_Api_Version", major_version=c_int, minor_version=c_int)
Metadata = _struct("XLA_FFI_Metadata", struct_size=c_size_t, api_version=Version, traits=c_uint32)
Metadata.least = Metadata.traits.offset + Metadata.traits.size
Extension = _struct("XLA_FFI_Metadata_Extension", struct_size=c_size_t, type=c_int, next=c_void_p, metadata=c_void_p)
Extension.least = ctypes.sizeof(Extension)
ByteSpan = _struct("XLA_FFI_ByteSpan", ptr=c_void_p, len=c_size_t)
Buffer = _sized("XLA_FFI_Buffer", dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64))
Args = _sized("XLA_FFI_Args", size=c_int64, types=POINTER(c_int), args=POINTER(c_void_p))
"""`XLA_FFI_Rets` has the same layout."""
Attrs = _sized("XLA_FFI_Attrs", size=c_int64, types=POINTER(c_int), names=POINTER(c_void_p), attrs=POINTER(c_void_p))
CallFrame = _sized("XLA_FFI_CallFrame", api=c_void_p, ctx=c_void_p, stage=c_int, args=Args, rets=Args, attrs=Attrs)
ErrorCreate = _sized("XLA_FFI_Error_Create_Args", message=c_char_p, errc=c_int)
ErrorDetails = _sized("XLA_FFI_Error_GetDetails_Args", error=c_void_p, message=c_char_p, errc=c_int)
"""Before version 0.4 it is `XLA_FFI_Error_GetMessage_Args`, which ends at `message`."""
ErrorDestroy = _sized("XLA_FFI_Error_Destroy_Args", error=c_void_p)
StreamGet = _sized("XLA_FFI_Stream_Get_Args", ctx=c_void_p, stream=c_void_p)
Allocate = _sized("XLA_FFI_DeviceMemory_Allocate_Args", ctx=c_void_p, size=c_size_t, alignment=c_size_t, data=c_void_p)
Free = _sized("XLA_FFI_DeviceMemory_Free_Args", ctx=c_void_p, size=c_size_t, data=c_void_p)
Api = _sized(
    "XLA_FFI_Api",
    api_version=Version,
    internal_api=c_void_p,
    Error_Create=Function,
    Error_GetDetails=_Procedure,
    Error_Destroy=_Procedure,
    Handler_Register=Function,
    Stream_Get=Function,
    Type_Register=Function,
    InvokeContext_Get=Function,
    State_Set=Function,
    State_Get=Function,
    DeviceMemory_Allocate=Function,
    DeviceMemory_Free=Function,
)


def new(kind: Any, **fields: Any) -> Any:
    return kind(struct_size=kind.least, **fields)


def checked(found: Any) -> Any:
    if found.struct_size < found.least:
        message = f"XLA's `{type(found).__name__}` has {found.struct_size} bytes, and {found.least} are needed"
        raise error(Code.DRIVER, message, help="upgrade jaxlib and its CUDA plugin")
    return found


def call(api: Any, name: str, arguments: Any) -> Any:
    """Call one of XLA's functions, and give back `arguments`, which hold its results."""
    if fault := getattr(api, name)(ctypes.byref(arguments)):
        api.Error_GetDetails(ctypes.byref(details := new(ErrorDetails, error=fault)))
        message = (details.message or b"").decode(errors="replace")
        api.Error_Destroy(ctypes.byref(new(ErrorDestroy, error=fault)))
        raise error(Code.DRIVER, f"`XLA_FFI_{name}` failed: {message}")
    return arguments


def text_at(address: int) -> str:
    span = ByteSpan.from_address(address)
    return ctypes.string_at(span.ptr, span.len).decode()
