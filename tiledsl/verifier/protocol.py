"""The verdicts on the protocol: proved by the model checker, refuted by a counterexample, or else unknown."""

from __future__ import annotations

from tiledsl.ir.nodes import KernelIR
from tiledsl.verifier.model_checker import ModelChecker
from tiledsl.verifier.programs import ACTIONS
from tiledsl.verifier.report import BETWEEN, WITHIN, Property, Report
from tiledsl.verifier.rules import Fault

_ASSUMPTIONS = ("the integers that decide loops and branches stay below 2^48",)


def check_protocol(kernel: KernelIR, search: bool = True) -> Report:
    if not any(op.name in ACTIONS for op in kernel.body.walk()):
        return Report((Property(WITHIN, "proved"), Property(BETWEEN, "proved")))
    checker, faults = ModelChecker(kernel), list[Fault]()
    for coarse in True, False:
        if checker.run(coarse) and not checker.faults:
            return Report((Property(WITHIN, "proved", _ASSUMPTIONS), Property(BETWEEN, "proved", _ASSUMPTIONS)))
        faults = checker.faults or faults
    from tiledsl.verifier.refutation import refute  # A proof need not load the interpreter.

    return refute(kernel, checker, faults, search)
