"""Which keys a query sees, and what score it gives each. The forward and backward kernels share these rules."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tiledsl as tile
from tiledsl.ops.attention.factors import Scaled, bounded
from tiledsl.ops.attention.online_softmax import LOG2_E

_LEAST_FACTOR = 2.0**-32
"""A scale from this to 1 is left to the softmax, where it costs nothing."""


@dataclass(frozen=True)
class Rules:
    """A constant of the kernels. A query's own key is the one at its position plus `shift`."""

    scale: float
    causal: bool = False
    window: int | None = None
    overhang: bool = False
    """Whether there are queries whose own key would be past the end."""
    score_mod: Callable[..., Any] | None = None
    score_grad: Callable[..., Any] | None = None

    @property
    def hides_end(self) -> bool:
        """Whether `sees` alone hides every key that is past the end."""
        return self.causal and not self.overhang

    def keys(self, m: tile.Span, shift: Any, length: Any, size: int, exist: Any = None) -> Any:
        """The tiles of keys that the queries `m` may see. There are none if it is not true that these `exist`."""
        ahead = 1 if self.causal else self.window
        start = tile.maximum(m.start + shift - self.window + 1, 0) // size * size if self.window else 0
        stop = m.stop + shift + (ahead - 1) if ahead else length
        stop = tile.minimum(stop, length) if ahead and not self.hides_end else stop
        return tile.tiles(start, stop if exist is None else tile.where(exist, stop, 0), size)

    def queries(self, n: tile.Span, shift: Any, length: Any, size: int) -> Any:
        """The tiles of queries that may see the keys `n`."""
        ahead = 1 if self.causal else self.window
        start = tile.maximum(n.start - shift - (ahead - 1), 0) // size * size if ahead else 0
        return tile.tiles(
            start, tile.minimum(n.stop - shift + self.window - 1, length) if self.window else length, size
        )

    def sees(self, m: tile.Span, n: tile.Span, shift: Any) -> Any:
        own, key = m.index[:, None] + shift, n.index[None, :]
        keep = key <= own if self.causal else key < own + self.window if self.window else True
        return keep & (key > own - self.window) if self.window else keep

    def scores(self, products: tile.Tile, mask: Any, extras: Any, b: Any, h: Any, m: Any, n: Any) -> tuple[Any, float]:
        """The scores, and the positive factor that takes them to base 2."""
        scores, factor = (products, self.scale) if _LEAST_FACTOR <= self.scale <= 1 else (products * self.scale, 1.0)
        if self.score_mod:
            changed = tile.astype(self.score_mod(*self._given(products, extras, b, h, m, n)), products.dtype)
            scores, factor = bounded(changed) or (changed, 1.0)
        if mask is None:
            return scores, factor * LOG2_E
        if mask.dtype == tile.bool_:
            return tile.where(mask[b, h, m, n], scores, -math.inf), factor * LOG2_E
        return tile.fma(scores, factor, mask[b, h, m, n].astype(tile.float32)), LOG2_E

    def gradients(self, weights: Any, d_weights: Any, products: tile.Tile, extras: Any, *where: Any) -> Any:
        """Of the scores before `score_mod`, from those of the weights less their row's `delta`."""
        if not self.score_grad:
            return weights * d_weights
        slopes = self.score_grad(*self._given(products, extras, *where))
        return tile.where(weights == 0, 0.0, weights * d_weights * slopes)

    def _given(self, products: tile.Tile, extras: Any, b: Any, h: Any, m: Any, n: Any) -> tuple[Any, ...]:
        return Scaled(products, self.scale), b, h, m.index[:, None], n.index[None, :], *extras


@tile.kernel
def score_functions(products: tile.Array, extras: Any, rules: tile.Const[Rules]) -> None:
    """It is only traced: its IR holds all that the score functions read from Python."""
    B, H, L, S = products.shape
    for b, h, m, n in tile.grid(B, H, tile.tiles(L, 64), tile.tiles(S, 64)):
        scores = rules.scores(given := products[b, h, m, n], None, extras, b, h, m, n)
        products[b, h, m, n] = rules.gradients(*scores, given, extras, b, h, m, n)
