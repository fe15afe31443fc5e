import numpy as np
import pytest

import tiledsl as tile


@tile.kernel
def slopes(x, out, function: tile.Const):
    for n in tile.grid(tile.tiles(x.shape[0], 32)):
        out[n] = tile.derivative(function, x[n], 2.0)


@tile.kernel
def values(x, out, function: tile.Const):
    for n in tile.grid(tile.tiles(x.shape[0], 32)):
        out[n] = function(x[n], 2.0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, cap: cap * tile.tanh(x / cap),
        lambda x, cap: tile.where(x > 0, tile.sqrt(x), tile.expm1(x) * x),
        lambda x, cap: tile.clip(x, -1, cap) ** 3 + tile.floor(x) + abs(x) ** cap,
        lambda x, cap: tile.sigmoid(x) / tile.log1p(x * x + 1) - tile.erf(tile.sin(x)),
        lambda x, cap: x + tile.arange(32) + x.astype(tile.int32),
        lambda x, cap: cap,
    ],
)
def test_it_agrees_with_finite_differences(function):
    x, (found, left, right) = np.linspace(-3.01, 3.02, 50), np.zeros((3, 50))
    slopes(x, found, function)
    values(x - 1e-6, left, function)
    values(x + 1e-6, right, function)
    np.testing.assert_allclose(found, (right - left) / 2e-6, rtol=1e-6, atol=1e-6)


def test_a_function_that_is_not_elementwise_is_refused_at_its_line():
    def centered(x, _):
        return x - x.max()

    with pytest.raises(tile.Error, match="`reduce` has no elementwise derivative") as raised:
        slopes(np.ones(32), np.ones(32), centered)
    assert raised.value.diagnostics[0].location.line == centered.__code__.co_firstlineno + 1
