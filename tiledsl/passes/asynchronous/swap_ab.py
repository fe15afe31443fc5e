"""Swap-AB: compute a dot transposed, where that suits the tensor cores better.

    c = dot(a, b, acc)    =>    c = dot(b.T, a.T, acc.T).T

wgmma treats its operands differently: `a` has 64 rows at a time and may stay in registers, and `b` must be in shared
memory. So swapping saves padding for a dot with few rows, and a round trip through shared memory for one whose `b` is
computed or whose result is used transposed, as the scores are in attention's backward pass.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass

from tiledsl.ir.nodes import Block, KernelIR, Op, Value, carried, carried_args, tile_bytes
from tiledsl.ir.table import is_elementwise, is_mma, is_reduction, metadata_of, scales_of
from tiledsl.ir.types import TileType, as_rows
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.mma import TensorCores, TiledMma
from tiledsl.passes.canonical.canonicalize import clean_up
from tiledsl.passes.rewrite import Rewriter
from tiledsl.targets import WARPGROUP, Target

_MAX_DOTS = 7
_MARGIN = 1.02
"""How much the estimate must gain before a dot is swapped."""
_SCRATCH_CYCLES = 200
"""The latency of passing values between warps through shared memory."""

Sources = dict[Op, bool]
"""The dots whose results flow, element by element, into a tile, and whether transposed."""


def dots_of(kernel: KernelIR) -> list[Op]:
    return [op for op in kernel.body.walk() if op.name == "dot"]


def untransposed(value: Value) -> tuple[Value, tuple[int, ...]]:
    """The tile behind any transposes, and which of its axes each of `value`'s is."""
    axes = tuple(range(len(value.shape)))
    while op := value.made_by("transpose"):
        value, axes = op.operands[0], tuple(op.attrs["axes"][axis] for axis in axes)
    return value, axes


def parts_of(tile: Value) -> list[Value]:
    """The operands of a concatenation, or the tile whose leading axes were merged into its rows, or else itself."""
    op = tile.made_by("concatenate", "reshape")
    return op.operands if op and (op.name != "reshape" or tile.shape == as_rows(op.operands[0].shape)) else [tile]


def dot_sources(kernel: KernelIR) -> dict[Value, Sources]:
    found: dict[Value, Sources] = {}

    def follow(block: Block) -> None:
        for op in block.ops:
            for region in op.regions:
                follow(region)
            if is_mma(op) and op.results:
                found[op.result] = {op: False}
            elif op.name == "for":
                pairs = zip(op.results, op.regions[0].yields, strict=True)
                found.update({result: found[last] for result, last in pairs if last in found})
            elif _keeps_rows(op):
                whole = (v for v in op.operands if v in found and math.prod(v.shape) == math.prod(op.result.shape))
                if sources := {
                    dot: transposed != (op.name == "transpose") for v in whole for dot, transposed in found[v].items()
                }:
                    found[op.result] = dict(itertools.islice(sources.items(), _MAX_DOTS))

    follow(kernel.body)
    return found


def _keeps_rows(op: Op) -> bool:
    if op.name == "reshape":
        return len(op.result.shape) > 1 and op.result.shape[:1] == op.operands[0].shape[:1]
    return bool(op.results) and (is_elementwise(op) or op.name in ("transpose", "await"))


@dataclass(frozen=True)
class _Orientation:
    """One dot, in one orientation."""

    dot: Op
    operands: tuple[Value, Value]
    tiling: TiledMma | None


def _orient(dot: Op, swapped: bool, cores: TensorCores) -> _Orientation:
    oriented = dot
    if swapped:
        b, a, result = (Value(TileType(value.dtype, value.shape[::-1])) for value in (*dot.operands[:2], dot.result))
        oriented = Op("dot", [a, b, *dot.operands[2:]], dot.attrs, results=[result])
    tiling = None if cores.obstacle(oriented) else cores.tilings(oriented)[0]
    return _Orientation(oriented, (dot.operands[swapped], dot.operands[not swapped]), tiling)


def choose_swaps(kernel: KernelIR, warps: int, target: Target) -> tuple[int, ...]:
    """The numbers of the dots to swap, found by trying every combination on an estimate of the tensor cores' time."""
    dots = dots_of(kernel)
    if not 0 < len(dots) <= _MAX_DOTS or warps % WARPGROUP:
        return ()
    uses, sources = Uses(kernel), dot_sources(kernel)
    cores = TensorCores(kernel.body, warps, target)
    orientations = {dot: (_orient(dot, False, cores), _orient(dot, True, cores)) for dot in dots}
    weight = {op: uses.frequency(op) for op in kernel.body.walk()}
    reductions = [op for op in kernel.body.walk() if is_reduction(op) and op.operands[0] in sources]
    merges = [value for value, found in sources.items() if len(found) > 1 and value.op]

    def through_shared(value: Value) -> int:
        return 2 * tile_bytes(value) // target.rates.shared_bytes + _SCRATCH_CYCLES

    def cost(swaps: dict[Op, bool]) -> float:
        def transposes(value: Value) -> set[bool]:
            return {transposed != swaps[dot] for dot, transposed in sources.get(value, {}).items()}

        total = 0
        for dot, swapped in swaps.items():
            oriented = orientations[dot][swapped]
            if swapped and metadata_of(dot):
                return math.inf
            if not oriented.tiling:
                total += weight[dot] * math.prod(dot.result.shape) * dot.operands[0].shape[1]
                continue
            tiles = [untransposed(value)[0] for value in oriented.operands]
            inner = (parts_of(tile) if uses.loop_of(tile) is uses.loop_of(dot) else [] for tile in tiles)
            computed = [not all(part.made_by("load") for part in parts) for parts in inner]
            by_rows = all(
                (s := orientations[d][swaps[d]].tiling) and s.by_columns == 1
                for d in (dot, *sources.get(oriented.operands[0], ()))
            )
            in_registers = (
                computed[0] and tiles[0].dtype.bits == 16 and by_rows and transposes(oriented.operands[0]) <= {swapped}
            )
            cycles = max(oriented.tiling.cycles(oriented.dot.operands[0], in_registers, target)) * warps // WARPGROUP
            written = itertools.compress(tiles, (computed[0] and not in_registers, computed[1]))
            total += weight[dot] * (cycles + sum(map(through_shared, written)))
        total += sum(
            weight[op] * _SCRATCH_CYCLES for op in reductions if (op.attrs["axis"] == 1) in transposes(op.operands[0])
        )
        total += max(
            (weight[v.op] * 2 * through_shared(v) for v in merges if v.op and len(transposes(v)) > 1), default=0
        )
        return total * _MARGIN ** sum(swaps.values())

    combinations = itertools.product((False, True), repeat=len(dots))
    best = min(combinations, key=lambda swaps: cost(dict(zip(dots, swaps, strict=True))))
    return tuple(number for number, swapped in enumerate(best) if swapped)


def swap_ab(kernel: KernelIR, numbers: Collection[int]) -> KernelIR:
    return clean_up(_SwapAB(kernel, numbers).run()) if numbers else kernel


class _SwapAB(Rewriter):
    def __init__(self, kernel: KernelIR, numbers: Collection[int]) -> None:
        super().__init__(kernel)
        self.swapped = {dot for number, dot in enumerate(dots_of(kernel)) if number in numbers}

    def _transpose(self, value: Value) -> Value:
        return self.builder.emit("transpose", value, axes=(1, 0))

    def visit(self, op: Op) -> None:
        if op in self.swapped:
            a, b, *acc = (self._transpose(self.get(value)) for value in op.operands[:3])
            result = self.builder.op("dot", [b, a, *acc, *map(self.get, scales_of(op)[::-1])], op.attrs).result
            result.name, self.values[op.result] = op.result.name, self._transpose(result)
        elif op.name == "for" and any(value.op in self.swapped for value in op.regions[0].yields):
            self._carry_transposed(op)
        else:
            self.copy(op)

    def _carry_transposed(self, op: Op) -> None:
        """An accumulator is carried transposed, as its dot makes it, so that the transposes cancel within the loop."""
        (body,) = op.regions
        transposed = [value.op in self.swapped for value in body.yields]

        def each(values: list[Value]) -> list[Value]:
            return [self._transpose(value) if swap else value for value, swap in zip(values, transposed, strict=True)]

        initial = each([self.get(value) for value in carried(op)])
        args = [Value(value.type, arg.name) for value, arg in zip(initial, carried_args(op, body), strict=True)]
        with self.new_region(body.args[:1], args) as new:
            self.bind(body.args[1:], each(args))
            new.yields = each(self.inline(body))
        self.bind(op.results, each(self.copy(op, [*map(self.get, op.operands[:3]), *initial], [new]).results))
