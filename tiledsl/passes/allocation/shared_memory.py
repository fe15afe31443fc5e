"""Shared-memory allocation: where each buffer, mbarrier and role's scratch lies.

A role's scratch is where its warps pass values to each other within one operation, such as a layout conversion or a
reduction. An operation that wants more than there is works in several rounds.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from tiledsl.diagnostics import Code, Diagnostic, Error, Related
from tiledsl.integers import round_up
from tiledsl.ir.dtypes import DType
from tiledsl.ir.layouts import SharedLayout
from tiledsl.ir.nodes import KernelIR, Op, tile_bytes
from tiledsl.ir.table import is_atomic, is_rearrangement, is_reduction, is_turn
from tiledsl.ir.types import Shape
from tiledsl.ir.verify.structure import IN_A_TURN
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.layout_conversion import layout_of, moves_of, route
from tiledsl.passes.analysis.liveness import is_pure
from tiledsl.passes.analysis.privatization import BIN_BYTES, Table, private_tables
from tiledsl.passes.analysis.references import Storage, View
from tiledsl.passes.analysis.tma import BOX_ALIGNMENT
from tiledsl.targets import VECTOR_BYTES, WARP, WARPGROUP, Target

BARRIER_BYTES = 8
TILE_QUEUE_SLOTS = 2
TILE_QUEUE_BYTES = 3 * TILE_QUEUE_SLOTS * BARRIER_BYTES
SCRATCH_SKEW = 512
"""A tile in scratch skips 16 bytes after this many, which avoids bank conflicts along a column."""
_USUAL_SCRATCH_BYTES = 33 << 10
_SMALL_DSMEM_BYTES = 4 << 10


@dataclass(frozen=True)
class Extent:
    offset: int
    size: int
    count: int = 1
    """Copies, `size` apart: one for each slot of a pipeline, or each replica of a role."""
    padded: bool = False


@dataclass(frozen=True)
class Allocation:
    buffers: dict[Storage, Extent]
    barriers: dict[str, int]
    """For each pipeline, the offset of its `depth` full barriers, which its empty ones follow."""
    turns: dict[Op, int]
    """For each role that takes turns, the offset of a barrier for each replica."""
    dsmem_buffers: dict[Op, Extent]
    """For each `cluster_reduce`, where the blocks' parts arrive. Two barriers follow."""
    tile_queue: int
    """The offset of the dynamic tile scheduler's slots and barriers."""
    spare_barrier: int
    """The address of the block's tensor memory follows it."""
    scratch: dict[Op, Extent]
    tables: dict[Op, tuple[int, Table]]
    """For each privatized atomic, its table and the offset of that."""
    total: int


def buffer_bytes(dtype: DType, shape: Shape, layout: SharedLayout) -> int:
    return round_up(layout.elements(shape) * dtype.itemsize, _alignment(layout))


def slot_bytes(pipeline: Op) -> int:
    """What one more slot costs."""
    return (
        sum(buffer_bytes(f.dtype, f.shape, f.layout) for f in pipeline.attrs["fields"] if f.layout) + 2 * BARRIER_BYTES
    )


def _alignment(layout: SharedLayout) -> int:
    return 8 * layout.swizzle or BOX_ALIGNMENT


def scratch_bytes(op: Op, warps: int, uses: Uses) -> int:
    """How much scratch an operation needs to finish in one round."""
    tiles = [value for value in op.operands if value.is_tile]
    if is_rearrangement(op) and tiles:
        tiles = [v for v, move in zip(op.operands, moves_of(op, warps), strict=True) if route(move).reach == "warps"]
    if op.name in (*is_rearrangement, "take", "print"):
        size = max(map(tile_bytes, tiles[: 1 if op.name == "take" else None]), default=0)
        return round_up(size, SCRATCH_SKEW) // SCRATCH_SKEW * (SCRATCH_SKEW + VECTOR_BYTES)
    if is_reduction(op):
        layout, axis = layout_of(op.operands[0], warps), op.attrs["axis"]
        if across := [mode.stride for mode in layout.warps if mode.dim == axis]:
            # Warps exchange only the totals of what a thread has already combined. Spare scratch would shrink L1.
            along = (mode for mode in layout.registers if mode.dim == axis)
            combined = math.prod(mode.size for mode in along if op.name == "reduce" or mode.stride < min(across))
            width = max(4, *(value.dtype.itemsize for value in op.operands))
            return layout.register_count // combined * len(op.operands) * warps * WARP * width
    if is_atomic(op) and uses.users[op.result]:
        layout = layout_of(op.result, warps)
        if any(mode.dim is None for mode in layout.warps):
            return layout.register_count * warps * WARP * 8
    return 0


def padded_part(op: Op) -> Shape:
    """The shape in which a block's part lies in a DSMEM buffer. Wide rows are padded against bank conflicts."""
    *rows, columns = op.result.shape
    return (*rows, columns + 8 * (math.prod(rows) > 1 and columns % 32 == 0))


def _dsmem_buffer(op: Op, kernel: KernelIR, offset: int) -> Extent:
    assert kernel.traversal
    size = kernel.traversal.cluster * round_up(math.prod(padded_part(op)) * op.result.dtype.itemsize, VECTOR_BYTES)
    return Extent(round_up(offset, VECTOR_BYTES), size, 2 if size <= _SMALL_DSMEM_BYTES else 1)


def turn_takers(role: Op) -> int:
    """How many take turns in a role: its replicas, or its warpgroups."""
    by_warpgroups = any(op.attrs.get("among") == "warpgroups" for op in role.walk())
    return max(role.attrs["warps"] // WARPGROUP, 1) if by_warpgroups else int(role.attrs["replicas"])


def may_block_warpgroups(op: Op, role: Op, uses: Uses) -> bool:
    """Whether `op` may wait for other warpgroups, which would deadlock if they are waiting for this one's turn."""
    if op.name == "dot_async":  # Other buffers than slots have barriers around them.
        return not all(View.of(value).slot for value in op.operands[:2] if not value.is_tile)
    harmless = op.name in IN_A_TURN or is_pure(op)
    return not harmless or bool(scratch_bytes(op, role.attrs["warps"], uses))


def scratch_range(role: Op, uses: Uses) -> tuple[int, int]:
    """The least scratch that a role can work with, and the most that is worth giving it."""
    warps = role.attrs["warps"]
    wanted = round_up(max(scratch_bytes(op, warps, uses) for op in role.walk()), VECTOR_BYTES)
    least = max(warps * WARP * 8, 2 * SCRATCH_SKEW, wanted // 16)
    return min(wanted, round_up(least, VECTOR_BYTES)), min(wanted, _USUAL_SCRATCH_BYTES)


class _Storage(NamedTuple):
    key: Storage
    op: Op
    layout: SharedLayout
    size: int
    copies: int
    padded: bool


def storages(kernel: KernelIR) -> list[_Storage]:
    found, replicas = [], 1
    for op in kernel.body.walk():
        replicas = op.attrs["replicas"] if op.name == "role" else replicas
        declared: list[tuple[Storage, DType, Shape, SharedLayout]] = []
        if op.name == "shared":
            declared = [(op.result, op.result.dtype, op.result.shape, op.attrs["layout"])]
        elif op.name == "pipeline":
            declared = [
                ((op.attrs["name"], f.name), f.dtype, f.shape, f.layout) for f in op.attrs["fields"] if f.layout
            ]
        for key, dtype, shape, layout in declared:
            size, padded = buffer_bytes(dtype, shape, layout), layout.elements(shape) > math.prod(layout.held(shape))
            found.append(_Storage(key, op, layout, size, op.attrs.get("depth", replicas), padded))
    return sorted(found, key=lambda storage: -_alignment(storage.layout))


def place(kernel: KernelIR, limit: int, start: int = 0) -> Allocation:
    end, buffers, barriers, turns, scratch = start, {}, {}, {}, {}
    for storage in storages(kernel):
        buffers[storage.key] = Extent(end, storage.size, storage.copies, storage.padded)
        end += storage.size * storage.copies
    dsmem_buffers = {}
    for op in (op for op in kernel.body.walk() if op.name == "cluster_reduce"):
        extent = dsmem_buffers[op] = _dsmem_buffer(op, kernel, end)
        end = extent.offset + extent.size * extent.count + 2 * BARRIER_BYTES
    for op in kernel.body.ops:
        if op.name == "pipeline":
            barriers[op.attrs["name"]] = end
            end += 2 * op.attrs["depth"] * BARRIER_BYTES
        elif any(is_turn(inner) for inner in op.walk()):
            turns[op] = end
            end += turn_takers(op) * BARRIER_BYTES
    tile_queue = end
    spare_barrier = end = end + TILE_QUEUE_BYTES * bool(kernel.traversal and kernel.traversal.dynamic)
    uses_tensor_memory = any(each.space == "tensor" for op in kernel.body.ops for each in op.attrs.get("fields", ()))
    end = round_up(end + BARRIER_BYTES * (1 + uses_tensor_memory), VECTOR_BYTES) if end else 0
    uses, tables = Uses(kernel), {}
    for op, table in private_tables(kernel).items():
        tables[op], end = (end, table), end + round_up(table.bins * BIN_BYTES, VECTOR_BYTES)
    ranges = {role: scratch_range(role, uses) for role in kernel.roles}
    spare = limit - end - sum(least * role.attrs["replicas"] for role, (least, _) in ranges.items())
    for role, (least, most) in ranges.items():
        count = role.attrs["replicas"]
        extra = max(min(most - least, spare // count // VECTOR_BYTES * VECTOR_BYTES), 0)
        scratch[role] = Extent(end, least + extra, count)
        end, spare = end + (least + extra) * count, spare - extra * count
    return Allocation(buffers, barriers, turns, dsmem_buffers, tile_queue, spare_barrier, scratch, tables, end)


def least_shared_bytes(kernel: KernelIR, replicas: int = 1, other_roles: int = 0) -> int:
    """What a one-role kernel will need once it has `replicas`, and `other_roles` with their own scratch."""
    allocation = place(kernel, 0)
    scratch = sum(extent.size for extent in allocation.scratch.values())
    own = scratch + sum(extent.size for key, extent in allocation.buffers.items() if not isinstance(key, tuple))
    others = other_roles * max(scratch, 2 * SCRATCH_SKEW)
    return allocation.total + (replicas - 1) * own + others + 4 * BARRIER_BYTES


def allocate_shared_memory(kernel: KernelIR, target: Target) -> Allocation:
    resident = kernel.traversal.resident if kernel.traversal else 0
    allocation = place(kernel, target.shared.bytes_for(resident or 1))
    if allocation.total > target.shared.bytes:
        raise Error([overflow(kernel, allocation.total, target)])
    return allocation


def overflow(kernel: KernelIR, total: int, target: Target) -> Diagnostic:
    table = []
    for key, op, _, size, count, _ in storages(kernel):
        name = ".".join(key) if isinstance(key, tuple) else key.name or "buffer"
        if op.location:
            table.append((size * count, Related(op.location, f"`{name}` takes {count} x {size} bytes")))
    related = tuple(row for _, row in sorted(table, key=lambda row: -row[0])[:6])
    message = f"the kernel needs {total} bytes of shared memory, and {target.name} has {target.shared.bytes}"
    location = related[0].location if related else kernel.location
    return Diagnostic(Code.SHARED_MEMORY, message, location, "use smaller tiles or fewer stages", related)
