"""Rewrites that spend accuracy: by default only where the result cannot show it, and with `fast_math` everywhere.

    exp(x).to(bf16)          =>    exp(x, approx=true).to(bf16)
    tanh(dot(a, b) * c / d)  =>    tanh(dot(a, b) * (c / d))

The approximate `exp` is two instructions in place of eight. Its relative error is about `|x| * 2**-24`.
"""

from __future__ import annotations

from tiledsl.ir import dtypes
from tiledsl.ir.nodes import Op, Value, splat
from tiledsl.ir.table import MATHS
from tiledsl.passes.analysis.def_use import reachable
from tiledsl.passes.analysis.float_signs import is_at_most_zero
from tiledsl.passes.rewrite import Rewriter

BOUNDED = ("tanh", "sigmoid", "erf", "sin", "cos")
MODEST = 2.0**16
"""Factors within this of 1 can be merged without a new overflow or underflow that matters."""
_KEEP_RELATIVE_ERROR = ("mul", "div", "neg", "where", "reshape", "transpose", "slice", "broadcast", "concatenate")


def scaled(value: Value) -> tuple[Value, float] | None:
    """`value` as a tile times a constant."""
    if (op := value.made_by("mul", "div")) and value.dtype == dtypes.float32:
        for tile, other in [op.operands, op.operands[::-1]][: 1 + (op.name == "mul")]:
            if tile.type == value.type and 1 / MODEST <= abs(number := splat(other) or 0) <= MODEST:
                return tile, number if op.name == "mul" else 1 / number
    return None


def _merged(new: Rewriter, op: Op) -> tuple[Value, float] | None:
    """A chain of constant factors as one, if that saves a step or a division."""
    base, factor, steps = op.result, 1.0, 0
    while (found := scaled(base)) and 1 / MODEST <= abs(factor * found[1]) <= MODEST:
        base, factor, steps = found[0], factor * found[1], steps + 1
    return (base, factor) if steps > (op.name == "mul") else None


def merge_factors(new: Rewriter, op: Op) -> Value | None:
    """Only where the last bits are unspecified anyway: after a maths function, or between a dot and one."""
    if not (found := _merged(new, op)):
        return None
    is_argument = found[0].made_by("dot") and all(user.name in MATHS for user in new.uses.users[op.result])
    return merge_any_factors(new, op) if is_argument or (found[0].made_by(*BOUNDED) and op.name == "mul") else None


def merge_any_factors(new: Rewriter, op: Op) -> Value | None:
    found = _merged(new, op)
    return found and new.builder.emit("mul", new.get(found[0]), new.builder.constant(found[1], dtypes.float32))


def approximate(new: Rewriter, op: Op) -> Value | None:
    if op.result.dtype != dtypes.float32 or op.attrs["approx"]:
        return None
    return new.builder.emit(op.name, *map(new.get, op.operands), approx=True)


def cheap_exp(new: Rewriter, op: Op) -> Value | None:
    return approximate(new, op) if _hides_error(new, op.result, is_at_most_zero(op.operands[0])) else None


def cheap_sigmoid(new: Rewriter, op: Op) -> Value | None:
    """`approx=true` would use `tanh`, whose error is absolute, and so large in the lower tail."""
    if op.result.dtype != dtypes.float32 or op.attrs["approx"] or not _hides_error(new, op.result, False):
        return None
    emit, one = new.builder.emit, new.builder.constant(1, dtypes.float32)
    power = emit("exp", emit("neg", new.get(op.operands[0])), approx=True)
    return emit("div", one, emit("add", one, power), approx=True)


def _hides_error(new: Rewriter, value: Value, are_weights: bool) -> bool:
    """Whether every use rounds it to 16 bits or fewer, or else sums it as softmax weights.

    The weights with a large error are the small ones, so their sum is off by less than another order would make it.
    Adding 1 cancels only where the exponent is near 0, where the error is small too.
    """

    def passes_on(user: Op) -> bool:
        is_shift = user.name in ("add", "sub") and any(splat(each) in (1, -1) for each in user.operands)
        return is_shift or user.name in _KEEP_RELATIVE_ERROR

    def ends(user: Op) -> bool:
        if user.name == "cast":
            return user.result.dtype.is_float and user.result.dtype.bits <= 16
        return are_weights and user.name == "reduce" and user.attrs["kind"] == "add"

    users = new.uses.users
    results = reachable([value], lambda each: [user.result for user in users[each] if passes_on(user)])
    return all(passes_on(user) or ends(user) for each in results for user in users[each])
