"""`float4_e2m1fn`, `float8_e8m0fnu` and dots with block scales, against their definitions."""

import ml_dtypes
import numpy as np
import pytest

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place

BF16, E4M3, E8M0 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
E2M1 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


@tile.kernel
def round_trip(x, packed, scales, fours, eights):
    for _ in tile.grid(1):
        packed[...] = tile.pack(x[...].astype(tile.float4_e2m1fn), 4)
        scales[...] = x[...].astype(tile.float8_e8m0fnu)
        fours[...] = tile.unpack(packed[...], 4, dtype=tile.float4_e2m1fn).astype(tile.float32)
        eights[...] = scales[...].astype(tile.float32)


def test_conversions(backend):
    x = np.float32([0, 0.25, 0.26, 0.75, -1.25, 1.49, 1.75, 2.5, -3.5, 5, 5.1, 1e30, -np.inf, np.nan, 3e38, 1e-45])
    outputs = blank(8, np.uint8), blank(16, E8M0), blank(16, np.float32), blank(16, np.float32)
    backend.run(round_trip, x, *outputs)
    assert outputs[2].tolist() == [0, 0, 0.5, 1, -1, 1.5, 2, 2, -4, 4, 6, 6, -6, 0, 6, 0]
    assert (E2M1[outputs[0] & 15] == outputs[2][::2]).all() and (E2M1[outputs[0] >> 4] == outputs[2][1::2]).all()
    powers = [-127, -2, -2, 0, 0, 0, 1, 1, 2, 2, 2, 100, np.nan, np.nan, np.nan, -127]
    np.testing.assert_array_equal(outputs[3], np.exp2(powers))


@tile.kernel
def product(a, b, a_scales, b_scales, c):
    for _ in tile.grid(1):
        c[...] = tile.dot(
            a[...], b[...].T, a_scales=None if a_scales is None else a_scales[...], b_scales=b_scales[...]
        )


def operand(rows, dtype, scale, seed):
    """Values and scales for 128 along K, and the numbers that they stand for."""
    values = integers((rows, 64), dtype, 255, seed) if dtype == np.uint8 else integers((rows, 128), dtype, 4, seed)
    plain = E2M1[np.stack([values & 15, values >> 4], -1).reshape(rows, -1)] if dtype == np.uint8 else values
    scales = np.exp2(integers((rows, 8 if scale == E4M3 else 4), float, 1, seed)) * (1.5 if scale == E4M3 else 1)
    return place(values), place(scales.astype(scale)), plain.astype(float) * scales.repeat(128 // scales.shape[1], 1)


@pytest.mark.parametrize("only_weights", [False, True])
@pytest.mark.parametrize(("dtype", "scale"), [(E4M3, E8M0), (np.uint8, E8M0), (np.uint8, E4M3)])
def test_a_dot_scales_each_group_along_k(backend, dtype, scale, only_weights):
    (a, a_scales, left), (b, b_scales, right) = operand(16, dtype, scale, 0), operand(72, dtype, scale, 1)
    if only_weights:
        a, a_scales = place(left.astype(BF16)), None
    backend.run(product, a, b, a_scales, b_scales, c := blank((16, 72), np.float32))
    assert_holds(c, left @ right.T)


def test_float16_is_exact_beside_scales_that_it_could_not_hold(backend):
    a = place((1 + integers((16, 128), float, 500) / 1024).astype(np.float16))
    b, b_scales, right = operand(72, np.uint8, E8M0, 1)
    factors = np.exp2(np.arange(-36, 36))[:, None]
    b_scales[...] = b_scales.astype(float) * factors
    backend.run(product, a, b, None, b_scales, c := blank((16, 72), np.float32))
    assert_holds(c, a.astype(float) @ (right * factors).T)


@pytest.mark.parametrize(
    ("signature", "words"),
    [
        (["f32[16,128]", "u8[64,64]", None, "e8m0[64,4]"], "must be bfloat16 or float16"),
        (["bf16[16,128]", "u8[64,64]", None, "e8m0[64,8]"], "scales"),
        (["bf16[16,128]", "u8[64,64]", None, "f32[64,4]"], "scales"),
        (["bf16[16,128]", "i8[64,128]", None, "e8m0[64,4]"], "i8|int8"),
    ],
)
def test_other_formats_are_refused_at_the_dot(signature, words):
    with pytest.raises(tile.Error, match=words) as caught:
        product.compile(*signature, "f32[16,64]")
    assert caught.value.diagnostics[0].location.file == __file__
