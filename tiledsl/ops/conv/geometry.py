"""Which taps connect a convolution's pixels, along one axis.

The input's gradient is a convolution too. With a stride it has that many phases, each a convolution of stride 1 with
some of the taps, whose results interleave. With 3 taps, a stride of 2 and a padding of 1:

    dx[2 * p] = dy[p] * w[1]        dx[2 * p + 1] = dy[p + 1] * w[0] + dy[p] * w[2]
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import tiledsl as tile


@dataclass(frozen=True)
class Axis:
    taps: int
    stride: int
    padding: int
    dilation: int
    is_transposed: bool = False

    @property
    def phases(self) -> int:
        return self.stride if self.is_transposed else 1

    @property
    def step(self) -> int:
        """Between the pixels that neighbouring results of one phase read."""
        return 1 if self.is_transposed else self.stride

    @property
    def _period(self) -> int:
        return self.phases // math.gcd(self.phases, self.dilation)

    def _first(self, phase: Any) -> Any:
        first: Any = self.taps if self.phases > 1 else 0
        for tap in range(min(self._period, self.taps) if self.phases > 1 else 0):
            first = tile.where(phase == (tap * self.dilation - self.padding) % self.stride, tap, first)
        return first

    def count(self, phase: Any) -> Any:
        return tile.cdiv(self.taps - self._first(phase), self._period)

    def tap(self, phase: Any, number: Any) -> tuple[Any, Any]:
        """One of a phase's taps, and the pixel that its first result reads."""
        tap = self._first(phase) + number * self._period
        reach = tap * self.dilation - self.padding
        return tap, (phase - reach) // self.stride if self.is_transposed else reach
