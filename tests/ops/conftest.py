import contextlib

import pytest

from tests.backends import chosen_options
from tiledsl import ops


@pytest.fixture(params=["interpreter", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """For torch's functions, with the operations on each back end. `tests.ops.devices.on` picks some."""
    if request.param == "gpu" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs torch with CUDA")
    options = chosen_options() | ({} if request.param == "gpu" else {"backend": request.param})
    with ops.options(**options) if options else contextlib.nullcontext():
        yield "cuda" if request.param == "gpu" else "cpu"
