"""The tiles that are worth offering to the cost model for a product's shape. Each one costs time to plan."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor
from tiledsl.integrations.launching import target_of
from tiledsl.ir.dtypes import DType
from tiledsl.ops.gemm.alignment import is_column_major

Tiles = tuple[int, int, int]
"""Rows, columns and depth."""

FEW = 64
"""Up to this many rows make one tile, and the product waits for memory rather than for the tensor cores."""
WIDEST = (128, 256, 64)
_LEAST_PART = 512
_MOST_IN_A_CLUSTER = 8
_SMS = 132
"""Only sorts shapes into classes. The cost model knows the real number."""


def rounded_rows(rows: int) -> int:
    """The tile for few rows, from a short list so that few variants are compiled."""
    return next(size for size in (8, 16, 32, FEW) if rows <= size)


def _waves(rows: int, columns: int, batch: int, tiles: Tiles) -> float:
    return batch * -(-rows // tiles[0]) * -(-columns // tiles[1]) / _SMS


@functools.lru_cache(4096)
def candidates(rows: int, columns: int, batch: int, dtype: DType) -> Sequence[Tiles]:
    if dtype.bits > 16:
        return [(8, 128, 64)] if rows <= 8 else [(64, 64, 32)]
    if rows <= FEW:
        # Long rows of a narrow tile read memory in the longest runs.
        return [(rounded_rows(rows), 64, 256 if rows <= 16 else 128), (rounded_rows(rows), 128, 128)]
    if columns <= FEW:
        return [(height, rounded_rows(columns), 64) for height in (128, 64)]
    waves = _waves(rows, columns, batch, WIDEST)
    if waves >= 12 and columns >= 1024:
        return [WIDEST]
    if waves >= 0.5:
        return [(128, width, 64) for width in (256, 224, 192, 128) if width < columns + 128]
    return [(128, 64, 128), (128, 128, 64), (128, 192, 64), (64, 64, 128)]


def tallest(a: Tensor) -> Tiles:
    """Hopper holds four stages of 144 rows, which load quickly if they are the rows of `a` in memory."""
    target = target_of(a)
    return (144, *WIDEST[1:]) if target and target.mma.is_async and not is_column_major(a) else WIDEST


def without_waste(
    options: Sequence[Tiles], rows: int, columns: int, batch: int, by_column: bool, tall: Tiles
) -> Sequence[Tiles]:
    """The model sees rounded sizes, which hide that a narrower tile needs no more waves, or a `tall` one fewer.

    Unless `b` is stored `by_column`, tiles whose rows end within a cache line load too slowly to be worth planning.
    """
    if options[0] != WIDEST:
        return options

    def waves(tiles: Tiles) -> int:
        return math.ceil(_waves(rows, columns, batch, tiles))

    first = min(WIDEST, tall, key=lambda tiles: waves(tiles) * tiles[0])
    whole = (tiles for tiles in (first, *options[1:]) if by_column or tiles[1] % 64 == 0)
    return list({waves(tiles): tiles for tiles in whole}.values())


def count_parts(rows: int, columns: int, depth: int, tiles: Tiles) -> int:
    """Into how many parts to cut a long inner axis so that the card is filled, or 0 if a cluster's blocks would do."""
    blocks = -(-rows // tiles[0]) * -(-columns // tiles[1])
    count = min(_SMS // blocks, depth // _LEAST_PART) if blocks else 0
    return 1 << count.bit_length() - 1 if count > _MOST_IN_A_CLUSTER else 0


def choose(options: Sequence[Tiles]) -> Any:
    distinct = list(dict.fromkeys(options))
    return tile.choice(*distinct) if len(distinct) > 1 else distinct[0]
