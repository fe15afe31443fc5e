"""Shared memory for the phases of one launch.

    the ring's slots | its mbarriers | each phase's other pipelines and buffers | each role's scratch

A slot of the ring is as large as the largest phase needs, and takes another shape in each. Nothing else can be shared
between phases, as the loader may be in a later one, except a role's scratch: its warps leave each phase together.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tiledsl.diagnostics import Error
from tiledsl.integers import round_up
from tiledsl.ir.nodes import Block, KernelIR, Op
from tiledsl.passes.allocation.shared_memory import (
    BARRIER_BYTES,
    Allocation,
    Extent,
    overflow,
    place,
    scratch_range,
    storages,
)
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.targets import VECTOR_BYTES, Target

_SLOT_ALIGNMENT = 1024
_SCRATCH_WITHOUT_ROUNDS = 8192
"""The ring leaves a role this much, if it can use it."""


def may_use_ring(pipeline: Op) -> bool:
    """Padding is zeroed only once, so a slot that has any cannot hold another phase's tiles."""
    return all(f.layout.elements(f.shape) == math.prod(f.shape) for f in pipeline.attrs["fields"])


def _is_ring(op: Op) -> bool:
    return op.name == "pipeline" and bool(op.attrs["ring"])


def _place(phases: Sequence[KernelIR], limit: int | None) -> list[Allocation]:
    fields = [[each for each in storages(kernel) if _is_ring(each.op)] for kernel in phases]
    slot = round_up(max(sum(each.size for each in found) for found in fields), _SLOT_ALIGNMENT)
    depth = max((each.copies for found in fields for each in found), default=0)
    end, placed = (slot + 2 * BARRIER_BYTES) * depth, []
    for kernel, found in zip(phases, fields, strict=True):
        others = replace(kernel, body=Block(ops=[op for op in kernel.body.ops if not _is_ring(op)]))
        own, offset = place(others, 0, round_up(end, _SLOT_ALIGNMENT) if storages(others) else end), 0
        for each in found:
            own.buffers[each.key], offset = Extent(offset, slot, depth, each.padded), offset + each.size
            own.barriers[each.op.attrs["name"]] = slot * depth
        end = min((extent.offset for extent in own.scratch.values()), default=own.total)
        placed.append(own)
    ranges = [(role, scratch_range(role, Uses(kernel))) for kernel in phases for role in kernel.roles]
    names = dict.fromkeys(role.attrs["name"] for role, _ in ranges)
    wanted = {name: [max(x[n] for role, x in ranges if role.attrs["name"] == name) for n in (0, 1)] for name in names}
    spare, areas = (limit or 0) - end - sum(least for least, _ in wanted.values()), {}
    for name, (least, most) in wanted.items():
        size = min(most, least + spare // VECTOR_BYTES * VECTOR_BYTES if limit else _SCRATCH_WITHOUT_ROUNDS)
        areas[name] = Extent(end, max(size, least))
        end, spare = end + areas[name].size, spare - (areas[name].size - least)
    return [replace(x, scratch={role: areas[role.attrs["name"]] for role in x.scratch}, total=end) for x in placed]


def least_linked_bytes(
    phases: Sequence[KernelIR], depths: Sequence[Mapping[str, int]], rings: Sequence[str | None]
) -> int:
    """For kernels of one role, whose pipelines are yet to get these depths, and of which `rings` are to be shared."""

    def planned(kernel: KernelIR, depth: Mapping[str, int], ring: str | None) -> KernelIR:
        def changed(op: Op) -> Op:
            return replace(op, attrs=op.attrs | {"depth": depth[op.attrs["name"]], "ring": op.attrs["name"] == ring})

        return replace(kernel, body=Block(ops=[changed(x) if x.name == "pipeline" else x for x in kernel.body.ops]))

    return _place(list(map(planned, phases, depths, rings)), None)[0].total


def allocate_linked(phases: Sequence[KernelIR], target: Target) -> list[Allocation]:
    placed = _place(phases, target.shared.bytes)
    if placed[0].total > target.shared.bytes:
        largest = max(phases, key=lambda kernel: sum(each.size * each.copies for each in storages(kernel)))
        raise Error([overflow(largest, placed[0].total, target)])
    return placed
