"""Kernels pickle and copy as functions do, with their options."""

import copy
import io
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import tiledsl as tile

SOURCE = """
@tile.kernel(warps=2)
def double(x, out):
    for n in tile.grid(tile.tiles(x.shape[0], 64)):
        out[n] = 2 * x[n]
"""
SIGNATURE = "f32[N]", "f32[N]"


@tile.kernel(warps=2)
def double(x, out):
    for n in tile.grid(tile.tiles(x.shape[0], 64)):
        out[n] = 2 * x[n]


def plain(x, out):
    for n in tile.grid(tile.tiles(x.shape[0], 64)):
        out[n] = 2 * x[n]


KERNELS = {
    "decorated": lambda: double,
    "with options": lambda: double.with_options(warps=None, backend="emulator", cluster=(1, 1)),
    "with a plan": lambda: double.with_options(warps=None, plan=double.compile(*SIGNATURE).plan),
    "of a function": lambda: tile.kernel(plain, debug=True),
    "from source": lambda: tile.from_source(SOURCE, stages=1),
    "from IR": lambda: tile.parse(double.trace(*SIGNATURE), warps=1),
}


def outcome(kernel):
    kernel(np.arange(5, dtype=np.float32), out := np.zeros(5, np.float32))
    return out.tolist(), repr(kernel._options)


def test_each_kind_reaches_a_worker_once_it_has_run():
    kernels = [make() for make in KERNELS.values()]
    expected = list(map(outcome, kernels))
    assert all(out == [0, 2, 4, 6, 8] for out, _ in expected)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert list(pool.map(outcome, kernels)) == expected


def test_a_copy_is_the_kernel_itself():
    assert pickle.loads(pickle.dumps(double)) is copy.copy(double) is copy.deepcopy([double])[0] is double
    assert pickle.loads(pickle.dumps(tile)) is tile


def test_what_cannot_leave_the_process_is_refused():
    with pytest.raises(pickle.PicklingError, match="has a stream"):
        pickle.dumps(double.with_options(stream=7))

    @tile.kernel
    def local(x):
        pass

    with pytest.raises((pickle.PicklingError, AttributeError), match="local object"):
        pickle.dumps(local)


def test_a_loaded_cubin(tmp_path):
    double.compile(*SIGNATURE).save(path := tmp_path / "double.cubin")
    loaded = tile.load_compiled(path)
    restored = pickle.loads(pickle.dumps(copy.deepcopy(loaded)))
    assert (restored._cubin, restored._description) == (loaded._cubin, loaded._description)


def test_a_module_that_holds_kernels_and_operations():
    torch = pytest.importorskip("torch")
    module, x = torch.nn.Module(), torch.arange(4.0)
    module.kernel, module.softmax = double.with_options(warps=1), tile.ops.softmax
    module.doubled = double.torch_op("tiledsl_tests::pickled", outputs={"out": lambda x: torch.empty_like(x)})
    torch.save(module, file := io.BytesIO())
    for other in copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        other.kernel(x, out := torch.empty(4))
        assert torch.equal(out, 2 * x) and torch.equal(other.doubled(x), 2 * x) and other.softmax is module.softmax
