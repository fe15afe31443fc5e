"""Whether a dot can use the tensor cores, and how warps share it, for whichever MMA atom the target has.

Teams of warps share a dot by rows and then by columns, and any that are left over repeat the work of others. With
wgmma, 8 warps are 2 teams, and each takes 64 rows of a 128x256 dot. With `mma.sync` they are 8 teams that load their
own operands, so each takes the 64x64 square, which reads the least.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from tiledsl.integers import cdiv, round_up
from tiledsl.ir import dtypes
from tiledsl.ir.dtypes import DType
from tiledsl.ir.layouts import Layout, Mode, SharedLayout
from tiledsl.ir.nodes import Block, KernelIR, Op, Value
from tiledsl.ir.table import is_elementwise, is_mma, is_reduction, metadata_of, scales_of
from tiledsl.ir.types import Shape
from tiledsl.passes.analysis.obstacle import Obstacle
from tiledsl.passes.analysis.references import Storage, View
from tiledsl.targets import WARPGROUP, Target
from tiledsl.targets.records import MmaAtom

_MAX_PADDING_BYTES = 48 << 10
_SPARSE_K = 32
"""A sparse instruction reads so many 16-bit elements of `b` along K, which must lie in one panel."""


def k_step(atom: MmaAtom, dtype: DType) -> int:
    return atom.k_bytes // dtype.itemsize


def needs_k_major(atom: MmaAtom, dtype: DType) -> bool:
    return dtype.bits != atom.transposed_bits


def promotes(dot: Op) -> bool:
    """Whether its fp8 partial sums move to float32 registers on the way, which makes the dot synchronous."""
    return dot.operands[0].dtype.is_fp8 and dot.attrs["precision"] != "fast" and not scales_of(dot)


@dataclass(frozen=True)
class TiledMma:
    """How teams of warps repeat an atom to cover a dot."""

    atom: MmaAtom
    by_rows: int
    by_columns: int
    repeats: int
    """Teams along M, teams along N, and teams that duplicate each share."""
    row_blocks: int
    """For each team, of `atom.rows` rows."""
    columns: int
    """For each team."""
    run: int = 0
    """Neighbouring columns that a team has before the next team's start; 0 for all of its own."""

    @property
    def work(self) -> int:
        return self.row_blocks * self.columns

    @property
    def padded_shape(self) -> Shape:
        return self.by_rows * self.row_blocks * self.atom.rows, self.by_columns * self.columns

    @property
    def accumulator(self) -> Layout:
        run = self.run or self.columns
        further = Mode(self.columns // run, 1, run * self.by_columns)
        return self._layout(run, further, Mode(self.by_columns, 1, run))

    def first_operand(self, k: int) -> Layout:
        """The layout of a 16-bit `a` in registers, which is that of an accumulator of its shape."""
        return self._layout(round_up(k, 16), Mode(1), Mode(self.by_columns))

    def _layout(self, columns: int, further: Mode, across: Mode) -> Layout:
        blocks = Mode(self.row_blocks, 0, self.atom.rows * self.by_rows)
        return Layout(
            (Mode(2, 1, 1), Mode(2, 0, 8), Mode(columns // 8, 1, 8), further, blocks),
            (Mode(4, 1, 2), Mode(8, 0, 1)),
            (Mode(self.atom.warps * self.by_rows, 0, self.atom.warp_rows), across, Mode(self.repeats)),
        )

    def cycles(self, a: Value, a_in_registers: bool, target: Target) -> tuple[int, int]:
        """For one warpgroup's share: cycles of arithmetic, and of reading shared memory."""
        rows, k = self.row_blocks * self.atom.warp_rows * WARPGROUP, round_up(a.shape[1], k_step(self.atom, a.dtype))
        # The instruction reads `b` again for each block of rows, or else each warp loads it once.
        columns = self.columns * (self.row_blocks if self.atom.reads_shared else WARPGROUP)
        read = (rows * (not a_in_registers) + columns) * k * a.dtype.itemsize
        flop = 2 * rows * self.columns * k
        if self.atom.teams > 1:
            blocks = self.row_blocks * self.by_rows
            instructions = cdiv(blocks, self.atom.teams)
            flop, read = (
                flop * instructions * self.atom.teams // blocks,
                read - columns * k * a.dtype.itemsize * (blocks - instructions) // blocks,
            )
        return flop * a.dtype.bits // (16 * target.rates.tensor_flop), read // target.rates.shared_bytes


def _tilings(atom: MmaAtom, dot: Op, warps: int, whole_rows: bool, share: int = 0) -> list[TiledMma]:
    """Those with the least work for each team first."""
    teams, (m, n), found = warps // atom.warps, dot.result.shape, []
    multiple = atom.integer_columns if dot.operands[0].dtype.is_integer else atom.columns
    for by_rows in range(min(teams, cdiv(m, atom.rows)), 0, -1):
        for by_columns in range(1, teams // by_rows + 1):
            repeats, left = divmod(teams, by_rows * by_columns)
            if not left and (by_columns == 1 or n % ((share or atom.column_share) * by_columns) == 0):
                blocks, columns = cdiv(m, atom.rows * by_rows), round_up(n // by_columns, multiple)
                # Warps that load their own operands interleave, so a slice of the result is registers of every thread.
                run = atom.column_share * (by_columns > 1 and not atom.reads_shared)
                found.append(TiledMma(atom, by_rows, by_columns, repeats, blocks, columns, run))
    if not atom.reads_shared:
        found.sort(key=lambda each: (each.by_columns * whole_rows, each.row_blocks * atom.rows + each.columns))
    found.sort(key=lambda each: each.work)
    if (other := atom.runs_layouts_of) and warps % other.warps == 0:
        theirs = _tilings(other, dot, warps, False, other.column_share // 2)
        found += [replace(each, atom=atom, by_rows=each.by_rows * other.warps // atom.warps) for each in theirs]
    return found


def _wants_whole_rows(body: Block) -> bool:
    """Whether a dot's result is reduced or multiplied again, which stays in registers if a warp holds whole rows."""
    results: set[Value] = set()
    for op in body.walk():
        if (is_mma(op) or is_reduction(op)) and results.intersection(op.operands[:2]):
            return True
        passes_on = is_elementwise(op) or op.name in ("await", "transpose")
        if is_mma(op) or (passes_on and results.intersection(op.operands)):
            results.update(op.results)
        elif op.name == "for" and any(map(is_mma, op.walk())):
            results.update(op.results, op.regions[0].args[1:])
    return False


def planning_target(kernel: KernelIR, target: Target, tcgen05: bool) -> Target:
    """The target as it looks to the choices of tile sizes, warps and swaps, which come before any dot is lowered."""
    if not (tcgen05 and (memory := target.tensor_memory)):
        return target
    planned = replace(target, mma=memory.mma, rates=replace(target.rates, tensor_flop=memory.tensor_flop))
    cores = TensorCores(Block(), WARPGROUP, planned)
    return planned if any(is_mma(op) and not cores.obstacle(op) for op in kernel.body.walk()) else target


class TensorCores:
    """The tensor cores as one role's dots see them."""

    def __init__(self, body: Block, warps: int, target: Target) -> None:
        self.warps, self.target, self.atom = warps, target, target.mma
        self._dots = [op for op in body.walk() if is_mma(op) and op.results] if self.atom.reads_shared else []
        self._whole_rows = not self.atom.reads_shared and _wants_whole_rows(body)

    @staticmethod
    def of(role: Op, target: Target) -> TensorCores:
        return TensorCores(role.regions[0], role.attrs["warps"], target)

    def obstacle(self, dot: Op) -> Obstacle | None:
        """Why a dot cannot use them, whatever its layouts."""
        atom, (a, b) = self.atom, dot.operands[:2]
        if scales_of(dot) and not atom.takes_scales:
            return Obstacle(f"those of {self.target.name} take no scales", "`dequantize` the operands")
        if metadata_of(dot) and not atom.takes_sparse:
            return Obstacle(f"those of {self.target.name} take no metadata", "`decompress` the operand")
        if a.dtype.name not in atom.dtypes and not scales_of(dot):
            return Obstacle(
                f"those of {self.target.name} do not multiply {a.dtype}",
                "convert the operands to 16 bits, if that is accurate enough",
            )
        if a.dtype == dtypes.float32 and dot.attrs["precision"] != "tf32":
            return Obstacle(
                'they do not multiply float32 without precision="tf32"',
                'pass `precision="tf32"` to `tile.dot`, or convert the operands to 16 bits',
            )
        if self.warps % atom.warps:
            return Obstacle(f"they need a multiple of {atom.warps} warps", f"use {atom.warps} warps, or a multiple")
        (m, k), n = a.shape, b.shape[1]
        padded = (round_up(m, atom.rows * (atom.teams if m > atom.rows else 1)) + round_up(n, atom.columns)) * round_up(
            k, k_step(atom, a.dtype)
        )
        if (padded - (m + n) * k) * a.dtype.itemsize > _MAX_PADDING_BYTES:
            return Obstacle(
                "padding its operands would take too much shared memory",
                "make the sizes of the dot multiples of 64, 8 and 16",
            )
        return None

    def tilings(self, dot: Op) -> list[TiledMma]:
        """The ways to share a dot, the best first.

        Teams that divide a wide accumulator's columns divide its scores too, rather than repeat them.
        """
        found = _tilings(self.atom, dot, self.warps, self._whole_rows)
        if found[0].repeats > 1 and self._has_wide_dot:
            return _tilings(self.atom, dot, self.warps, self._whole_rows, self.atom.column_share // 2)
        return found

    @cached_property
    def _has_wide_dot(self) -> bool:
        tilings = (_tilings(self.atom, dot, self.warps, False)[0] for dot in self._dots if not self.obstacle(dot))
        return any(each.by_columns > 1 and each.columns > self.atom.max_columns // 2 for each in tilings)

    def runs_asynchronously(self, dot: Op) -> bool:
        return self.atom.is_async and not self.obstacle(dot) and not promotes(dot)

    def plan(self, dot: Op, layouts: dict[Storage, SharedLayout]) -> TiledMma | Obstacle:
        """How a `dot_async` whose layouts are known runs on them, or the reason why it cannot."""
        if obstacle := self.obstacle(dot):
            return obstacle
        tiling = next((each for each in self.tilings(dot) if each.accumulator == dot.result.layout), None)
        if tiling is None:
            return Obstacle(
                "its result does not have the layout of an accumulator", "leave the layouts to the compiler"
            )
        for operand, k_dim, extent in zip(dot.operands[:2], (1, 0), tiling.padded_shape, strict=True):
            if operand.is_tile:
                if operand.dtype.bits != 16 or operand.layout != tiling.first_operand(operand.shape[1]):
                    return Obstacle(
                        "its first operand is in registers, in a layout that they cannot read", "write it to a buffer"
                    )
                continue
            view = View.of(operand)
            layout = layouts[view.storage]
            is_cut = k_dim == 0 and tiling.by_columns > 1 and self.atom.reads_shared and layout.axis == view.axes[1]
            if is_cut and tiling.columns % layout.panel:
                return Obstacle(
                    "a team's columns start within a panel of an operand", "leave the layouts to the compiler"
                )
            is_sparse_k_major = metadata_of(dot) and k_dim == 0 and layout.axis == view.axes[0]
            if is_sparse_k_major and math.gcd(layout.panel, view.grain(layout.axis)) % _SPARSE_K:
                return Obstacle("a sparse dot's `b` is swizzled or cut too finely", "leave the layouts to the compiler")
            if obstacle := buffer_obstacle(self.atom, view, layouts[view.storage], k_dim, extent):
                return obstacle
        return scales_obstacle(dot, layouts) or tiling


def buffer_obstacle(atom: MmaAtom, view: View, layout: SharedLayout, k_dim: int, extent: int) -> Obstacle | None:
    k_axis, other_axis, step = view.axes[k_dim], view.axes[1 - k_dim], k_step(atom, view.dtype)
    if not layout.swizzle:
        return Obstacle("an operand's buffer is not swizzled", "leave the layouts to the compiler")
    if layout.axis != k_axis and needs_k_major(atom, view.dtype):
        return Obstacle(f"they need {view.dtype} operands to be contiguous along K", "store that operand transposed")
    room = {
        1 - layout.axis: layout.rows(view.storage_shape),
        layout.axis: layout.panels(view.storage_shape) * layout.panel,
    }
    k, k_start, start = view.shape[k_dim], view.starts[k_axis], view.starts[other_axis]
    if view.grain(k_axis) % step or view.grain(other_axis) % (layout.panel if layout.axis == other_axis else 8):
        return Obstacle(
            "an operand is a view that starts within an instruction's block",
            "start each view at a multiple of 8 rows and of 32 bytes; copy shifted rows into their own slots",
        )
    if view.travel(other_axis) and extent > view.shape[1 - k_dim]:
        return Obstacle(
            "an operand is a moving view that is smaller than an instruction's block",
            "make the sizes of the dot multiples of 64, 8 and 16",
        )
    padded_with_zeros = k % step == 0 or k_start + k == view.storage_shape[k_axis]
    if not padded_with_zeros or k_start + round_up(k, step) > room[k_axis] or start + extent > room[other_axis]:
        return Obstacle(
            "an operand's buffer is not padded to whole instructions",
            "make the sizes of the dot multiples of 64, 8 and 16",
        )
    return None


def scales_obstacle(dot: Op, layouts: dict[Storage, SharedLayout]) -> Obstacle | None:
    for view in map(View.of, [metadata] if (metadata := metadata_of(dot)) else scales_of(dot)):
        if (
            view.shape != view.storage_shape
            or view.axes != tuple(range(len(view.shape)))
            or layouts[view.storage] != SharedLayout(len(view.shape) - 1, view.shape[-1])
        ):
            cause = f"its {'metadata is' if metadata else 'scales are'} not a whole buffer in row-major order"
            return Obstacle(cause, "leave the layouts to the compiler")
    return None
