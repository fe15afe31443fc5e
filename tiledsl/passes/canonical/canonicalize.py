"""Fold constants, merge repeated operations, hoist scalars out of loops, and apply a few algebraic rules."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Hashable
from typing import Any

from tiledsl import semantics
from tiledsl.ir import dtypes
from tiledsl.ir.launch import written_arrays
from tiledsl.ir.nodes import Block, KernelIR, Number, Op, Value, root_array
from tiledsl.ir.table import OPERATIONS, Effect, is_elementwise
from tiledsl.ir.types import ArrayType, TileType
from tiledsl.passes.analysis.def_use import Uses
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.passes.analysis.references import is_plain_multiple
from tiledsl.passes.canonical.dce import dce
from tiledsl.passes.canonical.eliminate_masks import eliminate_masks
from tiledsl.passes.canonical.raise_contiguous import raise_contiguous
from tiledsl.passes.rewrite import Rewriter
from tiledsl.targets import VECTOR_BYTES

_INTEGER_IDENTITY: dict[str, Number] = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1, "cdiv": 1, "or": 0, "xor": 0}
_COMMUTATIVE = ("add", "mul", "and", "or", "xor")
RECIPROCAL_REUSE = 4
"""A divisor is inverted when each of its elements divides at least this many."""
_LEAST_NORMAL = 2.0**-126
_WHOLE_NUMBERS = {dtypes.float16: 2**11, dtypes.bfloat16: 2**8}
"""Up to here, the dtype holds every integer."""


def simplify(kernel: KernelIR) -> KernelIR:
    kernel = clean_up(kernel)
    for rewrite in raise_contiguous, eliminate_masks:
        kernel = kernel if (changed := rewrite(kernel)) is kernel else clean_up(changed)
    return clean_up(_Algebra(kernel).run())


def clean_up(kernel: KernelIR) -> KernelIR:
    """The part of `simplify` that keeps layouts and the order of asynchronous work."""
    return dce(_Canonicalize(kernel).run())


def merge_identical_arrays(kernel: KernelIR) -> KernelIR:
    """Name each array once, so that later passes see every access to it as an access to one thing."""
    params = {param.name: param for param in kernel.params}
    rewriter = Rewriter(kernel)
    for param in kernel.params:
        if isinstance(param.type, ArrayType) and param.type.same_as:
            rewriter.values[param] = rewriter.get(params[param.type.same_as])
    return rewriter.run() if rewriter.values else kernel


def splat(value: Value) -> Number | None:
    """The constant that fills a tile or scalar, if one does."""
    while op := value.made_by("broadcast"):
        value = op.operands[0]
    return value.constant


def _is_zero(accumulator: Value) -> bool:
    ready = accumulator.made_by("ready")
    return splat(ready.operands[0] if ready else accumulator) == 0


class _Canonicalize(Rewriter):
    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self.open: list[Block] = []
        self.known: ChainMap[Hashable, Value] = ChainMap()
        self.depth: dict[Value, int] = {}
        self.written = written_arrays(kernel)
        self.equal_sizes: dict[Value, Value] = {}
        sizes = list(kernel.sizes.values())
        for op in kernel.body.ops:
            equality = op.operands[0].made_by("eq") if op.name == "require" else None
            if equality and all(operand in sizes for operand in equality.operands):
                first, second = sorted(map(self._size, equality.operands), key=sizes.index)
                if first is not second:
                    self.equal_sizes[second] = first
        checks = [op.operands[0] for op in kernel.body.ops if op.name == "require"]
        self.checked = Uses(kernel).sources(checks)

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
        elif op.name == "dot_async" and len(operands) == 3 and _is_zero(operands[2]):
            self.depth[self.copy(op, operands[:2]).result] = len(self.open) - 1
        elif op.name in ("require", "assert") and splat(operands[0]):
            pass
        elif self._is_repeatable(op):
            self.values[op.result] = self._pure(op.name, operands, op.attrs, op.result)
        else:
            self.depth.update(dict.fromkeys(self.copy(op, operands).results, len(self.open) - 1))

    def _is_repeatable(self, op: Op) -> bool:
        if op.name == "load":
            return op.result.is_scalar and root_array(op.operands[0]) not in self.written
        return OPERATIONS[op.name].effect is Effect.NONE and not op.regions and op.name != "ready"

    def _pure(self, name: str, operands: list[Value], attrs: dict[str, Any], model: Value) -> Value:
        """A value that equals the operation's result, which has the type and layout of `model`."""
        if (simpler := self._reduce(name, operands, attrs, model)) is not None:
            return simpler
        key = (name, *operands, repr(attrs), model.layout)
        if key not in self.known:
            # Scalar operations cannot trap, so they move out to where their operands are.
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

    def _reduce(self, name: str, operands: list[Value], attrs: dict[str, Any], model: Value) -> Value | None:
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
        identity = True if name == "and" and model.dtype == dtypes.bool_ else _INTEGER_IDENTITY.get(name)
        if identity is not None and not model.dtype.is_float:
            if numbers[1] == identity:
                return self._widen(operands[0], model)
            if numbers[0] == identity and name in _COMMUTATIVE:
                return self._widen(operands[1], model)
        return None


class _Algebra(Rewriter):
    """Rules that need to know a value's uses, or facts about it."""

    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self.uses, self.ranges = Uses(kernel), RangeAnalysis(kernel)

    def visit(self, op: Op) -> None:
        rule = {
            "add": self._accumulate,
            "cast": self._narrow_arithmetic,
            "dot": self._from_zero,
            "div": self._reciprocal,
            "span": self._loosen,
            "restride": self._show_alignment,
        }
        result = rule[op.name](op) if op.name in rule else None
        if result is None:
            self.copy(op)
        else:
            result.name = op.result.name
            self.values[op.result] = result

    def _accumulate(self, op: Op) -> Value | None:
        """`acc + a @ b` accumulates into `acc`."""
        for acc, product in op.operands, op.operands[::-1]:
            dot = self.get(product).made_by("dot")
            alone = len(self.uses.users[product]) == 1 and self.uses.block.get(product) is self.uses.block[op]
            if dot and len(dot.operands) == 2 and alone and acc.type == product.type:
                self.builder.location = dot.location
                return self.builder.op("dot", [*dot.operands, self.get(acc)], dot.attrs).result
        return None

    def _from_zero(self, op: Op) -> Value | None:
        if len(op.operands) == 3 and _is_zero(op.operands[2]):
            return self.builder.op("dot", [self.get(value) for value in op.operands[:2]], op.attrs).result
        return None

    def _reciprocal(self, op: Op) -> Value | None:
        """`x * (1 / y)` may be off in its last bits, so it serves only a quotient that is rounded to 16 or fewer."""
        (x, y), emit, constant = map(self.get, op.operands), self.builder.emit, self.builder.constant
        repeats = math.prod(op.result.shape) // math.prod(y.shape)
        if y.dtype != dtypes.float32 or repeats < RECIPROCAL_REUSE or not self._is_only_narrowed(op.result):
            return None
        one = constant(1.0, y.dtype)
        if (number := splat(y)) is None or abs(number) < _LEAST_NORMAL:
            # The reciprocal of a subnormal overflows, so both operands are first scaled up.
            is_tiny = emit("lt", emit("abs", y), constant(_LEAST_NORMAL, y.dtype))
            scale = emit("where", is_tiny, constant(2.0**24, y.dtype), one)
            x, y = emit("mul", x, scale, skip_ones=x.shape == op.result.shape), emit("mul", y, scale)
        return emit("mul", x, emit("div", one, y))

    def _is_only_narrowed(self, value: Value) -> bool:
        return all(
            self._is_only_narrowed(user.result)
            if user.name in ("reshape", "transpose", "slice")
            else user.name == "cast" and user.result.dtype.is_float and user.result.dtype.bits <= 16
            for user in self.uses.users[value]
        )

    def _narrow_arithmetic(self, op: Op) -> Value | None:
        """A 16-bit float meets a wide integer in float32. If the integer is small, 16 bits give the same result."""
        inner, dtype = op.operands[0].made_by("add", "sub", "mul"), op.result.dtype
        if not inner or inner.result.dtype != dtypes.float32 or dtype not in _WHOLE_NUMBERS or op.attrs["saturate"]:
            return None
        narrow = [self._narrowed(operand, dtype) for operand in inner.operands]
        return self.builder.emit(inner.name, narrow[0], narrow[1]) if narrow[0] and narrow[1] else None

    def _narrowed(self, value: Value, dtype: dtypes.DType) -> Value | None:
        """A float32 value as `dtype`, if it was converted from something that `dtype` holds exactly."""
        if reshape := value.made_by("reshape"):
            inner = self._narrowed(reshape.operands[0], dtype)
            return inner and self.builder.emit("reshape", inner, shape=value.shape)
        if not (cast := value.made_by("cast")) or cast.attrs["saturate"]:
            return None
        source, most = cast.operands[0], _WHOLE_NUMBERS[dtype]
        exact = source.dtype == dtype or (not source.dtype.is_float and self.ranges.of(source).inside(-most, most))
        return self.builder.emit("cast", self.get(source), dtype=dtype) if exact else None

    def _show_alignment(self, op: Op) -> Value:
        """Write the sizes and strides that are multiples of a vector as such, which is how `array_facts` tells."""
        emit, vector = self.builder.emit, VECTOR_BYTES // op.result.dtype.itemsize
        array, *numbers = map(self.get, op.operands)
        for place, number in enumerate(op.operands[1:]):
            if self.ranges.divides(vector, number) and not is_plain_multiple(number, vector):
                factor = self.builder.constant(vector)
                numbers[place] = emit("mul", emit("floordiv", numbers[place], factor), factor)
        return emit("restride", array, *numbers, **op.attrs)

    def _loosen(self, op: Op) -> Value | None:
        """In `tiles(min(a, b), size)`, an `a` that is a multiple of the size ends the loop but never cuts a span."""
        start, size = op.operands[0], op.attrs["size"]
        loop = self.uses.owner[self.uses.block[start]] if start.op is None and start in self.uses.block else None
        if (
            not loop
            or loop.name != "for"
            or start is not loop.regions[0].args[0]
            or not self.ranges.divides(size, start)
        ):
            return None
        if op.operands[1:] != loop.operands[1:2] or self.ranges.of(loop.operands[2]).low < 0:
            return None
        stops = [stop for stop in _least_of(loop.operands[1]) if not self.ranges.divides(size, stop)]
        if len(stops) > 1:
            return None
        return self.builder.emit("span", self.get(start), *map(self.get, stops), size=size)


def _least_of(value: Value) -> list[Value]:
    op = value.made_by("minimum")
    return [arm for operand in op.operands for arm in _least_of(operand)] if op else [value]
