"""The state of mbarriers, and of the barriers that count whole warps."""

from dataclasses import dataclass, field

from .clocks import TICK, Clocks
from .errors import EmulationError
from .lanes import Array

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
        self.initialised = (0, 0)  # the write that made it, as the shadow has it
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
class Meeting:
    """One use of a WarpBarrier."""

    clock: Array
    expected: int | None = None  # warps; None for all that have not exited
    warps: list[int] = field(default_factory=list)
    votes: list[bool] = field(default_factory=list)  # for bar.red
    complete: bool = False


class WarpBarrier:
    """A named barrier of a block, or the barrier of a cluster."""

    def __init__(self, name: str, clocks: Clocks) -> None:
        self._name, self._clocks = name, clocks
        self._meeting = Meeting(clocks.blank())

    def arrive(self, warp: int, expected: int | None, running: int) -> Meeting:
        meeting = self._meeting
        if meeting.warps and (expected or running) != (meeting.expected or running):
            raise EmulationError("invalid", f"this warp expects {expected or 'all'} warps at {self}")
        if warp in meeting.warps:
            raise EmulationError("race", f"{self._clocks.name(1 + warp)} arrives a second time at {self}")
        meeting.expected = expected
        meeting.warps.append(warp)
        self._clocks.release(warp, meeting.clock)
        self.check(running)
        return meeting

    def check(self, running: int) -> None:
        """Completes the meeting if everyone is there, given how many warps have not exited."""
        meeting = self._meeting
        if meeting.warps and len(meeting.warps) >= (meeting.expected or running):
            meeting.complete = True
            self._meeting = Meeting(self._clocks.blank())

    def leave(self, warp: int, running: int) -> None:
        """A warp that has exited counts as having arrived, once."""
        if self._meeting.expected is None and warp in self._meeting.warps:
            self._meeting.warps.remove(warp)
        self.check(running)

    def __str__(self) -> str:
        return f"{self._name}, which {len(self._meeting.warps)} of {self._meeting.expected or 'all'} warps have reached"
