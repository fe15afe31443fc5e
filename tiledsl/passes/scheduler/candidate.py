"""One warp-specialization structure of a kernel: whether it fits, the best that it could do, and its plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from tiledsl.integers import round_up
from tiledsl.ir.nodes import KernelIR, Traversal
from tiledsl.ir.table import is_mma, scales_of
from tiledsl.passes import pipeline
from tiledsl.passes.allocation.shared_memory import TILE_QUEUE_BYTES, least_shared_bytes, slot_bytes
from tiledsl.passes.allocation.tensor_memory import slot_columns
from tiledsl.passes.allocation.warps import even_share, share_registers
from tiledsl.passes.analysis import tma
from tiledsl.passes.analysis.pairs import halved_fields, pair_obstacle
from tiledsl.passes.analysis.producers import filled_pipeline, has_tensor_memory, pipeline_of
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.passes.analysis.references import Reference, Storage, View, shared_layouts
from tiledsl.passes.asynchronous.jam import sharing_axis
from tiledsl.passes.asynchronous.load_ahead import only_accumulates
from tiledsl.passes.asynchronous.multicast import common_loads
from tiledsl.passes.asynchronous.swap_ab import swap_ab
from tiledsl.passes.plan import GROUPING, LoopPlan, PipelinePlan, Plan, RolePlan, StepPlan, Structure, is_computing
from tiledsl.passes.scheduler.context import SearchContext
from tiledsl.passes.scheduler.cost_model import Call, CostModel, LoopTiming
from tiledsl.passes.scheduler.lowered import Lowered, lower
from tiledsl.passes.scheduler.modulo.dependences import Analyses
from tiledsl.passes.scheduler.modulo.graph import MAX_DEPTH, Graph, graphs_of
from tiledsl.passes.scheduler.modulo.order import loop_order
from tiledsl.passes.scheduler.modulo.problem import Problem, Solution
from tiledsl.passes.scheduler.modulo.solver import solve
from tiledsl.passes.scheduler.op_costs import ALU, TENSOR
from tiledsl.passes.scheduler.tile_scheduler import clustered
from tiledsl.targets import WARP, WARPGROUP
from tiledsl.targets.records import ProducerRole

_SPARE_SLOTS = 2
"""Slots beyond what the model needs, to cover loads that miss L2."""
BYTES_IN_FLIGHT = 128 << 10
DEEPEST = 12
"""Pipelines of small slots go deeper, up to this, so that a few blocks still have enough bytes in flight."""
BESIDE_AN_MMA = 28
"""ptxas must fit one instruction's accumulator and this many more into the registers that a block is launched with."""
_ALU_BOUND, _SMALL_DOTS = 2.5, 0.9
REGISTER_MARGIN = 16
"""Registers that a cautious plan, the second attempt after a spill, leaves unused."""


def candidate_for(context: SearchContext, structure: Structure) -> Candidate:
    structure = replace(structure, split=context.split, slices=context.slices)
    return Candidate(context, lower(context.kernel, structure, context.target))


class Candidate:
    def __init__(self, context: SearchContext, lowered: Lowered) -> None:
        self.context, self.target, self.constraints = context, context.target, context.constraints
        self.lowered, self.structure, kernel = lowered, lowered.structure, lowered.kernel
        self.analyses = Analyses(self.lowered, self.target)
        self.graphs, self.serial_loops = graphs_of(self.analyses)
        fills = [(op, self.analyses.uses.loop_of(op)) for op in kernel.body.walk() if op.name == "acquire"]
        self.looping = {pipeline_of(op) for op, loop in fills if loop and loop.name != "grid"}
        self.loaded = {name for op in kernel.body.walk() if op.name == "copy_async" and (name := filled_pipeline(op))}
        self.slots = {name: slot_bytes(op) for name, op in self.lowered.pipelines.items()}
        self.fixed = (
            dict.fromkeys(self.looping & self.loaded, self.constraints.stages or 0) if self.constraints.stages else {}
        )
        self.columns = Counter[str]()
        for op, _, columns in slot_columns(kernel):
            self.columns[op.attrs["name"]] += columns
        self.fixed |= {
            name: op.attrs["depth"] for name, op in lowered.pipelines.items() if has_tensor_memory(op.result)
        }
        self.floors = {name: self.fixed.get(name, 1) for name in self.slots}
        others = self.structure.jam - 1 + self.structure.helper + (self.structure.loader and self._loader.warps > 1)
        self.bytes_at_depth_one = least_shared_bytes(kernel, self.structure.replicas, others) + TILE_QUEUE_BYTES
        self.least_bytes = self.bytes_at_depth_one + sum(self.slots[name] * (d - 1) for name, d in self.floors.items())
        self.peak_registers = self.analyses.costs.peak_registers(self.analyses.agents)

    def roles(self, cautious: bool = False, resident: int | None = None) -> tuple[RolePlan, ...]:
        structure = self.structure
        producers = ([self._loader] if structure.loader else []) + [self.target.roles.helper] * structure.helper
        roles = [RolePlan(p.name, p.warps, p.cautious_registers if cautious else p.registers) for p in producers]
        if structure.issuer:
            issuer = self.target.roles.issuer
            own = RolePlan(issuer.name, issuer.warps, issuer.cautious_registers if cautious else issuer.registers)
            if self._shares_warpgroup:
                own = replace(own, registers=max(own.registers, roles[0].registers))
                roles[0] = replace(roles[0], registers=own.registers)
            roles.insert(structure.loader, own)
        roles += [RolePlan(name, structure.warps, 0, structure.replicas) for name in structure.compute_roles]
        budgets = share_registers(
            self._sizes(roles), [role.registers for role in roles], resident or self.resident, self.target
        )
        return tuple(replace(role, registers=budget) for role, budget in zip(roles, budgets, strict=True))

    @property
    def _shares_warpgroup(self) -> bool:
        """Whether an issuer would take a warp of the loader's."""
        return self.structure.loader and self._loader.warps < WARPGROUP

    def _sizes(self, roles: Sequence[RolePlan]) -> list[int]:
        return [role.warps * role.replicas * (role.name != "issuer" or not self._shares_warpgroup) for role in roles]

    def _ceiling(self, name: str, usual: int) -> int:
        """Of a pipeline's depth. Slots of block scales take columns of tensor memory too."""
        if name in self.fixed or not (self.columns[name] and self.target.tensor_memory):
            return self.fixed.get(name, usual)
        room = self.target.tensor_memory.columns - sum(self.columns[each] * depth for each, depth in self.fixed.items())
        return min(usual, room // sum(count for each, count in self.columns.items() if each not in self.fixed))

    @cached_property
    def is_possible(self) -> bool:
        """Whether every role has work, every dot has tensor cores that take its scales, and a pair can be one."""
        left = (op for op in self.lowered.kernel.body.walk() if op.name == "dot_async" and scales_of(op))
        if any(left) and not self.target.mma.takes_scales:
            return False
        if self.structure.jam > 1 and not set(self.structure.compute_roles) <= set(
            self.lowered.roles_of_effects.values()
        ):
            return False
        if not self.structure.pair:
            return True
        kernel = replace(self.lowered.kernel, traversal=self.traversal)
        return bool(self.traversal and self.traversal.pair) and not pair_obstacle(
            kernel, self.target, self._multicast(self.traversal)
        )

    @cached_property
    def _loader(self) -> ProducerRole:
        """The smallest producer role that can make all of the loader's copies."""
        kernel, offered, atom = self.lowered.kernel, self.target.roles, self.target.copy
        if not (loader := offered.bulk_loader):
            return offered.thread_loader
        ranges, layouts = RangeAnalysis(kernel), shared_layouts(kernel)
        for op in kernel.body.walk():
            if op.name == "copy_async" and self.lowered.producers.get(filled_pipeline(op) or "") == "loader":
                reference, view = Reference.of(op.operands[0]), View.of(op.operands[1])
                boxes = tma.plan_boxes(reference, view, layouts[view.storage], atom)
                if not isinstance(boxes, tma.Boxes) or tma.start_obstacle(reference, ranges, self.analyses.uses):
                    return offered.thread_loader
                loader = loader if tma.always_applies(reference, atom, ranges) else offered.ragged_loader
        return loader or offered.thread_loader

    def _tile_registers(self, cautious: bool = False, resident: int | None = None) -> int:
        """The registers that each consumer thread has for tiles."""
        roles = self.roles(cautious, resident)
        warps = sum(round_up(size, WARPGROUP) for size in self._sizes(roles))
        budget = roles[-1].registers or even_share(warps, resident or self.resident, self.target)
        return budget - self.target.registers.overhead - REGISTER_MARGIN * cautious

    @cached_property
    def resident(self) -> int:
        """Persistent blocks on each SM, or 0. Persistence lets a loader work ahead into the next grid iteration."""
        structure, persistent = self.structure, self.constraints.persistent
        can_balance = (self.context.is_even or self.constraints.cluster_size == 1) and self.context.split == 1
        if not ((structure.loader or structure.issuer) and can_balance if persistent is None else persistent):
            return 0
        if structure.issuer:
            return 1
        ahead = sum(self.slots[name] for name in self.looping or self.loaded)
        if not self.wants_warps:
            return 2 if self._fits(2, 3 * ahead) else 1
        ahead = sum(self.slots[name] for name in self.looping & self.loaded)
        return 3 if self._fits(3, 0) else 2 if self._fits(2, ahead) else 1

    @cached_property
    def wants_warps(self) -> bool:
        """Beside small dots, more blocks hide the latencies of arithmetic, which gains more than deep pipelines do.

        `tile.auto`, which fixes the warps, has ranked its variants with the deep ones.
        """
        costs, uses, ops = self.analyses.costs, self.analyses.uses, list(self.lowered.kernel.roles[0].walk())
        is_free = (
            self.structure.loader
            and not self.structure.issuer
            and self.context.may_crowd
            and not self.constraints.warps
        )
        if not is_free or any(map(only_accumulates, ops)):
            return False
        found = [(uses.frequency(op), costs.of(op)) for op in ops if not op.regions]
        tensor = sum(times * cost.units[TENSOR] for times, cost in found)
        other = sum(times * (cost.units[ALU] + cost.stalls) for times, cost in found)
        return other > _SMALL_DOTS * tensor > 0

    @property
    def is_crowded(self) -> bool:
        return self.wants_warps and self.resident > 1

    def _fits(self, blocks: int, ahead: int) -> bool:
        """Whether an SM holds so many blocks, each with `ahead` more bytes of slots."""
        structure, target = self.structure, self.target
        is_small = not structure.loader or (structure.warps * structure.replicas <= WARPGROUP and not structure.helper)
        launched = even_share(structure.warps + WARPGROUP * structure.loader, blocks, target)
        return (
            is_small
            and blocks * structure.warps <= target.max_warps
            and self.least_bytes + ahead <= target.shared.bytes_for(blocks)
            and self._widest_mma + BESIDE_AN_MMA <= launched
            and self.peak_registers + REGISTER_MARGIN <= self._tile_registers(resident=blocks)
        )

    @property
    def _widest_mma(self) -> int:
        """The registers of one instruction's accumulator."""
        cores, atom = self.analyses.costs.cores, self.target.mma
        dots = (op for op in self.lowered.kernel.body.walk() if is_mma(op) and not cores.obstacle(op))
        return (
            min(max((cores.tilings(dot)[0].columns for dot in dots), default=0), atom.max_columns)
            * atom.warp_rows
            // WARP
        )

    @property
    def _blocks_per_sm(self) -> int:
        """With synchronous MMAs, only other warps hide latency, so a block of one warpgroup leaves room for another."""
        waiting = not (self.target.mma.is_async or self.structure.loader or self.structure.issuer)
        fits = self.least_bytes <= self.target.shared.bytes_for(2)
        return 2 if waiting and fits and self.structure.warps <= WARPGROUP else 1

    @property
    def traversal(self) -> Traversal | None:
        """An uneven grid gets a dynamic tile scheduler, which hands out the longest iterations first.

        On an H100, causal attention over 1k keys runs 1.2 times as fast that way as with a block for each tile.
        """
        if not (traversal := self.context.traversal):
            return None
        if (
            self.structure.pair
            and (axis := self._pair_axis) in traversal.order[-2:]
            and axis >= len(traversal.order) - 2
        ):
            shape = (1, 2) if axis == len(traversal.order) - 1 else (2, 1)
            traversal = replace(clustered(traversal, shape, self.context.kernel), pair=True)
        dynamic = bool(self.resident) and not self.context.is_even and traversal.cluster == 1
        return replace(traversal, resident=self.resident, dynamic=dynamic)

    @cached_property
    def _pair_axis(self) -> int:
        axis = sharing_axis(swap_ab(self.context.kernel, self.structure.flips))
        return -1 if axis is None else axis

    @property
    def spilled_registers(self) -> int:
        """The estimate leaves out what a dot's operand takes while it is packed, hence the margin."""
        return max(self.peak_registers + REGISTER_MARGIN - self._tile_registers(), 0)

    def can_load_ahead(self) -> bool:
        """Whether the loops can load ahead: by one slot, or by two where a single dot leaves no other slack."""
        extra = sum(self.slots[name] for name in (self.looping & self.loaded) - self.fixed.keys())
        lone = (p for graph in self.graphs if len(graph.problem.dots) == 1 for p in graph.problem.pipelines)
        extra += sum(p.slot_bytes for p in lone if p.pipeline in self.loaded - self.fixed.keys())
        return self.least_bytes + extra <= self.target.shared.bytes

    def model(self, plan: Plan | None = None) -> CostModel:
        """Without a plan, every loop is taken to reach its resource bound."""
        solved = {loop.number: loop for loop in plan.loops} if plan else {}
        intervals = {}
        for graph in self.graphs:
            problem, loop = graph.problem, solved.get(graph.number)
            if not plan:
                alone = sum(node.cycles for node in problem.nodes if is_computing(node.agent))
                intervals[graph.loop] = LoopTiming(problem.resource_bound()[0], alone)
                continue
            times = [step.time for step in loop.steps] if loop else range(len(problem.nodes))
            interval = loop.initiation_interval if loop else problem.serial_interval() + len(times)
            intervals[graph.loop] = LoopTiming(
                bound := problem.resource_bound()[0], problem.cycles_alone(times, interval), max(interval - bound, 0)
            )
        traversal, replicas = (plan.traversal if plan else self.traversal) or Traversal(()), self.structure.replicas
        multicast = self._multicast(traversal)
        depths = {each.name: each.depth for each in plan.pipelines} if plan else self._deepest()
        shared_bytes = self.bytes_at_depth_one + sum(self.slots[name] * (depth - 1) for name, depth in depths.items())
        fields = intervals, replicas, multicast, shared_bytes, depths, self.structure.slices, self.structure.jam
        return CostModel(self.lowered.kernel, self.target, traversal, *fields)

    @property
    def depth(self) -> int:
        """What shared memory allows the shallowest pipeline that a loop loads."""
        return min((depth for name, depth in self._deepest().items() if name in self.looping & self.loaded), default=0)

    def _deepest(self) -> dict[str, int]:
        depths = dict(self.floors)
        self._deepen(depths, self.target.shared.bytes_for(self.resident or self._blocks_per_sm) - self.least_bytes)
        return depths

    def _multicast(self, traversal: Traversal | None) -> dict[Storage, int]:
        shares = traversal and traversal.cluster > self.context.split
        common = common_loads(self.lowered.kernel, traversal) if traversal and shares else {}
        halved = halved_fields(self.lowered.kernel) if self.structure.pair else {}
        return {field: along for field, along in common.items() if field in halved or not self.structure.issuer}

    def specialize(self, plan: Plan, minimal: bool = False) -> KernelIR:
        """The scheduled IR of one of this candidate's plans."""
        depths, graphs = {p.name: p.depth for p in plan.pipelines}, {graph.number: graph for graph in self.graphs}
        decisions = pipeline.Decisions(
            self.target,
            self.structure,
            depths,
            {graphs[x.number].loop: loop_order(graphs[x.number], x, depths, self.target) for x in plan.loops},
            plan.roles,
            self.lowered.producers,
            self._multicast(plan.traversal),
            plan.ping_pong,
            plan.traversal,
            minimal=minimal,
        )
        return pipeline.run(pipeline.SPECIALIZE, self.lowered.kernel, decisions)

    def score(self, call: Call, solved: bool) -> tuple[int, float]:
        """Lower is better, and a spill is worse than any time."""
        return self.spilled_registers, self.model(self.best_plan if solved else None).predict(call).worst

    @cached_property
    def best_plan(self) -> Plan:
        return self.plan(cautious=False)

    def plan(self, cautious: bool, overlap: bool = True) -> Plan:
        spare = self.target.shared.bytes_for(self.resident or self._blocks_per_sm) - self.least_bytes
        depths, loops = dict(self.floors), []
        for graph in sorted(self.graphs, key=lambda graph: -graph.problem.resource_bound()[0]):
            problem = self._problem(graph, depths, self.fixed, spare, self._tile_registers(cautious))
            if solution := solve(problem if overlap else replace(problem, stages=1)):
                loops.append(_loop_plan(graph, problem, solution))
                spare -= sum(self.slots[name] * (depth - depths[name]) for name, depth in solution.depths.items())
                depths |= solution.depths
        self._deepen(depths, spare)
        pipelines = tuple(
            PipelinePlan(name, depth, self.slots[name], columns=self.columns[name]) for name, depth in depths.items()
        )
        loops.sort(key=lambda loop: loop.number)
        return Plan(
            self.structure,
            self.roles(cautious),
            pipelines,
            tuple(loops),
            self.traversal,
            grouping=GROUPING,
        )

    def loop_plan(self, graph: Graph, depths: Mapping[str, int]) -> LoopPlan | None:
        """One loop's schedule at the given depths, or None if it must keep its serial order."""
        solution = solve(problem := self._problem(graph, depths, depths, 0, self._tile_registers()))
        return _loop_plan(graph, problem, solution) if solution else None

    def _problem(
        self, graph: Graph, depths: Mapping[str, int], fixed: Mapping[str, int], spare: int, registers: int
    ) -> Problem:
        problem = graph.problem
        pipelines = tuple(
            p._replace(
                depths=range(depths[p.pipeline], fixed.get(p.pipeline, self._ceiling(p.pipeline, MAX_DEPTH)) + 1)
            )
            for p in problem.pipelines
        )
        return replace(
            problem,
            pipelines=pipelines,
            registers=max(problem.registers + registers, problem.serial_registers()),
            shared_bytes=spare + sum(p.slot_bytes * p.depths[0] for p in pipelines),
            stages=1 if self.constraints.overlap is False or _hides_dots(problem) else problem.stages,
        )

    def _deepen(self, depths: dict[str, int], spare: int) -> None:
        """Spend spare shared memory: on double buffering, then on the next grid iteration's loads, then on depth."""
        looping = [name for name in depths if name in self.looping and name not in self.fixed]
        ahead = [
            name for name in depths if name not in self.looping and name in self.lowered.producers and self.resident
        ]
        loading = [name for name in (looping if self.looping else ahead) if name in self.loaded]
        enough = BYTES_IN_FLIGHT // max(sum(self.slots[name] for name in loading), 1)
        limits = {name: max(min(depths[name] + _SPARE_SLOTS, MAX_DEPTH), min(enough, DEEPEST)) for name in loading}
        for wanted in dict.fromkeys(looping, 2), dict.fromkeys(ahead, 2), *[limits] * DEEPEST:
            for name, limit in wanted.items():
                if depths[name] < self._ceiling(name, limit) and self.slots[name] <= spare:
                    depths[name], spare = depths[name] + 1, spare - self.slots[name]


def _hides_dots(problem: Problem) -> bool:
    """Whether other warpgroups have so much arithmetic that overlapping iterations would only take registers."""
    alu, tensor = (sum(node.units.get(unit, 0) for node in problem.nodes) for unit in (ALU, TENSOR))
    return problem.groups > 1 and len(problem.dots) > 1 and alu > _ALU_BOUND * tensor


def _loop_plan(graph: Graph, problem: Problem, solution: Solution) -> LoopPlan:
    steps = tuple(
        StepPlan(node.label, node.agent, time, node.cycles, max(node.units, key=node.units.__getitem__, default=""))
        for node, time in zip(problem.nodes, solution.times, strict=True)
    )
    line = graph.loop.location.line if graph.loop.location else None
    return LoopPlan(
        graph.number, line, solution.interval, *problem.resource_bound(), solution.proof, problem.groups, steps
    )
