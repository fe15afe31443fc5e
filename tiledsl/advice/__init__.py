"""Advice on speed. Each piece names the user's line, one cause and a remedy, and is given once.

That of `calls` depends on a call's arguments, so it is no part of a compilation.
"""

from __future__ import annotations

from tiledsl.advice import loops, memory, registers
from tiledsl.advice.findings import Compiled, once
from tiledsl.diagnostics import Diagnostic

__all__ = ["Compiled", "advise"]


def advise(compiled: Compiled) -> list[Diagnostic]:
    finders = (
        *(memory.slow_copies, memory.uncoalesced, memory.conversions),
        *(loops.slow_dots, loops.serial_loops, loops.waiting_loads, loops.loads_beside_dots, loops.costly_maths),
        *(registers.spills, registers.serialised_dots, registers.occupancy),
    )
    return once(found for finder in finders for found in finder(compiled))
