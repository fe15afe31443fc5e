"""Whether `while` loops end. One that counts up to a fixed bound does; one that waits for memory may not."""

from __future__ import annotations

from dataclasses import replace

from tiledsl.diagnostics import Code, Diagnostic
from tiledsl.ir.control_flow import controls
from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.table import is_atomic
from tiledsl.ir.types import ArrayType, TileType
from tiledsl.verifier.report import Counterexample, Property, Report, unproved
from tiledsl.verifier.symbolic_values import SymbolicValues, is_integer_scalar
from tiledsl.verifier.terms import Term, term_of

TERMINATION = "termination"


def check_termination(kernel: KernelIR) -> Report:
    if not (loops := [op for op in kernel.body.walk() if op.name == "while"]):
        return Report()
    symbolic = SymbolicValues(kernel)
    uncounted = [loop for loop in loops if not _turns_false(controls(loop)[0], loop, symbolic, {})]
    doubts = [loop for loop in uncounted if any(map(_is_read, symbolic.uses.sources(controls(loop))))]
    assumptions = ["no counter of a `while` loop overflows"] * (len(uncounted) < len(loops))
    for loop in (loop for loop in uncounted if loop not in doubts):
        place = f"of line {loop.location.line}" if loop.location else "that has no counter"
        assumptions.append(f"the `while` loop {place} ends, which depends on no memory")
    found = Property(TERMINATION, "unknown" if doubts else "proved", tuple(dict.fromkeys(assumptions)))
    if doubts and (spin := _first_spin(symbolic)):
        return Report((replace(found, verdict="refuted", witness=spin[0]),), (spin[1],))
    message = "cannot prove that this loop ends, since that depends on values in memory"
    help = "a lock must be released by the iteration that takes it, and no iteration may wait for another to start"
    return Report((found,), tuple(unproved(message, loop.location, help) for loop in doubts))


def _is_read(value: Value) -> bool:
    return isinstance(value.type, TileType) and bool(value.made_by("load", *is_atomic, "read", "await"))


def _turns_false(condition: Value, loop: Op, symbolic: SymbolicValues, known: dict[Value, bool]) -> bool:
    """Whether the condition is false from some iteration on."""
    if condition not in known:
        known[condition] = False
        sources = symbolic.feeds[condition][1] if condition in symbolic.feeds else []
        if op := condition.made_by("and", "or"):
            sides = [_turns_false(side, loop, symbolic, known) for side in op.operands]
            known[condition] = any(sides) if op.name == "and" else all(sides)
        elif (op := condition.made_by("lt", "le", "gt", "ge")) and is_integer_scalar(op.operands[0]):
            x, y = map(symbolic.of, op.operands)
            known[condition] = _falls(y - x if op.name[0] == "l" else x - y, loop, symbolic)
        elif op := condition.made_by("if"):
            test, then, otherwise = (_turns_false(each, loop, symbolic, known) for each in (*op.operands, *sources))
            known[condition] = (test or then) and otherwise
        elif any(condition in region.args for region in loop.regions):
            known[condition] = _turns_false(sources[1], loop, symbolic, known)
        else:
            known[condition] = condition.constant is False
    return known[condition]


def _falls(term: Term, loop: Op, symbolic: SymbolicValues) -> bool:
    """Whether the term falls by a constant in each iteration."""
    counters = [atom for atom in term.variables if atom.label in loop.regions[0].args]
    definitions = {atom: symbolic.definition(symbolic.joined[atom]) for atom in counters}
    term = symbolic.algebra.substitute(term, {atom: each for atom, each in definitions.items() if each})
    slope = term.factor(iteration := symbolic.iteration(loop))
    labels = (atom.label for atom in (term - term_of(iteration) * slope).variables)
    changing = (each is loop or symbolic.uses.within(each, loop) for each in labels if isinstance(each, Op | Value))
    return slope < 0 and not any(changing)


def _first_spin(symbolic: SymbolicValues) -> tuple[Counterexample, Diagnostic] | None:
    """A counterexample on which a loop spins for ever.

    Made-up data can keep a correct loop going, such as a search of a full table. So a spin counts only if it depends on
    no argument array, or if it ends when all grid iterations run at once.
    """
    from tiledsl.verifier.counterexamples import Calls, ends_all_at_once, first_failing  # A proof need not load these.

    kernel, plain = symbolic.kernel, Calls(symbolic).across_the_grid()
    calls = (replace(call, contents=contents, watched=()) for call in plain for contents in ({}, call.contents))
    if not (found := first_failing(kernel, calls, [Code.DEADLOCK])):
        return None
    counterexample, observed = found
    loops = [op for op in kernel.body.walk() if op.name == "while" and op.location == observed.location]
    sources = symbolic.uses.sources(value for loop in loops for value in controls(loop))
    given = any(isinstance(param.type, ArrayType) and param in sources for param in kernel.params)
    if not loops or (given and not ends_all_at_once(kernel, counterexample)):
        return None
    return counterexample, counterexample.annotate(observed)
