"""Rewrites of what a loop accumulates.

Only `acc + a @ b` accumulates in place. Any other use of a dot needs a second accumulator and a wait in each iteration.

    for k: acc -= a @ b                 =>    for k: negated += a @ b;  acc = 0 - negated
    for k: acc += s * (a @ b)           =>    for k: left += s * (a @ b[:, :128]); right += s * (a @ b[:, 128:])
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tiledsl.ir import dtypes
from tiledsl.ir.nodes import Op, Value, carried, splat, tile_bytes
from tiledsl.passes.canonical.rewrites.slices import Box, Slicer, shape_of
from tiledsl.passes.rewrite import Rewriter, like

_WIDE_BYTES = 128 << 10
"""An SM's registers hold one accumulator of this size, and half of another."""


def _carrying(
    new: Rewriter, loop: Op, initial: Sequence[Value], step: Callable[[list[Value]], list[Value]]
) -> tuple[list[Value], list[Value]]:
    """Copy a loop with more values to carry, which `step` updates. Gives the old results and the new ones."""
    (body,), args = loop.regions, list(map(like, initial))
    with new.new_region(body.args, args) as region:
        region.yields = new.inline(body)
        region.yields += step(args)
    results = new.copy(loop, [*map(new.get, loop.operands), *initial], [region]).results
    return results[: len(loop.results)], results[len(loop.results) :]


def _only_user(new: Rewriter, value: Value) -> Op | None:
    users = new.uses.users[value]
    return users[0] if len(users) == 1 else None


def _scaled_dot(new: Rewriter, value: Value) -> tuple[float, Op] | None:
    """`value` as a constant times a dot that nothing else uses."""
    if not _only_user(new, value) or not (op := value.op):
        return None
    if op.name == "dot":
        return (1.0, op) if len(op.operands) == 2 else None
    if op.name == "neg":
        return (found := _scaled_dot(new, op.operands[0])) and (-found[0], found[1])
    for tile, other in (op.operands, op.operands[::-1]) if op.name == "mul" else ():
        if (factor := splat(other)) and (found := _scaled_dot(new, tile)) and abs(found[0]) == 1:
            return factor * found[0], found[1]
    return None


def _terms(new: Rewriter, loop: Op, value: Value, last: Value) -> list[tuple[float, Op]]:
    """The scaled dots that an iteration adds to a carried value, or none if it does anything else with it."""
    terms = []
    while (user := _only_user(new, value)) and user is not loop:
        is_first = user.operands[:1] == [value]
        if not (user.name == "add" or (user.name == "sub" and is_first)):
            return []
        term = _scaled_dot(new, user.operands[is_first])
        if not term or term[1].result.type != value.type or new.uses.parent[term[1]] is not loop:
            return []
        terms.append((term[0] if user.name == "add" else -term[0], term[1]))
        value = user.result
    return terms if user and value is last else []


def factor_out(new: Rewriter, loop: Op, may_overflow: bool = False) -> list[Value] | None:
    """A factor below 1 may be all that keeps the sum finite, so it moves only for narrow operands."""
    (body,), emit = loop.regions, new.builder.emit
    for number, (first, arg, last) in enumerate(zip(carried(loop), body.args[1:], body.yields, strict=True)):
        terms = _terms(new, loop, arg, last) if arg.is_tile and arg.dtype.is_float else []
        if len(factors := {factor for factor, _ in terms}) != 1 or (factor := factors.pop()) == 1:
            continue
        is_bounded = all(dot.operands[0].dtype == dtypes.float16 or dot.operands[0].dtype.is_fp8 for _, dot in terms)
        is_safe = abs(factor) >= 1 or is_bounded or may_overflow
        if factor != -1 and not (splat(first) == 0 and math.isfinite(factor) and is_safe):
            continue

        def step(args: list[Value], terms: list[tuple[float, Op]] = terms) -> list[Value]:
            for _, dot in terms:
                new.builder.location = dot.location
                args = [emit("add", args[0], new.get(dot.result))]
            return args

        # Unlike a negation, a subtraction from zero gives no -0.0 where the sum cancels.
        zero = new.builder.constant(0, arg.dtype)
        initial = new.get(first) if splat(first) == 0 else emit("sub", zero, new.get(first))
        results, (total,) = _carrying(new, loop, [initial], step)
        if abs(factor) != 1:
            total = emit("mul", total, new.builder.constant(abs(factor), arg.dtype))
        results[number] = total if factor > 0 else emit("sub", zero, total)
        return results
    return None


def halve(new: Rewriter, loop: Op) -> list[Value] | None:
    """A wide accumulator is updated in halves, so that a dot which cannot accumulate in place fits beside it."""
    (body,), emit = loop.regions, new.builder.emit
    for number, (first, arg, last) in enumerate(zip(carried(loop), body.args[1:], body.yields, strict=True)):
        if not arg.is_tile or len(arg.shape) != 2 or tile_bytes(arg) < _WIDE_BYTES or (start := splat(first)) is None:
            continue
        sources = new.uses.sources([last], stop=lambda value: not value.op)
        dots = [op for op in body.ops if op.name == "dot" and op.result in sources and op.result.type == arg.type]
        if all(len(dot.operands) == 3 or [op.name for op in new.uses.users[dot.result]] == ["add"] for dot in dots):
            continue
        axis, whole = int(arg.shape[1] >= arg.shape[0]), tuple(map(range, arg.shape))
        size = arg.shape[axis] // 2
        boxes: list[Box] = [(*whole[:axis], range(at, at + size), *whole[axis + 1 :]) for at in (0, size)]
        slicer = Slicer(new, [loop], [arg])
        if arg.shape[axis] % 128 or body.yields.count(last) > 1 or arg in body.yields or not slicer.can(last, boxes):
            continue

        def step(
            args: list[Value], slicer: Slicer = slicer, boxes: list[Box] = boxes, arg: Value = arg, last: Value = last
        ) -> list[Value]:
            slicer.parts.update({(arg, box): half for box, half in zip(boxes, args, strict=True)})
            return [slicer.part(last, box) for box in boxes]

        half = emit("broadcast", new.builder.constant(start, arg.dtype), shape=shape_of(boxes[0]))
        results, halves = _carrying(new, loop, [half, half], step)
        results[number] = emit("concatenate", *halves, axis=axis)
        return results
    return None
