"""Counter-based random numbers, which depend only on a seed and a counter, and not on tile sizes or grid order.

The generator is Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). Its key is the 64-bit seed, and its counter is
the 64-bit counter followed by two words of zero; the low word comes first in both.
"""

from __future__ import annotations

import math
from typing import Any

from tiledsl.diagnostics import Code
from tiledsl.frontend.context import fail, shared_with_formulas
from tiledsl.frontend.library.arithmetic import cos, log, sin, sqrt
from tiledsl.frontend.library.conversions import astype
from tiledsl.frontend.operands import as_operand, describe, dtype_of
from tiledsl.frontend.tiles import Tile
from tiledsl.ir.dtypes import float32, uint32, uint64

__all__ = ["bits", "bits4", "normal", "normal4", "uniform", "uniform4"]

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _halves(wide: Tile) -> tuple[Tile, Tile]:
    return astype(wide, uint32), astype(wide >> 32, uint32)


def _words(thing: Any, what: str) -> tuple[Tile, Tile]:
    operand = as_operand(thing)
    if not dtype_of(operand).is_integer:
        raise fail(Code.DTYPE, f"the {what} must be an integer, found {describe(operand)}")
    return _halves(astype(operand if isinstance(operand, Tile) else operand % 2**64, uint64))


def _philox(seed: Any, counter: Any) -> list[Tile]:
    key = _words(seed, "seed")
    state = [*_words(counter, "counter"), astype(0, uint32), astype(0, uint32)]
    for _ in range(_ROUNDS):
        low0, high0 = _halves(astype(state[0], uint64) * _MULTIPLIERS[0])
        low1, high1 = _halves(astype(state[2], uint64) * _MULTIPLIERS[1])
        state = [high1 ^ state[1] ^ key[0], low1, high0 ^ state[3] ^ key[1], low0]
        key = key[0] + _KEY_STEPS[0], key[1] + _KEY_STEPS[1]
    return state


def _fraction(word: Tile) -> Any:
    """The top 24 bits, which float32 holds exactly, so the result is never rounded up to 1."""
    return astype(word >> 8, float32) * 2.0**-24


@shared_with_formulas
def bits(seed: Any, counter: Any) -> Tile:
    """A random uint32 for each counter."""
    return _philox(seed, counter)[0]


@shared_with_formulas
def uniform(seed: Any, counter: Any) -> Tile:
    """A float32 in [0, 1) for each counter."""
    fraction: Tile = _fraction(bits(seed, counter))
    return fraction


@shared_with_formulas
def normal(seed: Any, counter: Any) -> Tile:
    """A standard normal float32 for each counter, by the Box-Muller transform."""
    sample: Tile = normal4(seed, counter)[0]
    return sample


@shared_with_formulas
def bits4(seed: Any, counter: Any) -> tuple[Tile, ...]:
    """Four independent uint32 for each counter, at the cost of one. The first is that of `bits`."""
    return tuple(_philox(seed, counter))


@shared_with_formulas
def uniform4(seed: Any, counter: Any) -> tuple[Tile, ...]:
    """Four independent float32 in [0, 1) for each counter. The first is that of `uniform`."""
    return tuple(map(_fraction, _philox(seed, counter)))


@shared_with_formulas
def normal4(seed: Any, counter: Any) -> tuple[Tile, ...]:
    """Four independent standard normal float32 for each counter. The first is that of `normal`."""
    fractions: Any = uniform4(seed, counter)
    pairs = [(sqrt(-2.0 * log(1.0 - fractions[n])), 2 * math.pi * fractions[n + 1]) for n in (0, 2)]
    return tuple(radius * wave(angle) for radius, angle in pairs for wave in (cos, sin))
