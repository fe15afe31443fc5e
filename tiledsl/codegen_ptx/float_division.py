"""Division of many float32 by a few divisors, correctly rounded.

With `r` the correctly rounded `1 / y`, one FMA gives the residual of `q = x * r`, and a second corrects `q` by it.
That is `x / y` to the last bit unless a step overflows or underflows (Brisebarre, Muller and Raina, "Accelerating
correctly rounded floating-point division when the divisor is known in advance", 2004). So a thread checks the range of
all its operands once, where `div.rn` checks and branches for each element.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Sequence

from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.codegen_ptx.maths import compare, float_operation, intrinsic, negate, number_like
from tiledsl.ir.nodes import Op, splat
from tiledsl.passes.canonical.rewrites.arithmetic import RECIPROCAL_REUSE

_DIVIDENDS, _DIVISORS = 2.0**80, 2.0**40
"""Magnitudes between these and their reciprocals keep every quotient and residual a normal float."""


def shares_divisors(op: Op, pairs: Sequence[tuple[Reg, ...]]) -> bool:
    number = splat(op.operands[1])
    if op.attrs["approx"] or (number is not None and abs(math.frexp(number)[0]) == 0.5):
        return False  # LLVM multiplies by the reciprocal of a power of two, which is exact.
    return len(pairs) >= RECIPROCAL_REUSE * len({y for _, y in pairs})


def by_reciprocals(pairs: Sequence[tuple[Reg, ...]]) -> list[Reg]:
    code = pairs[0][0].code

    def corrected(x: Reg, y: Reg) -> Reg:
        inverse = float_operation("div", number_like(y, 1.0), y)
        rough = float_operation("mul", x, inverse)
        # In this order of signs a zero keeps its own, provided that the divisor is positive.
        excess = intrinsic("fma", rough, y, negate(x))
        return intrinsic("fma", negate(excess), inverse, rough)

    return code.choose(
        _in_safe_range(*(list(dict.fromkeys(side)) for side in zip(*pairs, strict=True))),
        lambda: [corrected(x, y) for x, y in pairs],
        # Tying the quotients to an empty asm statement keeps LLVM from turning the branch into selects.
        lambda: code.ptx("", tied=[float_operation("div", x, y) for x, y in pairs]),
    )


def _in_safe_range(dividends: list[Reg], divisors: list[Reg]) -> Reg:
    code = dividends[0].code
    greatest = functools.reduce(functools.partial(intrinsic, "maxnum"), (intrinsic("fabs", x) for x in dividends))
    # Doubling drops the sign bit, and subtracting 1 makes a zero the greatest unsigned number.
    sizes = (x.bitcast("i32") * 2 - 1 for x in dividends)
    least = functools.reduce(functools.partial(code.call, "i32", "llvm.umin.i32"), sizes)
    (bound,) = struct.unpack("I", struct.pack("f", 1 / _DIVIDENDS))
    safe = compare("ole", greatest, _DIVIDENDS) & code.pure("i1", f"icmp uge {least}, {2 * bound - 1}")
    for y in divisors:
        safe &= compare("oge", y, 1 / _DIVISORS) & compare("ole", y, _DIVISORS)
    return safe
