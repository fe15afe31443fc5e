"""Mark the online softmax's rescale of its accumulator, which a warp may skip when all of its rows' factors are 1.

    acc = mul(acc, exp2(old_max - new_max))    =>    acc = mul(acc, exp2(old_max - new_max), skip_ones=true)

After the first few iterations the row max seldom moves, so a few comparisons save a multiplication for each element.
"""

from __future__ import annotations

from tiledsl.ir import dtypes
from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.rewrite import set_attributes

_LEAST_REUSE = 16
"""Multiplications saved for each factor that must be compared."""


def skip_rescales(kernel: KernelIR) -> KernelIR:
    uses, rescales = Uses(kernel), filter(_is_rescale, kernel.body.walk())
    in_loops = (op for op in rescales if (loop := uses.loop_of(op)) and loop.name != "grid")
    return set_attributes(kernel, {op: {"skip_ones": True} for op in in_loops})


def _is_often_one(factor: Value) -> bool:
    """`exp(a - b)` is 1 whenever a row max has not moved, and a `where` may select the constant 1."""
    if power := factor.made_by("exp", "exp2"):
        exponent = power.operands[0]
        scaled = exponent.made_by("mul")
        return any(value.made_by("sub") for value in (scaled.operands if scaled else [exponent]))
    choice = factor.made_by("where")
    return choice is not None and any(value.constant == 1 for value in choice.operands[1:])


def _is_rescale(op: Op) -> bool:
    if op.name != "mul" or op.result.dtype != dtypes.float32:
        return False
    factor, tile = sorted(op.operands, key=lambda value: value.layout.register_count if value.layout else 1)
    if not tile.layout or not factor.layout or tile.shape != op.result.shape:
        return False
    return tile.layout.register_count >= _LEAST_REUSE * factor.layout.register_count and _is_often_one(factor)
