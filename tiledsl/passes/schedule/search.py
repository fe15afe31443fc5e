"""Find the best plans for a serial kernel.

Role structures are listed here, not by the solver, and are solved in order of their resource bound until no remaining
bound can win.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tiledsl.constraints import Constraints
from tiledsl.diagnostics import Code, Diagnostic, Error, error
from tiledsl.ir.nodes import Kernel, Traversal
from tiledsl.passes import tma, wgmma
from tiledsl.passes.facts import Facts
from tiledsl.passes.memory import Reference, View, shared_layouts
from tiledsl.passes.placement import least_shared_bytes, overflow, slot_bytes
from tiledsl.passes.schedule.costs import Cost
from tiledsl.passes.schedule.graph import MAX_DEPTH, Analyses, Graph, pipeline_of
from tiledsl.passes.schedule.plan import LoopPlan, PipelinePlan, Plan, RolePlan, StepPlan, Structure
from tiledsl.passes.schedule.problem import Problem, Solution
from tiledsl.passes.schedule.roles import filled_pipeline
from tiledsl.passes.schedule.solver import solve
from tiledsl.passes.schedule.structure import Staged, build_structure
from tiledsl.passes.schedule.traversal import choose_traversal
from tiledsl.passes.warps import even_share, share_registers
from tiledsl.targets import WARP, WARPGROUP, Target

_STORE_BYTES = (32 << 10, 16 << 10, 0)
_SPARE_SLOTS = 2
"""Beyond what the model needs, against loads that miss L2."""
_LOADER_REGISTERS = {"one thread": (24, 40), "ragged": (40, 56), "threads": (56, 88)}
"""For each way of loading: a budget that usually serves, and one for when it spills."""


@dataclass(frozen=True)
class Candidate:
    staged: Staged
    graphs: tuple[Graph, ...]
    plan: Plan


def default_warps(kernel: Kernel, target: Target) -> int:
    """For a kernel that leaves the tensor cores idle: about 8 elements a thread, and at most 32 while warps last."""
    results = (result for op in kernel.body.walk() for result in op.results if result.is_tile)
    largest = max((math.prod(result.shape) for result in results), default=1)
    has_dot = any(op.name in ("dot", "dot_async") for op in kernel.body.walk())
    warps = 1
    while largest > warps * WARP * (8 if warps < 8 else 128 if has_dot else 32) and warps < target.max_warps // (
        1 + has_dot
    ):
        warps *= 2
    return warps


def warp_counts(kernel: Kernel, target: Target) -> list[int]:
    """The sizes worth trying for the role that computes."""
    dots = [
        op for op in kernel.body.walk() if op.name in ("dot", "dot_async") and not wgmma.kind_obstacle(op, WARPGROUP)
    ]
    if not dots:
        return [default_warps(kernel, target)]
    counts, least_work = [], math.inf
    for warps in range(WARPGROUP, 4 * WARPGROUP + 1, WARPGROUP):
        splits = [wgmma.splits(dot, warps)[0] for dot in dots]
        work = sum(split.row_blocks * split.columns for split in splits)
        if work < least_work or warps <= default_warps(kernel, target) // 2:
            counts.append(warps)
        least_work = min(least_work, work)
    return counts


class _Option:
    """One structure, measured before it is solved."""

    def __init__(self, kernel: Kernel, structure: Structure, search: _Search) -> None:
        self.staged, self.search, target = build_structure(kernel, structure), search, search.target
        self.structure = structure = replace(structure, loader=structure.loader and bool(self.staged.loadable))
        self.staged = replace(self.staged, structure=structure)
        self.analyses = Analyses(self.staged, target)
        self.graphs = self.analyses.graphs()
        uses = self.analyses.uses
        fills = [op for op in self.staged.kernel.body.walk() if op.name == "acquire"]
        self.looping = {pipeline_of(op) for op in fills if (loop := uses.loop_of(op)) and loop.name != "grid"}
        self.slots = {name: slot_bytes(op) for name, op in self.staged.pipelines.items()}
        self.floors = {name: (search.constraints.stages or 1) if name in self.looping else 1 for name in self.slots}
        self.least_bytes = least_shared_bytes(self.staged.kernel) + sum(
            self.slots[n] * (d - 1) for n, d in self.floors.items()
        )
        self.peak = self.analyses.costs.peak_registers()

    def roles(self, resident: int, cautious: bool) -> tuple[RolePlan, ...]:
        if not self.structure.loader:
            return (RolePlan("compute", self.structure.warps, 0),)
        way = self._loading()
        warps = [1 if way == "one thread" else WARPGROUP, self.structure.warps]
        budgets = share_registers(warps, [_LOADER_REGISTERS[way][cautious], 0], resident, self.search.target)
        return tuple(map(RolePlan, ("loader", "compute"), warps, budgets))

    def _loading(self) -> str:
        kernel, way = self.staged.kernel, "one thread"
        facts, layouts = Facts(kernel), shared_layouts(kernel)
        for op in kernel.body.walk():
            if op.name == "copy_async" and filled_pipeline(op) in self.staged.loadable:
                reference, view = Reference.of(op.operands[0]), View.of(op.operands[1])
                if isinstance(tma.plan_boxes(reference, view, layouts[view.storage]), str):
                    return "threads"
                way = way if tma.always_applies(reference, facts) else "ragged"
        return way

    def tile_registers(self, resident: int = 1, cautious: bool = False) -> int:
        """What each computing thread has for tiles."""
        roles, target = self.roles(resident, cautious), self.search.target
        warps = sum(wgmma.round_up(role.warps, WARPGROUP) for role in roles)
        return (roles[-1].registers or even_share(warps, resident, target)) - target.register_overhead

    def is_roomy(self) -> bool:
        """Whether each loop's pipelines can have two slots, without which nothing is loaded ahead."""
        extra = sum(
            self.slots[name] for name in self.looping if self.floors[name] == 1 and not self.search.constraints.stages
        )
        wanted = sum(
            pipeline.slot_bytes
            for graph in self.graphs
            if len(graph.problem.dots) == 1
            for pipeline in graph.problem.pipelines
        ) * (not self.search.constraints.stages)
        return self.least_bytes + extra + wanted <= self.search.target.shared_bytes

    def bound(self) -> int:
        if self.graphs:
            return sum(graph.problem.bound()[0] for graph in self.graphs)
        cost = Cost()
        cost += self.analyses.costs.of(self.staged.kernel.roles[0])
        return max(max(cost.units.values(), default=0) * -(-self.structure.warps // WARPGROUP), cost.cycles)

    def rank(self) -> tuple[int, int, int]:
        """Spills are worse than any interval. Two warpgroups fill each other's gaps; more only take registers."""
        return max(self.peak - self.tile_registers(), 0), self.bound(), abs(self.structure.warps - 2 * WARPGROUP)

    def plan(self, cautious: bool) -> tuple[int, Plan]:
        """The plan, after the cycles that its loops take for an iteration of each."""
        search, target = self.search, self.search.target
        traversal = search.traversal(self)
        resident = traversal.resident if traversal else 0
        spare = target.shared_bytes_for(resident or 1) - self.least_bytes
        depths, loops, total = dict(self.floors), [], 0
        for graph in sorted(self.graphs, key=lambda graph: -graph.problem.bound()[0]):
            problem = self._problem(graph, depths, spare, self.tile_registers(resident or 1, cautious) - 24 * cautious)
            solution = solve(problem)
            total += solution.interval if solution else sum(node.cycles for node in problem.nodes) * problem.groups
            if solution:
                loops.append(_loop_plan(graph, problem, solution))
                spare -= sum(self.slots[name] * (depth - depths[name]) for name, depth in solution.depths.items())
                depths |= solution.depths
        self._deepen(depths, spare, persistent=bool(resident))
        pipelines = tuple(PipelinePlan(name, depth, self.slots[name]) for name, depth in depths.items())
        loops.sort(key=lambda loop: loop.number)
        plan = Plan(self.structure, self.roles(resident, cautious), pipelines, tuple(loops), traversal)
        return total or self.bound(), plan

    def _problem(self, graph: Graph, depths: dict[str, int], spare: int, registers: int) -> Problem:
        problem, constraints = graph.problem, self.search.constraints
        pipelines = tuple(
            p._replace(depths=range(depths[p.pipeline], (constraints.stages or MAX_DEPTH) + 1))
            for p in problem.pipelines
        )
        return replace(
            problem,
            pipelines=pipelines,
            registers=problem.registers + max(registers, self.peak),
            shared_bytes=spare + sum(p.slot_bytes * p.depths[0] for p in pipelines),
            stages=1 if constraints.overlap is False else problem.stages,
        )

    def _deepen(self, depths: dict[str, int], spare: int, persistent: bool) -> None:
        """Spend what is left: on second slots, then on loading the next tile's own operands, then on slack."""
        looping = [] if self.search.constraints.stages else [name for name in depths if name in self.looping]
        ahead = [
            n
            for n in depths
            if n not in self.looping and n in self.staged.loadable and self.structure.loader and persistent
        ]
        limits = {name: min(depths[name] + _SPARE_SLOTS, MAX_DEPTH) for name in looping}
        rounds = [dict.fromkeys(looping, 2), dict.fromkeys(ahead, 2), *[limits] * _SPARE_SLOTS]
        for wanted in rounds:
            for name, limit in wanted.items():
                if depths[name] < limit and self.slots[name] <= spare:
                    depths[name], spare = depths[name] + 1, spare - self.slots[name]


def _loop_plan(graph: Graph, problem: Problem, solution: Solution) -> LoopPlan:
    steps = tuple(
        StepPlan(node.label, node.agent, time, node.cycles, max(node.units, key=node.units.__getitem__, default=""))
        for node, time in zip(problem.nodes, solution.times, strict=True)
    )
    line = graph.loop.location.line if graph.loop.location else None
    return LoopPlan(graph.number, line, solution.interval, *problem.bound(), solution.proof, problem.groups, steps)


class _Search:
    def __init__(self, kernel: Kernel, target: Target, constraints: Constraints) -> None:
        self.kernel, self.target, self.constraints = kernel, target, constraints
        self.order = choose_traversal(kernel, target)

    def traversal(self, option: _Option) -> Traversal | None:
        """Persistence lets a loader work ahead across tiles, but deals uneven work out badly."""
        if not self.order:
            return None
        (traversal, even), persistent = self.order, self.constraints.persistent
        if not (option.structure.loader and even and option.looping if persistent is None else persistent):
            return traversal
        wanted = option.least_bytes + sum(option.slots[name] for name in option.looping) * 3
        small = option.structure.warps <= WARPGROUP or not option.structure.loader
        fits = small and wanted <= self.target.shared_bytes_for(2) and option.peak <= option.tile_registers(2)
        return replace(traversal, resident=2 if fits else 1)

    def options(self) -> list[_Option]:
        constraints, found, smallest = self.constraints, [], None
        has_dot = any(op.name == "dot" for op in self.kernel.body.walk())
        prefetch = (constraints.stages or 1) > 1 or constraints.roles == 2
        for warps in [constraints.warps] if constraints.warps else warp_counts(self.kernel, self.target):
            loader = constraints.roles != 1 and (has_dot or prefetch) and warps + WARPGROUP <= self.target.max_warps
            structures = [Structure(warps, loader, prefetch, size) for size in (_STORE_BYTES if has_dot else (0,))]
            fitting = None
            for structure in (*structures, replace(structures[-1], frugal=True)):
                if structure.frugal and fitting:
                    break
                option = _Option(self.kernel, structure, self)
                smallest = option if not smallest or option.least_bytes < smallest.least_bytes else smallest
                fitting = option if option.least_bytes <= self.target.shared_bytes else fitting
                if fitting is option and option.is_roomy():
                    break
            found += [fitting] if fitting else []
        if not found:
            assert smallest
            raise Error([self._does_not_fit(smallest)])
        return sorted(found, key=_Option.rank)

    def _does_not_fit(self, option: _Option) -> Diagnostic:
        diagnostic = overflow(option.staged.kernel, option.least_bytes, self.target)
        if least_shared_bytes(option.staged.kernel) > self.target.shared_bytes:
            return diagnostic
        return replace(
            diagnostic, code=Code.CONSTRAINTS, message=f"with stages={self.constraints.stages}, {diagnostic.message}"
        )


def check_constraints(constraints: Constraints, kernel: Kernel, target: Target) -> None:
    limits = {"warps": target.max_warps, "roles": 2, "cluster": 1, "stages": 64}
    for name, most in limits.items():
        if (getattr(constraints, name) or 0) > most:
            raise error(
                Code.CONSTRAINTS,
                f"{name}={getattr(constraints, name)} is more than the {most} that a plan can have",
                kernel.location,
            )
    if constraints.roles == 2 and (constraints.warps or 0) + WARPGROUP > target.max_warps:
        message = f"roles=2 and warps={constraints.warps} conflict: a loader takes {WARPGROUP} of a block's {target.max_warps} warps"
        raise error(Code.CONSTRAINTS, message, kernel.location)


def candidates(kernel: Kernel, target: Target, constraints: Constraints) -> Iterator[Candidate]:
    """The best plan, and then others that ask less of ptxas in case it spills or serialises."""
    check_constraints(constraints, kernel, target)
    options = _Search(kernel, target, constraints).options()
    solved: list[tuple[tuple[int, int], _Option, Plan]] = []
    for option in options:
        if solved and min(score for score, _, _ in solved) <= option.rank()[:2]:
            break
        cycles, plan = option.plan(cautious=False)
        solved.append(((option.rank()[0], cycles), option, plan))
    _, best, plan = min(solved, key=lambda entry: entry[0])
    yield Candidate(best.staged, tuple(best.graphs), plan)
    if (cautious := best.plan(cautious=True)[1]) != plan:
        yield Candidate(best.staged, tuple(best.graphs), cautious)
    for option in [option for option in options if option is not best and not option.rank()[0]][:1]:
        yield Candidate(option.staged, tuple(option.graphs), option.plan(cautious=False)[1])
