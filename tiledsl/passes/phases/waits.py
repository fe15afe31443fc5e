"""Order the phases of one launch: a role waits for each phase that it conflicts with, and signals if one waits for it.

    role compute:                          role compute:
        row = load(x[:])                       gain = load(g[:])
        gain = load(g[:])          =>          wait_for(phases=[0, 4])
        grid n { store(y[n]) }                 row = load(x[:])
                                               grid n { store(y[n]) }
                                               signal()

Two accesses conflict if they are to one array and either writes. No wait is dropped for being implied by another: a
phase without iterations orders nothing, and one instruction polls all the counters. A loader that reads only what no
phase writes never waits, and so runs ahead.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tiledsl.ir.launch import memory_name
from tiledsl.ir.nodes import KernelIR, Op, root_array
from tiledsl.ir.table import writes_global
from tiledsl.passes.analysis.liveness import is_pure
from tiledsl.passes.analysis.producers import filled_pipeline
from tiledsl.passes.analysis.references import access_target
from tiledsl.passes.phases.split import Phase
from tiledsl.passes.rewrite import Rewriter

_OUTPUT = "the output of `print`"


class Access(NamedTuple):
    op: Op
    memory: str
    writes: bool

    def conflicts_with(self, other: Access) -> bool:
        return self.memory == other.memory and (self.writes or other.writes)


def accesses(kernel: KernelIR, *ops: Op) -> Iterator[Access]:
    """Those within `ops` to what some phase writes."""
    for op in (inner for each in ops for inner in each.walk()):
        if (ref := access_target(op)) and (memory := memory_name(kernel, root_array(ref))) in kernel.volatile:
            yield Access(op, memory, writes_global(op))
        elif op.name == "print":
            yield Access(op, _OUTPUT, True)


def insert_waits(phases: Sequence[Phase], scheduled: Sequence[KernelIR]) -> list[KernelIR]:
    made = {phase: list(accesses(kernel, *kernel.body.ops)) for phase, kernel in zip(phases, scheduled, strict=True)}
    return [_Waits(kernel, phase, made).run() for phase, kernel in zip(phases, scheduled, strict=True)]


class _Waits(Rewriter):
    def __init__(self, kernel: KernelIR, phase: Phase, made: dict[Phase, list[Access]]) -> None:
        super().__init__(kernel)
        self._phase, self._made = phase, made

    def _awaited(self, op: Op) -> set[int]:
        ours, earlier = list(accesses(self.kernel, op)), (x for x in self._made if x.may_precede(self._phase))
        return {x.number for x in earlier if any(a.conflicts_with(b) for a in ours for b in self._made[x])}

    def _signals(self, role: Op) -> bool:
        """A copy into a slot has ended once the last role, which reads it, signals."""
        is_last = role is self.kernel.roles[-1]
        own = [x for x in accesses(self.kernel, role) if not filled_pipeline(x.op)]
        later = (x for phase, found in self._made.items() if self._phase.may_precede(phase) for x in found)
        return any(a.conflicts_with(b) for a in later for b in (self._made[self._phase] if is_last else own))

    def visit(self, op: Op) -> None:
        if op.name != "role":
            self.copy(op)
            return
        ops, signals, awaited = op.regions[0].ops, self._signals(op), self._awaited(op)
        # Otherwise a signal of this trip could be counted in place of one that the last trip still owes.
        awaited |= {self._phase.number} if signals and self._phase.loops else set()
        first = next((at for at, each in enumerate(ops) if self._awaited(each)), len(ops))
        early = ops[:first] + self._constant_loads(ops[first:])
        with self.new_region([]) as region:
            for each in early:
                self.copy(each)
            if awaited:
                self.builder.location = ops[min(first, len(ops) - 1)].location
                self.builder.op("wait_for", [], {"phases": tuple(sorted(awaited))})
            for each in (x for x in ops if x not in early):
                self.copy(each)
            if signals:
                self.builder.location = self.kernel.location
                self.builder.op("signal")
        self.copy(op, regions=[region])

    def _constant_loads(self, later: list[Op]) -> list[Op]:
        """Those that can be in flight during the wait, with what they need."""
        found: set[Op] = set()
        for load in (op for op in later if op.name == "load"):
            needs = {v.op for v in self.uses.sources([load.result]) if v.op and v.op in later}
            if all(is_pure(op) or (op.name == "load" and not any(accesses(self.kernel, op))) for op in needs):
                found |= needs
        return [op for op in later if op in found]
