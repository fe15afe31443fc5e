"""The sizes of a problem: a value for each named size and integer scalar of a kernel's IR."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from tiledsl.diagnostics import Code, error
from tiledsl.ir.nodes import KernelIR, carried
from tiledsl.ir.types import ArrayType
from tiledsl.runtime.arrays import Arguments, Array
from tiledsl.semantics import numpy_dtype
from tiledsl.targets import LINE_BYTES

LARGE, SMALL = 4096, 8
MAX_SIZE = 1 << 62


def size_names(kernel: KernelIR) -> list[str]:
    scalars = [param.name for param in kernel.params if param.name and param.is_scalar and param.dtype.is_integer]
    return [*kernel.sizes, *scalars]


def sizes_of(kernel: KernelIR, arguments: Arguments) -> dict[str, int]:
    """The sizes that can be read from real arguments."""
    sizes: dict[str, int] = {}
    for param in kernel.params:
        if param.name is None or param.name not in arguments:
            continue
        if isinstance(param.type, ArrayType):
            pairs = zip(param.type.shape, arguments[param.name].shape, strict=True)
            sizes |= {name: size for name, size in pairs if isinstance(name, str)}
        elif param.dtype.is_integer:
            sizes[param.name] = arguments[param.name]
    return sizes


def pitch_of(array: Array) -> int:
    """The part of a cache line, in bytes, to which its rows are aligned."""
    strides = (stride for size, stride in zip(array.shape, array.strides, strict=True) if size > 1 and stride != 1)
    offsets = functools.reduce(operator.or_, (stride * array.dtype.itemsize for stride in strides), LINE_BYTES)
    return offsets & -offsets


def pitches_of(arguments: Arguments) -> dict[str, int]:
    return {name: pitch_of(value) for name, value in arguments.items() if isinstance(value, Array)}


def typical_sizes(kernel: KernelIR) -> dict[str, int]:
    """Large, except for batches and heads: sizes that a grid of several axes counts one at a time."""
    counted = set()
    for grid in (op for op in kernel.body.walk() if op.name == "grid"):
        counts = grid.operands[: len(grid.operands) - len(carried(grid))]
        counted |= set(counts) if len(counts) > 1 else set()
    values = {param.name: param for param in kernel.params} | kernel.sizes
    return {name: SMALL if values[name] in counted else LARGE for name in size_names(kernel)}


def checked_sizes(kernel: KernelIR, given: Mapping[str, Any]) -> dict[str, int]:
    names = size_names(kernel)
    for name, value in given.items():
        if name not in names:
            advice = f"its sizes are {', '.join(names)}" if names else "all of its sizes are constants"
            raise error(Code.ARGUMENTS, f"`{kernel.name}` has no size `{name}`", help=advice)
        least = 0 if name in kernel.sizes else -MAX_SIZE
        if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= operator.index(value) <= MAX_SIZE:
            wanted = "an integer" + " from 0" * (not least) + " below 2^62"
            raise error(Code.ARGUMENTS, f"the size `{name}` must be {wanted}, found {value!r}")
    return {name: operator.index(value) for name, value in given.items()}


def spell_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def checked_tables(kernel: KernelIR, given: Mapping[str, Any]) -> dict[str, Any]:
    """What is given for the kernel's integer arrays."""
    tables = {}
    for param in kernel.params:
        if param.name and param.name in given and isinstance(param.type, ArrayType) and param.dtype.is_integer:
            table = given[param.name]
            table = np.asarray(table if isinstance(table, np.ndarray | list | tuple) else None)
            if table.dtype.kind not in "iu" or table.ndim != param.type.rank:
                message = f"`{param.name}` must be a NumPy array or list of integers, of rank {param.type.rank}"
                raise error(Code.ARGUMENTS, message)
            tables[param.name] = table.astype(numpy_dtype(param.dtype))
    return tables
