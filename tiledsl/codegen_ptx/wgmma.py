"""Matrix products: on the tensor cores where the layouts allow, and otherwise by a loop of multiply-adds."""

from __future__ import annotations

from tiledsl.codegen_ptx import arithmetic, casts, elements
from tiledsl.codegen_ptx.context import Context, lowers
from tiledsl.codegen_ptx.emitter import Emitter, Reg, Variable, assign
from tiledsl.codegen_ptx.mma_sync import WarpDot, packed_operand
from tiledsl.codegen_ptx.shared_memory import Buffer
from tiledsl.diagnostics import Code, error
from tiledsl.ir.nodes import Op
from tiledsl.ir.table import is_await
from tiledsl.passes import wgmma
from tiledsl.passes.wgmma import MAX_COLUMNS, PROMOTION_STEPS, PTX_TYPES, ROWS, Split
from tiledsl.targets import WARPGROUP

_PROMOTION_COLUMNS = 128


def pin(code: Emitter, registers: list[Reg], text: str = "") -> list[Reg]:
    """Tie values to a place among the instructions, so that LLVM moves neither their definitions nor uses across it."""
    return code.ptx(text, tied=registers) if registers or text else []


def anchor(context: Context, op: Op) -> bool:
    """Keep LLVM from sinking arithmetic below `op`, by reading its results in an empty statement."""
    values = context.protocol.anchored.get(op, [])
    for value in values:
        words = elements.compact(context[value], value.dtype)
        if words[0].ty not in ("i1", "i8"):
            context.code.ptx("", *words)
    return bool(values)


@lowers("dot_async")
def _dot(context: Context, op: Op) -> None:
    split = context.protocol.splits[op]
    if (depth := context.protocol.depths.get(op)) is not None:
        context[op.operands[2]] = pin(context.code, context[op.operands[2]], f"wgmma.wait_group.sync.aligned {depth};")
    if isinstance(split, Split) and split.team == 1:
        context[op.result] = WarpDot(context, op, split).run()
        return
    if isinstance(split, Split):
        anchor(context, op)
        dot = _TensorCoreDot(context, op, split)
        context[op.result] = dot.issue()
        context.fragments[op.result] = dot.fragments + context.fragments.get(op.operands[-1], [])
        if dot.fragments and not _ends_in_its_block(context, op):
            reason = "its first operand is in registers, and it is not waited for in the same block"
            context.advise(Code.SERIALISED, f"this dot finishes before the next operation: {reason}", op)
            context[op.result] = pin(context.code, context[op.result], "wgmma.wait_group.sync.aligned 0;")
            context.code.ptx("", *dot.fragments)
        return
    if op.operands[0].is_tile:
        raise error(Code.LAYOUT, f"this dot cannot run: {split}", op.location, "write its first operand to a buffer")
    context.advise(Code.SLOW_DOT, f"this dot does not use the tensor cores: {split}", op)
    context[op.result] = _general(context, op)


def _ends_in_its_block(context: Context, dot: Op) -> bool:
    """Otherwise nothing would keep LLVM from reusing the registers of its operand while it runs."""
    users = [user for user in context.uses.users[dot.result] if context.uses.block[user] is context.uses.block[dot]]
    return any(is_await(u) or (u.name == "dot_async" and _ends_in_its_block(context, u)) for u in users)


class _Operand:
    """A matrix in shared memory, as wgmma descriptors."""

    def __init__(self, buffer: Buffer, k_dim: int, share: Reg) -> None:
        self.buffer, self.k_dim = buffer, k_dim
        self.transposed = buffer.contiguous_dim != k_dim
        swizzle, leading = buffer.layout.swizzle, buffer.panel_bytes if self.transposed else 16
        start = buffer.base + buffer.offset(self._coordinates(share, 0), within_view=False)
        self.low = (start >> 4 & 0x3FFF) + (leading >> 4 << 16)
        self.high = {128: 1, 64: 2, 32: 3}[swizzle] << 30 | 8 * swizzle >> 4

    def _coordinates(self, position: Reg | int, k: int) -> list[Reg | int]:
        return [position, k] if self.k_dim else [k, position]

    def descriptor(self, position: int, k: int, name: str, operand: int) -> tuple[str, Reg]:
        """PTX that sets the register `name`, and its operand. Left to LLVM, every descriptor would take a register."""
        step = self.buffer.offset(self._coordinates(position, k)) >> 4
        low = self.low if step.number is not None else self.low + step
        return f"add.u32 low, ${operand}, {step.number or 0}; mov.b64 {name}, {{low, {self.high}}};", low


class _TensorCoreDot:
    def __init__(self, context: Context, op: Op, split: Split) -> None:
        self.context, self.op, self.split, self.code = context, op, split, context.code
        a, b = op.operands[:2]
        group = context.team.warp // WARPGROUP
        self.b = _Operand(Buffer(context, b), 0, group // split.by_rows % split.by_columns * split.columns)
        self.a = None if a.is_tile else _Operand(Buffer(context, a), 1, group % split.by_rows * ROWS)
        self.step = wgmma.k_step(a.dtype)
        self.steps = range(0, a.shape[1], self.step)
        self.fragments: list[Reg] = []
        if a.is_tile:
            # Nothing else may even read these while the dot runs, so they are a copy if the tile is used again.
            self.fragments = pin(self.code, packed_operand(context, a))

    def issue(self) -> list[Reg]:
        acc = self.context[self.op.operands[2]] if len(self.op.operands) > 2 else []
        if wgmma.promotes(self.op):
            return self._promoted(acc)
        acc = pin(self.code, acc, "wgmma.fence.sync.aligned;")
        pieces = {piece: acc[self._registers(*piece)] for piece in self._pieces(MAX_COLUMNS)}
        for k in self.steps:
            pieces = {piece: self._instruction(sums, *piece, k) for piece, sums in pieces.items()}
        self.code.ptx("wgmma.commit_group.sync.aligned;")
        return [register for sums in pieces.values() for register in sums]

    def _promoted(self, acc: list[Reg]) -> list[Reg]:
        result = []
        for piece in self._pieces(_PROMOTION_COLUMNS):
            total = acc[self._registers(*piece)]
            for first in range(0, len(self.steps), PROMOTION_STEPS):
                sums = pin(self.code, [], "wgmma.fence.sync.aligned;")
                for k in self.steps[first : first + PROMOTION_STEPS]:
                    sums = self._instruction(sums, *piece, k)
                self.code.ptx("wgmma.commit_group.sync.aligned;")
                sums = pin(self.code, sums, "wgmma.wait_group.sync.aligned 0;")
                dtype = self.op.result.dtype
                total = (
                    [arithmetic.apply("add", pair, dtype) for pair in zip(total, sums, strict=True)] if total else sums
                )
            result += pin(self.code, total)
        return result

    def _pieces(self, most: int) -> list[tuple[int, int, int]]:
        """The block of rows, first column and width of each instruction's share of the accumulator."""
        columns = self.split.columns
        return [
            (block, n, min(most, columns - n))
            for block in range(self.split.row_blocks)
            for n in range(0, columns, most)
        ]

    def _registers(self, block: int, column: int, width: int) -> slice:
        first = (block * self.split.columns + column) // 2
        return slice(first, first + width // 2)

    def _instruction(self, sums: list[Reg], block: int, column: int, width: int, k: int) -> list[Reg]:
        (a, b), dtype, count = self.op.operands[:2], self.op.result.dtype, width // 2
        set_b, b_low = self.b.descriptor(column, k, "b", count + 1)
        if self.a:
            set_a, a_low = self.a.descriptor(block * ROWS * self.split.by_rows, k, "a", count + 2)
            first = [a_low]
        else:
            place = 4 * (block * len(self.steps) + k // self.step)
            set_a, first = "", self.fragments[place : place + 4]
        operands = [
            elements.operand_list(0, count),
            "a" if self.a else elements.operand_list(count + 2, 4),
            "b",
            f"${count}",
        ]
        operands += ["1", "1"] if dtype.is_float else []
        operands += [str(int(side.transposed)) for side in (self.a, self.b) if side and a.dtype.bits == 16]
        types = f"{'f32' if dtype.is_float else 's32'}.{PTX_TYPES[a.dtype]}.{PTX_TYPES[b.dtype]}"
        text = f"wgmma.mma_async.sync.aligned.m64n{width}k{self.step}.{types} {', '.join(operands)};"
        text = f"{{ .reg .b32 low; .reg .b64 a, b; {set_a} {set_b} {text} }}"
        accumulate, out = self.code.integer(bool(sums), "i1"), [elements.llvm_type(dtype)] * count
        return self.code.ptx(text, accumulate, b_low, *first, tied=sums, out=out)


def _general(context: Context, op: Op) -> list[Reg]:
    code, layout, shape, dtype = context.code, context.layout(op.result), op.result.shape, op.result.dtype
    zeros = [elements.constant(code, 0, dtype)] * layout.register_count
    sums = [Variable(value) for value in (context[op.operands[2]] if len(op.operands) > 2 else zeros)]
    corner, offsets = context.corner(layout, 2), layout.offsets(2)
    buffers = [Buffer(context, operand) for operand in op.operands[:2]]

    def factors(dim: int, k: Reg) -> dict[int, Reg]:
        """This thread's rows of `a`, or columns of `b`, at `k`. Padding repeats the last."""
        found, buffer = {}, buffers[dim]
        for offset in dict.fromkeys(offset[dim] for offset in offsets):
            position = corner[dim] + offset
            position = position.at_most(shape[dim] - 1) if layout.extent(dim) > shape[dim] else position
            (element,) = elements.load(
                "shared", buffer.address([k, position] if dim else [position, k]), 1, buffer.dtype
            )
            found[offset] = casts.convert(element, buffer.dtype, dtype)
            if op.attrs["precision"] == "tf32":
                found[offset] = (element.bitcast("i32") & -(1 << 13)).bitcast("float")
        return found

    with code.loop(code.integer(0), op.operands[0].shape[1]) as k:
        rows, columns = factors(0, k), factors(1, k)
        triples = [(rows[m], columns[n], total.get()) for (m, n), total in zip(offsets, sums, strict=True)]
        assign(
            sums, [arithmetic.apply("fma", (x, y, z), dtype) if dtype.is_float else x * y + z for x, y, z in triples]
        )
    return [total.get() for total in sums]
