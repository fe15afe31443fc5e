"""Arrays laid out awkwardly inside larger buffers, so that a stray read or write shows."""

import numpy as np

PLACEMENTS = ("dense", "pitched", "transposed", "stepped", "reversed", "offset")
_MARGIN = 256


def integers(shape, dtype, bound=3, seed=0):
    """Small whole numbers, whose sums and products are exact in any order."""
    low = 0 if np.dtype(dtype).kind in "ub" else -bound
    return np.random.default_rng([seed, *shape]).integers(low, bound + 1, shape).astype(dtype)


def place(values, placement="dense"):
    """A copy of `values` in a buffer whose other bytes are all ones, which is NaN in every float type.

    `pitched` and `transposed` align the base and the rows to 16 bytes, as the fast paths need; `offset` starts one
    element past such a base.
    """
    if placement == "transposed" and values.ndim > 1:
        return place(values.mT, "pitched").mT
    *outer, columns = values.shape
    step, unit = 2 if placement == "stepped" else 1, 16 // values.itemsize
    pitch = columns if placement == "dense" else (columns * step // unit + 1) * unit
    size = int(np.prod(outer)) * pitch * values.itemsize
    buffer = np.full(size + 3 * _MARGIN, 0xFF, np.uint8)
    start = _MARGIN + -buffer.ctypes.data % _MARGIN + values.itemsize * (placement == "offset")
    view = buffer[start : start + size].view(values.dtype).reshape(*outer, pitch)[..., : columns * step : step]
    view = np.flip(view) if placement == "reversed" else view
    view[...] = values
    return view


def blank(shape, dtype, placement="dense"):
    """An output filled with a sentinel that no test expects."""
    return place(np.full(shape, 77).astype(dtype), placement)


def guards_intact(view):
    """Whether every byte of the buffer that `place` made, outside the view, is as it left it."""
    bits = view.view(f"u{view.itemsize}")
    saved = bits.copy()
    bits[...] = np.iinfo(bits.dtype).max
    intact = (view.base == 0xFF).all()
    bits[...] = saved
    return bool(intact)


def assert_holds(view, expected):
    """`view` equals `expected` rounded to its type, and nothing around it was written."""
    expected = np.broadcast_to(np.asarray(expected).astype(view.dtype), view.shape)
    wide = view.dtype if view.dtype.kind in "biu" else np.float64
    np.testing.assert_array_equal(view.astype(wide), expected.astype(wide))
    assert guards_intact(view), "bytes outside the array were written"
