"""A symbolic model checker for the pipeline protocol: it explores every path of a block's roles, for all sizes.

Roles wait only on pipelines and turns, so whether they all finish does not depend on timing, and one interleaving
stands for all (partial-order reduction). In it each role runs until it must wait or is at the top of a loop, and the
roles' loops advance side by side.

Paths fork on conditions, and are cut short by induction: when a state recurs with some loops an iteration further on,
those loops are put in iteration `t`, for any `t`. In a GEMM whose loader is one iteration ahead:

    loader in iteration t + 1, math in iteration t, one slot full, and K - 64*t > 64

One round later `t + 1` is renamed `t`, and the new path constraints imply the old. So that state is already covered.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from tiledsl.ir.limits import MAX_NESTING
from tiledsl.ir.nodes import KernelIR, Number, Op, Value
from tiledsl.ir.table import is_loop, is_turn
from tiledsl.ir.types import SharedType
from tiledsl.verifier import path_constraints
from tiledsl.verifier.path_constraints import PathConstraints, Undecided
from tiledsl.verifier.programs import QUEUE_OPERATIONS, Agent, Step, agents_of, buffer_chain, is_handle
from tiledsl.verifier.rules import Fault, Kind, Rules, queue_name
from tiledsl.verifier.states import AgentState, Box, History, State, Visit
from tiledsl.verifier.symbolic_values import SymbolicValues
from tiledsl.verifier.terms import ZERO, Atom, Form, Term, term_of

MOST_STEPS = 150_000
_STEPS_AFTER_A_FAULT = 600
_FORKS_IN_A_ROW = 2
_MOST_INDUCTIONS = 4
"""On one loop. Roles that drift apart would need ever more, each costlier than the last, so the checker gives up."""
_WIDEN_AFTER = 6
"""Joins of one state."""
_LARGEST_FOLLOWED = 16
"""A loop-carried integer up to this size is tracked exactly, as the counter of a replica's turn must be."""


class ModelChecker:
    def __init__(self, kernel: KernelIR, given: Mapping[str, Number] | None = None) -> None:
        """With `given` sizes and scalars, it follows only the paths that those take."""
        self.symbolic = SymbolicValues(kernel, given)
        self.agents = agents_of(self.symbolic)
        self.faults: list[Fault] = []
        """The first of each kind for each subject. Those after the very first may be its consequences."""
        self._algebra, self._rules = self.symbolic.algebra, Rules(kernel, self.agents, self._record)
        self._instances: dict[Hashable, Term] = {}
        self._tests: dict[Hashable, tuple[list[Term], set[Form]]] = {}
        carrying = (self.symbolic.feeds[value][0] for value in self.symbolic.joined.values())
        self._grid_carries = any(loop.name == "grid" for loop in carrying)
        self._required: PathConstraints = {}
        for op in kernel.body.ops:
            if op.name == "require":
                self._required = path_constraints.requiring(self._required, self.symbolic.of(op.operands[0]) - 1)
        self._weight = 1 + len(self.agents) // 6
        """Copying and comparing states costs more with many agents."""
        self._shapes: dict[Hashable, int] = {}
        self._tiebreak, self._plain_tests = itertools.count(), cache(lambda term: [*path_constraints.plain_tests(term)])
        self._ranks: dict[tuple[Agent, Op], int] = {}

    def run(self, coarse: bool) -> bool:
        """Whether every state was explored within the budget.

        A `coarse` run joins the constraints of all paths to a state, as abstract interpretation does. It is quicker and
        just as sound, but more often reports a fault on an infeasible path.
        """
        self.faults, self._coarse, self._steps_left = [], coarse, MOST_STEPS
        self._seen: dict[Hashable, list[PathConstraints]] = defaultdict(list)
        self._waiting: dict[Hashable, State] = {}
        self._order: list[tuple[int, int, Hashable]] = []
        self._follow(replace(self._rules.start(), constraints=self._required))
        while self._order and self._steps_left > 0:
            state = self._waiting.pop(heapq.heappop(self._order)[-1])
            for number in state.starting:
                state.agents[number].pc += 1
            self._follow(state)
        return self._steps_left > 0

    def _follow(self, first: State) -> None:
        """Explore every path from a state up to the next points where paths may merge."""
        paths: list[tuple[State, int]] = [(first, 0)]
        while paths and self._steps_left > 0:
            state, forks = paths.pop()
            history, undecided = state.history, self._advance(state)
            steps = self._steps(state)
            state.starting = self._next_to_start(steps, undecided)
            if state.starting or (undecided and forks >= _FORKS_IN_A_ROW and state.history is not history):
                self._offer(state)
            elif undecided:
                # Fork on the longest role's test. The others mostly test the same, and are then decided too.
                test = undecided[max(undecided, key=lambda a: len(a.steps))]
                self._steps_left -= 5 * self._weight
                for each, truth in (state.copy(), True), (state, False):
                    each.constraints = path_constraints.assuming(each.constraints, test, truth)
                    paths.append((each, forks + 1))
            elif skipping := [agent for agent in self.agents if steps[agent.number].op.name == "skip"]:
                step = steps[skipping[0].number]
                for skip in step.skips:
                    self._rules.skip_past_the_end(state, skipping[0], skip)
                state.agents[skipping[0].number].pc = step.target
                paths.append((state, forks))
            else:
                self._end(state, steps)

    def _steps(self, state: State) -> list[Step]:
        return [agent.steps[own.pc] for agent, own in zip(self.agents, state.agents, strict=True)]

    def _record(self, fault: Fault) -> None:
        self._steps_left = min(self._steps_left, 0 if self._coarse else _STEPS_AFTER_A_FAULT)
        if all((fault.kind, fault.subject) != (other.kind, other.subject) for other in self.faults):
            self.faults.append(fault)

    def _advance(self, state: State) -> dict[Agent, Term]:
        """Run every agent as far as it can go. Give those that stand at a test that could go either way."""
        undecided: dict[Agent, Term] = {}
        idle = 0
        for agent in itertools.cycle(self.agents):
            own, left = state.agents[agent.number], self._steps_left
            try:
                while agent not in undecided and self._step(state, agent, own):
                    pass
            except Undecided as fork:
                undecided[agent] = fork.test
            idle = idle + 1 if left == self._steps_left else 1
            if idle == len(self.agents):
                break
        return undecided

    def _step(self, state: State, agent: Agent, own: AgentState) -> bool:
        """Take one step, unless the agent must wait. It raises `Undecided` only before changing the state."""
        step, following = agent.steps[own.pc], own.pc + 1
        match step.kind:
            case "iteration" | "end":
                return False
            case "act":
                if self._rules.obstacle(state, agent, step.op):
                    return False
                boxes = [self._box(state, agent, step, operand) for operand in step.op.operands]
                self._rules.apply(state, agent, step.op, boxes, step.overwrites)
            case "test":
                outcome = path_constraints.holds(self._instance(step.test, agent, own, step.loops), state.constraints)
                state.history = History(agent.number, step.op, outcome, state.history)
                following = following if outcome else step.target
            case "move":
                self._move(state, agent, own, step)
            case "enter":
                own.iterations, own.walked = (*own.iterations, ZERO), (*own.walked, 0)
            case "next":
                own.iterations = (*own.iterations[:-1], own.iterations[-1] + 1)
                own.walked = (*own.walked[:-1], own.walked[-1] + 1)
            case "leave":
                own.iterations, own.walked = own.iterations[:-1], own.walked[:-1]
        own.pc = step.target if step.kind in ("jump", "next") else following
        self._steps_left -= 1
        return True

    def _move(self, state: State, agent: Agent, own: AgentState, step: Step) -> None:
        moved = {}
        for source, target in step.moves:
            if is_handle(source) or source in own.values:
                moved[target] = own.values[source]
            elif not (step.op.name != "if" and target.op):
                term = self._instance(self.symbolic.of(source), agent, own, step.loops)
                if not term.form and abs(term.constant) <= _LARGEST_FOLLOWED:
                    moved[target] = term.constant
        for _, target in step.moves:
            own.values.pop(target, None)
        own.values.update(moved)

    def _instance(self, term: Term, agent: Agent, own: AgentState, loops: Sequence[Op]) -> Term:
        """A term with an agent's own values substituted. A loop that it is not in counts as in iteration 0."""
        if not term.variables:
            return term
        key = (term, agent.number, own.iterations, loops, _numbers(own))
        if key not in self._instances:
            symbolic, iterations = self.symbolic, dict(zip(loops, own.iterations, strict=False))
            values = {symbolic.replica: Term(agent.replica), symbolic.agent: Term(agent.number)}
            for variable in term.variables.difference(values):
                if isinstance(variable.label, Op):
                    values[variable] = iterations.get(variable.label, ZERO)
                elif isinstance(number := own.values.get(value := symbolic.joined[variable]), int):
                    values[variable] = Term(number)
                else:
                    defined = symbolic.definition(value) or symbolic.named(value)
                    values[variable] = self._instance(defined, agent, own, loops)
            # Most terms depend on few of the loops, so many keys share one result.
            used = term, frozenset((variable, values[variable]) for variable in term.variables)
            if used not in self._instances:
                self._instances[used] = self._algebra.substitute(term, values)
            self._instances[key] = self._instances[used]
        return self._instances[key]

    def _box(self, state: State, agent: Agent, step: Step, buffer: Value) -> tuple[Value, Box] | None:
        if not isinstance(buffer.type, SharedType):
            return None
        whole, *views = reversed([*buffer_chain(buffer)])
        box, axes = [range(size) for size in whole.result.shape], list(range(len(whole.result.shape)))
        for op in views:
            if op.name == "transpose":
                axes = [axes[axis] for axis in op.attrs["axes"]]
                continue
            part = self._part(state, agent, step, op) if op.attrs["steps"] else 0
            for dim, (axis, start, size) in enumerate(zip(axes, op.attrs["starts"], op.attrs["shape"], strict=True)):
                first = box[axis].start + start + (part and part * op.attrs["steps"][dim])
                box[axis] = range(first, first + size)
        return whole.result, tuple(box)

    def _part(self, state: State, agent: Agent, step: Step, view: Op) -> int:
        source, part = view.operands
        term = self._instance(self.symbolic.of(part), agent, state.agents[agent.number], step.loops)
        dims = zip(source.shape, *(view.attrs[name] for name in ("starts", "shape", "steps")), strict=True)
        rooms = [(whole - start - size) // stride for whole, start, size, stride in dims if stride]
        if not rooms:
            return 0
        if path_constraints.holds(term, state.constraints):
            for number in range(min(rooms) + 1):
                if path_constraints.holds(-term + number, state.constraints):
                    return number
        self._rules.fault(Kind.OUTSIDE, state, agent, view, str(min(rooms)), step.op)
        return 0

    def _offer(self, state: State) -> None:
        """Add a state to the worklist, unless one that subsumes it has been added."""
        self._steps_left -= 20 * self._weight
        shape = self._shapes.setdefault((self._rules.canonicalize(state), state.starting), len(self._shapes))
        self._rename(state)
        if self._is_covered(state, shape):
            return
        if state.starting and self._generalise(state, shape) and self._is_covered(state, shape):
            return
        wanted = set[Form]().union(*(self._forms_ahead(*each) for each in zip(self.agents, state.agents, strict=True)))
        state.constraints = {form: bounds for form, bounds in state.constraints.items() if form in wanted}
        state.earlier = Visit(shape, tuple(own.walked for own in state.agents), state.earlier)
        key: Hashable = shape, tuple(own.iterations for own in state.agents)
        seen = self._seen[key]
        if self._coarse and seen:
            state.constraints = path_constraints.join(seen[-1], state.constraints, widen=len(seen) > _WIDEN_AFTER)
        seen.append(state.constraints)
        if not self._coarse:
            key = key, len(seen)
        if key not in self._waiting:
            # A coarse run goes in program order, so that paths merge before they go on. A precise run goes breadth
            # first, so that it finds the shortest trace to a fault.
            rank = sum(map(_progress, self.agents, state.agents)) if self._coarse else 0
            heapq.heappush(self._order, (rank, next(self._tiebreak), key))
        self._waiting[key] = state

    def _next_to_start(self, steps: Sequence[Step], undecided: Iterable[Agent]) -> tuple[int, ...]:
        """The agents that start a loop iteration next. Any choice is sound; keeping them close keeps states few."""
        ranks = {a: self._rank(a, steps[a.number].op) for a in self.agents if steps[a.number].kind == "iteration"}
        first = min(ranks.values(), default=math.inf)
        if first and any(self._rank(a, loop) <= first for a in undecided for loop in steps[a.number].loops[-1:]):
            return ()
        starting = tuple(agent.number for agent, rank in ranks.items() if rank == first)
        return starting if first else starting[:1]

    def _rank(self, agent: Agent, loop: Op) -> int:
        """0 for a loop that concerns no other agent; else 1 more than for the loops inside it. Grids come last."""
        if (agent, loop) not in self._ranks:
            inner = [op for region in loop.regions for op in region.walk()]
            queued = (op for op in (loop, *inner) if op.name in (*QUEUE_OPERATIONS, *is_turn))
            rank = 1 + max((self._rank(agent, op) for op in inner if op.name in (*is_loop, "skip")), default=0)
            single = loop.name == "skip" and loop.operands[1].constant == 1  # It stands for one `wait`, not for a loop.
            shared = not single and any(self._rules.is_between_agents(agent, op) for op in queued)
            self._ranks[agent, loop] = MAX_NESTING + 1 if loop.name == "grid" else rank * shared
        return self._ranks[agent, loop]

    def _end(self, state: State, steps: Sequence[Step]) -> None:
        waiting = [(agent, step.op) for agent, step in zip(self.agents, steps, strict=True) if step.kind != "end"]
        if not waiting:
            self._rules.finish(state)
            return
        waits = tuple((agent, op, self._rules.obstacle(state, agent, op) or "") for agent, op in waiting)
        agent, op = waiting[0]
        subject = queue_name(agent, op)
        self._record(Fault(Kind.DEADLOCK, op, agent, subject, None, state.history, state.constraints, waits))

    def _is_covered(self, state: State, shape: int) -> bool:
        seen = self._seen[shape, tuple(own.iterations for own in state.agents)]
        return any(path_constraints.implies(state.constraints, old) for old in (seen[-1:] if self._coarse else seen))

    def _ahead(self, agent: Agent, own: AgentState, iterations: tuple[Term, ...]) -> tuple[list[Term], set[Form]]:
        """The tests ahead of an agent in these loop iterations, and the forms that they depend on."""
        step = agent.steps[own.pc]
        key = (agent.number, step.ahead, step.loops, iterations, _numbers(own))
        if key not in self._tests:
            own = replace(own, iterations=iterations)
            terms = {self._instance(test, agent, own, step.loops) for test in step.ahead}
            tests = [plain for term in terms for plain in self._plain_tests(term)]
            atoms = {((atom, 1),) for term in (*tests, *iterations) for atom, _ in term.form}
            self._tests[key] = tests, {*map(path_constraints.form_of, tests), *atoms}
        return self._tests[key]

    def _forms_ahead(self, agent: Agent, own: AgentState) -> set[Form]:
        """The forms whose constraints still matter. Any others would only separate states that behave alike."""
        following = ((*own.iterations[:level], iteration + 1) for level, iteration in enumerate(own.iterations))
        return set[Form]().union(*(self._ahead(agent, own, each)[1] for each in (own.iterations, *following)))

    def _rename(self, state: State) -> None:
        """Shift each `t` so that the first loop that uses it is in iteration `t`, or as near as its pace allows."""
        shifts: dict[Atom, Term] = {}
        for iteration in (iteration for own in state.agents for iteration in own.iterations):
            fresh = [(atom, pace) for atom, pace in iteration.form if atom not in shifts]
            if fresh:
                shifts.update({atom: term_of(atom) for atom, _ in fresh})
                (newest, pace), iteration = fresh[-1], self._algebra.substitute(iteration, shifts)
                shifts[newest] -= iteration.constant // pace
        shifts = {atom: term for atom, term in shifts.items() if term.constant}
        if shifts:
            state.constraints = path_constraints.rewritten(state.constraints, self._algebra, shifts)
            for own in state.agents:
                own.iterations = tuple(self._algebra.substitute(iteration, shifts) for iteration in own.iterations)

    def _generalise(self, state: State, shape: int) -> bool:
        """Induction: if the path reached this state in earlier iterations, make it stand for all later ones too."""
        paces = self._paces(state, shape)
        if not paces:
            return False
        if any(len(iteration.form) > _MOST_INDUCTIONS for own in state.agents for iteration in own.iterations):
            self._steps_left = 0
            return False
        used = {atom for own in state.agents for iteration in own.iterations for atom, _ in iteration.form}
        t = next(atom for n in range(len(used) + 1) if (atom := self._algebra.variable(n)) not in used)
        # The current state is the case `t = 0`. Tests of this iteration or the last that are decided there become the
        # induction hypothesis.
        kept = {form: b for form, b in state.constraints.items() if not any(a.mentions([t]) for a, _ in form)}
        constraints: PathConstraints = {**kept, ((t, 1),): (0, math.inf)}
        for agent, own in zip(self.agents, state.agents, strict=True):
            if agent.number in paces:
                level, pace = paces[agent.number]
                own.iterations = tuple(i + term_of(t) * (pace * (n == level)) for n, i in enumerate(own.iterations))
                before = (*own.iterations[:level], own.iterations[level] - (own.walked[level] > 0))
                for test in self._ahead(agent, own, own.iterations)[0] + self._ahead(agent, own, before)[0]:
                    if t in test.variables and (truth := self._truth_at_first(test, t, state.constraints)) is not None:
                        constraints = path_constraints.assuming(constraints, test, truth)
        state.constraints = constraints
        self._rename(state)
        return True

    def _truth_at_first(self, test: Term, t: Atom, constraints: PathConstraints) -> bool | None:
        try:
            return path_constraints.holds(self._algebra.substitute(test, {t: ZERO}), constraints)
        except Undecided:
            return None

    def _paces(self, state: State, shape: int) -> dict[int, tuple[int, int]]:
        """For each agent that has moved since the path's last visit: in which loop, and by how many iterations."""
        at_first = all(own.iterations == (ZERO,) for own in state.agents)
        if at_first and not self._grid_carries and all(step.op.name == "grid" for step in self._steps(state)):
            # With nothing carried, a block's first grid iteration is like any other, so induction can start at once.
            return {agent.number: (0, 1) for agent in self.agents}
        visit = state.earlier
        while visit and visit.shape != shape:
            visit = visit.earlier
        gains = [
            (number, level, now - then)
            for number, walked in enumerate(visit.walked if visit else ())
            for level, (now, then) in enumerate(zip(state.agents[number].walked, walked, strict=True))
            if now != then
        ]
        paces = {number: (level, gain) for number, level, gain in gains if gain > 0}
        steps = {number: self.agents[number].steps[state.agents[number].pc] for number in paces}
        at_top = any(n in state.starting and level == len(steps[n].loops) - 1 for n, (level, _) in paces.items())
        if len(paces) < len(gains) or not at_top:
            return {}
        moved = [(state.agents[number].iterations[level], gain) for number, (level, gain) in paces.items()]
        general = any(len({iteration.factor(t) / gain for iteration, gain in moved}) == 1 for t, _ in moved[0][0].form)
        return {} if general else paces


def _numbers(own: AgentState) -> Hashable:
    return tuple(item for item in own.values.items() if isinstance(item[1], int))


def _progress(agent: Agent, own: AgentState) -> int:
    """An agent's position in program order. After a back edge it counts as past the loop, so the body goes first."""
    again = agent.steps[own.pc].kind == "iteration" and own.walked[-1]
    return agent.steps[own.pc - 1].target - 1 if again else own.pc
