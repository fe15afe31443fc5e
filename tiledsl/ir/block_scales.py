"""The block-scaled formats, and the layout in which the tensor cores and cuBLAS take their scales.

    format   values                         scales
    MXFP8    e4m3 or e5m2                   e8m0, one for every 32 values along K
    MXFP4    e2m1, packed two to a `u8`     e8m0, one for every 32
    NVFP4    the same                       e4m3, one for every 16

*Blocked* scales come in atoms of 512 bytes, each with four neighbouring scales of 128 rows. Scale `g` of row `r` is
byte `r % 32 * 16 + r // 32 * 4 + g` of its atom. A TMA box has at most 256 elements along an axis, so a tile of them
has the shape `(rows / 128, 2 * atoms, 256)`.
"""

from __future__ import annotations

from tiledsl.ir import dtypes
from tiledsl.ir.dtypes import DType
from tiledsl.ir.types import Shape

ATOM_ROWS, ATOM_SCALES, ATOM_BYTES = 128, 4, 512
SWAPS_ATOMS = (0, 3, 2, 1, 4)
"""The transpose between `by_rows` and `by_atoms`, in either direction."""


def values_in(dtype: DType) -> int:
    """Of one element of a scaled operand."""
    return 2 if dtype == dtypes.uint8 else 1


def group_size(values: DType, scales: DType) -> int | None:
    """The values that share a scale, if these dtypes are those of a format."""
    if scales == dtypes.float8_e8m0fnu and (values.is_fp8 or values == dtypes.uint8):
        return 32
    return 16 if (values, scales) == (dtypes.uint8, dtypes.float8_e4m3fn) else None


def blocked_shape(rows: int, scales: int) -> Shape | None:
    """For so many scales in each row, if they fill whole atoms."""
    return None if rows % ATOM_ROWS or scales % ATOM_SCALES else (rows // ATOM_ROWS, scales // 2, ATOM_BYTES // 2)


def by_atoms(blocked: Shape) -> Shape:
    return blocked[0], blocked[1] // 2, 32, ATOM_ROWS // 32, ATOM_SCALES


def by_rows(blocked: Shape) -> Shape:
    return tuple(by_atoms(blocked)[axis] for axis in SWAPS_ATOMS)


def unblocked_shape(blocked: Shape) -> Shape:
    return blocked[0] * ATOM_ROWS, blocked[1] * 2
