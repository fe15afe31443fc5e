"""How levels of 1 to 8 bits are packed, so that a thread unpacks its own share of a dot's operand.

A row is cut into groups of 128 levels, and a group takes `4 * bits` words of 32 bits. The width is a sum of planes of
8, 4, 2 and 1 bits. The widest plane comes first, and holds the lowest bits.

MMA fragments spread a row over four threads: thread `t` has the pairs of columns `8 * j + 2 * t + (0, 1)`. A plane of
`width` bits gives each thread `width` adjacent words. A pair's levels lie at the same place in the two halves of one
word, so one shift and one mask put both where two 16-bit floats need them. With 4 bits, the first word of thread 0 is:

    bits    0-3  4-7  8-11  12-15  16-19  20-23  24-27  28-31
    column    0    8    16     24      1      9     17     25
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tiledsl as tile

GROUP = 128
THREADS = 4


def _planes(bits: int) -> Iterator[tuple[int, int, slice]]:
    """Each plane's width, its lowest bit, and its words."""
    done = 0
    for width in (8, 4, 2, 1):
        if bits & width:
            yield width, done, slice(THREADS * done, THREADS * (done + width))
            done += width


def load_levels(words: tile.Array, group: Any, rows: Any, bits: int) -> Any:
    """The unsigned levels of one group of a span of rows."""
    levels = None
    for width, lowest, place in _planes(bits):
        fields = tile.unpack(words[group, rows, place], width).reshape(-1, THREADS, width, 2, 16 // width)
        plane = fields.transpose(0, 2, 4, 1, 3).reshape(-1, GROUP)
        levels = plane if levels is None else levels | plane << lowest
    return levels


def store_levels(words: tile.Array, group: Any, rows: Any, bits: int, levels: Any) -> None:
    for width, lowest, place in _planes(bits):
        fields = (levels >> lowest).reshape(-1, width, 16 // width, THREADS, 2).transpose(0, 3, 1, 4, 2)
        words[group, rows, place] = tile.pack(fields.reshape(-1, GROUP), width, dtype=words.dtype)
