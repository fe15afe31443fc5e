"""Shared-memory layouts: each buffer's contiguous axis, swizzle and padding, from how it is filled and read.

TMA and the tensor cores each need a certain axis to be contiguous, and the widest swizzle that fits avoids the most
bank conflicts.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace

from tiledsl.integers import round_up
from tiledsl.ir.dtypes import DType
from tiledsl.ir.layouts import SharedLayout
from tiledsl.ir.nodes import KernelIR, Op
from tiledsl.ir.table import is_mma, is_shared_access
from tiledsl.ir.types import Field, Shape, SharedType
from tiledsl.passes.analysis.mma import TensorCores, k_step, needs_k_major
from tiledsl.passes.analysis.pairs import halved_fields
from tiledsl.passes.analysis.references import Reference, Storage, View, access_target
from tiledsl.passes.analysis.tensor_memory import TensorMatrix
from tiledsl.passes.analysis.tma import array_obstacle
from tiledsl.passes.rewrite import set_attributes
from tiledsl.targets import VECTOR_BYTES, Target

WIDE_ROW_BYTES = 64
"""TMA is slow on narrower boxes, so a head dim of 72 or 80 is padded to 96."""


@dataclass
class _Needs:
    axes: list[tuple[int, int]] = field(default_factory=list)
    """(priority, contiguous axis). A K-major dot's comes first, then a copy's, a tile's, and any other dot's."""
    extents: dict[int, int] = field(default_factory=dict)
    """What the tensor cores read along each axis."""
    starts: dict[int, int] = field(default_factory=lambda: defaultdict(int))
    """The common divisor of the places where views start and end."""
    clipped: list[bool] = field(default_factory=list)
    """For each copy, whether TMA could load it in boxes that are wider than the tile."""
    by_rows: list[bool] = field(default_factory=list)
    """For each read in a phase, whether neighbouring lanes take neighbouring vectors, so that it needs no swizzle."""
    holds_scales: bool = False

    def is_read_by_tensor_cores(self, view: View, read: dict[int, int], k_dim: int, target: Target) -> None:
        for dim, extent in read.items():
            axis = view.axes[dim]
            self.extents[axis] = max(self.extents.get(axis, 0), view.starts[axis] + extent)
        self.axes.append((0 if needs_k_major(target.mma, view.dtype) else 3, view.axes[k_dim]))


def _gather_needs(kernel: KernelIR, target: Target) -> dict[Storage, _Needs]:
    needs: dict[Storage, _Needs] = defaultdict(_Needs)
    for role in kernel.roles:
        cores = TensorCores.of(role, target)
        for op in role.walk():
            if not is_shared_access(op):
                continue
            for number, operand in enumerate(op.operands):
                if not isinstance(operand.type, SharedType) or operand.in_tensor_memory:
                    continue
                view = View.of(operand)
                need = needs[view.storage]
                for axis in range(len(view.shape)):
                    if view.extent(axis) < view.storage_shape[axis]:
                        need.starts[axis] = math.gcd(need.starts[axis], view.grain(axis), view.extent(axis))
                if ref := access_target(op):
                    reference = Reference.of(ref)
                    need.axes.append((1, view.axis_of(reference.likely_contiguous_dim, reference)))
                    by_tma = target.copy.is_bulk and view.slot and not array_obstacle(reference, target.copy)
                    need.clipped.append(bool(by_tma) and reference.ends_with_row)
                elif is_mma(op) and number > 1:
                    need.holds_scales = True
                elif op.name == "dot_into":
                    read = {1 - number: round_up(view.shape[1 - number], k_step(target.mma, view.dtype))}
                    read[number] = TensorMatrix(op.operands[2].dtype, op.operands[2].shape).padded_shape[number]
                    need.is_read_by_tensor_cores(view, read, 1 - number, target)
                elif op.name != "dot_async":
                    layout = (op.result if op.name == "read" else op.operands[1]).layout
                    runs = [d for d in range(len(view.shape)) if layout and layout.run_length(d) > 1]
                    need.axes += [(2, view.axes[dim]) for dim in runs]
                    along = math.prod(m.size for m in layout.lanes if m.dim == len(view.shape) - 1) if layout else 0
                    need.by_rows += [along >= 8 and len(view.shape) - 1 in runs] * kernel.is_phase
                elif not cores.obstacle(op) and op.result.layout:
                    k_dim = 1 - number
                    read = {k_dim: round_up(view.shape[k_dim], k_step(target.mma, view.dtype))}
                    read[number] = op.result.layout.extent(number)
                    need.is_read_by_tensor_cores(view, read, k_dim, target)
                    tiling = next((t for t in cores.tilings(op) if t.accumulator == op.result.layout), None)
                    if number and tiling and tiling.by_columns > 1 and tiling.columns % target.mma.column_share:
                        need.starts[view.axes[1]] = math.gcd(need.starts[view.axes[1]], tiling.columns)
    return needs


def _choose(dtype: DType, shape: Shape, needs: _Needs, target: Target) -> SharedLayout:
    if needs.holds_scales:
        return SharedLayout(len(shape) - 1, shape[-1])
    axis = min(needs.axes, key=lambda wish: wish[0])[1] if needs.axes else len(shape) - 1
    columns, rows = shape[axis], math.prod(shape) // shape[axis]
    if needs.extents:
        columns = round_up(max(columns, needs.extents[axis]), k_step(target.mma, dtype))
        if (
            needs.clipped
            and all(needs.clipped)
            and not needs.starts[axis]
            and columns * dtype.itemsize > WIDE_ROW_BYTES
        ):
            columns = round_up(columns, WIDE_ROW_BYTES // dtype.itemsize)
        rows = round_up(max(rows, needs.extents[1 - axis]), 8)
    padding = (rows if rows * shape[axis] > math.prod(shape) else 1, columns if columns > shape[axis] else 1)
    is_wide = needs.by_rows and all(needs.by_rows) and not needs.extents and not needs.starts[axis]
    for divided in () if is_wide and axis == len(shape) - 1 else (math.gcd(columns, needs.starts[axis]), columns):
        for swizzle in target.shared.swizzles if rows % 8 == 0 else ():
            if divided * dtype.itemsize % swizzle == 0:
                return SharedLayout(axis, swizzle // dtype.itemsize, swizzle, *padding)
    fitting = (
        n for n in range(target.copy.max_box, 0, -1) if columns % n == 0 and n * dtype.itemsize % VECTOR_BYTES == 0
    )
    return SharedLayout(axis, next(fitting, columns))


def _for_field(field: Field, needs: _Needs, halved: int, target: Target) -> SharedLayout | None:
    if field.layout or field.space == "tensor":
        return field.layout
    if halved < 0 or field.shape[halved] % 2:
        return _choose(field.dtype, field.shape, needs, target)
    needs.extents[halved] //= 2
    half = SharedLayout(0, 1, halved=halved).held(field.shape)
    return replace(_choose(field.dtype, half, needs, target), halved=halved)


def infer_shared_layouts(kernel: KernelIR, target: Target, pair: bool = False) -> KernelIR:
    needs = _gather_needs(kernel, target)
    halved = halved_fields(kernel) if pair or (kernel.traversal and kernel.traversal.pair) else {}
    changes: dict[Op, dict[str, object]] = {}
    for op in kernel.body.walk():
        if op.name == "shared" and not op.attrs["layout"]:
            changes[op] = {"layout": _choose(op.result.dtype, op.result.shape, needs[op.result], target)}
        elif op.name == "pipeline":
            name, fields = op.attrs["name"], op.attrs["fields"]
            chosen = (_for_field(f, needs[name, f.name], halved.get((name, f.name), -1), target) for f in fields)
            changes[op] = {"fields": tuple(replace(f, layout=each) for f, each in zip(fields, chosen, strict=True))}
    return set_attributes(kernel, changes)
