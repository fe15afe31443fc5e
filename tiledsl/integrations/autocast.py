"""What `torch.autocast` does to an operation's arguments. Other frameworks' arrays pass unchanged."""

from __future__ import annotations

import functools
import sys
from typing import Any

from tiledsl.integrations.arrays import Tensor
from tiledsl.runtime.interop import is_tensor


def is_on(x: Tensor) -> bool:
    """For the device of `x`."""
    if not is_tensor(x) or not (torch := sys.modules["torch"])._C._is_any_autocast_enabled():
        return False
    return x.device.type != "meta" and bool(torch.is_autocast_enabled(x.device.type))


def cast(dtype: Any, *arrays: Tensor) -> tuple[Tensor, ...]:
    """As in torch, float64 and whatever is no float stay as they are."""
    return tuple(x.to(dtype) if is_tensor(x) and x.is_floating_point() and x.itemsize in (2, 4) else x for x in arrays)


def lowered(*arrays: Tensor) -> tuple[Tensor, ...]:
    """For GEMMs and attention, which run in autocast's dtype."""
    if not is_on(arrays[0]):
        return arrays
    return cast(sys.modules["torch"].get_autocast_dtype(arrays[0].device.type), *arrays)


def promoted(*arrays: Tensor) -> tuple[Tensor, ...]:
    """For elementwise operations, which would otherwise refuse the mixed dtypes that autocast makes."""
    if not is_on(arrays[0]) or not all(map(is_tensor, arrays)):
        return arrays
    return cast(functools.reduce(sys.modules["torch"].promote_types, [x.dtype for x in arrays]), *arrays)


def widens(like: str, x: Tensor) -> bool:
    """Whether the ATen operation `like` gives float32 for `x`. That depends on the device and on torch's version."""
    if not is_on(x) or x.itemsize != 2:
        return False
    has_kernel = sys.modules["torch"]._C._dispatch_has_kernel_for_dispatch_key
    return bool(has_kernel(f"aten::{like}", f"Autocast{x.device.type.upper()}"))


def widened(like: str, x: Tensor) -> Tensor:
    return x.float() if widens(like, x) else x
