"""A decoded kernel: a flat list of steps over one numbered register file."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .errors import EmulationError, Position
from .lanes import Array, Lanes

if TYPE_CHECKING:
    from .machine import Warpgroup

# Arrays in the register file are replaced, never changed, so a copy of a register is a copy of a reference.
Registers = list[Array]

# Computes all 128 lanes from registers alone. The scheduler keeps the old values of inactive lanes.
Compute = Callable[[Registers], None]

# Acts for the active lanes. Returns the lanes, in whole warps, that must try again later, if there are any.
Effect = Callable[["Warpgroup", Lanes], int | None]

EXIT = -1


def assign(registers: Registers, targets: Iterable[int], values: Iterable[Array]) -> None:
    """Values that have no target are dropped, as the predicate of a `shfl.sync` may be."""
    for target, value in zip(targets, values, strict=False):
        registers[target] = value


@dataclass(slots=True)
class Step:
    """One of `compute`, `effect` and `target` is set. A target is the index of a step, or EXIT."""

    opcode: str
    line: int
    position: Position | None
    guard: int | None
    negated: bool
    reads: list[int]
    writes: list[int]
    compute: Compute | None = None
    effect: Effect | None = None
    target: int | None = None
    is_copy: bool = False  # a plain `mov` between registers
    synchronises: bool = False  # other threads may be able to go on after it


@dataclass(frozen=True)
class Symbol:
    """A variable. Space "dynamic" is the shared memory that the launch sizes."""

    space: str
    offset: int
    size: int


@dataclass(frozen=True)
class Program:
    steps: list[Step]
    registers: Registers  # the initial file, which also holds every literal
    specials: dict[str, int]  # the registers that stand for %tid.x and its like
    addresses: dict[tuple[str, int, int], int]  # (space, offset, width) to the register with that address
    parameters: list[Symbol]
    directives: dict[str, list[int]]
    data: bytes  # the initial `.global` and `.const` variables
    pointers: dict[int, int]  # the places in `data` that point into it
    local_bytes: int
    dynamic_start: int
    ranks: list[int]  # see control_flow
    loop_ends: dict[int, int]
    joins: frozenset[int]
    origins: Array  # a number for each step, equal for steps of one source position

    def describe(self, site: int) -> str:
        step = self.steps[site]
        source = f"{step.position.file}:{step.position.line}, " if step.position else ""
        return f"`{step.opcode}` ({source}PTX line {step.line})"

    def located(self, error: EmulationError, site: int) -> EmulationError:
        return error.at(self.steps[site].line, self.steps[site].position)
