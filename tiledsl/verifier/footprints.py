"""The elements of global memory that an access may touch, and interval proofs that two accesses are disjoint.

On each axis an access touches the window `term + [low, high]`. For `c[m, n]` with tiles of 128 rows, axis 0 is
`128 * m + [0, 127]`. Two grid iterations that touch one element then have the same `m`, because the window is no wider
than the step: the element *pins* `m`. Grid iterations are disjoint when the element pins every axis of the grid.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tiledsl.ir.control_flow import controls
from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.table import is_atomic, writes_global
from tiledsl.ir.types import ArrayType
from tiledsl.passes.analysis.references import Index, Reference, access_target
from tiledsl.verifier.symbolic_values import SymbolicValues, is_integer_scalar, memory_of
from tiledsl.verifier.terms import Atom, Bounds, Term, term_of


@dataclass(frozen=True, eq=False)
class Site:
    op: Op
    target: Value
    reference: Reference
    array: Value
    """The parameter or scratch array. Identical parameters are one."""
    role: Op | None

    @property
    def writes(self) -> bool:
        return writes_global(self.op)

    @property
    def mask(self) -> Value | None:
        return None if self.op.name == "copy_async" else self.op.operands[1 if self.op.name == "load" else -1]

    @property
    def is_atomic(self) -> bool:
        return is_atomic(self.op) or bool(self.op.attrs.get("add"))

    @property
    def replicas(self) -> int:
        return int(self.role.attrs["replicas"]) if self.role else 1

    def conflicts_with(self, other: Site) -> bool:
        return self.array is other.array and (self.writes or other.writes) and not (self.is_atomic and other.is_atomic)


@dataclass(frozen=True)
class _Window:
    term: Term
    """The part of the index that is constant throughout a grid iteration."""
    low: float
    high: float


def sites_of(kernel: KernelIR, written_only: bool = True) -> list[Site]:
    """The accesses to arrays that the kernel writes, or all."""
    sites = [
        Site(op, ref, Reference.of(ref), memory_of(ref, kernel), top if top.name == "role" else None)
        for top in kernel.body.ops
        for op in top.walk()
        if (ref := access_target(op))
    ]
    written = {site.array for site in sites if site.writes}
    return [site for site in sites if site.array in written or not written_only]


class Footprints:
    def __init__(self, symbolic: SymbolicValues) -> None:
        self._symbolic, self._algebra = symbolic, symbolic.algebra
        grids = [op for op in symbolic.kernel.body.walk() if op.name == "grid"]
        counts = [symbolic.of(count) for grid in grids[:1] for count in controls(grid)]
        self._counts = {self._algebra.variable(("axis", axis), (0, math.inf)): n for axis, n in enumerate(counts)}
        self._places = {
            symbolic.of(arg).form[0][0]: term_of(axis)
            for grid in grids
            for arg, axis in zip(grid.regions[0].args, self._counts, strict=False)
        }
        self._renamed: dict[Atom, Term] = {}
        self._windows: dict[tuple[Site, int | None], list[_Window | None]] = {}

    def iterations_keep_apart(self, one: Site, other: Site) -> bool:
        pairs = self._paired(one, None, other, None)
        pinned = {axis for axis, count in self._counts.items() if count.bounds()[1] <= 1}
        pinned.update(axis for axis, _ in set(self._guards(one)) & set(self._guards(other)))
        while True:
            found = set(pinned)
            for a, b in pairs:
                if self._are_disjoint(a, b, pinned):
                    return True
                found.update(self._pinned_by(a, b, pinned))
            found.update(self._implied(found))
            if found == pinned:
                return pinned.issuperset(self._counts)
            pinned = found

    def keep_apart_within_iteration(self, one: Site, replica: int, other: Site, other_replica: int) -> bool:
        pairs = self._paired(one, replica, other, other_replica)
        return any(self._are_disjoint(a, b, set(self._counts)) for a, b in pairs)

    def _paired(self, one: Site, i: int | None, other: Site, j: int | None) -> list[tuple[_Window, _Window]]:
        arrays = [_unwindowed(site.reference.array) for site in (one, other)]
        if any(array.made_by("restride") for array in arrays):
            first, second = (self._term(array) for array in arrays)
            if first != second or first.variables or self._may_repeat(arrays[0]):
                return []
        return [(a, b) for a, b in zip(self._footprint(one, i), self._footprint(other, j), strict=True) if a and b]

    def _may_repeat(self, view: Value) -> bool:
        """Whether a `restride` may name an element twice. Strides computed by `stride`, `%` or `//` are trusted."""
        assert view.op and isinstance(view.type, ArrayType)
        numbers, rank = view.op.operands[1:], view.type.rank
        if any(value.made_by("stride", "mod", "floordiv") for value in self._symbolic.uses.sources(numbers[rank:])):
            return False
        terms, extent = [*map(self._symbolic.of, numbers)], Term(1)
        axes = [(size, stride) for size, stride in zip(terms[:rank], terms[rank:], strict=True) if size.bounds()[1] > 1]
        while wider := [axis for axis in axes if (axis[1] - extent).bounds()[0] >= 0]:
            axes.remove(least := min(wider, key=lambda axis: (axis[1] - extent).bounds()[::-1]))
            extent = self._algebra.product(*least)
        return bool(axes)

    def _term(self, value: Value) -> Term:
        """A value's term, with each role's grid indices replaced by variables that all roles share."""
        return self._rename(self._symbolic.of(value))

    def _rename(self, term: Term) -> Term:
        for atom, _ in term.form:
            if atom not in self._renamed:
                plain = self._places.get(atom) or term_of(atom)
                rebuilt = atom.args and atom not in self._places
                self._renamed[atom] = self._algebra.rebuild(atom, [*map(self._rename, atom.args)]) if rebuilt else plain
        return sum((self._renamed[atom] * factor for atom, factor in term.form), Term(term.constant))

    def _footprint(self, site: Site, replica: int | None) -> list[_Window | None]:
        if (site, replica) not in self._windows:
            indices = enumerate(site.reference.indices)
            self._windows[site, replica] = [self._window(site, replica, axis, index) for axis, index in indices]
        return self._windows[site, replica]

    def _window(self, site: Site, replica: int | None, axis: int, index: Index) -> _Window | None:
        symbolic = self._symbolic
        if not (form := symbolic.ranges.affine(index.start)):
            return None
        term = sum((self._term(value) * factor for value, factor in form.terms.items()), Term(form.constant))
        array = site.reference.array
        while window := array.made_by("window"):
            term, array = term + self._term(window.operands[1]) * (window.attrs["axis"] == axis), window.operands[0]
        if replica is not None:
            term = self._algebra.substitute(term, {symbolic.replica: Term(replica)})
        term = self._join_digits(term)
        steady = Term(0, tuple(part for part in term.form if term_of(part[0]).variables.issubset(self._counts)))
        low, high = (term - steady).bounds(lambda atom: self._bounds(atom, site.role))
        spread = form.spread(index.start.shape)
        return _Window(
            steady, low + spread.low, high + spread.high + (index.span.attrs["size"] - 1 if index.span else 0)
        )

    def _bounds(self, atom: Atom, role: Op | None = None) -> Bounds:
        if atom is self._symbolic.replica and role:
            return 0, role.attrs["replicas"] - 1
        if atom in self._counts:
            return 0, self._counts[atom].bounds()[1] - 1
        if atom.kind == "variable" and isinstance(loop := atom.label, Op) and loop.name == "for":
            start, stop, step = map(self._symbolic.of, loop.operands[:3])
            if not step.form and step.constant:
                length = self._most((stop - start) * (1 if step.constant > 0 else -1))
                return 0, max(length - 1, 0) // abs(step.constant) if length < math.inf else length
        return atom.bounds

    def _most(self, term: Term) -> float:
        self._algebra.spend(1 + len(term.form))
        for atom, factor in term.form:
            if atom.kind == "minimum" and factor > 0:
                return min(self._most(term + (arg - term_of(atom)) * factor) for arg in atom.args)
        return term.bounds()[1]

    def _join_digits(self, term: Term) -> Term:
        """Make a flattened index `b * H + h`, with `h` below `H`, one atom, which pins both `b` and `h`."""
        for product, factor in term.form:
            for low, count in self._counts.items():
                if product.kind == "product" and count in product.args and term.factor(low) == factor:
                    high = product.args[product.args[0] == count]
                    digits = self._algebra.opaque("digits", [high, term_of(low)], (0, math.inf))
                    return self._join_digits(term + (digits - term_of(product) - term_of(low)) * factor)
        return term

    def _is_fixed(self, atom: Atom, pinned: set[Atom]) -> bool:
        return atom in pinned or term_of(atom).variables <= pinned

    def _split(self, window: _Window, pinned: set[Atom]) -> tuple[Term, Term]:
        """The part of a window's term that is equal in both grid iterations, and the rest."""
        fixed = Term(0, tuple(part for part in window.term.form if self._is_fixed(part[0], pinned)))
        return fixed, window.term - fixed

    def _are_disjoint(self, a: _Window, b: _Window, pinned: set[Atom]) -> bool:
        (fixed_a, rest_a), (fixed_b, rest_b) = self._split(a, pinned), self._split(b, pinned)
        (low_a, high_a), (low_b, high_b) = rest_a.bounds(self._bounds), rest_b.bounds(self._bounds)
        least, most = (fixed_b - fixed_a).bounds()
        return least + low_b + b.low > high_a + a.high or most + high_b + b.high < low_a + a.low

    def _pinned_by(self, a: _Window, b: _Window, pinned: set[Atom]) -> Iterator[Atom]:
        (fixed_a, rest_a), (fixed_b, rest_b) = self._split(a, pinned), self._split(b, pinned)
        for atom, factor in rest_a.form if fixed_a == fixed_b else ():
            (low_a, high_a), (low_b, high_b) = (
                (r - term_of(atom) * factor).bounds(self._bounds) for r in (rest_a, rest_b)
            )
            width = max(high_a + a.high - low_b - b.low, high_b + b.high - low_a - a.low)
            if rest_b.factor(atom) == factor and width < abs(factor):
                yield atom

    def _implied(self, pinned: set[Atom]) -> Iterator[Atom]:
        """What else these atoms pin: `i // H` and `i % H` pin `i`, and a flattened index pins its parts."""
        divisions = {division for atom in pinned if (division := _division(atom))}
        wholes = [arg for atom in pinned if atom.label == "digits" for arg in atom.args]
        wholes += [x for kind, x, by in divisions if kind == "quotient" and ("remainder", x, by) in divisions]
        yield from (whole.form[0][0] for whole in wholes if len(whole.form) == 1)

    def _guards(self, site: Site) -> Iterator[tuple[Atom, Term]]:
        """The axes that a branch around the access holds to one value, as `if n == 0` does."""
        for x, y in equalities_around(site.op, self._symbolic):
            difference = self._term(x) - self._term(y)
            if (
                len(axes := [atom for atom, _ in difference.form if not self._is_fixed(atom, set())]) == 1
                and axes[0] in self._counts
            ):
                yield axes[0], difference * (1 if difference.factor(axes[0]) > 0 else -1)


def equalities_around(op: Op, symbolic: SymbolicValues) -> Iterator[tuple[Value, Value]]:
    """Pairs of integers that must be equal for an operation to run."""
    for branch in symbolic.uses.ancestors(op):
        if branch.name == "if" and symbolic.uses.lift(op, branch.regions[0]):
            yield from (sides for sides in equations(branch.operands[0]) if is_integer_scalar(sides[0]))


def equations(condition: Value) -> Iterator[tuple[Value, Value]]:
    """The sides of each `==` among the conditions that `&` joins."""
    conditions, seen = [condition], set()
    for each in conditions:
        if each not in seen and (op := each.made_by("and", "eq")):
            seen.add(each)
            if op.name == "eq":
                yield op.operands[0], op.operands[1]
            else:
                conditions += op.operands


def _unwindowed(array: Value) -> Value:
    while window := array.made_by("window"):
        array = window.operands[0]
    return array


def _division(atom: Atom) -> tuple[str, Term, Term] | None:
    if atom.kind in ("quotient", "remainder") and isinstance(atom.label, int):
        return atom.kind, atom.args[0], Term(atom.label)
    name = atom.label[0] if isinstance(atom.label, tuple) else None
    if name in ("floordiv", "mod") and not atom.args[1].variables:
        return "quotient" if name == "floordiv" else "remainder", atom.args[0], atom.args[1]
    return None
