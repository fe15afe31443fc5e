import numpy as np
import pytest

from tiledsl.diagnostics import Error
from tiledsl.ir.dtypes import DTYPES
from tiledsl.runtime import device, dlpack, to_device
from tiledsl.semantics import numpy_dtype

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_survives_the_round_trip_and_dlpack(dtype):
    host = np.arange(24).reshape(4, 6).astype(numpy_dtype(dtype))[::-1, ::2]
    array = to_device(host)
    assert (array.shape, array.ndim, array.dtype) == (host.shape, 2, host.dtype)
    assert array.numpy().tobytes() == host.tobytes() and array.T.numpy().tobytes() == host.T.tobytes()
    assert dlpack.read(array.T)[:6] == array.T._array[:6]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_scalars_and_empty_arrays(shape):
    host = np.full(shape, 7, np.int16)
    np.testing.assert_array_equal(to_device(host).numpy(), host, strict=True)


def test_views_stay_inside_their_allocation():
    host = np.arange(12, dtype=np.int32)
    array = to_device(host)
    np.testing.assert_array_equal(array.as_strided((4,), (-12,), 44).numpy(), host[::-3])
    np.testing.assert_array_equal(array.as_strided((48,), (1,), dtype=np.uint8).numpy(), host.view(np.uint8))
    for strides, offset in [((16,), 0), ((-4,), 8), ((4,), 2)]:
        with pytest.raises(Error):
            array.as_strided((4,), strides, offset)


def test_the_gpu_is_described():
    found = device(to_device(np.zeros(1)))
    assert found.arch == "sm_90" and found.sm_count > 0 and found.ordinal == 0
