"""How many warps share the tiles of a kernel that leaves the tensor cores idle.

With fewer, each thread has more elements: fewer values change threads, shifted loads share more vectors, and addresses
and bounds are computed less often. With more, each thread needs fewer registers, and fewer blocks share L2.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Protocol, TypeVar

from tiledsl.ir.nodes import Block, KernelIR, registers
from tiledsl.ir.table import is_mma, is_serial_loop
from tiledsl.passes.analysis.alias import last_passes
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.mma import TensorCores
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.passes.analysis.references import Reference
from tiledsl.passes.layout.costs import LayoutCosts
from tiledsl.passes.layout.propagation import Propagation
from tiledsl.passes.plan import Structure
from tiledsl.passes.scheduler.candidate import Candidate, candidate_for
from tiledsl.targets import WARP, Target

_FEWER = 0.95
"""Half of the warps must bring the cost down to this share."""
_TO_STAY_IN_L2 = 1.12
"""Where a row is read twice, twice the warps may raise the cost this much."""
_FULL_OCCUPANCY, _FOR_EACH_REGISTER = 64, 0.002
"""Each register beyond these hides less latency, which adds about this share of the time."""
_MANY_LOADED = 32
_MOST_REGISTERS = 160
_MOST_WARPS = 16
_TO_HIDE_LATENCY, _TO_HIDE_GATHERS = 8, 32
"""Warps on an SM. A loop cannot load ahead from positions that it has yet to load, so that takes more."""
_WORTH_A_VARIANT = 0.8


class Assembled(Protocol):
    @property
    def registers(self) -> int: ...
    @property
    def slowdown(self) -> float: ...


Built = TypeVar("Built", bound=Assembled)


def default_warps(kernel: KernelIR, target: Target, least: int = 8) -> int:
    """About `least` elements a thread, and up to 32 for larger tiles.

    With only one large tile in memory a thread can hold 64, and smaller blocks overlap each other's waits better.
    """
    tiles = [result for op in kernel.body.walk() for result in op.results if result.is_tile]
    largest = max((math.prod(tile.shape) for tile in tiles), default=1)
    has_dot = any(is_mma(op) for op in kernel.body.walk())
    held = sum(math.prod(tile.shape) == largest for tile in tiles if tile.made_by("load", *is_serial_loop))
    each, most, warps = 128 if has_dot else 64 if held == 1 else 32, target.max_warps // (1 + has_dot), 1
    while largest > warps * WARP * (least if warps < (8 if has_dot else 4) else each) and warps < most:
        warps *= 2
    return warps


def is_free_to_choose(candidate: Candidate) -> bool:
    context, constraints = candidate.context, candidate.constraints
    is_told = constraints.warps or constraints.plan or candidate.structure.prefetch or context.split > 1
    return not is_told and not any(map(is_mma, context.kernel.body.walk()))


def better_warps(first: Candidate) -> Candidate:
    """Halve the warps while that pays, or double them for a kernel that reads its rows twice."""
    best = _Estimate(first)
    while best.rereads and (more := best.times(2)) and more.cycles < _TO_STAY_IN_L2 * best.cycles:
        best = more
    while best.warps <= first.structure.warps and not best.rereads and best.may_halve:
        if not (fewer := best.times(0.5)) or fewer.cycles > _FEWER * best.cycles:
            break
        best = fewer
    return best.candidate


def with_enough_warps(first: Candidate, built: Built, build: Callable[[Candidate], Built | None]) -> Built:
    """ptxas interleaves a thread's loads and elements, and only it knows what that leaves of the occupancy."""
    best = _Estimate(first)
    if not best.may_be_crowded and best.warps >= default_warps(first.context.kernel, first.target):
        return built
    while best.as_built(built) > best.cycles and (more := best.times(2)) and more.cycles < best.as_built(built):
        if not (wider := build(more.candidate)) or more.as_built(wider) >= best.as_built(built):
            break
        best, built = more, wider
    return built


def warps_to_hide_latency(kernel: KernelIR) -> int:
    uses, looping = Uses(kernel), {op for loop in filter(is_serial_loop, kernel.body.walk()) for op in loop.walk()}
    loads = {op.result: op.operands[0] for op in looping if op.name == "load" and op.result.is_tile}
    positions = uses.sources(index.value for ref in loads.values() for index in Reference.of(ref).gathers)
    return _TO_HIDE_LATENCY if positions.isdisjoint(loads) else _TO_HIDE_GATHERS


def warps_for_few_blocks(first: Candidate, blocks_per_sm: float) -> int:
    """A grid that leaves an SM few warps runs at the pace of each, so more pay even if they add work."""
    enough = warps_to_hide_latency(first.context.kernel)

    def time(estimate: _Estimate) -> float:
        return estimate.cycles / min(estimate.warps * max(blocks_per_sm, 1), enough)

    best = _Estimate(first)
    while (more := best.times(2)) and time(more) < _WORTH_A_VARIANT * time(best):
        best = more
    return best.warps


class _Estimate:
    def __init__(self, candidate: Candidate) -> None:
        self.candidate, self.warps, kernel = candidate, candidate.structure.warps, candidate.lowered.kernel
        (role,), uses = kernel.roles, Uses(kernel)
        cores = TensorCores.of(role, candidate.target)
        costs = LayoutCosts(kernel, Propagation(role.regions[0], cores, RangeAnalysis(kernel), (), ()), uses)
        self.cycles = costs.with_overheads()
        tiles = [result for op in role.walk() for result in op.results if result.layout]
        loaded: Counter[Block] = Counter()
        for tile in (tile for tile in tiles if tile.made_by("load")):
            loaded[uses.block[tile]] += registers(tile)
        computes = self.cycles > 2 * costs.cycles(0, 0) and sum(map(registers, tiles)) > _MOST_REGISTERS
        self.may_be_crowded = computes or max(loaded.values(), default=0) >= _MANY_LOADED
        loops = list(filter(is_serial_loop, role.walk()))
        ahead = (v for loop in loops for v in loop.regions[-1].yields if v.is_tile and v.made_by("load"))
        self.prefetches = any(ahead) and not computes
        carried = max((sum(map(registers, loop.results)) for loop in loops), default=0)
        held = max(candidate.peak_registers, carried + max(map(registers, tiles), default=0))
        self.may_halve = 2 * held <= _MOST_REGISTERS and costs.cycles(0, 0) < _FEWER * self.cycles
        again = (op.result for op in last_passes(kernel, uses) if op.name == "load")
        self.rereads = max(map(registers, again), default=0) >= 8  # Half of them is still a whole vector.

    def times(self, factor: float) -> _Estimate | None:
        if not 1 <= (warps := int(self.warps * factor)) <= _MOST_WARPS:
            return None
        other = candidate_for(self.candidate.context, Structure(warps))
        return _Estimate(other) if other.least_bytes <= other.target.shared.bytes else None

    def as_built(self, built: Assembled) -> float:
        """A loop that loads ahead hides memory's latency by itself."""
        extra = 0 if self.prefetches else max(built.registers - _FULL_OCCUPANCY, 0)
        return self.cycles * built.slowdown * (1 + _FOR_EACH_REGISTER * extra)
