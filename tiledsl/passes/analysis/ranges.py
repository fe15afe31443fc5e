"""Range and divisibility analysis: each integer's bounds, a divisor, and its affine form.

The facts come from the parameters' types and from `require`, both of which the launcher checks. They hold for every
element of a tile. In `for n in tiles(K, 64)`, the tile `n.index[None, :]` is `n.start + 1 * (position on axis 1)`,
where `n.start` is a multiple of 64 between 0 and K's greatest value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tiledsl.integers import cdiv
from tiledsl.ir.control_flow import loop_indices
from tiledsl.ir.launch import Expressions
from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.types import ArrayType, Shape, TileType
from tiledsl.targets import VECTOR_BYTES

MAX_SIZE = 1 << 56
"""No array has more elements along an axis. The launcher cannot be given one that has."""
MAX_TRIP_COUNT = 1 << 48
"""No loop or axis of a grid with more iterations than this ever finishes."""
FAR = 1 << 61
"""A position beyond this is as good as infinite, so it can be clamped before it takes part in a sum."""
_MAX_TERMS = 8


@dataclass(frozen=True)
class Range:
    low: int
    high: int
    divisor: int = 1
    """0 when the value is zero, which every number divides."""

    def __and__(self, other: Range) -> Range:
        return Range(max(self.low, other.low), min(self.high, other.high), math.lcm(self.divisor, other.divisor))

    def __or__(self, other: Range) -> Range:
        return Range(min(self.low, other.low), max(self.high, other.high), math.gcd(self.divisor, other.divisor))

    def __add__(self, other: Range) -> Range:
        return Range(self.low + other.low, self.high + other.high, math.gcd(self.divisor, other.divisor))

    def __mul__(self, other: Range) -> Range:
        corners = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        return Range(min(corners), max(corners), self.divisor * other.divisor)

    def __neg__(self) -> Range:
        return Range(-self.high, -self.low, self.divisor)

    def inside(self, low: int, high: int) -> bool:
        return low <= self.low and self.high <= high


def exactly(number: int) -> Range:
    return Range(number, number, abs(number))


@dataclass(frozen=True)
class Affine:
    """`constant + sum(factor * scalar) + sum(step * position along an axis)`, with no overflow."""

    constant: int = 0
    terms: dict[Value, int] = field(default_factory=dict)
    steps: dict[int, int] = field(default_factory=dict)

    def __add__(self, other: Affine) -> Affine:
        terms = {v: n for v in self.terms | other.terms if (n := self.terms.get(v, 0) + other.terms.get(v, 0))}
        steps = {d: n for d in self.steps | other.steps if (n := self.steps.get(d, 0) + other.steps.get(d, 0))}
        return Affine(self.constant + other.constant, terms, steps)

    def __mul__(self, factor: int) -> Affine:
        terms, steps = {v: n * factor for v, n in self.terms.items()}, {d: n * factor for d, n in self.steps.items()}
        return Affine() + Affine(self.constant * factor, terms, steps)

    def spread(self, shape: Shape) -> Range:
        """The range of the part that varies within a tile."""
        return sum((Range(0, shape[dim] - 1) * exactly(step) for dim, step in self.steps.items()), exactly(0))


def _divide(x: Range, y: Range, up: bool) -> Range | None:
    if y.low < 1:
        return Range(0, x.high) if x.low >= 0 and y.low >= 0 else None
    corners = [cdiv(a, b) if up else a // b for a in (x.low, x.high) for b in (y.low, y.high)]
    exact = y.low == y.high and x.divisor % y.low == 0
    return Range(min(corners), max(corners), x.divisor // y.low if exact else 1)


def _remainder(x: Range, y: Range) -> Range | None:
    high = min(y.high - 1, x.high) if x.low >= 0 else y.high - 1
    return Range(0, max(high, 0), math.gcd(x.divisor, y.divisor)) if y.low >= 0 else None


def _bitwise(x: Range, y: Range) -> Range | None:
    return Range(0, (1 << max(x.high, y.high).bit_length()) - 1) if min(x.low, y.low) >= 0 else None


_TRANSFER: dict[str, Callable[..., Range | None]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x + -y,
    "mul": lambda x, y: x * y,
    "neg": lambda x: -x,
    "minimum": lambda x, y: replace(x | y, high=min(x.high, y.high)),
    "maximum": lambda x, y: replace(x | y, low=max(x.low, y.low)),
    "floordiv": lambda x, y: _divide(x, y, up=False),
    "cdiv": lambda x, y: _divide(x, y, up=True),
    "mod": _remainder,
    "and": lambda x, y: Range(0, y.high) if y.low >= 0 else None,
    "or": _bitwise,
    "xor": _bitwise,
    "shr": lambda x, y: Range(min(x.low, 0) >> min(max(y.low, 0), 64), max(x.high, 0) >> min(max(y.low, 0), 64)),
    "shl": lambda x, y: x * Range(1 << y.low, 1 << y.high, 1 << y.low) if y.inside(0, 64) else None,
    "where": lambda _, x, y: x | y,
    **dict.fromkeys(("cast", "broadcast", "reshape", "transpose", "slice", "convert"), lambda x: x),
}
OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq"}


def transfer(op: Op, operands: Sequence[Range]) -> Range | None:
    """The range of an integer operation's result before it wraps, if that follows from those of its operands."""
    if op.name not in _TRANSFER or not op.result.dtype.is_integer:
        return None
    known, (low, high) = _TRANSFER[op.name](*operands), op.result.dtype.limits
    if known and op.attrs.get("saturate") and not known.inside(low, high):
        return Range(*(min(max(bound, low), high) for bound in (known.low, known.high)))
    return known


def _is_integer(value: Value) -> bool:
    return isinstance(value.type, TileType) and not value.dtype.is_float


class RangeAnalysis:
    def __init__(self, kernel: KernelIR, known: Mapping[Value, int] | None = None) -> None:
        """With the `known` values of one call, the facts hold for that call alone."""
        self.expressions, self.sizes = Expressions(kernel), kernel.sizes
        self._ranges = {value: exactly(number) for value, number in (known or {}).items()}
        self._forms: dict[Value, Affine] = {}
        for param in kernel.params:
            if isinstance(array := param.type, ArrayType):
                for axis, size in enumerate(array.shape):
                    if isinstance(size, str):
                        row = VECTOR_BYTES // array.dtype.itemsize if array.whole else 1 + array.even
                        divisor = row if axis == array.unit_axis else 1
                        self._learn(kernel.sizes[size], Range(0, 2**31 - 1 if array.mappable else MAX_SIZE, divisor))
        required = {op.operands[0] for op in kernel.body.ops if op.name == "require"}
        for op in reversed(kernel.body.ops):
            if op.name == "and" and op.result in required:
                required.update(op.operands)
        for op in kernel.body.ops:
            if required.intersection(op.results):
                self._assume(op)
        for op in kernel.body.walk():
            self._visit(op)

    def of(self, value: Value) -> Range:
        return self._ranges.get(value) or Range(*value.dtype.limits)

    def divides(self, divisor: int, value: Value) -> bool:
        return self.of(value).divisor % divisor == 0

    def is_uniform(self, value: Value) -> bool:
        """Whether it is the same for the whole launch, and the launcher can compute it."""
        return self.expressions.knows(value)

    def affine(self, value: Value) -> Affine | None:
        if value in self._forms:
            return self._forms[value]
        return Affine(terms={value: 1}) if value.is_scalar and value.dtype.is_integer else None

    def bounds(self, form: Affine, shape: Shape) -> Range:
        scalars = (self.of(value) * exactly(factor) for value, factor in form.terms.items())
        return sum(scalars, exactly(form.constant) + form.spread(shape))

    def difference(self, comparison: Op) -> Affine | None:
        """`x - y` for a comparison of integers, if that is a sum whose sign survives clamping its terms to `FAR`."""
        x, y = map(self.affine, comparison.operands)
        if x is None or y is None:
            return None
        form = x + y * -1
        wide = next(
            (v for v, n in form.terms.items() if abs(n) == 1 and not self.of(v).inside(-FAR // 2, FAR // 2)), None
        )
        rest = replace(form, terms={value: factor for value, factor in form.terms.items() if value is not wide})
        return form if self.bounds(rest, comparison.result.shape).inside(-FAR // 2, FAR // 2) else None

    def _learn(self, value: Value, known: Range) -> None:
        low, high = value.dtype.limits
        if not known.inside(low, high):  # It may wrap, and then only powers of two still divide it.
            known = Range(low, high, min(known.divisor & -known.divisor, high + 1))
        self._ranges[value] = self.of(value) & known

    def _assume(self, op: Op) -> None:
        if op.name not in _MIRRORED or not _is_integer(op.operands[0]):
            return
        for name, (value, other) in (op.name, op.operands), (_MIRRORED[op.name], op.operands[::-1]):
            if other.constant is None:
                continue
            bound, (low, high) = int(other.constant), value.dtype.limits
            low = {"gt": bound + 1, "ge": bound, "eq": bound}.get(name, low)
            high = {"lt": bound - 1, "le": bound, "eq": bound}.get(name, high)
            self._learn(value, Range(low, high, abs(bound) if name == "eq" else 1))
            if name == "eq" and bound == 0 and (mod := value.made_by("mod")) and mod.operands[1].constant:
                self._learn(mod.operands[0], Range(*value.dtype.limits, abs(int(mod.operands[1].constant))))

    def _visit(self, op: Op) -> None:
        if op.name == "grid":
            for index, count in zip(loop_indices(op), op.operands, strict=False):
                self._learn(index, Range(0, min(max(self.of(count).high - 1, 0), MAX_TRIP_COUNT)))
        elif op.name == "role":
            for inner in op.walk():
                if inner.name == "replica":
                    self._learn(inner.result, Range(0, op.attrs["replicas"] - 1))
        elif op.name == "for":
            start, stop, step = map(self.of, op.operands[:3])
            low = start.low if step.low >= 0 else min(start.low, stop.low + 1)
            high = start.high if step.high <= 0 else max(start.low, stop.high - 1, start.high * (step.low < 0))
            self._learn(op.regions[0].args[0], Range(low, high) & start + step * Range(0, MAX_TRIP_COUNT))
        elif len(op.results) == 1 and _is_integer(op.result):
            if known := self._range_of(op):
                self._learn(op.result, known)
            form = self._form_of(op) if op.result.dtype.is_integer else None
            fits = form and self.bounds(form, op.result.shape).inside(*op.result.dtype.limits)
            if form and fits and len(form.terms) <= _MAX_TERMS:
                self._forms[op.result] = form

    def _range_of(self, op: Op) -> Range | None:
        if op.name == "constant":
            return exactly(int(op.attrs["value"]))
        if op.name == "iota":
            return Range(0, op.attrs["size"] - 1)
        return transfer(op, [self.of(value) for value in op.operands]) if all(map(_is_integer, op.operands)) else None

    def _form_of(self, op: Op) -> Affine | None:
        if op.name == "constant":
            return Affine(int(op.attrs["value"]))
        if op.name == "iota":
            return Affine(steps={0: 1} if op.attrs["size"] > 1 else {})
        forms = [form for value in op.operands if _is_integer(value) and (form := self.affine(value))]
        if not forms or len(forms) != len(op.operands):
            return None
        x, y = forms[0], forms[-1]
        if op.name in ("cast", "broadcast", "convert"):
            return x
        if op.name in ("add", "sub"):
            return x + (y if op.name == "add" else y * -1)
        if op.name == "neg":
            return x * -1
        if op.name == "mul":
            return next((a * b.constant for a, b in ((x, y), (y, x)) if not b.terms and not b.steps), None)
        if op.name == "transpose":
            return replace(x, steps={op.attrs["axes"].index(dim): step for dim, step in x.steps.items()})
        if op.name == "reshape":
            old, new = ([(d, n) for d, n in enumerate(v.shape) if n > 1] for v in (op.operands[0], op.result))
            if [size for _, size in old] == [size for _, size in new]:
                moved = {before: after for (before, _), (after, _) in zip(old, new, strict=True)}
                return replace(x, steps={moved[dim]: step for dim, step in x.steps.items()})
        return None
