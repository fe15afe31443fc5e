"""Edits to IR text that are certain to remove a fault.

Waiting for one's own dot or store can neither hang nor change a result, so adding such a wait is always safe.
"""

from __future__ import annotations

import linecache
import re

from tiledsl.diagnostics import Edit
from tiledsl.ir.types import RefType
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.verifier.rules import Fault, Kind


def missing_wait(fault: Fault, uses: Uses) -> tuple[Edit, ...]:
    work = fault.op if fault.kind is Kind.NEVER_AWAITED else fault.other
    if fault.kind not in (Kind.STILL_READ, Kind.RELEASED_EARLY, Kind.NEVER_AWAITED) or not work or not work.location:
        return ()
    is_dot, name, (file, line) = work.name == "dot_async", work.result.name, (work.location.file, work.location.line)
    # In Python the call is spelled `tile.dot_async`, so this matches IR text alone.
    call = rf"([ \t]*){re.escape(name or '')}\s*(:[^=]*)?= {work.name}\(.*\)[^()]*"
    match = re.fullmatch(call, source := linecache.getline(file, line))
    if not (
        match and source.count("(") == source.count(")") and (is_dot or isinstance(work.operands[1].type, RefType))
    ):
        return ()
    ops, line = uses.block[work].ops, line + 1
    if fault.op in ops[ops.index(work) + 1 :] and fault.op.location:
        between = ops[ops.index(work) + 1 : ops.index(fault.op)]
        starts_line = not linecache.getline(file, fault.op.location.line)[: fault.op.location.column - 1].strip()
        if starts_line and all(result.name != name for op in between for result in op.results):
            line = fault.op.location.line
    return (Edit(file, line, line, f"{match[1]}{'retire' if is_dot else 'await'}({name})\n"),)
