"""The blocks of a cluster share their multicast copies, so they must make the same ones.

They take neighbouring iterations along the grid's fastest axis. It is enough that nothing about a multicast pipeline
depends on that axis: neither the memory that is copied, nor the loops and branches around any of its transfers.
"""

from __future__ import annotations

from collections.abc import Iterator

from tiledsl.diagnostics import Code, Diagnostic, Related
from tiledsl.ir.nodes import Kernel, Op
from tiledsl.ir.types import TileType
from tiledsl.passes.memory import View
from tiledsl.passes.uses import controls
from tiledsl.verifier.meanings import Meanings
from tiledsl.verifier.programs import QUEUE_OPERATIONS, pipeline_name
from tiledsl.verifier.report import Property, Report

MULTICAST = "multicast"


def check_multicast(kernel: Kernel) -> Report:
    copies = [op for op in kernel.body.walk() if op.name == "copy_async" and op.attrs["multicast"]]
    if not copies or not kernel.traversal or kernel.traversal.cluster == 1:
        return Report()
    doubt = next(_differences(kernel, kernel.traversal.fastest, copies), None)
    if not doubt:
        return Report((Property(MULTICAST, "proved"),))
    from tiledsl.verifier.witnesses import Calls, first_failing

    op, cause = doubt
    related = (Related(cause.location, "may differ within a cluster"),) if cause.location and cause is not op else ()
    help = (
        f"clusters lie along axis {kernel.traversal.fastest} of the grid, so multicast only what is the same along it"
    )
    if found := first_failing(kernel, Calls(kernel, Meanings(kernel, {})).across_the_grid()):
        witness, observed = found
        diagnostic = Diagnostic(observed.code, f"{observed.message} (with {witness})", observed.location, help, related)
        return Report((Property(MULTICAST, "refuted", witness=witness),), (diagnostic,))
    message = f"cannot prove that the blocks of a cluster agree on this `{op.name}`"
    diagnostic = Diagnostic(Code.UNPROVED, message, op.location, help, related, "warning")
    return Report((Property(MULTICAST, "unknown"),), (diagnostic,))


def _differences(kernel: Kernel, axis: int, copies: list[Op]) -> Iterator[tuple[Op, Op]]:
    """Each operation that the blocks may not do alike, with the one that makes it so."""
    meanings, ops = Meanings(kernel, {}), [*kernel.body.walk()]
    uses, places = meanings.uses, [op.regions[0].args[axis] for op in ops if op.name == "grid"]
    private = [value for value in uses.inputs if isinstance(value.type, TileType) and meanings.is_unshared(value)]
    varying = uses.dependents(places + private)
    storages = (View.of(copy.operands[1]).storage for copy in copies)
    names = {storage[0] for storage in storages if isinstance(storage, tuple)}
    for op in copies + [op for op in ops if op.name in QUEUE_OPERATIONS and pipeline_name(op) in names]:
        if op.operands[op.name == "skip"] in varying:
            yield op, op
        yield from ((op, outer) for outer in uses.ancestors(op) if not varying.isdisjoint(controls(outer)))
