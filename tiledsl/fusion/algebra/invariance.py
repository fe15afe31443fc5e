"""A max that no result depends on, as in a softmax written out in full, needs no gradient.

Moving the max by `d` leaves each value unchanged, shifts it by `k * d`, or scales it by `exp(k * d)`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tiledsl.fusion.graph.nodes import Expr, Tensor, ref, tensor, upstream, walk
from tiledsl.fusion.graph.reductions import DETACHED, EXTREMES, SUMS
from tiledsl.fusion.graph.rewriting import Notes, transformed


class _Response(NamedTuple):
    is_scaled: bool
    rate: float
    axes: tuple[Expr, ...]
    """The indices of the max that it responds to."""


_UNKNOWN = _Response(False, float("nan"), ())


def _combined(x: Expr, responses: list[_Response | None]) -> _Response | None:
    first = next(each for each in responses if each)
    if any(
        each and (each is _UNKNOWN or (each.is_scaled, each.axes) != (first.is_scaled, first.axes))
        for each in responses
    ):
        return _UNKNOWN
    rates = [each.rate if each else 0.0 for each in responses]
    rate, is_scaled = None, first.is_scaled
    if x.op == "cast" and x.dtype.is_float:
        rate = rates[0]
    elif x.op == ("log" if is_scaled else "exp"):
        rate, is_scaled = rates[0], not is_scaled
    elif x.op in (("mul", "product", "div") if is_scaled else ("add", "sub")):
        rate = rates[0] - rates[1] if x.op in ("div", "sub") else rates[0] + rates[1]
    elif x.op == "neg":
        rate = rates[0] if is_scaled else -rates[0]
    elif x.op == "where" and not rates[0]:
        arms = {rate for rate, arm in zip(rates[1:], x.args[1:], strict=True) if not (is_scaled and arm.number == 0)}
        rate = arms.pop() if len(arms) == 1 else None
    return _UNKNOWN if rate is None else _Response(is_scaled, rate, first.axes) if rate else None


def _is_invariant(results: Sequence[Tensor], extreme: Tensor) -> bool:
    moved = {extreme: _Response(False, 1.0, extreme.axes)}
    for each in upstream(results):
        found: dict[Expr, _Response | None] = {}
        for x in walk(each.body) if each is not extreme else ():
            operands = [found[arg] for arg in x.args]
            if x.op == "ref" and (own := moved.get(x.attr)):
                names = dict(zip(x.attr.axes, x.args, strict=True))
                is_plain = own is not _UNKNOWN and all(arg.op == "axis" for arg in x.args)
                found[x] = own._replace(axes=tuple(names[at] for at in own.axes)) if is_plain else _UNKNOWN
            else:
                found[x] = _combined(x, operands) if any(operands) else None
        if response := found.get(each.body):
            passes = each.kind == "map" or each.kind in (SUMS if response.is_scaled else EXTREMES)
            moved[each] = response if passes and all(at in each.axes for at in response.axes) else _UNKNOWN
    return not any(each in moved for each in results)


def detach_idle_extremes(results: Sequence[Tensor], notes: Notes) -> list[Tensor]:
    idle = [x for x in upstream(results) if x.kind in EXTREMES and not x.attr and _is_invariant(results, x)]

    def flagged(old: Tensor, body: Expr) -> Expr | None:
        if old not in idle:
            return None
        notes.note(old, f"no result depends on this {old.kind}, so it needs no gradient")
        return ref(tensor(old.kind, old.axes, old.over, body, old.dtype, DETACHED), old.axes)

    done = transformed(results, notes, on_tensor=flagged)
    return [done[each].attr for each in results]
