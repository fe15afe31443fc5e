"""Whether two blocks can run their dots into tensor memory as a pair (`cta_group::2`).

Each block keeps its own `a` and accumulator, and loads half of the columns of the `b` that both use. The even
block issues for both. So whatever its issuer waits for counts both blocks' arrivals, and its commits go to both.
"""

from __future__ import annotations

from collections.abc import Container

from tiledsl.ir.control_flow import controls
from tiledsl.ir.nodes import KernelIR, Op
from tiledsl.ir.table import has_effect, is_issuer, is_pipeline_step, is_shared_access, scales_of, written_buffer
from tiledsl.ir.types import PipelineType, SharedType
from tiledsl.passes.analysis.def_use import Uses, varying_along
from tiledsl.passes.analysis.obstacle import Obstacle
from tiledsl.passes.analysis.producers import pipeline_of
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.passes.analysis.references import Reference, Storage, View, shared_layouts
from tiledsl.passes.analysis.tensor_memory import LANES
from tiledsl.passes.analysis.tma import Boxes, always_applies, plan_boxes
from tiledsl.targets import Target

_COLUMNS = range(32, 257, 32)
_ISSUING = ("dot_into", "timestamp", "assert", *is_pipeline_step)


def halved_fields(kernel: KernelIR) -> dict[Storage, int]:
    """The second operands, each with the axis of its storage that runs along N."""
    views = (View.of(op.operands[1]) for op in kernel.body.walk() if op.name == "dot_into")
    return {view.storage: view.axes[1] for view in views}


def pair_obstacle(kernel: KernelIR, target: Target, common: Container[Storage]) -> tuple[Op, Obstacle] | None:
    """The first operation that keeps a kernel with layouts from being a pair. Its blocks fill `common` alike."""
    ops, halved, layouts = list(kernel.body.walk()), halved_fields(kernel), shared_layouts(kernel)
    dots, ranges, uses = [op for op in ops if op.name == "dot_into"], RangeAnalysis(kernel), Uses(kernel)
    views = {
        op: [View.of(v) for v in op.operands if isinstance(v.type, SharedType)] for op in ops if is_shared_access(op)
    }
    issued = {view.storage[0] for dot in dots for view in views[dot] if isinstance(view.storage, tuple)}
    in_tensor_memory = {
        op.attrs["name"]
        for op in ops
        if op.results and isinstance(t := op.results[0].type, PipelineType) and t.has_tensor_memory
    }

    def of_dot(dot: Op) -> str | None:
        a, b, _, *_ = views[dot]
        if scales_of(dot) or a.shape[0] % LANES or b.shape[1] not in _COLUMNS:
            return "its dots need a multiple of 128 rows and of 32 columns up to 256, and no scales"
        layout = layouts[b.storage]
        is_whole = b.extent(b.axes[1]) == b.storage_shape[b.axes[1]] and layout.halved == b.axes[1]
        if (
            b.storage not in common
            or not is_whole
            or a.storage in halved
            or layout.elements(b.storage_shape) * 2 != b.storage_shape[0] * b.storage_shape[1]
        ):
            return "the second operand of each dot must be a whole field without padding, which is multicast"
        return None

    def of_access(op: Op, view: View) -> str | None:
        if not (isinstance(view.storage, tuple) and view.storage[0] in issued) or any(
            v.in_tensor_memory for v in op.operands
        ):
            return None
        if op.name != "copy_async" or not written_buffer(op) or view.storage[0] in in_tensor_memory:
            return "only TMA may write the shared memory that its dots read, and only they may read it"
        reference = Reference.of(op.operands[0])
        is_plain = view.storage not in halved or (
            reference.shape == view.shape == view.storage_shape and not reference.subsample
        )
        boxes = plan_boxes(reference, view, layouts[view.storage], target.copy) if is_plain else None
        if not isinstance(boxes, Boxes) or not always_applies(reference, target.copy, ranges):
            return "TMA must be able to load every tile of its operands"
        return None

    for op, found in views.items():
        for cause in filter(None, [of_dot(op)] if op in dots else (of_access(op, view) for view in found)):
            return op, Obstacle(cause, "leave `pair` out")
    varying = varying_along(kernel, uses, kernel.traversal.cluster_shape if kernel.traversal else ())
    issuing = [op for role in kernel.roles if is_issuer(role) for op in role.walk()]
    if len(kernel.roles) == 1:  # It is yet to be specialized.
        issuing = [op for op in issuing if op in dots or (is_pipeline_step(op) and pipeline_of(op) in issued)]
    for op in issuing:
        deciding = [*(part for view in views.get(op, ()) for part, _ in view.parts), *op.operands[3:4] * (op in dots)]
        deciding += [value for outer in uses.ancestors(op) for value in controls(outer)] * has_effect(op)
        if not varying.isdisjoint(deciding) or (has_effect(op) and not (op.regions or op.name in _ISSUING)):
            return op, Obstacle("its issuer must do the same in both blocks, and nothing but issue", "leave `pair` out")
    steps = {op: list(uses.ancestors(op))[-1] for op in ops if op.name in ("acquire", "wait") and len(kernel.roles) > 1}
    own = {(op.name, pipeline_of(op)) for op, role in steps.items() if is_issuer(role)}
    for op, role in steps.items():
        name, is_own = pipeline_of(op), is_issuer(role)
        is_two_sided = {("acquire", name), ("wait", name)} <= own
        if (name not in issued or is_two_sided) if is_own else (op.name, name) in own:
            return op, Obstacle(
                "its issuer must be alone on one side of each pipeline that it uses", "leave `pair` out"
            )
    return None
