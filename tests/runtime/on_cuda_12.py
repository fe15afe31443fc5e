"""Launching on a fake driver of CUDA 12. `test_driver.py` runs these, and `make oldest` does with CUDA 12's ptxas."""

import re

import numpy as np
import pytest

import tiledsl as tile
from tests.backends import Backend
from tests.runtime.fake_driver import FIRST_CONTEXT
from tests.surface.cases import CASES
from tests.surface.writing import SAMPLES
from tiledsl.codegen_ptx import toolkits
from tiledsl.runtime import driver


@pytest.fixture
def fake(request):
    return request.config.fake_driver


def run(name):
    case = CASES[name]
    case.check(lambda *arguments: Backend("gpu", None).run(tile.from_source(case.source, **case.options), *arguments))


def loaded_a_cubin(fake):
    return fake.named("cuModuleLoadData")[-1][1] in fake.images


@pytest.mark.parametrize("name", ["product", "attention", "sum"])
def test_a_matching_ptxas_serves_every_driver(fake, name):
    if not any(
        toolkit.joinpath("bin/ptxas").exists() for toolkit in toolkits._toolkits() if toolkit.name == "cuda_nvcc"
    ):
        pytest.skip("the extra `cu12` is not installed")
    run(name)
    assert toolkits.find_ptxas().version[0] == 12 and loaded_a_cubin(fake)


@pytest.fixture
def only_ptxas_13(monkeypatch):
    monkeypatch.setenv(toolkits.PTXAS_VARIABLE, str(toolkits.find_tool("bin/ptxas", "nvidia-cuda-nvcc")))
    toolkits.find_ptxas.cache_clear()
    yield
    toolkits.find_ptxas.cache_clear()


def test_without_one_the_driver_assembles_the_ptx_or_the_error_names_the_extra(fake, only_ptxas_13):
    if fake.version >= 12070:
        run("product")
        assert not loaded_a_cubin(fake)
    else:
        with pytest.raises(tile.Error, match=r"(?s)UNSUPPORTED_PTX_VERSION.*`cu12`"):
            run("product")


def test_a_cubin_of_cuda_13_is_refused_with_the_remedy(fake):
    path = SAMPLES / "0.1.0/sum.cubin"
    loaded = tile.load_compiled(path)
    fake.register(loaded._cubin, path.with_suffix(".ptx").read_text())
    with pytest.raises(tile.Error, match=re.escape("install tiledsl's extra `cu12` and compile again")):
        CASES["sum"].check(lambda *arguments: Backend("gpu", None).run(loaded, *arguments))


def test_another_context_is_no_green_one(fake):
    """Before CUDA 12.4 the driver has no function to ask."""
    gpu = driver.gpu(0)
    fake.green_streams[stream := 0x7000] = FIRST_CONTEXT + 100
    assert gpu.device_for(stream) is gpu.device


def test_arrays_move_both_ways():
    np.testing.assert_array_equal(tile.to_device(np.arange(5)).numpy(), np.arange(5))
