"""Cluster occupancy: how many clusters a GPU runs at once. Each lies within one GPC, whose sizes vary by GPU."""

from __future__ import annotations

import contextlib
import functools

from tiledsl.diagnostics import Error
from tiledsl.ir.limits import MAX_CLUSTER
from tiledsl.runtime import driver
from tiledsl.runtime.arrays import HOST
from tiledsl.targets import WARP, Target
from tiledsl.targets.hopper import SM_90

_PROBE = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry probe() { ret; }\n"


def clusters_at_once(device: driver.Device, blocks: int, on_an_sm: int) -> int:
    """For clusters of `blocks` blocks, when an SM holds `on_an_sm` blocks."""
    return max(_clusters(device, blocks, on_an_sm), 1)


def cluster_sms(device: driver.Device, target: Target) -> tuple[int, ...]:
    """As `Target.cluster_sms`, for this very GPU."""
    sizes = range(1, 1 + (MAX_CLUSTER if target.features.clusters else 1))
    return tuple(clusters_at_once(device, blocks, 1) * blocks for blocks in sizes)


def fits_cluster(device: driver.Device, blocks: int) -> bool:
    """Whether it fits even if each block takes a whole SM. The emulator runs clusters of any size."""
    return device.ordinal == HOST or bool(_clusters(device, blocks, 1))


def largest_cluster_on(device: driver.Device, most: int) -> int:
    """`most` is a power of two."""
    return most if fits_cluster(device, most) else largest_cluster_on(device, most // 2)


@functools.cache
def _clusters(device: driver.Device, blocks: int, on_an_sm: int) -> int:
    if blocks == 1:
        return device.sm_count * on_an_sm
    if device.ordinal != HOST:
        with contextlib.suppress(Error):  # A driver may have been installed without its PTX JIT compiler.
            count = _ask(device, blocks, on_an_sm)
            # A count beyond what the green context's SMs can hold means that the driver answered for the whole GPU.
            if not device._green or count * blocks <= device.sm_count * on_an_sm:
                return count
    if device._green:  # By default the driver deals SMs out in groups that hold a portable cluster.
        return device.sm_count // blocks * on_an_sm if blocks <= driver.PORTABLE_CLUSTER else 0
    return SM_90.cluster_sms(device.sm_count)[blocks - 1] // blocks * on_an_sm


def _ask(device: driver.Device, blocks: int, on_an_sm: int) -> int:
    """The driver answers only for a kernel, so it is given an empty one whose shared memory sets the limit."""
    gpu = driver.gpu(device.ordinal)
    cu = driver.api()
    cluster = cu.CUlaunchAttribute()
    cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = blocks, 1, 1
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = WARP, 1, 1
    config.sharedMemBytes = gpu.shared_bytes // (on_an_sm + 1) + 1024
    config.attrs, config.numAttrs = [cluster], 1
    with gpu.outside_capture(), driver.pushed(device._green or gpu.context):
        status, count = cu.cuOccupancyMaxActiveClusters(_probe(gpu), config)
    if int(status) and status != cu.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE:
        raise driver.failure("`cuOccupancyMaxActiveClusters`", status)
    return 0 if int(status) else int(count)


@functools.cache
def _probe(gpu: driver.Gpu) -> int:
    with gpu.outside_capture():
        module = driver.call("cuModuleLoadData", _PROBE)
        return driver.load_function(module, "probe", gpu.shared_bytes, wide_clusters=True)
