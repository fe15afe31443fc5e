"""How many clusters a card runs at once. Each lies within one group of SMs, and the groups differ between cards."""

from __future__ import annotations

import contextlib
import functools

from tiledsl.diagnostics import Error
from tiledsl.runtime import driver
from tiledsl.runtime.arrays import HOST
from tiledsl.targets import SM_90, WARP

_PROBE = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry probe() { ret; }\n"


@functools.cache
def clusters_at_once(card: driver.Device, blocks: int, on_an_sm: int) -> int:
    """Of `blocks` blocks each, when an SM holds `on_an_sm` blocks."""
    if blocks == 1:
        return card.sm_count * on_an_sm
    if card.ordinal != HOST:
        with contextlib.suppress(Error):  # A driver may have been installed without its assembler of PTX.
            return max(_ask(driver.gpu(card.ordinal), blocks, on_an_sm), 1)
    return SM_90.sms_for(blocks, card.sm_count) // blocks * on_an_sm


def _ask(gpu: driver.Gpu, blocks: int, on_an_sm: int) -> int:
    """The driver answers only for a kernel, so it is given an empty one whose shared memory sets the limit."""
    cu = driver.api()
    cluster = cu.CUlaunchAttribute()
    cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = blocks, 1, 1
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = WARP, 1, 1
    config.sharedMemBytes = gpu.shared_bytes // (on_an_sm + 1) + 1024
    config.attrs, config.numAttrs = [cluster], 1
    with gpu.outside_capture():
        return int(driver.call("cuOccupancyMaxActiveClusters", _probe(gpu), config))


@functools.cache
def _probe(gpu: driver.Gpu) -> int:
    module = driver.call("cuModuleLoadData", _PROBE)
    return driver.load_function(module, "probe", gpu.shared_bytes, wide_clusters=True)
