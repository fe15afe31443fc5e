"""What other blocks send through DSMEM is awaited only where it is used."""

import numpy as np

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place


def test_a_dot_may_stand_between_a_split_k_reduction_and_its_use(backend):
    @tile.kernel(split=2)
    def both(x, a, sums, square):
        for _ in tile.grid(1):
            total = tile.zeros((8, 32), tile.float32)
            for m in tile.tiles(x.shape[0], 8):
                total += x[m, 0:32]
            squared = a[0:64, 0:64] @ a[0:64, 0:64]
            sums[0:8, 0:32] = total
            square[0:64, 0:64] = squared

    x, a = place(integers((32, 32), np.float32)), place(integers((64, 64), np.float16))
    backend.run(both, x, a, sums := blank((8, 32), np.float32), square := blank((64, 64), np.float32))
    assert_holds(sums, x.reshape(4, 8, 32).sum(0))
    assert_holds(square, a.astype(float) @ a.astype(float))
