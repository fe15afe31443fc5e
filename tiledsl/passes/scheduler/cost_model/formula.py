"""From a launch's work to its time."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tiledsl.passes.scheduler.cost_model.counting import Counts
from tiledsl.passes.scheduler.op_costs import TENSOR
from tiledsl.targets.costs import Coefficients

_TERMS = {
    "the loop's interval": ("interval", "waiting", "plain_interval"),
    "arithmetic": ("alone", "own", "chained_dot", "plain_own", "plain_alone"),
    "instruction issue": ("alu", "special", "fma_read"),
    TENSOR: ("tensor", "crowded", "crowded_cluster", "vector", "half_rate", "exposed", "dot", "shared", "copy"),
    "the latency of loads": ("latency", "multicast_latency", "byte_latency", "lookup"),
    "copies into the SM": ("tma_copy", "misaligned", "thread_copy", "outside", "cut_row", "unvectorized"),
    "starting and ending tiles": (
        "straight",
        "stall",
        "tile",
        "block",
        "mask",
        "unstaged_byte",
        "drain",
        "loop",
        "awaited_byte",
        "plain_straight",
        "plain_stall",
        "plain_tile",
        "plain_block",
    ),
    "L2": ("line", "partial_sector", "written_byte"),
    "global memory": ("memory_byte", "reread", "common_byte"),
    "the launch": ("launch", "exclusive", "ramp", "multicast", "tail", "plain_launch", "plain_tail"),
    "split-K": ("reduction", "remote_byte", "workspace", "workspace_byte"),
}
COMPUTE_BOUND = ("the loop's interval", "arithmetic", TENSOR)
"""The bottlenecks that less work in the SMs would relieve."""


def limits(work: Mapping[str, Counts], coefficients: Coefficients) -> dict[str, Counts]:
    """Nanoseconds, by what they go to."""
    return {
        limit: sum(work[name] * getattr(coefficients, name) for name in names if name in work)
        for limit, names in _TERMS.items()
    }


def seconds(work: Mapping[str, Counts], coefficients: Coefficients) -> Counts:
    *steady, overhead, l2, memory, launch, split = limits(work, coefficients).values()
    on_an_sm = _smooth_max(2, *steady) + overhead
    # Without dots an SM holds more warps, whose work overlaps better with memory.
    with_dots, without = (_smooth_max(squarings, on_an_sm, l2, memory) for squarings in (1, 2))
    return 1e-9 * (launch + split + np.where(work.get("plain_launch", 0), without, with_dots))


def bottleneck(work: Mapping[str, Counts], coefficients: Coefficients) -> str:
    found = limits(work, coefficients)
    found["arithmetic"] = max(found["arithmetic"], found.pop("instruction issue"))
    if not work["tensor"]:
        found["arithmetic"] += found.pop(TENSOR) + found.pop("the loop's interval")
    return max(found, key=found.__getitem__)


def _smooth_max(squarings: int, *times: Counts) -> Counts:
    """Limits that are close slow each other down, so they combine as a p-norm, with p = 2 ** `squarings`."""
    for _ in range(squarings):
        times = tuple(time * time for time in times)
    total = sum(times)
    for _ in range(squarings):
        total = np.sqrt(total)
    return total
