"""A call leaves no tensor in a reference cycle. That would hold its memory, and CUDA graph trees refuse it."""

import contextlib
import gc

import pytest

import tiledsl as tile
from tests.runtime.posing import gpu_device
from tests.runtime.rehearsal import rehearse

torch = pytest.importorskip("torch")
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from tests.integrations.test_replay import axpy  # noqa: E402
from tests.jit.test_direct_calls import combined  # noqa: E402
from tests.ops.pytorch.cases import CASES, outcome  # noqa: E402


def test_on_the_fake_driver():
    rehearse("ops/pytorch/test_lifetimes.py", only_gpu=True)


@pytest.fixture
def device(request, monkeypatch):
    """Once Inductor has made a CUDA graph."""
    monkeypatch.setattr("torch._inductor.cudagraph_trees.get_manager", lambda *_, **__: True)
    return gpu_device(request, monkeypatch)


def tensors_in_cycles(call):
    found = []
    gc.collect()
    for _ in range(3):  # The first call compiles, and the second writes a warm launcher.
        call()
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        gc.set_debug(0)
        found += [x for x in gc.get_referents(*gc.garbage) if type(x) is torch.Tensor]
        gc.garbage.clear()
    return found


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["kmeans_assign", "rms_norm", "scaled_dot_product_attention score_mod"])
def test_an_operation(name, device):
    case = CASES[name]
    assert not tensors_in_cycles(lambda: outcome(case.function, case.arguments(8, device)))
    with FlopCounterMode(display=False):  # This takes it through the dispatcher.
        assert not tensors_in_cycles(lambda: outcome(case.function, case.arguments(8, device)))


def test_an_error_that_is_caught():
    def call():
        held = torch.ones(4)
        with contextlib.suppress(tile.Error):
            axpy.trace("no signature")
        return held

    assert not tensors_in_cycles(call)


@pytest.mark.gpu
def test_a_direct_call(device):
    compiled = torch.compile(combined, fullgraph=True, backend="eager")
    compiled(torch.randn(8, device=device))
    assert not tensors_in_cycles(lambda: [each(torch.randn(8, device=device)) for each in (combined, compiled)])
