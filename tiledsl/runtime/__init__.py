"""Running kernels: reading and checking arguments, and launching on a GPU or on one of the CPU back ends."""

from tiledsl.runtime.device_array import DeviceArray, to_device
from tiledsl.runtime.driver import Device
from tiledsl.runtime.interop import device

__all__ = ["Device", "DeviceArray", "device", "to_device"]
