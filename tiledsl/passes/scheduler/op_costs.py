"""What an operation costs one warpgroup: cycles on each unit, and cycles spent waiting."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field

from tiledsl.integers import cdiv
from tiledsl.ir.nodes import Op, Value, registers
from tiledsl.ir.table import is_await, is_elementwise, is_global_access, is_reduction
from tiledsl.passes.allocation.shared_memory import scratch_bytes
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.instructions import elementwise_cycles
from tiledsl.passes.analysis.liveness import live_ranges
from tiledsl.passes.analysis.mma import TensorCores, promotes
from tiledsl.passes.analysis.producers import has_tensor_memory
from tiledsl.passes.analysis.rematerialization import rematerializable
from tiledsl.passes.analysis.tensor_memory import TensorMatrix, dot_cycles
from tiledsl.targets import WARP, WARPGROUP, Target

TENSOR, SPECIAL, ALU, SHARED, COPY = "tensor cores", "special-function unit", "ALU", "shared memory", "async copies"
TENSOR_MEMORY = "tensor memory"
_THREADS = WARP * WARPGROUP
SHUFFLE_CYCLES = 26
_REMOTE_SLOWNESS = 6
"""The cost of a round trip through DSMEM, relative to one pass over local shared memory."""


@dataclass
class Cost:
    units: Counter[str] = field(default_factory=Counter)
    stalls: int = 0
    synchronises: bool = False
    """It makes the role's warps wait for each other."""

    def __iadd__(self, other: Cost) -> Cost:
        self.units += other.units
        self.stalls += other.stalls
        self.synchronises |= other.synchronises
        return self

    @property
    def cycles(self) -> int:
        """Units work in parallel, so only the busiest counts."""
        return max(self.units.values(), default=0) + self.stalls


class Costs:
    def __init__(self, role: Op, uses: Uses, target: Target, is_pair: bool = False) -> None:
        self.is_pair = is_pair
        self.role, self.uses, self.target, self.rates = role, uses, target, target.rates
        self.warps, self.remat = role.attrs["warps"], rematerializable(role.regions[0])
        self.cores = TensorCores.of(role, target)

    def tensor(self, dot: Op) -> Counter[str]:
        """A dot takes the tensor cores for as long as it computes, or as its operands take to read."""
        if dot.name == "dot_into":  # It runs once, whatever the warpgroups.
            arithmetic, read = dot_cycles(dot, self.target, self.is_pair)
        else:
            arithmetic, read = self.cores.tilings(dot)[0].cycles(dot.operands[0], dot.operands[0].is_tile, self.target)
        return Counter({TENSOR: max(arithmetic, read), SHARED: read})

    def _shared_cycles(self, value: Value) -> int:
        count = value.layout.register_count if value.layout else 1
        return cdiv(count * value.dtype.itemsize * _THREADS, self.rates.shared_bytes)

    def of(self, op: Op) -> Cost:
        cost, latencies = Cost(), self.target.latencies
        for inner in (inner for region in op.regions for inner in region.ops):
            cost += self.of(inner)
        tiles = [value for value in (*op.results, *op.operands) if value.layout]
        count = max((value.layout.register_count for value in tiles if value.layout), default=1)
        if op.results and op.results[0] in self.remat:
            return cost
        if is_elementwise(op):
            cost.units += self._elementwise(op, count)
        elif is_reduction(op):
            modes = tiles[-1].layout.lanes if tiles[-1].layout else ()
            shuffles = int(math.log2(math.prod(mode.size for mode in modes if mode.dim == op.attrs["axis"])))
            cost += Cost(Counter({ALU: count * (1 if op.name == "reduce" else 4)}), shuffles * SHUFFLE_CYCLES)
        elif op.name == "dot_into":
            cost.units += Counter(
                {unit: cycles // cdiv(self.warps, WARPGROUP) for unit, cycles in self.tensor(op).items()}
            )
        elif op.name in ("read", "write", "rescale") and (buffer := op.operands[0]).in_tensor_memory:
            count = TensorMatrix(buffer.dtype, buffer.shape).layout(self.warps).register_count
            moved = cdiv(count * buffer.dtype.itemsize * _THREADS, self.rates.tensor_memory_bytes)
            is_rescale = op.name == "rescale"
            cost += Cost(Counter({TENSOR_MEMORY: moved * (1 + is_rescale), ALU: count * is_rescale}), latencies.barrier)
        elif op.name in ("read", "write") and tiles:
            cost += Cost(Counter({SHARED: self._shared_cycles(tiles[0])}), latencies.barrier)
        elif is_global_access(op):
            cost += Cost(Counter({ALU: 2 * count}), latencies.load if op.results and self.uses.users[op.result] else 0)
        elif op.name == "dot_async" and self.cores.obstacle(op):
            cost.units[ALU] += count * op.operands[0].shape[1]
        elif op.name == "dot_async":
            cost += Cost(self.tensor(op) + Counter({ALU: count * promotes(op)}), latencies.dot)
        elif op.name == "cluster_reduce":
            cost += Cost(
                Counter({SHARED: _REMOTE_SLOWNESS * self._shared_cycles(op.operands[0])}), latencies.load, True
            )
        elif op.name in ("wait", "copy_async"):
            cost.stalls += latencies.copy_issue
        if scratch_bytes(op, self.warps, self.uses):
            cost += Cost(
                Counter({SHARED: 2 * self._shared_cycles(tiles[0]) if tiles else 1}), 4 * latencies.barrier, True
            )
        return cost

    def _elementwise(self, op: Op, count: int) -> Counter[str]:
        each = elementwise_cycles(op, self.uses, self.remat, self.rates)
        return +Counter({unit: math.ceil(count * cycles) for unit, cycles in zip((ALU, SPECIAL), each, strict=True)})

    def peak_registers(self, elsewhere: Container[Op]) -> int:
        """Register pressure in serial order, at dots and reductions. Elementwise code needs no whole tiles live."""
        changes: Counter[int] = Counter()
        for op, value, live in live_ranges(self.role, self.uses):
            if value.layout and value not in self.remat and op not in elsewhere:
                changes[live.start] += registers(value)
                changes[live.stop] -= registers(value)
        held = peak = 0
        for op in self.role.walk():
            held += changes[self.uses.position[op]]
            peak = max(peak, held * (is_await(op) or op.name in ("dot_async", "reduce") or _passes_tensor_slot(op)))
        return peak


def _passes_tensor_slot(op: Op) -> bool:
    return op.name in ("commit", "release") and has_tensor_memory(op.operands[0])
