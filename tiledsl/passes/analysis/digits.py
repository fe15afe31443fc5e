"""Delinearization: a vector of indices as a polynomial of scalars, and of the mixed-radix digits of a run of positions.

With `i = m.start + arange(128)`, the vector `2 * (i // Q % P) + r - 1` is `2 * Digit(i, below=Q, above=P * Q) + r - 1`.
That holds modulo 2^64. A narrower operation that may wrap is not looked into.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from tiledsl.ir.dtypes import int64
from tiledsl.ir.nodes import Value
from tiledsl.passes.analysis.ranges import RangeAnalysis, transfer

POSITION = "position"
"""The atom for an element's place in its vector."""
_MAX_DEPTH, _MAX_TERMS = 24, 16


@dataclass(frozen=True)
class Product:
    constant: int = 1
    atoms: frozenset[tuple[Hashable, int]] = frozenset()
    """Each with its power."""

    @staticmethod
    def of(atom: Hashable) -> Product:
        return Product(1, frozenset({(atom, 1)}))

    def __mul__(self, other: Product) -> Product:
        powers = Counter(dict(self.atoms)) + Counter(dict(other.atoms))
        return Product(self.constant * other.constant, frozenset(powers.items()))

    def over(self, other: Product) -> Product | None:
        """The quotient, if `other` is a factor."""
        mine, theirs = Counter(dict(self.atoms)), Counter(dict(other.atoms))
        if not other.constant or self.constant % other.constant or theirs - mine:
            return None
        return Product(self.constant // other.constant, frozenset((mine - theirs).items()))


@dataclass(frozen=True)
class Polynomial:
    terms: frozenset[Product] = frozenset()

    @staticmethod
    def of(*products: Product) -> Polynomial:
        sums: Counter[frozenset[tuple[Hashable, int]]] = Counter()
        for each in products:
            sums[each.atoms] += each.constant
        return Polynomial(frozenset(Product(constant, atoms) for atoms, constant in sums.items() if constant))

    def __add__(self, other: Polynomial | int) -> Polynomial:
        return Polynomial.of(*self.terms, *_terms(other))

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        return self + Polynomial.of(*_terms(other)) * -1

    def __mul__(self, other: Polynomial | int) -> Polynomial:
        return Polynomial.of(*(x * y for x in self.terms for y in _terms(other)))

    @property
    def constant(self) -> int | None:
        return None if any(each.atoms for each in self.terms) else sum(each.constant for each in self.terms)

    def split(self) -> tuple[Hashable, int, Polynomial] | None:
        """As `factor * atom + scalars`, if just one term varies along the vector, and that is linear."""
        varying = [each for each in self.terms if any(not isinstance(atom, Value) for atom, _ in each.atoms)]
        if len(varying) != 1 or sum(power for _, power in varying[0].atoms) != 1:
            return None
        return next(iter(varying[0].atoms))[0], varying[0].constant, Polynomial(self.terms - {varying[0]})


def _terms(value: Polynomial | int) -> Iterable[Product]:
    return value.terms if isinstance(value, Polynomial) else [Product(value)]


@dataclass(frozen=True)
class Digit:
    """`(first + POSITION) % above // below`, of a dividend that is not negative, by divisors that are positive."""

    first: Polynomial
    below: Product
    above: Product | None


class Delinearizer:
    """`nonzero` holds the scalars that are known not to be 0 where the vectors are used."""

    def __init__(self, ranges: RangeAnalysis, nonzero: set[Value]) -> None:
        self._ranges, self._nonzero = ranges, nonzero
        self._known: dict[Value, Polynomial | None] = {}

    def of(self, value: Value, depth: int = 0) -> Polynomial | None:
        if value not in self._known:
            found = self._expanded(value, depth) if value.dtype.is_integer and depth < _MAX_DEPTH else None
            if found is None or len(found.terms) > _MAX_TERMS:
                is_atom = value.is_scalar and value.dtype.is_integer and self._ranges.of(value).high < 2**63
                found = Polynomial.of(Product.of(value)) if is_atom else None
            self._known[value] = found
        return self._known[value]

    def _expanded(self, value: Value, depth: int) -> Polynomial | None:
        if value.constant is not None:
            return Polynomial() + int(value.constant)
        if not (op := value.op) or math.prod(value.shape) != max(value.shape, default=1):
            return None
        if op.name == "iota":
            return Polynomial.of(Product.of(POSITION))
        if op.name not in ("add", "sub", "mul", "floordiv", "mod", "cast", "reshape"):
            return None
        if not (value.dtype == int64 and op.name in ("add", "sub", "mul")) and not self._is_exact(value):
            return None
        # A vector of one element would be broadcast, and a scalar is no digit.
        if any(each.is_tile and math.prod(each.shape) != math.prod(value.shape) for each in op.operands):
            return None
        x, y = self.of(op.operands[0], depth + 1), self.of(op.operands[-1], depth + 1)
        if x is None or y is None or (value.is_scalar and op.operands[0].is_tile):
            return None
        if op.name in ("floordiv", "mod"):
            return self._digit(op.name, x, *op.operands) if value.is_tile else None
        return {"add": x + y, "sub": x - y, "mul": x * y}.get(op.name, x)

    def _is_exact(self, value: Value) -> bool:
        assert value.op
        if not all(each.dtype.is_integer for each in value.op.operands) or value.op.attrs.get("saturate"):
            return False
        known = transfer(value.op, [self._ranges.of(each) for each in value.op.operands])
        return known is not None and known.inside(*value.dtype.limits)

    def _digit(self, name: str, x: Polynomial, dividend: Value, divisor: Value) -> Polynomial | None:
        parts, by = x.split(), self.divisor(divisor)
        if not parts or not by or parts[1] != 1 or self._ranges.of(dividend).low < 0:
            return None
        atom, _, rest = parts
        if not isinstance(atom, Digit):
            atom = Digit(rest, Product(), None)
        elif rest.terms:
            return None
        below = atom.below * by
        if atom.above and not atom.above.over(below):
            return None
        digit = Digit(atom.first, below, atom.above) if name == "floordiv" else Digit(atom.first, atom.below, below)
        return Polynomial.of(Product.of(digit))

    def divisor(self, value: Value) -> Product | None:
        """A scalar as a product of positive factors."""
        if not value.is_scalar or (known := self._ranges.of(value)).low < 0 or known.high >= 2**63:
            return None
        if value.constant is not None:
            return Product(int(value.constant)) if value.constant else None
        if (op := value.made_by("mul")) and self._is_exact(value):
            x, y = map(self.divisor, op.operands)
            return x * y if x and y else None
        return Product.of(value) if known.low or value in self._nonzero else None
