"""Register prefetch: a loop without dots loads one iteration ahead, which hides the memory latency.

    for r in rows:                     x = load(a[first])
        x = load(a[r])       =>        for r in rows, carrying x:
        ...                                following = load(a[r + step]) if there is such an iteration
                                           ...

The ids of a gather are loaded two iterations ahead, and its rows one. Loop-invariant loads are made once.
A load cannot fault, so making one early is always safe.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable

from tiledsl.ir.nodes import KernelIR, Op, Value, root_array
from tiledsl.ir.table import is_mma, is_serial_loop
from tiledsl.passes.allocation.warps import even_share
from tiledsl.passes.analysis.alias import can_move_up
from tiledsl.passes.analysis.liveness import is_pure
from tiledsl.passes.analysis.references import Index, Reference
from tiledsl.passes.canonical.dce import dce
from tiledsl.passes.rewrite import Rewriter, like
from tiledsl.targets import WARP, Target

_SHARE_OF_REGISTERS = 0.4
_FEW_REGISTERS, _MOST_REGISTERS = 8, 64


def prefetch(kernel: KernelIR, warps: int, target: Target) -> KernelIR:
    rewriter = _Prefetch(kernel, warps, min(_SHARE_OF_REGISTERS * even_share(warps, 1, target), _MOST_REGISTERS))
    if not any(rewriter.loads.values()):
        return kernel
    kernel = dce(rewriter.run())
    ids = _Prefetch(kernel, warps, _FEW_REGISTERS, only_ids=True)
    return dce(ids.run()) if any(ids.loads.values()) else kernel


def _position(index: Index) -> Hashable:
    return index.start if index.start.constant is None else index.start.constant


class _Prefetch(Rewriter):
    def __init__(self, kernel: KernelIR, warps: int, registers: float, only_ids: bool = False) -> None:
        super().__init__(kernel)
        self.only_ids, self.has_dots = only_ids, any(map(is_mma, kernel.body.walk()))
        self.threads = warps * WARP
        loops = (op for op in kernel.body.walk() if op.name == "for")
        innermost = (
            op for op in loops if all(not (is_serial_loop(inner) or is_mma(inner)) for inner in op.regions[0].walk())
        )
        self.loads = {loop: self._affordable(loop, registers) for loop in innermost}
        """For each loop, the loads to move, and the operations of its body that each one needs."""
        self.moved = {load for loads in self.loads.values() for load in loads}

    def _can_move(self, load: Op, loop: Op) -> bool:
        return root_array(load.operands[0]) not in self.written or can_move_up(load, loop, self.ranges, self.uses)

    def _needs(self, load: Op, loop: Op) -> set[Op] | None:
        """What a load needs of the body; None unless that is pure or other loads, and uses no carried value."""
        (body,) = loop.regions
        inside = self.uses.sources(load.operands, lambda value: not value.op or not self.uses.within(value, loop))
        ops = {value.op for value in inside if value.op and self.uses.within(value, loop)}
        return ops if all(is_pure(op) or op.name == "load" for op in ops) and inside.isdisjoint(body.args[1:]) else None

    def _registers(self, load: Op) -> int:
        words = max(load.result.dtype.bits / 32, 0.5 if load.result.dtype.bits == 16 else 1)
        return math.ceil(words * math.prod(load.result.shape) / self.threads)

    def _affordable(self, loop: Op, registers: float) -> dict[Op, set[Op]]:
        """The loads that fit in `registers`. Those that vary with the index come first, and of them the small ones."""
        loads = (op for op in loop.regions[0].ops if op.name == "load" and self._can_move(op, loop))
        found = {load: needs for load in loads if (needs := self._needs(load, loop)) is not None}
        ids = {load: {op for op in needs if op.name == "load"} for load, needs in found.items()}
        # Gathers of single elements hold an address for each, and several have many loads in flight as it is.
        units = {load: Reference.of(load.operands[0]).unit for load in found.keys() - set[Op]().union(*ids.values())}
        if len(gathers := [load for load, unit in units.items() if unit and unit.value.is_tile]) > 1:
            found = {load: needs for load, needs in found.items() if load not in gathers}
        if self.only_ids:
            ahead = [load for load in found if self.uses.users[load.result] == [loop]]
            found = {load: found[load] for load in found if any(load in ids[each] for each in ahead)}
        chosen: dict[Op, set[Op]] = {}
        leaders = self._leaders(list(found), loop)
        for load in sorted(leaders, key=lambda op: (not self._varies(op, loop), len(ids[op]), self._registers(op))):
            # Without dots, a large gather's registers do more good as occupancy.
            if ids[load] <= chosen.keys() and (
                not ids[load] or self.has_dots or self._registers(load) <= _FEW_REGISTERS
            ):
                registers -= self._registers(load)
                chosen |= {load: found[load]} if registers >= 0 else {}
        return {load: chosen[load] for load in found if load in chosen}

    def _leaders(self, loads: list[Op], loop: Op) -> list[Op]:
        """Shifted loads of one array share their vectors, and find most in L1. Only one that leads the rest moves."""
        index, families = loop.regions[0].args[0], defaultdict[Hashable, list[tuple[int, Op]]](list)
        for load in loads:
            reference, key, ahead = Reference.of(load.operands[0]), list[Hashable](), 0
            for each in reference.indices:
                form = None if each.value.is_tile else self.ranges.affine(each.start)
                moves = form.terms.get(index, 0) * (loop.operands[2].constant or 1) if form else 0
                key.append(
                    (frozenset(form.terms.items()), form.constant * (not moves and not each.span))
                    if form
                    else each.value
                )
                ahead += int(form.constant * moves) if form else 0
            families[(reference.array, *key) if self._varies(load, loop) else load].append((ahead, load))
        leaders = []
        for family in families.values():
            first = [load for ahead, load in family if ahead == max(each for each, _ in family)]
            leaders += (
                first if len({tuple(map(_position, Reference.of(op.operands[0]).indices)) for op in first}) == 1 else []
            )
        return leaders

    def _varies(self, load: Op, loop: Op) -> bool:
        return loop.regions[0].args[0] in self.uses.sources(load.operands)

    def _load_at(self, loop: Op, loads: list[Op], index: Value, wanted: Value | None = None) -> list[Value]:
        iteration = Rewriter(self.kernel)
        iteration.builder, iteration.values = self.builder, self.values | {loop.regions[0].args[0]: index}
        for op in loop.regions[0].ops:
            if op in loads:
                source, mask, fill = map(iteration.get, op.operands)
                iteration.copy(op, [source, self.builder.emit("and", mask, wanted) if wanted else mask, fill])
            elif any(op in self.loads[loop][load] for load in loads) and op not in self.moved:
                iteration.copy(op)
        return [iteration.get(load.result) for load in loads]

    def visit(self, op: Op) -> None:
        if self.loads.get(op):
            self._loop(op)
        elif op not in self.moved:
            self.copy(op)

    def _loop(self, loop: Op) -> None:
        (body,), emit, loads = loop.regions, self.builder.emit, list(self.loads[loop])
        start, stop, step, *initial = map(self.get, loop.operands)
        self.bind((load.result for load in loads), self._load_at(loop, loads, start))
        varying = [load for load in loads if self._varies(load, loop)]
        first = [self.get(load.result) for load in varying]
        with self.new_region(body.args, map(like, first)) as new:
            self.bind((load.result for load in varying), new.args[len(body.args) :])
            following, rises = emit("add", new.args[0], step), emit("gt", step, self.builder.constant(0))
            exists = emit("where", rises, emit("lt", following, stop), emit("gt", following, stop))
            loaded = self._load_at(loop, varying, following, exists)
            new.yields = self.inline(body) + loaded
        self.copy(loop, [start, stop, step, *initial, *first], [new])
