"""The work of `tiledsl check`, which loads only what its target needs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tiledsl.cli.files import read_text
from tiledsl.cli.reporting import KERNEL_ERROR, as_misuse, print_json, show, working
from tiledsl.cli.selection import Selection
from tiledsl.diagnostics import Code, Diagnostic, Error
from tiledsl.ir.nodes import KernelIR
from tiledsl.ir.table import has_schedule
from tiledsl.ir.text import parse_kernel
from tiledsl.targets import DEFAULT_ARCH, Target, find_target
from tiledsl.verifier import Property, Report, verify

WRITTEN, SCHEDULED = "as written", "as scheduled"


def check(selection: Selection, serial: bool = False, in_json: bool = False) -> None:

    with working(in_json, verdict="unknown", properties=[]):
        try:
            # IR text with no schedule to find needs neither the front end nor the compiler, which are slow to load.
            target, arch, *others = selection
            plain = target.lower().endswith(".tile") and not any(others)
            reports = _check_text(Path(target), arch, serial) if plain else None
            reports = reports or _check_kernel(selection, serial)
        except Error as fault:
            reports = {WRITTEN: _refusal("types and structure", fault)}
    whole = sum(reports.values(), Report())
    diagnostics = _without_repeats(whole.diagnostics)
    if in_json:
        properties = [{"form": form, **asdict(each)} for form, report in reports.items() for each in report.properties]
        for counterexample in filter(None, (each["witness"] for each in properties)):
            del counterexample["watched"]  # Only the verifier's own replay reads it.
        print_json(diagnostics, verdict=whole.verdict, properties=properties)
    else:
        show(diagnostics)
        print("\n".join([*_summary(reports), f"verdict: {whole.verdict}"]))
    raise SystemExit(KERNEL_ERROR if whole.verdict == "refuted" else 0)


def _check_text(path: Path, arch: str | None, serial: bool) -> dict[str, Report] | None:

    with as_misuse():
        target = find_target(arch or DEFAULT_ARCH)
    kernel = parse_kernel(read_text(path), str(path))
    return {WRITTEN: verify(kernel, target)} if serial or has_schedule(kernel) else None


def _check_kernel(selection: Selection, serial: bool) -> dict[str, Report]:
    from tiledsl.cli.arguments import prepare, traced
    from tiledsl.cli.target import LoadedFormula, load

    if isinstance(found := load(selection.target), LoadedFormula):
        from tiledsl.cli.formulas import prepared

        reports: dict[str, Report] = {}
        for one in prepared(selection, found):
            for each, (kernel, args) in zip(one.compiled, one.calls, strict=True):
                compile = functools.partial(kernel.compile, *args)
                forms = _check_forms(each._specialization.kernel, find_target(each.arch), compile, serial)
                reports |= {f"{each.name}, {form}": report for form, report in forms.items()}
        return reports
    loaded, bound = prepare(selection, found)
    target = find_target(loaded.kernel._options.arch or DEFAULT_ARCH)
    return _check_forms(
        traced(loaded, bound), target, lambda: loaded.kernel.compile(*bound.args, **bound.kwargs), serial
    )


def _check_forms(kernel: KernelIR, target: Target, compile: Callable[[], Any], serial: bool) -> dict[str, Report]:
    written = verify(kernel, target)
    if serial or has_schedule(kernel) or written.verdict == "refuted":
        return {WRITTEN: written}
    try:
        compiled = compile()
    except Error as fault:
        return {WRITTEN: written, SCHEDULED: _refusal("compilation", fault)}
    return {WRITTEN: written, SCHEDULED: verify(compiled._scheduled, target) + Report((), tuple(compiled.advice))}


def _refusal(name: str, fault: Error) -> Report:

    return Report((Property(name, "refuted"),), tuple(fault.diagnostics))


def _without_repeats(diagnostics: tuple[Diagnostic, ...]) -> list[Diagnostic]:
    """Both forms of a kernel can show one mistake, in slightly different words."""
    places = {(each.code, each.location): each for each in reversed(diagnostics) if each.severity == "warning"}
    return [each for each in dict.fromkeys(diagnostics) if places.get((each.code, each.location), each) == each]


def _summary(reports: dict[str, Report]) -> list[str]:
    lines = []
    for form, report in reports.items():
        lines += [f"{form}:"] * (len(reports) > 1)
        doubts = any(each.code in (Code.UNPROVED, Code.INTERNAL) for each in report.diagnostics)
        for each in report.properties:
            notes = [f"assuming {assumption}" for assumption in each.assumptions]
            stopped = each.verdict == "unknown" and report.verdict == "refuted" and not doubts
            notes += ["it can be decided once the errors are mended"] * stopped
            notes += [f"counterexample: {each.witness}", *each.witness.waits] if each.witness else []
            lines += [f"  {each.verdict:8} {each.name}", *(f"{'':13}{note}" for note in notes)]
    return ["".join(character if character.isprintable() else "\ufffd" for character in line) for line in lines]
