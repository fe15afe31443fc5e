"""Warnings for padding that changes a result.

A load pads a partial span with its `fill`. This follows the padding's value along each axis of each tile: through
`2 * x + 0.25` it goes from 0 to 0.25, which a sum over that axis then adds in. A `where` on positions removes it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from tiledsl.diagnostics import Code, Diagnostic
from tiledsl.ir.control_flow import joins
from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.table import is_control_flow, is_elementwise, is_global_write
from tiledsl.passes.analysis.def_use import reachable
from tiledsl.passes.analysis.ranges import RangeAnalysis, exactly
from tiledsl.passes.analysis.references import Reference
from tiledsl.verifier.report import related

_FUNCTIONS: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("cast", "convert", "floor", "ceil", "trunc", "rint"), float),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    "fma": lambda x, y, z: x * y + z,
    **dict.fromkeys(("maximum", "fmax"), max),
    **dict.fromkeys(("minimum", "fmin"), min),
    "exp": math.exp,
    "exp2": math.exp2,
    "sqrt": math.sqrt,
    "tanh": math.tanh,
    "cos": math.cos,
    "sigmoid": lambda x: 0.5 + math.tanh(x / 2) / 2,
}
_HARMLESS = {"add": 0.0, "mul": 1.0, "maximum": -math.inf, "minimum": math.inf}


@dataclass(frozen=True)
class _Padding:
    load: Op
    value: float | None
    """None if it depends on other data, as that of `x - mean` does."""


_Axes = Mapping[int, _Padding]


def padding_warnings(kernel: KernelIR) -> list[Diagnostic]:
    flow = _Flow(kernel)
    return list({warning.location: warning for op in kernel.body.ops for warning in flow.visit(op)}.values())


class _Flow:
    def __init__(self, kernel: KernelIR) -> None:
        self._ranges, self._sizes = RangeAnalysis(kernel), kernel.sizes
        rising = (op for op in kernel.body.walk() if op.name == "for" and (op.operands[2].constant or 0) > 0)
        self._stops = {loop.regions[0].args[0]: loop.operands[1] for loop in rising}
        self._padded: dict[Value, _Axes] = {}
        self._constants: dict[Value, float] = {}
        self._positional: set[Value] = set()
        """Tiles made from positions, as masks are."""
        self._never_negative: set[Value] = set()

    def visit(self, op: Op) -> Iterator[Diagnostic]:
        if is_control_flow(op):
            yield from self._control(op)
            return
        yield from self._warnings(op)
        if len(op.results) != 1:
            return
        if op.name == "constant":
            self._constants[op.result] = float(op.attrs["value"])
        elif op.name in ("broadcast", "cast") and op.operands[0] in self._constants:
            self._constants[op.result] = self._constants[op.operands[0]]
        if op.name == "iota" or (
            op.name != "load"
            and not self._positional.isdisjoint(op.operands)
            and op.result.is_tile
            and not any(map(self._padded.get, op.operands))
        ):
            self._positional.add(op.result)
        squares = op.name == "mul" and op.operands[0] is op.operands[1]
        if (
            op.name == "abs"
            or squares
            or (op.name in ("cast", "maximum") and self._never_negative.intersection(op.operands))
        ):
            self._never_negative.add(op.result)
        self._padded[op.result] = self._after(op)

    def _control(self, op: Op) -> Iterator[Diagnostic]:
        """A loop is analysed for its first iteration only."""
        for (first, _), (_, *args) in joins(op):
            padded = {axis: each for axis, each in self._padded.get(first, {}).items() if not self._is_whole(each, op)}
            self._padded.update(dict.fromkeys(args, padded))
            self._constants.update(
                {arg: self._constants[first] for arg in args if first in self._constants and arg.is_tile}
            )
        for region in op.regions:
            for inner in region.ops:
                yield from self.visit(inner)
        for (_, last), (result, *_) in joins(op):
            self._padded[result] = self._padded.get(last, {})
            self._never_negative.update([result] * (last in self._never_negative))

    def _after(self, op: Op) -> _Axes:
        first = self._padded.get(op.operands[0], {}) if op.operands else {}
        if op.name == "load":
            return self._loaded(op)
        if op.name == "transpose":
            return {op.attrs["axes"].index(axis): padding for axis, padding in first.items()}
        if op.name == "reshape":
            old, new = ([axis for axis, size in enumerate(v.shape) if size > 1] for v in (op.operands[0], op.result))
            same = [op.operands[0].shape[axis] for axis in old] == [op.result.shape[axis] for axis in new]
            return (
                {after: first[before] for before, after in zip(old, new, strict=True) if before in first}
                if same
                else {}
            )
        if op.name == "dot":
            sides = ((axis, self._padded.get(op.operands[axis], {}).get(axis)) for axis in (0, 1))
            zeros = {axis: padding for axis, padding in sides if padding and padding.value == 0}
            return {axis: _Padding(zeros[axis].load, self._accumulated(op, axis)) for axis in zeros}
        if op.name == "broadcast":
            return first
        if not is_elementwise(op) or not self._positional.isdisjoint(op.operands):
            return {}
        axes = {axis for value in op.operands for axis in self._padded.get(value, {})}
        return {axis: padding for axis in axes if (padding := self._through(op, axis))}

    def _accumulated(self, dot: Op, axis: int) -> float | None:
        """What a dot's accumulator holds where its product is padded with zero."""
        if len(dot.operands) == 2:
            return 0.0
        padding = self._padded.get(dot.operands[2], {}).get(axis)
        return padding.value if padding else self._constants.get(dot.operands[2])

    def _loaded(self, load: Op) -> _Axes:
        (source, mask, fill), reference = load.operands, Reference.of(load.operands[0])
        if mask.constant is None or fill not in self._constants:
            return {}
        partial = (
            index.dims[0] for axis, index in enumerate(reference.indices) if self._may_be_partial(reference, axis)
        )
        return {axis: _Padding(load, self._constants[fill]) for axis in partial if source.shape[axis] > 1}

    def _may_be_partial(self, reference: Reference, axis: int) -> bool:
        """A span without a stop ends with its array."""
        index, extent = reference.indices[axis], reference.type.shape[axis]
        if not index.span or not (index.stop or extent is not None):
            return False
        end = index.stop or self._sizes.get(str(extent))
        size, start = index.span.attrs["size"], self._ranges.of(index.start)
        if end and self._stops_short(index.start, size, end):
            return False
        stop = self._ranges.of(end) if end else exactly(int(extent or 0))
        return start.high + size > stop.low and not (start.divisor % size == 0 and stop.divisor % size == 0)

    def _is_whole(self, prefetched: _Padding, loop: Op) -> bool:
        """Whether a load is that of a loop's first iteration, and the loop runs only over whole spans."""
        spans = Reference.of(prefetched.load.operands[0]).indices
        return loop.name == "for" and any(
            self._ranges.affine(each.start) == self._ranges.affine(loop.operands[0])
            and self._stops_short(loop.regions[0].args[0], each.span.attrs["size"], each.stop)
            for each in spans
            if each.span and each.stop
        )

    def _stops_short(self, start: Value, size: int, end: Value) -> bool:
        """Whether `start` counts a loop that stops before any partial span, as a split loop's first part does."""

        def lesser(bound: Value) -> list[Value]:
            return op.operands if (op := bound.made_by("minimum")) else []

        last = self._ranges.affine(end)
        forms = map(self._ranges.affine, reachable([self._stops[start]], lesser) if start in self._stops else ())
        return any(f and last and f.terms == last.terms and f.constant - 1 + size <= last.constant for f in forms)

    def _through(self, op: Op, axis: int) -> _Padding | None:
        paddings = [self._padded.get(value, {}).get(axis) for value in op.operands]
        values = [p.value if p else self._constants.get(v) for p, v in zip(paddings, op.operands, strict=True)]
        load = next(padding.load for padding in paddings if padding)
        if (op.name == "mul" and 0 in values) or (op.name == "div" and values[0] == 0):
            return _Padding(load, 0.0)
        if op.name not in _FUNCTIONS or any(
            value is not None and math.isinf(value) and None in values for value in values
        ):
            return None
        try:
            return _Padding(load, None if None in values else _FUNCTIONS[op.name](*values))
        except (OverflowError, ValueError):
            return None

    def _warnings(self, op: Op) -> Iterator[Diagnostic]:
        if op.name == "reduce" and (padding := self._padded.get(op.operands[0], {}).get(op.attrs["axis"])):
            kind = op.attrs["kind"]
            below_all = kind == "maximum" and padding.value == 0 and op.operands[0] in self._never_negative
            if padding.value != _HARMLESS[kind] and not below_all:
                noun = {"add": "sum", "mul": "product"}.get(kind, kind)
                value = "" if padding.value is None else f", as {padding.value:g}"
                help = f"first set it to {_HARMLESS[kind]:g} with a `where` on the span's valid positions"
                yield _warning(op, padding, f"the padding of a partial span reaches this {noun}{value}", help)
        elif is_global_write(op) and op.operands[-1].constant:
            adds = op.attrs.get("kind") == "add"
            for index in Reference.of(op.operands[0]).gathers:
                for axis, padding in self._padded.get(index.value, {}).items():
                    added = self._padded.get(op.operands[1], {}).get(index.dims[axis])
                    if padding.value is not None and padding.value >= 0 and not (adds and added and added.value == 0):
                        message = f"the padding of a partial span becomes an index, so this writes at {padding.value:g}"
                        yield _warning(
                            op, padding, message, "load the indices with `fill=-1`, or give the write a mask"
                        )


def _warning(op: Op, padding: _Padding, message: str, help: str) -> Diagnostic:
    notes = related((padding.load, "pads the last span, unless the size is a multiple of the span's"))
    return Diagnostic(Code.PADDING, message, op.location, help, notes, "warning")
