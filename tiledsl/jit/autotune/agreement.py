"""Whether two candidates computed the same, but for rounding."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tiledsl.runtime.arrays import Arguments, Array
from tiledsl.semantics import numpy_dtype

_LEAST_TOLERANCE, _MOST_TOLERANCE = 1e-3, 0.25


def tolerance_for(arguments: Arguments) -> float:
    """Another tile size rounds at other points, so the tolerance follows the narrowest float among the arrays."""
    floats = {a.dtype for a in arguments.values() if isinstance(a, Array) and a.dtype.is_float}
    coarsest = max((float(ml_dtypes.finfo(numpy_dtype(dtype)).eps) for dtype in floats), default=0)
    return min(max(4 * coarsest, _LEAST_TOLERANCE), _MOST_TOLERANCE)


def agree(found: NDArray[Any], expected: NDArray[Any], tolerance: float) -> bool:
    """The absolute tolerance scales with the median magnitude, since a sum near zero may have large terms."""
    bits = f"u{found.itemsize}"
    differs = found.view(bits) != expected.view(bits)
    if not differs.any() or found.dtype.kind in "biu":
        return not differs.any()
    ours, theirs = found[differs].astype(np.float64), expected[differs].astype(np.float64)
    sample = np.abs(expected.flat[:: max(expected.size // 65521, 1)].astype(np.float64))
    sample = sample[np.isfinite(sample) & (sample > 0)]
    typical = float(np.median(sample)) if sample.size else 0.0
    return bool(np.isclose(ours, theirs, tolerance, tolerance * typical, equal_nan=True).all())
