"""Advice on speed. Each piece names the user's line, one cause and a remedy, and is given once."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tiledsl.advice import loops, memory, registers
from tiledsl.advice.findings import Compiled
from tiledsl.advice.memory import second_passes
from tiledsl.advice.registers import idle_sms
from tiledsl.diagnostics import Diagnostic, Related

__all__ = ["Compiled", "advise", "idle_sms", "second_passes"]


def advise(compiled: Compiled) -> list[Diagnostic]:
    finders = (
        *(memory.slow_copies, memory.uncoalesced, memory.conversions),
        *(loops.slow_dots, loops.serial_loops, loops.waiting_loads, loops.loads_beside_dots, loops.costly_maths),
        *(registers.spills, registers.serialised_dots, registers.occupancy),
    )
    return _once(found for finder in finders for found in finder(compiled))


def _once(advice: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Other lines with the same advice become related places of the first."""
    alike: dict[object, dict[object, Diagnostic]] = {}
    for each in advice:
        alike.setdefault((each.code, each.message), {}).setdefault((each.file, each.line), each)
    return [
        replace(first, related=tuple(Related(other.location, "also here") for other in others if other.location))
        for first, *others in (lines.values() for lines in alike.values())
    ]
