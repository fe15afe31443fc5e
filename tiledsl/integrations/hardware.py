"""What an operation's heuristics ask about the GPU that holds an array."""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable
from typing import Any

from tiledsl.integrations.arrays import Tensor, layout_of
from tiledsl.integrations.launching import device_of, target_of, with_settings
from tiledsl.jit.kernel import Kernel
from tiledsl.runtime.arrays import HOST, facts_along, find_unit_axis
from tiledsl.runtime.occupancy import clusters_at_once

_occupancies: weakref.WeakKeyDictionary[Kernel, dict[Hashable, int]] = weakref.WeakKeyDictionary()


def count_sms(like: Tensor) -> int:
    return device_of(like).sm_count


def has_wgmma(like: Tensor) -> bool:
    target = target_of(like)
    return bool(target and target.mma.name == "wgmma")


def shared_bytes(like: Tensor) -> float:
    """The shared memory that a block may use. The interpreter has no limit."""
    target = target_of(like)
    return target.shared.bytes if target else math.inf


def max_active_clusters(like: Tensor, blocks: int, blocks_per_sm: int) -> int:
    """How many clusters of `blocks` blocks run at once."""
    return clusters_at_once(device_of(like), blocks, blocks_per_sm)


def occupancy(kernel: Kernel, like: Tensor, *args: Any, **constants: Any) -> int:
    """How many blocks of this launch an SM holds, which follows from the registers that ptxas takes.

    Symbolic tensors cannot be compiled for, so a trace finds the answer that the real run before it left.
    """
    if (device := device_of(like)).ordinal == HOST:
        return 1
    known = _occupancies.setdefault(kernel := with_settings(kernel), {})
    if (key := (device.arch, *map(_form, args), *constants.items())) not in known:
        known[key] = kernel.compile(*args, **constants)._compilation.model.per_sm()
    return known[key]


def _form(argument: Any) -> Hashable:
    if not hasattr(argument, "shape"):
        return argument is None
    layout = layout_of(argument)
    return layout.dtype, *(fact if fact is None else int(fact) for fact in facts_along(layout, find_unit_axis(layout)))
