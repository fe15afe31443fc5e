"""The state of mbarriers, and of the barriers that count whole warps."""

from dataclasses import dataclass, field

from .errors import EmulationError
from .lanes import Array
from .vector_clocks import TICK, Clocks

_COUNT_LIMIT = 1 << 20


class MBarrier:
    """A phase completes when no arrival and no byte of a copy is outstanding."""

    def __init__(self, rank: int, address: int, count: int, clocks: Clocks, time: int) -> None:
        if not 0 < count < _COUNT_LIMIT:
            raise EmulationError("invalid", f"an mbarrier's count must be from 1 to 2^20 - 1, not {count}")
        self.rank, self.address = rank, address
        self.count = self.pending = count
        self.bytes = 0
        self.phase = 0
        self.time = time  # what a copy is stamped with if it completes in this phase
        self.agent: int | None = None
        self.initialised = (0, 0)  # the write that initialised it, as in shadow memory
        self.arriving = clocks.blank()
        self.completed = clocks.blank()

    def arrive(self, count: int = 1) -> None:
        if not 0 < count <= self.pending:
            raise EmulationError("invalid", f"{count} more arrivals on {self}")
        self.pending -= count
        self._advance()

    def expect(self, change: int) -> None:
        self.bytes += change
        if abs(self.bytes) >= _COUNT_LIMIT:
            raise EmulationError("invalid", f"the byte count overflows 20 bits on {self}")
        self._advance()

    def _advance(self) -> None:
        if self.pending == 0 and self.bytes == 0:
            if self.agent is not None:
                self.arriving[self.agent] = self.time
            self.completed = self.arriving.copy()
            self.pending, self.phase, self.time = self.count, self.phase + 1, self.time + TICK

    def __str__(self) -> str:
        copies = f"{self.bytes} bytes" if self.bytes >= 0 else f"has had {-self.bytes} bytes more than it expects"
        return (
            f"the mbarrier at {self.address:#x}, which in phase {self.phase} "
            f"awaits {self.pending} of {self.count} arrivals and {copies}"
        )


@dataclass
class BarrierPhase:
    """One use of a WarpBarrier, from the first arrival to the last."""

    clock: Array
    expected: int | None = None  # warps; None for all that have not exited
    warps: list[int] = field(default_factory=list)
    votes: list[bool] = field(default_factory=list)  # for bar.red
    complete: bool = False


class WarpBarrier:
    """A named barrier of a block, or the barrier of a cluster."""

    def __init__(self, name: str, clocks: Clocks) -> None:
        self._name, self._clocks = name, clocks
        self._phase = BarrierPhase(clocks.blank())

    def arrive(self, warp: int, expected: int | None, running: int) -> BarrierPhase:
        phase = self._phase
        if phase.warps and (expected or running) != (phase.expected or running):
            raise EmulationError("invalid", f"this warp expects {expected or 'all'} warps at {self}")
        if warp in phase.warps:
            raise EmulationError("race", f"{self._clocks.name(1 + warp)} arrives a second time at {self}")
        phase.expected = expected
        phase.warps.append(warp)
        self._clocks.release(warp, phase.clock)
        self.check(running)
        return phase

    def check(self, running: int) -> None:
        """Completes the phase if every warp has arrived, given how many have not exited."""
        phase = self._phase
        if phase.warps and len(phase.warps) >= (phase.expected or running):
            phase.complete = True
            self._phase = BarrierPhase(self._clocks.blank())

    def leave(self, warp: int, running: int) -> None:
        """A warp that has exited counts as having arrived, once."""
        if self._phase.expected is None and warp in self._phase.warps:
            self._phase.warps.remove(warp)
        self.check(running)

    def __str__(self) -> str:
        return f"{self._name}, which {len(self._phase.warps)} of {self._phase.expected or 'all'} warps have reached"
