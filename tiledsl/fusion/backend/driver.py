"""The back end's entry point. Whatever goes wrong with a region leaves it to Inductor."""

from __future__ import annotations

import copy
import functools
import logging
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.utils import detect_fake_mode
from torch.fx import GraphModule

from tiledsl.frontend.operands import as_dtype
from tiledsl.fusion.backend import aten, gains
from tiledsl.fusion.backend.recording import Recording, example, hint, record
from tiledsl.fusion.backend.regions import Recordings, Region, regions_of, replace, without_private_writes
from tiledsl.fusion.formula import Formula
from tiledsl.fusion.inspection import Bound
from tiledsl.fusion.specialization import too_large
from tiledsl.fusion.stand_ins import at_new_address
from tiledsl.jit.handles import handle_of
from tiledsl.runtime.arrays import HOST

DEVICE = "cuda"
log = logging.getLogger("tiledsl.backend")


@functools.cache
def _formula(spelled: str, steps: tuple[aten.Step, ...], results: tuple[aten.Slot, ...]) -> Formula:
    """Equal layers share one. `spelled` tells 0.0 from -0.0, and 1 from True."""

    def region(*x: Any) -> Any:
        return aten.run(steps, results, x)

    return Formula(region, {})


def _stand_in(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return hint(value)
    device = value.device.index if value.is_cuda else HOST
    return at_new_address(as_dtype(value.dtype), [*map(hint, value.shape)], [*map(hint, value.stride())], device)


def _bound(formula: Formula, region: Region) -> Bound:
    values, has_gradients = list(map(example, region.inputs)), any(example(x).requires_grad for x in region.outputs)
    tracked = [has_gradients and x.requires_grad for x in values if isinstance(x, torch.Tensor)]
    bound = formula._bind(tuple(map(_stand_in, values)), {})._replace(tracked=tracked)
    if has_gradients and not bound.specialization.pair.backward:
        raise too_large("")
    return bound


def _chosen(region: Region, recordings: Recordings) -> Formula | None:
    """With its kernels compiled, so that none can fail later."""
    formula = _formula(repr(region.steps), region.steps, region.results)
    if gains.differs_at_ties(region, bound := _bound(formula, region)):
        return None
    ours, theirs = gains.predicted(region, bound, recordings)
    names, is_taken = ", ".join(each.name for each in region.nodes), gains.is_gain(ours, theirs)
    log.info(
        "%s %s: about %.0f us, and %.0f us by Inductor", ("left", "took")[is_taken], names, 1e6 * ours, 1e6 * theirs
    )
    if is_taken:
        bound.prepare(compiles=DEVICE == "cuda")
    return formula if is_taken else None


def _arguments(formula: Formula, region: Region) -> tuple[Any, ...]:
    """Of `tiledsl::formula`."""
    kinds = {torch.Tensor: "tensor", torch.SymInt: "int", int: "int", torch.SymFloat: "float", float: "float"}
    words = [next(word for kind, word in kinds.items() if isinstance(example(x), kind)) for x in region.inputs]
    lists = [
        [x for x, own in zip(region.inputs, words, strict=True) if own == word] for word in ("tensor", "int", "float")
    ]
    return handle_of(formula), uuid.uuid4().hex, *lists, ["tuple:2", f"tuple:{len(words)}", *words, "tuple:0"]


def _reshapes_in_place(module: GraphModule) -> bool:
    """Dynamo's examples would then have the shapes that their tensors end with."""
    names = {getattr(node.target, "__name__", node.target) for node in module.graph.nodes if node.op.startswith("call")}
    packets = (getattr(torch.ops.aten, name.partition(".")[0], None) for name in names if "_" in name)
    operators = [
        getattr(each, name)
        for each in packets
        if isinstance(each, torch._ops.OpOverloadPacket)
        for name in each.overloads()
    ]
    return any(torch.Tag.inplace_view in each.tags for each in operators)


def fused(module: GraphModule, inputs: Sequence[Any]) -> GraphModule | None:
    """A copy with a formula for each region that gains, if any does."""
    if _reshapes_in_place(module):
        return None
    graph, count = copy.deepcopy(module.graph), 0
    for new, old in zip(graph.nodes, module.graph.nodes, strict=True):
        _copy_attributes(new, old)
    recordings = without_private_writes(graph, record(graph, detect_fake_mode(inputs), DEVICE))
    for make in regions_of(graph, recordings):
        if not ((region := make()) and gains.is_candidate(region, recordings)):
            continue
        try:
            args = (formula := _chosen(region, recordings)) and _arguments(formula, region)
        except Exception as fault:
            log.info("left %s: %s", ", ".join(each.name for each in region.nodes), fault)
            continue
        if args:
            added = replace(graph, region, torch.ops.tiledsl.formula.default, args)
            recordings.update(dict.fromkeys(added, Recording(is_extern=True)))
            count += 1
    return _with_graph(module, graph) if count else None


def _with_graph(module: GraphModule, graph: torch.fx.Graph) -> GraphModule:
    graph.lint()
    new = GraphModule(module, graph)
    new.meta.update(module.meta)
    _copy_attributes(new, module)
    return new


def _copy_attributes(new: object, old: object) -> None:
    """Dynamo adds its own, which AOTAutograd needs."""
    vars(new).update({name: value for name, value in vars(old).items() if name not in vars(new)})


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's."""
    inductor: Any = torch._TorchCompileInductorWrapper(mode, options, None)
    try:
        if new := fused(module, inputs):
            return inductor(new, inputs)  # type: ignore[no-any-return]
    except RestartAnalysis:
        raise
    except Exception:
        log.warning("tiledsl leaves this whole graph to Inductor", exc_info=True)
    return inductor(module, inputs)  # type: ignore[no-any-return]
