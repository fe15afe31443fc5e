"""Which pipelines a producer warp could fill, because their contents do not depend on the consumers' work."""

from __future__ import annotations

from collections.abc import Container

from tiledsl.ir.control_flow import controls
from tiledsl.ir.launch import written_arrays
from tiledsl.ir.nodes import KernelIR, Op, Value, root_array
from tiledsl.ir.table import is_control_flow, is_elementwise, is_mma, is_producer_step, is_reference, written_buffer
from tiledsl.ir.types import PipelineType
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
    "flags",
    "after_flag",
)


def pipeline_of(op: Op) -> str:
    assert isinstance(op.operands[0].type, PipelineType)
    return op.operands[0].type.name


def has_tensor_memory(pipeline: Value) -> bool:
    return isinstance(pipeline.type, PipelineType) and pipeline.type.has_tensor_memory


def is_product(op: Op) -> bool:
    """Whether its result is what a dot has computed."""
    return bool(op.results) and (is_mma(op) or (op.name == "read" and op.operands[0].in_tensor_memory))


def filled_pipeline(op: Op) -> str | None:
    """The pipeline that an operation helps to fill."""
    if is_producer_step(op):
        return pipeline_of(op)
    storage = View.of(target).storage if (target := written_buffer(op)) else None
    return storage[0] if isinstance(storage, tuple) else None


def addressing(kernel: KernelIR, uses: Uses) -> set[Value]:
    """What indices, trip counts and conditions are computed from."""
    roots = [value for op in kernel.body.walk() if is_reference(op) for value in op.operands]
    return uses.sources(roots + [value for op in kernel.body.walk() if is_control_flow(op) for value in controls(op)])


class Producers:
    """`pipelined` are loaded tiles that will go through shared memory, where a loader does not read them."""

    def __init__(self, kernel: KernelIR, uses: Uses, pipelined: Container[Value] = ()) -> None:
        self._uses, ops, written = uses, list(kernel.body.walk()), written_arrays(kernel)
        ordered = [op for op in ops if is_product(op) or ((ref := access_target(op)) and root_array(ref) in written)]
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

    def can_issue(self, dot: Op) -> bool:
        """Whether a role without tiles can work out when a dot runs."""
        return self._computed.isdisjoint(self._guards(dot))

    def can_compute(self, tile: Value) -> bool:
        """Whether a helper can compute a tile, because it follows from read-only loads alone."""
        return tile.op is not None and self._accumulated.isdisjoint([tile, *self._guards(tile.op)])


def possible_producers(kernel: KernelIR) -> dict[str, str]:
    """For each pipeline that a producer could fill, which: "loader", "helper" or "issuer"."""
    fills = [(op, name) for op in kernel.body.walk() if not is_producer_step(op) and (name := filled_pipeline(op))]
    if not fills:
        return {}
    producers = Producers(kernel, Uses(kernel))
    loaded = {name: "loader" for op, name in fills if op.name == "copy_async" and producers.can_load(op)}
    written = [(op, name) for op, name in fills if op.name in ("write", "rescale")]
    own = {name for op, name in written if op.operands[0].in_tensor_memory or not producers.can_compute(op.operands[1])}
    issued = {name: "issuer" for op, name in fills if op.name == "dot_into" and name not in own}
    return loaded | issued | {name: "helper" for _, name in written if name not in own}
