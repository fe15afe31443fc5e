"""The JAX primitive that calls a Python function on XLA's buffers, and its rules."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.extend
import numpy as np
from jax.interpreters import ad, batching, mlir

from tiledsl.diagnostics import Code, error
from tiledsl.ir import dtypes
from tiledsl.jit.jax_op import registry
from tiledsl.jit.jax_op.handler import Handler, run_on_gpu, run_on_host

TARGET = "tiledsl_call"
Result = tuple[tuple[int, ...], np.dtype[Any]]

_call = jax.extend.core.Primitive(TARGET)
_call.multiple_results = True
_platforms: set[str] = set()
"""Those for which this process has lowered a call."""


def ffi_call(
    function: registry.Function, results: Sequence[Any], *arrays: Any, aliases: Mapping[int, int] | None = None
) -> tuple[Any, ...]:
    """New arrays with the shapes and dtypes of `results`, which `function(inputs, outputs)` fills when XLA runs it.

    It gets two lists of row-major arrays: `DeviceArray`s on XLA's stream, or NumPy arrays on the CPU. Inputs are
    read-only, outputs are not initialized, and none may be kept. `aliases` maps the number of an input to that of an
    output which starts with its elements. `function` must be pure, since XLA may drop, merge or repeat calls, and
    hashable. Outside `jax.jit`, each function that is not equal to an earlier one costs a compile.
    """
    arrays = tuple(map(jax.numpy.asarray, arrays))
    for number, array in enumerate(arrays):
        element_type(array.dtype, f"input {number}")
    wanted = tuple(result_type(result, f"result {number}") for number, result in enumerate(results))
    pairs = tuple(sorted((aliases or {}).items()))
    for given, result in pairs:
        is_listed = 0 <= given < len(arrays) and 0 <= result < len(wanted)
        is_single = [other for _, other in pairs].count(result) == 1
        if not (is_listed and is_single and (arrays[given].shape, arrays[given].dtype) == wanted[result]):
            raise error(Code.ARGUMENTS, f"input {given} cannot be an alias of result {result}")
    return tuple(_call.bind(*arrays, function=function, results=wanted, aliases=pairs)) if wanted else ()


def element_type(dtype: Any, subject: str) -> dtypes.DType:
    if not (found := dtypes.BY_NAME.get(str(dtype))):
        message = f"{subject} has the unsupported dtype {dtype}"
        raise error(Code.DTYPE, message, help=f"use {', '.join(dtypes.BY_NAME)}")
    return found


def static_shape(shape: Sequence[Any], subject: str) -> tuple[int, ...]:
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
        raise error(Code.SHAPE, f"{subject} must have sizes that are integers from 0, found {tuple(shape)}")
    return tuple(map(operator.index, shape))


def result_type(like: Any, subject: str) -> Result:
    if not (hasattr(like, "shape") and hasattr(like, "dtype")):
        message = f"{subject} needs a shape and a dtype, found {type(like).__name__}"
        raise error(Code.ARGUMENTS, message, help="give an array or a `jax.ShapeDtypeStruct`")
    element_type(like.dtype, subject)
    if jax.dtypes.canonicalize_dtype(like.dtype) != like.dtype:
        raise error(Code.DTYPE, f"{subject} is {like.dtype}, which JAX has turned off", help="set `jax_enable_x64`")
    return static_shape(like.shape, subject), np.dtype(like.dtype)


def _abstract(*inputs: Any, results: Sequence[Result], **_: object) -> list[Any]:
    """Under `shard_map`, a result varies along each axis of the mesh along which some input does."""
    varying = frozenset().union(*(each.manual_axis_type.varying for each in inputs))
    mesh = next((each.sharding.mesh for each in inputs if not each.sharding.mesh.empty), None)
    sharding = jax.NamedSharding(mesh or jax.sharding.get_abstract_mesh(), jax.P())
    manual = jax.sharding.ManualAxisType(varying=varying)
    return [jax.core.ShapedArray(*result, sharding=sharding, manual_axis_type=manual) for result in results]


@functools.lru_cache(1024)
def _jitted(**parameters: Any) -> Any:
    return jax.jit(functools.partial(_call.bind, **parameters))


def _eagerly(*arrays: Any, **parameters: Any) -> Any:
    with jax.disable_jit(False):
        return _jitted(**parameters)(*arrays)


def _lower(
    context: Any, *operands: Any, function: registry.Function, results: object, aliases: Sequence[tuple[int, int]]
) -> Any:
    _platforms.update(context.module_context.platforms)
    context.module_context.add_keepalive(registration := registry.Registration(function))
    return jax.ffi.ffi_lowering(TARGET, operand_output_aliases=dict(aliases))(context, *operands, key=registration.key)


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], **parameters: Any) -> tuple[Any, list[int]]:
    def call_one(slices: Mapping[int, Any]) -> Any:
        return _call.bind(*(slices.get(number, array) for number, array in enumerate(arrays)), **parameters)

    mapped = {n: jax.numpy.moveaxis(arrays[n], axis, 0) for n, axis in enumerate(axes) if axis is not None}
    results = jax.lax.map(call_one, mapped)
    return results, [0] * len(results)


def _refuse_derivative(*_: object, function: registry.Function, **__: object) -> NoReturn:
    advice = "give it one with `jax.custom_vjp`, or pass its arguments through `jax.lax.stop_gradient`"
    raise error(Code.ARGUMENTS, f"`{registry.name_of(function)}` has no derivative", help=advice)


def _drain() -> None:
    """At exit JAX joins XLA's threads while it holds the GIL, so a handler that has yet to finish would deadlock.

    Each device has a queue, and so have the programs that span several. One more call in each also waits for those
    whose results were dropped.
    """
    for platform in list(_platforms):
        with contextlib.suppress(RuntimeError):  # The platform is absent, or a device has failed.
            places = list(jax.local_devices(backend=platform))
            if len(places) > 1:
                places.append(jax.NamedSharding(jax.sharding.Mesh(places, "all"), jax.P()))
            markers = [jax.device_put(np.zeros(1, np.int32), place) for place in places]
            last = [ffi_call(_nothing, [marker], marker, aliases={0: 0})[0] for marker in markers]
            for array in (*last, *jax.live_arrays(platform)):
                with contextlib.suppress(RuntimeError):
                    array.block_until_ready()


def _nothing(inputs: object, outputs: object) -> None:
    """Its output is an alias of its input."""


atexit.register(_drain)  # It runs before JAX's own, which was registered earlier.
os.register_at_fork(after_in_child=_platforms.clear)
_call.def_abstract_eval(_abstract)
_call.def_impl(_eagerly)
batching.primitive_batchers[_call] = _batch
ad.primitive_jvps[_call] = ad.primitive_transposes[_call] = _refuse_derivative
for _platform, _xla_name, _run in ("cpu", "cpu", run_on_host), ("cuda", "CUDA", run_on_gpu):
    _pointer = Handler(_run).pointer
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_pointer))  # XLA never unregisters a handler.
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(_pointer), platform=_xla_name)
    mlir.register_lowering(_call, _lower, platform=_platform)
