"""How a matrix lies in tensor memory, which warp reaches which part, and what a dot into it needs and costs.

Tensor memory has 128 lanes of 512 words. A matrix's rows lie along the lanes, in blocks of 128 that follow each other
along the columns, and a word holds one float32 or two 16-bit floats. Up to 64 rows take 16 lanes of every 32.

Warp `w` reaches only the 32 lanes from `32 * (w % 4)`. It moves 16 of them at a time, in the fragments that `wgmma` and
`mma.sync` have, so all that follows a dot is as on other targets. A second warpgroup takes the other block of rows, or
else the other 16 lanes, or else half of the columns.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tiledsl.integers import cdiv, round_up
from tiledsl.ir import dtypes
from tiledsl.ir.dtypes import DType
from tiledsl.ir.layouts import Layout, Mode
from tiledsl.ir.nodes import Op
from tiledsl.ir.table import product_of, scales_of
from tiledsl.ir.types import Shape
from tiledsl.targets import WARP, WARPGROUP, Target

LANES, FRAGMENT_ROWS, COLUMN_MULTIPLE = 128, 16, 16


@dataclass(frozen=True)
class TensorMatrix:
    dtype: DType
    shape: Shape

    @property
    def rows(self) -> int:
        """Of one instruction."""
        return LANES if self.shape[0] > LANES // 2 else LANES // 2

    @property
    def blocks(self) -> int:
        return cdiv(self.shape[0], self.rows)

    @property
    def padded_shape(self) -> Shape:
        return self.blocks * self.rows, round_up(self.shape[1], COLUMN_MULTIPLE)

    @property
    def block_columns(self) -> int:
        """In words."""
        return self.padded_shape[1] * self.dtype.bits // 32

    @property
    def columns(self) -> int:
        return self.blocks * self.block_columns

    def layout(self, warps: int) -> Layout:
        """In which the registers of so many warps hold it."""
        groups, halves, columns = max(warps // WARPGROUP, 1), self.rows * 2 // LANES, self.padded_shape[1]
        by_blocks = math.gcd(groups, self.blocks)
        by_halves = math.gcd(groups // by_blocks, halves)
        by_columns = math.gcd(left := groups // (by_blocks * by_halves), columns // COLUMN_MULTIPLE)
        further = Mode(halves // by_halves, 0, FRAGMENT_ROWS), Mode(self.blocks // by_blocks, 0, LANES * by_blocks)
        across = (
            Mode(by_blocks, 0, LANES),
            Mode(by_halves, 0, FRAGMENT_ROWS),
            Mode(by_columns, 1, columns // by_columns),
        )
        return Layout(
            (Mode(2, 1, 1), Mode(2, 0, 8), Mode(columns // by_columns // 8, 1, 8), *further),
            (Mode(4, 1, 2), Mode(8, 0, 1)),
            (Mode(WARPGROUP, 0, self.rows * WARP // LANES), *across, Mode(left // by_columns)),
        )


def dot_kind(dot: Op) -> str:
    """As the instruction spells it. Without a commit, only dots of one kind into one box keep their order."""
    dtype, scales = dot.operands[0].dtype, scales_of(dot)
    if not scales:
        return {32: "tf32", 16: "f16", 8: "f8f6f4"}[dtype.bits]
    if scales[0].dtype == dtypes.float8_e4m3fn:
        return "mxf4nvf4.block_scale.block16"
    return f"{'mxf8f6f4' if dtype.is_fp8 else 'mxf4'}.block_scale.block32"


def dot_cycles(dot: Op, target: Target, is_paired: bool) -> tuple[int, int]:
    """Of arithmetic, in which 64 rows take as long as 128, and of reading shared memory."""
    assert target.tensor_memory
    a, matrix = dot.operands[0], TensorMatrix(dtypes.float32, product_of(dot).shape)
    k_bytes = round_up(a.shape[1] * a.dtype.itemsize, target.tensor_memory.mma.k_bytes)
    columns = matrix.padded_shape[1]
    read = matrix.blocks * k_bytes * (matrix.rows * (not a.in_tensor_memory) + columns // (1 + is_paired))
    return (
        matrix.blocks * LANES * columns * k_bytes // target.tensor_memory.tensor_flop,
        read // target.rates.shared_bytes,
    )
