"""Results that must not depend on how a tile is spread over threads."""

import numpy as np
import pytest

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place


def test_a_prefix_sum_of_fewer_elements_than_lanes_in_a_loop(backend):
    @tile.kernel
    def count(out):
        for _ in tile.grid(1):
            for i in range(out.shape[0]):
                out[i, 0:1, 0:8] = tile.cumsum(tile.ones((1, 8), tile.float32), axis=1)

    out = blank((3, 1, 8), np.float32)
    backend.run(count, out)
    assert_holds(out, np.arange(1, 9))


@pytest.mark.parametrize("warps", [1, 4, 8])
@pytest.mark.parametrize(("BM", "BN"), [(16, 16), (64, 32), (32, 64), (128, 64), (24, 40)])
def test_an_accumulator_narrowed_transposed_and_multiplied_again(backend, BM, BN, warps):
    @tile.kernel(warps=warps)
    def chain(a, b, c, out, BM: tile.Const[int], BN: tile.Const[int]):
        for n in tile.grid(tile.tiles(b.shape[1], BN)):
            acc = tile.zeros((BN, c.shape[1]), tile.float32)
            for m in tile.tiles(a.shape[0], BM):
                acc += (a[m, :] @ b[:, n]).astype(tile.float16).T @ c[m, :]
            out[n, :] = acc

    a, b, c = (place(integers(shape, np.float16)) for shape in [(136, 32), (32, 64), (136, 16)])
    out = blank((64, 16), np.float32)
    backend.run(chain, a, b, c, out, BM=BM, BN=BN)
    assert_holds(out, (a.astype(float) @ b.astype(float)).T @ c.astype(float))
