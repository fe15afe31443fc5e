"""The `backend` fixture, the suite's own disk cache, and the sharing or skipping of tests marked `gpu`."""

import fcntl
import os
import tempfile

import pytest

from tests.backends import NAMES, Backend, why_no_gpu
from tests.peers.checks import TRITON, compile_all
from tiledsl.passes.pipeline import observed


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.gpu] if name == "gpu" else []) for name in NAMES])
def backend(request):
    return Backend(request.param)


@pytest.fixture(scope="session")
def peers(pytestconfig):
    if not TRITON.exists():
        pytest.skip("needs Triton: run `make triton`")
    return compile_all(pytestconfig.cache.mkdir("peers"))


def pytest_configure(config):
    """Compiled kernels are kept between runs in pytest's cache, which `--cache-clear` empties, not in the user's."""
    if hasattr(config, "cache"):
        folder = config.cache.mkdir("tiledsl")
    else:
        temporary = tempfile.TemporaryDirectory()
        config.add_cleanup(temporary.cleanup)
        folder = temporary.name
    os.environ["TILEDSL_CACHE_DIR"] = str(folder)
    if config.getoption("numprocesses", None):  # Each worker's BLAS would otherwise spin a thread on every core.
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture
def monkeypatch(monkeypatch):
    """Turns the disk cache off, since a patched compiler must neither be skipped by a hit nor leave an entry."""
    monkeypatch.setenv("TILEDSL_CACHE_SIZE", "0")
    return monkeypatch


@pytest.fixture(autouse=True)
def _check_the_ir_after_each_pass():
    with observed(lambda *_: None):
        yield


@pytest.fixture(autouse=True)
def _turn_on_the_gpu(request, tmp_path_factory):
    """Workers share the GPU in time slices, which a test marked `gpu(alone=True)` would count as its own cycles."""
    if not (mark := request.node.get_closest_marker("gpu")) or not hasattr(request.config, "workerinput"):
        yield
        return
    folder = tmp_path_factory.getbasetemp().parent
    with (folder / "queue.lock").open("a") as queue, (folder / "gpu.lock").open("a") as gpu:
        fcntl.flock(queue, fcntl.LOCK_EX)  # so that none overtakes one who waits to be alone
        fcntl.flock(gpu, fcntl.LOCK_EX if mark.kwargs.get("alone") else fcntl.LOCK_SH)
        fcntl.flock(queue, fcntl.LOCK_UN)
        yield
        fcntl.flock(gpu, fcntl.LOCK_UN)  # a forked child may still have the file open


def pytest_collection_modifyitems(items):
    # Every worker waits while one is alone, so those tests come when the others are done.
    items.sort(key=lambda item: any(mark.kwargs.get("alone") for mark in item.iter_markers("gpu")))
    for item in items:
        if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {reason}"))
