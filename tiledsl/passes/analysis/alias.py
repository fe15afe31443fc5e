"""Alias analysis: which writes to global memory need no ordering against any other access of their grid iteration."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from tiledsl.ir.control_flow import loop_indices
from tiledsl.ir.nodes import KernelIR, Op, Value, root_array
from tiledsl.ir.table import is_serial_loop, writes_global
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.passes.analysis.references import Reference, access_target

_MAX_STORES = 64


def is_plain_addition(op: Op, uses: Uses) -> bool:
    if op.name == "copy_async":
        return bool(op.attrs["add"])
    plain = op.name == "atomic" and op.attrs["kind"] == "add" and op.attrs["order"] == "relaxed"
    return plain and op.attrs["scope"] != "system" and not uses.users[op.result]


def unordered_writes(kernel: KernelIR, ranges: RangeAnalysis, uses: Uses) -> set[Op]:
    """All accesses to their array are additions whose results are unused, or all are stores that never overlap."""
    sites: dict[Value, list[Op]] = defaultdict(list)
    for op in kernel.body.walk():
        if op.attrs.get("order", "relaxed") != "relaxed":
            return set()
        if ref := access_target(op):
            sites[root_array(ref)].append(op)
    found: set[Op] = set()
    for ops in sites.values():
        stores = all(writes_global(op) and op.name in ("store", "copy_async") for op in ops)
        if all(is_plain_addition(op, uses) for op in ops) or (stores and _never_overlap(ops, ranges, uses)):
            found.update(ops)
    return found


def _never_overlap(stores: Sequence[Op], ranges: RangeAnalysis, uses: Uses) -> bool:
    references = [Reference.of(ref) for ref in map(access_target, stores) if ref]
    first = references[0]
    if len({(uses.block[op], r.array) for op, r in zip(stores, references, strict=True)}) > 1:
        return False
    intervals = {axis: found for axis in range(first.type.rank) if (found := _intervals(references, axis, ranges))}
    for i, j in itertools.combinations(range(len(stores)), 2):
        apart = (each[i].stop <= each[j].start or each[j].stop <= each[i].start for each in intervals.values())
        if len(stores) > _MAX_STORES or not any(apart):
            return False

    def advances(loop: Op, axis: int) -> bool:
        index, form = loop.regions[0].args[0], ranges.affine(first.indices[axis].start)
        if form is None or any(value is not index and uses.within(value, loop) for value in form.terms):
            return False
        width = max(interval.stop for interval in intervals[axis]) - min(interval.start for interval in intervals[axis])
        return abs(form.terms.get(index, 0) * (loop.operands[2].constant or 0)) >= width

    return all(
        loop.name == "for" and not uses.within(first.array, loop) and any(advances(loop, axis) for axis in intervals)
        for loop in uses.ancestors(stores[0])
        if is_serial_loop(loop)
    )


def _intervals(references: Sequence[Reference], axis: int, ranges: RangeAnalysis) -> list[range] | None:
    """The positions that each reference names on an axis, relative to one another, if constants set them apart."""
    indices = [reference.indices[axis] for reference in references]
    forms = [form for index in indices if not index.value.is_tile and (form := ranges.affine(_if_inside(index.start)))]
    if len(forms) < len(indices) or any(form.terms != forms[0].terms for form in forms):
        return None
    sizes = [index.span.attrs["size"] if index.span else 1 for index in indices]
    return [range(form.constant, form.constant + size) for form, size in zip(forms, sizes, strict=True)]


def _if_inside(position: Value) -> Value:
    """`where(valid, position, -1)` names that position or nothing."""
    choice = position.made_by("where")
    return choice.operands[1] if choice and choice.operands[2].constant == -1 else position


def last_passes(kernel: KernelIR, uses: Uses) -> set[Op]:
    """The loads and stores of a loop that reads again what an earlier loop of its grid iteration has read.

    Neither is needed afterwards, so they should leave L2 before the data that other blocks are yet to read again.
    """
    found: set[Op] = set()
    for grid in (op for op in kernel.body.walk() if op.name == "grid"):
        loops = list(filter(is_serial_loop, grid.regions[0].ops))
        own = uses.dependents(loop_indices(grid))
        reads = [
            {
                root_array(op.operands[0])
                for op in loop.walk()
                if op.name == "load" and op.result.is_tile and op.result in own
            }
            for loop in loops
        ]
        if again := reads and reads[-1].intersection(set().union(*reads[:-1])):
            for op in loops[-1].walk():
                if op.name == "store" or (op.name == "load" and root_array(op.operands[0]) in again):
                    found.add(op)
    return found
