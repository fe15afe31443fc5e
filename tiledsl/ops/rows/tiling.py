"""How the row operations cut their arrays into tiles, and the dtype that they compute in."""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, reshape
from tiledsl.integrations.launching import largest_cluster

LONGEST_ROW = 32768
"""A row of up to this many elements fits one block. Without clusters, a longer one is read twice, in chunks."""
LONGEST_SUMMED_ROW = 8192
"""The same for a norm's backward, which also holds the running sums of two gradients as long as the row."""
TILE = 4096
"""Elements in a tile of several short rows, or in a chunk of a long one."""


def acc_dtype(dtype: tile.DType) -> tile.DType:
    return tile.float64 if dtype == tile.float64 else tile.float32


def upcast(values: Any) -> Any:
    return values.astype(acc_dtype(values.dtype))


def next_power_of_2(length: int) -> int:
    return 1 << max(length - 1, 0).bit_length()


def rows_in_tile(length: int) -> int:
    return max(TILE // next_power_of_2(length), 1)


def fits(length: int, like: Tensor) -> bool:
    """Whether a tile of that many elements can be held whole, by one block or by a cluster."""
    blocks = largest_cluster(like)
    return 0 < length <= LONGEST_ROW * (1 if blocks == 1 else max(blocks // 2, 4))


def blocks_for(length: int, each: int, most: int) -> int:
    """How many blocks should share a row, so that each has about `each` elements."""
    return min(next_power_of_2(tile.cdiv(length, each)), most)


def chunk_tiles(length: int) -> dict[str, int]:
    """The constants of a kernel that takes rows in chunks. Powers of two let one specialization serve many lengths."""
    columns = min(max(next_power_of_2(length), 8), TILE)
    return {"ROWS": TILE // columns, "COLUMNS": columns}


def even_tiles(length: int) -> dict[str, int]:
    """The same where rows need not stay together: narrower chunks, if those divide a row and fill cache lines."""
    divisor = length & -length
    return chunk_tiles(divisor if divisor >= 64 else length)


def around(x: Tensor, axis: int) -> Tensor:
    """With one axis before `axis` and one after it. That is a view wherever `x` is row-major."""
    axis %= len(x.shape)
    return reshape(x, math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
