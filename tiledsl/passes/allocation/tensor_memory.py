"""Tensor-memory allocation: the columns of each field, within the one allocation that a block makes.

The tensor cores read block scales from there too. Each slot of a field of scales has columns of its own, so that a
copy into them follows the dots that read the last ones, as the slot's refill does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tiledsl.diagnostics import Code, Diagnostic, Error, Related, error
from tiledsl.ir.block_scales import ATOM_BYTES, ATOM_SCALES
from tiledsl.ir.nodes import KernelIR, Op
from tiledsl.ir.table import is_shared_access, scales_of
from tiledsl.passes.analysis.references import Storage, View
from tiledsl.passes.analysis.tensor_memory import TensorMatrix
from tiledsl.targets import WARPGROUP, Target


class Columns(NamedTuple):
    first: int
    each: int
    """Of one slot."""


@dataclass(frozen=True)
class TensorAllocation:
    fields: dict[Storage, Columns]
    total: int
    """As the block asks for it: a power of two, or 0."""


def slot_columns(kernel: KernelIR) -> Iterator[tuple[Op, str, int]]:
    """Each pipeline and field that takes columns, and how many for one slot. Accumulators come first."""
    dots = (op for op in kernel.body.walk() if op.name == "dot_into")
    scales = {View.of(value).storage for dot in dots for value in scales_of(dot)}
    fields = [(op, field) for op in kernel.body.ops if op.name == "pipeline" for field in op.attrs["fields"]]
    for op, field in sorted(fields, key=lambda each: -each[1].dtype.bits):
        if field.space == "tensor":
            yield op, field.name, TensorMatrix(field.dtype, field.shape).columns
        elif (op.attrs["name"], field.name) in scales:
            yield op, field.name, math.prod(field.shape) // ATOM_BYTES * ATOM_SCALES


def allocate_tensor_memory(kernel: KernelIR, target: Target) -> TensorAllocation:
    found, end, fields = list(slot_columns(kernel)), 0, dict[Storage, Columns]()
    if not found:
        return TensorAllocation({}, 0)
    if not (memory := target.tensor_memory):
        message = f"{target.name} has no tensor memory"
        raise error(Code.ARCHITECTURE, message, found[0][0].location, "compile for sm_100, or from the serial form")
    for op, name, each in found:
        fields[op.attrs["name"], name], end = Columns(end, each), end + each * op.attrs["depth"]
    total = max(1 << (end - 1).bit_length(), memory.least_columns)
    resident = max(kernel.traversal.resident, 1) if kernel.traversal else 1
    if total * resident <= memory.columns:
        return TensorAllocation(fields, total)
    shared = f" for {resident} resident blocks, which each take a power of two" * (resident > 1)
    message = f"the kernel needs {end} columns of tensor memory, and {target.name} has {memory.columns}{shared}"
    table = tuple(
        Related(op.location, f"`{op.attrs['name']}.{name}` takes {op.attrs['depth']} x {each} columns")
        for op, name, each in found[:6]
        if op.location
    )
    raise Error(
        [Diagnostic(Code.TENSOR_MEMORY, message, found[0][0].location, "use smaller tiles or fewer slots", table)]
    )


def check_lanes(kernel: KernelIR, target: Target) -> None:
    """One warp issues dots, and each other reaches only its quarter of the lanes."""
    roles = {op: role.attrs for role in kernel.roles for op in role.walk()}
    for op in (
        op for op in kernel.body.walk() if is_shared_access(op) and any(v.in_tensor_memory for v in op.operands)
    ):
        warps, replicas = (roles[op]["warps"], roles[op]["replicas"]) if op in roles else (0, 0)
        if op.name == "dot_into":
            if (warps, replicas) != (1, 1):
                message = "one thread issues a dot into tensor memory, so it needs a role of one warp"
                raise error(
                    Code.TENSOR_MEMORY, message, op.location, "pass the sums to another role, through their pipeline"
                )
        elif not warps or warps % WARPGROUP:
            message = (
                f"a warp reaches only 32 of tensor memory's 128 lanes, so `{op.name}` needs a role of whole warpgroups"
            )
            raise error(Code.TENSOR_MEMORY, message, op.location, f"give it a multiple of {WARPGROUP} warps")
        elif op.results and op.result.layout not in (
            None,
            TensorMatrix(op.result.dtype, op.result.shape).layout(warps),
        ):
            message = "in this layout, the role's warps cannot read their elements from their lanes of tensor memory"
            raise error(Code.TENSOR_MEMORY, message, op.location, "leave the layout out, and `convert` the tile")
