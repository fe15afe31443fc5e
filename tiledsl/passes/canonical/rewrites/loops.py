"""Rewrites of loops and branches.

Only the dots that stand directly in a counted loop are software-pipelined, and the tensor cores drain after each loop.

    for r in range(3):                          for t in range(3 * n):                  # coalescing
        for c in range(n):             =>           r, c = t // n, t % n
            acc += x[r, c] @ w[r, c]                acc += x[r, c] @ w[r, c]

    for n in ...:                               if flag:                                # unswitching
        if flag: acc += a @ b          =>           for n in ...: acc += a @ b

    for n in range(stop):                       for n in range(min(stop, last)):        # a branch on the index
        if n < last: acc += a @ b      =>           acc += a @ b

    while k < K:                                for k in range(k, K, 64):
        acc += a @ b; k += 64          =>           acc += a @ b

A short loop is unrolled if its index picks from a tile, which then needs no pass through shared memory.
"""

from __future__ import annotations

from collections.abc import Sequence

from tiledsl.ir.control_flow import controls
from tiledsl.ir.dtypes import int64
from tiledsl.ir.nodes import Block, Op, Value, carried, carried_args, root_array
from tiledsl.ir.table import Effect, effect_of, is_loop, is_mma
from tiledsl.ir.types import INDEX
from tiledsl.passes.analysis.liveness import is_pure
from tiledsl.passes.analysis.ranges import FAR, MAX_TRIP_COUNT, OPPOSITE, Affine
from tiledsl.passes.analysis.rematerialization import rematerializable
from tiledsl.passes.rewrite import Rewriter, like

_MOST_UNROLLED = 1200
"""Operations."""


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


def _is_invariant(new: Rewriter, value: Value, loop: Op) -> bool:
    sources = new.uses.sources([value], stop=lambda each: not each.op or not new.uses.within(each, loop))
    return all(each.op and each.is_scalar and is_pure(each.op) for each in sources if new.uses.within(each, loop))


def _hoisted(new: Rewriter, value: Value, loop: Op) -> Value:
    """An invariant scalar, computed before the loop."""
    sources = new.uses.sources([value], stop=lambda each: not each.op)
    for op in (op for region in loop.regions for op in region.ops if sources.intersection(op.results)):
        new.copy(op)
    return new.get(value)


def _only_branch(loop: Op) -> Op | None:
    """The branch that holds all of a loop's dots."""
    holders = [op for op in loop.regions[0].ops if any(map(is_mma, op.walk()))]
    is_flat = len(holders) == 1 and not any(map(is_loop, holders[0].walk()))
    return holders[0] if is_flat and holders[0].name == "if" else None


def _with_arm(new: Rewriter, loop: Op, branch: Op, arm: int, bounds: Sequence[Value]) -> list[Value]:
    """A copy of the loop in which the branch is decided."""
    (body,), place = loop.regions, loop.regions[0].ops.index(branch)
    with new.new_region(body.args) as region:
        new.inline(Block(ops=body.ops[:place]))
        new.bind(branch.results, new.inline(branch.regions[arm]))
        region.yields = new.inline(Block(ops=body.ops[place + 1 :], yields=body.yields))
    return new.copy(loop, [*bounds, *map(new.get, carried(loop))], [region]).results


def unswitch(new: Rewriter, loop: Op) -> list[Value] | None:
    if not (branch := _only_branch(loop)) or not _is_invariant(new, branch.operands[0], loop):
        return None
    condition, arms = _hoisted(new, branch.operands[0], loop), [Block(), Block()]
    for number, arm in enumerate(arms):
        with new.builder.inside(arm):
            arm.yields = _with_arm(new, loop, branch, number, list(map(new.get, loop.operands[:3])))
    return new.builder.op("if", [condition], regions=arms).results


def narrow_bounds(new: Rewriter, loop: Op) -> list[Value] | None:
    """Iterations that only skip their work are dropped, if the index alone tells which they are."""
    (body,), emit, constant = loop.regions, new.builder.emit, new.builder.constant
    if not (branch := _only_branch(loop)) or (step := loop.operands[2].constant or 0) <= 0:
        return None
    idle = int(any(map(is_mma, branch.regions[0].walk())))
    skipped = dict(zip(branch.results, branch.regions[idle].yields, strict=True))
    others = [op for op in body.ops if op is not branch] + branch.regions[idle].ops
    if [skipped.get(value, value) for value in body.yields] != body.args[1:] or any(
        effect_of(op) is Effect.WRITES for op in others
    ):
        return None
    if any(map(is_mma, branch.regions[idle].walk())) or not (
        limits := _limits(new, branch.operands[0], bool(idle), loop)
    ):
        return None
    start, stop = map(new.get, loop.operands[:2])
    for factor, form in limits:
        room = constant(-form.constant)
        for value, times in form.terms.items():
            room = emit(
                "sub", room, emit("mul", emit("cast", _hoisted(new, value, loop), dtype=int64), constant(times))
            )
        if factor > 0:
            stop = emit("minimum", stop, emit("add", emit("floordiv", room, constant(factor)), constant(1)))
        else:
            late = emit("maximum", emit("sub", emit("cdiv", room, constant(factor)), start), constant(0))
            start = emit("add", start, emit("mul", emit("cdiv", late, constant(step)), constant(step)))
    return _with_arm(new, loop, branch, 1 - idle, [start, stop, constant(step)])


def _limits(new: Rewriter, condition: Value, wanted: bool, loop: Op) -> list[tuple[int, Affine]] | None:
    """The condition has the value `wanted` just where every `factor * index + form` is at most 0."""
    index, op = loop.regions[0].args[0], condition.op
    if op and op.name in ("not", "and" if wanted else "or"):
        parts = [_limits(new, operand, wanted != (op.name == "not"), loop) for operand in op.operands]
        return None if None in parts else [limit for part in parts for limit in part or ()]
    form = new.ranges.difference(op) if op and op.name in OPPOSITE and op.operands[0].dtype.is_integer else None
    if (
        not op
        or not form
        or not all(new.ranges.of(value).inside(-FAR // 4, FAR // 4) for value in (*form.terms, loop.operands[0]))
    ):
        return None
    name = op.name if wanted else OPPOSITE[op.name]
    form = form * (-1 if name in ("gt", "ge") else 1) + Affine(int(name in ("lt", "gt")))
    terms = {value: times for value, times in form.terms.items() if value is not index}
    is_bound = index in form.terms and all(_is_invariant(new, value, loop) for value in terms)
    return [(form.terms[index], Affine(form.constant, terms))] if is_bound else None


def _less_than(condition: Value) -> list[Value]:
    comparison = condition.made_by("lt", "gt")
    return comparison.operands[:: 1 if comparison.name == "lt" else -1] if comparison else []


def count_while(new: Rewriter, loop: Op) -> list[Value] | None:
    """Tracing carries the condition as a flag. The counter is still carried too, for its last value."""
    test, body = loop.regions
    if test.ops or test.yields[0] not in test.args:
        return None
    flag = test.args.index(test.yields[0])
    first, later = _less_than(loop.operands[flag]), _less_than(body.yields[flag])
    if not first or not later or later[0] not in body.yields or later[0].type != INDEX:
        return None
    (counter, stop), number = later, body.yields.index(later[0])
    pairs = zip(first, (loop.operands[number], stop), strict=True)
    if not all(x is y or (x.constant is not None and x.constant == y.constant) for x, y in pairs) or not _is_invariant(
        new, stop, loop
    ):
        return None
    update = counter.made_by("add")
    steps = [each.constant or 0 for each in update.operands if each is not body.args[number]] if update else []
    if len(steps) != 1 or not 0 < steps[0] < FAR or not new.ranges.of(stop).inside(-FAR, FAR):
        return None
    bounds = [new.get(loop.operands[number]), _hoisted(new, stop, loop), new.builder.constant(steps[0])]
    with new.builder.inside(Block([like(counter), *map(like, body.args)])) as region:
        new.bind(body.args, region.args[1:])
        new.values[body.args[number]] = region.args[0]
        region.yields = new.inline(body)
    new.builder.location = loop.location
    return new.builder.op("for", [*bounds, *map(new.get, loop.operands)], regions=[region]).results


def unroll(new: Rewriter, loop: Op) -> list[Value] | None:
    (body,), bounds = loop.regions, [each.constant for each in loop.operands[:3]]
    ops, indices = (
        list(body.walk()),
        range(*(int(each or 0) for each in bounds)) if None not in bounds and bounds[2] else (),
    )
    picks = (op.operands[1] for op in ops if op.name == "take")
    by_index = (new.uses.sources([pick], stop=lambda each: not each.op) for pick in picks)
    is_static = any(
        body.args[0] in each
        and all(v is body.args[0] or (v.op and is_pure(v.op) and v.op.name != "iota") for v in each)
        for each in by_index
    )
    if not is_static or not 0 < len(indices[:_MOST_UNROLLED]) * len(ops) <= _MOST_UNROLLED or any(map(is_mma, ops)):
        return None
    values = list(map(new.get, carried(loop)))
    for index in indices:
        new.bind(body.args, [new.builder.constant(index), *values])
        values = new.inline(body)
    return values
