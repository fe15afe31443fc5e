"""The blocks of a cluster share their multicast copies and meet to reduce, so they must do both alike.

They take neighbouring iterations along the grid's fastest axis. It is enough that nothing about a multicast pipeline
depends on that axis: neither the memory that is copied, nor the loops and branches around any of its transfers. Nor
may those around a `cluster_reduce`.
"""

from __future__ import annotations

from collections.abc import Iterator

from tiledsl.diagnostics import Code, Diagnostic, Related
from tiledsl.ir.nodes import KernelIR, Op
from tiledsl.ir.types import TileType
from tiledsl.passes.analysis.def_use import controls
from tiledsl.passes.analysis.references import View
from tiledsl.verifier.programs import QUEUE_OPERATIONS, pipeline_name
from tiledsl.verifier.report import Property, Report
from tiledsl.verifier.symbolic_values import Meanings

CLUSTERS = "clusters"


def check_clusters(kernel: KernelIR) -> Report:
    copies = [op for op in kernel.body.walk() if op.name == "copy_async" and op.attrs["multicast"]]
    meets = any(op.name == "cluster_reduce" for op in kernel.body.walk())
    if not (copies or meets) or not kernel.traversal or kernel.traversal.cluster == 1:
        return Report()
    doubt = next(_differences(kernel, kernel.traversal.fastest, copies), None)
    if not doubt:
        return Report((Property(CLUSTERS, "proved"),))
    from tiledsl.verifier.counterexamples import Calls, first_failing

    op, cause = doubt
    related = (Related(cause.location, "may differ within a cluster"),) if cause.location and cause is not op else ()
    advice = "no loop or branch around this may depend on it" if meets else "multicast only what is the same along it"
    help = f"clusters lie along axis {kernel.traversal.fastest} of the grid, so {advice}"
    if found := first_failing(kernel, Calls(kernel, Meanings(kernel, {})).across_the_grid()):
        witness, observed = found
        diagnostic = Diagnostic(observed.code, f"{observed.message} (with {witness})", observed.location, help, related)
        return Report((Property(CLUSTERS, "refuted", witness=witness),), (diagnostic,))
    message = f"cannot prove that the blocks of a cluster agree on this `{op.name}`"
    diagnostic = Diagnostic(Code.UNPROVED, message, op.location, help, related, "warning")
    return Report((Property(CLUSTERS, "unknown"),), (diagnostic,))


def _differences(kernel: KernelIR, axis: int, copies: list[Op]) -> Iterator[tuple[Op, Op]]:
    """Each operation that the blocks may not do alike, with the one that makes it so."""
    meanings, ops = Meanings(kernel, {}), [*kernel.body.walk()]
    uses, places = meanings.uses, [op.regions[0].args[axis] for op in ops if op.name == "grid"]
    private = [value for value in uses.inputs if isinstance(value.type, TileType) and meanings.is_unshared(value)]
    agreed = {op.result for op in ops if op.name == "cluster_reduce" and op.attrs["parts"] == 1}
    varying = uses.dependents([value for value in places + private if value not in agreed], sparing=agreed)
    storages = (View.of(copy.operands[1]).storage for copy in copies)
    names = {storage[0] for storage in storages if isinstance(storage, tuple)}
    meetings = [op for op in ops if op.name == "cluster_reduce"]
    for op in copies + meetings + [op for op in ops if op.name in QUEUE_OPERATIONS and pipeline_name(op) in names]:
        if op not in meetings and op.operands[op.name == "skip"] in varying:
            yield op, op
        yield from ((op, outer) for outer in uses.ancestors(op) if not varying.isdisjoint(controls(outer)))
