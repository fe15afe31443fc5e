"""A running sum whose factor overflows is infinite, though most threads' shares of it are zero."""

import numpy as np
import pytest

import tiledsl as tile
from tests.faults.views import assert_holds, blank, place

FACTORS = {
    "any exponent": lambda gate, top: tile.exp(gate),
    "a difference": lambda gate, top: tile.exp(gate - top),
    "a maximum first": lambda gate, top: tile.exp(tile.maximum(gate, top) - top),
    "a negative scale": lambda gate, top: tile.exp((top - tile.maximum(gate, top)) * -2),
}


@tile.kernel
def decayed(x, gates, out, factor: tile.Const):
    for m in tile.grid(x.shape[0]):
        total = 0.0
        for n in tile.tiles(x.shape[1], 128):
            total = total * factor(gates[n.number], gates[0]) + x[m, n].sum()
        out[m] = total


@pytest.mark.parametrize("factor", FACTORS)
def test_an_infinite_factor_gives_infinity(backend, factor):
    x, gates = place(np.eye(1, 256, dtype=np.float32)), place(np.array([0, 100], np.float32))
    backend.run(decayed, x, gates, out := blank((1,), np.float32), factor=FACTORS[factor])
    assert_holds(out, np.array([np.inf]))
