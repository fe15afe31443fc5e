"""Picking from a tuple of like arrays by a run-time index: `layers[l]` is position `l` of a `stack` of them.

Alias analysis does not see through a `stack`, so one whose arrays are written, or are views, does not outlast tracing.
Each access through it becomes one for each array, masked by the index.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tiledsl.diagnostics import Code
from tiledsl.frontend.arrays import Array
from tiledsl.frontend.checks import require
from tiledsl.frontend.context import constant, current, emit, fail
from tiledsl.frontend.operands import as_index
from tiledsl.frontend.pytrees import leaves, same_structure, with_leaves
from tiledsl.frontend.tiles import Tile
from tiledsl.ir.builder import Builder
from tiledsl.ir.dtypes import int64
from tiledsl.ir.launch import memory_name, written_arrays
from tiledsl.ir.nodes import KernelIR, Op, Value, owns_members, root_array
from tiledsl.ir.table import is_global_access


def is_pick(items: Any, index: Any) -> bool:
    """An index that follows from sizes alone is made a constant instead."""
    if not (isinstance(index, Tile) and isinstance(items, tuple | list) and items):
        return False
    return all(isinstance(leaf, Array) for leaf in leaves(items)) and current().in_this_call(index.ir) is None


def picked(items: Sequence[Any], index: Tile) -> Any:
    """The items may also be tuples of arrays, as for a layer's weights."""
    if not all(same_structure(items[0], item) for item in items):
        raise fail(Code.OPERANDS, "a run-time index picks among items of one kind, and these differ")
    position = as_index(index, "the index of a tuple")
    return with_leaves(items[0], [_stacked(arrays, position) for arrays in zip(*map(leaves, items), strict=True)])


def _stacked(arrays: Sequence[Array], position: Value) -> Array:
    first = arrays[0]
    for each in arrays:
        if each.fixed:
            raise fail(
                Code.OPERANDS, "a run-time index picks among whole arrays", "take `sub` of the one that it picks"
            )
        if (each.dtype, each.ndim) != (first.dtype, first.ndim):
            raise fail(
                Code.OPERANDS, f"a run-time index picks among like arrays, found {first.ir.type} and {each.ir.type}"
            )
        for ours, theirs in zip(first.shape, each.shape, strict=True):
            require((ours == theirs).ir, "the arrays that a run-time index picks among have one shape")
    sizes = [constant(len(arrays), int64), *(size.ir for size in first.shape)]
    return Array(emit("stack", *(each.ir for each in arrays)), sizes, [position])


def expand_stacks(kernel: KernelIR) -> None:
    stacks = [op for op in kernel.body.walk() if op.name == "stack" and not owns_members(op)]
    written = written_arrays(kernel) if stacks else set()
    written |= {root_array(each) for op in stacks if op.result in written for each in op.operands}
    names = {memory_name(kernel, each) for each in written}
    expanded = {op.result for op in stacks if any(x.op or memory_name(kernel, x) in names for x in op.operands)}
    for block in [kernel.body, *(region for op in kernel.body.walk() for region in op.regions)] if expanded else ():
        ops, block.ops = block.ops, []
        for op in ops:
            if is_global_access(op) and root_array(op.operands[0]) in expanded:
                _expand(op, Builder(block, op.location))
            else:
                block.ops.append(op)


def _member(array: Value, number: int, builder: Builder) -> Value:
    op = array.op
    assert op
    if op.name == "stack":
        return op.operands[number]
    return builder.emit("window", _member(op.operands[0], number, builder), *op.operands[1:], axis=op.attrs["axis"] - 1)


def _expand(access: Op, builder: Builder) -> None:
    ref, stack = access.operands[0].op, root_array(access.operands[0]).op
    assert ref and stack
    (array, position, *indices), at, result = ref.operands, 1 if access.name == "load" else -1, None
    for number in range(len(stack.operands)):
        is_picked, operands = builder.emit("eq", position, builder.constant(number)), list(access.operands)
        operands[0] = builder.emit(ref.name, _member(array, number, builder), *indices)
        operands[at] = builder.emit("and", operands[at], is_picked)
        if access.name == "load":
            operands[2] = result or operands[2]
        made = builder.op(access.name, operands, access.attrs).results
        result = (
            builder.emit("where", is_picked, *made, result) if result and access.name != "load" else [*made, None][0]
        )
    if result and result.op:  # The old result stays, since its users name it.
        result.op.results, access.result.op = access.results, result.op
