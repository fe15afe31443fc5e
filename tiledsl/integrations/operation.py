"""What every public operation does on its way in and out."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from tiledsl.diagnostics import Code, Error, error
from tiledsl.jit.call_site import at_call_site
from tiledsl.runtime.arrays import HOST
from tiledsl.runtime.device_array import DeviceArray
from tiledsl.runtime.interop import is_cupy, is_jax, is_tensor, is_wrapper, read_array, reader_for
from tiledsl.runtime.torch_state import FORWARD_AD, refuse_tangent, refuse_tracers, tensors_in

P = ParamSpec("P")
R = TypeVar("R")

_plain: set[type] = {int, float, bool, str, type(None)}
"""The types that an operation takes as they are."""


def _first_foreign(values: Iterable[object]) -> Any:
    """The first array, also within tuples, that must be adopted."""
    for value in values:
        if type(value) in _plain:
            continue
        if isinstance(value, tuple):
            if (found := _first_foreign(value)) is not None:
                return found
        elif (
            isinstance(value, np.ndarray | DeviceArray)
            or is_cupy(value)
            or (is_tensor(value) and not is_wrapper(value))
        ):
            _plain.add(type(value))
        elif reader_for(value):
            return value
    return None


def _each(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_each(change, item) for item in value)
    return change(value)


def _adopted(name: str, value: object) -> object:
    if _first_foreign([value]) is None:
        return value
    if isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise error(Code.ARGUMENTS, f"`{name}` is a JAX tracer, which has no memory", help="call outside `jax.jit`")
    array = read_array(value, name)
    assert array
    return array.as_numpy() if array.device == HOST else DeviceArray(array)


def _call_foreign(function: Callable[..., Any], first: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """JAX's arrays cannot be written, so results are made as our own and then handed over."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    for name, value in bound.arguments.items():
        bound.arguments[name] = _each(functools.partial(_adopted, name), value)
    result = function(*bound.args, **bound.kwargs)
    if not is_jax(first):
        return result
    jax = sys.modules["jax"]

    def handed_over(x: Any) -> Any:
        if isinstance(x, DeviceArray):
            return jax.numpy.from_dlpack(x)
        return jax.device_put(x, first.device) if isinstance(x, np.ndarray) else x

    return _each(handed_over, result)


def _named_arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return inspect.signature(function).bind(*args, **kwargs).arguments


def _find_cause(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Error | None:
    """The tracer or the unreadable tensor behind a failure. Looking beforehand would slow every warm call."""
    try:
        refuse_tracers(f"ops.{function.__name__}", (args, *kwargs.values()))
        with contextlib.suppress(TypeError):
            for name, value in _named_arguments(function, args, kwargs).items():
                for tensor in tensors_in([value]):
                    read_array(tensor, name)
    except Error as cause:
        return cause
    return None


def operation(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function a public operation: it takes every kind of array, and its errors name the caller's line."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            if FORWARD_AD in sys.modules and sys.modules[FORWARD_AD]._current_level >= 0:
                for name, value in _named_arguments(function, args, kwargs).items():
                    _each(functools.partial(refuse_tangent, name), value)
            if (foreign := _first_foreign((*args, *kwargs.values()) if kwargs else args)) is None:
                return function(*args, **kwargs)
            return _call_foreign(function, foreign, args, kwargs)
        except Exception as fault:
            cause = _find_cause(function, args, kwargs)
            # An operation words its own demands on dtypes and devices better.
            if cause and (cause.diagnostics[0].code == Code.ARGUMENTS or not isinstance(fault, Error)):
                raise cause from None
            raise

    untraced: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        if not untraced and (dynamo := sys.modules.get("torch._dynamo")):
            # `torch.compile` cannot trace a launch, so it ends its graph here and starts another afterwards. All
            # operations share this function's code, which it would otherwise compile again for each.
            dynamo.eval_frame.skip_code(public.__code__)  # type: ignore[attr-defined]
            torch = sys.modules["torch"]
            callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", object)
            untraced[:] = dynamo.disable(call), torch.compiler.is_dynamo_compiling, callback
        try:
            if untraced:
                disabled, is_tracing, callback = untraced
                # The wrapper takes a microsecond, and matters only while dynamo traces or watches for frames.
                if is_tracing() or callback() is not None:
                    return disabled(*args, **kwargs)
            return call(*args, **kwargs)
        except Error as fault:
            # Further in, the nearest frame that is not ours would be that of torch's wrapper.
            raise at_call_site(fault) from fault.__cause__

    return cast(Callable[P, R], public)
