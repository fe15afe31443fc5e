"""`timestamp`, by a clock that moves on by one cycle and one nanosecond whenever it is read."""

from __future__ import annotations

from collections import Counter

from tiledsl.ir.nodes import Op, Value
from tiledsl.ir.timestamps import FIRST_SITE, HEADER_WORDS, MARK_WORDS, Mark, track_words
from tiledsl.semantics import Array


class Clock:
    def __init__(self, tracks: int) -> None:
        self._tracks, self._now = tracks, 0
        self._counts: Counter[tuple[Value, int, int]] = Counter()

    def record(self, op: Op, log: Array, block: int, block_count: int, role: int) -> None:
        """`role` numbers every replica of every role."""
        self._now += 1
        site, words = op.attrs["site"], track_words(op, self._tracks)
        row, skipped = divmod(block, (block_count - 1) // op.attrs["blocks"] + 1)
        if skipped or not words:
            return
        track, key = log[(row * self._tracks + role) * words :][:words], (op.operands[0], block, role)
        if site < FIRST_SITE:
            track[site * MARK_WORDS :][:MARK_WORDS] = Mark(self._now, self._now, self._counts[key], block)
        else:
            track[HEADER_WORDS + self._counts[key] :][:1] = site << 32 | self._now % 2**32
            self._counts[key] += 1
