"""Limits on the warps, slots and arrays of a kernel, since later stages do some work for each."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from tiledsl.diagnostics import Code, Diagnostic
from tiledsl.ir.limits import MAX_SLOTS, MAX_TILED_ARRAYS, MAX_WARPS
from tiledsl.ir.nodes import KernelIR, Op, root_array
from tiledsl.ir.table import is_reference


def check_counts(kernel: KernelIR, malformed: Collection[Op]) -> Iterator[Diagnostic]:
    # Only a well-typed kernel is sure to have an array behind each reference.
    references = (op for op in kernel.body.walk() if is_reference(op) and not malformed)
    arrays = {root_array(op.result) for op in references if op.result.shape}
    if len(arrays) > MAX_TILED_ARRAYS:
        message = f"the kernel loads or stores tiles of {len(arrays)} arrays, and the limit is {MAX_TILED_ARRAYS}"
        yield Diagnostic(Code.LIMIT, message, kernel.location, "stack the arrays into one, or make several calls")
    warps = 0
    for op in (op for op in kernel.body.ops if op not in malformed):
        if op.name == "pipeline" and op.attrs["depth"] > MAX_SLOTS:
            message = f"a pipeline has {op.attrs['depth']} slots, and the limit is {MAX_SLOTS}"
            yield Diagnostic(Code.LIMIT, message, op.location, "a few slots are enough to hide a copy")
        elif op.name == "role" and warps <= MAX_WARPS < (warps := warps + op.attrs["warps"] * op.attrs["replicas"]):
            message = f"the roles up to here have {warps} warps, far more than a block holds"
            yield Diagnostic(Code.WARPS, message, op.location, "use fewer warps, replicas or roles")
