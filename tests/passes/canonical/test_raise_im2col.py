"""Convolutions in the spellings that TMA reads, and in near misses of them, against NumPy."""

import itertools
import math

import numpy as np
import pytest

import tiledsl as tile


def whole(*shape, seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float16)


def convolved(x, w, sizes, step=1, pad=1, dilation=1):
    """`w` has its taps first."""
    out = np.zeros((len(x), *sizes, w.shape[-1]), np.float32)
    for pixel, tap in itertools.product(np.ndindex(*sizes), np.ndindex(*w.shape[:-2])):
        source = [step * p + dilation * r - pad for p, r in zip(pixel, tap, strict=True)]
        if all(0 <= at < size for at, size in zip(source, x.shape[1:], strict=False)):
            out[:, *pixel] += x[:, *source].astype(np.float32) @ w[tap].astype(np.float32)
    return out


def copies(kernel, *args, **constants):
    """How TMA reads the first array."""
    (launch,) = kernel.with_options(arch="sm_90").compile(*args, **constants)._description.launches
    maps = [each for each in launch.parameters if getattr(each, "array", "") == "x" and hasattr(each, "box")]
    return {"im2col" if each.corners else "strided" if each.steps else "tiled" for each in maps}


@tile.kernel
def gathered(x, w, y, pad, dilation, STEP: tile.Const, FORM: tile.Const = "quotients", BM: tile.Const = 64):
    (N, *sizes, K), taps = y.shape, w.shape[:-2]
    for m, n in tile.grid(tile.tiles(N * math.prod(sizes), BM), tile.tiles(K, 32)):
        rest, pixel = m.index[:, None], []
        if FORM == "remainders":
            image, rest = rest // (sizes[0] * sizes[1]), rest % (sizes[0] * sizes[1])
            pixel = [rest // sizes[1], rest % sizes[1]]
        else:
            for size in reversed(sizes):
                rest, pixel = rest // size, [rest % size, *pixel]
            image = rest
        acc = tile.zeros((BM, 32))
        for number in range(math.prod(taps)):
            tap = [number // math.prod(taps[axis + 1 :]) % size for axis, size in enumerate(taps)]
            at = [STEP * p + r * dilation - pad for p, r in zip(pixel, tap, strict=True)]
            mask = {"masked": (at[0] >= 0) & (at[0] < x.shape[1]), "tighter": at[0] > 0}.get(FORM, True)
            for c in tile.tiles(x.shape[-1], 32):
                acc += tile.gather(x, (image, *at, c.index[None, :]), mask=mask) @ w[*tap, c, n]
        y.reshape(-1, K)[m, n] = acc


@pytest.mark.parametrize(
    ("image", "taps", "sizes", "step", "pad", "dilation", "form"),
    [
        ((9, 11), (3, 3), (9, 11), 1, 1, 1, "quotients"),
        ((9, 11), (3, 2), (5, 6), 2, 1, 1, "remainders"),
        ((12, 7), (2, 3), (3, 3), 3, 0, 2, "masked"),
        ((1, 5), (2, 2), (4, 1), 1, 2, 1, "quotients"),
        ((100,), (4,), (49,), 2, 3, 5, "quotients"),
        ((4, 5, 6), (2, 1, 2), (4, 3, 6), 1, 1, 1, "quotients"),
        # No map has room for these offsets, or for this bounding box, so warps copy.
        ((2, 90), (1, 2), (2, 90), 1, 70, 71, "quotients"),
        ((2, 90), (1, 2), (2, 9), 1, 0, 1, "quotients"),
    ],
)
def test_gathered_pixels_go_by_im2col(backend, image, taps, sizes, step, pad, dilation, form):
    x, w, y = whole(3, *image, 40), whole(*taps, 40, 40), np.zeros((3, *sizes, 40), np.float32)
    backend.run(gathered, x, w, y, pad, dilation, STEP=step, FORM=form)
    np.testing.assert_array_equal(y, convolved(x, w, sizes, step, pad, dilation))
    assert copies(gathered, x, w, y, pad, dilation, STEP=step, FORM=form) == {"im2col"}


@pytest.mark.parametrize("cluster", [(1, 2), (2, 1)])
def test_im2col_is_multicast(backend, cluster):
    x, w, y = whole(3, 9, 11, 64), whole(2, 2, 64, 64), np.zeros((3, 9, 11, 64), np.float32)
    backend.run(gathered.with_options(cluster=cluster), x, w, y, 1, 1, STEP=1, BM=128)
    np.testing.assert_array_equal(y, convolved(x, w, (9, 11)))


def test_a_mask_that_hides_more_than_the_border_stays(backend):
    x, w, y = whole(2, 6, 7, 32), whole(3, 3, 32, 32), np.zeros((2, 6, 7, 32), np.float32)
    backend.run(gathered, x, w, y, 1, 1, STEP=1, FORM="tighter")
    x[:, 0] = 0
    np.testing.assert_array_equal(y, convolved(x, w, (6, 7)))


@tile.kernel
def by_rows(x, w, y, LEFT: tile.Const = 0, RIGHT: tile.Const = 0, UNROLLED: tile.Const = False):
    (N, H, W, C), K = x.shape, y.shape[3]
    pixels = x.reshape(-1, C)
    for m in tile.grid(tile.tiles(N * H * W, 64)):
        row, column, acc = m.index // W % H, m.index % W, tile.zeros((64, 32))
        for r in range(3):
            for first in range(0, 3, 3 if UNROLLED else 1):
                for s in (0, 1, 2) if UNROLLED else (first,):
                    inside = (row + r >= 1) & (row + r <= H) & (column + s >= 1 + LEFT) & (column + s - 1 < W - RIGHT)
                    rows = pixels.at[m.index + (r - 1) * W + s - 1, :32]
                    acc += tile.load(rows, mask=inside[:, None]) @ w[r, s, :32, :32]
        y.reshape(-1, K)[m, :32] = acc


@pytest.mark.parametrize(("left", "right", "unrolled"), [(0, 0, False), (0, 0, True), (1, 0, False), (0, 1, False)])
def test_shifted_rows_under_a_mask(backend, left, right, unrolled):
    x, w, y = whole(3, 5, 9, 32), whole(3, 3, 32, 32), np.zeros((3, 5, 9, 32), np.float32)
    constants = {"LEFT": left, "RIGHT": right, "UNROLLED": unrolled}
    backend.run(by_rows, x, w, y, **constants)
    assert copies(by_rows, x, w, y, **constants) == {"tiled" if left or right else "im2col"}
    x[:, :, :left], x[:, :, 9 - right :] = 0, 0
    np.testing.assert_array_equal(y, convolved(x, w, (5, 9)))


@tile.kernel
def by_patches(x, w, y, STEP: tile.Const, BW: tile.Const):
    N, P, Q, _ = y.shape
    for b, p, q in tile.grid(N, tile.tiles(P, 2), tile.tiles(Q, BW)):
        acc = tile.zeros((2 * BW, 32))
        for r in range(3):
            for s in range(3):
                patch = x[b, STEP * p.index + r - 1, STEP * q.index + s - 1, :32]
                acc += patch.reshape(2 * BW, 32) @ w[r, s, :32, :32]
        y[b, p, q, :32] = acc.reshape(2, BW, 32)


@pytest.mark.parametrize(
    ("step", "width", "way"), [(2, 32, {"strided"}), (3, 32, {"strided"}), (8, 64, set()), (9, 32, set())]
)
def test_strided_patches(backend, step, width, way):
    x, w = whole(2, 11, 75, 32), whole(3, 3, 32, 32)
    y = np.zeros((2, *(sizes := (10 // step + 1, 74 // step + 1)), 32), np.float32)
    backend.run(by_patches, x, w, y, STEP=step, BW=width)
    np.testing.assert_array_equal(y, convolved(x, w, sizes, step))
    assert copies(by_patches, x, w, y, STEP=step, BW=width) == way
