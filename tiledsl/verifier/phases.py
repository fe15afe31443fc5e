"""Order and progress between the phases of one launch, for every size and number of blocks.

A `wait_for` passes once each block with work in an earlier run of the named phases has signalled. So it is enough that

1. a role that signals does so once, as a statement of its own, after all its accesses have ended;
2. for each pair of accesses that conflict, the earlier one's role signals, and the later one's waits for that first;
3. a role in a loop waits for its own phase before it signals, or its signal could stand in for one still owed;
4. each pipeline ends a phase empty, as it began, which the proof of the protocol shows.

Waits name only earlier runs, and nothing but a wait or the ring ties a phase to others. So the earliest unfinished run
can always finish, given that all blocks are resident, which a cooperative launch guarantees or else is refused.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from tiledsl.diagnostics import Code, Diagnostic
from tiledsl.ir.nodes import Op, root_array
from tiledsl.ir.table import writes_global
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.producers import filled_pipeline, pipeline_of
from tiledsl.passes.analysis.references import access_target
from tiledsl.passes.phases.split import Phase
from tiledsl.passes.phases.waits import Access, accesses
from tiledsl.verifier.report import Property, Report, related

PHASES = "order between phases"


def check_order(phases: Sequence[Phase]) -> Report:
    parts = list(map(_Part, phases))
    found = [fault for part in parts for fault in part.faults()]
    for first, second in itertools.product(parts, parts):
        if first.phase.may_precede(second.phase):
            found += itertools.islice(_unordered(first, second), 1)
    return Report((Property(PHASES, "refuted" if found else "proved"),), tuple(found))


def _fault(op: Op, message: str, help: str, *notes: tuple[Op, str]) -> Diagnostic:
    """It breaks a rule, and so needs no witness: nothing else orders two blocks."""
    return Diagnostic(Code.RACE, message, op.location, help, related(*notes))


def _name(access: Access) -> str:
    ref = access_target(access.op)
    return (ref and root_array(ref).name) or access.memory


def _unordered(first: _Part, second: _Part) -> Iterator[Diagnostic]:
    number = first.phase.number
    for earlier, later in itertools.product(first.accesses, second.accesses):
        if earlier.conflicts_with(later) and not first.is_released(earlier):
            message = f"phase {number} does not signal after this access to `{_name(earlier)}`"
            yield _fault(earlier.op, message, "end its role with `signal()`", (later.op, "a later phase needs it"))
        elif earlier.conflicts_with(later) and not second.waits_before(later.op, number):
            message = f"this access to `{_name(later)}` does not wait for phase {number}"
            help = f"put `wait_for(phases=[{number}])` before it, directly in its role"
            yield _fault(later.op, message, help, (earlier.op, "it conflicts with this"))


class _Part:
    def __init__(self, phase: Phase) -> None:
        self.phase, self._uses, kernel = phase, Uses(phase.kernel), phase.kernel
        self.accesses = list(accesses(kernel, *kernel.body.ops))
        self._role = {op: role for role in kernel.roles for op in role.walk()}

    def _statements(self, op: Op) -> tuple[list[Op], list[Op]]:
        """Those of its role before the one that holds it, and those after."""
        ops = self._role[op].regions[0].ops if op in self._role else []
        at = next((at for at, each in enumerate(ops) if each is op or each in self._uses.ancestors(op)), len(ops))
        return ops[:at], ops[at + 1 :]

    def waits_before(self, op: Op, number: int) -> bool:
        return any(each.name == "wait_for" and number in each.attrs["phases"] for each in self._statements(op)[0])

    def _signals_after(self, op: Op) -> bool:
        return any(each.name == "signal" for each in self._statements(op)[1])

    def is_released(self, access: Access) -> bool:
        """A copy into a slot has ended once the slot's readers have waited for it. A TMA store may end at any time."""
        if name := filled_pipeline(access.op):
            waits = [op for op in self._role if op.name == "wait" and pipeline_of(op) == name]
            return bool(waits) and all(map(self._signals_after, waits))
        return not (access.op.name == "copy_async" and writes_global(access.op)) and self._signals_after(access.op)

    def faults(self) -> Iterator[Diagnostic]:
        signals = [op for op in self._role if op.name == "signal"]
        for op in signals:
            if self._uses.parent[op] is not self._role[op] or self._signals_after(op):
                yield _fault(op, "a role can signal only once in a phase", "put one `signal()` at the end of the role")
            elif self.phase.loops and not self.waits_before(op, number := self.phase.number):
                message = "this signal could be counted in place of one that the last trip still owes"
                yield _fault(op, message, f"put `wait_for(phases=[{number}])` before it")
