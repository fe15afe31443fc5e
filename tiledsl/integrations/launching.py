"""How operations launch their kernels, so that one setting reaches all of them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from tiledsl.integrations.symbolic_tensors import SymbolicTensor
from tiledsl.ir.limits import MAX_CLUSTER
from tiledsl.jit.call_site import errors_at_call_site
from tiledsl.jit.kernel import Kernel
from tiledsl.jit.options import Options
from tiledsl.runtime import interop
from tiledsl.runtime.driver import Device
from tiledsl.runtime.occupancy import largest_cluster_on
from tiledsl.targets import Target, find_target, target_for_gpu

Launcher = Callable[..., None]
_LARGE_GPU_SMS = 128
"""With fewer SMs, the largest clusters would leave too many of them idle."""
_LEAST_CLUSTER = 4
"""The longest rows that operations give to a cluster need this many blocks."""

# Both stacks are shared by all threads, because autograd runs a GPU's backward pass on a thread of its own.
_launchers: list[Launcher] = []
_settings: list[tuple[dict[str, Any], Callable[[Kernel], Kernel]]] = []


diversion: ContextVar[Launcher | None] = ContextVar("diversion", default=None)
"""Takes this thread's launches, while a function is logged or traced."""


def with_settings(kernel: Kernel) -> Kernel:
    for _, change in _settings:
        kernel = change(kernel)
    return kernel


def launch(kernel: Kernel, /, *args: Any, **constants: Any) -> None:
    kernel = with_settings(kernel)
    if launcher := diversion.get() or (_launchers[-1] if _launchers else None):
        launcher(kernel, *args, **constants)
    else:
        kernel(*args, **constants)


def launch_formula(formula: Any, results: Sequence[Any], /, *args: Any) -> None:
    """Launch the kernels that fill `results`, new row-major arrays of the formula's shapes and dtypes."""
    formula._fill(results, *args)


def is_changed() -> bool:
    """Whether `options` or `intercepted` is in force."""
    return bool(_settings or _launchers)


@contextlib.contextmanager
def diverted_to(launcher: Launcher) -> Iterator[None]:
    token = diversion.set(launcher)
    try:
        yield
    finally:
        diversion.reset(token)


@functools.cache
def constrained(kernel: Kernel, /, **constraints: Any) -> Kernel:
    return kernel.with_options(**constraints)


def _option(name: str) -> Any:
    return next((changes[name] for changes, _ in reversed(_settings) if name in changes), None)


def _target_on(device: Device) -> Target | None:
    return find_target(arch) if (arch := _option("arch")) else target_for_gpu(device.arch)


def device_of(like: Any, stream: int | None = None) -> Device:
    """As `interop.device_for`, also while a function is traced."""
    return interop.device_for(like.context.beside if isinstance(like, SymbolicTensor) else like, stream)


def target_of(like: Any) -> Target | None:
    """The target of the GPU that holds `like`, under the options in force."""
    return _target_on(device_of(like))


def largest_cluster(like: Any) -> int:
    """The largest cluster, in blocks, on the SMs that the stream of `like` may use."""
    device = device_of(like, interop.stream_handle(_option("stream")) if _settings else None)
    if not (target := _target_on(device)) or not target.features.clusters:
        return 1
    most = largest_cluster_on(device, MAX_CLUSTER if device.sm_count >= _LARGE_GPU_SMS else MAX_CLUSTER // 2)
    return most if most >= _LEAST_CLUSTER else 1


@contextlib.contextmanager
def _pushed(stack: list[Any], item: object) -> Iterator[None]:
    stack.append(item)
    try:
        yield
    finally:
        stack.remove(item)


def intercepted(launcher: Launcher) -> contextlib.AbstractContextManager[None]:
    """Hand every launch to `launcher(kernel, *args, **constants)`, which may run, compile or check it."""
    return _pushed(_launchers, launcher)


@errors_at_call_site
def options(**changes: Any) -> contextlib.AbstractContextManager[None]:
    """Give every operation's kernels some options, in all threads: `with ops.options(backend="emulator"): ...`."""
    Options().merged(changes)
    return _pushed(_settings, (changes, functools.cache(lambda kernel: kernel.with_options(**changes))))
