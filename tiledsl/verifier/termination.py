"""Whether `while` loops end. One that counts up to a fixed bound does; one that waits for memory may not."""

from __future__ import annotations

from dataclasses import replace

from tiledsl.diagnostics import Code, Diagnostic
from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.types import ArrayType, TileType
from tiledsl.passes.analysis.def_use import controls
from tiledsl.verifier.report import Property, Report, Witness
from tiledsl.verifier.symbolic_values import Meanings, is_whole_number
from tiledsl.verifier.terms import Term, term_of

TERMINATION = "termination"


def check_termination(kernel: KernelIR) -> Report:
    if not (loops := [op for op in kernel.body.walk() if op.name == "while"]):
        return Report()
    meanings = Meanings(kernel, {})
    uncounted = [loop for loop in loops if not _turns_false(controls(loop)[0], loop, meanings, {})]
    doubts = [loop for loop in uncounted if any(map(_is_read, meanings.uses.sources(controls(loop))))]
    assumptions = ["no counter of a `while` loop overflows"] * (len(uncounted) < len(loops))
    for loop in (loop for loop in uncounted if loop not in doubts):
        place = f"of line {loop.location.line}" if loop.location else "that has no counter"
        assumptions.append(f"the `while` loop {place} ends, which depends on no memory")
    found = Property(TERMINATION, "unknown" if doubts else "proved", tuple(dict.fromkeys(assumptions)))
    if doubts and (spin := _first_spin(kernel, meanings)):
        return Report((replace(found, verdict="refuted", witness=spin[0]),), (spin[1],))
    message = "cannot prove that this loop ends, since that depends on values in memory"
    help = "a lock must be released by the iteration that takes it, and no iteration may wait for another to start"
    warnings = (Diagnostic(Code.UNPROVED, message, loop.location, help, severity="warning") for loop in doubts)
    return Report((found,), tuple(warnings))


def _is_read(value: Value) -> bool:
    return isinstance(value.type, TileType) and bool(value.made_by("load", "atomic", "atomic_cas", "read", "await"))


def _turns_false(condition: Value, loop: Op, meanings: Meanings, known: dict[Value, bool]) -> bool:
    """Whether it is false from some trip on."""
    if condition not in known:
        known[condition] = False
        sources = meanings.feeds[condition][1] if condition in meanings.feeds else []
        if op := condition.made_by("and", "or"):
            sides = [_turns_false(side, loop, meanings, known) for side in op.operands]
            known[condition] = any(sides) if op.name == "and" else all(sides)
        elif (op := condition.made_by("lt", "le", "gt", "ge")) and is_whole_number(op.operands[0]):
            x, y = map(meanings.of, op.operands)
            known[condition] = _falls(y - x if op.name[0] == "l" else x - y, loop, meanings)
        elif op := condition.made_by("if"):
            test, then, otherwise = (_turns_false(each, loop, meanings, known) for each in (*op.operands, *sources))
            known[condition] = (test or then) and otherwise
        elif any(condition in region.args for region in loop.regions):
            known[condition] = _turns_false(sources[1], loop, meanings, known)
        else:
            known[condition] = condition.constant is False
    return known[condition]


def _falls(term: Term, loop: Op, meanings: Meanings) -> bool:
    """Whether it is less by a constant on each trip."""
    counters = {atom: atom.label for atom in term.variables if atom.label in loop.regions[0].args}
    definitions = {atom: meanings.definition(meanings.joined[atom]) for atom in counters}
    term = meanings.algebra.substitute(term, {atom: each for atom, each in definitions.items() if each})
    slope = term.factor(trip := meanings.trip(loop))
    labels = (atom.label for atom in (term - term_of(trip) * slope).variables)
    changing = (each is loop or meanings.uses.within(each, loop) for each in labels if isinstance(each, Op | Value))
    return slope < 0 and not any(changing)


def _first_spin(kernel: KernelIR, meanings: Meanings) -> tuple[Witness, Diagnostic] | None:
    """Made-up data can keep a right loop going, such as a search of a full table.

    So a spin counts only if no array of the caller's decides it, or if it ends when all iterations run at once.
    """
    from tiledsl.verifier.counterexamples import Calls, ends_all_at_once, first_failing  # A proof need not load these.

    plain = Calls(kernel, meanings).across_the_grid()
    calls = (replace(call, contents=contents, watched=()) for call in plain for contents in ({}, call.contents))
    if not (found := first_failing(kernel, calls, [Code.DEADLOCK])):
        return None
    witness, observed = found
    loops = [op for op in kernel.body.walk() if op.name == "while" and op.location == observed.location]
    sources = meanings.uses.sources(value for loop in loops for value in controls(loop))
    given = any(isinstance(param.type, ArrayType) and param in sources for param in kernel.params)
    if not loops or (given and not ends_all_at_once(kernel, witness)):
        return None
    return witness, replace(observed, message=f"{observed.message} (with {witness})")
