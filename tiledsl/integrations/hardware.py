"""What an operation's heuristics ask about the GPU that holds an array."""

from __future__ import annotations

import math

from tiledsl.integrations.arrays import Tensor
from tiledsl.integrations.launching import device_of, target_of
from tiledsl.runtime.occupancy import clusters_at_once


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
