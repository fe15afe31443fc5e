"""Allocating and viewing arrays of whichever kind the caller has. Nothing here does arithmetic.

Inside an operation, an array is a torch tensor, a NumPy or CuPy array, or a `DeviceArray`. `operation` turns any other
kind into one of these. While a warm launcher is written, it is a `SymbolicTensor`. Where a framework only asks for
shapes, it may be a fake tensor or a JAX tracer.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

import tiledsl as tile
from tiledsl.integrations.launching import launch
from tiledsl.integrations.symbolic_tensors import SymbolicTensor
from tiledsl.ir.dtypes import BY_NAME, BY_TORCH_NAME, DType
from tiledsl.runtime.arrays import HOST, Array, facts_along, row_major_strides
from tiledsl.runtime.device_array import DeviceArray, allocate_beside
from tiledsl.runtime.interop import address_of, is_jax, is_jax_tracer, is_tensor, is_wrapper, read_array
from tiledsl.runtime.torch_state import is_transformed
from tiledsl.semantics import numpy_dtype
from tiledsl.targets import VECTOR_BYTES

Tensor = Any
"""An array of any kind."""

_dtypes: dict[object, DType | None] = {}
_TORCH_NAMES = {name: name.rstrip("_") for name in BY_NAME}


def find_dtype(dtype: Any) -> DType | None:
    """The `DType` for a dtype of any library, or for its name."""
    if isinstance(dtype, DType):
        return dtype
    if dtype not in _dtypes:
        name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
        _dtypes[dtype] = BY_TORCH_NAME.get(name)
    return _dtypes[dtype]


def dtype_of(x: Tensor) -> DType:
    found = find_dtype(x.dtype)
    assert found, "an operation checks its arguments first"
    return found


def _is_torch(x: Tensor) -> bool:
    return is_tensor(x) or isinstance(x, SymbolicTensor)


def is_abstract(x: Tensor) -> bool:
    """Whether JAX is tracing it."""
    return is_jax_tracer(x)


def empty(like: Tensor, shape: Sequence[int] | None = None, dtype: DType | None = None) -> Tensor:
    """A row-major array of the kind and on the device of `like`, whose shape and dtype are the defaults."""
    shape = tuple(like.shape if shape is None else shape)
    if _is_torch(like):
        return like.new_empty(shape, dtype=dtype and getattr(sys.modules["torch"], _TORCH_NAMES[dtype.name]))
    dtype = dtype or dtype_of(like)
    if isinstance(like, np.ndarray):
        return np.empty(shape, numpy_dtype(dtype))
    if isinstance(like, DeviceArray):
        return allocate_beside(like._array, shape, dtype)
    if is_jax(like):
        jax = sys.modules["jax"]  # It makes do with 32 bits unless it is told otherwise.
        return jax.numpy.empty(shape, jax.dtypes.canonicalize_dtype(numpy_dtype(dtype)))
    with like.device:
        return sys.modules["cupy"].empty(shape, numpy_dtype(dtype))


@tile.kernel
def fill_zeros(out: tile.Array, B: tile.Const[int] = 4096) -> None:
    for n in tile.grid(tile.tiles(out.shape[0], B)):
        out[n] = tile.zeros(B, out.dtype)


def empty_swapped(like: Tensor, shape: Sequence[int], first: int = -2, second: int = -1) -> Tensor:
    """As `empty_permuted`, with these two axes swapped."""
    order = list(range(len(shape)))
    order[first], order[second] = order[second], order[first]
    return empty_permuted(like, shape, *order)


def permuted(x: Tensor, *axes: int) -> Tensor:
    """`x.transpose(axes)`, as NumPy has it."""
    order = list(range(len(axes)))
    for place, axis in enumerate(axes):
        if (other := order.index(axis)) != place:
            x, order[place], order[other] = swapaxes(x, place, other), axis, order[place]
    return x


def empty_permuted(like: Tensor, shape: Sequence[int], *order: int) -> Tensor:
    """As `empty`, with its axes in this order in memory. It is no view, so torch lets it be changed in place."""
    view = permuted(empty(like, [shape[axis] for axis in order]), *map(order.index, range(len(order))))
    return view.detach() if is_tensor(view) else view


def clear(out: Tensor) -> Tensor:
    """Of a row-major array."""
    launch(fill_zeros, reshape(out, math.prod(out.shape)))
    return out


def zeros(like: Tensor, shape: Sequence[int] | None = None, dtype: DType | None = None) -> Tensor:
    return clear(empty(like, shape, dtype))


@tile.kernel
def flatten_copy(x: tile.Array, out: tile.Array, B: tile.Const[int] = 1024) -> None:
    for n in tile.grid(tile.tiles(out.shape[0], B)):
        out[n] = tile.gather(x, _unravel(n.index, x.shape))


def _unravel(index: Any, shape: Sequence[Any]) -> tuple[Any, ...]:
    return (*_unravel(index // shape[-1], shape[:-1]), index % shape[-1]) if len(shape) > 1 else (index,)


def strides_of(x: Tensor) -> tuple[int, ...]:
    """In elements."""
    if _is_torch(x):
        return tuple(x.stride())
    if is_jax(x):
        return row_major_strides(x.shape)
    return x._array.strides if isinstance(x, DeviceArray) else tuple(stride // x.itemsize for stride in x.strides)


def layout_of(x: Tensor) -> Array:
    """With an address that is only aligned as its own is."""
    if isinstance(x, SymbolicTensor):
        return Array(x.low_address, dtype_of(x), x.shape, x.strides, HOST)
    array = read_array(x, "x")
    assert array, "an operation checks its arguments first"
    return Array(array.address % VECTOR_BYTES, array.dtype, array.shape, array.strides, HOST)


@functools.lru_cache(4096)
def _fits_tma(layout: Array, axis: int) -> bool:
    return layout.is_empty or facts_along(layout, len(layout.shape) + axis).mappable


def has_aligned_rows(x: Tensor, axis: int = -1) -> bool:
    """Whether `x` is contiguous along `axis` and aligned along the others, as TMA requires."""
    # Hashing symbolic sizes would specialize them.
    return (_fits_tma.__wrapped__ if isinstance(x, SymbolicTensor) else _fits_tma)(layout_of(x), axis)


def reshape(x: Tensor, *shape: int) -> Tensor:
    """A view where the strides allow one, as they do for every result of `empty`, and otherwise a copy."""
    if x.shape == shape:
        return x
    if not isinstance(x, DeviceArray):
        if is_tensor(x) and not (is_wrapper(x) or is_transformed() or x.is_meta or x.is_contiguous()):
            address_of(x)  # torch's copy would read freed storage.
        return x.reshape(shape)
    with contextlib.suppress(ValueError):
        return x._viewed(lambda layout: layout.reshape(shape, copy=False))
    flat = empty(x, (math.prod(x.shape),))
    launch(flatten_copy, x, flat)
    return reshape(flat, *shape)


def as_rows(x: Tensor, trailing: int = 1) -> Tensor:
    """`x` as a matrix, each of whose rows holds the last `trailing` axes."""
    split = len(x.shape) - trailing
    return reshape(x, math.prod(x.shape[:split]), math.prod(x.shape[split:]))


def detached(x: Tensor) -> Tensor:
    """For an argument of a function that is constant almost everywhere, so that its results need no gradient."""
    if is_jax(x):
        return sys.modules["jax"].lax.stop_gradient(x)
    return x.detach() if is_tensor(x) and (x.requires_grad or is_transformed()) else x


def swapaxes(x: Tensor, first: int = -2, second: int = -1) -> Tensor:
    if isinstance(x, DeviceArray):
        return x._viewed(lambda layout: layout.swapaxes(first, second))
    return x.swapaxes(first, second)


def sliced(x: Tensor, *index: int | slice | None) -> Tensor:
    """`x[index]`, which is always a view."""
    return x[(*index, ...)]


def broadcast_to(x: Tensor, *shape: int) -> Tensor:
    if x.shape == shape:
        return x
    if isinstance(x, DeviceArray):
        return x._viewed(lambda layout: np.broadcast_to(layout, shape))
    if is_jax(x):
        return sys.modules["jax"].numpy.broadcast_to(x, shape)
    return x.expand(shape) if _is_torch(x) else np.broadcast_to(x, shape)
