"""Contiguity analysis: whether a gather's indices name neighbours in memory, a few at a time, as in an im2col.

With `j = k + arange(64)` and `k` a multiple of 64, each aligned group of 8 elements has

    j, j % 16, 16 * i + j % 16      contiguous: a multiple of 8, plus the element's place in the group
    j // 16, j // 16 % 3, j < 48    constant

so `x[j // 16, j % 16]` is read in vectors of 8. Groups are a power of two long, so wrapping cannot part one. Triton's
`AxisInfo` calls these contiguity and constancy.
"""

from __future__ import annotations

import functools

from tiledsl.ir.nodes import Op, Value, splat
from tiledsl.ir.table import is_elementwise
from tiledsl.passes.analysis.ranges import RangeAnalysis

_MAX_DEPTH = 24


class Groups:
    """Aligned groups of `length` elements. Where `vacuous` is 0, what is claimed of them does not matter."""

    def __init__(self, length: int, ranges: RangeAnalysis, vacuous: Value | None = None) -> None:
        self._length, self._ranges, self._vacuous = length, ranges, vacuous
        self._kind = functools.cache(self._find)

    def are_constant(self, value: Value, dim: int) -> bool:
        return self._kind(value, dim, 0) == "constant"

    def are_contiguous(self, value: Value, dim: int) -> bool:
        return self._kind(value, dim, 0) == "contiguous"

    def _find(self, value: Value, dim: int, depth: int) -> str | None:
        if not value.shape or value.shape[dim] == 1:
            return "constant"
        if not (op := value.op) or value.shape[dim] % self._length or depth > _MAX_DEPTH:
            return None
        if op.name == "iota":
            return "contiguous"
        if op.name in ("transpose", "reshape"):
            source = op.attrs["axes"][dim] if op.name == "transpose" else _before_reshape(op, dim)
            return None if source is None else self._kind(op.operands[0], source, depth + 1)
        if op.name not in ("broadcast", "convert") and (not is_elementwise(op) or op.name == "inline_ptx"):
            return None
        kinds = [self._kind(each, dim, depth + 1) for each in op.operands]
        return "constant" if set(kinds) == {"constant"} else None if None in kinds else self._mixed(op, kinds)

    def _mixed(self, op: Op, kinds: list[str | None]) -> str | None:
        """Of an operation with a contiguous operand."""
        keeps = op.name == "cast" and op.result.dtype.is_integer and not op.attrs["saturate"]
        if keeps or op.name in ("broadcast", "convert"):
            return "contiguous"
        if op.name == "where":
            return "contiguous" if kinds == ["constant", "contiguous", "contiguous"] else None
        if op.name == "add" and kinds == ["constant", "contiguous"]:
            return "contiguous" if self._ranges.divides(self._length, op.operands[0]) else None
        if kinds != ["contiguous", "constant"]:
            return None
        other, low_bits = op.operands[1], self._length - 1
        known, number = self._ranges.of(other), splat(other)
        if op.name == "and":
            return "contiguous" if number is not None and int(number) & low_bits == low_bits else None
        if op.name == "shr":
            return "constant" if known.low >= low_bits.bit_length() else None
        if known.divisor % self._length:
            return None
        if op.name in ("add", "sub") or (op.name == "mod" and (known.low > 0 or other is self._vacuous)):
            return "contiguous"
        return "constant" if op.name in ("lt", "ge") or (op.name == "floordiv" and known.low >= 0) else None


def _before_reshape(op: Op, dim: int) -> int | None:
    """The operand's dimension that becomes `dim`, if the reshape only adds or drops dimensions of size 1."""
    old, new = ({d: size for d, size in enumerate(v.shape) if size > 1} for v in (op.operands[0], op.result))
    return dict(zip(new, old, strict=True))[dim] if list(old.values()) == list(new.values()) else None
