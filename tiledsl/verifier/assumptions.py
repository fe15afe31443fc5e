"""The assumptions that several proofs share. Each is reported with the proved properties that depend on it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from tiledsl.ir.control_flow import controls
from tiledsl.ir.nodes import KernelIR
from tiledsl.ir.table import is_control_flow, writes_global
from tiledsl.ir.types import ArrayType
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.verifier.clusters import CLUSTERS
from tiledsl.verifier.copies import COPIES
from tiledsl.verifier.ownership import OWNERSHIP, ROLE_RACES
from tiledsl.verifier.report import BETWEEN, WITHIN, Report
from tiledsl.verifier.termination import TERMINATION


def with_assumptions(kernel: KernelIR, report: Report) -> Report:
    common = [*_assumptions(kernel)]
    properties = []
    for each in report.properties:
        more = (text for text, names in common if each.name in names and each.verdict == "proved")
        properties.append(replace(each, assumptions=tuple(dict.fromkeys((*each.assumptions, *more)))))
    return replace(report, properties=tuple(properties))


def _assumptions(kernel: KernelIR) -> Iterator[tuple[str, Collection[str]]]:
    """Each assumption, with the names of the properties that depend on it."""
    ops = [*kernel.body.walk()]
    names = {op.name for op in ops}
    memory = [OWNERSHIP, COPIES, *[ROLE_RACES] * bool(kernel.roles)]
    control = [CLUSTERS, TERMINATION, *[WITHIN, BETWEEN] * bool(kernel.roles)]
    decisive = Uses(kernel).sources(value for op in ops if is_control_flow(op) for value in controls(op))
    loaded = memory + control * any(value.made_by("load") for value in decisive)
    arrays = [param for param in kernel.params if isinstance(param.type, ArrayType) and not param.type.same_as]
    if len(arrays) > 1 and any(map(writes_global, ops)):
        yield "a written array is not also passed as another argument, unless `same_as` says so", loaded
    yield "nothing else writes the arrays while the kernel runs", loaded
    yield "no index overflows, or is divided by 0", [COPIES]
    if "restride" in names:
        yield "each `restride` stays inside its array, and names no element twice", memory
    if any(op.attrs.get("scope") == "block" for op in ops):
        yield "no other iteration touches an element that an atomic of scope `block` does", [OWNERSHIP]
    if "inline_ptx" in names:
        yield "inline PTX depends only on its inputs, touches no memory and waits for nothing", memory + control
    if "while" in names:
        yield "every `while` loop ends", [BETWEEN]
    if any(op.attrs.get("among") == "warpgroups" for op in ops):
        yield "no warpgroup needs another during its turn; the compiler refuses the kernel otherwise", [BETWEEN]
