"""Pipelines and barriers at the trip counts where prologues, epilogues and phases go wrong."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tiledsl as tile
from examples.matmul import matmul
from tests.faults.views import assert_holds, blank, integers, place


@pytest.mark.parametrize("roles", [1, 2])
@pytest.mark.parametrize("K", [0, 64, 128, 192, 576])
def test_fewer_and_more_iterations_than_stages(backend, K, roles):
    a, b = (place(integers(shape, np.float16), "pitched") for shape in [(64, K), (K, 32)])
    c = blank((64, 32), np.float32)
    backend.run(matmul.with_options(stages=4, roles=roles), a, b, c, BM=64, BN=32, BK=64)
    assert_holds(c, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("stop", [3, 5, 6, 8])
def test_an_inner_loop_whose_start_may_be_past_its_stop(backend, stop):
    @tile.kernel(stages=3)
    def late_start(a, b, out, stop):
        for i in tile.grid(out.shape[0]):
            acc = tile.zeros((64, 16), tile.float32)
            for _ in range(2):
                for k in range(5, stop):
                    acc += a[k, :, :] @ b[k, :, :]
            out[i, :, :] = acc

    a, b = place(integers((8, 64, 16), np.float16)), place(integers((8, 16, 16), np.float16))
    out = blank((2, 64, 16), np.float32)
    backend.run(late_start, a, b, out, stop)
    assert_holds(out, 2 * (a[5:stop].astype(float) @ b[5:stop].astype(float)).sum(0))


def test_one_tile_feeds_a_transposed_dot_and_a_column_sum(backend):
    @tile.kernel
    def gradients(dy, x, dw, db):
        for n in tile.grid(tile.tiles(dy.shape[1], 64)):
            weights, bias = tile.zeros((64, x.shape[1]), tile.float32), tile.zeros((64,), tile.float32)
            for m in tile.tiles(dy.shape[0], 32):
                rows = dy[m, n]
                weights += rows.T @ x[m, :]
                bias += tile.sum(rows, axis=0)
            dw[n, :] = weights
            db[n] = bias

    dy, x = place(integers((200, 72), bfloat16)), place(integers((200, 32), bfloat16))
    dw, db = blank((72, 32), np.float32), blank((72,), np.float32)
    backend.run(gradients, dy, x, dw, db)
    assert_holds(dw, dy.astype(float).T @ x.astype(float))
    assert_holds(db, dy.astype(float).sum(0))


@pytest.mark.parametrize("roles", [1, 2])
def test_phases_carry_over_between_a_blocks_tiles(backend, roles):
    # The CPU back ends run a few blocks and a GPU hundreds, and each block is to get at least three tiles.
    tiles = 4000 if backend.name == "gpu" else 12
    a, b = place(integers((64 * tiles, 5 * 16), np.float16)), place(integers((5 * 16, 16), np.float16))
    c = blank((64 * tiles, 16), np.float32)
    backend.run(matmul.with_options(stages=3, persistent=True, roles=roles), a, b, c, BM=64, BN=16, BK=16)
    assert_holds(c, a.astype(np.float32) @ b.astype(np.float32))


@tile.kernel
def value_gradients(q, k, dout, dv, query_starts, key_starts, longest):
    """The gradient of the values in ragged attention whose weights are `relu(q @ k.T)`."""
    for batch, n in tile.grid(query_starts.shape[0] - 1, tile.tiles(longest, 128)):
        first, last = key_starts[batch], key_starts[batch + 1]
        if n.start >= last - first:
            continue
        keys = k.window(first, last)[n, :]
        acc = tile.zeros((128, dv.shape[1]), tile.float32)
        for m in tile.tiles(query_starts[batch], query_starts[batch + 1], 128):
            weights = tile.maximum(keys @ q[m, :].T, 0.0)
            acc += weights.astype(dout.dtype) @ dout[m, :]
        dv.window(first, last)[n, :] = acc


def test_ragged_batches_with_empty_sequences(backend):
    queries, keys = [0, 0, 1023], [0, 1, 2045]
    query_starts, key_starts = (np.cumsum([0, *lengths], dtype=np.int32) for lengths in (queries, keys))
    q, dout = (place(integers((sum(queries), 16), np.float16, seed=seed)) for seed in (0, 1))
    k, dv = place(integers((sum(keys), 16), np.float16)), blank((sum(keys), 16), np.float32)
    backend.run(value_gradients, q, k, dout, dv, query_starts, key_starts, max(keys))
    used = np.maximum(k[1:].astype(float) @ q.astype(float).T, 0) @ dout.astype(float)
    assert_holds(dv, np.concatenate([np.zeros((1, 16)), used]))
