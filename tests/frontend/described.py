"""Tracing a function on described arguments."""

import tiledsl as tile
from tiledsl.frontend import ArrayArgument, trace
from tiledsl.ir.types import described_array
from tiledsl.ir.verify import check


def array(*shape, dtype=tile.float32, sizes=None):
    return ArrayArgument(described_array(dtype, shape), sizes)


def traced(function, **arguments):
    result = trace(function, arguments)
    check(result.kernel)
    return result


def ops(kernel, name):
    return [op for op in kernel.body.walk() if op.name == name]
