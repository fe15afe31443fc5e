"""What every public operation does on its way in and out."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from tiledsl.diagnostics import Code, Error
from tiledsl.integrations import arrays
from tiledsl.integrations.checks import argument_error, check_array, check_integer
from tiledsl.integrations.primitive import map_leaves, take_arrays
from tiledsl.integrations.shortcuts import Call, with_warm_launchers
from tiledsl.integrations.symbolic_tensors import SymbolicTensor
from tiledsl.jit.call_site import at_call_site, errors_at_call_site
from tiledsl.jit.dynamo import holds_tensor
from tiledsl.jit.torch_op.constants import never_trace
from tiledsl.runtime.arrays import HOST
from tiledsl.runtime.device_array import DeviceArray
from tiledsl.runtime.interop import is_cupy, is_jax, is_jax_tracer, is_tensor, is_wrapper, read_array, reader_for
from tiledsl.runtime.torch_state import FORWARD_AD, is_traced, is_transformed, refuse_tangent, tensors_in

P = ParamSpec("P")
R = TypeVar("R")
Define = Callable[[Callable[..., Any]], Call]

_plain: set[type] = {int, float, bool, str, type(None), SymbolicTensor}
"""The types that an operation takes as they are."""


def _first_foreign(values: Iterable[object]) -> Any:
    """The first array, also within tuples, that must be adopted."""
    for value in values:
        if type(value) in _plain:
            continue
        if isinstance(value, tuple):
            if (found := _first_foreign(value)) is not None:
                return found
        elif isinstance(value, np.ndarray | DeviceArray) or is_cupy(value) or is_tensor(value):
            _plain.add(type(value))
        elif is_jax(value) or reader_for(value):
            return value
    return None


def _adopted(name: str, value: object) -> object:
    if _first_foreign([value]) is None:
        return value
    array = read_array(value, name)
    assert array
    return array.as_numpy() if array.device == HOST else DeviceArray(array)


def _as_jax(value: object) -> object:
    return sys.modules["jax"].numpy.asarray(value) if isinstance(value, np.ndarray) else value


def _needs_xla(value: Any) -> bool:
    return is_jax_tracer(value) or (is_jax(value) and len(value.sharding.device_set) > 1)


def _call_foreign(function: Callable[..., Any], first: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """JAX's arrays cannot be written, so outside its transforms results are made as our own and then handed over."""
    if take_arrays((*args, *kwargs.values()), _needs_xla)[1]:
        as_jax = functools.partial(map_leaves, _as_jax)
        return function(*as_jax(args), **{name: as_jax(value) for name, value in kwargs.items()})
    bound = inspect.signature(function).bind(*args, **kwargs)
    for name, value in bound.arguments.items():
        bound.arguments[name] = map_leaves(functools.partial(_adopted, name), value)
    result = function(*bound.args, **bound.kwargs)
    if not is_jax(first):
        return result
    jax = sys.modules["jax"]

    def handed_over(x: Any) -> Any:
        if isinstance(x, DeviceArray):
            return jax.numpy.from_dlpack(x)
        return jax.device_put(x, first.device) if isinstance(x, np.ndarray) else x

    return map_leaves(handed_over, result)


def with_any_arrays(function: Callable[..., Any], given: Sequence[Any]) -> Any:
    """Call a function of `Differentiable`s with arrays of any kind."""
    if (foreign := _first_foreign(given)) is None or is_wrapper(foreign):
        return function(*given)
    return _call_foreign(function, foreign, tuple(given), {})


@errors_at_call_site
def empty(like: Any, shape: Sequence[int] | None = None, dtype: Any = None) -> Any:
    """An unwritten row-major array of the kind and on the device of `like`, whose shape and dtype are the defaults."""
    check_array("like", like)
    found = dtype and arrays.find_dtype(dtype)
    if dtype is not None and not found:
        raise argument_error(f"`dtype` must be a dtype such as `tile.float32`, found {dtype!r}")
    if shape is not None and not (
        isinstance(shape, tuple | list) and all(check_integer("a size", n) >= 0 for n in shape)
    ):
        raise argument_error(f"`shape` must be a tuple of sizes, found {shape!r}")
    return arrays.empty(like if is_jax(like) else _adopted("like", like), shape, found)


def _named_arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return inspect.signature(function).bind(*args, **kwargs).arguments


def _find_cause(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Error | None:
    """The unreadable tensor behind a failure. Looking beforehand would slow every warm call."""
    try:
        with contextlib.suppress(TypeError):
            for name, value in _named_arguments(function, args, kwargs).items():
                for tensor in tensors_in([value]):
                    if not (is_wrapper(tensor) or is_transformed() or tensor.is_meta):
                        read_array(tensor, name)
    except Error as cause:
        return cause
    return None


_is_compiling: Callable[[], bool] = bool
"""Dynamo's test, once torch is imported."""
_unregistered: list[Callable[[Define], None]] = []


def register_operations(define: Define) -> None:
    """Call it once torch is imported."""
    global _is_compiling
    _is_compiling = sys.modules["torch"].compiler.is_dynamo_compiling
    while _unregistered:
        _unregistered.pop()(define)


def operation(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function a public operation: it takes every kind of array, and its errors name the caller's line.

    It may only check its arguments, take views and call `Differentiable`s, since it also runs on symbolic arrays.
    Its annotations are the schema of its torch op.
    """
    first, composite = next(iter(inspect.signature(function).parameters)), cast(Call, None)

    def general(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if FORWARD_AD in sys.modules and sys.modules[FORWARD_AD]._current_level >= 0:
            for name, value in _named_arguments(function, args, kwargs).items():
                map_leaves(functools.partial(refuse_tangent, name), value)
        if (foreign := _first_foreign((*args, *kwargs.values()) if kwargs else args)) is not None:
            return composite(args, kwargs) if is_wrapper(foreign) else _call_foreign(function, foreign, args, kwargs)
        if is_traced() and take_arrays((*args, *kwargs.values()), is_tensor)[1]:
            return composite(args, kwargs)
        return function(*args, **kwargs)

    call: Call = general

    def eager(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return call(args, kwargs)
        except Exception as fault:
            cause = _find_cause(function, args, kwargs)
            # An operation words its own demands on dtypes and devices better.
            if cause and (cause.diagnostics[0].code == Code.ARGUMENTS or not isinstance(fault, Error)):
                raise at_call_site(cause) from None
            if isinstance(fault, Error):
                raise at_call_site(fault) from fault.__cause__
            raise

    eager._torchdynamo_disable = True  # type: ignore[attr-defined]

    def public(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling() and holds_tensor(args[0] if args else kwargs.get(first)):
            return composite(args, kwargs)
        return eager(args, kwargs)

    def register(define: Define) -> None:
        nonlocal composite, call
        composite, call = define(function), with_warm_launchers(general)
        never_trace(eager)

    _unregistered.append(register)
    # Dynamo counts recompilations by code object.
    public.__code__ = public.__code__.replace(co_name=function.__name__)
    return cast(Callable[P, R], functools.wraps(function)(public))


def in_place(function: Callable[P, None]) -> Callable[P, None]:
    """Make a function that writes its arguments public. It has no gradient, and Dynamo breaks the graph around it."""

    @functools.wraps(function)
    @errors_at_call_site
    def public(*args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(function).bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            items = value if isinstance(value, tuple | list) else [value]
            if any(map(is_jax, items)):
                raise argument_error(f"`{name}` must not hold JAX's arrays, which cannot be written")
            adopted = [_adopted(name, each) for each in items]
            bound.arguments[name] = adopted if items is value else adopted[0]
        function(*bound.args, **bound.kwargs)

    public._torchdynamo_disable = True  # type: ignore[attr-defined]
    return cast(Callable[P, None], public)
