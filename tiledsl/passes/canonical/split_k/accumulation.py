"""The loops that split-K applies to, whose iterations do nothing but accumulate, and each part's share of one."""

from __future__ import annotations

from collections.abc import Sequence

from tiledsl.ir.builder import Builder
from tiledsl.ir.launch import written_arrays
from tiledsl.ir.nodes import KernelIR, Op, Value, carried_args, root_array, splat
from tiledsl.ir.table import has_effect, is_serial_loop
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.references import access_target

_KINDS = {"dot": "add", "add": "add", "minimum": "minimum", "maximum": "maximum"}


def accumulating_loop(kernel: KernelIR) -> tuple[Op, list[str]] | None:
    """The grid's only loop, if it only accumulates. With a second loop, every block would repeat all of that one."""
    ops = [op for grid in kernel.body.ops if grid.name == "grid" for op in grid.regions[0].ops]
    loops = [op for op in ops if any(is_serial_loop(inner) for inner in op.walk())]
    kinds = _accumulations(loops[0], kernel, Uses(kernel)) if len(loops) == 1 else None
    return (loops[0], kinds) if kinds else None


def _accumulations(loop: Op, kernel: KernelIR, uses: Uses) -> list[str] | None:
    """How each value that a loop carries is combined, if its iterations are otherwise independent."""
    written = written_arrays(kernel)
    if loop.name != "for" or (loop.operands[2].constant or 0) < 1 or not loop.results:
        return None
    if any(has_effect(op) or ((ref := access_target(op)) and root_array(ref) in written) for op in loop.walk()):
        return None
    (body,) = loop.regions
    kinds = [_kind(arg, last, loop, uses) for arg, last in zip(carried_args(loop, body), body.yields, strict=True)]
    return [kind for kind in kinds if kind] if all(kinds) else None


def _kind(value: Value, last: Value, loop: Op, uses: Uses) -> str | None:
    """Nothing but the next step of its chain may see an accumulator, since each block has only a part of it."""
    kinds: set[str] = set()
    if not value.is_tile or value.dtype.bits < 32:
        return None
    while len(users := uses.users[value]) == 1:
        (user,) = users
        if user is loop:
            return kinds.pop() if value is last and len(kinds) == 1 else None
        accumulates = user.name in _KINDS and (user.name != "dot" or user.operands[2:3] == [value])
        if not accumulates or uses.parent[user] is not loop or user.result.type != value.type:
            return None
        kinds.add(_KINDS[user.name])
        value = user.result
    return None


def own_range(builder: Builder, bounds: Sequence[Value], part: Value, parts: int) -> list[Value]:
    """The start, stop and step of one of `parts` consecutive parts of a loop."""
    emit, (start, stop, step) = builder.emit, bounds
    length = emit("maximum", emit("sub", emit("maximum", stop, start), start), builder.constant(0, start.dtype))
    each = emit("mul", emit("cdiv", length, emit("mul", step, builder.constant(parts, step.dtype))), step)
    first = emit("add", start, emit("mul", each, part))
    return [first, emit("minimum", stop, emit("add", first, each)), step]


def counted_once(builder: Builder, initial: Value, kind: str, part: Value) -> Value:
    """Only the first part starts from a sum's initial value."""
    if kind != "add" or splat(initial) == 0:
        return initial
    is_first = builder.emit("eq", part, builder.constant(0))
    return builder.emit("where", is_first, initial, builder.constant(0, initial.dtype))
