"""From the faults that the search has found to a verdict: refuted if a witness shows one, and else unknown."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tiledsl.diagnostics import Code, Diagnostic
from tiledsl.ir.nodes import KernelIR, Value
from tiledsl.verifier.counterexamples import Calls, first_failing
from tiledsl.verifier.explanations import CODES, explain
from tiledsl.verifier.model_checker import ModelChecker
from tiledsl.verifier.report import BETWEEN, WITHIN, Property, Report, Witness
from tiledsl.verifier.rules import Fault, Kind

_BETWEEN_ROLES = (Kind.DEADLOCK, Kind.TWO_WRITERS, Kind.NOT_ONE_READER, Kind.AHEAD_OF_TURN)


def refute(kernel: KernelIR, search: ModelChecker, faults: Sequence[Fault]) -> Report:
    calls = Calls(kernel, search.meanings).near(*_hints(faults))
    if found := first_failing(kernel, calls):
        witness, observed = found
        # Searching again with the witness's numbers makes the counts in the messages those of that call.
        again = ModelChecker(kernel, {**witness.sizes, **witness.scalars})
        again.run(coarse=False)
        for source, candidates in (again, again.faults), (search, faults):
            if any(CODES[fault.kind] == observed.code for fault in candidates):
                return _refutation(kernel, source, _independent([*candidates, *faults]), witness)
        name = BETWEEN if observed.code == Code.DEADLOCK else WITHIN
        return Report(_properties({name}, witness), (_with_witness(observed, witness),))
    if misused := [fault for fault in faults if fault.kind is Kind.TAKEN_TWICE]:
        return _refutation(kernel, search, misused, None)
    if faults:
        doubt = explain(faults[0], kernel, search.agents, search.meanings.uses)
        message = f"cannot rule this out, though no small call shows it: {doubt.message}"
        help = "roles agree on a bound if they compute it alike, from arguments and arrays that nothing writes"
        diagnostic = Diagnostic(Code.UNPROVED, message, doubt.location, help, doubt.related, "warning")
    else:
        message = "the protocol is not proved: the search gave up before its states repeated"
        help = "give the roles the same loops and branches around their transfers"
        diagnostic = Diagnostic(Code.UNPROVED, message, kernel.location, help, severity="warning")
    return Report(_properties(set(), None), (diagnostic,))


def _hints(faults: Sequence[Fault]) -> tuple[dict[Value, int], int]:
    """The least inputs, and the iterations of the grid, with which the first fault's path was taken."""
    if not faults:
        return {}, 2
    least = {
        form[0][0].label: int(low if low > -(1 << 20) else min(high, 0))
        for form, (low, high) in faults[0].known.items()
        if len(form) == 1 and isinstance(form[0][0].label, Value)
    }
    event, iterations = faults[0].history, 0
    while event:
        iterations += event.op.name == "grid" and event.agent == faults[0].agent.number and bool(event.outcome)
        event = event.earlier
    return least, iterations


def _independent(faults: Sequence[Fault]) -> list[Fault]:
    """One mistake upsets its pipeline or buffer in many ways, and any mistake can end in deadlock."""
    first: dict[str, Fault] = {}
    for fault in faults:
        if not first or fault.kind not in (Kind.DEADLOCK, Kind.NEVER_AWAITED):
            first.setdefault(fault.subject.partition(".")[0], fault)
    return list(first.values())


def _refutation(kernel: KernelIR, search: ModelChecker, faults: Sequence[Fault], witness: Witness | None) -> Report:
    first, *others = (explain(fault, kernel, search.agents, search.meanings.uses) for fault in faults)
    names = {BETWEEN if fault.kind in _BETWEEN_ROLES else WITHIN for fault in faults}
    return Report(_properties(names, witness), (_with_witness(first, witness) if witness else first, *others))


def _properties(refuted: set[str], witness: Witness | None) -> tuple[Property, ...]:
    """The search stops soon after a fault, so it proves nothing then."""
    return tuple(
        Property(name, "refuted", witness=witness) if name in refuted else Property(name, "unknown")
        for name in (WITHIN, BETWEEN)
    )


def _with_witness(diagnostic: Diagnostic, witness: Witness) -> Diagnostic:
    return replace(diagnostic, message=f"{diagnostic.message} (with {witness})")
