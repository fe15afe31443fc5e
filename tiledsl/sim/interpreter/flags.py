"""Signals, waits and barriers between ranks. Each rank is a call of its own, which pauses while it waits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tiledsl.diagnostics import Code, error
from tiledsl.ir.nodes import Op
from tiledsl.ir.ranks import DIGEST_BITS, DIGEST_FACTOR, MISMATCH, names_a_rank
from tiledsl.semantics import Array
from tiledsl.sim.interpreter.global_memory import Stack

Pause = Callable[[bool], bool]
"""Lets other ranks run, given whether this one is stuck. It returns False if all are."""
ALONE_HELP = "every rank must make the call; on a CPU, `tiledsl.distributed.emulate` runs them together"


class Flags(NamedTuple):
    pads: list[Array]
    rank: int
    sizes: tuple[int, ...]

    @staticmethod
    def of(op: Op, pads: Stack, rank: Array, *sizes: Array) -> Flags:
        return Flags([each.data for each in pads.members], int(rank), tuple(max(int(size), 0) for size in sizes))

    def _words(self, rank: int, position: list[int]) -> Array:
        first = 1 + len(self.pads)
        if not all(0 <= at < size for at, size in zip((rank, *position), (len(self.pads), *self.sizes), strict=False)):
            return np.zeros(0, np.int64)
        index: Any = (*position, ...)
        words: Array = self.pads[rank][first : first + math.prod(self.sizes)].reshape(self.sizes)[index]
        return words

    def run(self, op: Op, numbers: list[int], pause: Pause) -> None:
        if op.name == "barrier":
            self._meet(op, numbers, pause)
        elif op.name == "signal_flag":
            for rank in [numbers.pop(0)] if names_a_rank(op) else range(len(self.pads)):
                self._words(rank, numbers)[...] = self.pads[self.rank][0]
            pause(False)
        else:
            self._await(op, self._words(self.rank, numbers), self.pads[self.rank][0], pause)

    def _meet(self, op: Op, numbers: list[int], pause: Pause) -> None:
        if not 0 <= self.rank < len(self.pads) or len(self.pads[0]) <= len(self.pads) + math.prod(self.sizes):
            raise error(Code.ASSERTION, "assertion failed: the flags fit the pads", op.location)
        own, digest = self.pads[self.rank], 0
        own[0] += 1
        for number in numbers:
            digest = (digest + number) * DIGEST_FACTOR % 2**64
        for pad in self.pads:
            pad[1 + self.rank] = gate = int(own[0]) << DIGEST_BITS | digest >> 64 - DIGEST_BITS
        pause(False)
        self._await(op, gates := own[1 : 1 + len(self.pads)], own[0] << DIGEST_BITS, pause)
        if ((gates != gate) & (gates >> DIGEST_BITS == own[0])).any():
            raise error(Code.ASSERTION, MISMATCH, op.location)

    def _await(self, op: Op, words: Array, least: Array, pause: Pause) -> None:
        while (words < least).any():
            if not pause(True):
                raise error(Code.DEADLOCK, f"deadlock: rank {self.rank} waits for another", op.location, ALONE_HELP)
