"""The verdicts on the protocol: proved by the search, refuted by a witness, or else unknown."""

from __future__ import annotations

from tiledsl.ir.nodes import KernelIR
from tiledsl.verifier.model_checker import ModelChecker
from tiledsl.verifier.programs import ACTIONS
from tiledsl.verifier.report import BETWEEN, WITHIN, Property, Report
from tiledsl.verifier.rules import Fault

_ASSUMPTIONS = ("the integers that decide loops and branches stay below 2^48",)


def check_protocol(kernel: KernelIR) -> Report:
    if not any(op.name in ACTIONS for op in kernel.body.walk()):
        return Report((Property(WITHIN, "proved"), Property(BETWEEN, "proved")))
    search, faults = ModelChecker(kernel), list[Fault]()
    for coarse in True, False:
        if search.run(coarse) and not search.faults:
            return Report((Property(WITHIN, "proved", _ASSUMPTIONS), Property(BETWEEN, "proved", _ASSUMPTIONS)))
        faults = search.faults or faults
    from tiledsl.verifier.refutation import refute  # A proof need not load the interpreter.

    return refute(kernel, search, faults)
