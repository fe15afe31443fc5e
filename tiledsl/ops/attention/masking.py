"""Masks and score mods: which keys a query sees, and what score it gives each. Forward and backward share them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tiledsl as tile
from tiledsl.ops.attention.key_masks import KeyMask
from tiledsl.ops.attention.online_softmax import LOG2_E, LOWEST

_MIN_FACTOR = 2.0**-32
"""A scale from this to 1 is folded into the softmax's exponent, where it costs nothing."""


@dataclass(frozen=True)
class MaskAndScoreMod:
    """A constant of the kernels. A query's own key is the one at its position plus `shift`."""

    scale: float
    causal: bool = False
    window: int | None = None
    overhang: bool = False
    """Whether there are queries whose own key would be past the end."""
    score_mod: Callable[..., Any] | None = None
    score_grad: Callable[..., Any] | None = None
    dropout_p: float = 0.0
    block: int = 0
    """The side of a block mask's blocks."""

    @property
    def boost(self) -> float:
        """What the weights that survive dropout are multiplied by."""
        return 1 / (1 - self.dropout_p) if self.dropout_p < 1 else 0.0

    def dropped(self, words: Any, b: Any, h: Any, m: Any, n: Any, x: Any) -> Any:
        """`x` with zeros where dropout takes a weight."""
        return x if words is None else tile.where(words.survives(self.dropout_p, b, h, m, n), x, 0.0)

    def undropped(self, words: Any, b: Any, h: Any, m: Any, n: Any, gradient: Any) -> Any:
        """The gradient of the weights, from that of the weights after dropout."""
        return gradient if words is None else self.dropped(words, b, h, m, n, gradient) * self.boost

    def factor(self, mask: Any) -> float:
        """That of `scores`."""
        is_added = mask is not None and (mask.rows if isinstance(mask, KeyMask) else mask).dtype != tile.bool_
        return LOG2_E * (self.scale if _MIN_FACTOR <= self.scale <= 1 and not (self.score_mod or is_added) else 1)

    def sink(self, sinks: Any, h: Any, mask: Any) -> tuple[Any, float] | None:
        """A head's sink in the units of `scores`, with their factor."""
        if sinks is None:
            return None
        return tile.minimum(sinks[h].astype(tile.float32) * (LOG2_E / self.factor(mask)), -LOWEST), self.factor(mask)

    @property
    def hides_end(self) -> bool:
        """Whether `sees` alone hides every key that is past the end."""
        return self.causal and not self.overhang

    def key_range(self, m: tile.Span, shift: Any, length: Any, size: int) -> tuple[Any, Any]:
        """The start and stop of the keys that the queries `m` may see."""
        ahead = 1 if self.causal else self.window
        start = tile.maximum(m.start + shift - self.window + 1, 0) // size * size if self.window else 0
        stop = m.stop + shift + (ahead - 1) if ahead else length
        return start, tile.minimum(stop, length) if ahead and not self.hides_end else stop

    def visited_keys(
        self, mask: Any, b: Any, h: Any, m: tile.Span, shift: Any, queries: Any, keys: Any, size: int
    ) -> tuple[Any, Any, Any]:
        """`key_range` within a padding mask's span, and `dense` for `scores`. `m` may lie past `queries`, if given."""
        start, stop = self.key_range(m, shift, keys, size)
        stop = stop if queries is None else tile.where(m.start < queries, stop, 0)
        if not isinstance(mask, KeyMask):
            return start, stop, None
        # Whole tiles need no ragged tensor map, whose arithmetic the loader has no registers for.
        (first, last), dense = mask.span(b, h), mask.dense_span(b, h)
        return tile.maximum(start, first) // size * size, tile.cdiv(tile.minimum(stop, last), size) * size, dense

    def exists(self, n: tile.Span, keys: Any, dense: Any) -> Any:
        """A `KeyMask` hides the keys past the end, unless a score mod has made their scores NaN."""
        return n.valid if dense is None else n.index < keys if self.score_mod else tile.full(n.size, True)

    def query_tiles(self, n: tile.Span, shift: Any, length: Any, size: int, share: Any = None) -> Any:
        """The tiles of queries that may see the keys `n`. `share` is a part of them, and the number of parts."""
        ahead = 1 if self.causal else self.window
        start = tile.maximum(n.start - shift - (ahead - 1), 0) // size * size if ahead else 0
        stop = tile.minimum(n.stop - shift + self.window - 1, length) if self.window else length
        if share is not None:
            each = tile.cdiv(tile.maximum(stop - start, 0), share[1] * size) * size
            start, stop = start + share[0] * each, tile.minimum(start + (share[0] + 1) * each, stop)
        return tile.tiles(start, stop, size)

    def sees(self, m: tile.Span, n: tile.Span, shift: Any) -> Any:
        own, key = m.index[:, None] + shift, n.index[None, :]
        keep = key <= own if self.causal else key < own + self.window if self.window else True
        return keep & (key > own - self.window) if self.window else keep

    def scores(
        self, qk: tile.Tile, mask: Any, extras: Any, b: Any, h: Any, m: Any, n: Any, dense: Any = None
    ) -> tuple[Any, float]:
        """The scores, and the positive factor that takes them to base 2.

        `mask` may be a tile, already loaded. An array's batch or heads of size 1 serve every position.
        It hides none of the keys between the bounds `dense`.
        """
        scores, factor = (qk, self.scale) if _MIN_FACTOR <= self.scale <= 1 else (qk * self.scale, 1.0)
        if self.score_mod:
            scores, factor = tile.astype(self.score_mod(*self._mod_args(qk, extras, b, h, m, n)), qk.dtype), 1.0
        if mask is None:
            return scores, factor * LOG2_E
        given = (
            mask.row(b, h, n)
            if isinstance(mask, KeyMask)
            else mask
            if isinstance(mask, tile.Tile)
            else mask[tile.minimum(b, mask.shape[0] - 1), tile.minimum(h, mask.shape[1] - 1), m, n]
        )
        if given.dtype == tile.bool_:
            if dense is not None:  # The compiler splits the loop at these bounds, and between them reads no mask.
                given = given | ((n.start >= dense[0]) & (n.start + n.size <= dense[1]))
            return tile.where(given, scores, -math.inf), factor * LOG2_E
        return tile.fma(scores, factor, given.astype(tile.float32)), LOG2_E

    def gradients(self, weights: Any, d_weights: Any, qk: tile.Tile, extras: Any, *where: Any) -> Any:
        """The gradient of the scores before `score_mod`. `d_weights` already has its row's `delta` subtracted."""
        if not self.score_mod:
            return weights * d_weights
        args = self._mod_args(qk, extras, *where)
        slopes = self.score_grad(*args) if self.score_grad else tile.derivative(self.score_mod, *args)
        return tile.where(weights == 0, 0.0, weights * d_weights * slopes)

    def _mod_args(self, qk: tile.Tile, extras: Any, b: Any, h: Any, m: Any, n: Any) -> tuple[Any, ...]:
        return qk * self.scale, b, h, m.index[:, None], n.index[None, :], *extras


@tile.kernel
def score_mod_probe(qk: tile.Array, extras: Any, mods: tile.Const[MaskAndScoreMod]) -> None:
    """Never launched, only traced: its IR holds every Python value that `score_mod` and `score_grad` read."""
    B, H, L, S = qk.shape
    for b, h, m, n in tile.grid(B, H, tile.tiles(L, 64), tile.tiles(S, 64)):
        scores = mods.scores(given := qk[b, h, m, n], None, extras, b, h, m, n)
        qk[b, h, m, n] = mods.gradients(*scores, given, extras, b, h, m, n) if mods.score_grad else scores[0]
