"""The roofline: a kernel takes at least its FLOPs at the GPU's peak rate, and at least its bytes at peak bandwidth."""

from __future__ import annotations

from dataclasses import dataclass

from tiledsl.ir.nodes import KernelIR, Op
from tiledsl.ir.table import is_mma
from tiledsl.runtime import driver
from tiledsl.targets import Target

_DATA_SHEETS = {
    "sm_80": (1.41e9, 2.039e12),
    "sm_86": (1.695e9, 0.936e12),
    "sm_89": (2.52e9, 1.008e12),
    "sm_90": (1.83e9, 3.35e12),
    "sm_100": (1.965e9, 8e12),
    "sm_120": (2.407e9, 1.792e12),
}
"""The clock in hertz and the memory bandwidth in bytes a second, for each architecture's usual GPU."""


@dataclass(frozen=True)
class Roofline:
    seconds: float
    limit: str
    peak_flop: float
    peak_bytes: float
    """Per second, as is `peak_flop`."""


def _flop_per_cycle(dot: Op, target: Target) -> float:
    bits = dot.operands[0].dtype.bits
    if bits >= 32 and dot.attrs["precision"] != "tf32":
        return 2 * target.rates.alu_lanes * 32 / bits
    return target.rates.tensor_flop * 16 / bits


def peaks(gpu: driver.Gpu) -> tuple[float, float]:
    """The clock in hertz, and the memory bandwidth in bytes a second."""
    handle, attributes = driver.call("cuDeviceGet", gpu.device.ordinal), driver.api().CUdevice_attribute
    kilohertz, memory_kilohertz, bus_bits = (
        driver.call("cuDeviceGetAttribute", getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
        for name in ("CLOCK_RATE", "MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH")
    )
    # Memory moves data on both edges of its clock.
    return kilohertz * 1e3, 2 * memory_kilohertz * 1e3 * bus_bits / 8


def roofline(kernel: KernelIR, flop: float, size: float, target: Target, gpu: driver.Gpu | None) -> Roofline:
    hertz, bandwidth = peaks(gpu) if gpu else _DATA_SHEETS[target.name]
    rates = [_flop_per_cycle(op, target) for op in kernel.body.walk() if is_mma(op)]
    peak = max(rates, default=target.rates.tensor_flop) * hertz * (gpu.device.sm_count if gpu else target.sm_count)
    seconds, limit = max((flop / peak, "arithmetic"), (size / bandwidth, "memory"))
    return Roofline(seconds, limit, peak, bandwidth)
