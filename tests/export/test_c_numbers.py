"""A C launcher computes expressions as the language does, and finds the overlaps that NumPy finds."""

import itertools
import math

import numpy as np
import pytest

from tests.export.stub_driver import CLauncher, Stub, View
from tests.runtime.fake_driver import read
from tiledsl import semantics
from tiledsl.diagnostics import Error
from tiledsl.export.c.expressions import Evaluator
from tiledsl.ir import dtypes
from tiledsl.ir.builder import Builder
from tiledsl.ir.launch import Argument, Interface, Launch, LaunchDescription, ScalarParameter, Step
from tiledsl.ir.nodes import Block, Value
from tiledsl.ir.table import MATHS, OPERATIONS, is_elementwise
from tiledsl.ir.types import ArrayType, TileType
from tiledsl.runtime.aliasing import overlaps, overlaps_itself
from tiledsl.runtime.arrays import HOST, Array

ONE = (Step("constant", dtypes.int64, (1,)),)


def description_of(arguments, expressions=()):
    launch = Launch("k", tuple(map(ScalarParameter, expressions)), (ONE,), 0, 32, 0)
    return LaunchDescription(Interface("k", tuple(arguments), (), ()), "sm_90", (launch,))


def every_step(dtype):
    """Each elementwise operation that takes `dtype`, on steps 0 to 2; step 3 is a bool."""
    for name, declaration in OPERATIONS.items():
        if declaration.name not in is_elementwise or name == "inline_ptx":
            continue
        inputs = (3, 0, 1) if name == "where" else tuple(range(len(declaration.operands)))
        operands = [Value(TileType(dtypes.bool_ if number == 3 else dtype)) for number in inputs]
        for attrs in [{"dtype": other} for other in dtypes.SCALARS] if "cast" in name else [{}]:
            try:
                yield Step(name, Builder(Block()).emit(name, *operands, **attrs).dtype, inputs)
            except Error:
                continue


def samples(dtype):
    if dtype.is_float:
        tie = 1 + 2**-8 + 2**-40
        numbers = [
            0.0,
            -0.0,
            -1.0,
            0.1,
            2.5,
            -7.3,
            tie,
            3e-6,
            1e-40,
            464.0,
            65520.0,
            2.0**63,
            -3e38,
            math.inf,
            math.nan,
        ]
    else:
        low, high = dtype.limits
        numbers = [0, 1, -1, 2, -2, 7, -7, dtype.bits, 65, low, high, high // 3, 2**60 + 2**52 + 1, 2**24 + 1]
    return [semantics.as_array(number, dtype) for number in numbers]


@pytest.mark.parametrize("dtype", dtypes.SCALARS, ids=str)
def test_every_operation_means_what_it_does_in_a_kernel(tmp_path, dtype):
    types = {"x": dtype, "y": dtype, "z": dtype, "flag": dtypes.bool_}
    leaves, steps = tuple(Step("argument", kind, (name,)) for name, kind in types.items()), list(every_step(dtype))
    numbers, stub, words = samples(dtype), Stub(), []
    expressions = [*((*leaves, step) for step in steps), *((Step("constant", dtype, (x.item(),)),) for x in numbers)]
    description = description_of((Argument(name, TileType(kind)) for name, kind in types.items()), expressions)
    stub.on_launch = lambda pointers: words.append(
        [read(pointer, 1)[0] for pointer in read(pointers, len(expressions))]
    )
    launch, pairs = CLauncher.on_stub(tmp_path, description, stub), enumerate(itertools.product(numbers, repeat=2))
    calls = [(x, y, numbers[n * 7 % 11], np.asarray(n % 2 == 0)) for n, (x, y) in pairs]
    for call in calls:
        assert launch(*(value.item() for value in call), stream=100) == (0, "")
    columns, found = [np.stack(column) for column in zip(*calls, strict=True)], np.array(words, np.uint64).T
    expected = [semantics.evaluate(s.name, [columns[n] for n in s.inputs], {}, s.dtype) for s in steps]
    expected += [np.full(len(calls), x) for x in numbers]
    for expression, bits, wanted in zip(expressions, found, expected, strict=True):
        unsigned = f"u{wanted.itemsize}"
        right = bits == wanted.view(unsigned)
        if expression[-1].dtype.is_float:
            with np.errstate(invalid="ignore"):
                right |= np.isnan(wanted) & np.isnan(bits.astype(unsigned).view(wanted.dtype))
        if expression[-1].name in (*MATHS, "pow", "arctan2") and dtype is dtypes.float64:
            # NumPy has its own vector library, which is no more exact than C's.
            right |= np.abs((bits - wanted.view(unsigned)).view(np.int64)) <= 4
        assert right.all(), (expression[-1], [calls[n] for n in np.flatnonzero(~right)[:3]])


def test_a_dtype_that_is_no_scalar_is_refused():
    with pytest.raises(Error, match="cannot compute a scalar of float8_e8m0fnu"):
        Evaluator({}, [])((Step("constant", dtypes.float8_e8m0fnu, (1.0,)),))


def test_overlaps_are_exact(tmp_path):
    arguments = (
        Argument("x", ArrayType(dtypes.int32, tuple("ABC")), True),
        Argument("y", ArrayType(dtypes.int8, tuple("DE"))),
    )
    launch, rng, seen = CLauncher.on_stub(tmp_path, description_of(arguments), Stub()), np.random.default_rng(0), []
    for _ in range(1500):
        x, y = (
            Array(
                4096 + int(rng.integers(-40, 40)) * a.type.dtype.itemsize,
                a.type.dtype,
                tuple(rng.choice(6, a.type.rank, p=[0.02, 0.18, 0.2, 0.2, 0.2, 0.2]).tolist()),
                tuple(rng.integers(-25, 26, a.type.rank).tolist()),
                HOST,
            )
            for a in arguments
        )
        wanted = "itself" if overlaps_itself(x) else "`y`" if overlaps(x, y) else ""
        status, message = launch(*(View(a.address, a.shape, a.strides) for a in (x, y)), stream=100)
        assert (status, message) == ((1, f"`x` is written, but overlaps {wanted}") if wanted else (0, "")), (x, y)
        seen.append(wanted)
    assert min(map(seen.count, ("itself", "`y`", ""))) > 200
    # Slices of large buffers are decided at once.
    big = 1 << 20
    assert (
        launch(View(big, (1, big, big), (0, 3 * big, 1)), View(5 * big, (big, big), (12 * big, 4)), stream=100)[0] == 0
    )
    assert launch(View(big, (1, 1, big**2), (0, 0, 2)), View(big + 4, (1, big**2), (0, 16)), stream=100)[0] == 0
