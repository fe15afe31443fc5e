"""Memory operations take effect in source order, whichever threads carry them out and whatever they are called."""

import numpy as np
import pytest

import tiledsl as tile
from tests.faults.views import assert_holds, blank, integers, place
from tiledsl.diagnostics import Code


@tile.kernel
def double(x, out):
    for m, n in tile.grid(tile.tiles(x.shape[0], 8), tile.tiles(x.shape[1], 32)):
        out[m, n] = 2 * x[m, n]


def test_a_broadcast_of_a_tile_that_is_overwritten_sees_the_old_value(backend):
    @tile.kernel
    def bump(counts, out):
        for m in tile.grid(tile.tiles(counts.shape[0], 8)):
            old = counts[m, 0:1]
            counts[m, 0:1] = old + 1
            out[m, 0:512] = tile.broadcast_to(old, (8, 512))

    before = integers((24, 1), np.int32, 100)
    counts, out = place(before), blank((24, 512), np.int32)
    backend.run(bump, counts, out)
    assert_holds(out, before)
    assert_holds(counts, before + 1)


def test_a_load_sees_a_store_from_other_threads(backend):
    @tile.kernel
    def through_memory(x, spare, out):
        for i in tile.grid(x.shape[0]):
            spare[i, :, :] = x[i, :, :] + 1
            out[i, :, :] = tile.gather(spare, (i, tile.arange(64)[None, :], tile.arange(64)[:, None]))
            out[i, :, :] += spare[i, :, :].T

    x = place(integers((2, 64, 64), np.float32, 1000))
    spare, out = blank(x.shape, np.float32), blank(x.shape, np.float32)
    backend.run(through_memory, x, spare, out)
    assert_holds(out, 2 * (x.mT + 1))


def test_a_dot_sees_the_store_of_the_previous_iteration(backend):
    @tile.kernel
    def powers(a, chain):
        for i in tile.grid(chain.shape[0]):
            for k in range(chain.shape[1] - 1):
                chain[i, k + 1, :, :] = a[:, :] @ chain[i, k, :, :]

    shift = np.roll(np.eye(64, dtype=np.float16), 1, axis=0)
    start = integers((2, 5, 64, 16), np.float16, 100)
    chain = place(start)
    backend.run(powers, place(shift), chain)
    assert_holds(chain, np.stack([np.roll(start[:, 0], k, axis=1) for k in range(5)], axis=1))


def test_one_array_passed_twice(backend):
    @tile.kernel
    def twice(first, second):
        for m in tile.grid(tile.tiles(first.shape[0], 64)):
            first[m] = 1
            second[m] += 2

    x = blank((200,), np.float32)
    backend.run(twice, x, x)
    assert_holds(x, 3)


def test_an_output_that_is_its_input_shifted_is_refused_by_name(backend):
    buffer = integers((8, 33), np.float32)
    with pytest.raises(tile.Error) as raised:
        backend.run(double, buffer[:, :-1], buffer[:, 1:])
    (diagnostic,) = raised.value.diagnostics
    assert diagnostic.code == Code.OVERLAP
    assert "`x`" in diagnostic.message and "`out`" in diagnostic.message
    np.testing.assert_array_equal(buffer, integers((8, 33), np.float32))


@pytest.mark.parametrize(
    "halves", [(np.s_[:, :40], np.s_[:, 40:]), (np.s_[:, ::2], np.s_[:, 1::2])], ids=["ranges", "interleaved"]
)
def test_disjoint_columns_of_one_buffer(backend, halves):
    expected = integers((20, 80), np.float32, 100)
    buffer = place(expected)
    backend.run(double, *(buffer[half] for half in halves))
    expected[halves[1]] = 2 * expected[halves[0]]
    assert_holds(buffer, expected)
