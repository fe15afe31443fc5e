import pytest

from tests.peers.checks import TRITON, compile_all


@pytest.fixture(scope="session")
def peers(pytestconfig):
    if not TRITON.exists():
        pytest.skip("needs Triton: run `make triton`")
    return compile_all(pytestconfig.cache.mkdir("peers"))
