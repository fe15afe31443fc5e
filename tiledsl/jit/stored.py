"""Compilations on disk. One entry holds every form of a kernel, so that forms from two runs are never mixed."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from tiledsl import cache
from tiledsl.cache.records import Unstorable, decode, encode
from tiledsl.codegen_ptx.toolkits import find_ptxas, find_tool
from tiledsl.constraints import Constraints
from tiledsl.diagnostics import Error
from tiledsl.ir.nodes import KernelIR
from tiledsl.ir.phases import is_phased
from tiledsl.targets import Target

if TYPE_CHECKING:
    from tiledsl.compiler import Compilation

COMPILER_LOCK = threading.RLock()
"""One for all kernels, because z3's and LLVM's global contexts are not safe across threads."""

_KIND = "kernel"
_FORMS = (
    "description",
    "cubin",
    "ptx",
    "llvm",
    "scheduled",
    "plan",
    "target",
    "resources",
    "advice",
    "slowdown",
    "warps",
)


@functools.cache
def assembler_version() -> str:
    """The version of ptxas, and the size of libdevice, which comes from another wheel."""
    found = []
    with contextlib.suppress(Error, OSError):
        found.append(str(find_ptxas().version))
        found.append(str(find_tool("nvvm/libdevice/libdevice.10.bc", "nvidia-nvvm").stat().st_size))
    return "".join(found)


def _twins(kernel: KernelIR) -> list[object]:
    """The Python functions that stand in for `inline_ptx`. They are not compiled, so an entry only refers to them."""
    return [value for op in kernel.body.walk() for value in op.attrs.values() if callable(value)]


def kernel_digest(kernel: KernelIR) -> str | None:
    """Of all its IR, with names and source locations. None if it holds something that cannot be stored."""
    with contextlib.suppress(Unstorable):
        return cache.key_of(kernel, outside=_twins(kernel))
    return None


def driver_of(kernel: KernelIR) -> Callable[..., Compilation]:
    from tiledsl.compiler import compile_kernel
    from tiledsl.phase_compiler import compile_phases

    return cast("Callable[..., Compilation]", compile_phases) if is_phased(kernel) else compile_kernel


class Job(NamedTuple):
    """All that a compilation depends on."""

    kernel: KernelIR
    digest: str | None
    """Of the kernel; None keeps the job off the disk."""
    target: Target
    constraints: Constraints
    debug: bool

    @property
    def key(self) -> str:
        return cache.key_of(self.digest, self.target, self.constraints, self.debug, assembler_version())

    def find(self) -> Compilation | None:
        entry = cache.read(_KIND, self.key) if self.digest else None
        return cast("Compilation", _Stored(self, entry)) if entry else None

    def compile(self) -> Compilation:
        with COMPILER_LOCK:
            return driver_of(self.kernel)(self.kernel, self.target, self.constraints, self.debug)

    def find_or_compile(self) -> Compilation:
        if not self.digest:
            return self.compile()
        if found := self.find():
            return found
        with COMPILER_LOCK, cache.making(self.key):
            if found := self.find():
                return found
            compilation = self.compile()
            # If ptxas refuses the kernel, the error is raised when the cubin is asked for.
            with contextlib.suppress(Error, Unstorable):
                cache.write(_KIND, self.key, _entry(compilation, _twins(self.kernel)))
            return compilation


def _entry(compilation: Compilation, twins: list[object]) -> dict[str, Any]:
    entry = {name: encode(getattr(compilation, name), twins) for name in _FORMS}
    with contextlib.suppress(Unstorable):
        entry["model"] = encode(compilation.model, twins)
    return entry


class _Stored:
    """Stands for a `Compilation`. Each form is decoded when first used, and one that was not stored is compiled."""

    def __init__(self, job: Job, entry: dict[str, Any]) -> None:
        self._job, self._entry = job, entry

    @functools.cached_property
    def _compiled(self) -> Compilation:
        return self._job.compile()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._entry:
            value = decode(self._entry[name], _twins(self._job.kernel))
        else:
            value = getattr(self._compiled, name)
        return vars(self).setdefault(name, value)
