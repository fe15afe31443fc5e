"""What depends on what within an innermost loop, and which of its operations are scheduled together.

The groups are the asynchronous operations, and the arithmetic between them. Indices, masks and views belong to no
group: they are rematerialized wherever one needs them.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from tiledsl.ir.launch import written_arrays
from tiledsl.ir.nodes import Op, Value, carried_args, registers, root_array
from tiledsl.ir.ranks import is_peers
from tiledsl.ir.table import (
    MATHS,
    Effect,
    effect_of,
    is_await,
    is_buffer_view,
    is_consumer_step,
    is_pipeline_step,
    is_rearrangement,
    writes_global,
)
from tiledsl.ir.types import CARRIABLE, SharedType
from tiledsl.passes.analysis.alias import unordered_writes
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.instructions import fuses
from tiledsl.passes.analysis.layout_conversion import moves_of, route
from tiledsl.passes.analysis.liveness import is_pure, needed_by
from tiledsl.passes.analysis.producers import addressing, filled_pipeline, has_tensor_memory, pipeline_of
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.passes.analysis.references import View, access_target, shared_layouts
from tiledsl.passes.scheduler.lowered import Lowered
from tiledsl.passes.scheduler.op_costs import Costs
from tiledsl.targets import Target

FEW_REGISTERS = 8
"""Values smaller than this are part of the overhead, and may live for several iterations."""


class Analyses:
    """What the graphs of one kernel share."""

    def __init__(self, lowered: Lowered, target: Target) -> None:
        kernel = lowered.kernel
        self.lowered, self.target, self.uses = lowered, target, Uses(kernel)
        self.costs, self.written = (
            Costs(kernel.roles[0], self.uses, target, lowered.structure.pair),
            written_arrays(kernel),
        )
        self.unordered = unordered_writes(kernel, RangeAnalysis(kernel), self.uses)
        self.addressing, self.layouts = addressing(kernel, self.uses), shared_layouts(kernel)
        self.agents = self._agents() if lowered.structure.helper or lowered.structure.issuer else {}
        """The role of each operation that the first compute role does not need, a loader aside."""
        self.helping = {op for op, role in self.agents.items() if role == "helper"}

    def _agents(self) -> dict[Op, str]:
        kernel, effects = self.lowered.kernel, self.lowered.roles_of_effects
        first, *others = self.lowered.structure.compute_roles
        found: dict[Op, str] = {}
        for role in "issuer", "helper", *others, first:
            needed = needed_by(kernel, {op for op, owner in effects.items() if owner == role}.__contains__)
            found |= {op: role for op in needed if isinstance(op, Op)}
        waiting: dict[str, list[Op]] = defaultdict(list)
        for op in filter(is_consumer_step, kernel.body.walk()):
            if op.name == "wait":
                waiting[pipeline_of(op)].append(op)
            else:
                found[op] = found.setdefault(
                    waiting[pipeline_of(op)].pop(0), "issuer" if self.lowered.structure.issuer else first
                )
        return {op: role for op, role in found.items() if role != first}


class Transfer(NamedTuple):
    """A slot's way through a pipeline, within one iteration."""

    acquire: Op
    commit: Op
    wait: Op
    release: Op


class Dependences:
    def __init__(self, analyses: Analyses, loop: Op) -> None:
        self.analyses, self.loop, self.body = analyses, loop, loop.regions[0]
        self.uses, self.costs, self.warps = analyses.uses, analyses.costs, analyses.lowered.structure.warps
        self.previous = dict(zip(carried_args(loop, self.body), self.body.yields, strict=True))
        self.rematerialized: set[Op] = set()
        self.rematerialized.update(op for op in self.body.ops if self._can_rematerialize(op))
        self.ops = [op for op in self.body.ops if op not in self.rematerialized]
        self.scheduled = set(self.ops)
        self.inputs = {op: self._inputs(op) for op in self.ops}
        self.finish = {op.operands[0]: op for op in reversed(self.ops) if is_await(op)}
        steps: dict[str, dict[str, list[Op]]] = defaultdict(lambda: {name: [] for name in Transfer._fields})
        for op in filter(is_pipeline_step, self.ops):
            steps[pipeline_of(op)][op.name].append(op)
        self.transfers = {name: list(map(Transfer, *found.values())) for name, found in steps.items()}
        """By pipeline. A loop that is scheduled passes more than once only through those in tensor memory."""

    def dots_on(self, slot: Op) -> list[Op]:
        """The dots into tensor memory that use the slot of an `acquire` or a `wait`."""
        return [op for op in self.ops if op.name == "dot_into" and slot.result in self.inputs[op]]

    def _can_rematerialize(self, op: Op) -> bool:
        if op.name == "load":
            small = op.result.is_scalar or op.result in self.analyses.addressing
            return small and root_array(op.operands[0]) not in self.analyses.written
        if not is_pure(op):
            return op.name == "after_flag"
        if (
            is_rearrangement(op)
            and op.operands[0].layout
            and all(route(m).reach == "registers" for m in moves_of(op, self.warps))
        ):
            return True
        if fuses(op, self.costs.uses) and sum(registers(value) >= FEW_REGISTERS for value in op.operands) < 2:
            return True
        on_scalars = op.result.is_scalar and not any(value.is_tile for value in op.operands)
        computed = (value.op for value in op.operands if value.is_tile and self.uses.block[value] is self.body)
        indexes = op.result in self.analyses.addressing and all(source in self.rematerialized for source in computed)
        return on_scalars or indexes or op.result in self.costs.remat or not isinstance(op.result.type, CARRIABLE)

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

    def is_arithmetic(self, op: Op) -> bool:
        return effect_of(op) is Effect.NONE

    def group(self) -> list[list[Op]]:
        """Arithmetic shares a node if it lies between the same other operations, and after as many reductions."""
        after: dict[Op, frozenset[Hashable]] = {}
        before: dict[Op, set[Op]] = defaultdict(set)
        level: dict[Op, int] = {}
        for op in self.ops:
            sources = [(v.op, d) for v, distances in self.inputs[op].items() for d in distances if v.op]
            events = [after[s] if self.is_arithmetic(s) else after[s] | {s} for s, d in sources if d == 0]
            after[op] = frozenset((s, d) for s, d in sources if d and not self.is_arithmetic(s)).union(*events)
            level[op] = max((level[s] + (s.name == "reduce") for s, d in sources if d == 0), default=0)
        for op in reversed(self.ops):
            for value, distances in self.inputs[op].items():
                if 0 in distances and value.op:
                    before[value.op] |= before[op] | (set() if self.is_arithmetic(op) else {op})
        groups: dict[Hashable, list[Op]] = defaultdict(list)
        filling: Op | None = None
        hosts: dict[Op, Op] = {}
        for each in (each for found in self.transfers.values() for each in found):
            if dots := self.dots_on(each.acquire):
                hosts |= {each.acquire: dots[0], each.commit: dots[-1]}
        for op in self.ops:
            if op in hosts:
                groups[hosts[op]].append(op)
                continue
            filling = op if op.name == "acquire" else filling
            # A dot's register operand stays live until the dot ends, so its definition gets a node of its own.
            fuses = self.is_arithmetic(op) and not self.feeds_dot(op)
            groups[filling or ((after[op], frozenset(before[op]), level[op]) if fuses else op)].append(op)
            filling = None if op.name == "commit" else filling
        return list(groups.values())

    def _accesses(self, op: Op) -> Iterator[tuple[Hashable, bool]]:
        """What an operation touches that others may too, and whether it writes."""
        for inner in op.walk():
            for number, value in enumerate(inner.operands):
                is_access = isinstance(value.type, SharedType) and not is_buffer_view(inner)
                if is_access and not (view := View.of(value)).slot:
                    yield view.storage, inner.name == "write" or (inner.name, number) == ("copy_async", 1)
            if inner.name == "dot_into":
                yield View.of(inner.operands[2]).storage, True
            ref = access_target(inner)
            if ref and root_array(ref) in self.analyses.written and inner not in self.analyses.unordered:
                yield root_array(ref), writes_global(inner)
            if ref and is_peers(root_array(ref)):
                yield "peers", False
            if inner.name == "signal_flag":
                yield "peers", True
            if inner.name in ("print", "assert"):
                yield "output", True
            if inner.attrs.get("order", "relaxed") != "relaxed":
                yield from ((array, True) for array in self.analyses.written)

    def done(self, op: Op) -> Op:
        """The operation after which `op` has finished with its operands."""
        return self.finish.get(op.result, op) if op.name == "dot_async" else op

    def held_by(self, op: Op) -> set[Value]:
        """The tiles whose registers a dot goes on reading, as its `a`, until it is done."""
        if op.name != "dot_async" or not op.operands[0].is_tile:
            return set()
        return {value for value in self.inputs[op] if value.is_tile and value.dtype == op.operands[0].dtype}

    def orderings(self) -> Iterator[tuple[Op, Op, int]]:
        """Every pair of operations that must keep their order, and the distance between their iterations."""
        position = self.uses.position
        for op in self.ops:
            for value, distances in self.inputs[op].items():
                if value.op:
                    yield value.op, op, min(distances)
        for dot in filter(self.held_by, self.ops):
            held = self.held_by(dot)
            for op in (op for op in self.ops if op.name != "dot_async" and not held.isdisjoint(self.inputs[op])):
                yield (op, dot, 0) if position[op] < position[dot] else (self.done(dot), op, 0)
        # Other warps wait for a slot that is written from registers, and issuing a dot can stall the writer, so
        # the slot is committed first. On an H100, the other order costs attention's backward pass 10%.
        for write in (
            op for op in self.ops if op.name == "write" and filled_pipeline(op) and op not in self.analyses.agents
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
                        yield self.done(first), second, int(position[second] <= position[first])
        for name, found in self.transfers.items():
            for _, commit, wait, release in found:
                yield commit, wait, 0
                for reader in (wait, *(op for op in self.ops if wait.result in self.inputs[op])):
                    yield self.done(reader), release, 0
            yield from ((before.release, after.acquire, distance) for before, after, distance in self.reuses(name))
            for before, after, distance in self._apart(found, 1) if len(found) > 1 else ():
                yield from zip(before, after, itertools.repeat(distance))

    def _apart(self, transfers: list[Transfer], count: int) -> Iterator[tuple[Transfer, Transfer, int]]:
        for number, transfer in enumerate(transfers):
            distance, later = divmod(number + count, len(transfers))
            yield transfer, transfers[later], distance

    def reuses(self, name: str) -> Iterator[tuple[Transfer, Transfer, int]]:
        """Of a pipeline in tensor memory, whose depth is settled: each transfer, and the next that takes its slot."""
        pipeline = self.analyses.lowered.pipelines[name]
        return self._apart(self.transfers[name] * has_tensor_memory(pipeline.result), pipeline.attrs["depth"])

    def merge_pipeline_steps(self, groups: list[list[Op]], orderings: list[tuple[Op, Op, int]]) -> list[list[Op]]:
        """Waits, releases and the like join the one node that they precede or follow, which shrinks the problem."""
        home = {op: group for group in groups for op in group}
        ties = [(a, b) for a, b, distance in orderings if not distance]

        def join(op: Op, others: list[Op]) -> None:
            if len({id(home[other]) for other in others}) == 1 and home[op] == [op]:
                home[op].remove(op)
                home[op] = home[others[0]]
                home[op].append(op)

        for op in self.ops:
            if op.name == "reduce" and op.operands[0].made_by(*MATHS):
                # Its additions interleave with the special-function unit's work, as a row sum's do with `exp2`.
                join(op, [a for a, b in ties if b is op])
            elif op.name == "copy_async":
                join(op, [a for a, b in ties if b is op and a.name == "write"])
            elif op.name == "await" and not op.results:
                join(op, self.ops[self.ops.index(op) + 1 :][:1])
            elif op.name == "read" and not op.operands[0].in_tensor_memory:
                join(op, [b for a, b in ties if a is op and b.name != "release"])
        for op in self.ops:
            if op.name == "wait":
                join(op, [b for a, b in ties if a is op and not is_consumer_step(b)])
            elif op.name == "release":
                join(op, [a for a, b in ties if b is op and not is_consumer_step(a)])
        ordered = (sorted(group, key=self.uses.position.__getitem__) for group in groups if group)
        return _in_serial_order(list(ordered), ties, self.uses)

    def feeds_dot(self, op: Op) -> bool:
        users = [user for result in op.results for user in self.uses.users[result]]
        return any(user.name == "dot_async" or (user.name == "transpose" and self.feeds_dot(user)) for user in users)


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
