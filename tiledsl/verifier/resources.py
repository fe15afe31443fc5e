"""Whether a schedule fits in a block: its warps, registers, barriers, shared memory and tensor memory."""

from __future__ import annotations

import math

from tiledsl.diagnostics import Code, Diagnostic, Error
from tiledsl.ir.nodes import KernelIR, Op, tile_bytes
from tiledsl.passes.allocation.shared_memory import allocate_shared_memory
from tiledsl.passes.allocation.tensor_memory import allocate_tensor_memory, check_lanes
from tiledsl.passes.allocation.warps import check_warps
from tiledsl.targets import Target
from tiledsl.verifier.report import Property, Report, related

RESOURCES = "resources"


def check_resources(kernel: KernelIR, target: Target) -> Report:
    found, assumptions = [], []
    laid_out = _has_every_layout(kernel)
    for check in (check_warps, allocate_tensor_memory, check_lanes, *[allocate_shared_memory] * laid_out):
        try:
            check(kernel, target)
        except Error as refusal:
            found += refusal.diagnostics
    if not laid_out:
        found += _check_declared_bytes(kernel, target)
        assumptions.append("what the compiler adds fits too; it refuses the kernel otherwise")
    return Report((Property(RESOURCES, "refuted" if found else "proved", tuple(assumptions)),), tuple(found))


def _has_every_layout(kernel: KernelIR) -> bool:
    ops = [*kernel.body.walk()]
    tiles = [result.layout for op in ops for result in op.results if result.is_tile]
    buffers = [op.attrs["layout"] for op in ops if op.name == "shared"]
    fields = [f.layout for op in ops if op.name == "pipeline" for f in op.attrs["fields"] if f.space == "shared"]
    return bool(kernel.roles) and all(tiles + buffers + fields)


def _check_declared_bytes(kernel: KernelIR, target: Target) -> list[Diagnostic]:
    """Without layouts, padding is not known, so this is the least that the buffers can take."""
    rows: list[tuple[int, int, str, Op]] = []
    replicas = 1
    for op in kernel.body.walk():
        replicas = op.attrs["replicas"] if op.name == "role" else replicas
        if op.name == "shared":
            rows.append((replicas, tile_bytes(op.result), op.result.name or "buffer", op))
        elif op.name == "pipeline":
            size = sum(math.prod(f.shape) * f.dtype.itemsize for f in op.attrs["fields"] if f.space == "shared")
            rows.append((op.attrs["depth"], size, op.attrs["name"], op))
    total = sum(count * size for count, size, _, _ in rows)
    if total <= target.shared.bytes:
        return []
    rows.sort(key=lambda row: -row[0] * row[1])
    table = related(*((op, f"`{name}` takes {n} x {size} bytes") for n, size, name, op in rows))
    message = f"the kernel needs at least {total} bytes of shared memory, and {target.name} has {target.shared.bytes}"
    return [
        Diagnostic(Code.SHARED_MEMORY, message, rows[0][3].location, "use smaller tiles or fewer stages", table[:6])
    ]
