"""Folding the constant factors on either side of a score mod into the softmax scale.

The compiler keeps a kernel's multiplications as written, since each one rounds. Attention promises no particular
rounding of its scores, and each multiplication of them costs it a few percent.
"""

from __future__ import annotations

from typing import Any

import tiledsl as tile

_BOUNDED = ("tanh", "sigmoid", "erf", "sin", "cos")
_MODEST = 2.0**16


def _is_modest(factor: object) -> bool:
    return isinstance(factor, int | float) and 1 / _MODEST <= factor <= _MODEST


class Scaled(tile.Tile):
    """`base * factor`. Multiplying or dividing it by a Python number changes the factor."""

    __slots__ = ("_base", "_factor")

    def __init__(self, base: tile.Tile, factor: float) -> None:
        super().__init__((base * factor).ir)
        self._base, self._factor = base, factor

    def __mul__(self, other: Any) -> Any:
        if _is_modest(other) and _is_modest(self._factor * other):
            return Scaled(self._base, self._factor * other)
        return tile.multiply(self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self * (1 / other) if _is_modest(other) else tile.divide(self, other)


def bounded(scores: tile.Tile) -> tuple[tile.Tile, float] | None:
    """`scores` as a tile between -1 and 1 and a positive factor, if they are a modest multiple of one."""
    value, factor = scores.ir, 1.0
    if mul := value.made_by("mul"):
        value, other = mul.operands[:: -1 if mul.operands[1].is_tile else 1]
        factor = other.constant or 0.0
    return (tile.Tile(value), factor) if value.made_by(*_BOUNDED) and _is_modest(factor) else None
