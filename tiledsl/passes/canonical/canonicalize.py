"""Canonicalization: constant folding, CSE, and LICM of scalars. It keeps layouts and the order of asynchronous work.

for k in ...:                          n = N * 2
    x[N * 2 + k * 1] = y[N * 2]   =>   for k in ...:
                                           x[n + k] = y[n]
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable
from typing import Any

from tiledsl import semantics
from tiledsl.ir import dtypes
from tiledsl.ir.nodes import Block, KernelIR, Number, Op, Value, root_array, splat
from tiledsl.ir.table import is_elementwise
from tiledsl.ir.types import TileType
from tiledsl.passes.analysis.liveness import is_pure
from tiledsl.passes.canonical.dce import dce
from tiledsl.passes.rewrite import Rewriter

_INTEGER_IDENTITY: dict[str, Number] = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1, "cdiv": 1, "or": 0, "xor": 0}
_COMMUTATIVE = ("add", "mul", "and", "or", "xor")


def canonicalize(kernel: KernelIR) -> KernelIR:
    return _Canonicalize(kernel).run()


def clean_up(kernel: KernelIR) -> KernelIR:
    """What a pass ends with, so that it can emit naive code."""
    return dce(canonicalize(kernel))


def is_zero(accumulator: Value) -> bool:
    ready = accumulator.made_by("ready")
    return splat(ready.operands[0] if ready else accumulator) == 0


class _Canonicalize(Rewriter):
    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self.open: list[Block] = []
        self.known: ChainMap[Hashable, Value] = ChainMap()
        self.depth: dict[Value, int] = {}
        self.equal_sizes: dict[Value, Value] = {}
        sizes = list(kernel.sizes.values())
        for op in kernel.body.ops:
            equality = op.operands[0].made_by("eq") if op.name == "require" else None
            if equality and all(operand in sizes for operand in equality.operands):
                first, second = sorted(map(self._size, equality.operands), key=sizes.index)
                if first is not second:
                    self.equal_sizes[second] = first
        checks = [op.operands[0] for op in kernel.body.ops if op.name == "require"]
        self.checked = self.uses.sources(checks)

    def run(self) -> KernelIR:
        kernel = super().run()
        kernel.body.ops.sort(key=lambda op: op.name == "role")  # Scalars that left a later role must precede all.
        return kernel

    def _size(self, value: Value) -> Value:
        while value in self.equal_sizes:
            value = self.equal_sizes[value]
        return value

    def inline(self, block: Block) -> list[Value]:
        if self.open and self.open[-1] is self.builder.block:
            return super().inline(block)
        self.depth.update(dict.fromkeys(self.builder.block.args, len(self.open)))
        self.open.append(self.builder.block)
        self.known = self.known.new_child()
        yields = super().inline(block)
        self.known = self.known.parents
        self.open.pop()
        return yields

    def visit(self, op: Op) -> None:
        operands = [self.get(value) for value in op.operands]
        if not self.checked.intersection(op.results):  # A check must still compare the sizes that it was given.
            operands = [self._size(value) for value in operands]
        if op.name == "if" and operands[0].constant is not None:
            self.bind(op.results, self.inline(op.regions[0 if operands[0].constant else 1]))
        elif op.name == "dot_async" and len(operands) == 3 and is_zero(operands[2]):
            self.depth[self.copy(op, operands[:2]).result] = len(self.open) - 1
        elif op.name in ("require", "assert") and splat(operands[0]):
            pass
        elif self._can_cse(op):
            self.values[op.result] = self._pure(op.name, operands, op.attrs, op.result)
        else:
            self.depth.update(dict.fromkeys(self.copy(op, operands).results, len(self.open) - 1))

    def _can_cse(self, op: Op) -> bool:
        if op.name == "load":
            return op.result.is_scalar and root_array(op.operands[0]) not in self.written
        return is_pure(op) and op.name != "ready"

    def _pure(self, name: str, operands: list[Value], attrs: dict[str, Any], model: Value) -> Value:
        """A value that equals the operation's result, which has the type and layout of `model`."""
        if (simpler := self._fold(name, operands, attrs, model)) is not None:
            return simpler
        key = (name, *operands, repr(attrs), model.layout)
        if key not in self.known:
            # LICM: scalar operations cannot trap, so they move out to the block that defines their operands.
            movable = model.is_scalar and name != "load" and not any(operand.is_tile for operand in operands)
            depth = max((self.depth.get(v, 0) for v in operands), default=0) if movable else len(self.open) - 1
            with self.builder.inside(self.open[depth]):
                value = self.builder.op(name, operands, attrs).result
            value.name, value.layout = model.name, model.layout
            self.known.maps[len(self.open) - 1 - depth][key], self.depth[value] = value, depth
        return self.known[key]

    def _widen(self, value: Value, model: Value) -> Value:
        if value.type == model.type and value.layout == model.layout:
            return value
        return self._pure("broadcast", [value], {"shape": model.shape}, model)

    def _constant(self, number: Number, model: Value) -> Value:
        scalar = Value(TileType(model.dtype))
        return self._widen(self._pure("constant", [], {"value": number, "dtype": model.dtype}, scalar), model)

    def _fold(self, name: str, operands: list[Value], attrs: dict[str, Any], model: Value) -> Value | None:
        first = operands[0] if operands else None
        if first and first.type == model.type and first.layout == model.layout:
            unchanged = name in ("bitcast", "broadcast", "reshape", "convert") or (
                name == "cast" and not attrs["saturate"]
            )
            if unchanged or (name == "transpose" and attrs["axes"] == tuple(range(len(model.shape)))):
                return first
        if first and name in ("reshape", "transpose", "slice", "convert") and (number := splat(first)) is not None:
            return self._constant(number, model)
        if first and name == "transpose" and (inner := first.made_by("transpose")) and not model.layout:
            return self._pure(
                name, inner.operands, {"axes": tuple(inner.attrs["axes"][a] for a in attrs["axes"])}, model
            )
        if first and name == "reshape" and (inner := first.made_by("reshape")) and not model.layout:
            return self._pure(name, inner.operands, attrs, model)
        if name not in is_elementwise or name == "inline_ptx":
            return None
        numbers = [splat(operand) for operand in operands]
        if None not in numbers:
            arrays = [semantics.as_array(n, v.dtype) for n, v in zip(numbers, operands, strict=True) if n is not None]
            result = semantics.evaluate(name, arrays, attrs, model.dtype)
            folded = float(result) if model.dtype.is_float else result.item()
            # A constant cannot spell the payload of a NaN.
            return self._constant(folded, model) if folded == folded and name != "bitcast" else None
        if name == "where" and numbers[0] is not None:
            return self._widen(operands[1 if numbers[0] else 2], model)
        if name in ("and", "or") and model.dtype == dtypes.bool_ and (name == "or") in numbers:
            return self._constant(name == "or", model)
        identity = True if name == "and" and model.dtype == dtypes.bool_ else _INTEGER_IDENTITY.get(name)
        if identity is not None and not model.dtype.is_float:
            if numbers[1] == identity:
                return self._widen(operands[0], model)
            if numbers[0] == identity and name in _COMMUTATIVE:
                return self._widen(operands[1], model)
        return None
