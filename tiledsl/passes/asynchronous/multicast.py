"""TMA multicast: the blocks of a cluster load once what they all read, which saves L2 bandwidth.

With a cluster along `j`, its blocks read the same tile of `a`, so each loads a part of that for all:

    copy_async(a[i, k], slot.a)    =>    copy_async(a[i, k], slot.a, multicast=true)
    copy_async(b[k, j], slot.b)          copy_async(b[k, j], slot.b)

In a cluster that lies along both axes, `a` is shared `along` the second and `b` along the first.
"""

from __future__ import annotations

from collections.abc import Mapping

from tiledsl.ir.control_flow import controls
from tiledsl.ir.nodes import KernelIR, Op, Traversal
from tiledsl.passes.analysis.def_use import Uses, varying_along
from tiledsl.passes.analysis.producers import filled_pipeline
from tiledsl.passes.analysis.references import Storage, View
from tiledsl.passes.rewrite import set_attributes


def _pipelined_loads(kernel: KernelIR) -> dict[Op, Storage]:
    """Each copy into a slot, and the field that it fills."""
    copies = (op for op in kernel.body.walk() if op.name == "copy_async" and filled_pipeline(op))
    return {op: View.of(op.operands[1]).storage for op in copies}


def common_loads(kernel: KernelIR, traversal: Traversal) -> dict[Storage, int]:
    """The fields that blocks of a cluster fill alike, each with the axis along which they do, or -1 for all blocks."""
    uses, copies = Uses(kernel), _pipelined_loads(kernel)
    found: dict[Storage, int] = {}
    for axis in traversal.cluster_shape:
        differs = varying_along(kernel, uses, [axis])
        # A block that waits for its neighbour at one pipeline must not be far behind it at another.
        if any(not differs.isdisjoint(controls(outer)) for op in copies for outer in uses.ancestors(op)):
            return {}
        for field in set(copies.values()) - {field for op, field in copies.items() if op.operands[0] in differs}:
            found[field] = -1 if field in found or len(traversal.cluster_shape) == 1 else axis
    return found


def multicast_loads(kernel: KernelIR, fields: Mapping[Storage, int]) -> KernelIR:
    common = ((op, fields[field]) for op, field in _pipelined_loads(kernel).items() if field in fields)
    return set_attributes(kernel, {op: {"multicast": True, "along": along} for op, along in common})
