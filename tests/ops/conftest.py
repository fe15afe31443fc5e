import contextlib

import pytest

from tests.backends import chosen_options
from tiledsl import ops
from tiledsl.testing import assert_matches, comparison


@pytest.fixture(params=["interpreter", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """For torch's functions, with the operations on each back end. `tests.ops.devices.on` picks some."""
    if request.param == "gpu" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs torch with CUDA")
    options = chosen_options() | ({} if request.param == "gpu" else {"backend": request.param})
    with ops.options(**options) if options else contextlib.nullcontext():
        yield "cuda" if request.param == "gpu" else "cpu"


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def matches(request, monkeypatch):
    """The emulator is slow, so it gets no random cases, `small` replaces some constants, and `held` fixes sizes."""
    monkeypatch.setitem(comparison.BUDGETS, "emulator", 150)

    def check(kernel, reference, signature, constants=None, small=None, held=None, **settings):
        emulated = request.param == "emulator"
        constants = (constants or {}) | (small or {} if emulated else {})
        settings |= {"backend": request.param, "random_cases": 0 if emulated else 4}
        settings |= {"sizes": held} if emulated and held else {}
        assert_matches(kernel, reference, signature, constants=constants, **settings)

    return check
