"""Happens-before: which accesses to global memory are certain to be over when another begins.

An actor's accesses between two of its releases are an epoch. In place of a vector clock, each actor has `known`: the
epochs that happen before its next access, as the bits of an integer. Only an atomic orders one grid iteration after
another, since any two may be in different blocks.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tiledsl.ir.nodes import Op


class Signal(NamedTuple):
    """A happens-before edge, made by a pipeline, a turn, a `cluster_reduce` or a copy's token."""

    iteration: int
    known: int


class Access(NamedTuple):
    op: Op
    actor: Actor
    epoch: int
    number: int
    """Its place among all accesses of the call."""


@dataclass(eq=False, slots=True)
class Actor:
    """One replica of a role in one iteration, or one copy that it started."""

    name: str
    block: int
    iteration: int = 0
    """It is 0 outside the grid, and in a grid of one iteration, which no other block runs beside."""
    indices: tuple[int, ...] | None = None
    known: int = 0
    epoch: int | None = None
    """None until its next access."""

    def follows(self, access: Access) -> bool:
        return access.actor is self or bool(self.known >> access.epoch & 1)

    def works_with(self, other: Actor) -> bool:
        return (self.iteration, self.block) == (other.iteration, other.block)

    def release(self) -> Signal:
        if self.epoch is not None:
            self.known, self.epoch = self.known | 1 << self.epoch, None
        return Signal(self.iteration, self.known)

    def acquire(self, signals: Iterable[Signal]) -> None:
        for signal in signals:
            if signal.iteration == self.iteration:
                self.known |= signal.known

    def fork(self) -> Actor:
        return Actor(self.name, self.block, self.iteration, self.indices, self.release().known)
