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


TEXT = """tile 1
kernel f(x: f16[N, H, W, 16], y: f16[M, 16], first: i64, top: i64, P: i64) {
  grid i in 1 {
    thinned = subsample(x, 1, top, -3, steps=[1, 2, 3])
    columns = span(0, size=16)
    store(y[span(0, size=40), columns], load(im2col(thinned, P, 4)[span(first, size=40), columns]))
    store(y[span(40, size=8), columns], load(thinned[0, 1, span(first, size=8), columns]))
    store(y[48, columns], load(im2col(thinned, P, 4)[5, columns]))
  }
}
"""


@pytest.mark.parametrize(("first", "top", "P"), [(0, 0, 3), (-5, -1, 2), (1, 4, 1), (0, 0, 0), (2**40, -(2**50), -1)])
def test_any_part_of_these_arrays_loads_into_registers(backend, first, top, P):
    x, y = whole(4, 5, 7, 16), np.ones((49, 16), np.float16)
    backend.run(tile.parse(TEXT), x, y, first, top, P)

    def thinned(*position):
        source = [start + step * at for start, step, at in zip((1, top, -3), (1, 2, 3), position, strict=True)]
        exists = min(position) >= 0 and all(0 <= at < size for at, size in zip(source, x.shape, strict=False))
        return x[*source] if exists else np.zeros(16)

    def row(i):
        return thinned(i // 4 // P, i // 4 % P, i % 4) if P > 0 else np.zeros(16)

    expected = [*(row(first + i) for i in range(40)), *(thinned(0, 1, first + i) for i in range(8)), row(5)]
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("store(y[48, columns]", "store(x[0, 0, 0, columns]", "does not write"),
        ("[5, columns]", "[reshape(iota(size=1, dtype=i64), shape=[1]), columns]", "spans and scalars"),
        ("[1, 2, 3]", "[1, 2, 9]", "from 1 to 8"),
        ("[1, 2, 3]", "[2, 2, 3]", "first step is 1"),
        ("P, 4)[5", "P)[5", "needs 2 counts"),
    ],
)
def test_other_uses_of_them_are_refused(old, new, words):
    text = TEXT.replace(old, new).replace("y[48,", "y[span(48, size=1)," if "iota" in new else "y[48,")
    with pytest.raises(tile.Error, match=words):
        tile.parse(text)
