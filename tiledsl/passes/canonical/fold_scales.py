"""Fold the constant scale of a softmax into its exponential, after the row max is subtracted.

    s = x / c                                s = x
    m = maximum(m, reduce_max(s))      =>    m = maximum(m, reduce_max(s))
    p = exp(s - m)                           p = exp2((s - m) * (log2(e) / c))

Rounding is monotonic, so scaling a max gives exactly the max of what was scaled, and any other use of `s` or `m` gets
its old value back that way. The exponent is rounded twice, as it was. Folding before the subtraction would save
another instruction, but the row max would then no longer cancel. That is harmless only for bounded scores, such as
soft-capped ones, whose scale joins a factor that the kernel already applies: `exp2(fma(c * tanh(x), f, -shift))`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tiledsl import semantics
from tiledsl.ir import dtypes
from tiledsl.ir.control_flow import joins
from tiledsl.ir.nodes import KernelIR, Op, Value, carried, splat
from tiledsl.passes.canonical.dce import dce
from tiledsl.passes.canonical.rewrites.precision import BOUNDED, scaled
from tiledsl.passes.rewrite import Rewriter

_LARGEST_FACTOR = 2.0**64
"""Within this, a difference that overflows before it is scaled has an exponential of 0 or infinity either way."""


class _Scale(NamedTuple):
    name: str
    number: float

    @property
    def factor(self) -> float:
        return self.number if self.name == "mul" else 1 / self.number

    def unscaled(self, constant: float) -> float | None:
        """The float32 that this scales to `constant`, if the nearest does."""
        guess, number = (semantics.as_array(each, dtypes.float32) for each in (constant / self.factor, self.number))
        is_exact = semantics.evaluate(self.name, [guess, number], {}, dtypes.float32) == constant
        return float(guess) if is_exact else None


def fold_scales(kernel: KernelIR) -> KernelIR:
    rewriter = _FoldScales(kernel)
    return dce(rewriter.run()) if rewriter.folded else kernel


def _scaled(value: Value) -> tuple[Value, _Scale] | None:
    if op := value.made_by("mul", "div"):
        for tile, other in [op.operands, op.operands[::-1]][: 1 + (op.name == "mul")]:
            if tile.type == value.type and 1 / _LARGEST_FACTOR < (number := splat(other) or 0) < _LARGEST_FACTOR:
                return tile, _Scale(op.name, number)
    return None


def _is_bounded(scores: Value) -> bool:
    """Whether they are a modest multiple of a bounded function, or else masked."""
    if choice := scores.made_by("where"):
        return all(splat(arm) is not None or _is_bounded(arm) for arm in choice.operands[1:])
    found = scaled(scores)
    return bool(found and found[0].made_by(*BOUNDED))


def _commuting(op: Op) -> range | None:
    """The operands whose scaling scales the result."""
    if op.name in ("maximum", "reshape", "broadcast", "transpose") or (op.name, op.attrs.get("kind")) == (
        "reduce",
        "maximum",
    ):
        return range(len(op.operands))
    return range(1, 3) if op.name == "where" else None


class _FoldScales(Rewriter):
    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        ops = list(kernel.body.walk())
        self.joined = {
            t: [*sources, *targets] for op in ops if op.name == "for" for sources, targets in joins(op) for t in targets
        }
        self.scales: dict[Value, _Scale] = {}
        self.folded: dict[Op, _Scale] = {}
        self.raw: dict[Value, Value] = {}
        """For each value in `scales`, the new value that it is a multiple of."""
        for op in ops:
            difference = op.operands[0].made_by("sub") if op.name in ("exp", "exp2") else None
            if difference and op.result.dtype == dtypes.float32 and (scale := self._common_scale(difference.operands)):
                self.folded[op] = scale
            fma = op.operands[0].made_by("fma") if op.name == "exp2" else None
            if fma and _is_bounded(scores := fma.operands[0]):
                maxima = [user.result for user in self.uses.users[scores] if user.name == "reduce"]
                if scale := self._common_scale([scores, *maxima]):
                    self.folded[fma] = scale

    def _common_scale(self, values: list[Value]) -> _Scale | None:
        """The one scale that all of `values` have, if a row max is among what they come from."""
        pending, seen, constants, scales = list(values), set(), set(), set()
        while pending:
            if (constant := splat(value := pending.pop())) is not None:
                constants.add(constant)
            elif value not in seen:
                seen.add(value)
                if found := _scaled(value):
                    scales.add(found[1])
                elif value in self.joined:
                    pending += self.joined[value]
                elif value.op and (places := _commuting(value.op)):
                    pending += [value.op.operands[place] for place in places]
                else:
                    return None
        scales |= {self.scales[value] for value in seen if value in self.scales}
        if len(scales) != 1 or not any(value.made_by("reduce") for value in seen):
            return None
        scale = scales.pop()
        if any(scale.unscaled(constant) is None for constant in constants):
            return None
        self.scales.update(dict.fromkeys(seen, scale))
        return scale

    def _raw(self, value: Value, scale: _Scale) -> Value:
        if (constant := splat(value)) is None:
            return self.raw[value]
        number = self.builder.constant(scale.unscaled(constant) or 0.0, value.dtype)
        return self.builder.emit("broadcast", number, shape=value.shape) if value.is_tile else number

    def _define(self, value: Value, raw: Value) -> None:
        scale, self.raw[value] = self.scales[value], raw
        self.substitute(value, self.builder.emit(scale.name, raw, self.builder.constant(scale.number, raw.dtype)))

    def visit(self, op: Op) -> None:
        emit = self.builder.emit
        if (scale := self.folded.get(op)) and op.name == "fma":
            factor = emit("mul", self.get(op.operands[1]), self.builder.constant(scale.factor, dtypes.float32))
            self.copy(op, [self._raw(op.operands[0], scale), factor, self.get(op.operands[2])])
        elif scale:
            difference = op.operands[0].op
            assert difference
            factor = self.builder.constant(
                scale.factor * (math.log2(math.e) if op.name == "exp" else 1), dtypes.float32
            )
            exponent = emit("mul", emit("sub", *(self._raw(value, scale) for value in difference.operands)), factor)
            self.substitute(op.result, emit("exp2", exponent, **op.attrs))
        elif self.scales.keys().isdisjoint(op.results):
            self.copy(op)
        elif op.name == "for":
            self._loop(op)
        elif found := _scaled(op.result):
            self._define(op.result, self.get(found[0]))
        else:
            places, scale = _commuting(op) or (), self.scales[op.result]
            operands = [self._raw(v, scale) if n in places else self.get(v) for n, v in enumerate(op.operands)]
            self._define(op.result, self.builder.op(op.name, operands, op.attrs).result)

    def _loop(self, op: Op) -> None:
        def as_carried(values: list[Value]) -> list[Value]:
            scales = map(self.scales.get, op.results)
            return [self._raw(v, scale) if scale else self.get(v) for v, scale in zip(values, scales, strict=True)]

        def rescale(values: list[Value]) -> None:
            for value in (value for value in values if value in self.scales):
                self._define(value, self.get(value))

        (body,), initial = op.regions, as_carried(carried(op))
        with self.new_region(body.args) as new:
            rescale(body.args)
            self.inline(body)
            new.yields = as_carried(body.yields)
        self.copy(op, [*map(self.get, op.operands[:3]), *initial], [new])
        rescale(op.results)
