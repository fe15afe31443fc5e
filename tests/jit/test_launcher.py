"""Warm launches. Each test repeats a call until it has a warm launcher, and then changes one thing about it."""

import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tiledsl as tile
from tiledsl.jit import guards
from tiledsl.jit.arguments import Binder
from tiledsl.runtime import interop

torch = pytest.importorskip("torch", reason="torch is not installed")
pytestmark = pytest.mark.gpu
OFFSET = 0


@tile.kernel
def axpy(x, y, out, by=1.0, shift: tile.Const[int] = 0):
    assert x.shape == out.shape
    for n in tile.grid(tile.tiles(x.shape[0], 128)):
        out[n] = x[n] * by + shift + OFFSET
        if y is not None:
            out[n] += y[n]


@pytest.fixture(params=["torch's guard", "our own reading"])
def tensor(request, monkeypatch):
    """Makes tensors on the GPU. The fake driver's memory is the host's, so there CPU tensors pose as CUDA ones."""
    if request.param == "our own reading":
        monkeypatch.setattr(guards, "layout_guard", lambda *_: None)
    axpy._forget()
    if not (fake := getattr(request.config, "fake_driver", None)):
        if not torch.cuda.is_available():
            pytest.skip("this build of torch has no CUDA")
        return lambda values: torch.as_tensor(np.asarray(values, np.float32)).cuda()
    monkeypatch.setitem(interop._readers, torch.Tensor, lambda t: interop._read_torch(t)._replace(device=0))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda ordinal: 0, raising=False)
    kept = []

    def make(values):
        kept.append(tile.to_device(np.asarray(values, np.float32)))
        return torch.frombuffer(fake.allocations[kept[-1]._array.address][0], dtype=torch.float32)

    return make


@pytest.fixture
def reads(monkeypatch):
    """One item for each call that took the general path."""
    found, read = [], Binder.read
    monkeypatch.setattr(Binder, "read", lambda *arguments: found.append(1) or read(*arguments))
    return found


def warm(kernel, *args, **kwargs):
    for _ in range(3):
        kernel(*args, **kwargs)


def test_new_addresses_scalars_and_alternating_shapes_take_the_fast_path(tensor, reads):
    for number, size in enumerate([8, 200] * 4):
        x, y, out = tensor(np.arange(size)), tensor(np.full(size, number)), tensor(np.zeros(size))
        axpy(x, y, out, by=number / 2, shift=1000)
        assert torch.equal(out, x * (number / 2) + number + 1000) and out._version == 1
    assert len(reads) == 4


def test_an_argument_buffer_that_holds_the_addresses_still_takes_new_scalars_and_then_other_addresses(tensor, reads):
    sets = [(tensor(np.full(8, number)), None, tensor(np.zeros(8))) for number in (1, 2)]
    for by, number in enumerate([0, 0, 0, 0, 0, 1, 1, 0, 1, 0, 0]):
        x, _, out = sets[number]
        axpy(*sets[number], float(by))
        assert torch.equal(out, x * by)
    assert len(reads) == 2


def test_whatever_changes_is_noticed(tensor, monkeypatch):
    buffer, y, out = tensor(np.arange(40)), tensor(np.ones(8)), tensor(np.zeros(8))
    x = buffer[:8]
    changes = [
        ((buffer[1:9], y, out, 2.0), {}, 2 * buffer[1:9] + 1),
        ((buffer[:16:2], y, out, 2.0), {}, 2 * buffer[:16:2] + 1),
        ((x, y[:4], out, 2.0), {}, 2 * x + (x < 4)),
        ((x, y.view(torch.int32), out, 2.0), {}, 2 * x + y.view(torch.int32)),
        ((x, None, out, 2.0), {}, 2 * x),
        ((x, x, out, 2.0), {}, 3 * x),
        ((x, out, out, 2.0), {}, 4 * x),
        ((x, out[:], out, 2.0), {}, 4 * x),
        ((x, y, out, 3), {}, 3 * x + 1),
        ((y, y, out, 1e39), {}, y * math.inf),
        ((x, y, out, 2.0), {"shift": 5}, 2 * x + 6),
        ((x, y, out), {}, x + 1),
    ]
    for args, kwargs, expected in changes:
        warm(axpy, x, y, out, 2.0)
        axpy(*args, **kwargs)
        assert torch.equal(out, expected)
    warm(axpy, x, y, out, 2.0)
    monkeypatch.setitem(globals(), "OFFSET", 7)
    axpy(x, y, out, 2.0)
    assert torch.equal(out, 2 * x + 8)


def test_arrays_that_were_one_may_become_two(tensor):
    x, y, out = tensor(np.arange(8)), tensor(np.ones(8)), tensor(np.zeros(8))
    for twin in (x, x[:]):
        warm(axpy, x, twin, out, shift=1)
        axpy(x, y, out, shift=1)
        assert torch.equal(out, x + 2)
        axpy(x, twin, out, shift=2)
        assert torch.equal(out, 2 * x + 2)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_nothing_that_is_refused_cold_is_accepted_warm(tensor):
    buffer, y = tensor(np.zeros(64)), tensor(np.ones(8))
    x, out = buffer[:8], buffer[8:16]
    for args, message in [
        ((x, y, buffer[4:12], 1), "overlaps part of `x`"),
        ((x, y, out[:4], 1), "fail an assertion"),
        ((x, y, out, 2**63), "does not fit"),
        ((x, torch._neg_view(y), out, 1), "lazily negated"),
        ((x, np.ones(8, np.float32), out, 1), "one device"),
        ((x, torch.nested.nested_tensor([y, y]), out, 1), "cannot be read"),
        ((x, [1], out, 1), "must be an array"),
    ]:
        warm(axpy, x, y, out, 1)
        with pytest.raises(tile.Error, match=message) as caught:
            axpy(*args)
        assert caught.value.diagnostics[0].file == __file__
    warm(axpy, buffer[:16:2], y, buffer[1:17:2])
    with pytest.raises(tile.Error, match="overlaps part of `x`"):
        axpy(buffer[4:20:2], y, buffer[1:17:2].as_strided((8,), (2,), 6))


def test_scalars_that_steer_the_launch_or_are_checked(tensor, reads):
    @tile.kernel
    def head(parts, out, count, scale):
        assert count <= out.shape[0] and scale <= 0.1
        sums = tile.scratch((count,), tile.float32, zero=True)
        for i in tile.grid(count):
            sums[i] += parts[0][i] + parts[1][i]
            out[i] = sums[i] * scale

    parts = tensor(np.ones(6)), tensor(np.full(6, 3))
    for count in (5, 5, 2, 0, 6):
        head(parts, out := tensor(np.zeros(6)), count, 0.1)
        assert out.tolist() == [np.float32(0.4) * (i < count) for i in range(6)]
    assert len(reads) == 2
    with pytest.raises(tile.Error, match="count = 7"):
        head(parts, out, 7, 0.1)


def test_no_tensor_is_kept_alive(tensor):
    x, out = tensor(np.ones(8)), tensor(np.ones(8))
    warm(axpy, x, x, out)
    references = weakref.ref(x), weakref.ref(out)
    del x, out
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_threads_share_a_kernel_from_its_first_call(tensor):
    kernel, inputs = tile.kernel(axpy.__wrapped__), [tensor(np.full(8, number)) for number in range(4)]
    outputs = [[tensor(np.zeros(8)) for _ in range(6)] for _ in inputs]

    def work(x, outs):
        for number, out in enumerate(outs):
            kernel(x, None, out, float(number))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, inputs, outputs))
    assert [[out[7].item() for out in outs] for outs in outputs] == [[a * b for b in range(6)] for a in range(4)]
