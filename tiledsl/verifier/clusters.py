"""Uniformity within a cluster: its blocks must make the same multicast copies and the same `cluster_reduce`s.

They take neighbouring iterations along one or two axes of the grid. It is enough that the memory of a multicast does
not depend on an axis along which it is shared, and that no loop or branch around its pipeline's transfers, or around a
`cluster_reduce`, depends on either axis.
"""

from __future__ import annotations

from collections.abc import Iterator

from tiledsl.diagnostics import Diagnostic
from tiledsl.ir.control_flow import controls
from tiledsl.ir.nodes import KernelIR, Op
from tiledsl.ir.types import TileType
from tiledsl.passes.analysis.producers import filled_pipeline, pipeline_of
from tiledsl.verifier.programs import QUEUE_OPERATIONS
from tiledsl.verifier.report import Property, Report, related, unproved
from tiledsl.verifier.symbolic_values import SymbolicValues

CLUSTERS = "clusters"


def check_clusters(kernel: KernelIR) -> Report:
    copies = [op for op in kernel.body.walk() if op.name == "copy_async" and op.attrs["multicast"]]
    reduces = any(op.name == "cluster_reduce" for op in kernel.body.walk())
    if not (copies or reduces) or not kernel.traversal or kernel.traversal.cluster == 1:
        return Report()
    doubts = ((axis, *doubt) for axis in kernel.traversal.cluster_shape for doubt in _differences(kernel, axis, copies))
    doubt = next(doubts, None)
    if not doubt:
        return Report((Property(CLUSTERS, "proved"),))
    from tiledsl.verifier.counterexamples import Calls, first_failing

    axis, op, cause = doubt
    notes = related((cause, "may differ within a cluster")) if cause is not op else ()
    advice = "no loop or branch around this may depend on it" if reduces else "multicast only what is the same along it"
    help = f"clusters lie along axis {axis} of the grid, so {advice}"
    if found := first_failing(kernel, Calls(SymbolicValues(kernel)).across_the_grid()):
        counterexample, observed = found
        diagnostic = Diagnostic(observed.code, observed.message, observed.location, help, notes)
        return Report((Property(CLUSTERS, "refuted", witness=counterexample),), (counterexample.annotate(diagnostic),))
    message = f"cannot prove that the blocks of a cluster agree on this `{op.name}`"
    return Report((Property(CLUSTERS, "unknown"),), (unproved(message, op.location, help, notes),))


def _differences(kernel: KernelIR, axis: int, copies: list[Op]) -> Iterator[tuple[Op, Op]]:
    """Each operation on which the blocks may diverge, with the operation that causes it."""
    symbolic, ops = SymbolicValues(kernel), [*kernel.body.walk()]
    uses, places = symbolic.uses, [op.regions[0].args[axis] for op in ops if op.name == "grid"]
    private = [value for value in uses.inputs if isinstance(value.type, TileType) and symbolic.is_unshared(value)]
    agreed = {op.result for op in ops if op.name == "cluster_reduce" and op.attrs["parts"] == 1}
    varying = uses.dependents([value for value in places + private if value not in agreed], sparing=agreed)
    names = set(map(filled_pipeline, copies))
    reductions = [op for op in ops if op.name == "cluster_reduce"]
    for op in copies + reductions + [op for op in ops if op.name in QUEUE_OPERATIONS and pipeline_of(op) in names]:
        is_shared = op not in reductions and (op not in copies or op.attrs["along"] < 0 or op.attrs["along"] == axis)
        if is_shared and op.operands[op.name == "skip"] in varying:
            yield op, op
        yield from ((op, outer) for outer in uses.ancestors(op) if not varying.isdisjoint(controls(outer)))
