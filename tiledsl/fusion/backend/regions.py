"""The regions of Dynamo's graph that could each be one formula, and replacing one by a call.

A node's level counts the cuts on the longest path to it, so the connected nodes of one level never wait for anything
that waits for them. An edge is cut at a node that has no lowering, and where a dot needs its operand in memory anyway.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from tiledsl.fusion.backend.aten import Slot, Step, map_slots
from tiledsl.fusion.backend.recording import Recording, example, hint
from tiledsl.fusion.graph.nodes import postorder
from tiledsl.fusion.planning.tiling import WIDEST

Recordings = Mapping[Node, Recording]


class Region(NamedTuple):
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    steps: tuple[Step, ...]
    results: tuple[Slot, ...]


def bytes_of(node: Node) -> float:
    """Infinite for a tuple, which no formula takes."""
    if isinstance(value := example(node), torch.Tensor):
        stored = (hint(size) or 1 for size, step in zip(value.shape, value.stride(), strict=True) if hint(step) != 0)
        return math.prod(stored) * value.element_size()  # type: ignore[no-any-return]
    return math.inf if isinstance(value, tuple | list) else 0


def _memory_order(node: Node) -> tuple[int, ...]:
    """A formula's results are row-major, and those of torch's operators follow their operands."""
    value = example(node)
    long = [at for at, size in enumerate(value.shape) if hint(size) != 1]
    ordered = iter(sorted(long, key=lambda at: -hint(value.stride(at))))
    return tuple(next(ordered) if at in long else at for at in range(value.ndim))


def without_private_writes(graph: Graph, recordings: Recordings) -> dict[Node, Recording]:
    """A change in place is pure if nothing else can see its target. Any other is left without a recording."""
    found, places = dict[Node, Recording](), {node: at for at, node in enumerate(graph.nodes)}
    for node, each in recordings.items():
        targets = [node.all_input_nodes[at] for at in each.writes]
        if len(targets) == 1 and example(node) is example(target := targets[0]):
            for user in [x for x in target.users if places[x] > places[node]]:
                user.replace_input_with(target, node)
            if len(target.users) == 1 and target in found and not found[target].is_view:
                targets = []
        found.update({} if targets else {node: each})
    return found


def _is_cut(source: Node, node: Node, recordings: Recordings) -> bool:
    if not (recordings[source].steps and recordings[node].steps):
        return True
    if (narrowest := recordings[node].narrowest) is None:
        return False
    return narrowest > WIDEST or bytes_of(source) < max(map(bytes_of, node.all_input_nodes))


def _components(segment: list[Node], recordings: Recordings) -> Iterator[list[Node]]:
    levels, links = dict[Node, int](), {node: list[Node]() for node in segment}
    for node in segment:
        sources = [each for each in node.all_input_nodes if each in levels]
        levels[node] = max((levels[each] + _is_cut(each, node, recordings) for each in sources), default=0)
        for each in (x for x in sources if levels[x] == levels[node]):
            links[each].append(node)
            links[node].append(each)
    seen: set[Node] = set()
    for node in sorted(segment, key=levels.__getitem__):
        if recordings[node].steps and node not in seen:
            seen.update(members := set(postorder([node], links.__getitem__)))
            yield [each for each in segment if each in members]


def _frontiers(segment: list[Node], recordings: Recordings) -> dict[Node, set[Node]]:
    """For each node that takes less memory to compute again than to read, such as a mask, what it is computed from."""
    found: dict[Node, set[Node]] = {}
    for node in (each for each in segment if recordings[each].is_pointwise and not recordings[each].writes):
        sources = {x for each in node.all_input_nodes for x in found.get(each, {each})}
        needed, own = sum(map(bytes_of, sources)), bytes_of(node)
        if own and needed < math.inf and (needed <= own if recordings[node].is_view else 2 * needed < own):
            found[node] = sources
    return found


def _region(core: list[Node], copied: Mapping[Node, object], recordings: Recordings) -> Region | None:
    """Views of its results stay outside, since they may be changed in place."""
    outside, members = set[Node](), set(core)
    for node in reversed(core):
        if any(x not in members or (x in outside and (recordings[x].is_view or x in copied)) for x in node.users):
            outside.add(node)
    outputs = [x for x in core if x in outside and not recordings[x].is_view and x not in copied]
    if not outputs or not all(isinstance(example(each), torch.Tensor) for each in outputs):
        return None

    def is_inside(node: Node) -> bool:
        return node in members or node in copied

    order = postorder(outputs, lambda node: node.all_input_nodes if is_inside(node) else ())
    nodes, inputs = [x for x in order if is_inside(x)], [x for x in order if not is_inside(x)]
    inputs.sort(key=lambda each: not isinstance(example(each), torch.Tensor))
    slots, steps = {node: Slot(at) for at, node in enumerate(inputs)}, list[Step]()

    has_gradients = any(example(each).requires_grad for each in outputs)

    def add(step: Step) -> Slot:
        # The algebra cannot see through a `detach`.
        steps.append(step._replace(name="alias") if step.name == "detach" and not has_gradients else step)
        return Slot(len(inputs) + len(steps) - 1)

    for node in nodes:
        own = [slots[each] for each in node.all_input_nodes]
        for step in recordings[node].steps or ():
            own.append(add(step._replace(args=map_slots(functools.partial(_slot, own), step.args))))
        slots[node] = own[-1]
    results = tuple(add(Step("permute", (slots[each], _memory_order(each)))) for each in outputs)
    return Region(nodes, inputs, outputs, tuple(steps), results)


def _slot(slots: list[Slot], old: Slot) -> Slot:
    return slots[old.number]


def regions_of(graph: Graph, recordings: Recordings) -> Iterator[Callable[[], Region | None]]:
    """Each is made when it is asked for, since replacing one changes the inputs of others."""
    segments: list[list[Node]] = [[]]
    for node in graph.nodes:
        if node not in recordings:
            segments.append([])
        elif node.op.startswith("call"):
            segments[-1].append(node)
    for segment in segments:
        copied = _frontiers(segment, recordings)
        for core in list(_components(segment, recordings)):
            yield functools.partial(_region, core, copied, recordings)


def replace(graph: Graph, region: Region, function: Any, args: tuple[Any, ...]) -> list[Node]:
    """`function` gives a list of its results. The new nodes are returned."""
    nodes = list(graph.nodes)
    last, added = max(nodes.index(each) for each in (*region.nodes, *region.inputs)), list[Node]()

    def add(target: Any, *args: Any) -> Node:
        with graph.inserting_before(nodes[last + 1]):
            added.append(graph.call_function(target, args))
        return added[-1]

    call, late = add(function, *args), set[Node]()
    for at, old in enumerate(region.outputs):
        new, order = add(operator.getitem, call, at), _memory_order(old)
        new = (
            add(torch.permute, new, tuple(map(order.index, range(len(order))))) if list(order) != sorted(order) else new
        )
        new = new if example(old).requires_grad else add(torch.detach, new)
        new.meta["example_value"] = example(old)
        old.replace_all_uses_with(new)
        late.add(new)
    for node in nodes[: last + 1]:
        if not late.isdisjoint(node.all_input_nodes):
            late.add(node)
            nodes[last + 1].prepend(node)
    for node in reversed(region.nodes):
        if not node.users:
            graph.erase_node(node)
    return added
