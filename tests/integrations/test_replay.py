"""Warm calls of operations. Each test repeats a call until it is replayed, and then changes one thing about it."""

import weakref

import numpy as np
import pytest

import tiledsl as tile
from tests.runtime.posing import gpu_device
from tests.runtime.rehearsal import rehearse
from tiledsl import ops
from tiledsl.integrations.arrays import empty, reshape, sliced, swapaxes
from tiledsl.integrations.hardware import count_sms
from tiledsl.integrations.launching import intercepted, launch
from tiledsl.integrations.replay import Replayed
from tiledsl.jit import guards
from tiledsl.jit.kernel import Kernel
from tiledsl.runtime import driver

torch = pytest.importorskip("torch")
OFFSET = 0


def test_on_the_fake_driver():
    rehearse("integrations/test_replay.py", only_gpu=True)


@pytest.fixture
def normal(request, monkeypatch):
    torch.manual_seed(0)
    axpy._forget()
    device = gpu_device(request, monkeypatch)
    return lambda *shape, dtype=torch.float32: torch.randn(shape, device=device).to(dtype)


@pytest.fixture
def calls(monkeypatch):
    """The kernels that were called, which a replay does not do."""
    found, call = [], Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda *args, **kwargs: found.append(args[0]) or call(*args, **kwargs))
    return found


@tile.kernel
def axpy(x, y, out, by):
    for n in tile.grid(tile.tiles(out.shape[0], 128)):
        out[n] = x[n] * by + y[n] + OFFSET


def combine(x, y, by=2.0):
    out = empty(x)
    launch(axpy, x, y, out, by)
    return (out,)


def warmed(function, *args):
    """The third call teaches it to expect the same call again."""
    function = Replayed(function)
    for _ in range(3):
        function(*args)
    return function


@pytest.mark.gpu
def test_other_tensors_of_the_same_layout_are_replayed(normal, calls):
    function, x, y = warmed(combine, normal(64), normal(64)), normal(64), normal(64)
    calls.clear()
    (first,), (second,) = function(x, y), function(y, x)
    assert not calls and torch.equal(first, 2 * x + y) and torch.equal(second, 2 * y + x)


@pytest.mark.gpu
def test_a_change_of_layout_or_constant_is_followed(normal):
    function, wide, y = warmed(combine, normal(64), normal(64), 2.0), normal(128), normal(64)
    for x, by in ((wide[::2], 2.0), (wide[1:65], 2.0), (wide[:32], 2.0), (wide[:64], 4.0), (wide[:64].double(), 2.0)):
        for _ in range(3):
            assert torch.equal(function(x, y, by)[0], by * x + y[: len(x)])
    with pytest.raises(tile.Error, match="negated"):
        function(torch._neg_view(y), y, 2.0)


@pytest.mark.gpu
@pytest.mark.parametrize("start", [0, 64])
def test_arguments_that_shared_memory_may_part(normal, start):
    whole, x, y = normal(128), normal(64), normal(64)
    function = warmed(combine, whole[:64], whole[start : start + 64])
    for _ in range(3):
        assert torch.equal(function(x, y)[0], 2 * x + y)


@pytest.mark.gpu
def test_a_cycle_of_calls_is_recognised_without_signatures(normal, monkeypatch):
    x, y, short = normal(64), normal(64), normal(32)
    function, cycle = Replayed(combine), [(x, y, 2.0), (x, y, -0.0), (x, y, 0.0), (short, y, 2), (y, x, 2)]
    for args in cycle * 3:
        function(*args)
    monkeypatch.delattr("tiledsl.integrations.replay.signature_of")
    for first, second, by in cycle:
        assert torch.equal(function(first, second, by)[0], by * first + second[: len(first)])


@pytest.mark.gpu
def test_an_argument_that_was_given_twice_may_become_two(normal):
    x, y = normal(64), normal(64)
    assert torch.equal(warmed(combine, x, x)(x, y)[0], 2 * x + y)
    assert torch.equal(warmed(combine, x, y)(x, x)[0], 3 * x)


@pytest.mark.gpu
def test_a_changed_global_is_seen(normal, monkeypatch):
    x, y = normal(64), normal(64)
    function = warmed(combine, x, y)
    monkeypatch.setitem(globals(), "OFFSET", 1)
    assert torch.equal(function(x, y)[0], 2 * x + y + 1)


@pytest.mark.gpu
def test_a_kernel_that_forgets_its_launchers_is_called_again(normal, calls):
    x, y = normal(64), normal(64)
    function = warmed(combine, x, y)
    axpy._forget()
    calls.clear()
    assert torch.equal(function(x, y)[0], 2 * x + y) and calls == [axpy]


@pytest.mark.gpu
def test_a_call_is_replayed_without_torchs_own_guard(normal, calls, monkeypatch):
    monkeypatch.setattr(guards, "layout_guard", lambda *_: None)
    function = warmed(combine, normal(64), normal(64))
    x, y, wide = normal(64), normal(64), normal(128)
    calls.clear()
    assert torch.equal(function(x, y)[0], 2 * x + y) and not calls
    for other in (wide[::2], wide[1:65]):
        assert torch.equal(function(other, y)[0], 2 * other + y)
    with pytest.raises(tile.Error, match="negated"):
        function(torch._neg_view(x), y)
    for size in range(1009, 1016):
        x, y = normal(size), normal(size)
        assert torch.equal(function(x, y)[0], 2 * x + y)


@pytest.mark.gpu
def test_a_copy_by_torch_is_made_each_time(normal):
    function = warmed(lambda x, y: combine(reshape(x, 64), y), normal(8, 8).T, normal(64))
    x, y = normal(8, 8).T, normal(64)
    assert torch.equal(function(x, y)[0], 2 * x.flatten() + y)


@pytest.mark.gpu
def test_a_written_argument_is_checked_each_time(normal):
    function, whole = warmed(lambda *arrays: (launch(axpy, *arrays, 2.0),), *(normal(64) for _ in range(3))), normal(96)
    with pytest.raises(tile.Error, match="overlap"):
        function(whole[:64], normal(64), whole[32:])


@pytest.mark.gpu
def test_views_and_temporaries(normal, calls):
    def halves(x):
        low, high, out = sliced(x, slice(64)), sliced(x, slice(64, None)), empty(x, (8, 8))
        launch(axpy, *combine(low, high), high, reshape(out, 64), 1.0)
        return swapaxes(out), (high, x, "kept")

    function, x = warmed(halves, normal(128)), normal(256)[128:]
    calls.clear()
    out, (high, same, constant) = function(x)
    assert not calls and same is x and constant == "kept" and high.data_ptr() == x[64:].data_ptr()
    assert out.stride() == (1, 8) and torch.equal(out.T.flatten(), 2 * x[:64] + x[64:] + x[64:])


@pytest.mark.gpu
def test_several_views_of_one_allocation(normal, calls):
    def parts(x):
        (out,) = combine(x, x)
        return sliced(out, slice(8, None, 2)), swapaxes(reshape(out, 4, 16)), out

    function, x = warmed(parts, normal(64)), normal(64)
    calls.clear()
    odd, turned, out = function(x)
    assert not calls and torch.equal(out, 3 * x) and torch.equal(odd, out[8::2])
    assert torch.equal(turned, out.view(4, 16).T) and turned.data_ptr() == out.data_ptr()


@pytest.mark.gpu
def test_no_argument_is_kept(normal):
    x = normal(64)
    function, alive = warmed(combine, x, normal(64)), weakref.ref(x)
    del x
    assert function and alive() is None


@pytest.mark.gpu
def test_launches_can_still_be_intercepted(normal):
    x, y, seen = normal(64), normal(64), []
    function = warmed(combine, x, y)
    with intercepted(lambda kernel, *args: seen.append(kernel)):
        function(x, y)
    assert seen == [axpy]


@pytest.mark.gpu
def test_a_layer_and_its_gradients_are_the_same_when_replayed(normal, calls):
    shapes = (1, 32, 64), (64,), (192, 64), (64, 64), (64, 64), (64, 64)
    cos, sin = normal(32, 32), normal(32, 32)

    def step(arrays):
        x, norm, qkv, gate, up, down = given = [array.detach().requires_grad_() for array in arrays]
        heads = ops.linear(ops.rms_norm(x, 64, norm), qkv).unflatten(-1, (3, 64))
        mixed = ops.scaled_dot_product_attention(*(t.transpose(1, 2) for t in ops.rope_qkv(heads, cos, sin)))
        out = ops.linear(ops.gated_mlp(mixed.transpose(1, 2).flatten(2), gate, up), down, x)
        return out, *torch.autograd.grad(out, given, arrays[0])

    first, other = ([normal(*shape, dtype=torch.bfloat16) / 4 for shape in shapes] for _ in range(2))
    wanted = step(first)
    step(other)
    calls.clear()
    found = step(first)
    assert not calls and all(map(torch.equal, found, wanted)) and all(x.isfinite().all() for x in found)


@pytest.mark.gpu
def test_a_loss_and_its_gradients_are_the_same_when_replayed(normal, calls):
    ids = normal(8, 24).argsort()[0]

    def step(arrays):
        table, weight, bias = given = [array.detach().requires_grad_() for array in arrays]
        logits = ops.matmul(ops.embedding(ids, table), weight.T, bias=bias, activation="gelu")
        loss = ops.cross_entropy(ops.softmax(logits), ids)
        return loss, *torch.autograd.grad(loss, given)

    first, other = ([normal(24, 16), normal(24, 16), normal(24)] for _ in range(2))
    wanted = step(first)
    step(other)
    calls.clear()
    assert all(map(torch.equal, step(first), wanted)) and not calls


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "per_sm"), [(131, (3, 4)), (4096, (1, 2))])
def test_a_norms_backward_fills_the_sms_and_is_replayed(normal, calls, length, per_sm):
    x, weight = normal(1, length, dtype=torch.bfloat16), normal(length, dtype=torch.bfloat16)
    x = x.repeat(max(4 * count_sms(x) * max(4096 // length, 1), 513), 1).requires_grad_()
    out, launches = ops.rms_norm(x, length, weight.requires_grad_()), {}
    dy = torch.ones_like(out)

    def backward():
        return torch.autograd.grad(out, (x, weight), dy, retain_graph=True)

    with intercepted(lambda kernel, *args, **_: launches.update({kernel.name: args})):
        backward()
    assert launches["norm_bwd"][-1] / count_sms(x) in per_sm
    first, *_ = [backward() for _ in range(3)]
    calls.clear()
    assert all(map(torch.equal, backward(), first)) and not calls
    torch.testing.assert_close(first[1], len(x) * torch.nn.functional.rms_norm(x[0], (length,)), rtol=0.02, atol=0)


def test_other_arrays_are_computed_each_time():
    for make in (np.array, torch.tensor):
        function = warmed(combine, make([1.0]), make([1.0]))
        assert function(make([2.0]), make([3.0]))[0].tolist() == [7.0]


@pytest.mark.gpu
def test_a_replay_serves_only_the_sms_that_it_was_recorded_for(normal, request, monkeypatch):
    if not (fake := getattr(request.config, "fake_driver", None)):
        pytest.skip("`tests/runtime/test_contexts.py` has real green contexts")
    x, y = normal(64), normal(64)
    function = Replayed(lambda x, y: combine(x, y, float(count_sms(x))))
    monkeypatch.setitem(fake.green_sms, 0x9000, 2)
    monkeypatch.setitem(fake.green_streams, 0x9100, 0x9000)
    streams = [0]
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: streams[-1])
    primary = driver.gpu(0).context
    for context, stream, sms in [(primary, 0, 3), (0x9000, 0, 2), (primary, 0x9100, 2), (primary, 0x9200, 3)]:
        streams.append(stream)
        with driver.pushed(context):
            for _ in range(4):
                torch.testing.assert_close(function(x, y)[0], sms * x + y)
