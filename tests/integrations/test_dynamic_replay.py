"""Operations at sizes that were never seen. Each test first calls with two sizes of one class."""

import weakref

import pytest

import tiledsl as tile
from tests.integrations.test_replay import axpy, calls, combine, normal  # noqa: F401
from tests.runtime.rehearsal import rehearse
from tiledsl import ops
from tiledsl.integrations import replay
from tiledsl.integrations.arrays import empty, reshape, sliced
from tiledsl.integrations.launching import launch
from tiledsl.runtime import driver

# ruff: noqa: F811
torch = pytest.importorskip("torch")


def test_on_the_fake_driver():
    rehearse("integrations/test_dynamic_replay.py", only_gpu=True)


@pytest.fixture
def traces(normal, monkeypatch):
    """The pattern of each trace."""
    found, write = [], replay.write_warm_launcher
    monkeypatch.setattr(replay, "write_warm_launcher", lambda *args: found.append(args[2]) or write(*args))
    with driver.gpu(0).current():
        yield found


@pytest.fixture
def taught(normal, traces):
    def teach(function, make=lambda size: (normal(size), normal(size))):
        function = replay.Replayed(function)
        for size in 1009, 1010:
            function(*make(size))
        return function

    return teach


@pytest.mark.gpu
def test_one_trace_serves_every_class_after_its_first_call(taught, normal, calls, traces):
    function = taught(combine)
    for size, is_replayed in (1011, True), (1022, True), (2001, False), (2003, True), (1013, True):
        x, y = normal(size), normal(size)
        calls.clear()
        assert torch.equal(function(x, y)[0], 2 * x + y) and calls == [axpy] * (not is_replayed)
    assert traces == [[None, 1, None, 1]]


@pytest.mark.gpu
def test_a_size_that_keeps_coming_gets_its_own_launcher(taught, normal, traces, monkeypatch):
    monkeypatch.setattr(replay, "_VISITS", 3)
    function, x, y = taught(combine), normal(1011), normal(1011)
    assert all(torch.equal(function(x, y)[0], 2 * x + y) for _ in range(6))
    assert traces[1:] == [(1011, 1, 1011, 1)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "factor",
    [lambda n: 3 if n > 1015 else 2, lambda n: n, lambda n: n / 4, lambda n: n % 3, lambda n: len(str(n - 15))],
)
def test_whatever_the_function_makes_of_a_size_is_followed(taught, normal, traces, factor):
    function = taught(lambda x, y: combine(x, y, factor(x.shape[0])))
    for size in range(1011, 1025):
        x, y = normal(size).round(), normal(size).round()
        assert torch.equal(function(x, y)[0], factor(size) * x + y)
    assert len(traces) <= 3


@pytest.mark.gpu
def test_integers_and_views_follow_the_sizes(taught, normal, calls):
    def tail(x, count):
        last, out = sliced(x, slice(x.shape[0] - count, None)), empty(x, (1, count))
        launch(axpy, last, sliced(x, slice(count)), reshape(out, count), count)
        return reshape(out, count, 1), last, count + 1

    function = taught(tail, lambda size: (normal(2 * size + 7), size + 3))
    x = normal(2045).round()
    calls.clear()
    out, last, number = function(x, 1011)
    assert not calls and number == 1012 and torch.equal(last, x[-1011:]) and last.data_ptr() == x[-1011:].data_ptr()
    assert torch.equal(out, (1011 * last + x[:1011])[:, None])
    for count in 1010, 1, 2045:
        assert torch.equal(function(x, count)[0][:, 0], count * x[-count:] + x[:count])


@pytest.mark.gpu
def test_other_layouts_are_right_or_refused(taught, normal):
    function, wide, y, freed = taught(combine), normal(2200), normal(1011), normal(1011)
    for x in wide[:2022:2], wide[1:1012], wide[:1].expand(1011), wide[:1011].double(), wide[:1010], y:
        assert torch.equal(function(x, y)[0], 2 * x + y[: len(x)])
    freed.untyped_storage().resize_(4040)
    for match, x in ("no memory", freed), ("negated", y._neg_view()):
        with pytest.raises(tile.Error, match=match):
            function(x, y)


@pytest.mark.gpu
def test_a_kernels_assertions_and_overlaps_are_still_checked(taught, normal):
    @tile.kernel
    def shift(x, out):
        assert x.shape[0] != 1021
        for n in tile.grid(tile.tiles(x.shape[0], 128)):
            out[n] = x[n]

    def twice(x):
        size, both = x.shape[0], empty(x, (2030,))
        launch(shift, x, first := sliced(both, slice(size)))
        launch(shift, first, sliced(both, slice(1016, None)))
        return (both,)

    function = taught(twice, lambda size: (normal(size),))
    assert torch.equal(function(x := normal(1013))[0][1016:2029], x)
    for size, match in (1021, "assertion"), (1017, "overlaps"):
        with pytest.raises(tile.Error, match=match):
            function(normal(size))


@pytest.mark.gpu
def test_no_argument_is_kept(normal, traces):
    function, x = replay.Replayed(combine), normal(1010)
    alive = [weakref.ref(x), weakref.ref(function(normal(1009), normal(1009))[0]), weakref.ref(function(x, x[:])[0])]
    del x
    assert traces and not any(each() is not None for each in alive)


@pytest.mark.gpu
def test_a_layer_and_its_gradients_are_the_same_when_replayed(normal, calls, traces):
    weights = [normal(*shape, dtype=torch.bfloat16) / 4 for shape in [(32, 32), (32,)]]

    def step(x):
        x, weight, bias = given = [array.detach().requires_grad_() for array in (x, *weights)]
        out = ops.softmax(ops.linear(ops.swiglu(x, x), weight, bias, activation="gelu"))
        return out, *torch.autograd.grad(out, given, x)

    for rows in 257, 258, 261:
        calls.clear()
        found = step(x := normal(1, rows, 32, dtype=torch.bfloat16))
    assert not calls
    with ops.options():
        assert all(map(torch.equal, found, step(x))) and calls
