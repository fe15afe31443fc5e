"""The way to the driver, with a fake one and with none."""

import numpy as np
import pytest

from tests.runtime.rehearsal import rehearse
from tiledsl.diagnostics import Code, Error
from tiledsl.runtime import driver, to_device


def test_the_calls_that_the_driver_gets():
    rehearse("runtime/driver_calls.py")


def test_arrays_launches_and_processes_on_the_fake_driver():
    rehearse("runtime/test_device_array.py", "runtime/test_launch.py", "runtime/test_processes.py", only_gpu=True)


@pytest.mark.parametrize("cuda", ["12.0", "12.8"])
def test_a_driver_of_cuda_12(cuda):
    rehearse("runtime/on_cuda_12.py", cuda=cuda)


def test_warm_launchers_on_the_fake_driver():
    pytest.importorskip("torch", reason="torch is not installed")
    rehearse("jit/test_launcher.py", "jit/test_dynamic_shapes.py", "runtime/test_torch_state.py", only_gpu=True)


def test_autotuning_on_the_fake_driver():
    rehearse("jit/test_autotune.py", plugin="tests.testing.fake_graphs", only_gpu=True)


@pytest.mark.parametrize("problem, message", [(None, "no NVIDIA driver"), ("CUDA_ERROR_NO_DEVICE", "found no GPU")])
def test_a_missing_driver_is_one_clear_error(monkeypatch, problem, message):
    from cuda.bindings import driver as cu

    def start(flags):
        if problem is None:
            raise RuntimeError("cannot open libcuda.so.1")
        return (getattr(cu.CUresult, problem),)

    monkeypatch.setattr(cu, "cuInit", start)
    monkeypatch.setattr(driver, "api", driver.api.__wrapped__)
    monkeypatch.setattr(driver, "_gpus", {})
    with pytest.raises(Error, match=message) as caught:
        to_device(np.zeros(3))
    assert [diagnostic.code for diagnostic in caught.value.diagnostics] == [Code.NO_DRIVER]
