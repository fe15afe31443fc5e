"""Counterexamples to races that the static proofs leave open, as when only some loop iterations are ordered."""

from __future__ import annotations

from tiledsl.diagnostics import Code
from tiledsl.ir.nodes import KernelIR
from tiledsl.verifier.copies import COPIES, is_about_a_copy
from tiledsl.verifier.footprints import sites_of
from tiledsl.verifier.ownership import ROLE_RACES, depends_on_data
from tiledsl.verifier.report import Property, Report
from tiledsl.verifier.symbolic_values import SymbolicValues


def refute_races(kernel: KernelIR, report: Report) -> Report:
    """Try small calls on unproved races. Indices loaded from made-up data prove nothing, so those are left out."""
    doubted = {each.name for each in report.properties if each.verdict == "unknown"} & {ROLE_RACES, COPIES}
    if not doubted or report.verdict == "refuted":
        return report
    from tiledsl.verifier.counterexamples import Calls, first_collision  # A proof need not load the interpreter.

    symbolic = SymbolicValues(kernel)
    sites = (site for site in sites_of(kernel) if not depends_on_data(site, symbolic))
    if not (found := first_collision(kernel, Calls(symbolic).across_the_grid(), sites, Code.RACE)):
        return report
    counterexample, observed = found
    if (name := COPIES if is_about_a_copy(observed) else ROLE_RACES) not in doubted:
        return report
    places = {observed.location, *(each.location for each in observed.related)}
    refuted = Property(name, "refuted", witness=counterexample)
    others = (each for each in report.diagnostics if not (each.code == Code.UNPROVED and each.location in places))
    return Report(tuple(refuted if each.name == name else each for each in report.properties), (*others, observed))
