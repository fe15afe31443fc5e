"""Overlap, against listing every byte."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from tiledsl.diagnostics import Code, Error
from tiledsl.ir import dtypes
from tiledsl.ir.launch import Argument, Interface
from tiledsl.ir.types import ArrayType
from tiledsl.runtime.aliasing import overlaps, overlaps_itself
from tiledsl.runtime.arrays import HOST, Array
from tiledsl.runtime.checks import Checker


@st.composite
def arrays(draw):
    axes = draw(st.lists(st.tuples(st.integers(0, 4), st.integers(-9, 9)), max_size=3))
    dtype = draw(st.sampled_from([dtypes.int8, dtypes.bfloat16, dtypes.float32]))
    shape, strides = tuple(size for size, _ in axes), tuple(stride for _, stride in axes)
    return Array(4096 + dtype.itemsize * draw(st.integers(0, 8)), dtype, shape, strides, HOST)


def every_byte(array):
    size = array.dtype.itemsize
    offsets = itertools.product(*([i * s for i in range(n)] for n, s in zip(array.shape, array.strides, strict=True)))
    return [array.address + size * sum(offset) + byte for offset in offsets for byte in range(size)]


@settings(max_examples=600, derandomize=True, deadline=None)
@given(arrays(), arrays(), st.booleans())
def test_overlap_is_exact(written, other, other_is_first):
    own = every_byte(written)
    repeats, shares = len(set(own)) < len(own), bool(set(own) & set(every_byte(other)))
    assert (overlaps_itself(written), overlaps(written, other)) == (repeats, shares)

    arguments = dict([("w", written), ("r", other)][:: -1 if other_is_first else 1])
    declared = tuple(Argument(name, ArrayType(a.dtype, a.shape), name == "w") for name, a in arguments.items())
    try:
        Checker(Interface("k", declared, (), ()), arguments)(arguments)
        codes = []
    except Error as fault:
        codes = [diagnostic.code for diagnostic in fault.diagnostics]
    assert codes == ([Code.OVERLAP] if repeats or (shares and not written.is_identical(other)) else [])


def test_slices_of_a_huge_packed_buffer_are_told_apart():
    shape, strides = (64, 32, 65536, 128), (65536 * 3 * 4096, 128, 3 * 4096, 1)
    q, k, shifted = (Array(2 * offset, dtypes.bfloat16, shape, strides, 0) for offset in (0, 4096, 4095))
    assert (overlaps(q, k), overlaps(q, shifted), overlaps_itself(q)) == (False, True, False)
