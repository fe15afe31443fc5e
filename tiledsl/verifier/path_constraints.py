"""What one path through a kernel has learned: an interval for each sum of atoms that it has tested.

After `0 < K` and `not (64 < K)`, the form `K` lies in [1, 64]. Forms are unrelated to each other, except that a sum is
bounded by its atoms. So some paths that cannot happen are explored, but none that can is left out.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from tiledsl.verifier.terms import UNBOUNDED, Algebra, Atom, Bounds, Cases, Form, Term, term_of

Knowledge = Mapping[Form, Bounds]


class Undecided(Exception):
    """The path must fork, on whether `test >= 0`."""

    def __init__(self, test: Term) -> None:
        self.test = test


def holds(test: Term, known: Knowledge) -> bool:
    """Whether `test >= 0`."""
    while test.form:
        test, cases = _opened(test)
        if cases:
            condition, then, otherwise = cases
            test = then if holds(condition, known) else otherwise
        elif test.form:
            low, high = _interval(test, known)
            if low < 0 <= high:
                raise Undecided(test)
            return low >= 0
    return test.constant >= 0


def plain_tests(test: Term, budget: int = 6) -> Iterator[Term]:
    """The tests without cases that `holds` may come to, down to a depth."""
    if not budget:
        return
    test, cases = _opened(test)
    for each in cases or ():
        yield from plain_tests(each, budget - 1)
    if test.form and not cases:
        yield test


def form_of(test: Term) -> Form:
    """A form and its negative share one interval."""
    return test.form if test.form[0][1] > 0 else (-test).form


def assuming(known: Knowledge, test: Term, truth: bool) -> Knowledge:
    """`test` is one of `plain_tests`."""
    test = test if truth else -test - 1
    form = form_of(test)
    low, high = known.get(form, UNBOUNDED)
    return {**known, form: (max(low, -test.constant), high) if form == test.form else (low, min(high, test.constant))}


def requiring(known: Knowledge, test: Term) -> Knowledge:
    """Add what `test >= 0` says for certain. Of a test that can hold in two ways, that is nothing."""
    test, cases = _opened(test)
    if cases:
        condition, then, otherwise = cases
        if otherwise.bounds()[1] < 0:
            return requiring(requiring(known, condition), then)
        return requiring(requiring(known, -condition - 1), otherwise) if then.bounds()[1] < 0 else known
    return assuming(known, test, True) if test.form else known


def implies(known: Knowledge, other: Knowledge) -> bool:
    for form, (least, most) in other.items():
        low, high = _interval(Term(0, form), known)
        if low < least or high > most:
            return False
    return True


def in_common(old: Knowledge, new: Knowledge, widen: bool) -> Knowledge:
    """What both imply. With `widen`, a bound that does not hold is given up, so that joining comes to an end."""
    result = {}
    for form, (least, most) in old.items():
        low, high = _interval(Term(0, form), new)
        if widen:
            low, high = low if low >= least else -math.inf, high if high <= most else math.inf
        if (bounds := (min(low, least), max(high, most))) != UNBOUNDED:
            result[form] = bounds
    return result


def rewritten(known: Knowledge, algebra: Algebra, values: Mapping[Atom, Term]) -> Knowledge:
    """The same knowledge, after each variable has been replaced by itself plus a constant."""
    result = {}
    for form, (low, high) in known.items():
        term = Term(0, form)
        if any(atom.mentions(values) for atom, _ in form):
            term = algebra.substitute(term, values)
        if term.form and form_of(term) == term.form:
            result[term.form] = low - term.constant, high - term.constant
        elif term.form:
            result[form_of(term)] = term.constant - high, term.constant - low
    return result


def _interval(term: Term, known: Knowledge) -> Bounds:
    def of(atom: Atom) -> Bounds:
        low, high = known.get(((atom, 1),), UNBOUNDED)
        return max(low, atom.bounds[0]), min(high, atom.bounds[1])

    (least, most), form = term.bounds(of), form_of(term)
    low, high = known.get(form, UNBOUNDED)
    low, high = (low, high) if form == term.form else (-high, -low)
    return max(least, low + term.constant), min(most, high + term.constant)


def _opened(test: Term) -> tuple[Term, Cases | None]:
    """The simplest test that means the same, and its cases. The search asks often, so a term keeps the answer."""
    if test.opened is None:
        simplest, cases = test, None
        while simplest.form:
            simplest = _reduced(simplest)
            if (cases := _cases(simplest)) or not (simpler := _without_quotient(simplest)):
                break
            simplest = simpler
        test.opened = simplest, cases
    return test.opened


def _reduced(test: Term) -> Term:
    divisor = math.gcd(*(factor for _, factor in test.form))
    return test if divisor == 1 else Term(test.constant // divisor, tuple((a, n // divisor) for a, n in test.form))


def _cases(test: Term) -> Cases | None:
    """A condition, and what `test` is when that holds and when it does not."""
    for atom, factor in test.form:
        if atom.kind == "choice":
            condition, then, otherwise = atom.args
        elif atom.kind == "minimum" and not atom.args[0].form:
            # A minimum of two unknowns stays whole: its cases would multiply the paths, and roles agree on it anyway.
            condition, (then, otherwise) = atom.args[1] - atom.args[0], atom.args
        else:
            continue
        rest = test - term_of(atom) * factor
        return condition, rest + then * factor, rest + otherwise * factor
    return None


def _without_quotient(test: Term) -> Term | None:
    """`t < cdiv(K, 64)` is `64 * t < K`."""
    for atom, factor in test.form:
        if atom.kind == "quotient" and abs(factor) == 1:
            assert isinstance(atom.label, int)
            rest = (test - term_of(atom) * factor) * atom.label
            return rest + atom.args[0] if factor > 0 else rest - atom.args[0] + (atom.label - 1)
    return None
