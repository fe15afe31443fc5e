"""Turn indices that count up by one into spans. Only a span is known to be contiguous, as vectors and TMA need.

x[start + arange(64), k]                       =>    x[span(start, 64), k]
gather(x, (rows[:, None], columns[None, :]))   =>    x[rows, columns]
gather(x, (rows[None, :], columns[:, None]))   =>    x[rows, columns].T
"""

from __future__ import annotations

from tiledsl.ir import dtypes
from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.table import is_reference
from tiledsl.passes.analysis.ranges import FAR
from tiledsl.passes.canonical.canonicalize import clean_up
from tiledsl.passes.rewrite import Rewriter


def raise_contiguous(kernel: KernelIR) -> KernelIR:
    indices = (index for op in kernel.body.walk() if is_reference(op) for index in op.operands)
    return clean_up(_RaiseContiguous(kernel).run()) if any(index.is_tile for index in indices) else kernel


def varying_dims(value: Value) -> list[int]:
    return [dim for dim, size in enumerate(value.shape) if size > 1]


def _crossed_dims(pick: Op) -> list[int] | None:
    """The dimension along which each index tile runs, if every dimension has just one."""
    dims = [varying_dims(index) for index in pick.operands if index.is_tile]
    return [dim for (dim,) in dims] if sorted(dims) == [[dim] for dim in range(len(pick.result.shape))] else None


class _RaiseContiguous(Rewriter):
    def visit(self, op: Op) -> None:
        pick = op.operands[0].made_by("pick") if op.name == "load" else None
        if op.name == "at" or (op.name == "pick" and _crossed_dims(op) == list(range(len(op.result.shape)))):
            self.values[op.result] = self._reference(op)
        elif pick and _crossed_dims(pick) == [1, 0]:
            others = (self._transposed(self.get(value)) for value in op.operands[1:])
            self.substitute(op.result, self._transposed(self.builder.emit("load", self._reference(pick), *others)))
        else:
            self.copy(op)

    def _transposed(self, value: Value) -> Value:
        """A mask stays an `and` of its terms, which `eliminate_masks` takes apart."""
        if both := value.made_by("and"):
            return self.builder.emit("and", *map(self._transposed, both.operands))
        return self.builder.emit("transpose", value, axes=(1, 0)) if value.is_tile else value

    def _reference(self, op: Op) -> Value:
        array, *indices = op.operands
        return self.builder.emit("at", self.get(array), *(self._index(index, op.name == "pick") for index in indices))

    def _index(self, index: Value, is_picked: bool) -> Value:
        emit, constant = self.builder.emit, self.builder.constant
        if not index.is_tile or not (is_picked or len(index.shape) == 1):
            return self.get(index)
        form, size = self.ranges.affine(index), max(index.shape)
        if not form or list(form.steps.values()) != [1] or max(map(abs, (form.constant, *form.terms.values()))) > FAR:
            return emit("reshape", self.get(index), shape=(size,))
        start = constant(form.constant)
        for value, factor in form.terms.items():
            start = emit("add", start, emit("mul", emit("cast", self.get(value), dtype=dtypes.int64), constant(factor)))
        return emit("span", start, size=size)
