"""Recognise the loops that split-K applies to: those whose iterations do nothing but accumulate."""

from __future__ import annotations

from tiledsl.ir.launch import written_arrays
from tiledsl.ir.nodes import KernelIR, Op, Value, carried_args, root_array
from tiledsl.ir.table import has_effect
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.references import access_target

_KINDS = {"dot": "add", "add": "add", "minimum": "minimum", "maximum": "maximum"}


def accumulations(loop: Op, kernel: KernelIR, uses: Uses) -> list[str] | None:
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
        accumulates = user.name in _KINDS and (user.name != "dot" or user.operands[2:] == [value])
        if not accumulates or uses.parent[user] is not loop or user.result.type != value.type:
            return None
        kinds.add(_KINDS[user.name])
        value = user.result
    return None
