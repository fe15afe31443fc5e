import contextlib

import pytest

from tests.backends import chosen_options
from tiledsl import ops


@pytest.fixture(params=["interpreter", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """For torch's functions, with the operations on each back end. `tests.ops.devices.on` picks some."""
    if request.param == "gpu" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs torch with CUDA")
    with contextlib.nullcontext() if request.param == "gpu" else ops.options(backend=request.param, **chosen_options()):
        yield "cuda" if request.param == "gpu" else "cpu"
