"""From the model checker's faults to a verdict: refuted if a counterexample shows one, and else unknown."""

from __future__ import annotations

from collections.abc import Sequence

from tiledsl.diagnostics import Code
from tiledsl.ir.nodes import KernelIR, Value
from tiledsl.verifier.counterexamples import Calls, first_failing
from tiledsl.verifier.explanations import CODES, explain
from tiledsl.verifier.model_checker import ModelChecker
from tiledsl.verifier.report import BETWEEN, WITHIN, Counterexample, Property, Report, unproved
from tiledsl.verifier.rules import Fault, Kind

_BETWEEN_ROLES = (Kind.DEADLOCK, Kind.TWO_WRITERS, Kind.NOT_ONE_READER, Kind.AHEAD_OF_TURN)


def refute(kernel: KernelIR, checker: ModelChecker, faults: Sequence[Fault], search: bool) -> Report:
    if search and (found := first_failing(kernel, Calls(checker.symbolic).near(*_hints(faults)))):
        counterexample, observed = found
        # Checking again with the counterexample's numbers makes the counts in the messages those of that call.
        again = ModelChecker(kernel, {**counterexample.sizes, **counterexample.scalars})
        again.run(coarse=False)
        for source, candidates in (again, again.faults), (checker, faults):
            if any(CODES[fault.kind] == observed.code for fault in candidates):
                return _refutation(source, _independent([*candidates, *faults]), counterexample)
        name = BETWEEN if observed.code == Code.DEADLOCK else WITHIN
        return Report(_properties({name}, counterexample), (counterexample.annotate(observed),))
    if misused := [fault for fault in faults if fault.kind is Kind.TAKEN_TWICE]:
        return _refutation(checker, misused, None)
    if faults:
        doubt = explain(faults[0], checker)
        message = f"cannot rule this out, though no small call shows it: {doubt.message}"
        help = "roles agree on a bound if they compute it alike, from arguments and arrays that nothing writes"
        diagnostic = unproved(message, doubt.location, help, doubt.related)
    else:
        message = "the protocol is not proved: the model checker gave up before its states repeated"
        help = "give the roles the same loops and branches around their transfers"
        diagnostic = unproved(message, kernel.location, help)
    return Report(_properties(set(), None), (diagnostic,))


def _hints(faults: Sequence[Fault]) -> tuple[dict[Value, int], int]:
    """The least inputs, and the iterations of the grid, with which the first fault's path was taken."""
    if not faults:
        return {}, 2
    least = {
        form[0][0].label: int(low if low > -(1 << 20) else min(high, 0))
        for form, (low, high) in faults[0].constraints.items()
        if len(form) == 1 and isinstance(form[0][0].label, Value)
    }
    event, iterations = faults[0].history, 0
    while event:
        iterations += event.op.name == "grid" and event.agent == faults[0].agent.number and bool(event.outcome)
        event = event.earlier
    return least, iterations


def _independent(faults: Sequence[Fault]) -> list[Fault]:
    """The first fault on each pipeline or buffer. Later ones, and later deadlocks, are probably its consequences."""
    first: dict[str, Fault] = {}
    for fault in faults:
        if not first or fault.kind not in (Kind.DEADLOCK, Kind.NEVER_AWAITED):
            first.setdefault(fault.subject.partition(".")[0], fault)
    return list(first.values())


def _refutation(checker: ModelChecker, faults: Sequence[Fault], counterexample: Counterexample | None) -> Report:
    first, *others = (explain(fault, checker) for fault in faults)
    names = {BETWEEN if fault.kind in _BETWEEN_ROLES else WITHIN for fault in faults}
    first = counterexample.annotate(first) if counterexample else first
    return Report(_properties(names, counterexample), (first, *others))


def _properties(refuted: set[str], counterexample: Counterexample | None) -> tuple[Property, ...]:
    """The model checker stops soon after a fault, so what it has not refuted is unknown."""
    return tuple(
        Property(name, "refuted", witness=counterexample) if name in refuted else Property(name, "unknown")
        for name in (WITHIN, BETWEEN)
    )
