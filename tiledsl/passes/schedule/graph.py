"""The dependence graph of an innermost loop.

Its nodes are the asynchronous operations, and the arithmetic between them fused into a few groups. Indices, masks and
views *float*: they belong to no node, and are computed again wherever a node needs them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter

from tiledsl.ir.launch import written_arrays
from tiledsl.ir.nodes import Op, Value, carried_args, root_array
from tiledsl.ir.table import OPERATIONS, Effect, effect_of
from tiledsl.ir.types import CARRIABLE, FutureType, SharedType
from tiledsl.passes.facts import Facts
from tiledsl.passes.memory import View, access_target
from tiledsl.passes.moves import MOVES, moves_of, route
from tiledsl.passes.ordering import unordered_writes, writes_global
from tiledsl.passes.placement import slot_bytes
from tiledsl.passes.prune import has_effect, needed_by
from tiledsl.passes.schedule.chains import runs_asynchronously
from tiledsl.passes.schedule.costs import COPY, SHARED, TENSOR, Cost, Costs, registers, tile_bytes
from tiledsl.passes.schedule.problem import Buffering, Dot, Edge, Lifetime, Node, Problem
from tiledsl.passes.schedule.roles import filled_pipeline, pipeline_of
from tiledsl.passes.schedule.staging import addressing
from tiledsl.passes.schedule.structure import Staged
from tiledsl.passes.uses import Uses
from tiledsl.targets import WARPGROUP, Target

MAX_NODES = 48
MAX_DEPTH = 8
_LEAST_CYCLES = 4
_FEW_REGISTERS = 8
"""Values smaller than this are part of the overhead, and may live for several iterations."""
_QUEUE = ("acquire", "commit", "wait", "release")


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


class Analyses:
    """What the graphs of one kernel share."""

    def __init__(self, staged: Staged, target: Target) -> None:
        kernel = staged.kernel
        self.staged, self.target, self.uses = staged, target, Uses(kernel)
        self.costs, self.written = Costs(kernel.roles[0], self.uses, target), written_arrays(kernel)
        self.unordered = unordered_writes(kernel, Facts(kernel), self.uses)
        self.addressing = addressing(kernel, self.uses)
        self.helping = self._helping() if staged.structure.helper else set()
        """The operations that the helper does and the computing warps do not."""

    def _helping(self) -> set[Op]:
        kernel, writers = self.staged.kernel, self.staged.writers
        effects = {
            op: writers.get(filled_pipeline(op) or "")
            for op in kernel.body.walk()
            if has_effect(op) and op.name not in ("wait", "release")
        }
        helper, compute = (
            needed_by(kernel, lambda op, role=role: effects.get(op, "") == role) for role in ("helper", None)
        )  # type: ignore[misc]
        own = {op for op in helper - compute if isinstance(op, Op)}
        waited = {pipeline_of(op) for op in own if op.name == "wait"}
        return own | {op for op in kernel.body.walk() if op.name == "release" and pipeline_of(op) in waited}

    def graphs(self) -> list[Graph]:
        """Of the loops that can be pipelined: those with asynchronous work, all of it directly in their body."""
        found = []
        for number, loop in enumerate(self.staged.loops):
            work = [op for op in loop.regions[0].walk() if op.name in ("dot_async", *_QUEUE)]
            transfers = Counter(pipeline_of(op) for op in work if op.name == "acquire")
            simple = all(self.uses.parent[op] is loop for op in work) and set(transfers.values()) <= {1}
            if work and simple and loop.operands[2].constant and (graph := _Builder(self, loop).build(number)):
                found.append(graph)
        return found


class _Builder:
    def __init__(self, analyses: Analyses, loop: Op) -> None:
        self.analyses, self.loop, self.body = analyses, loop, loop.regions[0]
        self.uses, self.costs, self.warps = analyses.uses, analyses.costs, analyses.staged.structure.warps
        self.previous = dict(zip(carried_args(loop, self.body), self.body.yields, strict=True))
        self.floating: set[Op] = set()
        self.floating.update(op for op in self.body.ops if self._floats(op))
        self.ops = [op for op in self.body.ops if op not in self.floating]
        self.background: Counter[str] = Counter()
        self.scheduled = set(self.ops)
        self.inputs = {op: self._inputs(op) for op in self.ops}
        self.finish = {op.operands[0]: op for op in reversed(self.ops) if op.name in ("await", "retire")}

    def _floats(self, op: Op) -> bool:
        if op.name == "load":
            small = op.result.is_scalar or op.result in self.analyses.addressing
            return small and root_array(op.operands[0]) not in self.analyses.written
        if OPERATIONS[op.name].effect is not Effect.NONE or op.regions:
            return False
        if (
            op.name in MOVES
            and op.operands[0].layout
            and all(route(m).reach == "registers" for m in moves_of(op, self.warps))
        ):
            return True
        if self.costs.fuses(op) and sum(registers(value) >= _FEW_REGISTERS for value in op.operands) < 2:
            return True
        on_scalars = op.result.is_scalar and not any(value.is_tile for value in op.operands)
        computed = (value.op for value in op.operands if value.is_tile and self.uses.block[value] is self.body)
        indexes = op.result in self.analyses.addressing and all(source in self.floating for source in computed)
        return on_scalars or indexes or op.result in self.costs.cheap or not isinstance(op.result.type, CARRIABLE)

    def _inputs(self, op: Op) -> dict[Value, list[int]]:
        """The results of scheduled operations that `op` reads, and from how many iterations earlier."""
        found: dict[Value, list[int]] = defaultdict(list)
        pending = [(value, 0) for value in op.uses()]
        seen = set()
        while pending:
            value, distance = item = pending.pop()
            if item in seen or distance > len(self.previous) or self.uses.block.get(value) is not self.body:
                continue
            seen.add(item)
            if value in self.previous:
                pending.append((self.previous[value], distance + 1))
            elif value.op in self.scheduled:
                found[value].append(distance)
            elif value.op:
                pending += [(operand, distance) for operand in value.op.operands]
        return found

    def _is_arithmetic(self, op: Op) -> bool:
        return effect_of(op) is Effect.NONE

    def _group(self) -> list[list[Op]]:
        """Arithmetic fuses when it follows and precedes the same other operations, and as many reductions."""
        after: dict[Op, frozenset[Hashable]] = {}
        before: dict[Op, set[Op]] = defaultdict(set)
        level: dict[Op, int] = {}
        for op in self.ops:
            sources = [(v.op, d) for v, distances in self.inputs[op].items() for d in distances if v.op]
            events = [after[s] if self._is_arithmetic(s) else after[s] | {s} for s, d in sources if d == 0]
            after[op] = frozenset((s, d) for s, d in sources if d and not self._is_arithmetic(s)).union(*events)
            level[op] = max((level[s] + (s.name == "reduce") for s, d in sources if d == 0), default=0)
        for op in reversed(self.ops):
            for value, distances in self.inputs[op].items():
                if 0 in distances and value.op:
                    before[value.op] |= before[op] | (set() if self._is_arithmetic(op) else {op})
        groups: dict[Hashable, list[Op]] = defaultdict(list)
        filling: Op | None = None
        for op in self.ops:
            filling = op if op.name == "acquire" else filling
            # An operand in registers is held until its dot ends, so when it is made matters by itself.
            fuses = self._is_arithmetic(op) and not self._feeds_dot(op)
            groups[filling or ((after[op], frozenset(before[op]), level[op]) if fuses else op)].append(op)
            filling = None if op.name == "commit" else filling
        return list(groups.values())

    def _accesses(self, op: Op) -> Iterator[tuple[Hashable, bool]]:
        """What an operation touches that others may too, and whether it writes."""
        for inner in op.walk():
            for number, value in enumerate(inner.operands):
                if isinstance(value.type, SharedType) and inner.name not in ("view", "transpose"):
                    view = View.of(value)
                    yield from (
                        []
                        if view.slot
                        else [(view.storage, inner.name == "write" or (inner.name, number) == ("copy_async", 1))]
                    )
            ref = access_target(inner)
            if ref and root_array(ref) in self.analyses.written and inner not in self.analyses.unordered:
                yield root_array(ref), writes_global(inner)
            if inner.name in ("print", "assert"):
                yield "output", True
            if inner.attrs.get("order", "relaxed") != "relaxed":
                yield from ((array, True) for array in self.analyses.written)

    def _done(self, op: Op) -> Op:
        """The operation after which `op` has finished with its operands."""
        return self.finish.get(op.result, op) if op.name == "dot_async" else op

    def _orderings(self) -> Iterator[tuple[Op, Op, int]]:
        """Every pair of operations that must keep their order, and the distance between their iterations."""
        position = self.uses.position
        for op in self.ops:
            for value, distances in self.inputs[op].items():
                if value.op:
                    yield value.op, op, min(distances)
        for dot in (op for op in self.ops if op.name == "dot_async" and op.operands[0].is_tile):
            held = {value for value in self.inputs[dot] if value.is_tile and value.dtype == dot.operands[0].dtype}
            for op in (op for op in self.ops if op.name != "dot_async" and not held.isdisjoint(self.inputs[op])):
                yield (op, dot, 0) if position[op] < position[dot] else (self._done(dot), op, 0)
        # Other warps wait for a slot that is written from registers, and issuing a dot can stall the writer.
        for write in (
            op for op in self.ops if op.name == "write" and filled_pipeline(op) and op not in self.analyses.helping
        ):
            yield from ((write, op, 0) for op in self.ops if op.name == "dot_async" and position[op] > position[write])
        touching: dict[Hashable, list[tuple[Op, bool]]] = defaultdict(list)
        for op in self.ops:
            for resource, writes in self._accesses(op):
                touching[resource].append((op, writes))
        for accesses in touching.values():
            for first, writes in accesses:
                for second, also_writes in accesses:
                    if writes or also_writes:
                        yield self._done(first), second, int(position[second] <= position[first])
        queues = {(op.name, pipeline_of(op)): op for op in self.ops if op.name in _QUEUE}
        for (name, pipeline), wait in queues.items():
            if name == "wait":
                yield queues["commit", pipeline], wait, 0
                for reader in (wait, *(op for op in self.ops if wait.result in self.inputs[op])):
                    yield self._done(reader), queues["release", pipeline], 0

    def _merge_queue_operations(self, groups: list[list[Op]], orderings: list[tuple[Op, Op, int]]) -> list[list[Op]]:
        """Operations that gain nothing from standing alone join the only node that they lead to, or follow."""
        home = {op: group for group in groups for op in group}
        ties = [(a, b) for a, b, distance in orderings if not distance]

        def join(op: Op, others: list[Op]) -> None:
            if len({id(home[other]) for other in others}) == 1 and home[op] == [op]:
                home[op].remove(op)
                home[op] = home[others[0]]
                home[op].append(op)

        for op in self.ops:
            if op.name == "copy_async":
                join(op, [a for a, b in ties if b is op and a.name == "write"])
            elif op.name == "await" and not op.results:
                join(op, self.ops[self.ops.index(op) + 1 :][:1])
            elif op.name == "read":
                join(op, [b for a, b in ties if a is op and b.name != "release"])
        for op in self.ops:
            if op.name == "wait":
                join(op, [b for a, b in ties if a is op and b.name != "release"])
            elif op.name == "release":
                join(op, [a for a, b in ties if b is op and a.name != "wait"])
        ordered = (sorted(group, key=self.uses.position.__getitem__) for group in groups if group)
        return _in_serial_order(list(ordered), ties, self.uses)

    def _node(self, group: list[Op]) -> tuple[Node, Cost]:
        cost, names = Cost(), [op.name for op in group]
        for op in group:
            asynchronous = op.name == "dot_async" and runs_asynchronously(op, self.warps)
            cost += Cost(stalls=self.analyses.target.latencies.dot_issue) if asynchronous else self.costs.of(op)
        elastic = not {"dot_async", "retire"}.intersection(names) and bool(cost.units)
        # An operand takes registers of its own, since the last dot may still be reading the ones it had.
        packs = len(group) == 1 and self._feeds_dot(group[0]) and group[0].name == "cast"
        scratch = registers(group[0].operands[0]) if packs else 0
        scratch += sum(
            registers(op.result) for op in group[:-1] if op.name == "read" and any(map(self._is_arithmetic, group))
        )
        node = Node(
            self._label(group), "compute", max(cost.cycles, _LEAST_CYCLES), dict(cost.units), elastic, scratch=scratch
        )
        if group[0] in self.analyses.helping:
            share = self.warps / WARPGROUP
            self.background.update({unit: int(cycles * share) for unit, cycles in cost.units.items()})
            node = Node(node.label, "helper", int(node.cycles * share), elastic=elastic, repeated=False)
        elif names[0] == "acquire" and self.analyses.staged.writers.get(pipeline_of(group[0])) == "loader":
            node = replace(node, agent="loader")
        return node, cost

    def _label(self, group: list[Op]) -> str:
        if any(op.name == "acquire" for op in group):
            group = [op for op in group if op.name in ("acquire", "write")]
            return f"{'write' if any(op.name == 'write' for op in group) else 'load'} {pipeline_of(group[0])}"
        words = []
        for op in group:
            subject = op.results[0] if op.results and op.name != "await" else op.operands[0] if op.operands else None
            name = pipeline_of(op) if op.name in _QUEUE else _name(subject) if subject else None
            if not self._is_arithmetic(op):
                words.append(f"{'issue' if op.name == 'dot_async' else op.name} {name or ''}".strip())
        arithmetic = [op for op in group if self._is_arithmetic(op)]
        named = [result.name for op in arithmetic for result in op.results if result.name]
        return ", ".join(dict.fromkeys(words + (named or [op.attrs.get("kind", op.name) for op in arithmetic[-2:]])))

    def build(self, number: int) -> Graph | None:
        groups = self._group()
        if len(groups) > 2 * MAX_NODES:
            return None
        orderings = list(self._orderings())
        groups = self._merge_queue_operations(groups, orderings)
        if not 0 < len(groups) <= MAX_NODES:
            return None
        place = {op: index for index, group in enumerate(groups) for op in group}
        nodes, costs = map(list, zip(*map(self._node, groups), strict=True))
        edges = [Edge(place[a], place[b], distance) for a, b, distance in orderings if place[a] != place[b] or distance]
        background = self.background
        warpgroups, latencies = -(-self.warps // WARPGROUP), self.analyses.target.latencies
        dots, pipelines, waits = [], [], {}
        for op in self.ops:
            if op.name == "dot_async" and runs_asynchronously(op, self.warps):
                units, wait = self.costs.tensor(op), self._done(op)
                background[SHARED] += units[SHARED] * warpgroups
                dots.append(
                    Dot(place[op], len(nodes), place[wait], wait.name == "retire" and not op.operands[0].is_tile)
                )
                edges += [Edge(place[op], len(nodes)), Edge(len(nodes), place[wait], 0, latencies.dot)]
                nodes.append(Node(_name(op.result), "", units[TENSOR], {TENSOR: units[TENSOR]}))
            elif op.name == "acquire":
                name = pipeline_of(op)
                wait, release = (
                    next(place[o] for o in self.ops if o.name == n and pipeline_of(o) == name) for n in _QUEUE[2:]
                )
                size = sum(tile_bytes(copy.operands[0]) for copy in groups[place[op]] if copy.name == "copy_async")
                if size:
                    cycles = max(size // self.analyses.target.rates.copy_bytes, 1)
                    background[SHARED] += size // self.analyses.target.rates.shared_bytes
                    edges += [Edge(place[op], len(nodes)), Edge(len(nodes), wait, 0, latencies.copy)]
                    nodes.append(Node(name, "", cycles, {COPY: cycles}, repeated=False))
                else:
                    edges.append(Edge(place[op], wait, 0, latencies.handover))
                depths, each = range(1, MAX_DEPTH + 1), slot_bytes(self.analyses.staged.pipelines[name])
                pipelines.append(Buffering(name, place[op], release, each, depths, loads=bool(size)))
                waits[place[op]] = wait
        crossing = any(not pipeline.loads and nodes[pipeline.write].agent == "compute" for pipeline in pipelines)
        if warpgroups > 1 and (
            crossing or any(c.synchronises for c, n in zip(costs, nodes, strict=False) if n.repeated)
        ):
            nodes, warpgroups = [_in_lockstep(node, warpgroups) for node in nodes], 1
        problem = Problem(
            tuple(nodes), tuple(dict.fromkeys(edges)), tuple(self._lifetimes(place)), tuple(dots), tuple(pipelines),
            warpgroups, dict(background), registers=-self._held_throughout(), shared_bytes=0, stages=3,
        )  # fmt: skip
        loading = (pipeline.write for pipeline in pipelines if pipeline.loads)
        free = frozenset(
            n for n in loading if all(place[v.op] == n for op in groups[n] for v in self.inputs[op] if v.op)
        )
        return Graph(self.loop, number, tuple(map(tuple, groups)), free, waits, problem)

    def _feeds_dot(self, op: Op) -> bool:
        users = [user for result in op.results for user in self.uses.users[result]]
        return any(user.name == "dot_async" or (user.name == "transpose" and self._feeds_dot(user)) for user in users)

    def _lifetimes(self, place: dict[Op, int]) -> Iterator[Lifetime]:
        readers: dict[Value, set[tuple[int, int]]] = defaultdict(set)
        for op in self.ops:
            for value, distances in self.inputs[op].items() if op.name != "retire" else ():
                holds = (
                    op.name == "dot_async"
                    and op.operands[0].is_tile
                    and value.is_tile
                    and value.dtype == op.operands[0].dtype
                )
                reader = self._done(op) if holds else op
                readers[value] |= {(place[reader], distance) for distance in distances}
        for value, found in readers.items():
            if value.op and value.op not in self.analyses.helping and registers(value) >= _FEW_REGISTERS:
                outside = sorted(item for item in found if item != (place[value.op], 0))
                yield from [Lifetime(registers(value), place[value.op], tuple(outside))] if outside else []

    def _held_throughout(self) -> int:
        """Registers of the tiles that the loop reads but does not compute."""
        tiles = {v for v in self.loop.regions[0].walk() for v in v.operands if v.layout and v not in self.costs.cheap}
        outside = (v for v in tiles if not self.uses.within(v, self.loop) and not isinstance(v.type, FutureType))
        return sum(count for count in map(registers, outside) if count >= _FEW_REGISTERS)


def _in_serial_order(groups: list[list[Op]], ties: list[tuple[Op, Op]], uses: Uses) -> list[list[Op]]:
    """Groups as near to source order as their dependences allow; none if these form a cycle."""
    place = {op: number for number, group in enumerate(groups) for op in group}
    sorter: TopologicalSorter[int] = TopologicalSorter(dict.fromkeys(range(len(groups)), ()))
    for before, after in ties:
        sorter.add(place[after], *{place[before]} - {place[after]})
    try:
        sorter.prepare()
    except CycleError:
        return []
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        ready = sorted((*ready, *sorter.get_ready()), key=lambda number: -uses.position[groups[number][-1]])
        ordered.append(groups[ready[-1]])
        sorter.done(ready.pop())
    return ordered


def _name(value: Value) -> str:
    """The author's name for a value, or for a dot that has none, its operands'."""
    if isinstance(value.type, SharedType) and isinstance(storage := View.of(value).storage, tuple):
        return storage[0] if storage[1] == "tile" else storage[1]
    op = value.op
    if op and op.name == "dot_async" and not value.name:
        return " @ ".join(map(_name, op.operands[:2]))
    return value.name or (_name(op.operands[0]) if op and op.operands else "")


def _in_lockstep(node: Node, warpgroups: int) -> Node:
    """Warpgroups that meet at a barrier on every trip act as one, which needs each unit that many times as long."""
    if not node.repeated or not node.units:
        return node
    units = {unit: cycles * warpgroups for unit, cycles in node.units.items()}
    return replace(node, units=units, cycles=node.cycles + max(units.values()) - max(node.units.values()))
