"""An index that is loaded past its span's stop is padding, and nothing is written at it."""

import numpy as np
import pytest

import tiledsl as tile

IDS = np.array([5, 2, 7, 1, 3], np.int32)
ROWS = np.arange(1.0, 16, dtype=np.float32).reshape(5, 3)
WRITES = {
    "rows": lambda out, ids, x: tile.store(out, (ids, slice(None)), x),
    "computed rows": lambda out, ids, x: tile.store(out, (ids.astype(tile.int64) * 2 // 2, slice(None)), x),
    "columns": lambda out, ids, x: tile.store(out.T, (slice(None), ids), x.T),
    "elements": lambda out, ids, x: tile.scatter(out, (ids[None, :].T, tile.arange(3)[None, :]), x),
    "flat offsets": lambda out, ids, x: tile.store(out.reshape(-1), ids[:, None] * 3 + tile.arange(3), x),
    "an atomic": lambda out, ids, x: tile.atomic_max(out, (ids, slice(None)), x),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_scatter_leaves_row_zero_alone(backend, name):
    @tile.kernel
    def scatter(ids, x, out):
        for n in tile.grid(tile.tiles(ids.shape[0], 4)):
            WRITES[name](out, ids[n], x[n, :])

    out, wanted = np.full((2, 8, 3), -1, np.float32)
    wanted[IDS] = ROWS
    backend.run(scatter, IDS, ROWS, out)
    assert out.tolist() == wanted.tolist()


def test_a_histogram_does_not_count_padding(backend):
    @tile.kernel
    def histogram(ids, out):
        for n in tile.grid(tile.tiles(ids.shape[0], 4)):
            tile.atomic_add(out.at[ids[n]], 1)

    out = np.zeros(8, np.int32)
    backend.run(histogram, IDS, out)
    assert out.tolist() == np.bincount(IDS).tolist()


def test_a_position_that_the_kernel_gives_its_padding_is_written(backend):
    @tile.kernel
    def histograms(ids, out):
        for n in tile.grid(tile.tiles(ids.shape[0], 4)):
            tile.atomic_add(out.at[0, tile.load(ids, n, fill=4)], 1)
            tile.atomic_add(out.at[1, tile.where(n.valid, ids[n], 4)], 1)
            tile.atomic_add(out.at[2, ids[n] + ids[tile.span(n.start - 4, 4, ids.shape[0])]], 1)

    out = np.zeros((3, 9), np.int32)
    backend.run(histograms, IDS, out)
    assert out[0].tolist() == out[1].tolist() == np.bincount([*IDS, 4, 4, 4], minlength=9).tolist()
    assert out[2].tolist() == np.bincount([5, 2, 7, 1, 3 + 5, 2, 7, 1]).tolist()
