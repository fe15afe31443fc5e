"""Index-set splitting: run the iterations in which a loop's masks hide nothing in a loop of their own, without them.

In causal attention, only the tiles on the diagonal then pay for comparisons and selects:

    for n in range(0, stop, 64):                       for n in range(0, diagonal, 64):
        s = where(n + columns <= rows, s, -inf)   =>       use(s)
        use(s)                                         for n in range(diagonal, stop, 64):
                                                           use(where(n + columns <= rows, s, -inf))

A mask that compares positions is decided for a whole tile when `factor * index + rest <= 0` with a loop-invariant
`rest`, so each gives a bound on the loop's index. There are up to three loops: masked, unmasked and masked. They carry
what the one did, futures included, so a software pipeline does not drain between them. No iteration is dropped.
"""

from __future__ import annotations

from collections.abc import Iterator

from tiledsl.ir import dtypes
from tiledsl.ir.control_flow import loop_indices
from tiledsl.ir.nodes import KernelIR, Op, Value, carried, splat
from tiledsl.ir.table import MATHS, is_loop
from tiledsl.passes.analysis.ranges import FAR, OPPOSITE, Affine
from tiledsl.passes.canonical.canonicalize import clean_up
from tiledsl.passes.rewrite import Rewriter

_MAX_OPERATIONS = 400


def split_masked_loops(kernel: KernelIR) -> KernelIR:
    split = _SplitMaskedLoops(kernel)
    return clean_up(split.run()) if split.masks else kernel


def _comparisons(mask: Value, wanted: bool) -> Iterator[tuple[Op, bool]]:
    """Comparisons, and the values that they must all have for `mask` to be `wanted`."""
    op = mask.op
    if op and op.name in OPPOSITE:
        yield op, wanted
    elif op and op.name in ("and" if wanted else "or", "not", "reshape", "broadcast", "transpose"):
        for operand in op.operands:
            yield from _comparisons(operand, wanted != (op.name == "not"))
    elif op and op.name in ("and", "or"):  # Either operand would do, so this is only clear if one has no comparisons.
        first, second = (list(_comparisons(operand, wanted)) for operand in op.operands)
        yield from () if first and second else first + second


class _SplitMaskedLoops(Rewriter):
    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self.decided: dict[Op, bool] = {}
        loops = [op for op in kernel.body.walk() if op.name == "for" and op.operands[2].constant and self._is_hot(op)]
        self.divergent = self._divergent(list(kernel.body.walk()))
        self.masks = {loop: masks for loop in loops if (masks := dict(self._masks(loop)))}

    def _divergent(self, ops: list[Op]) -> set[Value]:
        """Values that differ within a cluster. None may bound a loop, since multicast needs equal trip counts."""
        if not any(op.name == "copy_async" and op.attrs["multicast"] for op in ops):
            return set()
        return self.uses.dependents(index for op in ops if op.name == "grid" for index in loop_indices(op))

    def _is_hot(self, loop: Op) -> bool:
        names = [op.name for op in loop.regions[0].walk()]
        computes = any(op.name in ("dot_async", *MATHS) and not op.result.is_scalar for op in loop.regions[0].walk())
        return computes and is_loop.isdisjoint(names) and len(names) <= _MAX_OPERATIONS

    def _masks(self, loop: Op) -> Iterator[tuple[Op, tuple[bool, Affine]]]:
        """Each comparison, its value where nothing is masked, and a sum that is at most 0 if all elements have that."""
        index = loop.regions[0].args[0]
        first, last = map(self.ranges.of, loop.operands[:2])
        near = range(-FAR // 2, FAR // 2)
        # A start that is far on the side of the stop leaves no iteration, provided that the stop is near.
        far, other = (
            (first.low, (first.high, last.high))
            if (loop.operands[2].constant or 0) > 0
            else (first.high, (first.low, last.low))
        )
        if far not in near or not any(bound in near for bound in other):
            return
        for op in loop.regions[0].walk():
            if op.name != "where" or not op.operands[0].is_tile:
                continue
            for comparison, wanted in _comparisons(op.operands[0], splat(op.operands[1]) is None):
                form = self.ranges.difference(comparison) if comparison.operands[0].dtype.is_integer else None
                if (
                    form
                    and all(v.dtype != dtypes.uint64 and (v is index or v not in self.divergent) for v in form.terms)
                    and not any(value is not index and self.uses.within(value, loop) for value in form.terms)
                ):
                    name = comparison.name if wanted else OPPOSITE[comparison.name]
                    form = form * (-1 if name in ("gt", "ge") else 1)
                    worst = form.constant + form.spread(comparison.result.shape).high + (name in ("lt", "gt"))
                    yield comparison, (wanted, Affine(worst, form.terms))

    def get(self, value: Value) -> Value:
        if value.op not in self.decided:
            return super().get(value)
        assert value.op
        constant = self.builder.constant(self.decided[value.op], dtypes.bool_)
        if value.is_scalar:
            return constant
        tile = self.builder.emit("broadcast", constant, shape=value.shape)
        tile.layout = value.layout
        return tile

    def _clamped(self, value: Value) -> Value:
        emit, constant = self.builder.emit, self.builder.constant
        wide = emit("cast", self.get(value), dtype=dtypes.int64)
        near = self.ranges.of(value).inside(-FAR, FAR)
        return wide if near else emit("minimum", emit("maximum", wide, constant(-FAR)), constant(FAR))

    def visit(self, op: Op) -> None:
        if op not in self.masks:
            self.copy(op)
            return
        emit, constant, step = self.builder.emit, self.builder.constant, int(op.operands[2].constant or 0)
        sign = constant(1 if step > 0 else -1)
        # Here indices are multiplied by the step's sign, so that they rise.
        start, stop = (emit("mul", self._clamped(bound), sign) for bound in op.operands[:2])
        low, high = start, stop
        for _, form in self.masks[op].values():
            terms = dict(form.terms)
            factor = terms.pop(op.regions[0].args[0], 0) * (1 if step > 0 else -1)
            room = constant(-form.constant)
            for value, times in terms.items():
                room = emit("sub", room, emit("mul", self._clamped(value), constant(times)))
            if factor > 0:
                high = emit("minimum", high, emit("add", emit("floordiv", room, constant(factor)), constant(1)))
            elif factor < 0:
                low = emit("maximum", low, emit("cdiv", room, constant(factor)))
            else:
                high = emit("where", emit("ge", room, constant(0)), high, start)

        def reach(first: Value, bound: Value) -> Value:
            trip_count = emit("cdiv", emit("maximum", emit("sub", bound, first), constant(0)), constant(abs(step)))
            return emit("add", first, emit("mul", trip_count, constant(abs(step))))

        middle = start if low is start else reach(start, emit("minimum", low, stop))
        parts = (
            [(start, middle)] * (low is not start)
            + [(middle, high)]
            + [(reach(middle, high), stop)] * (high is not stop)
        )
        values = [self.get(value) for value in carried(op)]
        for first, end in parts:
            bounds = [emit("mul", first, sign), emit("mul", end, sign), constant(step)]
            if (first, end) == (middle, high):
                self.decided = {comparison: wanted for comparison, (wanted, _) in self.masks[op].items()}
            values, self.decided = self.copy(op, bounds + values).results, {}
