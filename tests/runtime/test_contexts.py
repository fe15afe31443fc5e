"""Green contexts, the per-thread default stream and the callers' allocators, on a real GPU.

Whatever uses clusters in a green context runs in a process with a time limit, since one that cannot be placed may hang.
"""

import contextlib
import gc
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import tiledsl as tile
from tests.runtime.rehearsal import TESTS
from tests.runtime.test_launch import tally
from tests.runtime.test_libraries import double
from tiledsl import ops
from tiledsl.integrations.launching import largest_cluster
from tiledsl.runtime import driver, occupancy

torch = pytest.importorskip("torch", reason="torch is not installed")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no CUDA")]
DELAY = 50_000_000


def in_a_process(function, **environment):
    command = [sys.executable, "-c", f"from tests.runtime.test_contexts import *; {function.__name__}()"]
    done = subprocess.run(
        command, cwd=TESTS.parent, env=os.environ | environment, capture_output=True, text=True, timeout=240
    )
    print(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr


@contextlib.contextmanager
def green(sms, how):
    torch.cuda.synchronize()
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=sms, device_id=0)
    with contextlib.ExitStack() as stack:
        if how == "stream":
            stack.enter_context(torch.cuda.stream(context.Stream()))
        else:
            context.set_context()
            stack.callback(context.pop_context)
        yield
        torch.cuda.synchronize()
    KEPT.append(context)


KEPT = []
"""torch's allocator may still hold blocks for a context's streams."""


@pytest.mark.parametrize("how", ["context", "stream"])
def test_warm_calls_keep_their_order_in_a_green_context(how):
    x, out = torch.zeros(2, 1 << 20, device="cuda")
    counts, whole = torch.zeros(1 << 16, dtype=torch.int32, device="cuda"), tile.device(x).sm_count

    def check(value):
        torch.cuda._sleep(DELAY)
        x.fill_(value)
        counts.fill_(value)
        double(x, out)
        tally(counts)
        assert (ops.add(x, out) == 3 * value).all() and (counts == value + 1).all()

    for value in range(4):
        check(value)
    with green(16, how):
        assert tile.device(x).sm_count == 16
        for value in range(4, 8):
            check(value)
    assert tile.device(x).sm_count == whole


def test_default_streams_that_are_not_ordered_have_ids_of_their_own():
    """Launches with one id share the dynamic tile scheduler's counter."""
    ids = []

    def note(stream):
        ids.append(int(driver.call("cuStreamGetId", stream)))

    def in_a_thread():
        with driver.gpu(0).current():
            note(driver.PER_THREAD_STREAM)

    for _ in range(2):
        with green(16, "context"):
            note(driver.LEGACY_STREAM)
        (thread := threading.Thread(target=in_a_thread)).start()
        thread.join()
    with driver.gpu(0).current():
        note(driver.LEGACY_STREAM)
    assert len(set(ids)) == 5, ids


@tile.kernel
def centre(x):
    for m in tile.grid(x.shape[0]):
        x[m, :] = x[m, :] - x[m, :].max()


def long_rows_in_green_contexts():
    length = 1 << 17
    x, upstream = torch.randn(2, 8, length, device="cuda").bfloat16()
    x.requires_grad_()
    exact = torch.nn.functional.rms_norm(x.float(), (length,), eps=1e-5)
    (slope,) = torch.autograd.grad(exact, x, upstream.float())

    def check():
        for _ in range(3):
            out = ops.rms_norm(x, length, eps=1e-5)
            torch.testing.assert_close(out.float(), exact, rtol=2e-2, atol=2e-2)
            (found,) = torch.autograd.grad(out, x, upstream)
            driver.gpu(0).synchronize()  # `set_context` does not reach autograd's thread.
            torch.testing.assert_close(found, slope, rtol=2e-2, atol=2e-2)
            centre(rows := upstream.float())
            assert torch.equal(rows, upstream.float() - upstream.float().amax(1, keepdim=True))

    check()
    for sms, how in (8, "stream"), (8, "context"), (32, "stream"):
        with green(sms, how):
            device = tile.device(x)
            print(
                device, "the driver places", [occupancy._ask(device, blocks, 1) for blocks in (2, 4, 8, 16)], flush=True
            )
            assert largest_cluster(x) <= 8
            check()
            if sms == 8:
                assert not occupancy.fits_cluster(device, 16)
                with pytest.raises(tile.Error, match="cannot hold a cluster of 16"):
                    centre.with_options(split=16)(upstream.float())
    check()


def test_clusters_fit_a_green_context():
    in_a_process(long_rows_in_green_contexts)


def warm_calls_from_other_contexts():
    x, out = torch.ones(2, 4096, device="cuda")
    for _ in range(3):
        double(x, out)
    (thread := threading.Thread(target=double, args=(out, x))).start()
    thread.join()
    create = driver.api().cuCtxCreate
    try:
        create(None, 0, 0)
    except TypeError:  # cuda-bindings 12
        create(0, 0)
    double(x, out)
    driver.call("cuCtxPopCurrent")
    assert (out == 8).all()


def test_a_warm_call_finds_its_context():
    in_a_process(warm_calls_from_other_contexts)


@tile.kernel
def through_scratch(x, out):
    held = tile.scratch((x.shape[0],), tile.float32, zero=True)
    for n in tile.grid(tile.tiles(x.shape[0], 1024)):
        held[n] += x[n]
        out[n] = held[n]


def with_per_thread_streams():
    import cupy

    x, out = torch.ones(2, 1 << 20, device="cuda")
    for kernel in (double.with_options(debug=True), through_scratch.with_options(debug=True)) * 3:
        torch.cuda._sleep(DELAY)
        kernel(x, out)
        assert torch.cuda.current_stream().query()
    x = cupy.zeros(1 << 22, np.float32)
    for stream in (cupy.cuda.Stream.ptds, cupy.cuda.Stream.null):
        with stream:
            assert tile.runtime.interop.read_array(x, "x").stream == driver.PER_THREAD_STREAM
            for _ in range(10):
                x = ops.add(x + 1, x) - x
    assert (x == 20).all()


def test_the_per_thread_default_stream():
    pytest.importorskip("cupy")
    names = "CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM", "CUPY_CUDA_PER_THREAD_DEFAULT_STREAM"
    in_a_process(with_per_thread_streams, **dict.fromkeys(names, "1"))


def test_results_follow_numbas_stream():
    cuda = pytest.importorskip("numba.cuda")
    tensor, side = torch.zeros(64, 1024, device="cuda"), torch.cuda.Stream()
    x = cuda.from_cuda_array_interface(tensor.__cuda_array_interface__ | {"stream": side.cuda_stream}, tensor, False)
    kept = []  # Freeing a result waits for the GPU.
    for value in range(3):
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(DELAY)
            tensor.fill_(value)
        kept.append(first := ops.add(x, x))
        kept.append(ops.add(first, first))
        assert (torch.from_dlpack(kept[-1]) == 4 * value).all()


@pytest.mark.parametrize("by_option", [False, True])
def test_scratch_comes_from_torch(by_option):
    x, out = torch.ones(2, 1 << 22, device="cuda")
    kernel = through_scratch.with_options(stream=torch.cuda.current_stream() if by_option else None)
    for _ in range(3):
        gc.collect()  # or the call may free what earlier tests left
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        kernel(x, out)
        assert torch.cuda.memory_allocated() == before <= torch.cuda.max_memory_allocated() - x.nbytes
    assert (out == 1).all()


def test_captured_scratch_is_the_graphs_own():
    (x, out), graph, side = torch.zeros(2, 1 << 22, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=side):
        through_scratch(x, out)
    assert any(segment["segment_pool_id"] == graph.pool() for segment in torch.cuda.memory_snapshot())
    with torch.cuda.stream(side):
        bystanders = [torch.full_like(x, 5) for _ in range(4)]
        x.fill_(3)
        graph.replay()
        assert (out == 3).all() and all((each == 5).all() for each in bystanders)


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_scratch_in_cupys_capture_is_given_to_no_other_array(library):
    cupy = pytest.importorskip("cupy")
    stream = cupy.cuda.Stream(non_blocking=True)
    ones = (lambda: torch.ones(1 << 22, device="cuda")) if library == "torch" else lambda: cupy.ones(1 << 22, "f4")
    with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        x, out = ones() * 3, ones()
        stream.begin_capture()
        through_scratch(x, out)
        graph = stream.end_capture()
        bystanders = [ones() for _ in range(4)]
        graph.launch(stream)
        assert (out == 3).all() and all((each == 1).all() for each in bystanders)


def test_scratch_comes_from_cupy():
    cupy = pytest.importorskip("cupy")
    (x, out), pool = cupy.ones((2, 1 << 22), np.float32), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        through_scratch(x, out)
    assert (pool.used_bytes(), pool.total_bytes()) == (0, x.nbytes) and (out == 1).all()
