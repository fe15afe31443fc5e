"""A block's pipelines: bounded queues of slots, with a count of each step of the protocol for each role."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass, replace

from tiledsl.diagnostics import Code
from tiledsl.ir.nodes import Op
from tiledsl.ir.types import PipelineType
from tiledsl.sim.interpreter.buffers import Buffer, Work, fault


@dataclass(frozen=True)
class Blocked:
    """What a role yields when it cannot go on until `ready()`."""

    op: Op
    ready: Callable[[], bool]
    reason: Callable[[], str]


@dataclass(eq=False)
class Slot:
    """One role's hold on one transfer, from `acquire` to `commit` or from `wait` to `release`."""

    pipeline: str
    buffers: dict[str, Buffer]
    opened: Op
    closed: Op | None = None

    def field(self, name: str) -> Buffer:
        return replace(self.buffers[name], slot=self)

    def running(self) -> list[Work]:
        return list(dict.fromkeys(work for buffer in self.buffers.values() for work in buffer.running))

    def admit(self, op: Op, writing: bool) -> None:
        verb, opener, closer = ("written", "acquire", "commit") if writing else ("read", "wait", "release")
        if self.closed or self.opened.name != opener:
            last = self.closed or self.opened
            message = f"a slot of `{self.pipeline}` is {verb} after `{last.name}`"
            help = f"a slot may be {verb} only between `{opener}` and `{closer}`"
            raise fault(Code.PROTOCOL, message, op, (last, f"the slot's `{last.name}`"), help=help)


class _Side:
    """The writers of a pipeline, or its readers."""

    def __init__(self, roles: Collection[str], opener: str, closer: str) -> None:
        self.opener, self.closer = opener, closer
        self.passed = dict.fromkeys(roles, 0)
        self.held: dict[str, deque[Slot]] = {role: deque() for role in roles}

    def next_number(self, role: str) -> int:
        return self.passed[role] + len(self.held[role])

    def passed_by_all(self) -> int:
        return min(self.passed.values(), default=0)

    def block_until(self, count: int, op: Op, what: str) -> Blocked:
        def reason() -> str:
            late = " and ".join(f"`{role}`" for role, passed in self.passed.items() if passed < count)
            return f"waits for {late or 'some role'} to {self.closer} transfer {count - 1} of `{what}`"

        return Blocked(op, lambda: self.passed_by_all() >= count, reason)

    def pass_on(self, op: Op, role: str, what: str) -> Slot:
        if not self.held.get(role):
            raise fault(Code.PROTOCOL, f"`{op.name}` of `{what}` has no `{self.opener}` before it", op)
        slot = self.held[role].popleft()
        slot.closed = op
        self.passed[role] += 1
        return slot


class Pipeline:
    """Every transfer gets fresh buffers, which is the same as reusing a slot's once the protocol has been checked."""

    def __init__(self, op: Op, writers: Collection[str], readers: Collection[str]) -> None:
        assert isinstance(op.result.type, PipelineType)
        self._op, self._type = op, op.result.type
        self._name: str = op.attrs["name"]
        self._writers, self._readers = _Side(writers, "acquire", "commit"), _Side(readers, "wait", "release")
        self._transfers: dict[int, dict[str, Buffer]] = {}

    def acquire(self, op: Op, role: str) -> Generator[Blocked, None, Slot]:
        number = self._writers.next_number(role)
        yield self._readers.block_until(number - self._op.attrs["depth"] + 1, op, self._name)
        if number not in self._transfers:
            self._transfers[number] = {
                name: Buffer.allocate(f"{self._name}.{name}", self._op, type_) for name, type_ in self._type.fields
            }
        slot = Slot(self._name, self._transfers[number], op)
        self._writers.held[role].append(slot)
        return slot

    def commit(self, op: Op, role: str) -> None:
        self._writers.pass_on(op, role, self._name)

    def wait(self, op: Op, role: str) -> Generator[Blocked, None, Slot]:
        number = self._readers.next_number(role)
        yield self._writers.block_until(number + 1, op, self._name)
        slot = Slot(self._name, self._transfers[number], op)
        for work in slot.running():
            if work.writes:
                work.finish()
        self._readers.held[role].append(slot)
        return slot

    def release(self, op: Op, role: str) -> None:
        slot = self._readers.pass_on(op, role, self._name)
        for work in slot.running():
            if any(buffer.slot is slot for buffer in work.reads):
                message = f"a slot of `{self._name}` is released while a {work.noun} still reads it"
                note = (work.op, "reads the slot until it is awaited")
                raise fault(Code.RACE, message, op, note, help=f"await the {work.noun} before `release`")
        self._transfers.pop(self._readers.passed_by_all() - 1, None)
