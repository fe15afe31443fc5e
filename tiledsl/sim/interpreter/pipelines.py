"""A block's pipelines: bounded queues of slots, with a count of each step of the protocol for each role."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field, replace

from tiledsl.diagnostics import Code
from tiledsl.ir.nodes import Op
from tiledsl.ir.types import PipelineType
from tiledsl.sim.interpreter.buffers import Buffer, Work, fault
from tiledsl.sim.interpreter.happens_before import Actor, Signal


@dataclass(frozen=True)
class Blocked:
    """What a role yields when it cannot go on until `ready()`."""

    op: Op
    ready: Callable[[], bool]
    reason: Callable[[], str]
    is_idle: bool = False
    """Whether it has only repeated a spin loop since it last yielded, and so made no progress."""


@dataclass(eq=False)
class _Transfer:
    buffers: dict[str, Buffer]
    committed: list[Signal] = field(default_factory=list)
    """The signals from its writers, and from the copies that fill it."""
    released: list[Signal] = field(default_factory=list)


@dataclass(eq=False)
class Slot:
    """One role's hold on one transfer, from `acquire` to `commit` or from `wait` to `release`."""

    pipeline: str
    number: int
    transfer: _Transfer
    opened: Op
    is_alone: bool
    """Whether no other role or replica is on its side of the pipeline."""
    closed: Op | None = None
    dots: list[tuple[Op, Buffer]] = field(default_factory=list)
    """Those into its tensor memory, which may run until it is handed on."""

    def field(self, name: str) -> Buffer:
        return replace(self.transfer.buffers[name], slot=self)

    def running(self) -> list[Work]:
        return list(dict.fromkeys(work for buffer in self.transfer.buffers.values() for work in buffer.running))

    def admit(self, op: Op, buffer: Buffer, writing: bool) -> None:
        verb, opener, closer = ("written", "acquire", "commit") if writing else ("read", "wait", "release")
        if self.closed or not (self.opened.name == opener or (buffer.space == "tensor" and self.is_alone)):
            last = self.closed or self.opened
            message = f"a slot of `{self.pipeline}` is {verb} after `{last.name}`"
            help = f"a slot may be {verb} only between `{opener}` and `{closer}`"
            raise fault(Code.PROTOCOL, message, op, (last, f"the slot's `{last.name}`"), help=help)


class _Side:
    """The writers of a pipeline, or its readers. A transfer moves on once every party has passed it.

    `parties` gives the party of each replica: its own name, or its role's if the replicas skip each other's slots.
    """

    def __init__(self, parties: Mapping[str, str], opener: str, closer: str) -> None:
        self.parties, self.opener, self.closer = parties, opener, closer
        self.position = dict.fromkeys(parties, 0)
        self.held: dict[str, deque[Slot]] = {role: deque() for role in parties}
        self._passed: dict[str, set[int]] = {party: set() for party in parties.values()}

    def next_number(self, role: str) -> int:
        self.position[role] += 1
        return self.position[role] - 1

    def all_passed(self, number: int) -> bool:
        return number < 0 or (bool(self._passed) and all(number in passed for passed in self._passed.values()))

    def block_until(self, number: int, op: Op, what: str) -> Blocked:
        def reason() -> str:
            late = " and ".join(f"`{party}`" for party, passed in self._passed.items() if number not in passed)
            return f"waits for {late or 'some role'} to {self.closer} transfer {number} of `{what}`"

        return Blocked(op, lambda: self.all_passed(number), reason)

    def pass_on(self, op: Op, role: str, what: str) -> Slot:
        if not self.held.get(role):
            raise fault(Code.PROTOCOL, f"`{op.name}` of `{what}` has no `{self.opener}` before it", op)
        slot = self.held[role].popleft()
        slot.closed = op
        self._passed[self.parties[role]].add(slot.number)
        return slot


class Pipeline:
    """Every transfer gets fresh shared memory, which is as good as a slot's once the protocol has been checked."""

    def __init__(self, op: Op, writers: Mapping[str, str], readers: Mapping[str, str]) -> None:
        assert isinstance(op.result.type, PipelineType)
        self._op, self._type = op, op.result.type
        self._name: str = op.attrs["name"]
        self._depth: int = op.attrs["depth"]
        self._writers, self._readers = _Side(writers, "acquire", "commit"), _Side(readers, "wait", "release")
        self._transfers: dict[int, _Transfer] = {}
        self._kept: dict[int, dict[str, Buffer]] = {}
        """For each slot, its buffers in tensor memory."""
        self._freed: dict[int, list[Signal]] = {}
        """For each slot, the signals from the readers of its last transfer."""
        self._awaited = dict.fromkeys(readers.values(), 0)
        """How many transfers each party of readers has received."""

    def acquire(self, op: Op, actor: Actor) -> Generator[Blocked, None, Slot]:
        number = self._writers.next_number(actor.name)
        yield self._readers.block_until(number - self._depth, op, self._name)
        actor.acquire(self._freed.get(number % self._depth, ()))
        if number not in self._transfers:
            made = {name: Buffer.allocate(f"{self._name}.{name}", self._op, type_) for name, type_ in self._type.fields}
            kept = {name: buffer for name, buffer in made.items() if buffer.space == "tensor"}
            self._transfers[number] = _Transfer(made | self._kept.setdefault(number % self._depth, kept))
            self._keep(number)
        slot = Slot(self._name, number, self._transfers[number], op, len(self._writers.parties) == 1)
        self._writers.held[actor.name].append(slot)
        return slot

    def _keep(self, number: int) -> None:
        for buffer in self._kept[number % self._depth].values():
            buffer.keep()

    @property
    def has_tensor_memory(self) -> bool:
        return self._type.has_tensor_memory

    def commit(self, op: Op, actor: Actor) -> None:
        self._writers.pass_on(op, actor.name, self._name).transfer.committed.append(actor.release())

    def wait(self, op: Op, actor: Actor) -> Generator[Blocked, None, Slot]:
        role = actor.name
        number = self._readers.next_number(role)
        party = self._readers.parties[role]
        self._check_order(op, role, number)
        yield self._writers.block_until(number, op, self._name)
        self._check_order(op, role, number)
        self._awaited[party] += 1
        slot = Slot(self._name, number, self._transfers[number], op, len(self._readers.parties) == 1)
        self._keep(number)
        actor.acquire(slot.transfer.committed)
        for work in slot.running():
            if work.writes:
                work.finish()
        self._readers.held[role].append(slot)
        return slot

    def check_empty(self, what: str) -> None:
        last = max(self._writers.position.values(), default=0) - 1
        if not (self._writers.all_passed(last) and self._readers.all_passed(last)):
            help = "commit, wait for and release every slot that is acquired"
            raise fault(Code.PROTOCOL, f"the {what} ends while a slot of `{self._name}` is in use", self._op, help=help)

    def _check_order(self, op: Op, role: str, number: int) -> None:
        """An mbarrier's phase is only a parity bit, so a replica that ran ahead could take an old slot."""
        if number != (due := self._awaited[self._readers.parties[role]]):
            why = "which another replica has taken" if number < due else f"before any replica has taken transfer {due}"
            help = "skip exactly the other replicas' slots, and wait for slots between `take_turn` and `pass_turn`"
            raise fault(Code.PROTOCOL, f"`{role}` waits for transfer {number} of `{self._name}`, {why}", op, help=help)

    def skip(self, op: Op, role: str, count: int) -> None:
        if held := self._readers.held[role]:
            message = f"`skip` of `{self._name}` comes while a slot is still held"
            raise fault(Code.PROTOCOL, message, op, (held[0].opened, "taken here"), help="release it first")
        self._readers.position[role] += max(count, 0)

    def release(self, op: Op, actor: Actor) -> None:
        slot = self._readers.pass_on(op, actor.name, self._name)
        slot.transfer.released.append(actor.release())
        for work in slot.running():
            if any(buffer.slot is slot for buffer in work.reads):
                message = f"a slot of `{self._name}` is released while a {work.noun} still reads it"
                note = (work.op, "reads the slot until it is awaited")
                raise fault(Code.RACE, message, op, note, help=f"await the {work.noun} before `release`")
        if self._readers.all_passed(slot.number):
            self._freed[slot.number % self._depth] = self._transfers.pop(slot.number).released


class Turn:
    """The one turn that the replicas of a role pass round."""

    def __init__(self, replicas: int) -> None:
        self._replicas, self._due, self._taken = replicas, 0, False
        self._signals: list[Signal] = []

    def take(self, op: Op, replica: int, actor: Actor) -> Generator[Blocked, None, None]:
        yield Blocked(
            op,
            lambda: self._due == replica and not self._taken,
            lambda: f"waits for the turn, which replica {self._due} has",
        )
        self._taken = True
        actor.acquire(self._signals)

    def pass_on(self, op: Op, replica: int, actor: Actor) -> None:
        if self._due != replica or not self._taken:
            raise fault(Code.PROTOCOL, "`pass_turn` has no `take_turn` before it", op)
        self._due, self._taken = (replica + 1) % self._replicas, False
        self._signals = [*self._signals, actor.release()][-self._replicas :]
