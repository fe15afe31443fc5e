import numpy as np
import pytest

import tiledsl as tile


@tile.kernel
def add_number(xs, out, extra, B: tile.Const):
    rows = tile.chunks(xs, B)
    for i in tile.grid(rows.shape[0] + 2 * extra):
        out[i] = rows[i - extra, :].sum()
        rows[i - extra, :] += 10 * (i - extra)


@pytest.mark.parametrize(("lengths", "size"), [((64, 0, 128, 8), 64), ((5, 0, 1, 70, 21), 10), ((0,), 8)])
def test_each_row_is_part_of_one_vector(backend, lengths, size):
    xs = tuple(np.ones(n, np.float32) for n in lengths)
    rows = [min(n - start, size) for n in lengths for start in range(0, n, size)]
    backend.run(add_number, xs, out := np.full(len(rows) + 4, -1, np.float32), 2, B=size)
    np.testing.assert_array_equal(out, [0, 0, *rows, 0, 0])
    np.testing.assert_array_equal(np.concatenate(xs), np.repeat(1 + 10 * np.arange(len(rows)), rows))


def test_vectors_that_overlap_or_have_gaps_are_refused():
    x, out = np.ones(400, np.float32), np.zeros(99, np.float32)
    many = [x[4 * n : 4 * n + 4] for n in range(70)]
    for xs, message in [((x[::2],), "contiguous"), ((x, x), "distinct"), ((*many, x[5:7]), "overlaps")]:
        with pytest.raises(tile.Error, match=message):
            add_number(xs, out, 0, B=8)
    assert (x == 1).all()


def test_a_vector_is_reached_only_through_its_chunks():
    @tile.kernel
    def both_ways(xs):
        rows = tile.chunks(xs, 8)
        for i in tile.grid(rows.shape[0]):
            rows[i, :] = xs[0][0]

    with pytest.raises(tile.Error, match="is cut into chunks"):
        both_ways((np.ones(20, np.float32),))


def test_iterations_that_share_a_row_are_refused():
    @tile.kernel
    def halved(xs):
        rows = tile.chunks(xs, 8)
        for i in tile.grid(rows.shape[0]):
            rows[i // 2, :] = i

    with pytest.raises(tile.Error, match="iterations"):
        halved((np.ones(20, np.float32),))
