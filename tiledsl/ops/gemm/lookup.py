"""Weights of 4 bits that are positions in a table of 16 floats, which `prmt` looks up four bytes at a time.

They are packed as 4-bit levels are in `bitplanes.py`, except that a word holds its columns in their own order:

    bits    0-3  4-7  8-11  12-15  16-19  20-23  24-27  28-31
    column    0    1     8      9     16     17     24     25
"""

from __future__ import annotations

from typing import Any

import numpy as np

import tiledsl as tile
from tiledsl.ops.gemm.bitplanes import GROUP, THREADS

NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
"""NormalFloat (Dettmers, Pagnoni, Holtzman and Zettlemoyer, 2023)."""


def _permuted_bytes(low: Any, high: Any, selector: Any) -> Any:
    both = low.astype(np.uint64) | high.astype(np.uint64) << np.uint64(32)
    places = ((selector.astype(np.uint64) >> np.uint64(4 * n) & np.uint64(7)) * np.uint64(8) for n in range(4))
    return sum((both >> place & np.uint64(255)) << np.uint64(8 * n) for n, place in enumerate(places))


def _prmt(low: Any, high: Any, selector: Any) -> Any:
    """Each of the four low nibbles of `selector`, which must be below 8, picks one of the eight bytes."""
    return tile.inline_ptx("prmt.b32 $0, $1, $2, $3;", low, high, selector, dtype=tile.uint32, twin=_permuted_bytes)


def table_bytes(table: tile.Array) -> list[list[Any]]:
    """The entries' low bytes in four words, and then their high bytes."""
    entries = [table[n].view(tile.uint16).astype(tile.uint32) for n in range(16)]
    return [[sum((entries[at + n] >> low & 255) << 8 * n for n in range(4)) for at in (0, 4, 8, 12)] for low in (0, 8)]


def load_entries(words: tile.Array, group: Any, rows: Any, planes: list[list[Any]], dtype: tile.DType) -> Any:
    word, pair = words[group, rows, :].view(tile.uint32).reshape(-1, THREADS, 4, 1), tile.arange(4, dtype=tile.uint32)
    within, which = (x >> 16 * (pair >> 1) for x in (word & 0x77777777, word >> 1 & 0x44444444 | 0x32103210))
    low, high = (_prmt(_prmt(a, b, within), _prmt(c, d, within), which) for a, b, c, d in planes)
    halves = tile.unpack(_prmt(low, high, 0x5140 + 0x2222 * (pair & 1)), 16, dtype=tile.uint16).view(dtype)
    return halves.reshape(-1, THREADS, 16, 2).transpose(0, 2, 1, 3).reshape(-1, GROUP)


def store_positions(words: tile.Array, group: Any, rows: Any, positions: Any) -> None:
    fields = positions.reshape(-1, 16, THREADS, 2).transpose(0, 2, 1, 3)
    words[group, rows, :] = tile.pack(fields.reshape(-1, GROUP), 4, dtype=words.dtype)
