"""The time that a formula would save, by the planner's roofline, beside the kernels that Inductor would make."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from tiledsl.fusion.algebra.invariance import detach_idle_extremes
from tiledsl.fusion.backend.aten import SHARING
from tiledsl.fusion.backend.recording import example
from tiledsl.fusion.backend.regions import Recordings, Region, bytes_of
from tiledsl.fusion.graph.nodes import postorder, upstream
from tiledsl.fusion.graph.reductions import EXTREMES, POSITIONS
from tiledsl.fusion.graph.rewriting import Notes
from tiledsl.fusion.inspection import Bound
from tiledsl.fusion.passes import Prepared
from tiledsl.fusion.planning.costs import BANDWIDTH, is_dram_bound, seconds
from tiledsl.fusion.planning.kernels import Kernel
from tiledsl.fusion.specialization import Naming, Specialization

_LEAST_SHARE, _LEAST_SECONDS = 0.01, 5e-6
"""Less is within the error of the model, or is lost to the host's time for a custom op."""
_SEAM_PASSES = 3
"""A value at a seam is written and read once more, and may need another layout, as a convolution's does."""
_PERSISTENT_ROW = 1024
"""Inductor loops over any longer row, once for each pass."""


def _of_inductor(kernel: Kernel, is_memory_bound: bool, has_gradients: bool) -> float:
    """Its time, in that of such a kernel of ours, as both were measured on an H100."""
    kinds = [each.kind for each in kernel.group.members.values() if each.kind != "map"]
    if kernel.group.dots:
        is_wide = any(dot.body.args[0].dtype.bits > 16 for dot in kernel.group.dots)
        return 0.5 if is_wide else 1.06 if is_memory_bound else 0.95 if has_gradients else 1.0
    if "cumsum" in kinds:
        return 1.35
    return 1.15 if len(kinds) > 1 or any(each in POSITIONS for each in kinds) else 0.97


def _seconds(passes: Sequence[Prepared], is_inductors: bool) -> float:
    total = 0.0
    for launch in (each for prepared in passes for each in prepared.program.kernels):
        setting, chunk = launch.stage.partition.setting, launch.stage.chunk
        trips = setting.bound(chunk.size) / setting.bound(chunk.rows) if chunk else 1
        is_memory_bound = is_inductors and is_dram_bound(launch.kernel, setting)
        share = _of_inductor(launch.kernel, is_memory_bound, len(passes) > 1) if is_inductors else 1
        total += seconds(launch.kernel, setting) * trips * share
    return total


def _seams(region: Region, recordings: Recordings) -> Iterator[Node]:
    """The inputs and outputs that Inductor might have fused with a neighbour, and so never stored."""

    def is_view(node: Node) -> bool:
        return node in recordings and recordings[node].is_view and not recordings[node].is_extern

    def is_fusible(node: Node) -> bool:
        return node.op != "output" and not is_view(node) and not (node in recordings and recordings[node].is_extern)

    for node in region.inputs:
        if any(map(is_fusible, postorder([node], lambda x: x.all_input_nodes[: is_view(x)]))):
            yield node
    for node in region.outputs:
        users = [each for each in node.users if each not in region.nodes]
        if any(map(is_fusible, postorder(users, lambda x: x.users if is_view(x) else ()))):
            yield node


def is_candidate(region: Region, recordings: Recordings) -> bool:
    """Inductor does as well with elementwise work alone, and its dots in TF32 are faster."""
    working = [recordings[each] for each in region.nodes if not recordings[each].is_view]
    is_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32" and any(
        recordings[each].is_extern and example(each).dtype == torch.float32 for each in region.nodes
    )
    return not (is_tf32 or all(each.is_pointwise for each in working))


def differs_at_ties(region: Region, bound: Bound) -> bool:
    extremes = [x for x in upstream(bound.specialization.graph.results) if x.kind in EXTREMES and not x.attr]
    return any(bound.tracked) and bool(extremes) and any(each.name in SHARING for each in region.steps)


def predicted(region: Region, bound: Bound, recordings: Recordings) -> tuple[float, float]:
    """The seconds of the formula and of Inductor's kernels, in both directions."""
    ours, graph = bound.specialization, bound.specialization.graph
    machine = ours.machine(bound.arrays[0])._replace(fuses_dots=False, longest_row=_PERSISTENT_ROW)
    plain = dataclasses.replace(graph, results=detach_idle_extremes(graph.written, Notes()))
    theirs = Specialization(plain, Naming("plain", ["x"] * len(graph.inputs), ["s"] * len(graph.scalars)), {})
    seams = _SEAM_PASSES * sum(map(bytes_of, _seams(region, recordings))) * (1 + any(bound.tracked)) / BANDWIDTH
    return (
        _seconds(bound.prepare(compiles=False), False) + seams,
        _seconds(bound._replace(specialization=theirs).prepare(compiles=False, machine=machine), True),
    )


def is_gain(ours: float, theirs: float) -> bool:
    return theirs - ours > max(_LEAST_SHARE * theirs, _LEAST_SECONDS)
