"""A kernel as a function of its tile sizes, recovered from traces at a few of them.

Traces at BM = 128 and at BM = 64 have the same operations, and differ in some numbers:

    acc: f32[128, 128]     m = mul(i, 128)     cdiv(M, 128)
    acc: f32[64, 128]      m = mul(i, 64)      cdiv(M, 64)     =>     acc: f32[BM, 128] ...

Each number is taken to be a product of powers of the sizes, a count of tiles along a static axis, or else linear in the
sizes. Further traces find which sizes the kernel accepts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.types import RefType, TileType
from tiledsl.passes import pipeline
from tiledsl.passes.scheduler.cost_model.counting import Counts
from tiledsl.targets import Target

Sizes = Mapping[str, Counts]
_Place = tuple[Op | Value, int]
"""An operation's constant operand, or a value's dimension."""
_GRAINS = (8, 16, 32, 64)


@dataclass(frozen=True)
class Fit:
    base: float
    terms: tuple[tuple[str, int, float], ...] = ()
    """A size's name, its value in the base trace, and its exponent or slope."""
    is_product: bool = True

    def __call__(self, sizes: Sizes) -> Counts:
        if not self.terms:
            return self.base
        if self.is_product:
            exact = self.base * math.prod((sizes[name] / at) ** power for name, at, power in self.terms)
        else:
            exact = self.base + sum((sizes[name] - at) * slope for name, at, slope in self.terms)
        return np.ceil(exact - 1e-6).astype(np.int64)

    @property
    def names(self) -> set[str]:
        return {name for name, _, _ in self.terms}


def _numbers(kernel: KernelIR) -> tuple[list[Hashable], dict[_Place, int]]:
    """An outline, which is equal for kernels that differ only in their numbers, and those numbers."""
    outline: list[Hashable] = []
    numbers: dict[_Place, int] = {}
    for op in (op for op in kernel.body.walk() if op.name != "constant"):
        values = [*op.results, *(arg for region in op.regions for arg in region.args)]
        shaped = [value for value in values if isinstance(value.type, TileType | RefType)]
        constants = {n: v.constant for n, v in enumerate(op.operands) if type(v.constant) is int}
        outline.append((op.name, len(op.operands), *constants, *((v.dtype.name, len(v.shape)) for v in shaped)))
        numbers |= {(op, n): int(constant or 0) for n, constant in constants.items()}
        numbers |= {(value, dim): size for value in shaped for dim, size in enumerate(value.shape)}
    return outline, numbers


class Family:
    """`trace` gives the kernel at some sizes, or None if it refuses them. `kernel` is the one at `base`."""

    def __init__(
        self,
        kernel: KernelIR,
        target: Target,
        base: Mapping[str, int],
        trace: Callable[[Mapping[str, int]], KernelIR | None],
        fast_math: bool = False,
    ) -> None:
        self.decisions = pipeline.Decisions(target, restructures=True, fast_math=fast_math)
        self._trace = trace
        numbers, probes = self._probe(kernel, base)
        # Tracing merges the scalars of equal sizes, as for a square result, which then look like other operations.
        tied = [name for name in base if name not in probes]
        apart = {**base, **{name: max(base[name] >> 2 * n, 16) for n, name in enumerate(tied)}}
        if apart != base and (other := trace(apart)):
            is_better = len(self._probe(other, apart)[1]) > len(probes)
            numbers, probes = self._probe(other, apart) if is_better else self._probe(kernel, base)
        self.free = list(probes)
        """The sizes that change nothing but numbers."""
        self.fits = {
            place: self._fitted(number, {name: (at, found[n]) for name, (at, found) in probes.items()})
            for n, (place, number) in enumerate(numbers.items())
        }

    def _probe(
        self, kernel: KernelIR, base: Mapping[str, int]
    ) -> tuple[dict[_Place, int], dict[str, tuple[int, list[int]]]]:
        """Make it the base. Gives its numbers, and for each size that it can vary, another value and those numbers."""
        self.kernel, self.base = self._restructured(kernel), base
        self._outline, numbers = _numbers(self.kernel)
        probes: dict[str, tuple[int, list[int]]] = {}
        for name, size in base.items():
            for other in size // 2, 2 * size:
                if name not in probes and other and (found := self._numbers_at(name, other)):
                    probes[name] = other, found
        return numbers, probes

    def _restructured(self, kernel: KernelIR) -> KernelIR:
        """Without CSE, which would merge the tiles of sizes that happen to be equal."""
        return pipeline.run(pipeline.RESTRUCTURE, kernel, self.decisions)

    def _numbers_at(self, name: str, size: int) -> list[int] | None:
        if kernel := self._trace({**self.base, name: size}):
            outline, numbers = _numbers(self._restructured(kernel))
            return list(numbers.values()) if outline == self._outline else None
        return None

    def _fitted(self, number: int, probes: Mapping[str, tuple[int, int]]) -> Fit:
        moved = [(name, self.base[name], at, found) for name, (at, found) in probes.items() if found != number]
        if all(found * number > 0 for *_, found in moved):
            powers = [(name, base, math.log(found / number, at / base)) for name, base, at, found in moved]
            if all(abs(power - round(power)) < 1e-9 for *_, power in powers):
                return Fit(number, tuple((name, base, round(power)) for name, base, power in powers))
        for name, base, at, found in moved * (len(moved) == 1):
            length = min(number * base, found * at)
            if length > 0 and (-(-length // base), -(-length // at)) == (number, found):
                return Fit(length / base, ((name, base, -1),))
        return Fit(
            number, tuple((name, base, (found - number) / (at - base)) for name, base, at, found in moved), False
        )

    def dims(self, value: Value) -> tuple[Fit, ...]:
        return tuple(self.fits.get((value, dim), Fit(size)) for dim, size in enumerate(value.shape))

    def accepted(self, name: str, sizes: Sequence[int]) -> list[int]:
        """Those of some ascending `sizes` that the kernel is expected to take, going by a few traces."""
        if name not in self.free:
            return [self.base[name]]
        if any(size.bit_count() > 1 for size in sizes):
            grain = next((grain for grain in _GRAINS if self._follows(name, (self.base[name] | 2 * grain) + grain)), 0)
            sizes = [size for size in sizes if size.bit_count() == 1 or (grain and size % grain == 0)]
        powers = [size for size in sizes if size.bit_count() == 1]
        least, most = (
            next((size for size in order if self._trace({**self.base, name: size})), self.base[name])
            for order in (powers, powers[::-1])
        )
        return [size for size in sizes if least <= size <= most] or [self.base[name]]

    def _follows(self, name: str, size: int) -> bool:
        sizes = {each: np.int64(at) for each, at in {**self.base, name: size}.items()}
        values = {fit: fit(sizes) for fit in set(self.fits.values())}
        return self._numbers_at(name, size) == [values[fit] for fit in self.fits.values()]
