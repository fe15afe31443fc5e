"""A roofline for a kernel that is not compiled yet. It only has to tell fusions apart, so its rates are an H100's."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tiledsl.fusion.graph.nodes import RANDOM, Expr, postorder
from tiledsl.fusion.planning.kernels import Kernel
from tiledsl.fusion.planning.loops import Loop, Step, loops_in
from tiledsl.fusion.planning.masks import is_outer
from tiledsl.fusion.planning.setting import Setting
from tiledsl.fusion.planning.tiling import GRID, SPLIT, TILE, WHOLE, crowding, unit_axis
from tiledsl.ir.table import MATHS

LAUNCH = 2.5e-6
_BOUNDARY, _CATCHING_UP = 1.5e-6, 1.5
"""In one launch: what is lost between phases, and how much faster than it fills the ring must be drained."""
BANDWIDTH = 2.9e12
_DRAM, _L2, _ATOMIC, _ALU = BANDWIDTH / 132, 5.5e12 / 132, 3.2e12 / 132, 128 * 1.7e9
"""Bytes or instructions a second, for each SM."""
_FLOPS = {2: 7.2e14 / 132, 4: 4e13 / 132, 8: 2e13 / 132}
"""By the bytes of an operand's element."""
_L2_BYTES, _MISSES = 24e6, 0.1
_TRIP = 1e-7
"""The least time of a trip, which is about a reduction across a block."""
_SECTOR = 64
_FROM_OPERAND = 6
_IN_CLUSTERS = 0.8
"""The share of the bandwidth that a loop gets if its blocks synchronize in each trip."""
_MULTICAST = 0.6
"""What is left of a dot's traffic from L2 when a cluster shares its tiles."""
_INSTRUCTIONS = {
    **dict.fromkeys(("load", "ref", "product", "merge", "slice", "neg", "abs", "cast"), 0.5),
    **dict.fromkeys(("div", "floordiv", "mod", *MATHS), 10),
    **dict.fromkeys((*RANDOM, "pow", "arctan2", "sin", "cos", "tan"), 50),
    "exp2": 4,
}


class _Work:
    def __init__(self, kernel: Kernel, setting: Setting) -> None:
        self._kernel, self._setting, self._tiles = kernel, setting, kernel.tiling.tiles
        self.blocks = kernel.tiling.steps(setting, *kernel.tiling.axes(GRID)) * kernel.tiling.parts
        self.dram = self.l2 = self.atomic = self.instructions = self.mma = self.trips = 0.0
        self._seen: set[tuple[Expr, Loop | None]] = set()
        self._read: set[object] = set()
        self._dot_operands = [x for dot in kernel.group.dots for x in dot.body.args]
        self._steps(kernel.steps, ())

    def _elements(self, axes: Sequence[Expr]) -> int:
        return math.prod(self._tiles.get(each, 1) for each in axes)

    def _runs(self, loops: Sequence[Loop]) -> float:
        tiling, runs = self._kernel.tiling, float(self.blocks)
        for loop in loops:
            runs *= tiling.steps(self._setting, loop.axis) / (tiling.parts if tiling.roles[loop.axis] == SPLIT else 1)
            runs *= 0.5 if any(sum(x in self._tiles for x in each.axes) > 1 for each in loop.conditions) else 1
        return runs

    def _repeats(self, x: Expr, loops: Sequence[Loop]) -> float:
        """A phase computes what is the same throughout its grid once on each SM."""
        machine, is_invariant = self._setting.machine, not {*x.axes} & {*self._kernel.tiling.axes(GRID)}
        return min(self.blocks, machine.sms) if machine.streams and is_invariant else self._runs(loops)

    def _steps(self, steps: Sequence[Step | Loop], loops: Sequence[Loop]) -> None:
        for step in steps:
            if isinstance(step, Loop):
                self.trips += self._runs((*loops, step))
                self._steps(step.steps, (*loops, step))
            elif step.is_store:
                target = self._kernel.group.stores[step.member.tensor]
                self._values([step.member.ref, *target.args], loops)
                moved = self._access(target, loops, is_written=True)
                if step.member.tensor in self._kernel.atomic:
                    self.atomic += moved
                    # Blocks of different batches run far apart in time, so each fetches the sums from DRAM.
                    is_far = any(x not in (*target.axes, *self._tiles) for x in self._kernel.tiling.axes(GRID))
                    self.dram += 2 * moved * (is_far and 4 * self._setting.extent(*target.axes) > _L2_BYTES)
            else:
                self._values([step.member.body], loops)
                self._reduce(step.member.ref, loops)

    def _operands(self, x: Expr) -> tuple[Expr, ...]:
        if x.op != "ref":
            return x.args
        member = self._kernel.group.members[x.attr]
        return (member.body,) if all(self._kernel.tiling.roles[each] in (GRID, WHOLE) for each in member.over) else ()

    def _values(self, roots: Sequence[Expr], loops: Sequence[Loop]) -> None:
        for x in postorder(roots, self._operands):
            depth = max((at + 1 for at, loop in enumerate(loops) if loop.axis in x.axes), default=0)
            if not x.args or (key := (x, loops[depth - 1] if depth else None)) in self._seen:
                continue
            self._seen.add(key)
            if x.op == "load":
                self._access(x, loops[:depth])
            elif x.op == "ref" and self._operands(x) and self._kernel.group.members[x.attr].kind != "map":
                self._reduce(x, loops[:depth])
            if x.op != "product":
                elements, cost = self._elements(x.axes), 4 if x.attr is True else _INSTRUCTIONS.get(x.op, 1)
                # Beside a dot, each value of a row or a column is held by many threads.
                elements *= 16 if self._kernel.group.dots and sum(each in self._tiles for each in x.axes) == 1 else 1
                # An operand's tile lies in shared memory, in a layout that is not the accumulator's.
                cost += _FROM_OPERAND * (x.op == "cast" and x.args[0] in self._dot_operands)
                cost *= 2 if x.dtype.bits == 64 else 1
                self.instructions += self._repeats(x, loops[:depth]) * elements * cost

    def _reduce(self, x: Expr, loops: Sequence[Loop]) -> None:
        member = self._kernel.group.members[x.attr]
        terms = self._repeats(x, loops) * self._elements(member.all_axes)
        if member.kind == "dot":
            self.mma += 2 * terms / _FLOPS[member.body.args[0].dtype.itemsize]
        else:
            self.instructions += terms * (3 if "arg" in member.kind or member.along else 1)

    def _passes(self, x: Expr, loops: Sequence[Loop], at_once: int) -> float:
        """How often loops that it does not vary along read it again, after L2 has lost it."""
        passes, tile = 1.0, self._elements(x.axes) * x.dtype.itemsize
        shared = self._kernel.tiling.steps(
            self._setting, *(y for y in self._kernel.tiling.axes(GRID) if y not in x.axes)
        )
        for at, loop in enumerate(loops):
            within = self._runs(loops) / self._runs(loops[: at + 1]) * tile
            if loop.axis not in x.axes and within * max(at_once / shared**0.5, 1) > _L2_BYTES:
                passes *= self._runs(loops[: at + 1]) / self._runs(loops[:at])
        return passes

    def _access(self, x: Expr, loops: Sequence[Loop], is_written: bool = False) -> float:
        itemsize, along = x.dtype.itemsize, unit_axis(x)
        run = self._tiles.get(along, 1) if along and is_outer(x, self._tiles) else 1
        waste = max(_SECTOR / (run * itemsize), 1) if self._elements(x.axes) > run else 1
        self.l2 += (moved := self._repeats(x, loops) * self._elements(x.axes) * itemsize * waste)
        size = self._setting.extent(*x.axes) * itemsize
        # A second pass finds a block's data in L2, if that holds what all the running blocks have read.
        at_once = min(self.blocks, self._setting.machine.sms * (1 if self._kernel.group.dots else 4))
        is_again = (key := (x.attr.source, x.args, is_written)) in self._read
        is_cached = is_again and min(size, moved / self.blocks * at_once) < _L2_BYTES
        self.dram += min(size * self._passes(x, loops, at_once), moved) * (_MISSES if is_cached else 1)
        self._read.add(key)
        return moved


def amplification(kernel: Kernel, setting: Setting) -> float:
    """The bytes that it loads and stores, for each that DRAM moves."""
    work = _Work(kernel, setting)
    return work.l2 / max(work.dram, 1)


def is_dram_bound(kernel: Kernel, setting: Setting) -> bool:
    """Of a kernel with dots, which must then have a block for nearly every SM."""
    work = _Work(kernel, setting)
    return work.dram / _DRAM > 1.5 * work.mma and work.blocks > 0.9 * setting.machine.sms


def seconds(kernel: Kernel, setting: Setting) -> float:
    work, sms, tiling, dots = _Work(kernel, setting), setting.machine.sms, kernel.tiling, kernel.group.dots
    memory = max(work.dram / _DRAM, work.l2 * (_MULTICAST if dots else 1) / _L2, work.atomic / _ATOMIC)
    if setting.machine.streams:
        sums = sum(bool(each.over and each.axes) for each in kernel.group.members.values())
        draining = work.instructions / _ALU + work.blocks * sums * 2 * _TRIP
        return _BOUNDARY + max(memory, _CATCHING_UP * draining) / min(sms, work.blocks)
    if dots:
        loops, sides = loops_in(kernel.steps), sum(tiling.tiles.get(x, 0) >= 128 for x in tiling.axes(GRID))
        # The compiler takes smaller tiles to fill the GPU, and splits a loop that only accumulates.
        is_plain = len(loops) == 1 and not kernel.repairs and all(x.kind == "dot" for x in loops[0].starts)
        spare = 2**sides * (8 if is_plain and len(loops[0].starts) == len(dots) else 1)
        waves = work.blocks / sms
        busy = (
            waves / math.ceil(waves) ** 0.5 / max(waves, 1) ** 0.5
            if spare == 1 or waves > 1
            else max(min(waves * spare, 1) * 0.9, waves)
        )
        is_nested = any(loop.axis in tiling.tiles and loops_in(loop.steps) for loop in loops)
        is_computed = len(dots) == 1 and any(x.op != "load" for x in dots[0].body.args)
        arithmetic = (
            work.mma * (1.1 if is_nested else 1) * (1.15 if is_computed else 1) + 0.6 * work.instructions / _ALU
        )
    else:
        held = max(math.prod(tiling.tiles.get(x, 1) for x in each.all_axes) for each in kernel.group.members.values())
        busy, arithmetic = min(work.blocks * max(held, TILE // 4) / (2 * sms * TILE), 1), work.instructions / _ALU
        arithmetic += work.trips * _TRIP / 4
        busy *= _IN_CLUSTERS if tiling.cluster and tiling.parts > 1 else 1
        busy /= crowding(tiling, kernel.group, setting) ** 0.5  # A lone block on an SM loads nothing while it sums.
    return LAUNCH + (max(memory, arithmetic) + 0.1 * min(memory, arithmetic)) / sms / busy
