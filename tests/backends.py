"""Running one kernel on NumPy arguments on any back end.

    Backend("gpu").run(matmul, a, b[:, ::2], c, BN=64)

The GPU gets a byte-for-byte mirror of every buffer behind the arguments, so strides, alignment, aliasing and the guard
bytes around a view are the same there as on the CPU.

With `TILEDSL_TEST_ARCH=sm_80`, kernels are compiled for that target, and ptxas must accept what the emulator runs.
`TILEDSL_TEST_ARCH=sm_100+tcgen05` also gives them that option.
"""

import functools
import os
import re
from dataclasses import dataclass, field

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from tiledsl.diagnostics import Error
from tiledsl.runtime import DeviceArray, driver, to_device
from tiledsl.targets import DEFAULT_ARCH

NAMES = ("interpreter", "scheduled", "emulator", "gpu")
ALIGNMENT = 256
ARCH_VARIABLE = "TILEDSL_TEST_ARCH"


def chosen_arch():
    return os.environ.get(ARCH_VARIABLE, "").partition("+")[0] or None


def wants_tcgen05():
    return os.environ.get(ARCH_VARIABLE, "").endswith("+tcgen05")


def chosen_options():
    return {"arch": chosen_arch(), "tcgen05": wants_tcgen05()} if chosen_arch() else {}


@functools.cache
def why_no_gpu():
    """The reason that nothing can run on a GPU here, or None."""
    try:
        driver.gpu(0).target()
    except Error as fault:
        return fault.diagnostics[0].message
    return None


def _arrays_in(value):
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _arrays_in(item)


def _extent(array):
    """The addresses of all that `array` is a view of. `as_strided` hides its base behind an object that is no array."""
    links = [array]
    while getattr(links[-1], "base", None) is not None:
        links.append(links[-1].base)
    bounds = [byte_bounds(link) for link in links if isinstance(link, np.ndarray) and link.size]
    address = array.ctypes.data
    return (min(low for low, _ in bounds), max(high for _, high in bounds)) if bounds else (address, address)


class _Bytes:
    def __init__(self, start, stop):
        self.__array_interface__ = {"version": 3, "data": (start, False), "typestr": "|u1", "shape": (stop - start,)}


class _Mirror:
    """A range of host memory, and a copy on the GPU at an address that is equal modulo `ALIGNMENT`."""

    def __init__(self, start, stop):
        self.start, self.stop, self.lead = start, stop, start % ALIGNMENT
        self.host = np.asarray(_Bytes(start, stop))
        self.copy = to_device(np.concatenate([np.zeros(self.lead, np.uint8), self.host]))

    def view(self, array):
        strides = [stride if size > 1 else 0 for size, stride in zip(array.shape, array.strides, strict=True)]
        offset = array.ctypes.data - self.start + self.lead
        view = self.copy.as_strided(array.shape, strides, offset, array.dtype)
        return DeviceArray(view._array._replace(writable=array.flags.writeable))

    def copy_back(self):
        result = self.copy.numpy()[self.lead :]
        if not np.array_equal(result, self.host):
            self.host[...] = result


def _mirrors(arrays):
    ranges = []
    for start, stop in sorted(map(_extent, arrays)):
        if ranges and start <= ranges[-1][1]:
            ranges[-1][1] = max(ranges[-1][1], stop)
        else:
            ranges.append([start, stop])
    return [_Mirror(start, stop) for start, stop in ranges]


def _mirrored(value, mirrors):
    if isinstance(value, np.ndarray):
        start, _ = _extent(value)
        return next(mirror for mirror in mirrors if mirror.start <= start <= mirror.stop).view(value)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_mirrored(item, mirrors) for item in value)
    return value


def _assemble(kernel, args, constants):
    """Tests are sized for the default target. One that asks for more than another has is skipped there."""
    try:
        assert kernel.compile(*args, **constants).cubin
    except Error as fault:
        first = fault.diagnostics[0]
        lacking = re.search(r"bytes of shared memory, and|multicast, which", first.message)
        if lacking and kernel._options.arch != DEFAULT_ARCH:
            pytest.skip(first.message)
        raise


@dataclass(frozen=True)
class Backend:
    name: str
    arch: str | None = field(default_factory=chosen_arch)
    tcgen05: bool = field(default_factory=wants_tcgen05)

    def run(self, kernel, /, *args, **constants):
        """Run `kernel`, leaving its results in the NumPy arguments."""
        if self.arch:
            kernel = kernel.with_options(arch=self.arch, **{"tcgen05": True} if self.tcgen05 else {})
            if self.name != "interpreter":
                _assemble(kernel, args, constants)
        if self.name != "gpu":
            kernel.with_options(backend=self.name)(*args, **constants)
            return
        mirrors = _mirrors(list(_arrays_in((*args, *constants.values()))))
        kernel(*_mirrored(args, mirrors), **{name: _mirrored(value, mirrors) for name, value in constants.items()})
        for mirror in mirrors:
            mirror.copy_back()
