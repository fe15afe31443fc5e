"""Alias analysis, by array and by region: which accesses to global memory need no ordering against which others.

Only accesses of one grid iteration are compared, since no iteration may write what another touches.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tiledsl.ir.control_flow import loop_indices
from tiledsl.ir.nodes import KernelIR, Op, Value, root_array
from tiledsl.ir.ranks import is_peers
from tiledsl.ir.table import is_serial_loop, writes_global
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.liveness import end_of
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

    return all(
        not uses.within(first.array, loop) and _advances(loop, first, intervals, ranges, uses)
        for loop in uses.ancestors(stores[0])
        if is_serial_loop(loop)
    )


def _advances(
    loop: Op, first: Reference, intervals: Mapping[int, list[range]], ranges: RangeAnalysis, uses: Uses
) -> bool:
    """Whether each iteration moves past all of the intervals, on some axis."""
    for axis, found in intervals.items() if loop.name == "for" else ():
        index, form = loop.regions[0].args[0], ranges.affine(first.indices[axis].start)
        if form is not None and not any(value is not index and uses.within(value, loop) for value in form.terms):
            width = max(interval.stop for interval in found) - min(interval.start for interval in found)
            if abs(form.terms.get(index, 0) * (loop.operands[2].constant or 0)) >= width:
                return True
    return False


def can_move_up(load: Op, scope: Op, ranges: RangeAnalysis, uses: Uses, until: Op | None = None) -> bool:
    """Whether no write within `scope` can change what a load reads, between its start and the load or `until`."""
    (ref, *_), ops = load.operands, list(scope.walk())
    writes = [
        (op, target)
        for op in ops
        if writes_global(op) and (target := access_target(op)) and root_array(target) is root_array(ref)
    ]
    if any(op.attrs.get("order", "relaxed") != "relaxed" for op in ops):
        return False
    if is_peers(root_array(ref)) and any(op.name == "signal_flag" for op in ops):  # It releases the load too.
        return False
    for write, target in writes:
        references = first, other = Reference.of(ref), Reference.of(target)
        axes = range(first.type.rank) if first.array is other.array and not first.array.op else ()
        intervals = {axis: found for axis in axes if (found := _intervals(references, axis, ranges))}
        apart = [axis for axis, (x, y) in intervals.items() if x.stop <= y.start or y.stop <= x.start]
        if not apart and uses.position[write] <= end_of(until or load, uses):
            return False
        for loop in (op for op in uses.ancestors(load) if is_serial_loop(op) and op in ops and uses.within(write, op)):
            forms = (ranges.affine(first.indices[axis].start) for axis in apart)
            stays_apart = any(form and not any(uses.within(value, loop) for value in form.terms) for form in forms)
            if not stays_apart and not _advances(loop, first, intervals, ranges, uses):
                return False
    return True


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
        passes: list[list[Op]] = []
        for loop in filter(is_serial_loop, grid.regions[0].ops):
            if not (passes and _continues(loop, passes[-1][-1], uses)):
                passes.append([])
            passes[-1] += [*loop.regions[-1].walk(), loop]
        own = uses.dependents(loop_indices(grid))
        reads = [
            {root_array(op.operands[0]) for op in ops if op.name == "load" and op.result.is_tile and op.result in own}
            for ops in passes
        ]
        if again := reads and reads[-1].intersection(set().union(*reads[:-1])):
            for op in passes[-1]:
                if op.name == "store" or (op.name == "load" and root_array(op.operands[0]) in again):
                    found.add(op)
    return found


def _continues(loop: Op, earlier: Op, uses: Uses) -> bool:
    """Whether it starts where the earlier one stops, as the parts of a split loop do."""
    is_counted = loop.name == earlier.name == "for" and earlier.operands[1].constant is None
    return is_counted and earlier.operands[1] in uses.sources(loop.operands[:1], stop=lambda value: not value.op)
