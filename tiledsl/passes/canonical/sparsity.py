"""2:4 sparse operands: into the dot where the tensor cores take them, and otherwise expanded by selects.

                                  dot(a, b, acc, m)
dot(decompress(a, m), b, acc)  =>  or
                                  dot(where(first == column, a0, where(second == column, a1, 0)), b, acc)
"""

from __future__ import annotations

from tiledsl.ir import dtypes
from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.rules import SPARSE_TILE
from tiledsl.ir.table import metadata_of
from tiledsl.passes.canonical.canonicalize import clean_up
from tiledsl.passes.rewrite import Rewriter


def has_sparsity(kernel: KernelIR) -> bool:
    return any(op.name == "decompress" or (op.name == "dot" and metadata_of(op)) for op in kernel.body.walk())


def split_sparse_dots(kernel: KernelIR) -> KernelIR:
    """Write each as a dot of a `decompress`, which is the only form that other rewrites of a serial kernel know."""

    class Split(Rewriter):
        def visit(self, op: Op) -> None:
            if op.name != "dot" or not metadata_of(op):
                self.copy(op)
                return
            emit, (a, b, acc, metadata) = self.builder.emit, map(self.get, op.operands)
            dense = emit("decompress", a, emit("reshape", metadata, shape=(a.shape[0], a.shape[1] // 8)))
            self.substitute(op.result, emit("dot", dense, b, acc))

    return Split(kernel).run()


def lower_sparsity(kernel: KernelIR, is_native: bool) -> KernelIR:
    return clean_up(_LowerSparsity(kernel, is_native).run())


class _LowerSparsity(Rewriter):
    def __init__(self, kernel: KernelIR, is_native: bool) -> None:
        super().__init__(kernel)
        self.is_native = is_native

    def visit(self, op: Op) -> None:
        sparse = op.operands[0].made_by("decompress") if op.name == "dot" and self.is_native else None
        if op.name == "decompress":
            self.substitute(op.result, self._expanded(op))
        elif sparse and _fits(sparse.result):
            values, metadata = sparse.operands
            # Rows of a few words load slowly, so it stays in the shape that it was loaded in.
            source = stored.operands[0] if (stored := metadata.made_by("reshape")) else metadata
            zeros = self.builder.emit("broadcast", self.builder.constant(0, dtypes.float32), shape=op.result.shape)
            acc = self.get(op.operands[2]) if op.operands[2:] else zeros
            given = self.get(source if len(source.shape) == 2 else metadata)
            self.substitute(op.result, self.builder.emit("dot", self.get(values), self.get(op.operands[1]), acc, given))
        else:
            self.copy(op)

    def _expanded(self, op: Op) -> Value:
        emit, (values, metadata) = self.builder.emit, map(self.get, op.operands)
        (rows, words), word = metadata.shape, dtypes.uint16

        def number(value: int) -> Value:
            return self.builder.constant(value, word)

        shifts = emit("reshape", emit("mul", emit("iota", size=4, dtype=word), number(4)), shape=(1, 1, 4, 1))
        nibbles = emit("shr", emit("reshape", emit("bitcast", metadata, dtype=word), shape=(rows, words, 1, 1)), shifts)
        first, second = emit("and", nibbles, number(3)), emit("and", emit("shr", nibbles, number(2)), number(3))
        second = emit("xor", second, emit("cast", emit("eq", first, second), dtype=word))
        column = emit("reshape", emit("iota", size=4, dtype=word), shape=(1, 1, 1, 4))
        pairs, dense = emit("reshape", values, shape=(rows, words, 4, 2)), self.builder.constant(0, values.dtype)
        for at, place in enumerate((first, second)):
            value = emit("slice", pairs, starts=(0, 0, 0, at), shape=(rows, words, 4, 1), steps=(1, 1, 1, 1))
            dense = emit("where", emit("eq", place, column), value, dense)
        return emit("reshape", dense, shape=op.result.shape)


def _fits(dense: Value) -> bool:
    return dense.dtype.is_float and dense.dtype.bits == 16 and all(size % SPARSE_TILE == 0 for size in dense.shape)
