"""Array interop: reading the arrays and streams of NumPy, torch, CuPy, DLPack and the CUDA array interface.

Errors raised here leave out their subject, as in "has an unsupported dtype", which `read_array` supplies.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tiledsl.diagnostics import Code, Error, error
from tiledsl.ir import dtypes
from tiledsl.runtime import dlpack, driver
from tiledsl.runtime.arrays import HOST, Array, reach, row_major_strides
from tiledsl.runtime.device_array import DeviceArray
from tiledsl.runtime.driver import PER_THREAD_STREAM
from tiledsl.targets import DEFAULT_ARCH

HOST_DEVICE = driver.Device("CPU", DEFAULT_ARCH, sm_count=2, ordinal=HOST)
"""The GPU that the emulator stands in for. It has few SMs, so a persistent block takes several tiles even in a test."""

_CUDA_INTERFACE_VERSION = 3

Layout = tuple[Sequence[int], Sequence[int]]
"""A shape and strides."""
Reader = Callable[[Any], Array]
_readers: dict[type, Reader] = {}
_torch_dtypes: dict[Any, dtypes.DType] = {}


def _unsupported(dtype: object) -> Error:
    return error(Code.DTYPE, f"has the unsupported dtype {dtype}", help=f"use {', '.join(dtypes.BY_NAME)}")


@functools.cache
def _element_type(dtype: np.dtype[Any]) -> dtypes.DType:
    """NumPy takes microseconds to spell a dtype's name."""
    if dtype.name not in dtypes.BY_NAME or not dtype.isnative:
        raise _unsupported(dtype)
    return dtypes.BY_NAME[dtype.name]


def _element_layout(dtype: np.dtype[Any], shape: tuple[int, ...], strides: Any) -> tuple[dtypes.DType, tuple[int, ...]]:
    """The dtype and the strides in elements, from NumPy's dtype and strides in bytes."""
    element = _element_type(dtype)
    if strides is None:
        return element, row_major_strides(shape)
    if any(size > 1 and stride % dtype.itemsize for size, stride in zip(shape, strides, strict=True)):
        raise error(Code.ARGUMENTS, f"has strides of {tuple(strides)} bytes, which are not whole elements of {dtype}")
    return element, tuple(stride // dtype.itemsize for stride in strides)


def _read_numpy(array: Any) -> Array:
    dtype, strides = _element_layout(array.dtype, array.shape, array.strides)
    return Array(array.ctypes.data, dtype, array.shape, strides, HOST, array.flags.writeable, array)


def reach_of(tensor: Any) -> int:
    """How many elements of its storage a tensor spans. torch has no negative strides."""
    return int(tensor.numel()) if tensor.is_contiguous() else reach(tensor.shape, tensor.stride())


def address_of(tensor: Any) -> int:
    """A tensor's address, if its storage holds all its elements. A view of freed storage still has a nonzero one."""
    try:
        address, held, span = tensor.data_ptr(), len(tensor.untyped_storage()), reach_of(tensor)
    except RuntimeError:
        raise _without_memory(tensor) from None
    size, offset = tensor.element_size(), tensor.storage_offset()
    if tensor.is_nested or (span and (address == offset * size or held < (offset + span) * size)):
        raise _without_memory(tensor)
    return int(address)


def _without_memory(tensor: Any) -> Error:
    torch = sys.modules["torch"]
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.").lstrip("_")
        return error(Code.ARGUMENTS, f"cannot be read as a strided array: it is a {kind} tensor")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor):
        message = "has no memory: it is wrapped by a `torch.func` transform, such as `vmap`, `grad` or `functionalize`"
        return error(Code.ARGUMENTS, message)
    return error(Code.ARGUMENTS, "has elements but no memory: its storage was freed or shrunk, or it has none")


def _read_torch(tensor: Any) -> Array:
    """Read directly: `__dlpack__` costs as much as a launch, and refuses tensors that require a gradient."""
    dtype = _torch_dtypes.get(tensor.dtype)
    if dtype is None:
        dtype = dtypes.BY_TORCH_NAME.get(str(tensor.dtype).removeprefix("torch."))
        if dtype is None:
            raise _unsupported(tensor.dtype)
        _torch_dtypes[tensor.dtype] = dtype
    if not (tensor.is_cuda or tensor.is_cpu):
        raise error(Code.DEVICE, f"is on the device `{tensor.device}`, which is neither the host nor a CUDA GPU")
    if tensor.is_neg():
        raise error(Code.ARGUMENTS, "is a lazily negated view", help="pass `tensor.resolve_neg()`")
    # Calling the class would add a Python frame for each tensor of each launch.
    fields = (address_of(tensor), dtype, tensor.shape, tensor.stride(), tensor.get_device(), True, tensor, None)
    return tuple.__new__(Array, fields)


def is_wrapper(value: object) -> bool:
    """Whether it stands for a tensor whose elements are elsewhere or nowhere, as a DTensor or a fake tensor does."""
    if is_tensor(value):
        return type(value).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__  # type: ignore[attr-defined]
    return isinstance(value, getattr(sys.modules.get("torch.fx"), "Proxy", ()))


def _refuse_wrapper(value: Any) -> Array:
    if not is_tensor(value):
        advice = "call an operation made by `kernel.torch_op`, or keep the call whole with `torch.fx.wrap`"
        raise error(Code.ARGUMENTS, "is a proxy of `torch.fx`, which has no memory", help=advice)
    message = f"is a {type(value).__name__}, which has no memory of its own: its class defines `__torch_dispatch__`"
    raise error(Code.ARGUMENTS, message, help="pass the plain tensor within it, such as a DTensor's `to_local()`")


def _read_own(array: DeviceArray) -> Array:
    return array._array


def _read_dlpack(producer: Any) -> Array:
    array = dlpack.read(producer)
    # JAX shares buffers between arrays, and does not tell DLPack that they are immutable.
    return array._replace(writable=False) if is_jax(producer) else array


def is_jax(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in ("jax", "jaxlib")


def is_jax_tracer(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ()))


def is_jax_ref(value: object) -> bool:
    """Whether it is one of JAX's mutable arrays, or a tracer of one."""
    return isinstance(value, getattr(sys.modules.get("jax"), "Ref", ()))


def has_jax_refs(values: tuple[Any, ...]) -> bool:
    """A value whose type has a reader is no ref, unless it is a tracer."""
    if "jax" in sys.modules:
        for value in values:
            is_unknown = _readers.get(type(value), _refuse_jax_tracer) is _refuse_jax_tracer
            if is_unknown and (has_jax_refs(value) if isinstance(value, tuple) else is_jax_ref(value)):
                return True
    return False


def _refuse_jax_tracer(value: Any) -> Array:
    advice = "call a function made by `kernel.jax_op`, or pass what the kernel writes as `jax.new_ref` arrays"
    raise error(Code.ARGUMENTS, "is a JAX tracer, which has no memory", help=advice)


def is_cupy(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _cupy_default_stream() -> int:
    """What handle 0 means to CuPy, which may have been told to use the per-thread default stream."""
    return int(sys.modules["cupy_backends.cuda.stream"].get_default_stream_ptr())


def _read_cupy(array: Any) -> Array:
    dtype, strides = _element_layout(array.dtype, array.shape, array.strides)
    with array.device as gpu:
        stream = sys.modules["cupy"].cuda.get_current_stream().ptr or _cupy_default_stream()
        return Array(array.data.ptr, dtype, array.shape, strides, gpu.id, True, array, stream)


def _read_cuda_interface(producer: Any) -> Array:
    interface = producer.__cuda_array_interface__
    if (version := interface.get("version", 0)) > _CUDA_INTERFACE_VERSION:
        raise error(Code.ARGUMENTS, f"uses version {version} of the CUDA array interface, which is not supported")
    if interface.get("mask") is not None:
        raise error(Code.ARGUMENTS, "is a masked array")
    (address, read_only), shape = interface["data"], tuple(interface["shape"])
    dtype, strides = _element_layout(np.dtype(interface["typestr"]), shape, interface.get("strides"))
    ordinal = driver.ordinal_of(address) if address else 0
    return Array(address, dtype, shape, strides, ordinal, not read_only, producer, interface.get("stream"))


def is_tensor(value: object) -> bool:
    """If torch has not been imported, nothing can be a tensor."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def reader_for(value: object) -> Reader | None:
    """How to read `value`, if it is an array."""
    kind = type(value)
    if kind in _readers:
        return _readers[kind]
    if isinstance(value, np.ndarray):
        reader: Reader = _read_numpy
    elif isinstance(value, DeviceArray):
        reader = _read_own
    elif is_wrapper(value):
        reader = _refuse_wrapper
    elif is_tensor(value):
        reader = _read_torch
    elif is_cupy(value):
        reader = _read_cupy
    elif is_jax_tracer(value) or is_jax_ref(value):
        reader = _refuse_jax_tracer
    elif hasattr(kind, "__dlpack__"):
        reader = _read_dlpack
    else:
        return _read_cuda_interface if hasattr(value, "__cuda_array_interface__") else None
    _readers[kind] = reader
    return reader


def read_array(value: object, name: str) -> Array | None:
    """The array that the argument `name` is, or None if it is something else."""
    reader = _readers.get(type(value)) or reader_for(value)
    try:
        return reader(value) if reader else None
    except Error as fault:
        nameless = (Code.ARGUMENTS, Code.DTYPE, Code.DEVICE)
        named = (replace(d, message=f"`{name}` {d.message}") if d.code in nameless else d for d in fault.diagnostics)
        raise Error(named) from None
    except (BufferError, RuntimeError, TypeError, KeyError, ValueError) as fault:
        raise error(Code.ARGUMENTS, f"`{name}` cannot be read as a strided array: {fault}") from None


def torch_stream_getter() -> Callable[[int], int]:
    """A function from a GPU's ordinal to torch's current stream there. The public one is slower than a launch."""
    torch = sys.modules["torch"]
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return raw or (lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream)


def allocator_on(device: Any) -> Callable[[], Callable[..., Any]]:
    """Gives, for the calling thread, a function from a shape, strides and a dtype to an empty tensor on `device`.

    The one that torch's own compiled code uses is three times quicker, but private, and serves only the current GPU.
    """
    torch = sys.modules["torch"]

    def public(shape: Sequence[int], strides: Sequence[int], dtype: Any) -> Any:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    try:
        quick = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
        ordinal, current = device.index, torch._C._cuda_getDevice if device.type == "cuda" else lambda: None
    except AttributeError:
        return lambda: public
    return lambda: quick if current() == ordinal else public


def layout_guard(tensors: Sequence[Any], layouts: Sequence[Layout] | None = None) -> Callable[..., bool] | None:
    """A test that its arguments are distinct tensors with the types, devices, dtypes, shapes and strides of these.

    It is the one that guards torch's own compiled code, and is six times quicker than asking each tensor. Being private
    it may vanish, and then there is none. Never give it a nested tensor, on which it aborts the process.
    With `layouts`, it leaves out the sizes and strides that are symbolic there.
    """
    torch = sys.modules["torch"]
    if not all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in tensors):
        return None
    layouts = layouts or [(tensor.shape, tensor.stride()) for tensor in tensors]
    sizes, strides = ([[n if type(n) is int else None for n in each[part]] for each in layouts] for part in (0, 1))
    try:
        check = torch._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        ).check
        return check if check(*tensors) else None
    except (AttributeError, TypeError):
        return None


def stream_handle(stream: Any) -> int | None:
    """The driver's handle for a stream of torch, CuPy, cuda.core or cuda.bindings, or None if it is not a stream."""
    if type(stream).__name__ in ("CUstream", "cudaStream_t"):
        is_per_thread = int(os.environ.get("CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM", "0"))
        return int(stream) or (PER_THREAD_STREAM if is_per_thread else 0)
    if type(stream).__module__ == "cupy.cuda.stream" and hasattr(stream, "ptr"):
        return int(stream.ptr) or _cupy_default_stream()
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    return handle if type(handle) is int and 0 <= handle < 1 << 64 else None


def device(array: object) -> driver.Device:
    """The GPU that holds `array`. For a host array it is the GPU that the emulator stands in for."""
    return device_for(array, None)


def device_for(array: object, stream: int | None) -> driver.Device:
    """With the SMs that are available to `stream`, or else to the stream that a launch on `array` would take."""
    found = read_array(array, "array")
    if found is None:
        raise error(Code.ARGUMENTS, f"`tile.device` takes an array, found {type(array).__name__}")
    if found.device == HOST:
        return HOST_DEVICE
    if stream is None:
        stream = torch_stream_getter()(found.device) if is_tensor(array) else found.stream or 0
    return driver.gpu(found.device).device_for(stream)
