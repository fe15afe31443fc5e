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
from tiledsl.fusion.graph.reductions import EXTREMES
from tiledsl.fusion.graph.rewriting import Notes
from tiledsl.fusion.inspection import Bound
from tiledsl.fusion.passes import Prepared
from tiledsl.fusion.planning.costs import BANDWIDTH, seconds
from tiledsl.fusion.specialization import Naming, Specialization

_LEAST_SHARE, _LEAST_SECONDS = 0.02, 5e-6
"""Less is within the error of the model, or is lost to the host's time for a custom op."""
_PERSISTENT_ROW = 1024
"""Inductor loops over any longer row, once for each pass."""
_WIDE_DOTS = 2
"""How much faster cuBLAS may be on operands of 32 bits or more."""


def _seconds(passes: Sequence[Prepared], wide_dots: float) -> float:
    total = 0.0
    for launch in (each for prepared in passes for each in prepared.program.launches):
        setting, chunk = launch.stage.partition.setting, launch.stage.chunk
        is_wide = any(dot.body.args[0].dtype.bits > 16 for dot in launch.kernel.group.dots)
        trips = setting.bound(chunk.size) / setting.bound(chunk.rows) if chunk else 1
        total += seconds(launch.kernel, setting) * trips * (wide_dots if is_wide else 1)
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
    """Inductor does as well with a lone dot and its bias, or with elementwise work alone."""
    working = [recordings[each] for each in region.nodes if not recordings[each].is_view]
    is_lone_dot = len(working) == 1 and working[0].is_extern
    is_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32" and any(
        recordings[each].is_extern and example(each).dtype == torch.float32 for each in region.nodes
    )
    return not (is_lone_dot or is_tf32 or all(each.is_pointwise for each in working))


def differs_at_ties(region: Region, bound: Bound) -> bool:
    extremes = [x for x in upstream(bound.specialization.graph.results) if x.kind in EXTREMES and not x.attr]
    return any(bound.tracked) and bool(extremes) and any(each.name in SHARING for each in region.steps)


def predicted(region: Region, bound: Bound, recordings: Recordings) -> tuple[float, float]:
    """The seconds of the formula and of Inductor's kernels, in both directions."""
    ours, graph = bound.specialization, bound.specialization.graph
    machine = ours.machine(bound.arrays[0])._replace(fuses_dots=False, longest_row=_PERSISTENT_ROW)
    plain = dataclasses.replace(graph, results=detach_idle_extremes(graph.written, Notes()))
    theirs = Specialization(plain, Naming("plain", ["x"] * len(graph.inputs), ["s"] * len(graph.scalars)), {})
    seams = 2 * sum(map(bytes_of, _seams(region, recordings))) * (1 + any(bound.tracked)) / BANDWIDTH
    return (
        _seconds(bound.prepare(compiles=False), _WIDE_DOTS) + seams,
        _seconds(bound._replace(specialization=theirs).prepare(compiles=False, machine=machine), 1),
    )


def is_gain(ours: float, theirs: float) -> bool:
    return theirs - ours > max(_LEAST_SHARE * theirs, _LEAST_SECONDS)
