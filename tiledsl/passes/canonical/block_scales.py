"""Block-scaled operands: into the dot where the tensor cores take scales, and otherwise unpacked to 16 bits.

                                                        dot(a, b.T, acc, blocked(s), blocked(t))
    dot(dequantize(a, s), dequantize(b, t).T, acc)  =>  or
                                                        dot(cast(unpack(a)) * s, (cast(unpack(b)) * t).T, acc)

An MMA fragment gives a thread two neighbours of every eight along K. Unpacked in that order, e2m1 would take a byte
from each word, and a scale for every four values. A dot does not mind the order of K, so both operands are permuted: a
thread then has 16 adjacent bytes, with one or two scales, and the two halves of a word give it a pair at once.
"""

from __future__ import annotations

import math

from tiledsl.ir import block_scales, dtypes
from tiledsl.ir.builder import Builder
from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.table import scales_of
from tiledsl.passes.canonical.canonicalize import clean_up
from tiledsl.passes.rewrite import Rewriter

_THREADS, _IN_A_WORD, _WORDS = 4, 8, 4


def has_block_scales(kernel: KernelIR) -> bool:
    return any(op.name == "dequantize" or (op.name == "dot" and scales_of(op)) for op in kernel.body.walk())


def split_scaled_dots(kernel: KernelIR) -> KernelIR:
    """Write each as a dot of `dequantize`s, which is the only form that other rewrites of a serial kernel know."""

    class Split(Rewriter):
        def visit(self, op: Op) -> None:
            if op.name != "dot" or not scales_of(op):
                self.copy(op)
                return
            builder, (a, b, acc, *scales) = self.builder, map(self.get, op.operands)
            pairs = zip((a, _transposed(builder, b)), scales, strict=True)
            x, y = (builder.emit("dequantize", v, _unblocked(builder, s), dtype=dtypes.bfloat16) for v, s in pairs)
            self.substitute(op.result, builder.emit("dot", x, _transposed(builder, y), acc))

    return Split(kernel).run()


def lower_block_scales(kernel: KernelIR, is_native: bool) -> KernelIR:
    return clean_up(_LowerBlockScales(kernel, is_native).run())


def _transposed(builder: Builder, matrix: Value) -> Value:
    return builder.emit("transpose", matrix, axes=(1, 0))


def _permuted(
    builder: Builder, tile: Value, split: tuple[int, ...], axes: tuple[int, ...], shape: tuple[int, ...]
) -> Value:
    return builder.emit(
        "reshape", builder.emit("transpose", builder.emit("reshape", tile, shape=split), axes=axes), shape=shape
    )


def _unblocked(builder: Builder, scales: Value) -> Value:
    shapes = block_scales.by_atoms(scales.shape), block_scales.unblocked_shape(scales.shape)
    return _permuted(builder, scales, shapes[0], block_scales.SWAPS_ATOMS, shapes[1])


class _LowerBlockScales(Rewriter):
    def __init__(self, kernel: KernelIR, is_native: bool) -> None:
        super().__init__(kernel)
        self.is_native = is_native

    def visit(self, op: Op) -> None:
        transpose = op.operands[1].made_by("transpose") if op.name == "dot" else None
        sides = (
            (op.operands[0], transpose.operands[0])
            if transpose and transpose.attrs["axes"] == (1, 0)
            else op.operands[:1]
        )
        scaled = [found for side in sides if (found := side.made_by("dequantize"))] if op.name == "dot" else []
        if op.name == "dequantize":
            self.substitute(op.result, self._unpacked(op))
        elif len(scaled) == 2 and self.is_native and self._is_one_format(*scaled):
            self._fuse(op, scaled)
        elif any(each.operands[0].dtype == dtypes.uint8 for each in scaled):
            self._permute(op)
        else:
            self.copy(op)

    def _is_one_format(self, *scaled: Op) -> bool:
        formats = {(op.operands[0].dtype.is_fp8, op.operands[1].dtype) for op in scaled}
        is_whole = all(block_scales.blocked_shape(*op.operands[1].shape) for op in scaled)
        return len(formats) == 1 and is_whole and scaled[0].result.dtype == dtypes.bfloat16

    def _fuse(self, op: Op, scaled: list[Op]) -> None:
        builder, scales = self.builder, []
        for each in (self.get(each.operands[1]) for each in scaled):
            blocked = block_scales.blocked_shape(*each.shape) or ()
            scales.append(_permuted(builder, each, block_scales.by_rows(blocked), block_scales.SWAPS_ATOMS, blocked))
        a, b = (self.get(each.operands[0]) for each in scaled)
        zeros = builder.emit("broadcast", builder.constant(0, dtypes.float32), shape=op.result.shape)
        acc = self.get(op.operands[2]) if op.operands[2:] else zeros
        self.substitute(op.result, builder.emit("dot", a, _transposed(builder, b), acc, *scales))

    def _permute(self, op: Op) -> None:
        builder, (a, b, *acc) = self.builder, map(self.get, op.operands)
        words = math.gcd(a.shape[1] // (_THREADS * _IN_A_WORD), _WORDS)

        def in_order_of_fragments(rows: Value) -> Value:
            split = rows.shape[0], rows.shape[1] // (_THREADS * words * _IN_A_WORD), _THREADS, words, 2, _IN_A_WORD // 2
            return _permuted(builder, rows, split, (0, 1, 3, 5, 2, 4), rows.shape)

        if a.shape[1] % (_THREADS * _IN_A_WORD) == 0:
            a, b = in_order_of_fragments(a), _transposed(builder, in_order_of_fragments(_transposed(builder, b)))
        self.copy(op, [a, b, *acc])

    def _unpacked(self, op: Op) -> Value:
        """Every product of a value and a scale is exact in bfloat16, unless it is out of range."""
        emit, constant, (values, scales) = self.builder.emit, self.builder.constant, map(self.get, op.operands)
        dtype = op.result.dtype if scales.dtype.is_fp8 else dtypes.bfloat16
        if values.dtype == dtypes.uint8:
            shifts = emit("mul", emit("iota", size=2, dtype=dtypes.uint8), constant(4, dtypes.uint8))
            nibbles = emit(
                "shr", emit("reshape", values, shape=(*values.shape, 1)), emit("reshape", shifts, shape=(1, 1, 2))
            )
            values = emit("bitcast", nibbles, dtype=dtypes.float4_e2m1fn)
        if scales.dtype.is_fp8:  # The tensor cores ignore its sign.
            bits = emit("and", emit("bitcast", scales, dtype=dtypes.uint8), constant(0x7F, dtypes.uint8))
            scales = emit("bitcast", bits, dtype=scales.dtype)
        groups = emit("reshape", values, shape=(*scales.shape, op.result.shape[1] // scales.shape[1]))
        factors = emit("reshape", emit("cast", scales, dtype=dtype), shape=(*scales.shape, 1))
        product = emit("reshape", emit("mul", emit("cast", groups, dtype=dtype), factors), shape=op.result.shape)
        return emit("cast", product, dtype=op.result.dtype)
