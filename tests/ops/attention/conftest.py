import pytest

from tests.backends import Backend
from tiledsl.integrations import launching
from tiledsl.ops.attention import flash
from tiledsl.runtime.interop import is_tensor, read_array

ON_GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def _as_numpy(value):
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_as_numpy, value))
    return read_array(value, "tensor").as_numpy() if is_tensor(value) else value


def _running_on(name):
    """Operations on CPU tensors run their kernels on this back end."""
    run = Backend(name).run
    return launching.intercepted(lambda kernel, *args, **constants: run(kernel, *_as_numpy(args), **constants))


@pytest.fixture(autouse=True)
def small_passes_take_the_kernels_of_large_ones(monkeypatch):
    """Only float32 and large scores are then left to the exact kernels."""
    monkeypatch.setattr(flash, "_FEW_TOKENS", 0)


@pytest.fixture
def atomically(monkeypatch):
    """Every backward pass adds to `dq`, as long ones at head dim 128 do."""
    monkeypatch.setattr(flash, "_ATOMIC_KEYS", dict.fromkeys(range(129), 0))


@pytest.fixture(params=["owned", "atomically"])
def either_dq(request):
    if request.param == "atomically":
        request.getfixturevalue("atomically")


@pytest.fixture(params=["emulator", ON_GPU])
def compiled(request):
    """Here, a kernel's asserts on data are left out."""
    with _running_on(request.param):
        yield


@pytest.fixture(params=["interpreter", "emulator", ON_GPU])
def everywhere(request):
    with _running_on(request.param):
        yield


@pytest.fixture(params=["interpreter", ON_GPU])
def unemulated(request):
    """For the cases whose compilation and emulation would take too long for every run of the suite."""
    with _running_on(request.param):
        yield
