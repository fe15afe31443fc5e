"""Algebraic rewrites that need a value's uses or its range, and that save instructions on every element.

acc + dot(a, b)              =>    dot(a, b, acc)
(x / y[:, None]).to(bf16)    =>    (x * (1 / y)[:, None]).to(bf16)
"""

from __future__ import annotations

import math

from tiledsl.ir import dtypes
from tiledsl.ir.nodes import Op, Value, splat
from tiledsl.passes.canonical.canonicalize import is_zero
from tiledsl.passes.rewrite import Rewriter

RECIPROCAL_REUSE = 4
"""A divisor is inverted when each of its elements divides at least this many."""
_LEAST_NORMAL = 2.0**-126
_WHOLE_NUMBERS = {dtypes.float16: 2**11, dtypes.bfloat16: 2**8}
"""Up to here, the dtype holds every integer."""


def accumulate(new: Rewriter, op: Op) -> Value | None:
    """`acc + a @ b` accumulates into `acc`."""
    for acc, addend in op.operands, op.operands[::-1]:
        dot = new.get(addend).made_by("dot")
        alone = len(new.uses.users[addend]) == 1 and new.uses.block.get(addend) is new.uses.block[op]
        if dot and len(dot.operands) == 2 and alone and acc.type == addend.type:
            new.builder.location = dot.location
            return new.builder.op("dot", [*dot.operands, new.get(acc)], dot.attrs).result
    return None


def from_zero(new: Rewriter, op: Op) -> Value | None:
    if len(op.operands) == 3 and is_zero(op.operands[2]):
        return new.builder.op("dot", [new.get(value) for value in op.operands[:2]], op.attrs).result
    return None


def reciprocal(new: Rewriter, op: Op) -> Value | None:
    """`x * (1 / y)` may be off in its last bits, so it serves only a quotient that is rounded to 16 or fewer."""
    (x, y), emit, constant = map(new.get, op.operands), new.builder.emit, new.builder.constant
    repeats = math.prod(op.result.shape) // math.prod(y.shape)
    is_shared = y.dtype == dtypes.float32 and repeats >= RECIPROCAL_REUSE and not op.attrs["approx"]
    if not is_shared or not _is_only_narrowed(new, op.result):
        return None
    one = constant(1.0, y.dtype)
    if (number := splat(y)) is None or abs(number) < _LEAST_NORMAL:
        # The reciprocal of a subnormal overflows, so both operands are first scaled up.
        is_tiny = emit("lt", emit("abs", y), constant(_LEAST_NORMAL, y.dtype))
        scale = emit("where", is_tiny, constant(2.0**24, y.dtype), one)
        x, y = emit("mul", x, scale, skip_ones=x.shape == op.result.shape), emit("mul", y, scale)
    return emit("mul", x, emit("div", one, y))


def _is_only_narrowed(new: Rewriter, value: Value) -> bool:
    return all(
        _is_only_narrowed(new, user.result)
        if user.name in ("reshape", "transpose", "slice", "where")
        else user.name == "cast" and user.result.dtype.is_float and user.result.dtype.bits <= 16
        for user in new.uses.users[value]
    )


def narrow_arithmetic(new: Rewriter, op: Op) -> Value | None:
    """A 16-bit float and a wide integer are promoted to float32. For a small integer, 16 bits give the same."""
    inner, dtype = op.operands[0].made_by("add", "sub", "mul"), op.result.dtype
    if not inner or inner.result.dtype != dtypes.float32 or dtype not in _WHOLE_NUMBERS or op.attrs["saturate"]:
        return None
    narrow = [_narrowed(new, operand, dtype) for operand in inner.operands]
    return new.builder.emit(inner.name, narrow[0], narrow[1]) if narrow[0] and narrow[1] else None


def _narrowed(new: Rewriter, value: Value, dtype: dtypes.DType) -> Value | None:
    """A float32 value as `dtype`, if it was converted from something that `dtype` holds exactly."""
    if reshape := value.made_by("reshape"):
        inner = _narrowed(new, reshape.operands[0], dtype)
        return inner and new.builder.emit("reshape", inner, shape=value.shape)
    if not (cast := value.made_by("cast")) or cast.attrs["saturate"]:
        return None
    source, most = cast.operands[0], _WHOLE_NUMBERS[dtype]
    exact = source.dtype == dtype or (not source.dtype.is_float and new.ranges.of(source).inside(-most, most))
    return new.builder.emit("cast", new.get(source), dtype=dtype) if exact else None


def loosen_span(new: Rewriter, op: Op) -> Value | None:
    """In `tiles(min(a, b), size)`, an `a` that is a multiple of the size ends the loop but never cuts a span."""
    start, size = op.operands[0], op.attrs["size"]
    loop = new.uses.owner[new.uses.block[start]] if start.op is None and start in new.uses.block else None
    if not loop or loop.name != "for" or start is not loop.regions[0].args[0] or not new.ranges.divides(size, start):
        return None
    if op.operands[1:] != loop.operands[1:2] or new.ranges.of(loop.operands[2]).low < 0:
        return None
    stops = [stop for stop in _least_of(loop.operands[1]) if not new.ranges.divides(size, stop)]
    if len(stops) > 1:
        return None
    return new.builder.emit("span", new.get(start), *map(new.get, stops), size=size)


def _least_of(value: Value) -> list[Value]:
    op = value.made_by("minimum")
    return [arm for operand in op.operands for arm in _least_of(operand)] if op else [value]
