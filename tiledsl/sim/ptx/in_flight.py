"""The registers that wgmma instructions hold.

A product is computed when it is issued, so these rules are all that stands between a kernel and a result that it
never waited for.
"""

from typing import NamedTuple

from .errors import EmulationError
from .lanes import Array
from .program import Program, Registers, Step


class Hold(NamedTuple):
    group: int
    site: int
    shape: str | None  # of the product, for an accumulator; None for an A operand
    copied: bool = False  # another register stands for the same value, so this name is free for reuse


class InFlight:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.held: dict[int, Hold] = {}
        self.committed = 0
        # Values are told apart by identity: a `mov` keeps it, and every other write makes a new array.
        self._fenced: Registers | None = None
        self._products: dict[int, Array] = {}

    def fence(self, registers: Registers) -> None:
        self._fenced = registers.copy()
        self._products = {}

    def issue(self, registers: Registers, accumulator: list[int], a: list[int], shape: str, site: int) -> None:
        if self._fenced is None:
            raise EmulationError("race", "the first wgmma of a warpgroup needs a wgmma.fence before it")
        fenced = self._fenced
        moved = {id(registers[r]) for r in accumulator + a if registers[r] is not fenced[r]} - self._products.keys()
        if moved and moved.difference(map(id, fenced)):
            raise EmulationError("race", "a register of this wgmma was written after the last wgmma.fence")
        for group, role in (accumulator, shape), (a, None):
            hold = Hold(self.committed, site, role)
            for register in group:
                earlier = self.held.get(register)
                if earlier and earlier.shape != role:
                    raise self._touched("uses", earlier)
                self.held[register] = hold

    def produced(self, values: list[Array]) -> None:
        self._products.update(zip(map(id, values), values, strict=True))

    def wait(self, pending: int) -> None:
        oldest = self.committed - pending
        for register in [register for register, hold in self.held.items() if hold.group < oldest]:
            del self.held[register]

    def touch(self, step: Step, registers: Registers) -> None:
        """Checks an instruction, other than wgmma, that names a held register."""
        held = self.held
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
