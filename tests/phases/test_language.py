"""Kernels of several grids give NumPy's results, in both lowerings and on every back end."""

from typing import NamedTuple

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tiledsl as tile
from examples import iterative
from examples.matmul import matmul
from tests.phases.checks import check
from tests.phases.programs import product

both = pytest.mark.parametrize("launches", ["separate", "one"])


def integers(*shape, dtype=np.float32, most=4):
    return np.random.default_rng(shape).integers(0, most, shape).astype(dtype)


@pytest.mark.parametrize("seed", range(8))
def test_random_kernels(backend, seed):
    check(seed, backend)


@tile.kernel
def tree_sum(x, levels: int):
    for level in range(levels):
        half = x.shape[0] >> level + 1
        for i in tile.grid(tile.tiles(half, 32)):
            x[i] += x[tile.span(half + i.start, 32, 2 * half)]


@both
def test_a_grid_may_shrink_with_the_loop_around_it(backend, launches):
    total = (x := integers(256)).sum()
    backend.run(tree_sum.with_options(launches=launches), x, 8)
    assert x[0] == total


@tile.kernel
def two_layers(x, first, second, out):
    hidden = tile.scratch((x.shape[0], first.shape[1]), x.dtype)
    matmul(x, first, hidden)
    matmul(hidden, second, out)


@both
def test_each_callee_gets_tiles_of_its_own(backend, launches):
    x, first, second = (integers(*shape, dtype=bfloat16, most=2) for shape in ((70, 64), (64, 96), (96, 40)))
    backend.run(two_layers.with_options(launches=launches), x, first, second, out := np.zeros((70, 40), np.float32))
    np.testing.assert_array_equal(out, x.astype(float) @ first.astype(float) @ second.astype(float))


class Layer(NamedTuple):
    weights: tile.Array
    bias: tile.Array


@tile.kernel
def through_layers(layers, even, odd):
    for number in range(len(layers)):
        source, target = (even, odd)[number % 2], (odd, even)[number % 2]
        row = source[:]
        for n in tile.grid(tile.tiles(row.shape[0], 16)):
            target[n] = ((layers[number].weights[n, :] * row).sum(axis=1) + layers[number].bias[n]) % 9


@both
def test_an_index_picks_from_tuples_that_are_read_or_written(backend, launches):
    layers = tuple(Layer(integers(128, 128, dtype=bfloat16, most=3 + n), integers(128, most=5 + n)) for n in range(3))
    expected, even, odd = integers(128), integers(128), np.zeros(128, np.float32)
    backend.run(through_layers.with_options(launches=launches), layers, even, odd)
    for weights, bias in layers:
        expected = (weights.astype(np.float32) @ expected + bias) % 9
    np.testing.assert_array_equal(odd, expected)


def test_picked_weights_stream_through_the_ring():
    layers = (Layer("bf16[128,128]", "f32[128]"),) * 3
    compiled = through_layers.with_options(launches="one").compile(layers, "f32[128]", "f32[128]")
    assert "stack(layers_0_0, layers_1_0, layers_2_0)" in compiled.ir
    assert [each.ring for each in compiled.plan.phases[0].pipelines] == [True]


@tile.kernel
def by_expert(x, experts, chosen, counts, out):
    for m in tile.grid(tile.tiles(x.shape[0], 64)):
        number = chosen[m.start // 64]
        out[m, :] = x[m, :] @ experts[number].window(0, 56)[:64, :]
        out[m.start, 0] = (
            tile.atomic_add(counts[number], m.start // 64, 2) + tile.gather(experts[number], (1, tile.arange(4))).sum()
        )


def test_a_loaded_index_picks_too_and_one_outside_picks_nothing(backend):
    x, experts = (
        integers(256, 64, dtype=bfloat16),
        tuple(integers(64, 64, dtype=bfloat16, most=2 + n) for n in range(2)),
    )
    counts, out = (np.full(4, 10, np.int32), np.full(4, 20, np.int32)), np.ones((256, 64), np.float32)
    backend.run(by_expert, x, experts, np.array([1, 0, 2, -1], np.int32), counts, out)
    expected = np.zeros((4, 64, 64))
    for m, number in enumerate((1, 0)):
        expected[m] = x.reshape(4, 64, 64)[m, :, :56].astype(float) @ experts[number][:56].astype(float)
        expected[m, 0, 0] = 10 + 10 * number + experts[number][1, :4].astype(float).sum()
    np.testing.assert_array_equal(out, expected.reshape(256, 64))
    assert [each.tolist() for each in counts] == [[10, 12, 10, 10], [22, 20, 20, 20]]


@tile.kernel
def views_of_a_layer(x, layer: int, out):
    one = x.sub[layer]
    for _ in tile.grid(1):
        out[0, :] = one.T[1, :] + one.reshape(-1)[8:12] + one.window(1, 3).sub[1][:4]
        out[1, :] = one.view(tile.int16)[2, 0:8:2] + tile.gather(one, (tile.arange(4), 5)) + x.sub[layer, 3][4:]


@pytest.mark.parametrize("layer", [2, 3, -1])
def test_views_of_sub(backend, layer):
    x, out = integers(3, 4, 8, dtype=np.int32, most=99), np.ones((2, 4), np.int32)
    backend.run(views_of_a_layer, x, layer, out)
    one = x[layer] if layer == 2 else np.zeros((4, 8), np.int32)
    np.testing.assert_array_equal(out, [one[:, 1] + one[1, :4] + one[2, :4], one[2, :4] + one[:, 5] + one[3, 4:]])


def test_a_callees_assert_is_checked_at_launch_unless_its_loop_is_empty():
    @tile.kernel
    def repeated(a, b, c, count: int):
        for _ in range(count):
            matmul(a, b, c)

    arrays = integers(8, 8), integers(16, 8), integers(8, 8)
    repeated(*arrays, 0)
    with pytest.raises(tile.Error, match="fail an assertion"):
        repeated(*arrays, 2)


SCALE = 2


def test_a_global_that_a_callee_reads_is_guarded(monkeypatch):
    @tile.kernel
    def scale(x):
        for i in tile.grid(x.shape[0]):
            x[i] *= SCALE

    twice, x = tile.kernel(lambda x: [scale(x), scale(x), None][-1]), np.ones(3, np.float32)
    twice(x)
    monkeypatch.setitem(globals(), "SCALE", 3)
    twice(x)
    assert x.tolist() == [36] * 3


@both
def test_conjugate_gradients(backend, launches):
    root, b = integers(48, 48) / 16, integers(48)
    a, x = root @ root.T + np.eye(48, dtype=np.float32), np.empty(48, np.float32)
    backend.run(iterative.conjugate_gradients.with_options(launches=launches), a, b, x, 12)
    np.testing.assert_allclose(x, np.linalg.solve(a, b), atol=1e-4)


@both
def test_a_recurrent_network(backend, launches):
    w, inputs, states = (integers(72, 72) - 1.5) / 16, integers(5, 72) / 4, np.zeros((6, 72), np.float32)
    backend.run(iterative.recurrent.with_options(launches=launches), w, inputs, states)
    np.testing.assert_allclose(states[1:], np.tanh(states[:-1] @ w.T + inputs), atol=1e-5)


@tile.kernel
def many_phases(x, y, w):
    for _ in tile.unroll(range(17)):
        product(x, w, y, 32)
        product(y, w, x, 32)


def test_more_phases_than_a_warp_has_lanes(backend):
    expected, w = (x := integers(64)).copy(), integers(64, 64, dtype=bfloat16)
    backend.run(many_phases.with_options(launches="one"), x, np.zeros(64, np.float32), w)
    for _ in range(34):
        expected = w.astype(np.float32) @ expected % 9
    np.testing.assert_array_equal(x, expected)


def test_the_model_picks_one_launch_only_where_boundaries_matter():
    @tile.kernel
    def relax(x, y):
        for _ in range(100):
            for source, target in (x, y), (y, x):
                for i in tile.grid(tile.tiles(x.shape[0], 1024)):
                    target[i] = source[i] + source[tile.span(i.start + 4, 1024)]

    picks = [relax.compile(*np.empty((2, n), np.float32)).plan.launches for n in (1 << 14, 1 << 27)]
    assert picks == ["one", "separate"]
