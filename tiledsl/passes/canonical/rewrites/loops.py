"""Rewrites that bring dots into the one shape that is software-pipelined: directly in the body of a counted loop.

Loop coalescing. The tensor cores would otherwise drain after each inner loop, as at every tap of a convolution:

    for r in range(3):                          for t in range(3 * n):
        for c in range(n):             =>           r, c = t // n, t % n
            acc += x[r, c] @ w[r, c]                acc += x[r, c] @ w[r, c]
"""

from __future__ import annotations

from tiledsl.ir.control_flow import controls
from tiledsl.ir.nodes import Op, Value, carried, carried_args, root_array
from tiledsl.ir.table import Effect, effect_of, is_loop, is_mma
from tiledsl.passes.analysis.liveness import is_pure
from tiledsl.passes.analysis.ranges import MAX_TRIP_COUNT
from tiledsl.passes.analysis.rematerialization import rematerializable
from tiledsl.passes.rewrite import Rewriter


def _most_trips(new: Rewriter, loop: Op) -> int | None:
    start, stop, step = loop.operands[:3]
    return (new.ranges.of(stop) + -new.ranges.of(start)).high if (step.constant or 0) > 0 else None


def _trip_count(new: Rewriter, loop: Op) -> Value:
    emit, (start, stop, step) = new.builder.emit, map(new.get, loop.operands[:3])
    return emit("cdiv", emit("maximum", emit("sub", stop, start), new.builder.constant(0)), step)


def coalesce(new: Rewriter, outer: Op) -> list[Value] | None:
    (body,), emit = outer.regions, new.builder.emit
    if not body.ops or (inner := body.ops[-1]).name != "for" or not _is_perfect_nest(new, outer, inner):
        return None
    if any(not 0 < (_most_trips(new, loop) or 0) <= MAX_TRIP_COUNT for loop in (outer, inner)):
        return None
    bounds = new.uses.sources(controls(inner), stop=lambda value: not value.op)
    for op in (op for op in body.ops if bounds.intersection(op.results)):
        new.copy(op)
    count = _trip_count(new, inner)
    total, numbers = emit("mul", _trip_count(new, outer), count), map(new.builder.constant, (0, 1))
    with new.new_region(body.args) as region:
        step, initial = region.args[0], region.args[1:]
        for loop, name in (outer, "floordiv"), (inner, "mod"):
            index = emit("mul", emit(name, step, count), new.get(loop.operands[2]))
            new.substitute(loop.regions[0].args[0], emit("add", new.get(loop.operands[0]), index))
        step.name = None
        new.bind(carried_args(inner, inner.regions[0]), initial)
        for op in (op for op in body.ops[:-1] if bounds.isdisjoint(op.results)):
            new.copy(op)
        region.yields = new.inline(inner.regions[0])
    return new.copy(outer, [next(numbers), total, next(numbers), *map(new.get, carried(outer))], [region]).results


def _is_perfect_nest(new: Rewriter, outer: Op, inner: Op) -> bool:
    """Whether the outer loop only passes its values through the inner one, after work that is cheap to repeat.

    A mask that moves with the inner loop keeps it apart, since `split_masked_loops` needs that index.
    """
    (body,), ops, uses = outer.regions, list(inner.regions[0].walk()), new.uses
    passes_on = carried(inner) == body.args[1:] and body.yields == inner.results
    if not passes_on or not any(map(is_mma, ops)) or any(map(is_loop, ops)) or effect_of(outer) is Effect.WRITES:
        return False
    if any(uses.users[arg] != [inner] for arg in body.args[1:]):
        return False
    if not uses.sources(controls(inner), stop=lambda value: not value.op).isdisjoint(body.args):
        return False
    masks = [op.operands[0] for op in ops if op.name == "where" and len(op.operands[0].shape) > 1]
    if inner.regions[0].args[0] in uses.sources(masks, stop=lambda value: not value.op):
        return False
    cheap = rematerializable(new.kernel.body)
    return all(
        (is_pure(op) or (op.name == "load" and root_array(op.operands[0]) not in new.written))
        and (not op.result.is_tile or op.result in cheap or (not op.result.dtype.is_float and op.name != "load"))
        for op in body.ops[:-1]
    )
