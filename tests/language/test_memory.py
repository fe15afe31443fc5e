import numpy as np
import pytest

import tiledsl as tile
from tests.language.checking import assert_close, bfloat16, e5m2, sample


def counting(*shape, dtype=np.int32):
    return np.arange(1, 1 + np.prod(shape)).reshape(shape).astype(dtype)


def padded(x, amount=16):
    return np.pad(x, [(0, amount)] * x.ndim)


def run_loads(backend, loads, expected, *arrays):
    """`loads` takes the arrays, and gives a tile for each of `expected`."""

    @tile.kernel
    def kernel(arrays, outputs):
        for _ in tile.grid(1):
            for out, loaded, shape in zip(outputs, loads(*arrays), shapes, strict=True):
                assert loaded.shape == shape
                out[...] = loaded

    shapes = [np.shape(wanted) for wanted in expected]
    outputs = tuple(np.full(shape, -77, np.int64) for shape in shapes)
    backend.run(kernel, arrays, outputs)
    for number, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
        assert_close(actual, wanted, label=f"load {number}")


def test_forms_of_index(backend):
    x, ids = counting(3, 5, 6), np.array([[4, 0, -1], [9, 2, 2]], np.int32)

    def loads(x, ids):
        rows = ids[...]
        return [
            x[1, 2, 3],
            x[2],
            x[..., 1],
            x[0, ..., None, 2:4],
            x[1, 3:8, 1:9:3],
            x[1, ::-1, 4::-2],
            x[0, tile.span(ids[0, 0] - 1, 3), tile.span(1, 4, stop=3)],
            x[0, tile.span(ids[0, 2], 3), 0],
            x[1, rows, 1:3],
            x[tile.arange(2), 1, tile.arange(3) * 2],
            x[2, [1, 0], x.shape[2] - 1],
            x[ids[1, 0], 0, 0] + x[ids[0, 2], 0, 0],
        ]

    p = padded(x)
    expected = [x[1, 2, 3], x[2], x[..., 1], x[0, ..., None, 2:4], p[1, 3:8, 1:9:3], x[1, ::-1, 4::-2]]
    expected += [p[0, 3:6, 1:5] * [1, 1, 0, 0], [0, *x[0, :2, 0]], p[1, ids, 1:3], x[:2, 1, ::2], x[2, [1, 0], -1], 0]
    run_loads(backend, loads, expected, x, ids)


def test_long_forms_and_windows(backend):
    x, ids = counting(6, 4), np.array([1, 4, 7, -1], np.int64)

    def loads(x, ids):
        rows, even = ids[:], tile.arange(4) % 2 == 0
        window = x.window(ids[0], ids[1])
        return [
            tile.load(x, (tile.span(4, 4), ...), fill=-1),
            tile.load(x.at[0], mask=even, fill=-tile.arange(4)),
            tile.load(x, (slice(0, 2), slice(0, 4)), 9, even),
            tile.gather(x, (rows, tile.arange(4)), fill=-5),
            tile.gather(x, (rows[:2, None], tile.arange(4)), mask=even),
            tile.gather(x, (tile.span(0, 4, stop=3), 2)),
            window[0:4, 1],
            window[tile.span(ids[3], 3), 0],
            window.window(1, 3, axis=-1)[1, 0:3],
            window.shape[0] * 10 + x.window(ids[1], ids[0]).shape[0],
        ]

    even = np.arange(4) % 2 == 0
    expected = [np.vstack([x[4:], -np.ones((2, 4))]), np.where(even, x[0], -np.arange(4)), np.where(even, x[:2], 9)]
    expected += [[x[1, 0], x[4, 1], -5, -5], x[[1, 4]] * even, [*x[:3, 2], 0], [*x[1:4, 1], 0], [0, *x[1:3, 0]]]
    run_loads(backend, loads, [*expected, [*x[2, 1:3], 0], 30], x, ids)


def test_reshaping_and_viewing_arrays(backend):
    x, gapped = counting(4, 6), counting(2, 3, 3, 4)[:, :, :2]

    def loads(x, gapped):
        return [
            x.reshape(-1)[3:9],
            x.reshape(x.shape[0], 2, -1)[1],
            x.reshape((3, 8))[...],
            x.T[2],
            x.view(tile.int16)[1],
            x.view(tile.int64)[2],
            x.view(tile.uint32).reshape(-1).window(5, 8)[0:4],
            gapped.reshape(6, 8)[...],
            gapped.reshape(-1, *gapped.shape[2:])[4],
        ]

    expected = [x.ravel()[3:9], x.reshape(4, 2, 3)[1], x.reshape(3, 8), x.T[2], x.view(np.int16)[1]]
    expected += [x.view(np.int64)[2], [6, 7, 8, 0], gapped.reshape(6, 8), gapped.reshape(6, 2, 4)[4]]
    run_loads(backend, loads, expected, x, gapped)


def test_stores(backend):
    @tile.kernel
    def kernel(x, ids):
        for _ in tile.grid(1):
            rows = ids[:]
            x[0] = 1
            x[1, 0:9:2] = tile.arange(5)
            x[tile.span(2, 4, stop=4), 1:3] = tile.arange(2)[None, None, :] > 0
            x[4, :] += 0.5
            x[4, 0] *= x[4, 1]
            x[rows, 5] = -1
            tile.store(x, (5, slice(None)), tile.arange(6), mask=tile.arange(6) > 3)
            tile.store(x.at[6, None, 0:2], tile.full((1, 2), 3, tile.int8))
            tile.scatter(x, (rows, tile.arange(4)), tile.arange(4) * 10, mask=rows != 6)

    x, ids = counting(8, 6, dtype=np.float32), np.array([7, -1, 6, 8], np.int32)
    expected = x.copy()
    expected[0], expected[1, ::2], expected[2:4, 1:3] = 1, [0, 1, 2], [0, 1]
    expected[4] += 0.5
    expected[4, 0] *= expected[4, 1]
    expected[6:, 5], expected[5, 4:], expected[6, :2], expected[7, 0] = -1, [4, 5], 3, 0
    backend.run(kernel, x, ids)
    assert_close(x, expected)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, e5m2, bfloat16, np.float32, np.int64])
def test_tiled_copy(backend, dtype):
    @tile.kernel
    def kernel(x, out, bias):
        for b, m, n in tile.grid(x.shape[0], tile.tiles(x.shape[1], 3), tile.tiles(1, x.shape[2], 8)):
            out[b, n, m] = x[b, m, n].T if bias is None else x[b, m, n].T + bias[m]

    x, out = sample((2, 7, 19), dtype), np.zeros((2, 19, 7), dtype)
    backend.run(kernel, x, out, None)
    assert_close(out[:, 1:], x.mT[:, 1:], exact=True)
    assert not out[:, 0].astype(bool).any()


def test_spans(backend):
    @tile.kernel
    def kernel(bounds, forward, backward, stepped, dealt):
        def record(out, row, span):
            out[row] = tile.stack([span.start, span.stop, span.number, span.index.sum(), span.valid.sum(), span.size])

        for m in tile.grid(tile.tiles(2, 13, 5)):
            record(dealt, m.number, m)
            if m.number == 0:
                for k in tile.tiles(bounds[0], bounds[1], 5):
                    record(forward, k.number, k)
                for row, k in enumerate(reversed(tile.tiles(bounds[0], bounds[1], 5))):
                    record(backward, row, k)
                for k in tile.tiles(2, bounds[1], 5, step=4):
                    record(stepped, k.number, k)

    def table(step):
        starts = enumerate(range(2, 13, step))
        return [[s, min(s + 5, 13), n, 5 * s + 10, min(5, 13 - s), 5] for n, s in starts]

    outputs = [np.zeros((3, 6), np.int64) for _ in range(4)]
    backend.run(kernel, np.array([2, 13], np.int32), *outputs)
    assert_close(np.stack(outputs), [table(5), table(5)[::-1], table(4), table(5)])


@pytest.mark.parametrize(
    "dtype", [np.int32, np.uint32, np.int64, np.uint64, np.float16, bfloat16, np.float32, np.float64]
)
def test_atomics_apply_every_duplicate(backend, dtype):
    integer = np.dtype(dtype).kind in "iu"
    ours = (tile.atomic_add, tile.atomic_max, tile.atomic_min, tile.atomic_and, tile.atomic_or, tile.atomic_xor)
    ours = ours if integer else ours[:3]

    @tile.kernel
    def kernel(x, ids, values):
        for m in tile.grid(tile.tiles(ids.shape[0], 8)):
            for row, atomic in enumerate(ours):
                atomic(x, (row, ids[m]), values[m], mask=m.valid)

    generator = np.random.default_rng(0)
    ids, values = generator.integers(0, 7, 21), generator.integers(0, 12, 21).astype(dtype)
    x = np.full((len(ours), 6), 6, dtype)
    expected = x.astype(np.int64)
    theirs = np.add, np.maximum, np.minimum, np.bitwise_and, np.bitwise_or, np.bitwise_xor
    for row, ufunc in zip(expected, theirs, strict=False):
        ufunc.at(row, ids[ids < 6], values[ids < 6].astype(np.int64))
    backend.run(kernel, x, ids, values)
    assert_close(x, expected, exact=True)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32])
@pytest.mark.parametrize(("columns", "stop"), [(128, 128), (128, 77), (131, 131)])
def test_whole_rows_are_added_atomically(backend, dtype, columns, stop):
    @tile.kernel
    def kernel(x, ids, values, stop):
        for m, n in tile.grid(tile.tiles(ids.shape[0], 16), tile.tiles(stop, 64)):
            tile.atomic_add(x, (ids[m], n), values[m, n], mask=m.valid[:, None])

    generator = np.random.default_rng(0)
    ids, values = generator.integers(-1, 7, 40), generator.integers(-3, 4, (40, columns))
    x, expected, inside = np.ones((6, columns), dtype), np.ones((6, columns), np.int64), (ids >= 0) & (ids < 6)
    np.add.at(expected[:, :stop], ids[inside], values[inside, :stop])
    backend.run(kernel, x, ids, values.astype(dtype), stop)
    assert_close(x, expected, exact=True)


def test_atomics_give_old_values(backend):
    @tile.kernel
    def kernel(x, old):
        for _ in tile.grid(1):
            old[0] = tile.atomic_add(x.at[0, 0:5], 10, mask=tile.arange(5) != 1, order="acq_rel", scope="system")
            old[1] = tile.atomic_exchange(x, (1, tile.span(0, 5)), tile.arange(5), scope="block")
            old[2] = tile.atomic_cas(x, (2, slice(0, 5)), 10, -1)

    x, old = counting(3, 4), np.full((3, 5), 99, np.int32)
    backend.run(kernel, x, old)
    assert_close(old, [[1, 0, 3, 4, 0], [5, 6, 7, 8, 0], [9, 10, 11, 12, 0]])
    assert_close(x, [[11, 2, 13, 14], [0, 1, 2, 3], [9, -1, 11, 12]])


def test_the_last_arrival_finishes_a_split_sum(backend):
    @tile.kernel
    def kernel(x, out, scale):
        parts = tile.cdiv(x.shape[0], 16)
        partial, arrived = tile.scratch(parts, tile.float32), tile.scratch((1,), tile.int32, zero=True)
        factor = scale[0]
        for m in tile.grid(tile.tiles(x.shape[0], 16)):
            partial[m.number] = x[m].sum()
            if tile.atomic_add(arrived, 0, 1, order="acq_rel") == parts - 1:
                out[()] = partial[0:8].sum() * factor

    x, out = sample(70, np.float32), np.zeros((), np.float32)
    backend.run(kernel, x, out, np.array([2], np.float32))
    assert_close(out, 2 * x.sum())


@tile.kernel
def _through_scratch(x, y):
    held = tile.scratch(x.shape, x.dtype)
    for n in tile.grid(tile.tiles(x.shape[1], 128)):
        for m in range(x.shape[0]):
            held[m, n] = x[m, n] + 1
        for m in range(x.shape[0]):
            y[m, n] = held[x.shape[0] - 1 - m, n]


@pytest.mark.parametrize("width", [200, 201, 202])
def test_scratch_has_vectors_only_where_its_rows_are_aligned(backend, width):
    x, y = (np.arange(3 * 256, dtype=np.float32).reshape(3, 256)[:, :width] for _ in "xy")
    backend.run(_through_scratch, x, y)
    np.testing.assert_array_equal(y, x[::-1] + 1)
