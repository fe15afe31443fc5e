"""What Hopper's tensor-core instruction needs of a dot: dtypes, register layouts and shared-memory layouts.

A warpgroup multiplies 64 rows by up to 256 columns over 32 bytes of K. Warpgroups share a dot by rows, then by
columns; any that are left over repeat the work of others. `mma.sync` takes the same layouts, a warp at a time.
"""

from __future__ import annotations

from dataclasses import dataclass

from tiledsl.ir import dtypes
from tiledsl.ir.dtypes import DType
from tiledsl.ir.layouts import Digit, Layout, SharedLayout
from tiledsl.ir.nodes import Op
from tiledsl.ir.types import Shape
from tiledsl.passes.analysis.references import View
from tiledsl.targets import WARPGROUP

ROWS, MAX_COLUMNS, K_BYTES = 64, 256, 32
WARP_ROWS = ROWS // WARPGROUP
PROMOTION_STEPS = 4
"""The tensor cores add fp8 products with fewer bits than float32 has, so sums move to registers after 128 of K."""
PTX_TYPES = {
    dtypes.float16: "f16",
    dtypes.bfloat16: "bf16",
    dtypes.float32: "tf32",
    dtypes.float8_e4m3fn: "e4m3",
    dtypes.float8_e5m2: "e5m2",
    dtypes.int8: "s8",
    dtypes.uint8: "u8",
}
_MAX_PADDING_BYTES = 48 << 10


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def k_step(dtype: DType) -> int:
    return K_BYTES // dtype.itemsize


def kind_obstacle(dot: Op, warps: int, team: int) -> str | None:
    """Why a dot cannot use the tensor cores, whatever its layouts."""
    a, b = dot.operands[:2]
    if a.dtype not in PTX_TYPES or (a.dtype == dtypes.float32 and dot.attrs["precision"] != "tf32"):
        return f"they do not multiply {a.dtype}" + (' without precision="tf32"' if a.dtype == dtypes.float32 else "")
    if warps % team:
        return f"they need a multiple of {team} warps"
    (m, k), n = a.shape, b.shape[1]
    padded = (round_up(m, WARP_ROWS * team) + round_up(n, 8)) * round_up(k, k_step(a.dtype))
    if (padded - (m + n) * k) * a.dtype.itemsize > _MAX_PADDING_BYTES:
        return "padding its operands would take too much shared memory"
    return None


def promotes(dot: Op) -> bool:
    """Whether a dot's sums must leave the tensor cores on the way, so that it finishes before the next operation."""
    return dot.operands[0].dtype.is_fp8 and dot.attrs["precision"] != "fast"


def needs_k_major(dtype: DType) -> bool:
    """The instruction transposes only 16-bit operands."""
    return dtype.bits != 16


@dataclass(frozen=True)
class Split:
    """How teams of warps share a product."""

    by_rows: int
    by_columns: int
    repeats: int
    row_blocks: int
    """For each team, of 16 rows for each of its warps."""
    columns: int
    """For each team."""
    team: int = WARPGROUP
    run: int = 0
    """Neighbouring columns that a team has before the next team's start; 0 for all of its own."""

    @property
    def padded_shape(self) -> Shape:
        return self.by_rows * self.row_blocks * self.team * WARP_ROWS, self.by_columns * self.columns

    @property
    def accumulator(self) -> Layout:
        run = self.run or self.columns
        further = Digit(self.columns // run, 1, run * self.by_columns)
        return self._layout(run, further, Digit(self.by_columns, 1, run))

    def first_operand(self, k: int) -> Layout:
        """The layout of a 16-bit `a` in registers, which is that of an accumulator of its shape."""
        return self._layout(round_up(k, 16), Digit(1), Digit(self.by_columns))

    def _layout(self, columns: int, further: Digit, across: Digit) -> Layout:
        blocks = Digit(self.row_blocks, 0, WARP_ROWS * self.team * self.by_rows)
        return Layout(
            (Digit(2, 1, 1), Digit(2, 0, 8), Digit(columns // 8, 1, 8), further, blocks),
            (Digit(4, 1, 2), Digit(8, 0, 1)),
            (Digit(self.team * self.by_rows, 0, WARP_ROWS), across, Digit(self.repeats)),
        )


def splits(dot: Op, warps: int) -> list[Split]:
    """The ways to share a dot, those with the least work for each warpgroup first."""
    groups, (m, n) = warps // WARPGROUP, dot.result.shape
    # Integer instructions have every multiple of 8 columns only up to 32.
    multiple = 16 if dot.operands[0].dtype.is_integer else 8
    found = []
    for by_rows in range(groups, 0, -1):
        for by_columns in range(1, groups // by_rows + 1):
            repeats, left = divmod(groups, by_rows * by_columns)
            # A share of the columns must start at a panel of `b`, whichever way that lies.
            if not left and by_rows <= -(-m // ROWS) and (by_columns == 1 or n % (64 * by_columns) == 0):
                blocks = -(-m // (ROWS * by_rows))
                found.append(Split(by_rows, by_columns, repeats, blocks, round_up(n // by_columns, multiple)))
    return sorted(found, key=lambda split: split.row_blocks * split.columns)


def buffer_obstacle(view: View, layout: SharedLayout, k_dim: int, extent: int) -> str | None:
    k_axis, other_axis, step = view.axes[k_dim], view.axes[1 - k_dim], k_step(view.dtype)
    if not layout.swizzle:
        return "an operand's buffer is not swizzled"
    if layout.axis != k_axis and needs_k_major(view.dtype):
        return f"they need {view.dtype} operands to be contiguous along K"
    room = {
        1 - layout.axis: layout.rows(view.storage_shape),
        layout.axis: layout.panels(view.storage_shape) * layout.panel,
    }
    k, k_start, start = view.shape[k_dim], view.starts[k_axis], view.starts[other_axis]
    if view.grain(k_axis) % step or view.grain(other_axis) % (layout.panel if layout.axis == other_axis else 8):
        return "an operand is a view that starts within an instruction's block"
    if view.travel(other_axis) and extent > view.shape[1 - k_dim]:
        return "an operand is a moving view that is smaller than an instruction's block"
    padded_with_zeros = k % step == 0 or k_start + k == view.storage_shape[k_axis]
    if not padded_with_zeros or k_start + round_up(k, step) > room[k_axis] or start + extent > room[other_axis]:
        return "an operand's buffer is not padded to whole instructions"
    return None
