"""Sizes that a kernel's assertions accept, and that a test can afford."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from tiledsl.diagnostics import Code, error
from tiledsl.integers import cdiv, round_up
from tiledsl.ir.launch import Expression
from tiledsl.ir.types import ArrayType
from tiledsl.jit.sizes import spell_sizes, typical_sizes
from tiledsl.runtime.arrays import HOST, Array, row_major_strides
from tiledsl.runtime.expressions import evaluate
from tiledsl.testing.subject import Subject

Sizes = Mapping[str, int]
MAX_ELEMENTS = 1 << 24
MAX_BYTES = 8 << 30
_NEARBY = 16
TOLERATED = 100_000
"""Whatever the budget, a case may take this much work so that each of its sizes can exceed one tile."""


def shape_of(type: ArrayType, sizes: Sizes) -> tuple[int, ...]:
    return tuple(sizes[size] if isinstance(size, str) else size or 0 for size in type.shape)


def _conjuncts(condition: Expression) -> Iterator[Expression]:
    if condition[-1].name == "and":
        for number in condition[-1].inputs:
            yield from _conjuncts(condition[: number + 1])
    else:
        yield condition


class SizeSpace:
    """`fixed` sizes never change. `budget` is the most work for one case, as `Survey.work` counts it."""

    def __init__(self, subject: Subject, fixed: Sizes, budget: float) -> None:
        self.subject, self.fixed, self.budget = subject, fixed, budget
        self.tiles = {name: tiles for name, tiles in subject.survey.tiles.items() if name not in fixed}
        self._conditions = [part for check in subject.survey.checks for part in _conjuncts(check.condition)]
        steps = (step for condition in self._conditions for step in condition)
        self._constants = {abs(s.inputs[0]) for s in steps if s.name == "constant" and s.dtype.is_integer}

    def edges(self, name: str) -> list[int]:
        """Sizes at which the number of tiles, or how full the last one is, changes."""
        near = {count * tile + step for tile in self.tiles[name] for count in (1, 2, 3) for step in (-1, 0, 1)}
        return sorted({0, 1, 2, 3} | near)

    def unmet(self, sizes: Sizes) -> int:
        """How many parts of the kernel's assertions fail."""
        arguments: dict[str, object] = dict.fromkeys(self.subject.types, 1) | self.subject.numbers | dict(sizes)
        for name, type in self.subject.arrays.items():
            shape = shape_of(type, sizes)
            arguments[name] = Array(0, type.dtype, shape, row_major_strides(shape), HOST)
        return sum(not evaluate(condition, arguments) for condition in self._conditions)

    def is_affordable(self, sizes: Sizes) -> bool:
        elements = sum(math.prod(shape_of(type, sizes)) for type in self.subject.arrays.values())
        return elements <= MAX_ELEMENTS and self.subject.survey.work(sizes) <= self.budget

    def check_memory(self, sizes: Sizes) -> int:
        """The bytes of the arguments, if the host can be asked to hold them several times over."""
        size = sum(math.prod(shape_of(type, sizes)) * type.dtype.itemsize for type in self.subject.arrays.values())
        if size > MAX_BYTES:
            message = f"at {spell_sizes(sizes)} the arguments are too large: {size >> 30} GiB"
            raise error(Code.LIMIT, message, help=f"give sizes at which they take at most {MAX_BYTES >> 30} GiB")
        return size

    def near(self, wanted: Sizes, keep: Collection[str] = ()) -> dict[str, int] | None:
        """Sizes like `wanted` that are affordable and accepted, if any are found. Those in `keep` change last."""
        sizes = {name: self.fixed[name] if name in self.fixed else wanted[name] for name in self.subject.survey.tiles}
        grown: set[str] = set()
        while True:
            sizes = self._affordable(sizes, keep, grown)
            found = self.accepted(sizes, keep)
            # A size that an assertion forced up stays up, and the other sizes shrink instead.
            if found is None or not (more := {name for name in found if found[name] > sizes[name]} - grown):
                return found
            sizes, grown = found, grown | more

    def _affordable(self, wanted: Sizes, keep: Collection[str], held: Collection[str]) -> dict[str, int]:
        """Halve sizes other than `held` until they are affordable, or each is down to one tile and a bit."""
        sizes = dict(wanted)
        while not self.is_affordable(sizes):
            large = [name for name, tiles in self.tiles.items() if name not in held and sizes[name] > tiles[-1] + 1]
            if not large and self.subject.survey.work(sizes) > max(self.budget, TOLERATED):
                # With many axes, even that is too much. Other cases give each its turn to be long.
                large = [name for name in self.tiles if name not in held and name not in keep and sizes[name] > 3]
            if not large:
                self.check_memory(sizes)
                break
            name = max(large, key=lambda name: (name not in keep, sizes[name] / self.tiles[name][-1]))
            sizes[name] = sizes[name] // 2 + 1
        return sizes

    def typical(self) -> dict[str, int]:
        """The sizes to time at: those that are fixed, and for the rest, large ones that are accepted."""
        kernel = self.subject.kernel
        if (sizes := self.accepted(typical_sizes(self.subject.ir) | dict(self.fixed))) is None:
            message = f"the assertions of `{kernel.name}` refuse these sizes"
            raise error(Code.ASSERTION, message, kernel._source.location)
        return sizes

    def accepted(self, wanted: Sizes, keep: Collection[str] = ()) -> dict[str, int] | None:
        """Change one size at a time, each time so that fewer assertions fail."""
        sizes, names = dict(wanted), sorted(self.tiles, key=lambda name: name in keep)
        while unmet := self.unmet(sizes):
            options = [(name, size) for name in names for size in self._alternatives(name, sizes)]
            options.sort(key=lambda pair: (not pair[1], pair[0] in keep, _distance(pair[1], sizes[pair[0]])))
            better = next((sizes | {n: size} for n, size in options if self.unmet(sizes | {n: size}) < unmet), None)
            if better is None:
                return None
            sizes = better
        return sizes

    def _alternatives(self, name: str, sizes: Sizes) -> Sequence[int]:
        size, others = sizes[name], {size for other, size in sizes.items() if other != name} | self._constants
        found = {*range(size - _NEARBY, size + _NEARBY + 1), *self.edges(name)}
        for other in others - {0}:
            found |= {other - 1, other, other + 1, size // other * other, round_up(size, other)}
            for third in others - {0}:
                found |= {other + third, other - third, other * third, other // third, cdiv(other, third)}
        return sorted(size for size in found if 0 <= size <= MAX_ELEMENTS)


def _distance(size: int, other: int) -> float:
    return abs(math.log((size + 1) / (other + 1)))
