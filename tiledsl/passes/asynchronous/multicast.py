"""Let the blocks of a cluster load once what they all read."""

from __future__ import annotations

from collections.abc import Set

from tiledsl.ir.nodes import KernelIR, Op, Traversal
from tiledsl.passes.analysis.def_use import Uses, controls
from tiledsl.passes.analysis.producers import filled_pipeline
from tiledsl.passes.analysis.references import Storage, View
from tiledsl.passes.rewrite import Rewriter


def common_loads(kernel: KernelIR, traversal: Traversal) -> set[Storage]:
    """The fields that neighbours along the fastest axis fill alike, in pipelines that they use equally often."""
    uses, ops = Uses(kernel), list(kernel.body.walk())
    own = [op.regions[0].args[traversal.fastest] for op in ops if op.name == "grid"]
    differs = uses.dependents(own + [result for op in ops if op.name.startswith("atomic") for result in op.results])
    copies = [op for op in ops if op.name == "copy_async" and filled_pipeline(op)]
    # A block that waits for its neighbour at one pipeline must not be far behind it at another.
    if any(not differs.isdisjoint(controls(outer)) for op in copies for outer in uses.ancestors(op)):
        return set()
    fields = [(View.of(op.operands[1]).storage, op.operands[0] in differs) for op in copies]
    return {field for field, _ in fields} - {field for field, varies in fields if varies}


def multicast_loads(kernel: KernelIR, fields: Set[Storage]) -> KernelIR:
    return _Multicast(kernel, fields).run()


class _Multicast(Rewriter):
    def __init__(self, kernel: KernelIR, fields: Set[Storage]) -> None:
        super().__init__(kernel)
        self.fields = fields

    def visit(self, op: Op) -> None:
        shared = op.name == "copy_async" and filled_pipeline(op) and View.of(op.operands[1]).storage in self.fields
        self.amend(op, {"multicast": True} if shared else {})
