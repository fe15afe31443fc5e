"""An innermost loop as a scheduling problem: a node with costs for each group of operations, and their edges."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tiledsl.integers import cdiv
from tiledsl.ir.nodes import Op, Value, registers, tile_bytes
from tiledsl.ir.table import is_mma, is_pipeline_step, is_serial_loop
from tiledsl.ir.types import FutureType, SharedType
from tiledsl.passes.allocation.shared_memory import slot_bytes
from tiledsl.passes.analysis.obstacle import Obstacle
from tiledsl.passes.analysis.producers import has_tensor_memory, pipeline_of
from tiledsl.passes.analysis.references import View
from tiledsl.passes.plan import is_computing
from tiledsl.passes.scheduler.modulo.dependences import FEW_REGISTERS, Analyses, Dependences
from tiledsl.passes.scheduler.modulo.problem import Buffering, Dot, Edge, Issued, Lifetime, Node, Problem
from tiledsl.passes.scheduler.op_costs import COPY, SHARED, TENSOR, Cost
from tiledsl.targets import WARPGROUP

MAX_NODES = 48
MAX_DEPTH = 8
_MAX_STAGES = 3
_LEAST_CYCLES = 4


@dataclass(frozen=True)
class Graph:
    loop: Op
    number: int
    members: tuple[tuple[Op, ...], ...]
    """The operations of each node."""
    prefetchable: frozenset[int]
    """Nodes that fill a slot from nothing that another node computes."""
    waits: dict[int, int]
    """For each node that fills a slot, the one that waits for it."""
    problem: Problem


def graphs_of(analyses: Analyses) -> tuple[list[Graph], dict[Op, Obstacle]]:
    """The graphs of the innermost loops with asynchronous work, and why each other such loop has none."""
    found, serial, uses = [], {}, analyses.uses
    numbers = {loop: number for number, loop in enumerate(analyses.lowered.loops)}
    for loop in filter(is_serial_loop, analyses.lowered.kernel.body.walk()):
        work = [op for op in loop.walk() if is_mma(op) or is_pipeline_step(op)]
        if not work or any(uses.loop_of(op) is not loop for op in work):
            continue
        transfers = Counter(
            pipeline_of(op) for op in work if op.name == "acquire" and not has_tensor_memory(op.operands[0])
        )
        if loop.name == "while":
            serial[loop] = Obstacle(
                "its trip count is not known when it starts", "loop over a `range`, without `break`"
            )
        elif any(uses.parent[op] is not loop for op in work):
            remedy = "put the condition in the loop's bounds, or apply it with `where`"
            serial[loop] = Obstacle("its dots or their loads lie under a condition that changes", remedy)
        elif not loop.operands[2].constant:
            serial[loop] = Obstacle("its step is not a constant", "count in steps of 1, and multiply the index")
        elif set(transfers.values()) - {1}:
            serial[loop] = Obstacle("its operands must share buffers to fit in shared memory", "use smaller tiles")
        elif graph := _Builder(analyses, loop).build(numbers[loop]):
            found.append(graph)
        else:
            serial[loop] = Obstacle(f"it has over {MAX_NODES} steps to schedule", "unroll less of it")
    return found, serial


class _Builder(Dependences):
    def __init__(self, analyses: Analyses, loop: Op) -> None:
        super().__init__(analyses, loop)
        self.background: Counter[str] = Counter()

    def _node(self, group: list[Op]) -> tuple[Node, Cost]:
        cost, names = Cost(), [op.name for op in group]
        for op in group:
            asynchronous = op.name == "dot_into" or (
                op.name == "dot_async" and self.costs.cores.runs_asynchronously(op)
            )
            cost += Cost(stalls=self.analyses.target.latencies.dot_issue) if asynchronous else self.costs.of(op)
        elastic = not {"dot_async", "retire"}.intersection(names) and bool(cost.units)
        # An operand takes registers of its own, since the last dot may still be reading the ones it had.
        packs = len(group) == 1 and self.feeds_dot(group[0]) and group[0].name == "cast"
        scratch = registers(group[0].operands[0]) if packs else 0
        scratch += sum(
            registers(op.result) for op in group[:-1] if op.name == "read" and any(map(self.is_arithmetic, group))
        )
        node = Node(
            self._label(group),
            self.analyses.lowered.structure.compute_roles[0],
            max(cost.cycles, _LEAST_CYCLES),
            dict(cost.units),
            elastic,
            scratch=scratch,
        )
        if group[0] in self.analyses.helping:
            share = self.warps / WARPGROUP
            self.background.update({unit: int(cycles * share) for unit, cycles in cost.units.items()})
            node = Node(node.label, "helper", int(node.cycles * share), elastic=elastic, repeated=False)
        elif names[0] == "acquire" and self.analyses.lowered.producers.get(pipeline_of(group[0])) == "loader":
            node = replace(node, agent="loader")
        elif agent := self.analyses.agents.get(next(filter(is_mma, group), group[-1])):
            node = replace(node, agent=agent)
        return node, cost

    def _label(self, group: list[Op]) -> str:
        if dot := next((op for op in group if op.name == "dot_into"), None):
            return f"issue {_name(dot.operands[2])}"
        if any(op.name == "acquire" for op in group):
            first, *fills = (op for op in group if op.name in ("acquire", "write", "rescale"))
            return f"{fills[0].name if fills else 'load'} {pipeline_of(first)}"
        words = []
        for op in group:
            subject = op.results[0] if op.results and op.name != "await" else op.operands[0] if op.operands else None
            name = pipeline_of(op) if is_pipeline_step(op) else _name(subject) if subject else None
            if not self.is_arithmetic(op):
                words.append(f"{'issue' if op.name == 'dot_async' else op.name} {name or ''}".strip())
        arithmetic = [op for op in group if self.is_arithmetic(op)]
        named = [result.name for op in arithmetic for result in op.results if result.name]
        return ", ".join(dict.fromkeys(words + (named or [op.attrs.get("kind", op.name) for op in arithmetic[-2:]])))

    def build(self, number: int) -> Graph | None:
        groups = self.group()
        if len(groups) > 2 * MAX_NODES:
            return None
        orderings = list(self.orderings())
        groups = self.merge_pipeline_steps(groups, orderings)
        if not 0 < len(groups) <= MAX_NODES:
            return None
        place = {op: index for index, group in enumerate(groups) for op in group}
        nodes, costs = map(list, zip(*map(self._node, groups), strict=True))
        edges = [Edge(place[a], place[b], distance) for a, b, distance in orderings if place[a] != place[b] or distance]
        background = self.background
        warpgroups, latencies = cdiv(self.warps, WARPGROUP), self.analyses.target.latencies
        dots, pipelines, waits = [], [], {}
        is_issued = self.analyses.lowered.structure.issuer
        runs = self._issued(nodes, edges, place) if is_issued else {}
        for op in self.ops:
            if op.name == "dot_async" and self.costs.cores.runs_asynchronously(op):
                units, end = self.costs.tensor(op), self.done(op)
                background[SHARED] += units[SHARED] * warpgroups
                dots.append(Dot(place[op], len(nodes), place[end], end.name == "retire" and not op.operands[0].is_tile))
                edges += [Edge(place[op], len(nodes)), Edge(len(nodes), place[end], 0, latencies.dot)]
                nodes.append(Node(_name(op.result), "", units[TENSOR], {TENSOR: units[TENSOR]}))
            elif op.name == "acquire" and not has_tensor_memory(op.operands[0]):
                (transfer,) = self.transfers[name := pipeline_of(op)]
                wait, release = place[transfer.wait], place[transfer.release]
                size = sum(self._loaded_bytes(copy) for copy in groups[place[op]] if copy.name == "copy_async")
                if size:
                    cycles = max(size // self.analyses.target.rates.copy_bytes, 1)
                    background[SHARED] += size // self.analyses.target.rates.shared_bytes
                    edges += [Edge(place[op], len(nodes)), Edge(len(nodes), wait, 0, latencies.copy)]
                    nodes.append(Node(name, "", cycles, {COPY: cycles}, repeated=False))
                else:
                    edges.append(Edge(place[op], wait, 0, latencies.handover))
                depths, each = range(1, MAX_DEPTH + 1), slot_bytes(self.analyses.lowered.pipelines[name])
                ends = tuple(runs[dot] for dot in self.dots_on(transfer.wait))
                pipelines.append(Buffering(name, place[op], release, each, depths, bool(size), ends))
                waits[place[op]] = wait
        crossing = any(not pipeline.loads and nodes[pipeline.write].agent == "compute" for pipeline in pipelines)
        if warpgroups > 1 and (
            is_issued or crossing or any(c.synchronises for c, n in zip(costs, nodes, strict=False) if n.repeated)
        ):
            nodes, warpgroups = [_in_lockstep(node, warpgroups) for node in nodes], 1
        # A synchronous MMA leaves nothing to overlap with the next iteration but the loads.
        stages = _MAX_STAGES if self.analyses.target.mma.is_async or is_issued else 1
        problem = Problem(
            tuple(nodes), tuple(dict.fromkeys(edges)), () if is_issued else tuple(self._lifetimes(place)), tuple(dots),
            tuple(pipelines), warpgroups, dict(background), registers=-self._held_throughout(), shared_bytes=0,
            stages=stages, issued=tuple(Issued(place[dot], run) for dot, run in runs.items()),
        )  # fmt: skip
        loading = (pipeline.write for pipeline in pipelines if pipeline.loads)
        free = frozenset(
            n for n in loading if all(place[v.op] == n for op in groups[n] for v in self.inputs[op] if v.op)
        )
        return Graph(self.loop, number, tuple(map(tuple, groups)), free, waits, problem)

    def _loaded_bytes(self, copy: Op) -> int:
        layout = self.analyses.layouts[View.of(copy.operands[1]).storage]
        return tile_bytes(copy.operands[0]) // (1 + (layout.halved >= 0))

    def _issued(self, nodes: list[Node], edges: list[Edge], place: dict[Op, int]) -> dict[Op, int]:
        """Add what an issuer brings, and give the node in which each of its dots runs.

        The dots run beside the compute roles whatever those do, so each keeps its serial order, and its registers.
        """
        latencies, runs, chains = self.analyses.target.latencies, {}, defaultdict[str, list[int]](list)
        for number, node in enumerate(nodes):
            chains[node.agent] += [number] * is_computing(node.agent)
        for chain in filter(None, chains.values()):
            edges += [*itertools.starmap(Edge, itertools.pairwise(chain)), Edge(chain[-1], chain[0], 1)]
        for dot in (op for op in self.ops if op.name == "dot_into"):
            units, runs[dot] = self.costs.tensor(dot), len(nodes)
            self.background[SHARED] += units[SHARED]
            edges.append(Edge(place[dot], len(nodes)))
            nodes.append(Node(_name(dot.operands[2]), "", units[TENSOR], {TENSOR: units[TENSOR]}, repeated=False))

        def hand_over(opener: Op, closer: Op, taker: Op, distance: int) -> list[Edge]:
            by_dots = [Edge(runs[dot], place[taker], distance, latencies.commit) for dot in self.dots_on(opener)]
            return by_dots or [Edge(place[closer], place[taker], distance, latencies.handover)]

        for name, transfers in self.transfers.items():
            readers = dict.fromkeys(nodes[place[each.wait]].agent for each in transfers)
            for before, after, distance in self.reuses(name):
                edges += hand_over(before.acquire, before.commit, before.wait, 0)
                edges += hand_over(before.wait, before.release, after.acquire, distance)
                for other in (agent for agent in readers if agent != nodes[place[before.wait]].agent):
                    # Every reader releases every transfer, once it has finished what it is doing.
                    edges += [
                        Edge(place[before.wait], len(nodes)),
                        Edge(len(nodes), place[after.acquire], distance, latencies.barrier),
                    ]
                    nodes.append(Node(f"release {name}", other, latencies.barrier, repeated=False))
        return runs

    def _lifetimes(self, place: dict[Op, int]) -> Iterator[Lifetime]:
        readers: dict[Value, set[tuple[int, int]]] = defaultdict(set)
        for op in self.ops:
            for value, distances in self.inputs[op].items() if op.name != "retire" else ():
                reader = self.done(op) if value in self.held_by(op) else op
                readers[value] |= {(place[reader], distance) for distance in distances}
        for value, found in readers.items():
            if value.op and value.op not in self.analyses.helping and registers(value) >= FEW_REGISTERS:
                outside = sorted(item for item in found if item != (place[value.op], 0))
                yield from [Lifetime(registers(value), place[value.op], tuple(outside))] if outside else []

    def _held_throughout(self) -> int:
        """Registers of the tiles that the loop reads but does not compute."""
        tiles = {v for op in self.body.walk() for v in op.operands if v.layout and v not in self.costs.remat}
        outside = (v for v in tiles if not self.uses.within(v, self.loop) and not isinstance(v.type, FutureType))
        return sum(count for count in map(registers, outside) if count >= FEW_REGISTERS)


def _name(value: Value) -> str:
    """The author's name for a value, or for a dot that has none, its operands'."""
    if isinstance(value.type, SharedType) and isinstance(storage := View.of(value).storage, tuple):
        return storage[0] if storage[1] == "tile" else storage[1]
    op = value.op
    if op and op.name == "dot_async" and not value.name:
        return " @ ".join(map(_name, op.operands[:2]))
    return value.name or (_name(op.operands[0]) if op and op.operands else "")


def _in_lockstep(node: Node, warpgroups: int) -> Node:
    """Warpgroups that share a barrier in every iteration act as one, which holds each unit that many times as long."""
    if not node.repeated or not node.units:
        return node
    units = {unit: cycles * warpgroups for unit, cycles in node.units.items()}
    return replace(node, units=units, cycles=node.cycles + max(units.values()) - max(node.units.values()))
