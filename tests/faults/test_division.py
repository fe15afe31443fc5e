"""`/` is correctly rounded, however often its divisor is used, unless the quotient goes straight to 16 bits."""

import ml_dtypes
import numpy as np
import pytest

import tiledsl as tile
from tests.language.checking import assert_close

EXTREMES = np.float32([0, -0.0, 1e-45, -3e-39, 2e-38, 1e-25, 1e25, -3.4e38, np.inf, -np.inf, np.nan])


@tile.kernel(warps=1)
def by_row(x, y, out):
    for m in tile.grid(x.shape[0]):
        out[m, :] = x[m, :] / y[m]


def operands(rng):
    """Rows of ordinary dividends, which take the fast path, and rows that also hold one extreme each."""
    y = np.concatenate([np.float32([41, 3, 1 - 2**-24, -7, 2**-40, 2**40]), EXTREMES, np.full(len(EXTREMES), 41, "f4")])
    x = (rng.uniform(-2, 2, (len(y), 256)) * 2.0 ** rng.integers(-79, 79, (len(y), 256))).astype("f4")
    x[:, :64] = np.arange(64) * np.clip(y, -1e30, 1e30)[:, None]
    x[:, 64] = -0.0
    x[-len(EXTREMES) :, 100::8] = EXTREMES[:, None]
    return x, y


@np.errstate(all="ignore")
def test_a_shared_divisor_gives_every_bit(backend):
    x, y = operands(np.random.default_rng(0))
    out, expected = np.zeros_like(x), x / y[:, None]
    backend.run(by_row, x, y, out)
    assert_close(out, expected, exact=True)
    np.testing.assert_array_equal(np.signbit(out)[out == 0], np.signbit(expected)[out == 0])


@pytest.mark.parametrize("width", [41, 49.0, 0.25, 41 * 2.0**-140])
@np.errstate(all="ignore")
def test_multiples_of_a_constant_divide_exactly(backend, width):
    @tile.kernel(warps=1)
    def bins(x, out):
        for n in tile.grid(tile.tiles(x.shape[0], 256)):
            out[n] = tile.floor(x[n] / width)

    x, out = np.arange(512, dtype="f4") * np.float32(width), np.zeros(512, "f4")
    backend.run(bins, x, out)
    assert_close(out, np.arange(512), exact=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@np.errstate(all="ignore")
def test_a_quotient_of_16_bits_is_within_an_ulp(backend, dtype):
    x, y = operands(np.random.default_rng(1))
    out, expected = np.zeros(x.shape, dtype), (x / y[:, None]).astype(dtype)
    backend.run(by_row, x, y, out)
    np.testing.assert_array_equal(np.isnan(out), np.isnan(expected))
    assert np.abs(out.view("i2").astype(int) - expected.view("i2"))[~np.isnan(expected)].max() <= 1


def test_only_a_narrowed_quotient_drops_the_correction():
    narrow, wide = (by_row.compile("f32[M,256]", "f32[M]", f"{dtype}[M,256]") for dtype in ("bf16", "f32"))
    assert "fma.rn" not in narrow.ptx and wide.ptx.count("fma.rn.f32") == 2 * 256 // 32
