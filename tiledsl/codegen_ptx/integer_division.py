"""Integer division. Indices have 64 bits, and dividing those is a long subroutine, so threads try shorter ways."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

from tiledsl.codegen_ptx import arithmetic
from tiledsl.codegen_ptx.context import Context
from tiledsl.codegen_ptx.emitter import Reg, Variable
from tiledsl.ir import dtypes
from tiledsl.ir.launch import ScalarParameter, combine, constant_expression
from tiledsl.ir.nodes import Op, Value, splat
from tiledsl.ir.table import is_serial_loop

_RECIPROCAL_BITS = 62
"""`x * ceil(2**62 / y) >> 62` is `x // y` for all `x` and `y` below 2**31."""


def divide(context: Context, op: Op, pairs: list[tuple[Reg, ...]]) -> list[Reg]:
    """`floordiv`, `mod` or `cdiv`. A thread checks once whether all of its operands are small."""
    code, ranges = context.code, [context.ranges.of(value) for value in op.operands]
    reciprocal = _reciprocal(context, op)
    small_bits = 31 if reciprocal else 32

    def narrow() -> list[Reg]:
        halves = ((x.resize("i32"), y.resize("i32")) for x, y in pairs)
        if reciprocal:
            return [_by_reciprocal(x, y, reciprocal)[op.name == "mod"].resize("i64") for x, y in halves]
        return [arithmetic.divide(op.name, x, y, signed=False).resize("i64") for x, y in halves]

    def wide() -> list[Reg]:
        if op.result.is_scalar and is_checked and op.name != "cdiv" and all(r.inside(0, 2**63 - 1) for r in ranges):
            return [_bit_by_bit(*pairs[0])[op.name == "mod"]]
        return [arithmetic.divide(op.name, x, y, any(each.low < 0 for each in ranges)) for x, y in pairs]

    if op.result.dtype.bits == 64 and all(each.inside(0, 2**small_bits - 1) for each in ranges):
        return narrow()
    if not (is_checked := op.result.dtype.bits == 64 and splat(op.operands[1]) is None):
        return wide()
    bits = functools.reduce(operator.or_, dict.fromkeys(itertools.chain(*pairs)))
    return code.choose((bits >> small_bits).equals(0), narrow, wide)


def small_digits(context: Context, number: Reg, radices: Sequence[Value]) -> list[Reg]:
    """Of a number below 2^31, in radices that the launcher knows, and from the leading one on, which has none."""
    found, number = [], number.resize("i32")
    for radix in reversed(radices):
        number, digit = _by_reciprocal(number, context.scalar(radix).resize("i32"), _passed_reciprocal(context, radix))
        found.append(digit)
    return [number, *reversed(found)]


def digits(context: Context, number: Reg, radices: Sequence[Value]) -> list[Reg]:
    """As `small_digits`, of any number and radices that are not negative."""

    def slowly() -> list[Reg]:
        found, rest = [], number
        for radix in reversed(radices):
            rest, digit = _bit_by_bit(rest, context.scalar(radix))
            found.append(digit)
        return [rest, *reversed(found)]

    if not all(map(context.ranges.is_uniform, radices)):
        return slowly()
    is_small = (functools.reduce(operator.or_, map(context.scalar, radices), number) >> 31).equals(0)
    quickly = functools.partial(small_digits, context, number, radices)
    return context.code.choose(is_small, lambda: [digit.resize("i64") for digit in quickly()], slowly)


def _reciprocal(context: Context, op: Op) -> Reg | None:
    """The launcher computes it for a divisor that it knows, if a thread divides by that more than once."""
    divisor = op.operands[1]
    repeats = op.result.is_tile or any(map(is_serial_loop, context.uses.ancestors(op)))
    if op.name == "cdiv" or divisor.dtype != dtypes.int64 or divisor.constant is not None or not repeats:
        return None
    return _passed_reciprocal(context, divisor) if divisor.is_scalar and context.ranges.is_uniform(divisor) else None


def _passed_reciprocal(context: Context, divisor: Value) -> Reg:
    one = constant_expression(1 << _RECIPROCAL_BITS)
    return context.parameter(ScalarParameter(combine("cdiv", one, context.ranges.expressions.of(divisor))))


def _by_reciprocal(x: Reg, y: Reg, reciprocal: Reg) -> tuple[Reg, Reg]:
    """The quotient and the remainder, which are 0 for a divisor of 0."""
    wide = x.resize("i64", signed=False)
    product = wide * (reciprocal >> 32) + (wide * (reciprocal & 0xFFFF_FFFF) >> 32)
    quotient = (product >> _RECIPROCAL_BITS - 32).resize("i32")
    return quotient, x.code.select(y.equals(0), 0, x - quotient * y)


def _bit_by_bit(x: Reg, y: Reg) -> tuple[Reg, Reg]:
    """The quotient and remainder of non-negative int64, or zeros if `y` is 0.

    It is slow, for a rare case, but ptxas's own subroutine needs more registers than a loader has.
    """
    code = x.code
    quotient, remainder, bit = Variable(code.integer(0, "i64")), Variable(x), Variable(code.integer(62))
    with code.repeat(lambda: bit.get() >= 0):
        shift = bit.get().resize("i64")
        goes = (remainder.get() >> shift >= y).resize("i64") << shift
        quotient.set(quotient.get() | goes)
        remainder.set(remainder.get() - goes * y)
        bit.set(bit.get() - 1)
    return code.select(y.equals(0), 0, quotient.get()), code.select(y.equals(0), 0, remainder.get())
