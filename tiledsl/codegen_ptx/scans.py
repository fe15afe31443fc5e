"""Scans and folds, which keep their order because their operator need not commute.

The layout's modes along the axis are taken from the smallest stride up. Before each, every element knows its prefix
within the group that the smaller modes span, and that group's total. The groups along the mode then pass their totals
to each other, in registers, by shuffles or through shared scratch, so that each learns what lies before it. A thread's
run of neighbours collects all of that once, and only then do its elements take it in.
"""

from __future__ import annotations

from collections.abc import Callable

from tiledsl.codegen_ptx import elements
from tiledsl.codegen_ptx.context import Context, lowers
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.codegen_ptx.reductions import warps_along
from tiledsl.codegen_ptx.shared_scratch import from_warps
from tiledsl.ir.layouts import Mode, weights
from tiledsl.ir.nodes import Op

Item = tuple[Reg, ...]
"""One element of each tile."""


class _Scan:
    def __init__(self, context: Context, op: Op) -> None:
        self.context, self.op, self.code = context, op, context.code
        source, self.axis = op.operands[0], op.attrs["axis"]
        self.layout, self.size = context.layout(source), source.shape[self.axis]
        self.totals: list[Item] = list(zip(*(context[value] for value in op.operands), strict=True))
        self.prefixes = list(self.totals) if op.name == "scan" else []
        corner = context.corner(self.layout, len(source.shape))[self.axis]
        self.positions: list[Reg] = [corner + offset[self.axis] for offset in self.layout.offsets(len(source.shape))]
        self.combined: dict[tuple[Item, Item], Item] = {}
        self.befores: dict[int, tuple[Item, Reg]] = {}
        """For a register: the total of what lies before its run so far, and whether anything does."""

    def prepend(self, register: int, earlier: Item, when: Reg) -> None:
        if self.layout.run_length(self.axis) == 1:
            self.prefixes[register] = self.combine(earlier, self.prefixes[register], when, self.prefixes[register])
            return
        before, exists = self.befores.get(register, (earlier, self.code.false))
        both = self.combine(earlier, before, exists, earlier)
        self.befores[register] = both if exists.number == 0 else self.select(when, both, before), exists | when

    def finished(self, register: int) -> Item:
        prefix = self.prefixes[register]
        before, exists = self.befores.get(register, (prefix, self.code.false))
        return self.combine(before, prefix, exists, prefix)

    def combine(self, earlier: Item, later: Item, when: Reg | None = None, otherwise: Item = ()) -> Item:
        if when is not None and when.number == 0:
            return otherwise
        if (earlier, later) not in self.combined:
            (region,) = self.op.regions
            for arg, value in zip(region.args, earlier + later, strict=True):
                self.context[arg] = [value]
            self.context.lower(region)
            self.combined[earlier, later] = tuple(map(self.context.scalar, region.yields))
        both = self.combined[earlier, later]
        return both if when is None else self.select(when, both, otherwise)

    def select(self, condition: Reg, x: Item, y: Item) -> Item:
        return tuple(self.code.select(condition, a, b) for a, b in zip(x, y, strict=True))

    def real(self, register: int, stride: int, size: int, part: int) -> Reg:
        """Whether one part of a register's group holds any element. Only a fold must leave padding out."""
        if self.prefixes or self.layout.extent(self.axis) == self.size:
            return self.code.true
        first = self.positions[register] // (stride * size) * (stride * size)
        return first + part * stride < int(self.size)

    def over_parts(self, mode: Mode, parts: Callable[[int], list[Item]], own: Callable[[int], Reg]) -> None:
        """Scan along a mode. For each register, `parts` gives every part's total, and `own` this thread's part."""
        totals = []
        for register in range(len(self.totals)):
            running, *rest = parts(register)
            before = running
            for number, part in enumerate(rest, 1):
                before = self.select(own(register).equals(number), running, before) if self.prefixes else before
                running = self.combine(running, part, self.real(register, mode.stride, mode.size, number), running)
            totals.append(running)
            if self.prefixes:
                self.prepend(register, before, own(register).differs(0))
        self.totals = totals

    def over_registers(self, mode: Mode, weight: int) -> None:
        running = list(self.totals)
        for register in range(len(running)):
            if number := register // weight % mode.size:
                before, real = running[register - weight], self.real(register, mode.stride, mode.size, number)
                running[register] = self.combine(before, self.totals[register], real, before)
                if self.prefixes and mode.stride == 1:
                    self.prefixes[register] = running[register]
                elif self.prefixes:
                    self.prepend(register, before, self.code.true)
        self.totals = [running[n + (mode.size - 1 - n // weight % mode.size) * weight] for n in range(len(running))]

    def over_lanes(self, mode: Mode, weight: int) -> None:
        for bit in range(mode.size.bit_length() - 1):
            upper = self.context.role.lane // (weight << bit) % 2
            pairs: dict[Item, list[Item]] = {}
            for mine in dict.fromkeys(self.totals):
                other = tuple(elements.shuffle("bfly", value, weight << bit) for value in mine)
                pairs[mine] = [self.select(upper.equals(n), mine, other) for n in (0, 1)]
            parts = [pairs[total] for total in self.totals]
            self.over_parts(Mode(2, mode.dim, mode.stride << bit), parts.__getitem__, lambda _, upper=upper: upper)  # type: ignore[misc]

    def over_warps(self, mode: Mode, weight: int) -> None:
        warp, distinct = self.context.role.warp, list(dict.fromkeys(self.totals))
        dtypes = [value.dtype for value in self.op.operands]
        values = [pair for total in distinct for pair in zip(total, dtypes, strict=True)]
        found = iter(from_warps(self.context, values, warps_along(warp, [(mode, weight)])))
        parts = {total: list(zip(*(next(found) for _ in dtypes), strict=True)) for total in distinct}
        self.over_parts(mode, [parts[total] for total in self.totals].__getitem__, lambda _: warp // weight % mode.size)


@lowers("scan", "fold")
def _scan(context: Context, op: Op) -> None:
    scan = _Scan(context, op)
    layout, rank = scan.layout, len(op.operands[0].shape)
    levels = (layout.registers, scan.over_registers), (layout.lanes, scan.over_lanes), (layout.warps, scan.over_warps)
    steps = [(mode, weight, take) for modes, take in levels for mode, weight in weights(modes) if mode.dim == scan.axis]
    for mode, weight, take in sorted(steps, key=lambda step: step[0].stride):
        take(mode, weight)
    items = [scan.finished(register) for register in range(len(scan.prefixes))]
    if op.name == "fold":
        by_offset = dict(zip(layout.offsets(rank), scan.totals, strict=True))
        items = [by_offset[offset] for offset in context.layout(op.results[0]).offsets(rank)]
    for result, registers in zip(op.results, zip(*items, strict=True), strict=True):
        context[result] = list(registers)
