"""A loop is split where its mask hides nothing, and computes what it did for every trip count."""

import numpy as np
import pytest

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place

SIZE = 16


@tile.kernel(overlap=False)
def windowed(a, b, bounds, out, step: tile.Const[int]):
    """Each row of `bounds` gives a loop, and the window of keys whose scores count."""
    for case in tile.grid(bounds.shape[0]):
        acc, low, high = tile.zeros((64, SIZE), tile.float32), bounds[case, 2], bounds[case, 3]
        for start in range(bounds[case, 0], bounds[case, 1], step):
            keys = tile.span(start, SIZE)
            keep = (keys.index[None, :] >= low) & (keys.index[None, :] < high)
            acc += tile.where(keep, a[0:64, 0:SIZE] @ b[keys, 0:SIZE].T, 0.0)
        out[case, 0:64, 0:SIZE] = acc


def arguments(step):
    windows = [(0, 80), (16, 48), (17, 47), (15, 49), (20, 25), (40, 10), (-30, 200), (70, 200)]
    loops = [(0, stop) if step > 0 else (64, 63 - stop) for stop in (-5, 0, 1, 17, 33, 50, 64)]
    bounds = np.array([(*loop, *window) for loop in loops for window in windows], np.int32)
    a, b = place(integers((64, SIZE), np.float16)), place(integers((80, SIZE), np.float16))
    return a, b, bounds, blank((len(bounds), 64, SIZE), np.float32)


@pytest.mark.parametrize("step", [SIZE, -SIZE])
def test_only_the_middle_loop_has_no_mask(step):
    compute = windowed.compile(*arguments(step), step)._scheduled.roles[-1]
    loops = [op.regions[0] for op in compute.walk() if op.name == "for"]
    masked = [any(op.name == "where" and op.result.is_tile for op in body.walk()) for body in loops]
    assert masked == [True, False, True]


@pytest.mark.parametrize("step", [SIZE, -SIZE])
def test_every_trip_count_and_window(step):
    a, b, bounds, out = arguments(step)
    windowed.with_options(backend="scheduled")(a, b, bounds, out, step)
    scores, expected = a.astype(float) @ b.astype(float).T, np.zeros(out.shape)
    for total, (first, stop, low, high) in zip(expected, bounds, strict=True):
        for keys in (np.arange(start, start + SIZE) for start in range(first, stop, step)):
            total += scores[:, keys] * ((keys >= low) & (keys < high))
    assert_holds(out, expected)


def test_a_mask_that_differs_within_a_cluster(backend):
    @tile.kernel(cluster=2)
    def triangular(a, b, out):
        for m in tile.grid(tile.tiles(a.shape[0], 64)):
            acc = tile.zeros((64, 64), tile.float32)
            for n in tile.tiles(b.shape[0], 64):
                acc += tile.where(n.index[None, :] <= m.index[:, None], a[m, 0:SIZE] @ b[n, 0:SIZE].T, 0.0)
            out[m, 0:64] = acc

    a, b = (place(integers((192, SIZE), np.float16, seed=seed)) for seed in (0, 1))
    backend.run(triangular, a, b, out := blank((192, 64), np.float32))
    assert_holds(out, np.tril(a.astype(float) @ b.astype(float).T).reshape(192, 3, 64).sum(1))
    assert "multicast" in triangular.compile(a, b, out).ptx
