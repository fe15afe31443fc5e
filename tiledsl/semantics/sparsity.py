"""What 2:4 sparsity means."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt


def decompressed(values: npt.NDArray[Any], metadata: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """`metadata` may have any shape, and is read in row-major order."""
    places = (metadata.astype(np.uint16).reshape(-1, 1) >> np.arange(0, 16, 2) & 3).reshape(-1, 2)
    places[:, 1] ^= places[:, 0] == places[:, 1]
    dense = np.zeros((len(places), 4), values.dtype)
    np.put_along_axis(dense, places, values.reshape(-1, 2), axis=1)
    return dense.reshape(len(values), -1)
