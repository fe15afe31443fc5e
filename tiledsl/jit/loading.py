"""From a specialization to what runs it, on a GPU or on one of the CPU back ends."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

from tiledsl.codegen_ptx.toolkits import find_ptxas, suits_driver
from tiledsl.diagnostics import Related
from tiledsl.jit.options import Options
from tiledsl.jit.specialization import Specialization
from tiledsl.jit.stored import COMPILER_LOCK
from tiledsl.runtime import driver, host
from tiledsl.runtime.arrays import Arguments
from tiledsl.runtime.gpu import GpuLauncher
from tiledsl.targets import DEFAULT_ARCH, find_target

if hasattr(os, "register_at_fork"):
    # A fork waits for another thread's compile, whose locks and half-changed solver the child would otherwise inherit.
    os.register_at_fork(
        before=COMPILER_LOCK.acquire, after_in_parent=COMPILER_LOCK.release, after_in_child=COMPILER_LOCK.release
    )


def host_runner(specialization: Specialization, options: Options) -> Callable[[Arguments], None]:
    if options.backend == "interpreter":
        return functools.partial(host.interpret, specialization.kernel, seed=options.seed)
    with COMPILER_LOCK:
        compilation = specialization.compiled(find_target(options.arch or DEFAULT_ARCH), options)
        if options.backend == "scheduled":
            return functools.partial(host.interpret, compilation.scheduled, seed=options.seed)
        emulate = functools.partial(host.emulate, compilation.description, compilation.ptx)
        return functools.partial(emulate, seed=options.seed, kernel=specialization.kernel)


def launcher_for(
    specialization: Specialization, options: Options, gpu: driver.Gpu, arguments: Arguments, stream: int | None
) -> GpuLauncher:
    target, asserts = gpu.target(options.arch), None
    with COMPILER_LOCK:
        compilation = specialization.compiled(target, options)
        is_loadable = target.runs_as_cubin(gpu.capability) and suits_driver(find_ptxas())
        image = compilation.cubin if is_loadable else compilation.ptx.encode() + b"\0"
    if options.debug:
        ops = (op for op in specialization.kernel.body.walk() if op.name == "assert")
        asserts = tuple(dict.fromkeys(Related(op.location, op.attrs["message"]) for op in ops if op.location))
    return GpuLauncher(compilation.description, image, gpu, arguments, stream, asserts)
