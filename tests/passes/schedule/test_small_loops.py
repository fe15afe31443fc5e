"""Loops whose tiles are so small that the model counts no registers for them."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place


@pytest.mark.parametrize("read_again", [False, True])
def test_a_register_operand_is_left_alone_while_its_dot_runs(backend, read_again):
    @tile.kernel
    def weighted(q, k, v, out, read_again: tile.Const[bool]):
        for _ in tile.grid(1):
            queries, peak = q[0:8, 0:8], tile.full((8, 1), -100, tile.float32)
            acc, mass = tile.zeros((8, 8), tile.float32), tile.zeros((8, 1), tile.float32)
            for n in tile.tiles(k.shape[0], 8):
                scores = queries @ k[n, 0:8].T
                new_peak = tile.maximum(peak, tile.max(scores, axis=1, keepdims=True))
                weights = (scores - new_peak).astype(tile.bfloat16)
                acc = acc * tile.where(new_peak > peak, -1.0, 1.0) + weights @ v[n, 0:8]
                if read_again:
                    mass += tile.sum(weights, axis=1, keepdims=True)
                peak = new_peak
            out[0:8, 0:8] = acc + mass

    q, k, v = (place(integers((rows, 8), bfloat16, seed=seed)) for seed, rows in enumerate((8, 40, 40)))
    backend.run(weighted, q, k, v, out := blank((8, 8), np.float32), read_again)
    acc, mass, peak = 0, 0, -100
    for keys, values in zip(np.split(k.astype(float), 5), np.split(v.astype(float), 5), strict=True):
        scores = q.astype(float) @ keys.T
        old, peak = peak, np.maximum(peak, scores.max(1, keepdims=True))
        acc = acc * np.where(peak > old, -1, 1) + (scores - peak) @ values
        mass += (scores - peak).sum(1, keepdims=True) * read_again
    assert_holds(out, acc + mass)


def test_a_loop_with_a_dot_and_no_large_tile_is_pipelined(backend):
    @tile.kernel
    def thin(a, b, out):
        for _ in tile.grid(1):
            for m in tile.tiles(a.shape[0], 64):
                out[m, 0:8] = a[m, 0:16] @ b[0:16, 0:8]

    a, b = (place(integers(shape, np.float16)) for shape in [(200, 16), (16, 8)])
    backend.run(thin, a, b, out := blank((200, 8), np.float32))
    assert_holds(out, a.astype(float) @ b.astype(float))
    assert len(thin.compile(a, b, out).plan.loops) == 1
