"""About how many instructions an elementwise operation takes."""

from __future__ import annotations

from collections.abc import Container

from tiledsl.ir.nodes import Op, Value
from tiledsl.ir.table import MATHS
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.targets import WARP, WARPGROUP
from tiledsl.targets.costs import Rates

_THREADS = WARP * WARPGROUP
_INSTRUCTIONS = {
    "exp2": 1,
    "exp": 7,
    "sigmoid": 9,
    "rsqrt": 3,
    "sqrt": 6,
    "div": 8,
    "floordiv": 24,
    "mod": 24,
    "cdiv": 24,
}
_LIBRARY_INSTRUCTIONS = 20


def fuses(op: Op, uses: Uses) -> bool:
    """Whether it is a multiplication that fuses with its additions into FMAs."""
    multiplies = op.name == "mul" and op.result.dtype.is_float and op.result.dtype.bits >= 32
    return multiplies and all(user.name in ("add", "sub") for user in uses.users[op.result])


def elementwise_cycles(op: Op, uses: Uses, remat: Container[Value], rates: Rates) -> tuple[float, float]:
    """Of the ALU and of the special-function unit, for one element of each thread."""
    if fuses(op, uses) or op.name == "bitcast" or (op.name == "where" and op.operands[0] in remat):
        return 0, 0
    special = op.name in (*MATHS, "div", "pow", "arctan2")
    each: float = 2 if op.attrs.get("approx") else _INSTRUCTIONS.get(op.name, _LIBRARY_INSTRUCTIONS if special else 1)
    dtype = op.operands[-1].dtype if op.operands else op.result.dtype
    if op.name != "cast" and dtype.bits == 64:
        each *= 2
    elif op.name != "cast" and dtype.is_float and dtype.bits == 16:
        each = 0.5 if op.name in ("add", "sub", "mul") else each + 2  # Packed in pairs, or else through float32.
    results = special * (2 if op.name == "sigmoid" and not op.attrs["approx"] else 1)
    return each * _THREADS / rates.alu_lanes, results * _THREADS / rates.special_results
