"""The quick integer steps, against the table of numbers."""

import itertools

import numpy as np
import pytest

from tiledsl import semantics
from tiledsl.ir import dtypes
from tiledsl.ir.builder import Builder
from tiledsl.ir.launch import Launch, Step
from tiledsl.ir.nodes import Block
from tiledsl.ir.table import OPERATIONS
from tiledsl.runtime.expressions import INTEGER_STEPS, evaluate
from tiledsl.runtime.interop import HOST_DEVICE
from tiledsl.runtime.parameters import MAX_BLOCKS, block_count

INTEGERS = [dtypes.int8, dtypes.uint32, dtypes.int64, dtypes.uint64]
ON_BOOLS = ("and", "or", "xor", "not", "minimum", "maximum", "eq", "lt", "where", "cast")


def samples(dtype):
    low, high = dtype.limits
    return [False, True] if dtype is dtypes.bool_ else [n for n in (low, -7, -2, -1, 0, 1, 2, 7, high) if n >= low]


@pytest.mark.parametrize("name", INTEGER_STEPS)
def test_integer_steps_mean_what_the_table_says(name):
    for dtype in INTEGERS + [dtypes.bool_] * (name in ON_BOOLS):
        types = [dtypes.bool_ if operand.name == "condition" else dtype for operand in OPERATIONS[name].operands]
        for attrs in [{"dtype": to} for to in (*INTEGERS, dtypes.bool_)] if name == "cast" else [{}]:
            builder = Builder(Block())
            op = builder.op(name, [builder.constant(0, each) for each in types], attrs)
            leaves = [Step("argument", each, (number,)) for number, each in enumerate(types)]
            expression = (*leaves, Step(name, op.result.dtype, tuple(range(len(types)))))
            for values in itertools.product(*map(samples, types)):
                operands = list(map(semantics.as_array, values, types))
                expected = semantics.evaluate(name, operands, op.attrs, op.result.dtype).item()
                found = evaluate(expression, dict(enumerate(values)))
                assert (type(found), found) == (type(expected), expected), (dtype, values)


def test_float_steps_round_as_their_dtype_does():
    expression = (
        Step("argument", dtypes.int64, ("n",)),
        Step("cast", dtypes.float32, (0,)),
        Step("sqrt", dtypes.float32, (1,)),
        Step("mul", dtypes.float32, (1, 2)),
        Step("cast", dtypes.int64, (3,)),
    )
    n = 2**24 + 3
    assert evaluate(expression, {"n": n}) == int(np.float32(n) * np.sqrt(np.float32(n)))


@pytest.mark.parametrize("counts, blocks", [((70000, 70000), MAX_BLOCKS), ((-2, -2), 0), ((), 1)])
def test_the_block_count_is_legal(counts, blocks):
    grid = tuple((Step("constant", dtypes.int64, (count,)),) for count in counts)
    assert block_count(Launch("k", (), grid, 0, 32, 0), {}, HOST_DEVICE) == blocks
