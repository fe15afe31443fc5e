"""Random numbers, printing and asserts."""

import numpy as np
import pytest

import tiledsl as tile
from tests.backends import Backend
from tiledsl.diagnostics import Code


@tile.kernel
def draw(bits, uniform, normal, seed, BLOCK: tile.Const[int]):
    for m in tile.grid(tile.tiles(bits.shape[0], BLOCK)):
        bits[m] = tile.random.bits(seed, m.index)
        uniform[m] = tile.random.uniform(seed, m.index)
        normal[m] = tile.random.normal(seed, m.index)


def drawn(backend, seed, block, count=2048):
    outputs = np.zeros(count, np.uint32), np.zeros(count, np.float32), np.zeros(count, np.float32)
    backend.run(draw, *outputs, seed, BLOCK=block)
    return outputs


def test_random_numbers(backend):
    bits, uniform, normal = drawn(backend, 0, 512)
    # Random123's known answer for Philox4x32-10 with a zero key and counter.
    assert bits[0] == 0x6627E8D5
    assert 0 <= uniform.min() < 0.01 and 0.99 < uniform.max() < 1 and abs(uniform.mean() - 0.5) < 0.03
    assert abs(normal.mean()) < 0.1 and abs(normal.std() - 1) < 0.06 and 0.65 < (abs(normal) < 1).mean() < 0.72
    np.testing.assert_array_equal(drawn(backend, 0, 96, 200)[0], bits[:200])
    assert not (drawn(backend, 1 << 40, 512)[0] == bits).any()


@tile.kernel
def draw_fours(bits, uniform, normal, seed):
    for m in tile.grid(tile.tiles(bits.shape[1], 256)):
        for out, name in (bits, "bits4"), (uniform, "uniform4"), (normal, "normal4"):
            for row, numbers in enumerate(getattr(tile.random, name)(seed, m.index)):
                out[row, m] = numbers


def test_random_numbers_by_fours(backend):
    bits, uniform, normal = fours = [np.zeros((4, 2048), dtype) for dtype in (np.uint32, np.float32, np.float32)]
    backend.run(draw_fours, *fours, 0)
    assert bits[:, 0].tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    for four, one in zip(fours, drawn(backend, 0, 512), strict=True):
        np.testing.assert_array_equal(four[0], one)
    np.testing.assert_allclose(np.corrcoef(uniform), np.eye(4), atol=0.08)
    np.testing.assert_allclose(np.cov(normal), np.eye(4), atol=0.1)


def test_print(capsys):
    @tile.kernel
    def kernel(x):
        for i in tile.grid(1):
            print("row", i, {"a"})
            tile.print("{} of {}", x[1], x.shape)
            if x[0] > 0:
                print(f"first={x[0]}", x[:], sep="; ")

    Backend("interpreter").run(kernel, np.array([5, 6], np.int32))
    first, second, third = capsys.readouterr().out.splitlines()
    assert (first, second) == ("row 0 {'a'}", "6 of (2,)")
    assert third.replace(",", "") == "first=5; [5 6]"


@tile.kernel(debug=True)
def checked(x, out, limit):
    assert x.shape == out.shape, "the shapes differ"
    if limit > 0:
        assert x.shape[0] <= limit
    for m in tile.grid(tile.tiles(x.shape[0], 4)):
        assert x[m] >= 0, "a negative input"
        out[m] = x[m]


def test_asserts_on_arguments(backend):
    x, out = np.arange(6, dtype=np.int32), np.zeros(6, np.int32)
    for arguments, message in ((x, out[:5], 0), "the shapes differ"), ((x, out, 5), "<= limit"):
        with pytest.raises(tile.Error, match=message):
            backend.run(checked, *arguments)
    assert not out.any()
    backend.run(checked, x, out, 0)
    np.testing.assert_array_equal(out, x)


def test_an_assert_on_data():
    with pytest.raises(tile.Error, match="a negative input") as caught:
        checked(np.array([1, -1], np.int32), np.zeros(2, np.int32), 0)
    assert caught.value.diagnostics[0].code == Code.ASSERTION
