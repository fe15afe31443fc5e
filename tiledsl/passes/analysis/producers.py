"""Which pipelines a producer warp could fill, because their contents do not depend on the consumers' work."""

from __future__ import annotations

from collections.abc import Container

from tiledsl.ir.control_flow import controls
from tiledsl.ir.launch import written_arrays
from tiledsl.ir.nodes import KernelIR, Op, Value, root_array
from tiledsl.ir.table import is_control_flow, is_elementwise, is_mma, is_producer_step, is_reference
from tiledsl.ir.types import PipelineType, SharedType
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.references import View, access_target

_ADDRESS_ARITHMETIC = (
    "constant",
    "iota",
    "broadcast",
    "reshape",
    "convert",
    "span",
    "window",
    "stride",
    "restride",
    "subsample",
    "im2col",
    "scratch",
    "stack",
)


def pipeline_of(op: Op) -> str:
    assert isinstance(op.operands[0].type, PipelineType)
    return op.operands[0].type.name


def filled_pipeline(op: Op) -> str | None:
    """The pipeline that an operation helps to fill."""
    if is_producer_step(op):
        return pipeline_of(op)
    target = op.operands[op.name == "copy_async"] if op.name in ("copy_async", "write") else None
    storage = View.of(target).storage if target and isinstance(target.type, SharedType) else None
    return storage[0] if isinstance(storage, tuple) else None


def addressing(kernel: KernelIR, uses: Uses) -> set[Value]:
    """What indices, trip counts and conditions are computed from."""
    roots = [value for op in kernel.body.walk() if is_reference(op) for value in op.operands]
    return uses.sources(roots + [value for op in kernel.body.walk() if is_control_flow(op) for value in controls(op)])


class Producers:
    """`pipelined` are loaded tiles that will go through shared memory, where a loader does not read them."""

    def __init__(self, kernel: KernelIR, uses: Uses, pipelined: Container[Value] = ()) -> None:
        self._uses, ops, written = uses, list(kernel.body.walk()), written_arrays(kernel)
        ordered = [op for op in ops if is_mma(op) or ((ref := access_target(op)) and root_array(ref) in written)]
        self._accumulated = uses.dependents(result for op in ordered for result in op.results)

        def is_for_loader(op: Op) -> bool:
            if op.name == "load":
                return root_array(op.operands[0]) not in written and op.result not in pipelined
            return is_elementwise(op) or is_control_flow(op) or is_reference(op) or op.name in _ADDRESS_ARITHMETIC

        self._computed = uses.dependents(result for op in ops if not is_for_loader(op) for result in op.results)

    def _guards(self, op: Op) -> list[Value]:
        return [value for outer in self._uses.ancestors(op) for value in controls(outer)]

    def can_load(self, load: Op) -> bool:
        """Whether a loader can work out the address of a load or copy, and when it runs."""
        return self._computed.isdisjoint([load.operands[0], *self._guards(load)])

    def can_compute(self, tile: Value) -> bool:
        """Whether a helper can compute a tile, because it follows from read-only loads alone."""
        return tile.op is not None and self._accumulated.isdisjoint([tile, *self._guards(tile.op)])


def possible_producers(kernel: KernelIR) -> dict[str, str]:
    """For each pipeline that a producer could fill, which: "loader" or "helper"."""
    fills = [(op, name) for op in kernel.body.walk() if not is_producer_step(op) and (name := filled_pipeline(op))]
    if not fills:
        return {}
    producers = Producers(kernel, Uses(kernel))
    loaded = {name: "loader" for op, name in fills if op.name == "copy_async" and producers.can_load(op)}
    return loaded | {
        name: "helper" for op, name in fills if op.name == "write" and producers.can_compute(op.operands[1])
    }
