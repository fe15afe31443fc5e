"""What advice is drawn from."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from tiledsl.diagnostics import Code, Diagnostic, Location, Related
from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.table import is_mma
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.instruction_selection import InstructionSelection
from tiledsl.passes.analysis.obstacle import Obstacle
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.passes.analysis.references import Reference
from tiledsl.passes.scheduler.cost_model.lowered import blocks_per_sm
from tiledsl.targets import VECTOR_BYTES, Target


@dataclass(frozen=True)
class Compiled:
    kernel: KernelIR
    """Scheduled."""
    target: Target
    is_by_hand: bool
    serial_loops: Mapping[Op, Obstacle]
    """Those of the kernel as it was lowered that the solver could not take."""
    warps: int
    registers: int
    shared_bytes: int
    spill_bytes: int
    serialised: str | None

    @cached_property
    def uses(self) -> Uses:
        return Uses(self.kernel)

    @cached_property
    def ranges(self) -> RangeAnalysis:
        return RangeAnalysis(self.kernel)

    @cached_property
    def selected(self) -> InstructionSelection:
        return InstructionSelection(self.kernel, self.ranges, self.uses, self.target)

    @property
    def ops(self) -> Iterator[Op]:
        return self.kernel.body.walk()

    @property
    def has_dots(self) -> bool:
        return any(map(is_mma, self.ops))

    @property
    def resident_warps(self) -> int:
        return self.warps * int(blocks_per_sm(self.warps, self.registers, self.shared_bytes, self.target))

    def elements(self, op: Op, value: Value) -> int:
        """How many an operation handles in an iteration of the grid."""
        return self.uses.frequency(op) * math.prod(value.shape)


def is_short_gather(ref: Value, compiled: Compiled) -> bool:
    """Whether it takes whole rows of less than a vector from positions that data gives, such as points in space.

    Only the data says how far apart those lie. Mostly L1 serves them, so they cost instructions and not bandwidth.
    """
    reference = Reference.of(ref, compiled.ranges)
    if (dim := reference.contiguous_dim) is None or reference.shape[dim] * ref.dtype.itemsize >= VECTOR_BYTES:
        return False
    rows = [each.value for each in reference.gathers]
    return reference.ends_with_row and any(value.made_by("load") for value in compiled.uses.sources(rows))


def advice_at(location: Location | None, code: Code, effect: str, obstacle: Obstacle) -> Diagnostic:
    return Diagnostic(code, f"{effect}: {obstacle.cause}", location, obstacle.remedy, severity="advice")


def described(tile: Value) -> str:
    kind = f"{'x'.join(map(str, tile.shape))} {tile.dtype}"
    return f"`{tile.name}` ({kind})" if tile.name else f"a {kind} tile"


def once(advice: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Other lines with the same advice become related places of the first."""
    alike: dict[object, dict[object, Diagnostic]] = {}
    for each in advice:
        alike.setdefault((each.code, each.message), {}).setdefault((each.file, each.line), each)
    return [
        replace(first, related=tuple(Related(other.location, "also here") for other in others if other.location))
        for first, *others in (lines.values() for lines in alike.values())
    ]
