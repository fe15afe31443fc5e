"""Copying an operand whose layout TMA cannot read into padded memory, where the copy repays itself."""

from __future__ import annotations

from collections.abc import Sequence

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, dtype_of, empty, has_aligned_rows, sliced, strides_of, swapaxes
from tiledsl.integrations.launching import launch

_LINE_BYTES = 128
MIN_USES = 64


@tile.kernel
def strided_copy(x: tile.Array, out: tile.Array, BM: tile.Const[int] = 8, BN: tile.Const[int] = 512) -> None:
    """`out = x`, for matrices or batches of them."""
    *batch, M, N = x.shape
    assert out.shape == x.shape
    for *i, m, n in tile.grid(*batch, tile.tiles(M, BM), tile.tiles(N, BN)):
        out[*i, m, n] = x[*i, m, n]


def padded(
    like: Tensor, shape: Sequence[int], dtype: tile.DType | None = None, line_bytes: int = _LINE_BYTES
) -> Tensor:
    """An empty array each of whose rows starts a cache line."""
    line = line_bytes // (dtype or dtype_of(like)).itemsize
    return sliced(empty(like, (*shape[:-1], tile.cdiv(shape[-1], line) * line), dtype), *map(slice, shape))


def contiguous_along(x: Tensor, axis: int) -> Tensor:
    """`x`, or else a copy of it, that is contiguous along `axis`, which is -1 or -2, and aligned along the others."""
    if has_aligned_rows(x, axis):
        return x
    source = swapaxes(x, axis, -1)
    out = padded(x, source.shape)
    launch(strided_copy, source, out, **({} if strides_of(x)[axis] == 1 else {"BM": 64, "BN": 64}))
    return swapaxes(out, axis, -1)


def unrepeated(x: Tensor) -> Tensor:
    """A batch axis that repeats one matrix is cut to that matrix, since TMA has no stride of 0."""
    strides = strides_of(x)[:-2]
    return sliced(x, *(slice(None if stride else 1) for stride in strides)) if 0 in strides else x


def is_column_major(x: Tensor) -> bool:
    *_, down, across = strides_of(x)
    return down == 1 and across != 1


def for_tma(x: Tensor, uses: int) -> Tensor:
    """`x`, copied to a layout that TMA can read if its elements, each multiplied `uses` times, repay the copy."""
    return x if uses < MIN_USES else contiguous_along(x, -2 if is_column_major(x) else -1)
