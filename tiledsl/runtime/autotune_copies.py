"""Copies of the arrays that a kernel writes, so that autotuning and profiling leave the caller's unchanged."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from tiledsl.runtime import driver
from tiledsl.runtime.arrays import ALLOCATION_ALIGNMENT, Arguments, Array
from tiledsl.runtime.device_array import Allocation, DeviceArray


class AutotuneCopies:
    """Arrays whose byte ranges intersect share one copy, so strides, alignment and aliasing are all kept."""

    def __init__(self, gpu: driver.Gpu, arguments: Arguments, written: Sequence[str]) -> None:
        gpu.synchronize()
        arrays = {name: value for name, value in arguments.items() if isinstance(value, Array)}
        self.arguments = {**arguments, **{name: a._replace(owner=None, stream=None) for name, a in arrays.items()}}
        self._written, self._copies = written, []
        groups: list[tuple[int, int, list[str]]] = []
        extents = ((a.address + a.bounds[0], a.address + a.bounds[1], name) for name, a in arrays.items())
        for start, stop, name in sorted(extent for extent in extents if extent[0] < extent[1]):
            if groups and start < groups[-1][1]:
                groups[-1] = groups[-1][0], max(stop, groups[-1][1]), [*groups[-1][2], name]
            else:
                groups.append((start, stop, [name]))
        for start, stop, names in groups:
            if set(names).intersection(written):
                memory = Allocation(gpu, stop - start + ALLOCATION_ALIGNMENT)
                shift = memory.address + start % ALLOCATION_ALIGNMENT - start
                self._copies.append((start + shift, start, stop - start))
                for name in names:
                    self.arguments[name] = self.arguments[name]._replace(
                        address=arrays[name].address + shift, owner=memory
                    )

    def restore(self, stream: int) -> None:
        """Fill the copies from the originals. The GPU must be current."""
        for target, source, size in self._copies:
            driver.call("cuMemcpyDtoDAsync", target, source, size, stream)

    def results(self) -> dict[str, NDArray[Any]]:
        return {name: DeviceArray(self.arguments[name]).numpy() for name in self._written}
