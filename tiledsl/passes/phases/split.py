"""From a kernel of several grids to a kernel for each, and back once they are scheduled.

    gain = load(g[:])                            kernel(x, w, g, l):
    for l in range(L):                               require(0 <= l); require(l < L)
        row = load(x[:])                  =>         gain = load(g[:]); row = load(x[:])
        grid n { ... w[l, n, :] ... }                grid n { ... }
        grid i { ... }                           and likewise for the second grid

Each takes with it all that it needs of the code between grids. Every other pass, the verifier and the interpreter then
see only kernels of one grid.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tiledsl.ir.control_flow import controls
from tiledsl.ir.launch import Expressions, Repeat, Step, constant_expression, memory_name, written_arrays
from tiledsl.ir.nodes import Block, KernelIR, Op, Value
from tiledsl.ir.phases import holds_phases, index_names, placed_phases, traversal_of
from tiledsl.ir.table import Effect, effect_of, has_effect
from tiledsl.ir.types import INDEX
from tiledsl.passes.analysis.def_use import Uses, reachable
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.passes.canonical.dce import dce
from tiledsl.passes.rewrite import Rewriter


@dataclass(frozen=True, eq=False)
class Phase:
    number: int
    op: Op
    """Its `grid` or `phase` in the whole kernel."""
    loops: tuple[Op, ...]
    """Those around it there. The `indices` of `kernel` stand for theirs."""
    kernel: KernelIR

    def may_precede(self, other: Phase) -> bool:
        return self.number < other.number or not set(self.loops).isdisjoint(other.loops)


@functools.lru_cache(maxsize=16)
def split(kernel: KernelIR) -> tuple[Phase, ...]:
    uses, ranges, placed = Uses(kernel), RangeAnalysis(kernel), enumerate(placed_phases(kernel.body))
    return tuple(_Extraction(kernel, uses, ranges).phase(number, *each) for number, each in placed)


def _between(block: Block) -> Iterator[Op]:
    for op in block.ops:
        if not holds_phases(op):
            yield op
        elif op.name not in ("grid", "phase"):
            yield from (inner for region in op.regions for inner in _between(region))


def _needed(kernel: KernelIR, roots: Sequence[Op], values: Sequence[Value]) -> list[Op]:
    """Of the code between phases, in order: every `require`, those among `roots`, and all that is used."""
    between = dict.fromkeys(_between(kernel.body))
    first = [*roots, *(op for op in between if op.name == "require"), *(v.op for v in values if v.op)]
    found = reachable(first, lambda op: (v.op for v in op.uses() if v.op and v.op in between))
    return [op for op in between if op in found]


class _Extraction(Rewriter):
    def __init__(self, kernel: KernelIR, uses: Uses, ranges: RangeAnalysis) -> None:
        super().__init__(kernel)
        self.uses, self.ranges = uses, ranges

    def phase(self, number: int, op: Op, outer: tuple[Op, ...]) -> Phase:
        kernel, names, loops = self.kernel, index_names(self.kernel), tuple(x for x in outer if x.name == "for")
        indices = tuple(Value(INDEX, names[loop.regions[0].args[0]]) for loop in loops)
        self.bind((loop.regions[0].args[0] for loop in loops), indices)
        effects, siblings = list[Op](), self.uses.block[op].ops
        for earlier in siblings[: siblings.index(op)]:
            effects = [] if holds_phases(earlier) else effects + [earlier] * (effect_of(earlier) is Effect.WRITES)
        for each in _needed(kernel, [op, *effects], [value for around in outer for value in controls(around)]):
            if each.name == "scratch":
                self.copy(each, name=memory_name(kernel, each.result))
            else:
                self.copy(each)
        for around, inner in zip(outer, (*outer[1:], op), strict=False):
            self.builder.location = around.location
            for fact in self._facts(around, inner):
                self.builder.op("require", [fact])
        self.inline(op.regions[0] if op.name == "phase" else Block(ops=[op]))
        own = KernelIR(
            f"{kernel.name}_{number}",
            [*kernel.params, *indices],
            kernel.sizes,
            self.builder.block,
            traversal_of(op) if op.name == "phase" else None,
            op.location or kernel.location,
            True,
            indices,
            frozenset(memory_name(kernel, array) for array in written_arrays(kernel)),
        )
        return Phase(number, op, loops, own)

    def _facts(self, around: Op, inner: Op) -> list[Value]:
        """What holds whenever the phase runs. Range analysis reads the constant bounds, and the verifier all."""
        emit, constant = self.builder.emit, self.builder.constant
        if around.name == "if":
            condition = self.get(around.operands[0])
            return [condition if self.uses.block[inner] is around.regions[0] else emit("not", condition)]
        index, known = self.get(around.regions[0].args[0]), self.ranges.of(around.regions[0].args[0])
        facts = [emit("ge", index, constant(known.low)), emit("le", index, constant(max(known.high, known.low)))]
        if known.divisor > 1:
            facts.append(emit("eq", emit("mod", index, constant(known.divisor)), constant(0)))
        start, stop = map(self.get, around.operands[:2])
        if step := around.operands[2].constant:
            facts += [emit("ge" if step > 0 else "le", index, start), emit("lt" if step > 0 else "gt", index, stop)]
        return facts


def join(kernel: KernelIR, scheduled: Sequence[KernelIR], attrs: Sequence[Mapping[str, Any]]) -> KernelIR:
    """`kernel` with a `phase` in place of each grid. `attrs` are those that a scheduled kernel cannot hold."""
    return _Join(kernel, scheduled, attrs).run()


class _Join(Rewriter):
    def __init__(self, kernel: KernelIR, scheduled: Sequence[KernelIR], attrs: Sequence[Mapping[str, Any]]) -> None:
        super().__init__(kernel)
        self._parts = {part[0].op: part for part in zip(split(kernel), scheduled, attrs, strict=True)}
        arrays = [op for op in kernel.body.ops if op.name == "scratch"]
        self._arrays = {memory_name(kernel, op.result): op.result for op in arrays}
        deciding = [value for _, outer in placed_phases(kernel.body) for op in outer for value in controls(op)]
        self._dropped = set(_between(kernel.body)) - set(_needed(kernel, arrays, deciding))

    def visit(self, op: Op) -> None:
        if op in self._parts:
            self._phase(op)
        elif op.name == "scratch" and op.attrs["name"]:
            self.values[op.result] = self.get(self._arrays[op.attrs["name"]])
        elif op not in self._dropped:
            self.copy(op)

    def _phase(self, op: Op) -> None:
        phase, scheduled, attrs = self._parts[op]
        self.bind(scheduled.indices, (self.get(loop.regions[0].args[0]) for loop in phase.loops))
        kept = dce(scheduled, lambda x: x.name == "grid" or (has_effect(x) and x.name != "require"))
        traversal = dataclasses.asdict(scheduled.traversal) if scheduled.traversal else {}
        region, self.builder.location = self.region(kept.body), op.location
        self.builder.op("phase", [], {**traversal, **attrs}, [region])


def program_of(kernel: KernelIR) -> tuple[int | Repeat, ...]:
    """The loops and branches around the phases, for a launcher. A branch is a loop of no trip or one."""
    names, numbers = index_names(kernel), {each.op: each.number for each in split(kernel)}
    expressions, (zero, one) = Expressions(kernel, names), map(constant_expression, (0, 1))

    def steps(block: Block) -> Iterator[int | Repeat]:
        for op in filter(holds_phases, block.ops):
            if op in numbers:
                yield numbers[op]
            elif op.name == "for":
                start, stop, step = map(expressions.of, op.operands)
                yield Repeat(names[op.regions[0].args[0]], start, stop, step, tuple(steps(op.regions[0])))
            else:
                condition = expressions.of(op.operands[0])
                taken = (*condition, Step("cast", INDEX.dtype, (len(condition) - 1,)))
                arms = zip(((zero, taken), (taken, one)), op.regions, strict=True)
                yield from (Repeat("", *bounds, one, body) for bounds, arm in arms if (body := tuple(steps(arm))))

    return tuple(steps(kernel.body))
