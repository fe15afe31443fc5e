"""Which floats are provably at most zero, as the exponents `x - max(x, ...)` are. NaN aside."""

from __future__ import annotations

from tiledsl.ir.nodes import Value, splat
from tiledsl.passes.analysis.def_use import reachable


def is_at_most_zero(value: Value) -> bool:
    """Whether it is `x - m`, where `m` is at least a maximum of `x`."""
    difference = value.made_by("sub")
    return difference is not None and _is_ordered(*difference.operands)


def is_scaled_at_most_zero(value: Value) -> bool:
    """As `is_at_most_zero`, but a positive factor may apply to the difference, or to both of its sides."""
    if (scaled := _scaled(value)) or not (difference := value.made_by("sub")):
        return scaled is not None and is_scaled_at_most_zero(scaled[0])
    low, high = map(_scaled, difference.operands)
    return is_at_most_zero(value) or bool(low and high and low[1] is high[1] and _is_ordered(low[0], high[0]))


def _scaled(value: Value) -> tuple[Value, Value] | None:
    """A value and the positive factor that multiplies it."""
    op = value.made_by("mul", "fma")
    if not op or any(splat(each) != 0 for each in op.operands[2:]):
        return None
    x, y = op.operands[:2]
    return (x, y) if _is_positive(y) else (y, x) if _is_positive(x) else None


def _is_positive(value: Value) -> bool:
    choice = value.made_by("where")
    return all(map(_is_positive, choice.operands[1:])) if choice else (splat(value) or 0) > 0


def _is_ordered(low: Value, high: Value) -> bool:
    return low in reachable([high], _lesser)


def _lesser(value: Value) -> list[Value]:
    """Values that it is no less than."""
    if (choice := value.made_by("where")) and (test := choice.operands[0].made_by("gt", "ge")):
        if test.operands == choice.operands[1:]:
            return test.operands
        (greater, kept), margin = choice.operands[1:], test.operands[0].made_by("sub")
        is_lazy = margin and margin.operands[0] is greater and _is_positive(margin.operands[1])
        return [kept] if is_lazy and test.operands[1] is kept else []
    op = value.made_by("maximum", "reshape", "broadcast", "reduce")
    return op.operands if op and op.attrs.get("kind", "maximum") == "maximum" else []
