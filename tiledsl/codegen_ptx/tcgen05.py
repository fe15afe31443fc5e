"""Dots by Blackwell's `tcgen05.mma`, which one thread issues, and which accumulates in tensor memory.

An instruction takes 128 rows, or 64, by up to 256 columns and 32 bytes of K. No thread waits for one: the issuer's
`commit` and `release` become `tcgen05.commit`, which arrives on the mbarrier once earlier instructions have finished.
`sim/ptx/instructions/tcgen05_mma.py` lists the bits of the instruction descriptor.
"""

from __future__ import annotations

import math

from tiledsl.codegen_ptx.context import Context, lowers
from tiledsl.codegen_ptx.descriptors import Descriptors
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.codegen_ptx.shared_memory import Buffer
from tiledsl.codegen_ptx.tensor_memory import AFTER_SYNC, TensorBuffer, cta_group, slot_address
from tiledsl.ir import dtypes
from tiledsl.ir.block_scales import ATOM_BYTES, ATOM_ROWS, ATOM_SCALES, group_size, values_in
from tiledsl.ir.nodes import Op, Value
from tiledsl.ir.table import scales_of
from tiledsl.ir.types import PipelineType
from tiledsl.passes.analysis.mma import k_step
from tiledsl.passes.analysis.references import View
from tiledsl.passes.analysis.tensor_memory import TensorMatrix, dot_kind

_TYPE_CODES = {"f16": 0, "bf16": 1, "f32": 2, "e4m3": 0, "e5m2": 1, "u8": 1}
_UNSWIZZLED = 1 << 14 | 128 >> 4
"""The high word of a descriptor whose blocks of 8 rows of 16 bytes follow each other."""


def commit(context: Context, barrier: Reg) -> None:
    name = f"tcgen05.commit.{cta_group(context)}.mbarrier::arrive::one.shared::cluster"
    if context.selected.is_pair:
        context.code.ptx(
            f"{name}.multicast::cluster.b64 [$0], $1;", barrier, context.code.integer(3, "i16"), when=context.elected()
        )
    else:
        context.code.ptx(f"{name}.b64 [$0];", barrier, when=context.elected())


def copy_scales(context: Context, wait: Op, slot: Reg) -> None:
    """Of a slot that the issuer has waited for. Along the columns, all rows' atoms of one step of K come together."""
    pipeline, code = wait.operands[0].type, context.code
    assert isinstance(pipeline, PipelineType)
    dots = (op for op in context.role.op.walk() if op.name == "dot_into")
    read = {View.of(value).storage for dot in dots for value in scales_of(dot)}
    fields = [((pipeline.name, name), each.shape) for name, each in pipeline.fields if (pipeline.name, name) in read]

    def issue() -> None:
        code.ptx(AFTER_SYNC)
        for storage, shape in fields:
            extent, columns = context.allocation.buffers[storage], context.tensor.fields[storage]
            source = context.shared_address(extent.offset) + slot * extent.size
            target = context.tensor_base + columns.first + slot * columns.each
            for number in range(math.prod(shape) // ATOM_BYTES):
                block, atom = divmod(number, shape[1] // 2)
                low = (source + number * ATOM_BYTES) >> 4 & 0x3FFF
                copy = "tcgen05.cp.cta_group::1.32x128b.warpx4 [$0], from;"
                text = f"{{ .reg .b64 from; mov.b64 from, {{$1, {_UNSWIZZLED}}}; {copy} }}"
                code.ptx(text, target + (atom * shape[0] + block) * ATOM_SCALES, low)

    if fields:
        code.branch(context.elected(), issue)


@lowers("dot_into")
def _dot(context: Context, op: Op) -> None:
    dot = _Dot(context, op)
    context.code.branch(context.elected(), dot.issue)


class _Dot:
    def __init__(self, context: Context, op: Op) -> None:
        assert context.code.target.tensor_memory
        self.context, self.op, self.atom = context, op, context.code.target.tensor_memory.mma
        a, b, acc = op.operands[:3]
        self.a = TensorBuffer(context, a) if a.in_tensor_memory else Descriptors(Buffer(context, a), 1, 0, version=1)
        self.b, self.acc = Descriptors(Buffer(context, b), 0, 0, version=1), TensorBuffer(context, acc)
        self.matrix = TensorMatrix(acc.dtype, acc.shape)

    def issue(self) -> None:
        (rows, columns), a = self.matrix.padded_shape, self.op.operands[0]
        self.context.code.ptx(AFTER_SYNC)
        for row in range(0, rows, self.matrix.rows):
            for column in range(0, columns, self.atom.max_columns):
                for k in range(0, a.shape[1], k_step(self.atom, a.dtype)):
                    self._instruction(row, column, min(columns - column, self.atom.max_columns), k)

    def _scale_place(self, k: int) -> tuple[int, int]:
        """The atom and the byte of the first scale from `k` on."""
        a, scales = self.op.operands[0], scales_of(self.op)[0]
        return divmod(k * values_in(a.dtype) // (group_size(a.dtype, scales.dtype) or 1), ATOM_SCALES)

    def _scale_address(self, scales: Value, row: int, k: int) -> Reg:
        atoms = self._scale_place(k)[0] * scales.shape[0] + row // ATOM_ROWS
        return slot_address(self.context, View.of(scales)) + atoms * ATOM_SCALES

    def _description(self, width: int, k: int) -> int:
        (a, b), scales = self.op.operands[:2], scales_of(self.op)
        bits = _TYPE_CODES[a.dtype.short] << 7 | _TYPE_CODES[b.dtype.short] << 10 | width // 8 << 17
        bits |= (isinstance(self.a, Descriptors) and self.a.transposed) << 15 | self.b.transposed << 16
        bits |= self.matrix.rows * (1 + self.context.selected.is_pair) // 16 << 24
        if not scales:
            return bits | 1 << 4
        byte = self._scale_place(k)[1]
        return bits | byte << 4 | byte << 29 | (scales[0].dtype == dtypes.float8_e8m0fnu) << 23

    def _instruction(self, row: int, column: int, width: int, k: int) -> None:
        context, op = self.context, self.op
        if isinstance(self.a, Descriptors):
            (set_a, first), a = self.a.descriptor(row, k, "a", 1), "a"
        else:
            set_a, first, a = "", self.a.address(row, k), "[$1]"
        set_b, second = self.b.descriptor(column, k, "b", 2)
        scales = [self._scale_address(*each, k) for each in zip(scales_of(op), (row, column), strict=False)]
        accumulate = context.code.true if k else context.scalar(op.operands[3])
        name = f"tcgen05.mma.{cta_group(context)}.kind::{dot_kind(op)}"
        text = f"{name} [$0], {a}, b, $3, {'[$5], [$6], ' * bool(scales)}$4;"
        text = f"{{ .reg .b32 low; .reg .b64 a, b; {set_a} {set_b} {text} }}"
        context.code.ptx(
            text, self.acc.address(row, column), first, second, self._description(width, k), accumulate, *scales
        )
