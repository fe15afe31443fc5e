import pytest


@pytest.fixture
def platform(request):
    """Makes the first device of one of JAX's platforms the default one."""
    jax = pytest.importorskip("jax")
    try:
        device = jax.devices(request.param)[0]
    except RuntimeError:
        pytest.skip("this build of JAX has no CUDA")
    with jax.default_device(device):
        yield request.param
