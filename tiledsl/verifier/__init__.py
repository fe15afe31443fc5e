"""Proofs that a kernel fits the hardware, and cannot hang or race. `docs/verifier.md` says what each verdict means."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tiledsl.diagnostics import Code, Diagnostic, Error
from tiledsl.ir.nodes import KernelIR
from tiledsl.ir.phases import is_one_launch, is_phased
from tiledsl.ir.ranks import peer_arrays
from tiledsl.ir.verify import verify as verify_types
from tiledsl.passes.phases.split import split
from tiledsl.targets import Target
from tiledsl.verifier.assumptions import with_assumptions
from tiledsl.verifier.clusters import CLUSTERS, check_clusters
from tiledsl.verifier.copies import COPIES, check_copies
from tiledsl.verifier.ownership import OWNERSHIP, ROLE_RACES, check_ownership, check_role_races
from tiledsl.verifier.padding import padding_warnings
from tiledsl.verifier.phases import PHASES, check_order
from tiledsl.verifier.protocol import check_protocol
from tiledsl.verifier.races import refute_races
from tiledsl.verifier.report import BETWEEN, WITHIN, Property, Report, Verdict
from tiledsl.verifier.resources import RESOURCES, check_resources
from tiledsl.verifier.termination import TERMINATION, check_termination
from tiledsl.verifier.terms import TooLong

__all__ = [
    "Property",
    "Report",
    "Verdict",
    "padding_warnings",
    "require_order",
    "verify",
    "verify_order",
    "verify_protocol",
]

TYPES = "types and structure"


def verify(kernel: KernelIR, target: Target) -> Report:
    """Check everything, on serial or scheduled IR. The later layers run only on a well-formed kernel."""
    report = _guarded(kernel, [TYPES], _check_types)
    if report.verdict != "proved":
        return report
    if not is_phased(kernel):
        return _verify_grid(kernel, target, report) + _verify_ranks(kernel)
    reports = [_verify_grid(phase.kernel, target, report) for phase in split(kernel)]
    return _worst([*reports, verify_order(kernel)])


def _worst(reports: Sequence[Report]) -> Report:
    found: dict[str, Property] = {}
    for each in (each for report in reports for each in report.properties):
        known = found.setdefault(each.name, each)
        worse = min(known, each, key=lambda x: ("refuted", "unknown", "proved").index(x.verdict))
        found[each.name] = replace(worse, assumptions=tuple(dict.fromkeys((*known.assumptions, *each.assumptions))))
    return Report(tuple(found.values()), tuple(dict.fromkeys(x for report in reports for x in report.diagnostics)))


def verify_order(kernel: KernelIR) -> Report:
    """Of ranks, and of the phases of one launch. The phases of any other kernel are ordered by definition."""
    report = _guarded(kernel, [PHASES], lambda kernel: check_order(split(kernel) if is_one_launch(kernel) else ()))
    return report + _verify_ranks(kernel)


def _verify_ranks(kernel: KernelIR) -> Report:
    if not peer_arrays(kernel):
        return Report((), ())
    from tiledsl.verifier.ranks import ORDER, PROGRESS, check_ranks  # It needs NumPy, which is slow to load.

    return _guarded(kernel, [ORDER, PROGRESS], check_ranks)


def require_order(kernel: KernelIR) -> None:
    """No other check stands between these faults and a wrong result, so an unknown verdict is an error too."""
    if (report := verify_order(kernel)).verdict != "proved":
        raise Error(replace(each, severity="error") for each in report.diagnostics)


def _verify_grid(kernel: KernelIR, target: Target, report: Report) -> Report:
    report += _guarded(kernel, [RESOURCES], partial(check_resources, target=target))
    report += _check_roles(kernel) + _guarded(kernel, [OWNERSHIP], check_ownership)
    report += _guarded(kernel, [COPIES], check_copies) + _guarded(kernel, [TERMINATION], check_termination)
    report = with_assumptions(kernel, _settled(kernel, report))
    return report + _guarded(kernel, [], lambda kernel: Report((), tuple(padding_warnings(kernel))))


def verify_protocol(kernel: KernelIR, by_hand: bool = False, search: bool = True) -> Report:
    """Check only what scheduling can break, so not termination. The kernel's types and structure must be right.

    Without `search`, no seconds go on finding a counterexample to a protocol that is not proved.
    """
    report, copies = _check_roles(kernel, search), _guarded(kernel, [COPIES], check_copies)
    if by_hand:
        return _settled(kernel, report + copies)
    # The compiler orders its own copies by a dependence analysis that is more precise than this proof, so only a
    # refutation is reported.
    return report + copies if copies.verdict == "refuted" else report


def _settled(kernel: KernelIR, report: Report) -> Report:
    """Look for counterexamples to unproved races. If that crashes, the verdicts stay as they are."""
    settled = _guarded(kernel, [], partial(refute_races, report=report))
    return settled if settled.properties else report


def _check_roles(kernel: KernelIR, search: bool = True) -> Report:
    report = _guarded(kernel, [WITHIN, BETWEEN], partial(check_protocol, search=search))
    return report + _guarded(kernel, [ROLE_RACES], check_role_races) + _guarded(kernel, [CLUSTERS], check_clusters)


def _check_types(kernel: KernelIR) -> Report:
    found = tuple(verify_types(kernel))
    return Report((Property(TYPES, "refuted" if any(each.severity == "error" for each in found) else "proved"),), found)


def _guarded(kernel: KernelIR, names: Sequence[str], check: Callable[[KernelIR], Report]) -> Report:
    """A check that crashes has proved nothing, and must not hide what the others find."""
    try:
        return check(kernel)
    except (TooLong, RecursionError):
        code, reason, help = Code.UNPROVED, "it takes too much work", "compute bounds and indices in fewer steps"
    except Exception as failure:
        code, reason, help = Code.INTERNAL, f"{type(failure).__name__}: {failure}", "please report this"
    message = f"the verifier could not check {' or '.join(names) or 'padding'}: {reason}"
    diagnostic = Diagnostic(code, message, kernel.location, help, severity="warning")
    return Report(tuple(Property(name, "unknown") for name in names), (diagnostic,))
