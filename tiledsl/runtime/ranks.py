"""Ranks on a CPU: a thread for each, of which one runs at a time, in an order that a seed fixes."""

from __future__ import annotations

import contextvars
import random
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tiledsl.sim.ptx.ranks import Rank

CURRENT: contextvars.ContextVar[Rank | None] = contextvars.ContextVar("rank", default=None)


def run_ranks(function: Callable[[int], Any], count: int, seed: int) -> list[Any]:
    """The result for each rank, or else the first exception. A rank that fails leaves the others to a deadlock."""
    from tiledsl.sim.ptx.ranks import Rank, World

    turns, world, results, faults = _Turns(count, seed), World(), [None] * count, list[BaseException]()

    def work(rank: Rank) -> None:
        CURRENT.set(rank)
        turns.begin(rank.number)
        try:
            results[rank.number] = function(rank.number)
        except BaseException as fault:
            faults.append(fault)
        turns.end(rank.number)

    ranks = [Rank(world, partial(turns.pause, number)) for number in range(count)]
    threads = [threading.Thread(target=contextvars.copy_context().run, args=(work, x), daemon=True) for x in ranks]
    for thread in threads:
        thread.start()
    turns.pass_on()
    for thread in threads:
        thread.join()
    if faults:
        raise faults[0]
    return results


class _Turns:
    def __init__(self, count: int, seed: int) -> None:
        self._random, self._gates = random.Random(seed), [threading.Semaphore(0) for _ in range(count)]
        self._speeds = [self._random.choice((1, 1, 30)) for _ in range(count)]
        self._alive, self._stuck, self._is_deadlock = list(range(count)), set[int](), False

    def pass_on(self) -> None:
        ready = [number for number in self._alive if number not in self._stuck]
        self._is_deadlock = not ready
        if ready := ready or self._alive[:1]:
            self._gates[self._random.choices(ready, [self._speeds[number] for number in ready])[0]].release()

    def begin(self, number: int) -> None:
        self._gates[number].acquire()

    def pause(self, number: int, is_stuck: bool) -> bool:
        self._stuck = self._stuck | {number} if is_stuck else set()
        self.pass_on()
        self.begin(number)
        return not self._is_deadlock

    def end(self, number: int) -> None:
        self._alive.remove(number)
        self._stuck = set()
        self.pass_on()
