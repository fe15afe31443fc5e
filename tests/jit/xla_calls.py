"""What the handler for CUDA asks of XLA and of the driver. `test_jax_ffi.py` runs these against the fake driver."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tiledsl as tile
from examples.matmul import matmul
from tests.jit.xla_frames import FakeXla
from tests.runtime.fake_driver import FIRST_CONTEXT
from tiledsl.integrations.arrays import empty
from tiledsl.jit.jax_op.handler import Handler, run_on_gpu

STREAM = 0x7000_0000_1000
WAITS = {"cuStreamSynchronize", "cuCtxSynchronize", "cuStreamWaitEvent", "cuMemAlloc", "cuMemFree"}
X = np.arange(1024, dtype=np.float32)


@tile.kernel
def increment(x, out):
    spare = tile.scratch((x.shape[0],), tile.float32, zero=True)
    for n in tile.grid(tile.tiles(x.shape[0], 128)):
        out[n] = x[n] + spare[n] + 1


def increment_five_times(inputs, outputs):
    (x,) = inputs
    for _ in range(4):
        increment(x, x := empty(x))
    increment(x, outputs[0])


@pytest.fixture
def fake(request):
    return request.config.fake_driver


def xla_on(fake, ordinal, blocks=16):
    """Its allocator hands out addresses that are aligned only as much as it promises."""
    pool = tile.to_device(np.full((blocks + 1, 1 << 19), 0xFF, np.uint8), ordinal)
    fake.green_streams[STREAM + ordinal] = FIRST_CONTEXT + ordinal

    def allocate(size):
        starts = (pool._array.address + (number << 19) + 16 for number in range(blocks))
        return next((start for start in starts if start not in xla.held and size <= 1 << 19), None)

    return (xla := FakeXla(Handler(run_on_gpu), stream=STREAM + ordinal, allocate=allocate))


def run(fake, xla, function, inputs, outputs):
    """On a thread that has no context. It gives the error's message, and the names of the driver's calls."""
    frame = xla.frame(function, inputs, outputs)
    gc.collect()  # An earlier test's arrays would otherwise be freed meanwhile.
    fake.calls.clear()
    fake.launches.clear()
    with ThreadPoolExecutor(1) as pool:
        message, contexts = pool.submit(lambda: (xla.call(frame), fake.thread.contexts)).result()
    assert not contexts and not xla.held and not xla.errors
    return message, {call[0] for call in fake.calls}


@pytest.mark.parametrize("ordinal", [0, 1, 0])
def test_all_work_is_on_xlas_stream_and_in_its_memory(fake, ordinal):
    xla, (x, out) = xla_on(fake, ordinal), (tile.to_device(X, ordinal) for _ in range(2))
    message, calls = run(fake, xla, increment_five_times, [x], [out])
    assert message is None and not calls & {*WAITS, "cuMemAllocFromPoolAsync"}
    assert [(each.ordinal, each.stream) for each in fake.launches] == [(ordinal, STREAM + ordinal)] * 5
    assert [call[-1] for call in fake.named("cuMemsetD8Async")] == [STREAM + ordinal] * 5
    assert len(xla.sizes) == 9 and max(xla.sizes) < 4 * X.nbytes
    np.testing.assert_array_equal(out.numpy(), X + 5)


def test_split_k(fake):
    a = np.random.default_rng(0).integers(-3, 4, (64, 2048)).astype(np.float16)
    xla, arrays = xla_on(fake, 0), [tile.to_device(x) for x in (a, a.T, np.zeros((64, 64), np.float32))]
    split = matmul.with_options(split=32, cluster=1)
    for _ in range(2):
        message, calls = run(fake, xla, lambda i, o: split(*i, *o, 64, 64, 64), arrays[:2], arrays[2:])
    assert message is None and not calls & {*WAITS, "cuMemAllocFromPoolAsync"} and xla.sizes
    np.testing.assert_array_equal(arrays[2].numpy(), a.astype(np.float32) @ a.T)


def test_a_kernel_with_a_stream_of_its_own_is_ordered_with_xlas(fake):
    xla, (x, out) = xla_on(fake, 0), (tile.to_device(X) for _ in range(2))
    elsewhere = increment.with_options(stream=0x9000)
    assert run(fake, xla, lambda i, o: elsewhere(*i, *o), [x], [out])[0] is None
    assert [call[0] for call in fake.named("cuStreamWaitEvent")] == [0x9000, STREAM] and not xla.sizes


def test_running_out_of_memory_is_an_error_and_frees_the_rest(fake):
    x, out = (tile.to_device(X) for _ in range(2))
    assert "out of memory" in run(fake, xla_on(fake, 0, blocks=2), increment_five_times, [x], [out])[0]


def test_nothing_is_allocated_after_the_call(fake):
    kept, x = [], tile.to_device(X)
    run(fake, xla_on(fake, 0), lambda inputs, _: kept.extend([*inputs, empty(inputs[0])]), [x], [])
    with pytest.raises(tile.Error, match="used after the call"):
        empty(kept[0])
