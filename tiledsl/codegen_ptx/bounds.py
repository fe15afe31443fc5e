"""The predicates of a tile's accesses, with about one comparison for each.

A thread has only seven predicate registers, so ptxas evaluates a conjunction again for every access that it guards.
What several accesses have in common is therefore folded into the limit that each is compared with:

    valid & (row < rows) & (offset < room)       =>       offset < (valid & (row < rows) ? room : 0)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tiledsl.codegen_ptx.emitter import Reg


@dataclass(frozen=True)
class Bound:
    """On one axis: each access's position must be below `limit`, and its flag in `others` must hold."""

    positions: Sequence[Reg | int]
    """Constants are signed, and registers unsigned."""
    limit: Reg
    others: Sequence[Reg] = ()
    is_static: bool = False
    """The axis has a constant size. LLVM then proves most of the comparisons, unless something is folded into them."""


def predicates(common: Reg, bounds: Sequence[Bound], count: int) -> list[Reg]:
    code, flags = common.code, [common] * count
    for bound in sorted(bounds, key=lambda bound: len(set(bound.positions))):
        is_shared = not bound.is_static and 2 * len(set(flags)) <= len(set(zip(flags, bound.positions, strict=True)))
        for n, (flag, position) in enumerate(zip(flags, bound.positions, strict=True)):
            limit, is_constant = bound.limit, isinstance(position, int)
            if is_shared and flag.number is None and limit.ty == "i32":
                never = min(*bound.positions, 0) if is_constant else 0  # type: ignore[type-var]
                # LLVM would turn a `select` back into the conjunction.
                (limit,) = code.ptx(f"selp.b32 $0, $1, {never}, $2;", limit, flag, out=["i32"], pure=True)
                flag = code.true
            flag &= limit > position if is_constant else code.pure("i1", f"icmp ult {position}, {limit.ref}")
            flags[n] = flag & bound.others[n] if bound.others else flag
    return flags
