"""Path constraints: for one path through a kernel, an interval for each linear form that it has tested.

After `0 < K` and `not (64 < K)`, the form `K` lies in [1, 64]. Forms are unrelated to each other, except that a sum is
bounded by its atoms. So some infeasible paths are explored, but no feasible one is left out.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from tiledsl.verifier.terms import UNBOUNDED, Algebra, Atom, Bounds, Cases, Form, Term, term_of

PathConstraints = Mapping[Form, Bounds]


class Undecided(Exception):
    """The path must fork, on whether `test >= 0`."""

    def __init__(self, test: Term) -> None:
        self.test = test


def holds(test: Term, constraints: PathConstraints) -> bool:
    """Whether `test >= 0`."""
    while test.form:
        test, cases = _simplified(test)
        if cases:
            condition, then, otherwise = cases
            test = then if holds(condition, constraints) else otherwise
        elif test.form:
            low, high = _interval(test, constraints)
            if low < 0 <= high:
                raise Undecided(test)
            return low >= 0
    return test.constant >= 0


def plain_tests(test: Term, budget: int = 6) -> Iterator[Term]:
    """The linear tests that `holds` may fork on, down to a depth."""
    if not budget:
        return
    test, cases = _simplified(test)
    for each in cases or ():
        yield from plain_tests(each, budget - 1)
    if test.form and not cases:
        yield test


def form_of(test: Term) -> Form:
    """A form and its negative share one interval."""
    return test.form if test.form[0][1] > 0 else (-test).form


def assuming(constraints: PathConstraints, test: Term, truth: bool) -> PathConstraints:
    """`test` is one of `plain_tests`."""
    test = test if truth else -test - 1
    form = form_of(test)
    low, high = constraints.get(form, UNBOUNDED)
    bounds = (max(low, -test.constant), high) if form == test.form else (low, min(high, test.constant))
    return {**constraints, form: bounds}


def requiring(constraints: PathConstraints, test: Term) -> PathConstraints:
    """Add the constraints that `test >= 0` implies. A disjunction adds none."""
    test, cases = _simplified(test)
    if cases:
        condition, then, otherwise = cases
        if otherwise.bounds()[1] < 0:
            return requiring(requiring(constraints, condition), then)
        return requiring(requiring(constraints, -condition - 1), otherwise) if then.bounds()[1] < 0 else constraints
    return assuming(constraints, test, True) if test.form else constraints


def implies(constraints: PathConstraints, other: PathConstraints) -> bool:
    for form, (least, most) in other.items():
        low, high = _interval(Term(0, form), constraints)
        if low < least or high > most:
            return False
    return True


def join(old: PathConstraints, new: PathConstraints, widen: bool) -> PathConstraints:
    """What both imply. With `widen`, a bound that has moved is dropped, so that a fixed point is reached."""
    result = {}
    for form, (least, most) in old.items():
        low, high = _interval(Term(0, form), new)
        if widen:
            low, high = low if low >= least else -math.inf, high if high <= most else math.inf
        if (bounds := (min(low, least), max(high, most))) != UNBOUNDED:
            result[form] = bounds
    return result


def rewritten(constraints: PathConstraints, algebra: Algebra, values: Mapping[Atom, Term]) -> PathConstraints:
    """The same constraints, after each variable has been replaced by itself plus a constant."""
    result = {}
    for form, (low, high) in constraints.items():
        term = Term(0, form)
        if any(atom.mentions(values) for atom, _ in form):
            term = algebra.substitute(term, values)
        if term.form and form_of(term) == term.form:
            result[term.form] = low - term.constant, high - term.constant
        elif term.form:
            result[form_of(term)] = term.constant - high, term.constant - low
    return result


def _interval(term: Term, constraints: PathConstraints) -> Bounds:
    def of(atom: Atom) -> Bounds:
        low, high = constraints.get(((atom, 1),), UNBOUNDED)
        return max(low, atom.bounds[0]), min(high, atom.bounds[1])

    (least, most), form = term.bounds(of), form_of(term)
    low, high = constraints.get(form, UNBOUNDED)
    low, high = (low, high) if form == term.form else (-high, -low)
    return max(least, low + term.constant), min(most, high + term.constant)


def _simplified(test: Term) -> tuple[Term, Cases | None]:
    """The simplest equivalent test, and its cases. It is asked for often, so the term caches it."""
    if test.simplified is None:
        simplest, cases = test, None
        while simplest.form:
            simplest = _reduced(simplest)
            if (cases := _cases(simplest)) or not (simpler := _without_quotient(simplest)):
                break
            simplest = simpler
        test.simplified = simplest, cases
    return test.simplified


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
