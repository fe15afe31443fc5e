"""Arguments on their way to every back end, and the calls that are refused."""

import ml_dtypes
import numpy as np
import pytest

import tiledsl as tile
from examples.fused_matmul import gated, linear, silu
from tiledsl.diagnostics import Code


@tile.kernel
def add_one(x, out):
    assert x.shape == out.shape
    for m, n in tile.grid(tile.tiles(x.shape[0], 8), tile.tiles(x.shape[1], 32)):
        out[m, n] = x[m, n] + 1


@tile.kernel
def put(value, out):
    for i in tile.grid(1):
        out[i] = value


def numbers(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize(
    "source, target",
    [
        (np.s_[:, :20], np.s_[:, 20:]),
        (np.s_[:, ::2], np.s_[:, 1::2]),
        (np.s_[1:4, 1:8], np.s_[8:5:-1, 30:23:-1]),
        (np.s_[2:, 3:], np.s_[2:, 3:]),
        (np.s_[:0], np.s_[9:]),
    ],
)
def test_views_of_one_buffer(backend, source, target):
    buffer, expected = numbers(9, 40), numbers(9, 40)
    expected[target] = expected[source] + 1
    backend.run(add_one, buffer[source], buffer[target])
    np.testing.assert_array_equal(buffer, expected)


@tile.kernel
def tally(counts):
    tile.traversal(resident=1, dynamic=True)
    with tile.role("only", warps=1):
        for n in tile.grid(tile.tiles(counts.shape[0], 32)):
            counts[n] += 1


def test_each_launch_finds_its_queue_full(backend):
    """Launches on a stream share a counter, whether they have fewer iterations than blocks or more."""
    for size in 32 * 150, 1, 32 * 7, 32 * 150:
        backend.run(tally, counts := np.zeros(size, np.int32))
        assert (counts == 1).all()


def test_a_read_only_broadcast_input_is_fine(backend):
    x, out = np.broadcast_to(numbers(40), (9, 40)), numbers(9, 40)
    backend.run(add_one, x, out=out)
    np.testing.assert_array_equal(out, x + 1)


def test_overlap_is_refused_also_after_a_good_call_with_the_same_layout(backend):
    buffer = numbers(12, 8)
    backend.run(add_one, buffer[:4], buffer[4:8])
    before = buffer.copy()
    with pytest.raises(tile.Error, match="`out` is written, but overlaps part of `x`"):
        backend.run(add_one, buffer[:4], buffer[1:5])
    with pytest.raises(tile.Error, match="`out` is written, but overlaps itself"):
        backend.run(add_one, numbers(4, 8), np.lib.stride_tricks.as_strided(buffer, (4, 8), (16, 4)))
    buffer.flags.writeable = False
    with pytest.raises(tile.Error, match="`out` is written, but is read-only"):
        backend.run(add_one, buffer[:4], buffer[4:8])
    np.testing.assert_array_equal(buffer, before)


def test_a_wider_view_needs_an_address_to_match(backend):
    @tile.kernel
    def first_word(x, out):
        for i in tile.grid(1):
            out[i] = x.view(tile.int32)[i]

    data, out = np.arange(4, dtype=np.int32).view(np.uint8), np.zeros(1, np.int32)
    backend.run(first_word, data[4:12], out)
    with pytest.raises(tile.Error, match="`x` is viewed as a dtype of 4 bytes, but its address is"):
        backend.run(first_word, data[2:10], out)
    assert out == 1


def test_sizes_of_one_class_still_get_their_own_specialization_and_checks():
    @tile.kernel
    def row_sums(x: tile.Array["f32[M,N]"], out: tile.Array["f32[M]"]):  # noqa: F821
        for m in tile.grid(tile.tiles(x.shape[0], 128)):
            out[m] = tile.sum(x[m, :], axis=1)

    for width in (65, 66, 67):
        row_sums(np.ones((65, width), np.float32), out := np.zeros(65, np.float32))
        assert (out == width).all()
    with pytest.raises(tile.Error, match="both must be M"):
        row_sums(np.ones((65, 67), np.float32), np.zeros(66, np.float32))


def test_a_failed_assert_shows_the_sizes(backend):
    with pytest.raises(tile.Error, match=r"x.shape\[1\] = 5, out.shape\[1\] = 6") as caught:
        backend.run(add_one, numbers(4, 5), numbers(4, 6))
    (diagnostic,) = caught.value.diagnostics
    assert (diagnostic.code, diagnostic.line) == (Code.ASSERTION, add_one.__wrapped__.__code__.co_firstlineno + 2)


@pytest.mark.parametrize(
    "values, dtype",
    [
        ([0, 1, 16, 2**31, -(2**63)], np.int64),
        ([0.1, -0.0, 1e39], np.float32),
        ([True, False], np.bool_),
        ([np.float64(0.1)], np.float64),
        ([np.int8(-3)], np.int8),
        ([np.uint64(2**64 - 1)], np.uint64),
        ([ml_dtypes.bfloat16(-1.5)], ml_dtypes.bfloat16),
    ],
)
def test_scalars_keep_their_value(backend, values, dtype):
    for value in values:
        out = np.ones(1, dtype)
        backend.run(put, value, out)
        with np.errstate(over="ignore"):
            assert out.tobytes() == np.array(value, dtype).tobytes()


def test_tuples_scratch_and_a_grid_that_follows_a_scalar(backend):
    @tile.kernel
    def total(parts, out, count):
        assert count <= out.shape[0]
        sums = tile.scratch((count,), tile.float32, zero=True)
        for i in tile.grid(count):
            for part in parts:
                sums[i] = sums[i] + part[i]
            out[i] = sums[i]

    parts = (numbers(6), numbers(12)[::2])
    for count in (5, 2, 0):
        out = np.zeros(6, np.float32)
        backend.run(total, parts, out, count)
        np.testing.assert_array_equal(out, np.where(np.arange(6) < count, sum(parts), 0))
    with pytest.raises(tile.Error, match="count = 7"):
        backend.run(total, parts, out, 7)


def test_the_fused_examples(backend):
    random = np.random.default_rng(0)
    a, b, up, bias = (random.normal(0, 0.5, shape).astype(np.float16) for shape in [(70, 72), (72, 40), (72, 40), 40])
    product, c = a.astype(np.float32) @ b, np.zeros((70, 40), np.float16)
    backend.run(linear, a, b, bias, c, BN=64)
    np.testing.assert_allclose(c, np.maximum(product + bias, 0), rtol=2e-3, atol=1e-3)
    backend.run(linear, a, b, bias, c, silu, BN=64)
    np.testing.assert_allclose(c, (product + bias) / (1 + np.exp(-product - bias)), rtol=2e-3, atol=1e-3)
    backend.run(gated, a, b, up, c, BN=64)
    np.testing.assert_allclose(c, product / (1 + np.exp(-product)) * (a.astype(np.float32) @ up), rtol=2e-3, atol=1e-3)


@pytest.mark.gpu
def test_host_and_gpu_arrays_do_not_mix():
    with pytest.raises(tile.Error, match="`x` is on the host and `out` is on GPU 0"):
        add_one(numbers(2, 2), tile.to_device(numbers(2, 2)))
