"""From one iteration's work to a launch's: what the busiest SM does, and what crosses L2 and global memory."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tiledsl.ir.nodes import Value
from tiledsl.passes.scheduler.cost_model.counting import Counts, Traffic, WorkCount, mean

_HIDDEN_BY_BLOCKS = ("own", "alone", "waiting", "chained_dot", "latency", "multicast_latency", "byte_latency", "lookup")
_HIDDEN_BY_REPLICAS = ("straight", "stall", "tile", "drain", "loop", "unstaged_byte", "awaited_byte")
_UNEVEN = 0.25
"""Iterations whose lengths differ by this share no longer run in waves."""


@dataclass(frozen=True)
class Blocks:
    """How a launch occupies the GPU."""

    cluster: Mapping[int, Counts]
    """The blocks of a cluster along each axis of the grid."""
    per_sm: Counts
    """The most blocks that an SM holds."""
    is_persistent: Counts
    shared_bytes: Counts
    replicas: Counts = 1
    split: Counts = 1
    slices: Counts = 1
    """Split-K that the grid does not show yet, within a cluster and through a workspace."""
    longest_first: Counts = 0
    """The iterations in a run from the longest to the shortest, if they are so ordered."""


def launch_work(count: WorkCount, blocks: Blocks) -> dict[str, Counts]:
    """By the names of `Target.coefficients`."""
    sizes = [blocks.cluster.get(axis, 1) for axis in range(len(count.counts))]
    tiles = math.prod(count.counts, start=1.0) * (blocks.split * blocks.slices)
    padded = math.prod(np.ceil(n / size) * size for n, size in zip(count.counts, sizes, strict=True))
    table = count.call.sms or count.target.cluster_sms()
    sms = np.take(table, np.minimum(math.prod(sizes) * blocks.split, len(table)) - 1)
    waves = padded * (blocks.split * blocks.slices / sms)
    whole = np.ceil(waves)
    expected = np.maximum(waves + 0.5, 1) if count.may_skip else whole
    share = _busiest(count.load, waves, expected, np.minimum(sms / np.maximum(blocks.longest_first, 1), 1))
    together = np.clip(whole, 1, blocks.per_sm)
    work: dict[str, Counts] = defaultdict(float, {name: amount * share for name, amount in count.work.items()})
    work["crowded"] = work["tensor"] * (blocks.per_sm > 1)
    work["crowded_cluster"] = work["crowded"] * (math.prod(sizes) > 1)
    work["tail"], work["ramp"] = count.work["straight"], count.work["ramp"]
    work["exclusive"] = (blocks.shared_bytes > count.target.shared.bytes_for(2)) & (waves > 0.5)
    for name in (*_HIDDEN_BY_BLOCKS, *(name for name in work if name.startswith("plain_"))):
        work[name] = work[name] / together
    teams = np.clip(whole, 1, together * blocks.replicas)
    for name in _HIDDEN_BY_REPLICAS:
        work[name] = work[name] / teams
    work["interval"] = np.maximum(work["interval"] / together, work["tensor"])
    work["outside"] = sum(rows * np.maximum(share * part, 1) for rows, part in count.edges)
    work["block"] = np.where(blocks.is_persistent, 1, whole) / together
    work["launch"], work["busy"], work["waves"] = 1.0, waves / np.maximum(whole, 1), waves
    for name in () if count.has_dots else ("straight", "stall", "tile", "block", "launch", "tail"):
        work[f"plain_{name}"] = work.pop(name)
    work["line"] = tiles * sum(each.lines for each in count.traffic)
    work["partial_sector"] = tiles * count.work["misaligned"]
    work["written_byte"] = tiles * sum(each.bytes for each in count.traffic if each.writes)
    work["memory_byte"], work["reread"] = _memory_bytes(count, tiles, np.minimum(sms * together, tiles))
    work["common_byte"] = sum(
        np.minimum(each.bytes * tiles, count.array_bytes(each.array))
        * (sum(n > sizes[axis] for axis, n in enumerate(count.counts) if axis not in each.axes) > 0)
        for each in count.traffic
        if not each.writes
    )
    work["flop"] = count.flop * tiles
    return work


def _busiest(load: Counts, waves: Counts, whole: Counts, last: Counts) -> Counts:
    """The work of the busiest SM, in mean iterations.

    Equal iterations suffer wave quantization. Unequal ones even out, unless a long one is among the `last` to start.
    """
    if np.shape(load)[-1:] <= (1,):
        return whole
    longest = np.max(load, axis=-1, keepdims=True) / np.maximum(mean(load), 1e-9)
    longest = np.maximum(longest, 1)
    evenness = np.clip(1 - (1 - 1 / longest) / _UNEVEN, 0, 1)
    balanced = waves + 0.1 + (longest - 1) * last
    return np.maximum(evenness * whole * longest + (1 - evenness) * balanced, longest * (whole > 0))


def _memory_bytes(count: WorkCount, tiles: Counts, at_once: Counts) -> tuple[Counts, Counts]:
    """The bytes that must cross to or from global memory, and those that are read again since L2 has lost them.

    The blocks that run together cover a square of the grid, measured in bytes, and sweep along its later axis.
    """
    moved: dict[tuple[Value, bool], Counts] = defaultdict(float)
    for each in count.traffic:
        moved[each.array, each.writes] = moved[each.array, each.writes] + each.bytes
    needed = {key: np.minimum(amount * tiles, count.array_bytes(key[0])) for key, amount in moved.items()}
    reads = [_without_overlap(each, count) for each in count.traffic if not each.writes]
    reuse = [sum(each.bytes for each in reads if axis not in each.axes) for axis in range(len(count.counts))]
    axes = sorted(sorted(range(len(reuse)), key=lambda axis: -float(np.mean(reuse[axis])))[:2])
    if len(axes) < 2 or not all(np.any(reuse[axis]) for axis in axes):
        private = Counter(each.array for each in reads if len(each.axes) == len(count.counts))
        own = [array for array, passes in private.items() if passes > 1]
        footprint = sum(needed[array, False] for array in own) * at_once / np.maximum(tiles, 1)
        twice = sum(moved[array, False] * tiles - needed[array, False] for array in own)
        return sum(needed.values()), _miss_rate(footprint / count.target.l2_bytes) * twice
    (rows, columns), at_once = (np.maximum(count.counts[axis], 1) for axis in axes), np.maximum(at_once, 1)
    square = np.sqrt(at_once * (reuse[axes[0]] + 1) / (reuse[axes[1]] + 1))
    height = np.clip(np.maximum(square, at_once / columns), 1, rows)
    width = np.clip(at_once / height, 1, columns)
    fetched = [
        each.bytes / math.prod(n for axis, n in zip(axes, (height, width), strict=True) if axis not in each.axes)
        for each in reads
    ]
    wave, again = sum(fetched) * at_once / count.target.l2_bytes, 0.0
    for each, amount in zip(reads, fetched, strict=True):
        if not set(axes) <= set(each.axes):
            distance = wave if axes[1] not in each.axes else wave * columns / width
            again = again + _miss_rate(distance) * np.maximum(amount * tiles - needed[each.array, False], 0)
    return sum(needed.values()), again


def _without_overlap(read: Traffic, count: WorkCount) -> Traffic:
    """An iteration that reads many times its share of an array, as a convolution does, finds the rest in L2."""
    ways = math.prod((np.maximum(count.counts[axis], 1) for axis in read.axes), start=1.0)
    return read._replace(bytes=np.minimum(read.bytes, count.array_bytes(read.array) / ways)) if read.repeats else read


def _miss_rate(distance: Counts) -> Counts:
    """For a reuse distance, as a share of L2. Each half of an H100's L2 keeps a copy of what its SMs read."""
    return np.clip(2 * distance - 0.6, 0, 1)
