"""A model checker's state: where each agent of a block is, which slots it holds, and what is in flight. No data."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tiledsl.ir.nodes import Op, Value
from tiledsl.passes.analysis.references import Storage
from tiledsl.verifier.path_constraints import PathConstraints
from tiledsl.verifier.terms import Term

Box = tuple[range, ...]


class Place(NamedTuple):
    """A box of shared memory."""

    storage: Storage
    transfer: int
    """Which of its pipeline's transfers; 0 for a buffer."""
    box: Box

    @property
    def pipeline(self) -> str | None:
        return self.storage[0] if isinstance(self.storage, tuple) else None

    def meets(self, other: Place) -> bool:
        spans = zip(self.box, other.box, strict=True)
        return self[:2] == other[:2] and all(a.start < b.stop and b.start < a.stop for a, b in spans)


class Access(NamedTuple):
    op: Op
    agent: int
    place: Place


class Slot(NamedTuple):
    pipeline: str
    transfer: int
    opened: Op
    closed: Op | None = None


class Pending(NamedTuple):
    """A future or token."""

    serial: int | None
    """None once it has finished."""
    taken_by: Op | None = None


class Work(NamedTuple):
    """A running dot or copy, together with earlier ones that can no longer be awaited by themselves."""

    kind: str
    serial: int
    accesses: frozenset[Access]


Held = Slot | Pending | int


@dataclass
class AgentState:
    pc: int = 0
    """The index of its next step."""
    iterations: tuple[Term, ...] = ()
    walked: tuple[int, ...] = ()
    """For each enclosing loop, the iterations that the path has really run, as opposed to covered by induction."""
    values: dict[Value, Held] = field(default_factory=dict)
    running: tuple[Work, ...] = ()
    written: frozenset[Access] = frozenset()
    """The writes to its own buffers."""
    issued: int = 0
    landed: frozenset[tuple[str, int]] = frozenset()
    """Transfers that it knows some replica to have waited for, in pipelines that it skips."""
    beyond: frozenset[str] = frozenset()
    """Pipelines in which it has skipped past the last transfer."""


@dataclass
class State:
    agents: list[AgentState]
    counts: dict[tuple[int, str, str], int]
    """How often an agent has applied an operation to a pipeline, or to its role's turn."""
    filled: frozenset[Access] = frozenset()
    """The writes to slots that some reader has yet to release."""
    landing: frozenset[Access] = frozenset()
    """The copies among them that nobody has waited for."""
    claims: frozenset[tuple[str, int, int]] = frozenset()
    """Pipeline, transfer and agent, for the waits of roles that skip."""
    with_turn: Mapping[Op, frozenset[tuple[str, int]]] = field(default_factory=dict)
    """The `landed` of whoever last passed each role's turn."""
    constraints: PathConstraints = field(default_factory=dict)
    starting: tuple[int, ...] = ()
    """The agents that go on first, from the top of a loop."""
    earlier: Visit | None = None
    history: History | None = None

    def copy(self) -> State:
        agents = [replace(agent, values=dict(agent.values)) for agent in self.agents]
        return replace(self, agents=agents, counts=dict(self.counts))


class Visit(NamedTuple):
    """A state that the path has been in."""

    shape: int
    walked: tuple[tuple[int, ...], ...]
    earlier: Visit | None


class History(NamedTuple):
    """The operations and tests of the path, last first."""

    agent: int
    op: Op
    outcome: bool | None
    earlier: History | None


def shape_of(state: State, oldest: Mapping[str, int]) -> Hashable:
    """A state without its iteration numbers and constraints, and with transfers counted from each pipeline's `oldest`.

    Two states of one shape can differ only in their symbolic parts, so shapes are the keys of the visited set.
    """

    def accesses(found: frozenset[Access]) -> Hashable:
        return frozenset(
            (agent, place.storage, place.transfer - oldest.get(place.pipeline or "", 0), place.box)
            for _, agent, place in found
        )

    def transfers(found: frozenset[tuple[str, int]]) -> Hashable:
        return frozenset((name, number - oldest[name]) for name, number in found)

    def held(value: Held, serials: list[int]) -> Hashable:
        if isinstance(value, Slot):
            return "closed" if value.closed else (value.opened.name, value.transfer - oldest[value.pipeline])
        if isinstance(value, Pending):
            return serials.index(value.serial) if value.serial in serials else None, bool(value.taken_by)
        return value

    agents = []
    for agent in state.agents:
        serials = [work.serial for work in agent.running]
        values = frozenset((name, held(value, serials)) for name, value in agent.values.items())
        running = tuple((work.kind, accesses(work.accesses)) for work in agent.running)
        agents.append((agent.pc, values, running, accesses(agent.written), transfers(agent.landed), agent.beyond))
    return (
        tuple(agents),
        tuple(count - oldest[name] for (_, name, _), count in state.counts.items()),
        accesses(state.filled),
        accesses(state.landing),
        frozenset((name, number - oldest[name], agent) for name, number, agent in state.claims),
        frozenset((role, transfers(found)) for role, found in state.with_turn.items()),
    )
