"""The online softmax, which takes in keys a tile at a time.

A weight is `exp2(fma(score, factor, -shift))`, where `shift` is `row_max * factor`, rounded. That rounding error is
common to a row, and so cancels in the result, as long as the weights stay within float16's range.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tiledsl as tile

LOG2_E = math.log2(math.e)
LOWEST = -(2 - 2.0**-23) * 2.0**127
"""The least float32. The row max starts finite, since a row's first tile may hold none of its keys."""
SLACK = 8.0
"""Lazy rescaling: the row max moves only when a score passes it by this much, in base 2, so most tiles skip it."""
HUGE = 2.0**28
"""Below this, a shift is rounded by at most 8. Above it, scores differ by 16 or more, so only the greatest count."""


def rebase(old: Any, row_max: Any, factor: float) -> tuple[Any, Any, Any]:
    """The factor and the shift of each row's weights, and what rescales those that were made under the row max `old`.

    A huge row max takes the factor 1, which cancels exactly. So `factor` may exceed `LOG2_E` only if the scores
    are never huge.
    """
    factors = tile.where(abs(row_max) < HUGE / factor, factor, 1.0)
    # Unlike a plain multiplication, an `fma` is not fused into the subtraction, so an unchanged max gives exactly 1.
    shift = tile.fma(row_max, factors, 0.0)
    return factors, shift, tile.exp2(tile.fma(old, factors, 0.0) - shift)


def divisor(row_sum: tile.Tile) -> tile.Tile:
    """A query that sees no key gives zeros."""
    return tile.where(row_sum == 0, 1.0, row_sum)


class OnlineSoftmax(NamedTuple):
    """The running state of a tile of queries. `row_max` may lag the true maximum by up to `SLACK`."""

    row_max: tile.Tile
    shift: tile.Tile
    row_sum: tile.Tile
    acc: tile.Tile

    @staticmethod
    def start(rows: Any, head_dim: Any, sink: tuple[Any, float] | None = None) -> OnlineSoftmax:
        """A sink, given as a score and its factor, is a key whose value is zero."""
        lowest, acc = tile.full((rows, 1), LOWEST), tile.zeros((rows, head_dim))
        if sink is None:
            return OnlineSoftmax(lowest, lowest, tile.zeros((rows, 1)), acc)
        factors, shift, _ = rebase(lowest, row_max := tile.maximum(lowest, sink[0]), sink[1])
        return OnlineSoftmax(row_max, shift, tile.exp2(tile.fma(sink[0], factors, -shift)), acc)

    def add(
        self, scores: tile.Tile, factor: float, keep: Any, values: tile.Tile, drop: Callable[[Any], Any] = lambda x: x
    ) -> OnlineSoftmax:
        """Take in `values` with the weights `2 ** (scores * factor)`, where `keep` holds. `factor` is positive.

        `drop` changes the weights after they have been summed.
        """
        scores = tile.where(keep, scores, -math.inf)
        tile_max = tile.max(scores, axis=1, keepdims=True)
        row_max = tile.where(tile_max - SLACK / factor >= self.row_max, tile_max, self.row_max)
        factors, shift, rescale = rebase(self.row_max, row_max, factor)
        weights = tile.exp2(tile.fma(scores, factors, -shift))
        row_sum = self.row_sum * rescale + tile.sum(weights, axis=1, keepdims=True)
        return OnlineSoftmax(row_max, shift, row_sum, self.acc * rescale + drop(weights).astype(values.dtype) @ values)

    def result(self) -> Any:
        return self.acc / divisor(self.row_sum)

    def natural_log_sum_exp(self, factor: float) -> Any:
        """It is -inf if no key was seen."""
        shift = tile.where(abs(self.row_max) < HUGE / factor, self.shift / LOG2_E, self.row_max * (factor / LOG2_E))
        return (shift + tile.log(self.row_sum))[:, 0]

    def log_sum_exp(self) -> Any:
        """The log-sum-exp in base 2, or 0 if no key was seen. A huge one is inexact, but still huge."""
        return tile.where(self.row_sum == 0, 0.0, self.shift + tile.log2(self.row_sum))[:, 0]
