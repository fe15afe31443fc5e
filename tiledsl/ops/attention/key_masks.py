"""Padding masks: those that are the same for every query.

A small kernel first finds the keys that each sequence spans, so that the tiles outside them are skipped, and copies the
mask to aligned rows. Most bool masks hide nothing within that span, and the forward pass reads those only at its ends.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, broadcast_to, dtype_of, empty, sliced, strides_of
from tiledsl.integrations.launching import launch

_KEYS = 1024
_WIDEST = 256
"""Rows end with this many hidden keys, so that no tile reaches past them."""


class KeyMask(NamedTuple):
    rows: Any
    """(batch, heads, keys), of bools or float32. TMA has no stride of 0, so an axis of size 1 serves every position."""
    bounds: Any
    """(batch, heads, 3): the first key that is not hidden, the one after the last, and how many between are hidden."""

    def span(self, b: Any, h: Any) -> tuple[Any, Any]:
        return tile.clip(self.bounds[b, h, 0], 0, self.rows.shape[2]), self.bounds[b, h, 1]

    def dense_span(self, b: Any, h: Any) -> tuple[Any, Any]:
        """The span, or an empty one if the mask hides a key within it."""
        first, last = self.span(b, h)
        return first, tile.where(self.bounds[b, h, 2] > 0, first, last)

    def row(self, b: Any, h: Any, n: tile.Span) -> Any:
        """A tile of the mask, with one row."""
        assert n.size <= _WIDEST
        b, h = tile.minimum(b, self.rows.shape[0] - 1), tile.minimum(h, self.rows.shape[1] - 1)
        return self.rows[b, h, tile.span(n.start, n.size)][None, :]


@tile.kernel
def key_mask_preprocess(mask: tile.Array, rows: tile.Array, bounds: tile.Array) -> None:
    B, H, S = mask.shape
    hidden = False if mask.dtype == tile.bool_ else -math.inf
    for b, h in tile.grid(B, H):
        start, stop = tile.full(_KEYS, S, tile.int64), tile.zeros(_KEYS, tile.int64)
        count = tile.zeros(_KEYS, tile.int64)
        for n in tile.tiles(rows.shape[2], _KEYS):
            row = tile.load(mask, (b, h, n), fill=hidden)
            rows[b, h, n], seen = row, row != hidden
            start, stop = tile.minimum(start, tile.where(seen, n.index, S)), tile.where(seen, n.index + 1, stop)
            count += seen
        first, last = start.min(), stop.max()
        bounds[b, h, 0], bounds[b, h, 1], bounds[b, h, 2] = first, last, last - first - count.sum()


def prepared(mask: Tensor | None) -> Tensor | KeyMask | None:
    """A mask of four axes, as a `KeyMask` if it is one."""
    if mask is None or 0 in mask.shape or (mask.shape[2] > 1 and strides_of(mask)[2]):
        return mask
    distinct = sliced(mask, *(slice(None if stride else 1) for stride in strides_of(mask)[:2]), 0)
    *outer, keys = distinct.shape
    dtype = tile.bool_ if dtype_of(mask) == tile.bool_ else tile.float32
    rows, bounds = (
        empty(mask, (*outer, tile.cdiv(keys, 32) * 32 + _WIDEST), dtype),
        empty(mask, (*outer, 3), tile.int64),
    )
    launch(key_mask_preprocess, distinct, rows, bounds)
    return KeyMask(rows, bounds if tuple(outer) == mask.shape[:2] else broadcast_to(bounds, *mask.shape[:2], 3))
