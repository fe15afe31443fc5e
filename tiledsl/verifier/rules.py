"""The model checker's transitions: what each scheduled operation waits for, how it changes a state, and its faults."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.table import is_async, is_await, is_turn, written_buffer
from tiledsl.passes.analysis.producers import pipeline_of
from tiledsl.passes.analysis.references import Storage
from tiledsl.passes.analysis.tensor_memory import dot_kind
from tiledsl.verifier.path_constraints import PathConstraints
from tiledsl.verifier.programs import Agent
from tiledsl.verifier.states import Access, AgentState, Box, History, Pending, Place, Slot, State, Work, shape_of

OPENER = {"commit": "acquire", "release": "wait", "pass_turn": "take_turn"}
_NOBODY = -1
CLOSER = {opener: closer for closer, opener in OPENER.items()}


class Kind(Enum):
    NOT_HELD = auto()
    """A `commit`, `release` or `pass_turn` without what it gives up."""
    WRONG_TIME = auto()
    UNWRITTEN = auto()
    STILL_READ = auto()
    STILL_WRITTEN = auto()
    RELEASED_EARLY = auto()
    NEVER_AWAITED = auto()
    TAKEN_TWICE = auto()
    OUTSIDE = auto()
    SKIP_WHILE_HOLDING = auto()
    TWO_WRITERS = auto()
    NOT_ONE_READER = auto()
    AHEAD_OF_TURN = auto()
    UNBALANCED = auto()
    DEADLOCK = auto()


@dataclass(frozen=True)
class Fault:
    kind: Kind
    op: Op
    agent: Agent
    subject: str
    """The pipeline, buffer or turn that it concerns."""
    other: Op | None
    history: History | None
    constraints: PathConstraints
    waits: tuple[tuple[Agent, Op, str], ...] = ()


def storage_name(storage: Storage) -> str:
    return ".".join(storage) if isinstance(storage, tuple) else storage.name or "shared"


def queue_name(agent: Agent, op: Op) -> str:
    """A role's turn is counted like a pipeline, under a name that no pipeline has."""
    return f"`{agent.role.attrs['name']}`" if is_turn(op) else pipeline_of(op)


class Rules:
    def __init__(self, kernel: KernelIR, agents: Sequence[Agent], report: Callable[[Fault], None]) -> None:
        self._agents, self._report = agents, report
        self._depths = {op.attrs["name"]: op.attrs["depth"] for op in kernel.body.ops if op.name == "pipeline"}
        fields = ((op.attrs["name"], each) for op in kernel.body.ops for each in op.attrs.get("fields", ()))
        self._tensor = {(name, each.name) for name, each in fields if each.space == "tensor"}
        self._kept = list(self._depths) * (kernel.is_phase or bool(self._tensor))
        """Those that must drain: a later phase may use their barriers, or the block waits for its last dots on them."""
        self._parties: dict[tuple[str, str], list[Agent]] = defaultdict(list)
        self._counted: list[tuple[int, str, str]] = []
        for agent in agents:
            used = {(queue_name(agent, op), op.name) for op in agent.ops if op.name in (*OPENER.values(), "skip")}
            used |= {(name, "wait") for name, step in used if step == "skip"}
            for name, step in sorted(used):
                self._parties[name, step].append(agent)
                if step in CLOSER:
                    self._counted += [(agent.number, name, step), (agent.number, name, CLOSER[step])]

    def start(self) -> State:
        return State([AgentState() for _ in self._agents], dict.fromkeys(self._counted, 0))

    def is_between_agents(self, agent: Agent, op: Op) -> bool:
        name = queue_name(agent, op)
        return any(other is not agent for step in OPENER.values() for other in self._parties[name, step])

    def obstacle(self, state: State, agent: Agent, op: Op) -> str | None:
        """What an operation is waiting for, if it cannot go on."""
        if op.name not in ("acquire", "wait", "skip", "take_turn"):
            return None
        name = queue_name(agent, op)
        number = state.counts[agent.number, name, "wait" if op.name == "skip" else op.name]
        if op.name == "wait" and name in state.agents[agent.number].beyond:
            return f"a transfer of `{name}` past the last"
        if op.name == "take_turn":
            ring = self._parties[name, "take_turn"]
            before = ring[agent.replica - 1]
            passed = state.counts[before.number, name, "pass_turn"] + (agent.replica == 0)
            return None if passed > number else f"`{before.name}` to pass the turn"
        closer, needed = ("release", number - self._depths[name]) if op.name == "acquire" else ("commit", number)
        late = [a for a in self._parties[name, OPENER[closer]] if state.counts[a.number, name, closer] <= needed]
        if not late:
            return None
        return f"{' and '.join(f'`{each.name}`' for each in late)} to {closer} transfer {needed} of `{name}`"

    def apply(
        self, state: State, agent: Agent, op: Op, boxes: Sequence[tuple[Value, Box] | None], overwrites: bool
    ) -> None:
        """`boxes` gives, for each operand that is a buffer, its `field` or `shared` and its box within that."""
        own = state.agents[agent.number]
        state.history = History(agent.number, op, None, state.history)
        if op.name in ("acquire", "wait", "take_turn", "skip"):
            self._open(state, agent, op)
        elif op.name in OPENER:
            self._close(state, agent, op)
        elif op.name == "ready":
            own.values[op.result] = Pending(None)
        elif is_await(op):
            self._await(state, agent, op)
        elif op.name in ("dot_into", "rescale"):
            self._update(state, agent, op, boxes, overwrites)
        else:
            self._access(state, agent, op, boxes)

    def skip_past_the_end(self, state: State, agent: Agent, op: Op) -> None:
        """The model keeps a `skip` in step with the transfers that it skips, but it may skip some that never come."""
        name = pipeline_of(op)
        state.agents[agent.number].beyond |= {name}
        if state.counts[agent.number, name, "release"] != state.counts[agent.number, name, "wait"]:
            self.fault(Kind.SKIP_WHILE_HOLDING, state, agent, op, name)

    def finish(self, state: State) -> None:
        """Every agent has ended, so the block gives up its shared memory."""
        copies = (a for own in state.agents for work in own.running if work.kind != "dot" for a in work.accesses)
        for op, number, place in _in_order([*copies, *state.landing]):
            self.fault(
                Kind.NEVER_AWAITED, state, self._agents[number], op, place.pipeline or storage_name(place.storage)
            )
        for name in self._kept:
            counts = {key: count for key, count in state.counts.items() if key[1] == name}
            steps = {step for _, _, step in counts}
            if len({*counts.values(), *[0] * (len(steps) < 4)}) > 1:
                agent = self._agents[max(counts, key=counts.__getitem__)[0]]
                last = [op for op in agent.ops if op.name in ("acquire", "wait") and pipeline_of(op) == name][-1]
                self.fault(Kind.UNBALANCED, state, agent, last, name)

    def fault(self, kind: Kind, state: State, agent: Agent, op: Op, subject: str, other: Op | None = None) -> None:
        self._report(Fault(kind, op, agent, subject, other, state.history, state.constraints))

    def canonicalize(self, state: State) -> Hashable:
        """Drop what can no longer matter, so that there are finitely many states. Give the state's `shape_of`."""
        oldest: dict[str, int] = {}
        for (_, name, _), count in state.counts.items():
            oldest[name] = min(count, oldest.get(name, count))

        def recent(found: frozenset[tuple[str, int]]) -> frozenset[tuple[str, int]]:
            return frozenset((name, n) for name, n in found if n >= oldest[name] - 1)

        for agent, own in zip(self._agents, state.agents, strict=True):
            live = agent.steps[own.pc].live
            own.values = {name: value for name, value in own.values.items() if name in live}
            own.written = frozenset(access for access in own.written if access.place.storage in live)
            own.running, own.landed = _merged(own), recent(own.landed)
        state.with_turn = {role: recent(found) for role, found in state.with_turn.items()}
        state.filled = frozenset(a for a in state.filled if a.place.transfer >= oldest[a.place.pipeline or ""])
        state.landing &= state.filled
        state.claims = frozenset(claim for claim in state.claims if claim[1] >= oldest[claim[0]])
        return shape_of(state, oldest)

    def _open(self, state: State, agent: Agent, op: Op) -> None:
        own, name, step = state.agents[agent.number], queue_name(agent, op), "wait" if op.name == "skip" else op.name
        number = state.counts[agent.number, name, step]
        state.counts[agent.number, name, step] += 1
        if op.name == "take_turn":
            own.landed |= state.with_turn.get(agent.role, frozenset())
            return
        if op.name == "skip":
            if state.counts[agent.number, name, "release"] != number:
                self.fault(Kind.SKIP_WHILE_HOLDING, state, agent, op, name)
            state.counts[agent.number, name, "release"] += 1
        else:
            own.values[op.result] = Slot(name, number, op)
        if op.name == "wait":
            self._land(state, name, number, number)
        if step == "wait" and agent in self._parties[name, "skip"]:
            self._claim(state, agent, op, name, number)

    def _land(self, state: State, name: str, number: int, following: int) -> None:
        """A transfer's writes are complete. Those to tensor memory stay for the transfer `following`, as nobody's."""

        def is_its(access: Access) -> bool:
            return (access.place.pipeline, access.place.transfer) == (name, number)

        state.landing = frozenset(a for a in state.landing if not is_its(a))
        if kept := {a for a in state.filled if is_its(a) and a.place.storage in self._tensor}:
            moved = {Access(a.op, _NOBODY, a.place._replace(transfer=following)) for a in kept}
            state.filled = state.filled - kept | moved

    def _claim(self, state: State, agent: Agent, op: Op, name: str, number: int) -> None:
        own, replicas = state.agents[agent.number], [a.number for a in self._agents if a.role is agent.role]
        if op.name == "wait":
            # An mbarrier's phase is only a parity bit, so replicas must wait in the order of the transfers.
            if number and (name, number - 1) not in own.landed:
                self.fault(Kind.AHEAD_OF_TURN, state, agent, op, name)
            own.landed |= {(name, number)}
            state.claims |= {(name, number, agent.number)}
        readers = sum((name, number, each) in state.claims for each in replicas)
        if readers > 1 or (not readers and all(state.counts[each, name, "wait"] > number for each in replicas)):
            self.fault(Kind.NOT_ONE_READER, state, agent, op, name)

    def _close(self, state: State, agent: Agent, op: Op) -> None:
        own, name, opener = state.agents[agent.number], queue_name(agent, op), OPENER[op.name]
        number = state.counts.get((agent.number, name, op.name), 0)
        if number >= state.counts.get((agent.number, name, opener), 0):
            self.fault(Kind.NOT_HELD, state, agent, op, name)
            return
        state.counts[agent.number, name, op.name] += 1
        if op.name == "pass_turn":
            state.with_turn = {**state.with_turn, agent.role: own.landed}
        for value, slot in own.values.items():
            if isinstance(slot, Slot) and (slot.pipeline, slot.transfer, slot.opened.name) == (name, number, opener):
                own.values[value] = slot._replace(closed=slot.closed or op)
        if op.name == "release":
            if all(state.counts[each.number, name, "release"] > number for each in self._parties[name, "wait"]):
                self._land(state, name, number, number + self._depths[name])
            running = (access for work in own.running for access in work.accesses)
            early = {each for each in running if (each.place.pipeline, each.place.transfer) == (name, number)}
            for access in _in_order(early):
                self.fault(Kind.RELEASED_EARLY, state, agent, op, name, access.op)
                own.running = tuple(work._replace(accesses=work.accesses - early) for work in own.running)

    def _await(self, state: State, agent: Agent, op: Op) -> None:
        own = state.agents[agent.number]
        pending = own.values[op.operands[0]]
        assert isinstance(pending, Pending)
        if pending.taken_by and op.name == "await":
            self.fault(Kind.TAKEN_TWICE, state, agent, op, op.operands[0].name or "future", pending.taken_by)
        for last in (work for work in own.running if work.serial == pending.serial):
            # Dots finish in the order in which they started, and so do stores.
            in_order = last.kind != "load"
            own.running = tuple(
                work
                for work in own.running
                if work is not last and not (in_order and work.kind == last.kind and work.serial < last.serial)
            )

    def _access(self, state: State, agent: Agent, op: Op, boxes: Sequence[tuple[Value, Box] | None]) -> None:
        own = state.agents[agent.number]
        writing = written_buffer(op) is not None
        loads = writing and op.name == "copy_async"
        places = [self._place(state, agent, op, *found, writing) for found in boxes if found]
        accesses = frozenset(Access(op, agent.number, place) for place in places if place)
        for access in _in_order(accesses):
            self._check(state, agent, access, writing)
            if writing and access.place.pipeline:
                state.filled |= {access}
                state.landing |= {access} if loads else set()
            elif writing:
                own.written |= {access}
        if op.name == "dot_async" and len(op.operands) > 2:
            self._take_future(state, agent, op)
        if is_async(op):
            own.issued += 1
            own.values[op.result] = Pending(own.issued)
            # Only a slot's readers can wait for a copy into it.
            if not (loads and any(access.place.pipeline for access in accesses)):
                kind = "load" if loads else "store" if op.name == "copy_async" else "dot"
                own.running += (Work(kind, own.issued, accesses),)

    def _update(
        self, state: State, agent: Agent, op: Op, boxes: Sequence[tuple[Value, Box] | None], overwrites: bool
    ) -> None:
        """Of an accumulator in tensor memory. A dot runs until its slots are handed on, like a copy into a slot."""
        for operand, found in zip(op.operands, boxes, strict=True):
            is_target = operand is written_buffer(op)
            if not (place := found and self._place(state, agent, op, *found, is_target)):
                continue
            access = Access(op, agent.number, place)
            if is_target and op.name == "dot_into":
                state.landing -= {a for a in state.landing if a.place == place and dot_kind(a.op) == dot_kind(op)}
            if not (is_target and overwrites):
                self._check(state, agent, access, writing=False)
            if is_target:
                self._check(state, agent, access, writing=True)
                state.filled |= {access}
                state.landing |= {access} if op.name == "dot_into" else set()

    def _take_future(self, state: State, agent: Agent, op: Op) -> None:
        """The new dot accumulates in the registers of the old one."""
        own = state.agents[agent.number]
        taken = own.values.get(op.operands[2])
        if isinstance(taken, Pending) and taken.taken_by:
            self.fault(Kind.TAKEN_TWICE, state, agent, op, op.operands[2].name or "future", taken.taken_by)
        elif isinstance(taken, Pending) and any(work.serial == taken.serial for work in own.running):
            for value, pending in own.values.items():
                if isinstance(pending, Pending) and pending.serial == taken.serial:
                    own.values[value] = pending._replace(taken_by=op)

    def _place(self, state: State, agent: Agent, op: Op, buffer: Value, box: Box, writing: bool) -> Place | None:
        field = buffer.made_by("field")
        if not field:
            return Place(buffer, 0, box)
        slot = state.agents[agent.number].values[field.operands[0]]
        assert isinstance(slot, Slot)
        is_alone = len(self._parties[slot.pipeline, slot.opened.name]) == 1
        is_usual = slot.opened.name == ("acquire" if writing else "wait")
        if slot.closed or not (is_usual or (buffer.in_tensor_memory and is_alone)):
            self.fault(Kind.WRONG_TIME, state, agent, op, slot.pipeline, slot.closed or slot.opened)
            return None
        return Place((slot.pipeline, field.attrs["name"]), slot.transfer, box)

    def _check(self, state: State, agent: Agent, access: Access, writing: bool) -> None:
        own, (op, _, place) = state.agents[agent.number], access
        written = [a for a in (state.filled if place.pipeline else own.written) if a.place.meets(place)]
        conflicts = [
            (Kind.TWO_WRITERS, a) for a in _in_order(written) if writing and a.agent not in (agent.number, _NOBODY)
        ]
        conflicts += [(Kind.STILL_WRITTEN, a) for a in _in_order(state.landing) if a.place.meets(place)]
        for work in own.running:
            if writing or work.kind == "load":
                kind = Kind.STILL_WRITTEN if work.kind == "load" else Kind.STILL_READ
                conflicts += [(kind, a) for a in _in_order(work.accesses) if a.place.meets(place)]
        if conflicts:
            self.fault(conflicts[0][0], state, agent, op, storage_name(place.storage), conflicts[0][1].op)
        elif not writing and not _covers([each.place.box for each in written], place.box):
            self.fault(Kind.UNWRITTEN, state, agent, op, storage_name(place.storage))


def _in_order(accesses: Iterable[Access]) -> list[Access]:
    """So that the same fault is reported on every run."""
    return sorted(accesses, key=lambda a: (a.op.location.line if a.op.location else 0, a.agent, str(a.place[1:])))


def _covers(boxes: Sequence[Box], whole: Box) -> bool:
    corners = (
        {span.start, *(box[axis].stop for box in boxes if box[axis].stop in span)} for axis, span in enumerate(whole)
    )
    return whole in boxes or all(
        any(all(map(range.__contains__, box, corner)) for box in boxes) for corner in itertools.product(*corners)
    )


def _merged(own: AgentState) -> tuple[Work, ...]:
    """Merge each dot or copy whose handle is dead into the next of its kind, since only that can complete it."""
    named = {value.serial for value in own.values.values() if isinstance(value, Pending)}
    merged: list[Work] = []
    following: dict[str, int] = {}
    for work in reversed(own.running):
        if work.serial in named or work.kind not in following:
            if work.kind != "load" or work.serial not in named:
                following[work.kind] = len(merged)
            merged.append(work)
        else:
            later = merged[following[work.kind]]
            merged[following[work.kind]] = later._replace(accesses=later.accesses | work.accesses)
    return tuple(sorted(merged, key=lambda work: (work.kind, work.serial)))
