"""The proof: follow every path of all the roles of a block, for all sizes, until no state is new.

Roles wait only on queues and turns, so whether they all finish does not depend on timing, and one order of them will
do. In that order each runs until it must wait or is at the top of a loop, and loops take their trips side by side.

Paths fork on conditions. They are cut short by induction: when a state comes round again with some loops a trip
further on, those loops are put on trip `t`, for any `t`. In a product with its loader one trip ahead:

    loader on trip t + 1, math on trip t, one slot full, and K - 64*t > 64

One round later `t + 1` is renamed `t`, and what is known implies what was known. So that state needs no more search.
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
from tiledsl.ir.table import is_loop
from tiledsl.ir.types import SharedType
from tiledsl.verifier import path_constraints
from tiledsl.verifier.path_constraints import Knowledge, Undecided
from tiledsl.verifier.programs import QUEUE_OPERATIONS, TURNS, Agent, Step, agents_of, buffer_chain, is_handle
from tiledsl.verifier.rules import Fault, Kind, Rules, queue_name
from tiledsl.verifier.states import AgentState, Box, History, State, Visit
from tiledsl.verifier.symbolic_values import Meanings
from tiledsl.verifier.terms import ZERO, Atom, Form, Term, term_of

MOST_STEPS = 150_000
_STEPS_AFTER_A_FAULT = 600
_FORKS_IN_A_ROW = 2
_MOST_INDUCTIONS = 4
"""On one loop. Roles that drift apart would need ever more, each dearer than the last, so the search gives up."""
_JOINS_BEFORE_WIDENING = 6
_LARGEST_FOLLOWED = 16
"""A carried number is followed exactly, as a replica's turn must be, while it is no larger."""


class ModelChecker:
    def __init__(self, kernel: KernelIR, given: Mapping[str, Number] | None = None) -> None:
        """With `given` sizes and scalars, it follows only the paths that those take."""
        self.meanings = Meanings(kernel, given or {})
        self.agents = agents_of(kernel, self.meanings)
        self.faults: list[Fault] = []
        """The first of each kind for each subject. Those after the very first may be its consequences."""
        self._algebra, self._rules = self.meanings.algebra, Rules(kernel, self.agents, self._record)
        self._instances: dict[Hashable, Term] = {}
        self._tests: dict[Hashable, tuple[list[Term], set[Form]]] = {}
        carrying = (self.meanings.feeds[value][0] for value in self.meanings.joined.values())
        self._counts_iterations = any(loop.name == "grid" for loop in carrying)
        self._required: Knowledge = {}
        for op in kernel.body.ops:
            if op.name == "require":
                self._required = path_constraints.requiring(self._required, self.meanings.of(op.operands[0]) - 1)
        self._weight = 1 + len(self.agents) // 6
        """Copying and comparing states costs more with many agents."""
        self._shapes: dict[Hashable, int] = {}
        self._tickets, self._plain_tests = itertools.count(), cache(lambda term: [*path_constraints.plain_tests(term)])
        self._ranks: dict[tuple[Agent, Op], int] = {}

    def run(self, coarse: bool) -> bool:
        """Whether the search came to an end.

        A `coarse` one keeps only what all the paths to a state know in common. It is quicker, and as good a proof, but
        more often finds a fault on a path that cannot happen.
        """
        self.faults, self._coarse, self._steps_left = [], coarse, MOST_STEPS
        self._seen: dict[Hashable, list[Knowledge]] = defaultdict(list)
        self._waiting: dict[Hashable, State] = {}
        self._order: list[tuple[int, int, Hashable]] = []
        self._follow(replace(self._rules.start(), known=self._required))
        while self._order and self._steps_left > 0:
            state = self._waiting.pop(heapq.heappop(self._order)[-1])
            for number in state.starting:
                state.agents[number].place += 1
            self._follow(state)
        return self._steps_left > 0

    def _follow(self, first: State) -> None:
        """Take every path from a state to the next where paths may meet."""
        paths: list[tuple[State, int]] = [(first, 0)]
        while paths and self._steps_left > 0:
            state, forks = paths.pop()
            history, undecided = state.history, self._advance(state)
            steps = self._steps(state)
            state.starting = self._next_to_start(steps, undecided)
            if state.starting or (undecided and forks >= _FORKS_IN_A_ROW and state.history is not history):
                self._offer(state)
            elif undecided:
                # The role with the most to do leads. The others mostly repeat its tests, and follow at once.
                test = undecided[max(undecided, key=lambda a: len(a.steps))]
                self._steps_left -= 5 * self._weight
                for each, truth in (state.copy(), True), (state, False):
                    each.known = path_constraints.assuming(each.known, test, truth)
                    paths.append((each, forks + 1))
            elif skipping := [agent for agent in self.agents if steps[agent.number].op.name == "skip"]:
                step = steps[skipping[0].number]
                for skip in step.skips:
                    self._rules.skip_past_the_end(state, skipping[0], skip)
                state.agents[skipping[0].number].place = step.target
                paths.append((state, forks))
            else:
                self._end(state, steps)

    def _steps(self, state: State) -> list[Step]:
        return [agent.steps[own.place] for agent, own in zip(self.agents, state.agents, strict=True)]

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
        """Nothing changes before the last test that can be undecided."""
        step, following = agent.steps[own.place], own.place + 1
        match step.kind:
            case "trip" | "end":
                return False
            case "act":
                if self._rules.obstacle(state, agent, step.op):
                    return False
                boxes = [self._box(state, agent, step, operand) for operand in step.op.operands]
                self._rules.apply(state, agent, step.op, boxes)
            case "test":
                outcome = path_constraints.holds(self._instance(step.test, agent, own, step.loops), state.known)
                state.history = History(agent.number, step.op, outcome, state.history)
                following = following if outcome else step.target
            case "move":
                self._move(state, agent, own, step)
            case "enter":
                own.trips, own.made = (*own.trips, ZERO), (*own.made, 0)
            case "next":
                own.trips, own.made = (*own.trips[:-1], own.trips[-1] + 1), (*own.made[:-1], own.made[-1] + 1)
            case "leave":
                own.trips, own.made = own.trips[:-1], own.made[:-1]
        own.place = step.target if step.kind in ("jump", "next") else following
        self._steps_left -= 1
        return True

    def _move(self, state: State, agent: Agent, own: AgentState, step: Step) -> None:
        moved = {}
        for source, target in step.moves:
            if is_handle(source) or source in own.values:
                moved[target] = own.values[source]
            elif not (step.op.name != "if" and target.op):
                term = self._instance(self.meanings.of(source), agent, own, step.loops)
                if not term.form and abs(term.constant) <= _LARGEST_FOLLOWED:
                    moved[target] = term.constant
        for _, target in step.moves:
            own.values.pop(target, None)
        own.values.update(moved)

    def _instance(self, term: Term, agent: Agent, own: AgentState, loops: Sequence[Op]) -> Term:
        """A term as an agent sees it. A loop that it is not in counts as on its first trip."""
        if not term.variables:
            return term
        key = (term, agent.number, own.trips, loops, _numbers(own))
        if key not in self._instances:
            meanings, trips = self.meanings, dict(zip(loops, own.trips, strict=False))
            values = {meanings.replica: Term(agent.replica), meanings.agent: Term(agent.number)}
            for variable in term.variables.difference(values):
                if isinstance(variable.label, Op):
                    values[variable] = trips.get(variable.label, ZERO)
                elif isinstance(number := own.values.get(value := meanings.joined[variable]), int):
                    values[variable] = Term(number)
                else:
                    values[variable] = self._instance(
                        meanings.definition(value) or meanings.named(value), agent, own, loops
                    )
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
        term = self._instance(self.meanings.of(part), agent, state.agents[agent.number], step.loops)
        dims = zip(source.shape, *(view.attrs[name] for name in ("starts", "shape", "steps")), strict=True)
        rooms = [(whole - start - size) // stride for whole, start, size, stride in dims if stride]
        if not rooms:
            return 0
        if path_constraints.holds(term, state.known):
            for number in range(min(rooms) + 1):
                if path_constraints.holds(-term + number, state.known):
                    return number
        self._rules.fault(Kind.OUTSIDE, state, agent, view, str(min(rooms)), step.op)
        return 0

    def _offer(self, state: State) -> None:
        """Queue a state, unless one that includes it has been queued."""
        self._steps_left -= 20 * self._weight
        shape = self._shapes.setdefault((self._rules.tidy(state), state.starting), len(self._shapes))
        self._rename(state)
        if self._is_covered(state, shape):
            return
        if state.starting and self._generalise(state, shape) and self._is_covered(state, shape):
            return
        wanted = set[Form]().union(*(self._forms_ahead(*each) for each in zip(self.agents, state.agents, strict=True)))
        state.known = {form: bounds for form, bounds in state.known.items() if form in wanted}
        state.earlier = Visit(shape, tuple(own.made for own in state.agents), state.earlier)
        key: Hashable = shape, tuple(own.trips for own in state.agents)
        seen = self._seen[key]
        if self._coarse and seen:
            state.known = path_constraints.in_common(seen[-1], state.known, widen=len(seen) > _JOINS_BEFORE_WIDENING)
        seen.append(state.known)
        if not self._coarse:
            key = key, len(seen)
        if key not in self._waiting:
            # In the order of the text, paths meet before they go on. Breadth first, the shortest fault comes first.
            rank = sum(map(_progress, self.agents, state.agents)) if self._coarse else 0
            heapq.heappush(self._order, (rank, next(self._tickets), key))
        self._waiting[key] = state

    def _next_to_start(self, steps: Sequence[Step], undecided: Iterable[Agent]) -> tuple[int, ...]:
        """Any choice is sound. This one keeps the agents close together, which keeps the states few."""
        ranks = {a: self._rank(a, steps[a.number].op) for a in self.agents if steps[a.number].kind == "trip"}
        first = min(ranks.values(), default=math.inf)
        if first and any(self._rank(a, loop) <= first for a in undecided for loop in steps[a.number].loops[-1:]):
            return ()
        starting = tuple(agent.number for agent, rank in ranks.items() if rank == first)
        return starting if first else starting[:1]

    def _rank(self, agent: Agent, loop: Op) -> int:
        """0 for a loop that concerns no other agent; else 1 more than for the loops inside it. Grids come last."""
        if (agent, loop) not in self._ranks:
            inner = [op for region in loop.regions for op in region.walk()]
            queued = (op for op in (loop, *inner) if op.name in (*QUEUE_OPERATIONS, *TURNS))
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
        self._record(Fault(Kind.DEADLOCK, op, agent, queue_name(agent, op), None, state.history, state.known, waits))

    def _is_covered(self, state: State, shape: int) -> bool:
        seen = self._seen[shape, tuple(own.trips for own in state.agents)]
        return any(path_constraints.implies(state.known, other) for other in (seen[-1:] if self._coarse else seen))

    def _ahead(self, agent: Agent, own: AgentState, trips: tuple[Term, ...]) -> tuple[list[Term], set[Form]]:
        """What an agent would yet test if it were on these trips, and the forms that bear on that."""
        step = agent.steps[own.place]
        key = (agent.number, step.ahead, step.loops, trips, _numbers(own))
        if key not in self._tests:
            own = replace(own, trips=trips)
            terms = {self._instance(test, agent, own, step.loops) for test in step.ahead}
            tests = [plain for term in terms for plain in self._plain_tests(term)]
            atoms = {((atom, 1),) for term in (*tests, *trips) for atom, _ in term.form}
            self._tests[key] = tests, {*map(path_constraints.form_of, tests), *atoms}
        return self._tests[key]

    def _forms_ahead(self, agent: Agent, own: AgentState) -> set[Form]:
        """Knowledge of anything else only keeps apart states that will behave alike."""
        following = ((*own.trips[:level], trip + 1) for level, trip in enumerate(own.trips))
        return set[Form]().union(*(self._ahead(agent, own, trips)[1] for trips in (own.trips, *following)))

    def _rename(self, state: State) -> None:
        """Shift each `t` so that the first loop that counts by it is on trip `t`, or as near as its pace allows."""
        shifts: dict[Atom, Term] = {}
        for trip in (trip for own in state.agents for trip in own.trips):
            fresh = [(atom, pace) for atom, pace in trip.form if atom not in shifts]
            if fresh:
                shifts.update({atom: term_of(atom) for atom, _ in fresh})
                (newest, pace), trip = fresh[-1], self._algebra.substitute(trip, shifts)
                shifts[newest] -= trip.constant // pace
        shifts = {atom: term for atom, term in shifts.items() if term.constant}
        if shifts:
            state.known = path_constraints.rewritten(state.known, self._algebra, shifts)
            for own in state.agents:
                own.trips = tuple(self._algebra.substitute(trip, shifts) for trip in own.trips)

    def _generalise(self, state: State, shape: int) -> bool:
        """If the path has been here on earlier trips, let the state stand for every later round too."""
        paces = self._paces(state, shape)
        if not paces:
            return False
        if any(len(trip.form) > _MOST_INDUCTIONS for own in state.agents for trip in own.trips):
            self._steps_left = 0
            return False
        used = {atom for own in state.agents for trip in own.trips for atom, _ in trip.form}
        t = next(atom for n in range(len(used) + 1) if (atom := self._algebra.variable(n)) not in used)
        # `t` is 0 in the state as it is, so whatever is known of a test on this trip or the last holds of it then.
        known: Knowledge = {form: b for form, b in state.known.items() if not any(a.mentions([t]) for a, _ in form)}
        known = {**known, ((t, 1),): (0, math.inf)}
        for agent, own in zip(self.agents, state.agents, strict=True):
            if agent.number in paces:
                level, pace = paces[agent.number]
                own.trips = tuple(trip + term_of(t) * (pace * (n == level)) for n, trip in enumerate(own.trips))
                before = (*own.trips[:level], own.trips[level] - (own.made[level] > 0))
                for test in self._ahead(agent, own, own.trips)[0] + self._ahead(agent, own, before)[0]:
                    if t in test.variables and (truth := self._truth_at_first(test, t, state.known)) is not None:
                        known = path_constraints.assuming(known, test, truth)
        state.known = known
        self._rename(state)
        return True

    def _truth_at_first(self, test: Term, t: Atom, known: Knowledge) -> bool | None:
        try:
            return path_constraints.holds(self._algebra.substitute(test, {t: ZERO}), known)
        except Undecided:
            return None

    def _paces(self, state: State, shape: int) -> dict[int, tuple[int, int]]:
        """For each agent that has moved since the path was last here: in which of its loops, and by how many trips."""
        at_first = all(own.trips == (ZERO,) for own in state.agents)
        if at_first and not self._counts_iterations and all(step.op.name == "grid" for step in self._steps(state)):
            # A block's first iteration is then like any other, so induction need not wait for a second.
            return {agent.number: (0, 1) for agent in self.agents}
        visit = state.earlier
        while visit and visit.shape != shape:
            visit = visit.earlier
        gains = [
            (number, level, now - then)
            for number, made in enumerate(visit.made if visit else ())
            for level, (now, then) in enumerate(zip(state.agents[number].made, made, strict=True))
            if now != then
        ]
        paces = {number: (level, gain) for number, level, gain in gains if gain > 0}
        steps = {number: self.agents[number].steps[state.agents[number].place] for number in paces}
        at_top = any(n in state.starting and level == len(steps[n].loops) - 1 for n, (level, _) in paces.items())
        if len(paces) < len(gains) or not at_top:
            return {}
        trips = [(state.agents[number].trips[level], gain) for number, (level, gain) in paces.items()]
        general = any(len({trip.factor(t) / gain for trip, gain in trips}) == 1 for t, _ in trips[0][0].form)
        return {} if general else paces


def _numbers(own: AgentState) -> Hashable:
    return tuple(item for item in own.values.items() if isinstance(item[1], int))


def _progress(agent: Agent, own: AgentState) -> int:
    """An agent that has come round a loop counts as at its end, so that every path through the body goes first."""
    again = agent.steps[own.place].kind == "trip" and own.made[-1]
    return agent.steps[own.place - 1].target - 1 if again else own.place
