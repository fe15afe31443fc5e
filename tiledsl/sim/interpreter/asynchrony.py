"""The scheduled operations of one role, on the shared memory of its block."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tiledsl.diagnostics import Code
from tiledsl.ir.nodes import Op
from tiledsl.ir.types import SharedType
from tiledsl.passes.analysis.tensor_memory import dot_kind
from tiledsl.semantics import Array
from tiledsl.sim.interpreter import tiles
from tiledsl.sim.interpreter.buffers import Buffer, Work, fault
from tiledsl.sim.interpreter.global_memory import Reference, atomic_change
from tiledsl.sim.interpreter.happens_before import Actor
from tiledsl.sim.interpreter.pipelines import Blocked, Pipeline, Turn
from tiledsl.sim.interpreter.races import Races


@dataclass(eq=False)
class SharedMemory:
    """What the roles of one block have in common."""

    users: Mapping[tuple[str, str], Mapping[str, str]]
    """By operation and pipeline name: the replicas that apply it, each with its party (see `pipelines._Side`)."""
    pipelines: dict[Op, Pipeline] = field(default_factory=dict)
    buffers: dict[tuple[Op, int], Buffer] = field(default_factory=dict)
    owners: dict[tuple[Op, int], str] = field(default_factory=dict)
    """The role that uses each buffer. Both dictionaries are keyed by declaration and replica."""
    copies: list[Work] = field(default_factory=list)
    """Recent copies, among them all that have not been waited for."""

    def land_copies(self, chance: float, rng: random.Random) -> None:
        self.copies = [copy for copy in self.copies if copy.reads or copy.writes]
        for copy in self.copies:
            if rng.random() < chance:
                copy.land()

    def check_idle(self, is_phase: bool) -> None:
        for copy in self.copies:
            if copy.reads or copy.writes:
                (buffer,) = copy.reads + copy.writes
                message = f"the block ends while a copy still {'reads' if copy.reads else 'writes'} `{buffer.name}`"
                help = "commit the slot and wait for it" if copy.writes and buffer.slot else "await the copy's token"
                raise fault(Code.PROTOCOL, message, copy.op, help=help)
        must_drain = is_phase or any(each.has_tensor_memory for each in self.pipelines.values())
        for pipeline in self.pipelines.values() if must_drain else ():
            pipeline.check_empty("phase" if is_phase else "block")


def alone(op: Op) -> Iterable[Blocked | None]:
    """A `signal` or `wait_for` does nothing in a phase that runs by itself."""
    return ()


class RoleState:
    """The running dots and stores of one replica of a role. Each kind finishes in the order in which it started."""

    def __init__(self, memory: SharedMemory, races: Races, actor: Actor, number: int, replica: int, turn: Turn) -> None:
        self.memory, self.name, self.number, self.replica, self.turn = memory, actor.name, number, replica, turn
        self._races, self.actor = races, actor
        self._dots: deque[Work] = deque()
        self._stores: deque[Work] = deque()
        self.synchronise: Callable[[Op], Iterable[Blocked | None]] = alone
        self.acquired = self.finished = 0
        """In one launch: the epochs that its waits have ordered before it, and those of its finished iterations."""

    def pipeline(self, op: Op) -> Pipeline:
        if op not in self.memory.pipelines:
            writers, readers = (self.memory.users.get((step, op.attrs["name"]), {}) for step in ("acquire", "wait"))
            self.memory.pipelines[op] = Pipeline(op, writers, readers)
        return self.memory.pipelines[op]

    def shared(self, op: Op) -> Buffer:
        """A declaration in a loop gives the same memory in every iteration, but each time it counts as unwritten."""
        assert isinstance(op.result.type, SharedType)
        key = op, self.replica
        if key not in self.memory.buffers:
            self.memory.buffers[key] = Buffer.allocate(op.result.name or "shared", op, op.result.type)
        elif self.memory.owners.get(key) == self.name:
            self.memory.buffers[key].forget()
        return self.memory.buffers[key]

    def view(self, op: Op, buffer: Buffer, part: Array | None = None) -> Buffer:
        starts, shape = op.attrs["starts"], op.attrs["shape"]
        if part is not None:
            starts = tuple(start + int(part) * step for start, step in zip(starts, op.attrs["steps"], strict=True))
        if not all(0 <= at <= whole - size for at, size, whole in zip(starts, shape, buffer.data.shape, strict=True)):
            raise fault(Code.OUT_OF_BOUNDS, f"part {part} of this view lies outside `{buffer.name}`", op)
        return buffer.box(starts, shape)

    def read(self, op: Op, buffer: Buffer) -> Array:
        self._begin(op, buffer, writing=False)
        return buffer.data.copy()

    def write(self, op: Op, buffer: Buffer, value: Array) -> None:
        self._begin(op, buffer, writing=True)
        buffer.data[...] = value

    def rescale(self, op: Op, buffer: Buffer, factor: Array) -> None:
        self.write(op, buffer, self.read(op, buffer) * factor)

    def copy_async(self, op: Op, source: Any, target: Any) -> Work:
        actor = self.actor.fork()
        if isinstance(source, Reference):
            self._begin(op, target, writing=True)
            self._races.access(actor, op, source)
            copy = Work(
                op, writes=(target,), effect=lambda: np.copyto(target.data, source.load().reshape(target.data.shape))
            )
        else:
            self._begin(op, source, writing=False)
            data = source.data.reshape(target.shape)  # Splitting an axis gives a view, so it still shows later writes.
            self._races.access(actor, op, target, value=data)
            add = partial(target.update, atomic_change("add", op.operands[1].dtype), [data])
            copy = Work(op, reads=(source,), effect=add if op.attrs["add"] else partial(target.store, data))
            self._stores.append(copy)
        if copy.writes and target.slot:  # A copy into a slot completes on the slot's mbarrier, not on its token.
            target.slot.transfer.committed.append(actor.release())
        else:
            copy.signals = (actor.release(),)
        self.memory.copies.append(copy)
        return copy

    def dot_async(self, op: Op, a: Buffer | Array, b: Buffer, acc: Work | Array | None = None, *scales: Buffer) -> Work:
        """The operands may not change while a dot runs, so its value can be computed at once."""
        buffers = tuple(operand for operand in (a, b, *scales) if isinstance(operand, Buffer))
        for buffer in buffers:
            self._begin(op, buffer, writing=False)
        left, initial = a.data if isinstance(a, Buffer) else a, acc.value if isinstance(acc, Work) else acc
        dot = Work(op, reads=buffers, value=tiles.dot(op, left, b.data, initial, *(each.data for each in scales)))
        self._dots.append(dot)
        return dot

    def dot_into(self, op: Op, a: Buffer, b: Buffer, acc: Buffer, accumulate: Array, *scales: Buffer) -> None:
        """It can be computed at once, since its slots are handed on only after it."""
        for earlier, target in acc.slot.dots:
            is_same = target.data.__array_interface__ == acc.data.__array_interface__ and dot_kind(earlier) == dot_kind(
                op
            )
            if not is_same and np.shares_memory(target.data, acc.data):
                message = f"`{acc.name}` is overwritten while a dot of another shape or dtype still writes it"
                raise fault(Code.RACE, message, op, (earlier, "writes it until the slot is handed on"))
        a_data, b_data, *scale_data = (self.read(op, each) for each in (a, b, *scales))
        self.write(op, acc, tiles.dot(op, a_data, b_data, self.read(op, acc) if accumulate else None, *scale_data))
        acc.slot.dots[:] = {
            (each, target.data.ctypes.data): (each, target) for each, target in (*acc.slot.dots, (op, acc))
        }.values()

    def await_(self, op: Op, work: Work) -> Array | None:
        for queue in self._dots, self._stores:
            while work in queue:
                self._finish(queue.popleft())
        self._finish(work)
        return work.value

    def land_stores(self) -> None:
        for store in self._stores:
            store.land()

    def _finish(self, work: Work) -> None:
        work.finish()
        self.actor.acquire(work.signals)

    def _begin(self, op: Op, buffer: Buffer, writing: bool) -> None:
        if buffer.slot:
            buffer.slot.admit(op, buffer, writing)
        elif (owner := self.memory.owners.setdefault((buffer.declaration, self.replica), self.name)) != self.name:
            message = f"roles `{owner}` and `{self.name}` both use `{buffer.name}`"
            note = (buffer.declaration, "a buffer belongs to one role")
            raise fault(Code.RACE, message, op, note, help="pass data between roles through a pipeline")
        if writing:
            buffer.begin_write(op, self.number)
        else:
            buffer.begin_read(op)


RULES: dict[str, Callable[..., Any]] = {
    "pipeline": RoleState.pipeline,
    "commit": lambda role, op, pipeline: pipeline.commit(op, role.actor),
    "release": lambda role, op, pipeline: pipeline.release(op, role.actor),
    "skip": lambda role, op, pipeline, count: pipeline.skip(op, role.name, int(count)),
    "replica": lambda role, op: np.asarray(role.replica, np.int64),
    "pass_turn": lambda role, op: role.turn.pass_on(op, role.replica, role.actor),
    "field": lambda role, op, slot: slot.field(op.attrs["name"]),
    "shared": RoleState.shared,
    "view": RoleState.view,
    "read": RoleState.read,
    "write": RoleState.write,
    "copy_async": RoleState.copy_async,
    "rescale": RoleState.rescale,
    "dot_async": RoleState.dot_async,
    "dot_into": RoleState.dot_into,
    "await": RoleState.await_,
    "retire": RoleState.await_,
    "ready": lambda role, op, value=None: Work(op, value=value),
}
