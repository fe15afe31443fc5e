"""Symbolic integers in a canonical form, a constant plus a linear combination of atoms, so equal values look equal.

In iteration `t` of `for k in range(64, K, 64)`, `k + 192 < K` is `choice(K - 64*t - 257, 1, 0)`: 1 if the first
argument is at least 0, and else 0. An operation that the algebra does not know becomes an opaque atom, an uninterpreted
function: equal operands give equal results. Sums are exact: they do not wrap at 64 bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass

Bounds = tuple[float, float]
UNBOUNDED: Bounds = (-math.inf, math.inf)
MOST_ATOMS = 64
"""In a sum. Multiplying sums out would otherwise square their length each time."""
MOST_WORK = 1_000_000
_HUGE = 1 << 128


@dataclass(frozen=True, eq=False, slots=True)
class Atom:
    """A variable or a nonlinear operation. Atoms are interned: equal atoms of one `Algebra` are one object."""

    kind: str
    label: Hashable
    args: tuple[Term, ...]
    bounds: Bounds
    number: int
    variables: frozenset[Atom]
    """The variables among its arguments, at any depth."""
    depth: int

    def mentions(self, variables: Iterable[Atom]) -> bool:
        return any(variable is self or variable in self.variables for variable in variables)


Form = tuple[tuple[Atom, int], ...]
"""Atoms and their factors, in the order of the atoms' numbers."""


class Term:
    """An immutable sum. Terms are made and hashed so often that a dataclass would double the model checker's time."""

    __slots__ = ("_hash", "_variables", "constant", "form", "simplified")

    def __init__(self, constant: int = 0, form: Form = ()) -> None:
        self.constant, self.form, self._hash = constant, form, hash((constant, form))
        self._variables: frozenset[Atom] | None = None
        self.simplified: tuple[Term, Cases | None] | None = None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self.constant == other.constant and self.form == other.form

    def __add__(self, other: Term | int) -> Term:
        if isinstance(other, int):
            return Term(self.constant + other, self.form)
        if not (self.form and other.form):
            return Term(self.constant + other.constant, self.form or other.form)
        factors = dict(self.form)
        for atom, factor in other.form:
            factors[atom] = factors.get(atom, 0) + factor
        parts = sorted((part for part in factors.items() if part[1]), key=lambda part: part[0].number)
        return Term(self.constant + other.constant, tuple(parts))

    def __mul__(self, times: int) -> Term:
        if times == 1:
            return self
        return Term(self.constant * times, tuple((atom, factor * times) for atom, factor in self.form if times))

    def __neg__(self) -> Term:
        return self * -1

    def __sub__(self, other: Term | int) -> Term:
        return self + -other

    def factor(self, atom: Atom) -> int:
        return next((factor for each, factor in self.form if each is atom), 0)

    def bounds(self, of: Callable[[Atom], Bounds] = lambda atom: atom.bounds) -> Bounds:
        low: float = self.constant
        high: float = self.constant
        for atom, factor in self.form:
            least, most = of(atom)[:: 1 if factor > 0 else -1]
            low, high = low + factor * least, high + factor * most
        return low, high

    @property
    def variables(self) -> frozenset[Atom]:
        if self._variables is None:
            direct = frozenset(atom for atom, _ in self.form if atom.kind == "variable")
            self._variables = direct.union(*(atom.variables for atom, _ in self.form))
        return self._variables

    @property
    def depth(self) -> int:
        return max((atom.depth for atom, _ in self.form), default=0)


Cases = tuple[Term, Term, Term]
ZERO, ONE = Term(0), Term(1)


def term_of(atom: Atom) -> Term:
    return Term(0, ((atom, 1),))


class TooLong(Exception):
    """A proof has used up its budget. Work is counted and not timed, so a verdict is the same on every machine."""


class Algebra:
    """Makes terms, and interns their atoms."""

    def __init__(self) -> None:
        self._atoms: dict[Hashable, Atom] = {}
        self.work = 0

    def spend(self, work: int) -> None:
        self.work += work
        if self.work > MOST_WORK:
            raise TooLong

    def atom(self, kind: str, label: Hashable, args: tuple[Term, ...] = (), bounds: Bounds = UNBOUNDED) -> Atom:
        self.spend(1)
        if not (atom := self._atoms.get((kind, label, args))):
            variables = frozenset[Atom]().union(*(arg.variables for arg in args))
            depth = 1 + max((arg.depth for arg in args), default=0)
            # Bounds are added to infinities, for which they must fit in a float.
            bounds = (
                bounds[0] if abs(bounds[0]) < _HUGE else -math.inf,
                bounds[1] if abs(bounds[1]) < _HUGE else math.inf,
            )
            atom = self._atoms[kind, label, args] = Atom(kind, label, args, bounds, len(self._atoms), variables, depth)
        return atom

    def variable(self, label: Hashable, bounds: Bounds = UNBOUNDED) -> Atom:
        """An atom that `substitute` can replace."""
        return self.atom("variable", label, (), bounds)

    def opaque(self, label: Hashable, args: Iterable[Term] = (), bounds: Bounds = UNBOUNDED) -> Term:
        return term_of(self.atom("opaque", label, tuple(args), bounds))

    def choice(self, test: Term, then: Term = ONE, otherwise: Term = ZERO) -> Term:
        """`then` if `test >= 0`, else `otherwise`."""
        low, high = test.bounds()
        if low >= 0 or then == otherwise:
            return then
        if high < 0:
            return otherwise
        lows, highs = zip(then.bounds(), otherwise.bounds(), strict=True)
        return term_of(self.atom("choice", None, (test, then, otherwise), (min(lows), max(highs))))

    def minimum(self, x: Term, y: Term) -> Term:
        low, high = (y - x).bounds()
        if low >= 0 or high <= 0:
            return x if low >= 0 else y
        x, y = sorted((x, y), key=lambda term: [(atom.number, factor) for atom, factor in term.form])
        # With the constant outside, `min(a + 1, b + 1)` shares its atom with `min(a, b)`.
        args = (x - y.constant, y - y.constant)
        lows, highs = zip(*(arg.bounds() for arg in args), strict=True)
        return term_of(self.atom("minimum", None, args, (min(lows), min(highs)))) + y.constant

    def maximum(self, x: Term, y: Term) -> Term:
        return -self.minimum(-x, -y)

    def product(self, x: Term, y: Term) -> Term:
        if not (x.form and y.form):
            return x * y.constant if x.form else y * x.constant
        if len(x.form) * len(y.form) > MOST_ATOMS:
            return self.opaque("product", (x, y))
        parts = [x * y.constant + (y - y.constant) * x.constant]
        for a, times_a in x.form:
            for b, times_b in y.form:
                args = tuple(map(term_of, sorted((a, b), key=lambda atom: atom.number)))
                bounds = (0, math.inf) if min(a.bounds[0], b.bounds[0]) >= 0 else UNBOUNDED
                parts.append(term_of(self.atom("product", None, args, bounds)) * (times_a * times_b))
        return sum(parts, ZERO)

    def quotient(self, x: Term, divisor: int) -> Term:
        """Rounded down."""
        if divisor <= 0:
            return self.quotient(-x, -divisor) if divisor else ZERO
        multiples = [(atom, n // divisor) for atom, n in x.form if n % divisor == 0]
        if len(multiples) < len(x.form):
            # A test can eliminate two quotients only in the right order, so inner ones stay nested inside this one.
            multiples = [(atom, n) for atom, n in multiples if atom.kind != "quotient"]
        whole = Term(x.constant // divisor, tuple(multiples))
        rest = x - whole * divisor
        low, high = (bound // divisor if math.isfinite(bound) else bound for bound in rest.bounds())
        return whole + (int(low) if low == high else term_of(self.atom("quotient", divisor, (rest,), (low, high))))

    def remainder(self, x: Term, divisor: int) -> Term:
        if divisor <= 0:
            return -self.remainder(-x, -divisor) if divisor else ZERO
        rest = Term(x.constant % divisor, tuple((atom, n % divisor) for atom, n in x.form if n % divisor))
        low, high = rest.bounds()
        if low >= 0 and high < divisor:
            return rest
        return term_of(self.atom("remainder", divisor, (rest,), (0, divisor - 1)))

    def substitute(self, term: Term, values: Mapping[Atom, Term], done: dict[Atom, Term] | None = None) -> Term:
        """Replace variables, all at once. Calls with the same `values` may share `done`."""
        done = {} if done is None else done
        self.spend(1 + len(term.form))
        if term.variables.isdisjoint(values):
            return term
        result = Term(term.constant)
        for atom, factor in term.form:
            if atom not in done:
                if atom.variables.isdisjoint(values):
                    done[atom] = values.get(atom) or term_of(atom)
                else:
                    done[atom] = self.rebuild(atom, [self.substitute(arg, values, done) for arg in atom.args])
            result += done[atom] * factor
        return result

    def rebuild(self, atom: Atom, args: list[Term]) -> Term:
        if atom.kind == "opaque":
            return self.opaque(atom.label, args, atom.bounds)
        rebuilt: Term = getattr(self, atom.kind)(*args, *([atom.label] if atom.label else []))
        return rebuilt
