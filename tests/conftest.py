"""The `backend` fixture, and the skipping of tests marked `gpu` where there is none."""

import pytest

from tests.backends import NAMES, Backend, why_no_gpu


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.gpu] if name == "gpu" else []) for name in NAMES])
def backend(request):
    return Backend(request.param)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {reason}"))
