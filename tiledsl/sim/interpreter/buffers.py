"""Shared memory, and the asynchronous work that reads and writes it.

Work counts as running until a role has waited for it, whenever it really happened. So a race is reported under every
seed, and not only under those whose timing would make it do harm.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from tiledsl.diagnostics import Code, Diagnostic, Error, Related
from tiledsl.ir.nodes import Op
from tiledsl.ir.types import SharedType
from tiledsl.semantics import Array, numpy_dtype
from tiledsl.sim.interpreter.happens_before import Signal

_NOBODY, _KEPT = -1, -2


def fault(code: Code, message: str, op: Op, *related: tuple[Op, str], help: str | None = None) -> Error:
    notes = tuple(Related(other.location, note) for other, note in related if other.location)
    return Error([Diagnostic(code, message, op.location, help, notes)])


@dataclass(eq=False)
class Work:
    """An asynchronous copy or dot, running from when it is made. It is its own token or future."""

    op: Op
    reads: tuple[Buffer, ...] = ()
    writes: tuple[Buffer, ...] = ()
    effect: Callable[[], object] | None = None
    """What a copy has yet to do to memory."""
    value: Array | None = None
    signals: tuple[Signal, ...] = ()
    """The happens-before edges that a role gains by awaiting it."""

    @property
    def noun(self) -> str:
        return "dot" if self.op.name == "dot_async" else "copy"

    def __post_init__(self) -> None:
        for buffer in self.reads + self.writes:
            buffer.running.append(self)

    def land(self) -> None:
        if self.effect:
            self.effect()
            self.effect = None

    def finish(self) -> None:
        self.land()
        for buffer in self.reads + self.writes:
            buffer.running.remove(self)
        self.reads = self.writes = ()


@dataclass(frozen=True, eq=False)
class Buffer:
    """A buffer or a view of one. `data` and `writers` are views of the whole buffer's, and `running` is shared."""

    name: str
    declaration: Op
    data: Array
    writers: Array
    """The number of the role that wrote each element."""
    running: list[Work] = field(default_factory=list)
    space: str = "shared"
    slot: Any = None
    """The `Slot` that it was reached through, if any."""

    @staticmethod
    def allocate(name: str, declaration: Op, type_: SharedType) -> Buffer:
        data = np.zeros(type_.shape, numpy_dtype(type_.dtype))
        return Buffer(name, declaration, data, np.full(type_.shape, _NOBODY, np.int16), space=type_.space)

    def transpose(self, axes: tuple[int, ...]) -> Buffer:
        return replace(self, data=self.data.transpose(axes), writers=self.writers.transpose(axes))

    def box(self, starts: tuple[int, ...], shape: tuple[int, ...]) -> Buffer:
        index = tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))
        return replace(self, data=self.data[index], writers=self.writers[index])

    def forget(self) -> None:
        self.writers[...] = _NOBODY

    def keep(self) -> None:
        """What is written stays so, and any role may write it next."""
        self.writers[self.writers != _NOBODY] = _KEPT

    def begin_read(self, op: Op) -> None:
        self._check_no_work(op, "read", "writes")
        if (missing := self.writers == _NOBODY).any():
            first = tuple(np.argwhere(missing)[0].tolist())
            message = f"`{self.name}` is read, but its element {first} has not been written"
            raise fault(Code.UNWRITTEN, message, op, (self.declaration, "declared here"))

    def begin_write(self, op: Op, role: int) -> None:
        self._check_no_work(op, "overwritten", "writes")
        self._check_no_work(op, "overwritten", "reads")
        if ((self.writers >= 0) & (self.writers != role)).any():
            message = f"two roles write the same elements of `{self.name}`"
            raise fault(Code.RACE, message, op, (self.declaration, "declared here"), help="give each its own view")
        self.writers[...] = role

    def _check_no_work(self, op: Op, verb: str, does: Literal["reads", "writes"]) -> None:
        for work in self.running:
            if any(np.shares_memory(self.writers, other.writers) for other in getattr(work, does)):
                message = f"`{self.name}` is {verb} while a {work.noun} still {does} it"
                note = (work.op, f"{does} it until it is awaited")
                raise fault(Code.RACE, message, op, note, help=f"await the {work.noun} first")
