"""The work of `tiledsl doctor`. Each part is tried, not just looked for, and no failure stops the rest."""

from __future__ import annotations

import importlib
import os
import platform
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import NamedTuple

from tiledsl.cache import store
from tiledsl.codegen_ptx.toolkits import find_ptxas, find_tool, identify
from tiledsl.diagnostics import Code, Error, error

OK, ABSENT, BROKEN = "ok", "absent", "broken"
"""`absent` is for parts that are not needed to compile kernels, or to run them on the CPU."""

_LIBRARIES = {
    "numpy": "numpy",
    "ml_dtypes": "ml_dtypes",
    "lark": "lark",
    "z3-solver": "z3",
    "llvmlite": "llvmlite.binding",
    "cuda-bindings": "cuda.bindings.driver",
}
_DEFAULT_CUDA = 13
_DRIVER_REMEDY = (
    "install NVIDIA's driver, 580 or later, or 525 or later and tiledsl's extra `cu12`; "
    "a container also needs the GPU passed in, as by `--gpus all`"
)
_KERNEL = """
import tiledsl as tile

def double(x):
    for i in tile.grid(tile.tiles(x.shape[0], 64)):
        x[i] = 2 * x[i]
"""


class Finding(NamedTuple):
    subject: str
    status: str
    found: str
    remedy: str | None = None


def _try(subject: str, probe: Callable[[], str], remedy: str | None = None, failed: str = BROKEN) -> Finding:
    try:
        return Finding(subject, OK, probe())
    except Error as fault:
        return Finding(subject, failed, fault.diagnostics[0].message, remedy or fault.diagnostics[0].help)
    except Exception as fault:
        return Finding(subject, failed, f"{type(fault).__name__}: {fault}".splitlines()[0], remedy)


def examine() -> Iterator[Finding]:
    yield Finding("Python", OK, f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    yield _try("tiledsl", partial(_version, "tiledsl"), "run `pip install .` in the checkout", ABSENT)
    for name, module in _LIBRARIES.items():
        yield _try(name, partial(_library, name, module), f"run `pip install --force-reinstall {name}`")
    yield _try("torch", partial(_version, "torch"), "for `kernel.torch_op`, run `pip install torch`", ABSENT)
    yield _try("ptxas", lambda: str(find_ptxas()))
    yield _try("libdevice", lambda: str(find_tool("nvvm/libdevice/libdevice.10.bc", "nvidia-nvvm")))
    yield _try("nvdisasm", partial(_tool, "bin/nvdisasm", "nvidia-cuda-nvdisasm"), failed=ABSENT)
    yield _try("cuda.h", lambda: str(find_tool("include/cuda.h", "nvidia-cuda-runtime")), failed=ABSENT)
    yield _try("cache", _cache, f"set {store.FOLDER_VARIABLE} to a writable folder, {store.LIMIT_VARIABLE} to a size")
    yield _try("compiler", partial(_run_kernel, None), "mend what is broken above, or else please report this")
    yield from _gpus()


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        raise error(Code.TARGET, "not installed") from None


def _library(name: str, module: str) -> str:
    importlib.import_module(module)
    try:
        return _version(name)
    except Error:
        return "of an unknown version"


def _tool(relative: str, wheel: str) -> str:
    return str(identify(find_tool(relative, wheel), f"run `pip install --force-reinstall {wheel}`"))


def _cache() -> str:
    if not (limit := store.limit()):
        return f"turned off by {store.LIMIT_VARIABLE}"
    folder, size = store.folder(), sum(entry.size for entry in store.entries())
    with tempfile.TemporaryFile(dir=store.prepare(), buffering=0) as file:
        file.write(b"0")
    return f"{folder}, {store.spell_size(size)} of {store.spell_size(limit)}"


def _run_kernel(ordinal: int | None) -> str:
    """Compile and run a kernel with the cache off, since a hit would hide a broken compiler."""
    import numpy as np

    import tiledsl as tile

    before, os.environ[store.LIMIT_VARIABLE] = os.environ.get(store.LIMIT_VARIABLE, ""), "0"
    try:
        kernel, x = tile.from_source(_KERNEL, backend="emulator"), np.arange(100, dtype=np.float32)
        if ordinal is None:
            kernel(x)
            compiled = kernel.compile(x)
            done = (
                f"a kernel compiled to {len(compiled.cubin)} bytes for {compiled.arch}, and was right in the emulator"
            )
        else:
            kernel(on_gpu := tile.to_device(x, ordinal))
            gpu, x = tile.device(on_gpu), on_gpu.numpy()
            done = f"{gpu.name}, {gpu.arch}, {gpu.sm_count} SMs; a kernel was right on it"
    finally:
        os.environ[store.LIMIT_VARIABLE] = before
    if not np.array_equal(x, 2 * np.arange(100)):
        raise error(Code.INTERNAL, "a kernel gave a wrong result", help="please report this")
    return done


def _driver_version() -> str:
    from tiledsl.runtime import driver

    major, minor = divmod(driver.call("cuDriverGetVersion") // 10, 100)
    return f"supports CUDA {major}.{minor}"


def _gpus() -> Iterator[Finding]:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
    remedy = _DRIVER_REMEDY if hidden is None else f"CUDA_VISIBLE_DEVICES is {hidden!r}; otherwise, {_DRIVER_REMEDY}"
    found = _try("driver", _driver_version, f"kernels compile and run on the CPU without one; {remedy}", ABSENT)
    if found.status != OK:
        yield found
        return
    from tiledsl.runtime import driver

    gpus = [_try(f"GPU {n}", partial(_run_kernel, n)) for n in range(driver.call("cuDeviceGetCount"))]
    is_old = int(re.findall(r"\d+", found.found)[0]) < _DEFAULT_CUDA and any(gpu.status != OK for gpu in gpus)
    yield found._replace(status=BROKEN, remedy=_DRIVER_REMEDY) if is_old else found
    yield from gpus
