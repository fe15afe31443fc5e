"""Refusing an operation's wrong arguments by name. `operation` points these errors at the caller's line."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Collection, Sequence
from typing import Any, cast

import numpy as np

from tiledsl.diagnostics import Code, error
from tiledsl.integrations.arrays import Tensor, find_dtype
from tiledsl.integrations.symbolic_tensors import SymbolicTensor
from tiledsl.ir.dtypes import (
    BY_NAME,
    DType,
    bfloat16,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int32,
    int64,
)
from tiledsl.runtime.device_array import DeviceArray
from tiledsl.runtime.interop import is_jax, is_tensor, reader_for
from tiledsl.symint import SymInt

FLOATS = (float16, bfloat16, float32, float64)
HALVES = (float16, bfloat16)
FP8 = (float8_e4m3fn, float8_e5m2)
INDICES = (int32, int64)

argument_error = functools.partial(error, Code.ARGUMENTS)
shape_error = functools.partial(error, Code.SHAPE)
mutation_error = functools.partial(error, Code.MUTATION)
version_error = functools.partial(error, Code.FORMAT_VERSION)

_MAX_PASSED = 4096
_passed: dict[object, tuple[DType, object]] = {}


def _listed(items: Collection[object]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} or {last}" if others else last


def _home(x: Tensor) -> tuple[str, object]:
    if is_tensor(x):
        return "a torch tensor", x.device
    if is_jax(x) or isinstance(x, SymbolicTensor):
        return "an array", "the traced device"
    if isinstance(x, DeviceArray):
        return "an array", f"cuda:{x._array.device}"
    return ("an array", "cpu") if isinstance(x, np.ndarray) else ("a CuPy array", f"cuda:{x.device.id}")


def _fits(sizes: Sequence[int], shape: Sequence[int | str]) -> bool:
    pairs = zip(shape, sizes, strict=True)
    return len(shape) == len(sizes) and all(isinstance(wanted, str) or wanted == size for wanted, size in pairs)


def check_array(
    name: str,
    x: Any,
    dtype: DType | Collection[DType] | None = None,
    shape: Sequence[int | str] | None = None,
    beside: Tensor | None = None,
    min_ndim: int = 0,
) -> DType:
    """Gives the dtype. A string in `shape` stands for any size, and `beside` is the array that fixed the device."""
    try:
        home = beside is None or (type(beside), beside.device)
        signature = (
            type(x),
            x.dtype,
            len(x.shape) if shape is None else x.shape,
            x.device,
            id(dtype),
            shape,
            home,
            min_ndim,
        )
        return _passed[signature][0]
    except KeyError:
        pass
    except (AttributeError, TypeError, RuntimeError):
        return _check_array(name, x, dtype, shape, beside, min_ndim)
    found = _check_array(name, x, dtype, shape, beside, min_ndim)
    if not is_tensor(x):
        return found
    if len(_passed) >= _MAX_PASSED:
        _passed.clear()
    # Holding `dtype` keeps its id from being reused.
    _passed[signature] = found, dtype
    return found


def _check_array(name: str, x: Any, dtype: Any, shape: Any, beside: Tensor, min_ndim: int) -> DType:
    if not (isinstance(x, SymbolicTensor) or is_jax(x) or reader_for(x)):
        raise argument_error(f"`{name}` must be an array, found {type(x).__name__}")
    found = find_dtype(x.dtype)
    allowed = (dtype,) if isinstance(dtype, DType) else dtype or BY_NAME.values()
    if found is None or found not in allowed:
        raise error(Code.DTYPE, f"`{name}` must be {_listed(allowed)}, found {found or x.dtype}")
    sizes = x.shape
    if len(sizes) < min_ndim:
        axes = "1 axis" if min_ndim == 1 else f"{min_ndim} axes"
        raise shape_error(f"`{name}` must have at least {axes}, found shape {tuple(sizes)}")
    if shape is not None and sizes != shape and not _fits(sizes, shape):
        wanted = str(tuple(shape)).replace("'", "")
        raise shape_error(f"`{name}` must have shape {wanted}, found {tuple(sizes)}")
    if beside is not None and _home(x) != _home(beside):
        message = "`{}` must be {} on {}, like the arguments before it, found {} on {}"
        raise error(Code.DEVICE, message.format(name, *_home(beside), *_home(x)))
    return found


def check_broadcast(name: str, x: Tensor, shape: tuple[int, ...]) -> None:
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    if len(x.shape) > len(shape) or any(size != wanted and size != 1 for size, wanted in pairs):
        raise shape_error(f"`{name}` must broadcast to shape {shape}, found {tuple(x.shape)}")


def check_integer(name: str, value: Any) -> int:
    """A symbolic integer stays symbolic."""
    if type(value) in (int, SymInt) or isinstance(value, getattr(sys.modules.get("torch"), "SymInt", ())):
        return cast(int, value)
    if isinstance(value, bool) or not hasattr(value, "__index__") or getattr(value, "shape", ()) != ():
        raise argument_error(f"`{name}` must be an integer, found {type(value).__name__}")
    return operator.index(value)


def is_negative(number: int) -> bool:
    """A symbolic integer of torch's may come from an array's elements, and then cannot be compared."""
    return type(number) in (int, SymInt) and bool(number < 0)


def check_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise argument_error(f"`{name}` must be a number, found {type(value).__name__}")
    return float(value)


def check_axis(name: str, axis: Any, ndim: int) -> int:
    """Gives the axis counted from the front."""
    number = check_integer(name, axis)
    if not -ndim <= number < ndim:
        raise shape_error(f"`{name}` must be from {-ndim} to {ndim - 1}, found {number}")
    return number % ndim


def check_choice(name: str, value: Any, choices: Collection[object]) -> None:
    for choice in choices:
        if type(value) is type(choice) and value == choice:
            return
    raise argument_error(f"`{name}` must be {_listed([repr(c) for c in choices])}, found {value!r}")


def check_dtype(name: str, dtype: Any, allowed: Collection[DType]) -> DType:
    """Gives the `DType` for a dtype that the caller named in any library's way."""
    found = find_dtype(dtype) if dtype.__hash__ else None
    if found is None or found not in allowed:
        raise error(Code.DTYPE, f"`{name}` must be {_listed(allowed)}, found {found or dtype}")
    return found
