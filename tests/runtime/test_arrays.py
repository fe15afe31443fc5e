"""Reading arrays, and their facts."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

from tiledsl.diagnostics import Error
from tiledsl.ir import dtypes
from tiledsl.runtime import device
from tiledsl.runtime.arrays import HOST, Array, facts_of, first_identical
from tiledsl.runtime.interop import read_array


def f16(shape, strides, address=256):
    return Array(address, dtypes.float16, shape, strides, HOST)


@pytest.mark.parametrize(
    "array, unit_axis, facts",
    [
        (f16((4, 16), (16, 1)), 1, "aligned whole mappable"),
        (f16((16, 4), (1, 16)), 0, "aligned whole mappable"),
        (f16((4, 13), (16, 1)), 1, "aligned mappable"),
        (f16((4, 511), (511, 1)), 1, ""),
        (f16((4, 16), (16, 1), 258), 1, "whole"),
        (f16((4, 16), (16, 1), 260), 1, "whole even"),
        (f16((4, 70), (70, 1)), 1, "even"),
        (f16((4, 70), (71, 1)), 1, ""),
        (f16((4, 69), (70, 1)), 1, ""),
        (f16((4, 8), (16, 2)), None, ""),
        (f16((4, 16), (0, 1)), 1, "aligned whole"),
        (f16((4, 16), (-16, 1)), 1, "aligned whole"),
        (f16((4, 16), (1 << 39, 1)), 1, "aligned whole"),
        (f16((1 << 31,), (1,)), 0, "aligned whole"),
        (f16((8, 1), (1, 1)), 0, "aligned whole mappable"),
        (f16((8, 1), (8, 3)), 1, "aligned mappable"),
        (f16((1, 8), (3, 1)), 1, "aligned whole mappable"),
        (f16((), ()), None, ""),
    ],
)
def test_facts(array, unit_axis, facts):
    found = facts_of(array)
    assert found.unit_axis == unit_axis
    assert [fact for fact in ("aligned", "whole", "mappable", "even") if getattr(found, fact)] == facts.split()


def test_identity_ignores_the_strides_that_never_matter():
    arguments = {"n": 3, "a": f16((1, 8), (8, 1)), "b": f16((1, 8), (8, 2)), "c": f16((1, 8), (99, 1))}
    assert [first_identical(name, arguments) for name in "abc"] == [None, None, "a"]


class Producer:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("wrap", [np.asarray, Producer, OldProducer])
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16, np.float16, np.float64])
def test_views_are_read_in_place(wrap, dtype):
    view = np.arange(60).reshape(3, 4, 5).astype(dtype)[1:, ::-1, ::2].T
    found = read_array(wrap(view), "x").as_numpy()
    assert found.__array_interface__ == view.__array_interface__


def test_dlpack_keeps_the_memory_and_then_lets_it_go():
    host = np.zeros(4)
    host.flags.writeable = False
    alive, array = weakref.ref(host), read_array(Producer(host), "x")
    del host
    assert alive() is not None and not array.writable
    del array
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "array, message",
    [
        (np.zeros(3, np.complex64), "unsupported dtype complex64"),
        (np.zeros(3, ">f4"), "unsupported dtype >f4"),
        (np.zeros(3, ml_dtypes.float8_e4m3fnuz), "unsupported dtype"),
        (np.zeros(3, "f4,i1")["f0"], "not whole elements"),
        (Producer(np.zeros(3, np.complex64)), "unsupported dtype"),
        (Producer(np.zeros(3, object)), "cannot be read"),
    ],
)
def test_unusable_arrays_are_refused_by_name(array, message):
    with pytest.raises(Error, match=f"`x` .*{message}"):
        read_array(array, "x")


def test_a_host_array_has_the_emulators_gpu():
    assert device(np.zeros(1)).sm_count == 2
    with pytest.raises(Error, match="takes an array"):
        device(3)
