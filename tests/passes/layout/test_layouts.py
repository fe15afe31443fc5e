"""Layout inference where uses disagree."""

import numpy as np

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place


def test_a_carried_tile_that_is_pulled_to_two_layouts(backend):
    @tile.kernel
    def pulled(x, out, trip_count):
        for _ in tile.grid(1):
            cube, total = x[0:5, 0:5, 0:5], tile.zeros((5, 5, 5), tile.int32)
            for _ in range(trip_count):
                count = trip_count
                while count > 0:
                    total += tile.transpose(cube, (2, 0, 1))
                    total += tile.scan(lambda p, q: p + q, cube, axis=1)
                    cube, count = cube + 1, count - 1
            out[0:5, 0:5, 0:5] = total

    x, out = place(integers((5, 5, 5), np.int32)), blank((5, 5, 5), np.int32)
    backend.run(pulled, x, out, 2)
    assert_holds(out, sum((x + n).transpose(2, 0, 1) + (x + n).cumsum(1) for n in range(4)))
