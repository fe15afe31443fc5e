"""How many clusters a card runs at once. Each lies within one group of SMs, and the groups differ between cards."""

from __future__ import annotations

import contextlib
import functools

from tiledsl.diagnostics import Error
from tiledsl.runtime import driver
from tiledsl.runtime.arrays import HOST
from tiledsl.targets import WARP
from tiledsl.targets.hopper import SM_90

_PROBE = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry probe() { ret; }\n"


def clusters_at_once(card: driver.Device, blocks: int, on_an_sm: int) -> int:
    """Of `blocks` blocks each, when an SM holds `on_an_sm` blocks."""
    return max(_clusters(card, blocks, on_an_sm), 1)


def fits_cluster(card: driver.Device, blocks: int) -> bool:
    """Even if each block takes a whole SM. The emulator runs clusters of any size."""
    return card.ordinal == HOST or bool(_clusters(card, blocks, 1))


def largest_cluster_on(card: driver.Device, most: int) -> int:
    """`most` is a power of two."""
    return most if fits_cluster(card, most) else largest_cluster_on(card, most // 2)


@functools.cache
def _clusters(card: driver.Device, blocks: int, on_an_sm: int) -> int:
    if blocks == 1:
        return card.sm_count * on_an_sm
    if card.ordinal != HOST:
        with contextlib.suppress(Error):  # A driver may have been installed without its assembler of PTX.
            count = _ask(card, blocks, on_an_sm)
            # More than the SMs could hold is an answer for the whole card.
            if not card._green or count * blocks <= card.sm_count * on_an_sm:
                return count
    if card._green:  # By default the driver deals SMs out in groups that hold a portable cluster.
        return card.sm_count // blocks * on_an_sm if blocks <= driver.PORTABLE_CLUSTER else 0
    return SM_90.sms_for(blocks, card.sm_count) // blocks * on_an_sm


def _ask(card: driver.Device, blocks: int, on_an_sm: int) -> int:
    """The driver answers only for a kernel, so it is given an empty one whose shared memory sets the limit."""
    gpu = driver.gpu(card.ordinal)
    cu = driver.api()
    cluster = cu.CUlaunchAttribute()
    cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = blocks, 1, 1
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = WARP, 1, 1
    config.sharedMemBytes = gpu.shared_bytes // (on_an_sm + 1) + 1024
    config.attrs, config.numAttrs = [cluster], 1
    with gpu.outside_capture(), driver.pushed(card._green or gpu.context):
        status, count = cu.cuOccupancyMaxActiveClusters(_probe(gpu), config)
    if int(status) and status != cu.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE:
        raise driver.failure("`cuOccupancyMaxActiveClusters`", status)
    return 0 if int(status) else int(count)


@functools.cache
def _probe(gpu: driver.Gpu) -> int:
    with gpu.outside_capture():
        module = driver.call("cuModuleLoadData", _PROBE)
        return driver.load_function(module, "probe", gpu.shared_bytes, wide_clusters=True)
