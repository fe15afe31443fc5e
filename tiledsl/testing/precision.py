"""Running a kernel's IR with every float in one wide type, and finding the narrowest that it rounds to."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tiledsl.ir import dtypes
from tiledsl.ir.dtypes import DType
from tiledsl.ir.nodes import Block, KernelIR, Op, Value
from tiledsl.ir.table import is_mma
from tiledsl.ir.types import ArrayType, PipelineType, Shaped, TileType

_ON_BITS = ("bitcast", "inline_ptx")


def roundings(kernel: KernelIR) -> set[DType]:
    """The types that it rounds to on the way to its results. `float16` stands for the approximate instructions."""
    kept = {value for op in kernel.body.walk() if op.name != "store" for value in op.operands}
    kept |= {value for op in kernel.body.walk() for region in op.regions for value in region.yields}
    found = set()
    for op in kernel.body.walk():
        if op.name == "cast" and op.result in kept and op.result.dtype.is_float:
            found |= {op.result.dtype} if op.result.dtype.bits < op.operands[0].dtype.bits else set()
        eight_bits = is_mma(op) and op.operands[0].dtype.is_fp8
        if eight_bits or op.attrs.get("approx") or op.attrs.get("precision", "full") != "full":
            found.add(dtypes.float16)
    return found


def can_widen(kernel: KernelIR) -> bool:
    """False if the kernel reinterprets an array's bytes as another type."""
    views = (op for op in kernel.body.walk() if op.name == "restride")
    return all(op.result.dtype == op.operands[0].dtype for op in views)


def widen(kernel: KernelIR, wide: DType) -> KernelIR:
    """Change `kernel` in place. The result is for the interpreter, which ignores layouts and the types of slots."""
    narrow = {value: value.type for op in kernel.body.walk() if op.name in _ON_BITS for value in op.operands}
    _widen_block(kernel.body, wide, narrow)
    for value in kernel.params:
        value.type = _widened(value.type, wide)
    return kernel


def _widened(thing: Any, wide: DType) -> Any:
    if isinstance(thing, DType):
        return wide if thing.is_float else thing
    if isinstance(thing, PipelineType):
        return replace(thing, fields=tuple((name, _widened(type, wide)) for name, type in thing.fields))
    return replace(thing, dtype=_widened(thing.dtype, wide)) if isinstance(thing, Shaped | ArrayType) else thing


def _cast(source: Value, result: Value) -> Op:
    result.op = Op("cast", [source], {"dtype": result.dtype, "saturate": False}, results=[result])
    return result.op


def _widen_block(block: Block, wide: DType, narrow: dict[Value, Any]) -> None:
    for arg in block.args:
        arg.type = _widened(arg.type, wide)
    ops = []
    for op in block.ops:
        if op.name in _ON_BITS:
            # These mean something only in their own types, so they keep them, between casts.
            casts = [_cast(value, Value(narrow[value])) for value in op.operands]
            result, kept = op.result, Value(TileType(op.result.dtype, op.result.shape), op=op)
            op.operands, op.results, result.type = [cast.result for cast in casts], [kept], _widened(result.type, wide)
            ops += [*casts, op, _cast(kept, result)]
            continue
        for result in op.results:
            result.type = _widened(result.type, wide)
        op.attrs = {name: _widened(value, wide) for name, value in op.attrs.items()}
        if "precision" in op.attrs:
            op.attrs["precision"] = "full"
        for region in op.regions:
            _widen_block(region, wide, narrow)
        ops.append(op)
    block.ops = ops
