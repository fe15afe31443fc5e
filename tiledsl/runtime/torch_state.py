"""Keeping torch's tracers and autograd correct around a launch, which bypasses torch's dispatcher."""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tiledsl.diagnostics import Code, Error, error
from tiledsl.runtime.arrays import HOST, Arguments, Array
from tiledsl.runtime.interop import is_tensor

FORWARD_AD = "torch.autograd.forward_ad"

watchers: dict[int, list[Any]] = {}
"""For each thread that is within `unrecorded_inputs`, what it has collected."""


def is_intercepted() -> bool:
    """Whether a tracer or a dispatch mode sees this thread's torch operations.

    No call is then warm, since a guard cannot tell one mode from another.
    """
    if not (core := getattr(sys.modules.get("torch"), "_C", None)):
        return False
    return bool(core._len_torch_dispatch_stack() or core._is_tracing() or _is_pre_dispatch(core))


def is_transformed() -> bool:
    """Whether this thread is within a transform of `torch.func`."""
    return "torch" in sys.modules and bool(sys.modules["torch"]._C._are_functorch_transforms_active())


def _is_pre_dispatch(core: Any) -> bool:
    return bool(core._dispatch_tls_is_dispatch_key_included(core.DispatchKey.PreDispatch))


def tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from tensors_in(value)
        elif is_tensor(value):
            yield value


def is_traced() -> bool:
    """Whether a tracer is at work, whose graph would hold the allocations around a launch, and not the launch."""
    if not is_intercepted():
        return False
    torch, keys = sys.modules["torch"], sys.modules["torch"]._C._TorchDispatchModeKey
    if _is_pre_dispatch(torch._C) and any(
        map(torch._ops._get_dispatch_mode_pre_dispatch, (keys.PROXY, keys.FUNCTIONAL))
    ):
        return True
    return bool(
        torch._C._is_tracing() or any(map(torch._C._get_dispatch_mode, (keys.PROXY, keys.FUNCTIONAL, keys.FAKE)))
    )


def release_frames(ordinal: int) -> None:
    """Call it after compiling, where a caught exception can leave a cycle that holds every caller's tensors.

    Inductor's CUDA graphs reuse the memory of their warm-up run, so none of its tensors may be freed later.
    """
    if ordinal != HOST and (trees := sys.modules.get("torch._inductor.cudagraph_trees")):
        with contextlib.suppress(AssertionError):  # It has no record of this thread.
            if trees.get_manager(ordinal, create_if_none_exists=False):
                gc.collect()


def refuse_tangent(name: str, value: object) -> None:
    """torch takes a result without a tangent for a constant, so forward-mode derivatives would silently be wrong."""
    if is_tensor(value) and sys.modules[FORWARD_AD].unpack_dual(value).tangent is not None:
        raise no_tangent(name)


def no_tangent(name: str) -> Error:
    message = f"no forward-mode derivative is computed for `{name}`"
    return error(Code.ARGUMENTS, message, help="differentiate with `backward`, or pass it with `.detach()`")


def stale_gradient(name: str) -> Error:
    message = f"`{name}` is written, but requires a gradient, which autograd would compute for its old value"
    advice = "write it under `torch.no_grad()`, or give the kernel a gradient with `torch_op` or an `autograd.Function`"
    return error(Code.ARGUMENTS, message, help=advice)


@functools.cache
def version_bumper() -> Callable[[Iterable[Any]], None]:
    """A function that tells autograd that tensors have changed, so that it refuses a stale saved value."""
    torch = sys.modules["torch"]
    bump: Callable[..., None] = getattr(torch._C, "_increment_version", torch.autograd.graph.increment_version)
    return bump


def mark_written(arguments: Arguments, written: Sequence[str]) -> None:
    """Call it before a launch that writes these tensors."""
    records, tensors = sys.modules["torch"].is_grad_enabled(), []
    for name in written:
        tensors.append(tensor := arguments[name].owner)
        if records and tensor.requires_grad:
            raise stale_gradient(name)
        if sys.modules[FORWARD_AD]._current_level >= 0:
            refuse_tangent(name, tensor)
    if watchers and records and (found := watchers.get(threading.get_ident())) is not None:
        read = tensors_in(value.owner for value in arguments.values() if isinstance(value, Array))
        found.extend(tensor for tensor in read if tensor.requires_grad)
    version_bumper()(tensors)


@contextlib.contextmanager
def unrecorded_inputs() -> Iterator[list[Any]]:
    """Collects the tensors that launches read while autograd would have recorded an operation on them."""
    outer = watchers.get(thread := threading.get_ident())
    watchers[thread] = []
    try:
        yield watchers[thread]
    finally:
        if outer is None:
            del watchers[thread]
        else:
            watchers[thread] = outer
