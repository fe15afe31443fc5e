"""Ranks on a CPU: a thread for each, of which one runs at a time, in an order that a seed fixes."""

from __future__ import annotations

import contextvars
import random
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from numpy.lib.array_utils import byte_bounds

from tiledsl.diagnostics import Code, error
from tiledsl.ir.nodes import KernelIR
from tiledsl.runtime.arrays import Arguments

if TYPE_CHECKING:
    from tiledsl.sim.ptx.ranks import Rank

_Calls = defaultdict[int, list[tuple[int, list[list[int]]]]]
"""By rank, for each of its collective calls: the rank that it gave, and the addresses in its peer arrays."""
_current: contextvars.ContextVar[tuple[Rank, _Calls] | None] = contextvars.ContextVar("rank", default=None)


def joined(kernel: KernelIR | None, arguments: Arguments) -> Rank | None:
    """This thread's rank, told of a call's peer arrays. On a GPU nothing can check that the ranks name the same."""
    if not (current := _current.get()):
        return None
    (rank, calls), ops = current, list(kernel.body.walk()) if kernel else []
    stacks = dict.fromkeys(tuple(op.operands) for op in ops if op.name == "stack" and op.attrs["peers"])
    arrays = [[arguments[str(each.name)].as_numpy() for each in members] for members in stacks]
    rank.shared = [byte_bounds(each.view(f"u{each.itemsize}")) for members in arrays for each in members]
    for flags in [op for op in ops if op.name == "flags"][:1]:
        own = calls[rank.number]
        own.append(
            (int(arguments[str(flags.operands[1].name)]), [[x.ctypes.data for x in each if x.size] for each in arrays])
        )
        for other, theirs in calls.items():
            if other != rank.number and len(theirs) >= len(own):
                given, addresses = theirs[len(own) - 1]
                if given == own[-1][0] or addresses != own[-1][1]:
                    what = f"both give the rank {given}" if given == own[-1][0] else "give different peer arrays"
                    help = "each rank makes the same calls, with its own rank and the same tuples of arrays"
                    raise error(Code.ARGUMENTS, f"ranks {other} and {rank.number} {what}", flags.location, help)
    return rank


def run_ranks(function: Callable[[int], Any], count: int, seed: int) -> list[Any]:
    """The result for each rank, or else the first exception. A rank that fails leaves the others to a deadlock."""
    from tiledsl.sim.ptx.ranks import Rank, World

    turns, world, results, faults = _Turns(count, seed), World(), [None] * count, list[BaseException]()

    calls: _Calls = defaultdict(list)

    def work(rank: Rank) -> None:
        _current.set((rank, calls))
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
