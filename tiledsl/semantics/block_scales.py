"""What block-scaled values stand for."""

from __future__ import annotations

import numpy as np

from tiledsl.ir import block_scales, dtypes
from tiledsl.semantics.conversions import Array, convert, numpy_dtype


def unblocked(scales: Array) -> Array:
    by_rows = scales.reshape(block_scales.by_atoms(scales.shape)).transpose(block_scales.SWAPS_ATOMS)
    return by_rows.reshape(block_scales.unblocked_shape(scales.shape))


def dequantized(values: Array, scales: Array) -> Array:
    """Exactly, in float64. The tensor cores ignore the sign of an e4m3 scale."""
    if values.dtype == np.uint8:
        nibbles = np.stack([values & 15, values >> 4], axis=-1).reshape(len(values), -1)
        values = nibbles.view(numpy_dtype(dtypes.float4_e2m1fn))
    factors = np.abs(convert(scales, dtypes.float64)).repeat(values.shape[1] // scales.shape[1], axis=1)
    product: Array = convert(values, dtypes.float64) * factors
    return product
