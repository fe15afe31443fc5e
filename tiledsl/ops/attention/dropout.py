"""Dropout of attention's weights.

A Philox call for every few weights would cost more than the softmax, and would tie the draw to a register layout. So a
small kernel draws a word for each query and each key of a head, and a weight's number is `(query ^ key) * query`.
A query's word is odd, so that is a bijection of the key's word: within a row, the draws are independent and uniform.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, empty
from tiledsl.integrations.launching import launch


class DropoutWords(NamedTuple):
    """Each is (batch, heads, sequence)."""

    queries: Any
    keys: Any

    def survives(self, p: float, b: Any, h: Any, m: tile.Span, n: tile.Span) -> Any:
        query, key = self.queries[b, h, m][:, None], self.keys[b, h, n][None, :]
        return (query ^ key) * query >= min(round(p * 2**32), 2**32 - 1) - 2**31


@tile.kernel
def dropout_draw(seed: tile.Array, words: DropoutWords, BN: tile.Const[int] = 512) -> None:
    B, H, L = words.queries.shape
    for b, h, n in tile.grid(B, H, tile.tiles(tile.maximum(L, words.keys.shape[2]), BN)):
        query, key, *_ = tile.random.bits4(seed[0], (b * H + h) << 32 | n.index)
        words.queries[b, h, n], words.keys[b, h, n] = (query | 1).view(tile.int32), key.view(tile.int32)


def drawn(seed: Tensor | None, q: Tensor, k: Tensor) -> DropoutWords | None:
    if seed is None:
        return None
    # Rows of whole 16-byte units can be loaded by TMA.
    words = DropoutWords(*(empty(q, (*q.shape[:2], (x.shape[2] + 3) // 4 * 4), tile.int32) for x in (q, k)))
    launch(dropout_draw, seed, words)
    return words
