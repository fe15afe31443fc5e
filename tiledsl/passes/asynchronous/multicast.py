"""TMA multicast: the blocks of a cluster load once what they all read, which saves L2 bandwidth.

With a cluster along `j`, its blocks read the same tile of `a`, so each loads a part of that for all:

    copy_async(a[i, k], slot.a)    =>    copy_async(a[i, k], slot.a, multicast=true)
    copy_async(b[k, j], slot.b)          copy_async(b[k, j], slot.b)

It applies only with `cluster=`. On an H100 it gains 7% on large GEMMs with 128x128 tiles, but loses up to 27% on small
ones.
"""

from __future__ import annotations

from collections.abc import Set

from tiledsl.ir.control_flow import controls
from tiledsl.ir.nodes import KernelIR, Op, Traversal
from tiledsl.ir.table import is_atomic
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.producers import filled_pipeline
from tiledsl.passes.analysis.references import Storage, View
from tiledsl.passes.rewrite import set_attributes


def _pipelined_loads(kernel: KernelIR) -> dict[Op, Storage]:
    """Each copy into a slot, and the field that it fills."""
    copies = (op for op in kernel.body.walk() if op.name == "copy_async" and filled_pipeline(op))
    return {op: View.of(op.operands[1]).storage for op in copies}


def common_loads(kernel: KernelIR, traversal: Traversal) -> set[Storage]:
    """The fields that neighbours along the fastest axis fill alike, in pipelines that they use equally often."""
    uses, ops = Uses(kernel), list(kernel.body.walk())
    own = [op.regions[0].args[traversal.fastest] for op in ops if op.name == "grid"]
    differs = uses.dependents(own + [result for op in ops if is_atomic(op) for result in op.results])
    copies = _pipelined_loads(kernel)
    # A block that waits for its neighbour at one pipeline must not be far behind it at another.
    if any(not differs.isdisjoint(controls(outer)) for op in copies for outer in uses.ancestors(op)):
        return set()
    return set(copies.values()) - {field for op, field in copies.items() if op.operands[0] in differs}


def multicast_loads(kernel: KernelIR, fields: Set[Storage]) -> KernelIR:
    common = (op for op, field in _pipelined_loads(kernel).items() if field in fields)
    return set_attributes(kernel, {op: {"multicast": True} for op in common})
