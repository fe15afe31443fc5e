"""Witnesses of races that the text alone leaves open, as when the two accesses are ordered only on some trips."""

from __future__ import annotations

from tiledsl.diagnostics import Code
from tiledsl.ir.nodes import KernelIR
from tiledsl.verifier.copies import COPIES, is_about_a_copy
from tiledsl.verifier.footprints import sites_of
from tiledsl.verifier.ownership import ROLE_RACES, depends_on_data
from tiledsl.verifier.report import Property, Report
from tiledsl.verifier.symbolic_values import Meanings


def refute_races(kernel: KernelIR, report: Report) -> Report:
    """Settle doubts about roles and running copies by small calls. Made-up positions in memory would show nothing."""
    doubted = {each.name for each in report.properties if each.verdict == "unknown"} & {ROLE_RACES, COPIES}
    if not doubted or report.verdict == "refuted":
        return report
    from tiledsl.verifier.counterexamples import Calls, first_collision  # A proof need not load the interpreter.

    meanings = Meanings(kernel, {})
    sites = (site for site in sites_of(kernel) if not depends_on_data(site, meanings))
    if not (found := first_collision(kernel, Calls(kernel, meanings).across_the_grid(), sites, Code.RACE)):
        return report
    witness, observed = found
    if (name := COPIES if is_about_a_copy(observed) else ROLE_RACES) not in doubted:
        return report
    places = {observed.location, *(each.location for each in observed.related)}
    refuted = Property(name, "refuted", witness=witness)
    others = (each for each in report.diagnostics if not (each.code == Code.UNPROVED and each.location in places))
    return Report(tuple(refuted if each.name == name else each for each in report.properties), (*others, observed))
