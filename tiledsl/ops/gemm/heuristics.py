"""Tile heuristics: the tile sizes worth offering to the cost model for a GEMM's shape. Each costs time to plan."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor
from tiledsl.integrations.hardware import has_wgmma
from tiledsl.ops.gemm.alignment import is_column_major

Tiles = tuple[int, int, int]
"""(BM, BN, BK)"""

SKINNY = 64
"""Up to this many rows make one tile, and the GEMM is memory-bound."""
WIDEST = (128, 256, 64)
_MIN_K_PER_SPLIT = 512
_MAX_CLUSTER_SPLITS = 8
_SMS = 132
"""Only sorts shapes into classes. The cost model knows the real number."""


def rounded_rows(rows: int) -> int:
    """The tile for few rows, from a short list so that few specializations are compiled."""
    return next(size for size in (8, 16, 32, SKINNY) if rows <= size)


def _tile_count(rows: int, columns: int, tiles: Tiles) -> int:
    return int(tile.cdiv(rows, tiles[0]) * tile.cdiv(columns, tiles[1]))


def _waves(rows: int, columns: int, batch: int, tiles: Tiles) -> float:
    return batch * _tile_count(rows, columns, tiles) / _SMS


@functools.lru_cache(4096)
def candidates(rows: int, columns: int, batch: int, dtype: tile.DType) -> Sequence[Tiles]:
    if dtype.bits > 16:
        return [(8, 128, 64)] if rows <= 8 else [(64, 64, 32)]
    if rows <= SKINNY:
        # A narrow tile with a long BK reads memory in the longest contiguous runs.
        return [(rounded_rows(rows), 64, 256 if rows <= 16 else 128), (rounded_rows(rows), 128, 128)]
    if columns <= SKINNY:
        return [(height, rounded_rows(columns), 64) for height in (128, 64)]
    waves = _waves(rows, columns, batch, WIDEST)
    if waves >= 12 and columns >= 1024:
        return [WIDEST]
    if waves >= 0.5:
        return [(128, width, 64) for width in (256, 224, 192, 128) if width < columns + 128]
    return [(128, 64, 128), (128, 128, 64), (128, 192, 64), (64, 64, 128)]


def tallest(a: Tensor) -> Tiles:
    """144 rows can save a partial last wave. Hopper holds four such stages, which load quickly if `a` is row-major."""
    return (144, *WIDEST[1:]) if has_wgmma(a) and not is_column_major(a) else WIDEST


def prune_by_waves(
    options: Sequence[Tiles], rows: int, columns: int, batch: int, by_column: bool, tall: Tiles
) -> Sequence[Tiles]:
    """Chooses by wave quantization, which the cost model cannot see in its rounded sizes.

    A narrower tile may need no more waves, and a `tall` one fewer. Unless `b` is stored `by_column`, tiles whose
    rows end within a cache line load too slowly to be worth planning.
    """
    if options[0] != WIDEST:
        return options

    def waves(tiles: Tiles) -> int:
        return math.ceil(_waves(rows, columns, batch, tiles))

    first = min(WIDEST, tall, key=lambda tiles: waves(tiles) * tiles[0])
    whole = (tiles for tiles in (first, *options[1:]) if by_column or tiles[1] % 64 == 0)
    return list({waves(tiles): tiles for tiles in whole}.values())


def k_splits(rows: int, columns: int, k: int, tiles: Tiles) -> int:
    """How many splits of K fill the GPU, or 0 if split-K within a cluster would do."""
    blocks = _tile_count(rows, columns, tiles)
    count = min(_SMS // blocks, k // _MIN_K_PER_SPLIT) if blocks else 0
    return 1 << count.bit_length() - 1 if count > _MAX_CLUSTER_SPLITS else 0


def choose(options: Sequence[Tiles]) -> Any:
    distinct = list(dict.fromkeys(options))
    return tile.choice(*distinct) if len(distinct) > 1 else distinct[0]
