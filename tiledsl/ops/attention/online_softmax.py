"""The online softmax, which takes in keys a tile at a time.

A weight is `exp2(fma(score, factor, -shift))`, where `shift` is `peak * factor`, rounded. What that rounding leaves is
common to a row, and so cancels in the result, for as long as the weights stay within float16's range.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import tiledsl as tile

LOG2_E = math.log2(math.e)
LOWEST = -(2 - 2.0**-23) * 2.0**127
"""The least float32. A peak starts finite, since a row's first tile may hold none of its keys."""
SLACK = 8.0
"""A peak moves only when a score passes it by this much, in base 2, so most tiles need no rescaling."""
HUGE = 2.0**28
"""Below this, a shift is rounded by at most 8. Above it, scores differ by 16 or more, so only the greatest count."""


def rebase(old: Any, peak: Any, factor: float) -> tuple[Any, Any, Any]:
    """The factor and the shift of each row's weights, and what rescales those that were made under the peak `old`.

    A row with a huge peak takes the factor 1, which cancels exactly. So `factor` may exceed `LOG2_E` only if the scores
    are never huge.
    """
    factors = tile.where(abs(peak) < HUGE / factor, factor, 1.0)
    # Unlike a plain product, an `fma` is not fused into the subtraction, so equal peaks give exactly 1.
    shift = tile.fma(peak, factors, 0.0)
    return factors, shift, tile.exp2(tile.fma(old, factors, 0.0) - shift)


def divisor(total: tile.Tile) -> tile.Tile:
    """A query that sees no key gives zeros."""
    return tile.where(total == 0, 1.0, total)


class Softmax(NamedTuple):
    """For each of some queries: about its greatest score, its shift, its sum of weights, and its sum of values."""

    peak: tile.Tile
    shift: tile.Tile
    total: tile.Tile
    acc: tile.Tile

    @staticmethod
    def start(rows: Any, depth: Any) -> Softmax:
        lowest, zeros = tile.full((rows, 1), LOWEST), tile.zeros((rows, 1))
        return Softmax(lowest, lowest, zeros, tile.zeros((rows, depth)))

    def add(self, scores: tile.Tile, factor: float, keep: tile.Tile, values: tile.Tile) -> Softmax:
        """Take in `values` with the weights `2 ** (scores * factor)`, where `keep` holds. `factor` is positive."""
        scores = tile.where(keep, scores, -math.inf)
        highest = tile.max(scores, axis=1, keepdims=True)
        peak = tile.where(highest - SLACK / factor >= self.peak, highest, self.peak)
        factors, shift, rescale = rebase(self.peak, peak, factor)
        weights = tile.exp2(tile.fma(scores, factors, -shift))
        total = self.total * rescale + tile.sum(weights, axis=1, keepdims=True)
        return Softmax(peak, shift, total, self.acc * rescale + weights.astype(values.dtype) @ values)

    def result(self) -> Any:
        return self.acc / divisor(self.total)

    def log_total(self) -> Any:
        """The log-sum-exp in base 2, or 0 if no key was seen. Of a huge one, only that it is huge holds."""
        return tile.where(self.total == 0, 0.0, self.shift + tile.log2(self.total))[:, 0]
