"""Hazards on the registers that wgmma instructions in flight hold.

The emulator computes a wgmma when it is issued, so only these rules catch a kernel that uses a result without waiting.
"""

from typing import NamedTuple

from .errors import EmulationError
from .lanes import Array
from .program import Program, Registers, Step


class Hold(NamedTuple):
    group: int
    site: int
    shape: str | None  # of the wgmma, for an accumulator; None for an A operand
    copied: bool = False  # another register stands for the same value, so this name is free for reuse
    done: bool = False  # waited for, and watched only until its first use, after which a wgmma needs a fence again


class InFlight:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.held: dict[int, Hold] = {}
        self.committed = 0
        # Values are told apart by identity: a `mov` keeps it, and every other write makes a new array.
        self._fenced: Registers | None = None
        self._results: dict[int, Array] = {}
        self._used: set[int] = set()

    def fence(self, registers: Registers) -> None:
        self._fenced = registers.copy()
        self._results, self._used = {}, set()

    def issue(self, registers: Registers, accumulator: list[int], a: list[int], shape: str, site: int) -> None:
        if self._fenced is None:
            raise EmulationError("race", "the first wgmma of a warpgroup needs a wgmma.fence before it")
        fenced = self._fenced
        moved = {id(registers[r]) for r in accumulator + a if registers[r] is not fenced[r]} - self._results.keys()
        if moved and moved.difference(map(id, fenced)):
            raise EmulationError("race", "a register of this wgmma was written after the last wgmma.fence")
        if not self._used.isdisjoint(accumulator):
            raise EmulationError("race", "the accumulator of this wgmma was read after the last wgmma.fence")
        for group, role in (accumulator, shape), (a, None):
            hold = Hold(self.committed, site, role)
            for register in group:
                earlier = self.held.get(register)
                if earlier and not earlier.done and earlier.shape != role:
                    raise self._touched("uses", earlier)
                self.held[register] = hold

    def produced(self, values: list[Array]) -> None:
        self._results.update(zip(map(id, values), values, strict=True))

    def wait(self, pending: int) -> None:
        oldest = self.committed - pending
        for register, hold in list(self.held.items()):
            if hold.group < oldest and (hold.shape is None or hold.copied):
                del self.held[register]
            elif hold.group < oldest and not hold.done:
                self.held[register] = Hold(hold.group, hold.site, hold.shape, done=True)

    def touch(self, step: Step, registers: Registers) -> None:
        """Checks an instruction, other than wgmma, that names a held register."""
        held = self.held
        for register in step.reads + step.writes:
            if register in held and held[register].done:
                del held[register]
                if not step.is_copy:
                    self._used.add(register)
        if step.is_copy and step.reads[-1] in held:
            # ptxas gives both names one register, so no value moves.
            source = step.reads[-1]
            held[source] = held[step.writes[0]] = held[source]._replace(copied=True)
            return
        if step.is_copy and registers[step.reads[-1]] is registers[step.writes[0]]:
            return
        for register in step.reads:
            if register in held:
                raise self._touched("reads", held[register])
        for register in step.writes:
            hold = held.pop(register, None)
            if hold and not hold.copied:
                raise self._touched("overwrites", hold)

    def _touched(self, verb: str, hold: Hold) -> EmulationError:
        role = "the accumulator" if hold.shape else "an A register"
        owner = self._program.describe(hold.site)
        return EmulationError("race", f"this instruction {verb} {role} of {owner}, which has not been waited for")
