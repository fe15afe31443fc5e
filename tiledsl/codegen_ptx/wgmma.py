"""Dots by Hopper's `wgmma`, which a warpgroup issues and which runs asynchronously from shared memory."""

from __future__ import annotations

from itertools import product, takewhile

from tiledsl.codegen_ptx import arithmetic, elements
from tiledsl.codegen_ptx.context import Context
from tiledsl.codegen_ptx.descriptors import Descriptors
from tiledsl.codegen_ptx.emitter import Emitter, Reg
from tiledsl.codegen_ptx.mma_sync import PTX_TYPES, packed_operand
from tiledsl.codegen_ptx.shared_memory import Buffer
from tiledsl.ir.dtypes import uint16
from tiledsl.ir.layouts import Layout
from tiledsl.ir.nodes import Op, Value
from tiledsl.ir.table import is_await, is_mma, metadata_of
from tiledsl.ir.types import TokenType
from tiledsl.passes.analysis.instruction_selection import is_awaited_in_its_block
from tiledsl.passes.analysis.mma import TiledMma, k_step, promotes

_PROMOTION_COLUMNS = 128


_WORTH_OVERLAPPING = 64
"""How many instructions must overlap a running dot to repay the cost of keeping its wait below them."""


def pin(code: Emitter, registers: list[Reg], text: str = "") -> list[Reg]:
    """Tie values to a place among the instructions, so that LLVM moves neither their definitions nor uses across it."""
    return code.ptx(text, tied=registers) if registers or text else []


def _waits_for_dot(op: Op) -> bool:
    return op.sync.wait_group is not None and not isinstance(op.operands[0].type, TokenType)


def anchor(context: Context, op: Op) -> bool:
    """Keep LLVM from sinking arithmetic below a dot, or a wait on one, by reading its results in an empty statement."""
    block = context.uses.block[op]
    place, computed = block.ops.index(op), list[Value]()
    for each in takewhile(lambda each: not (is_mma(each) or is_await(each)), reversed(block.ops[:place])):
        if not each.regions and each.name not in ("transpose", "cluster_reduce"):  # The latter is received when used.
            computed[:0] = [value for value in each.results if value.is_tile and value not in context.cheap]
    if is_await(op) and sum(value.layout.register_count for value in computed if value.layout) < _WORTH_OVERLAPPING:
        return False
    needed = {*block.yields, *(value for later in block.ops[place + 1 :] for value in later.uses())}
    computed = [value for value in computed if not context.is_deferred(value)]
    values = [value for value in computed if value in needed] if any(map(_waits_for_dot, block.ops)) else []
    for value in values:
        words = elements.compact(context[value], value.dtype)
        if words[0].ty not in ("i1", "i8"):
            context.code.ptx("", *words)
    return bool(values)


def wait(code: Emitter, registers: list[Reg], pending: int) -> list[Reg]:
    return pin(code, registers, f"wgmma.wait_group.sync.aligned {pending};")


def lower(context: Context, op: Op, tiling: TiledMma) -> list[Reg]:
    anchor(context, op)
    dot = _Wgmma(context, op, tiling)
    result = dot.issue()
    context.fragments[op.result] = dot.fragments + context.fragments.get(op.operands[-1], [])
    if dot.fragments and not is_awaited_in_its_block(op, context.uses):
        result = wait(context.code, result, 0)
        context.code.ptx("", *dot.fragments)
    return result


class _Wgmma:
    def __init__(self, context: Context, op: Op, tiling: TiledMma) -> None:
        self.context, self.op, self.tiling, self.code = context, op, tiling, context.code
        a, b = op.operands[:2]
        group = context.role.warp // tiling.atom.warps
        self.b = Descriptors(Buffer(context, b), 0, group // tiling.by_rows % tiling.by_columns * tiling.columns)
        self.a = None if a.is_tile else Descriptors(Buffer(context, a), 1, group % tiling.by_rows * tiling.atom.rows)
        self.step = k_step(tiling.atom, a.dtype)
        self.steps = range(0, a.shape[1], self.step)
        self.fragments: list[Reg] = []
        if a.is_tile:
            # Nothing else may even read these while the dot runs, so they are a copy if the tile is used again.
            self.fragments = pin(self.code, packed_operand(context, a))

        self.metadata = pin(self.code, self._metadata(given)) if (given := metadata_of(op)) else []
        self.fragments = self.fragments + self.metadata

    def _metadata(self, given: Value) -> list[Reg]:
        """For each block of rows and each 64 columns, lane `4g + t` has the `t`th words of rows `g` and `g + 8`.

        An instruction takes 32 columns from two lanes of each four. It leaves equal positions undefined.
        """
        tiling, words, found = self.tiling, self.op.operands[1].shape[0] // 16, []
        row, pair = self.context.corner(Layout((), tiling.accumulator.lanes, tiling.accumulator.warps[:1]), 2)
        base = Buffer(self.context, given).address([0] * len(given.shape)) + pair
        for block, first in product(range(tiling.row_blocks), range(0, words, 4)):
            top = (row + block * tiling.atom.rows * tiling.by_rows).at_most(self.op.result.shape[0] - 9)
            low, high = (
                elements.load("shared", base + ((top + below) * words + first) * 2, 1, uint16)[0].resize("i32", False)
                for below in (0, 8)
            )
            differ = (word := low | high << 16) ^ word >> 2
            found.append(word ^ ((differ | differ >> 1) & 0x11111111 ^ 0x11111111) << 2)
        return found

    def issue(self) -> list[Reg]:
        acc = self.context[self.op.operands[2]] if len(self.op.operands) > 2 else []
        if promotes(self.op):
            return self._promoted(acc)
        acc = pin(self.code, acc, "wgmma.fence.sync.aligned;")
        pieces = {piece: acc[self._registers(*piece)] for piece in self._pieces(self.tiling.atom.max_columns)}
        for k in self.steps:
            pieces = {piece: self._instruction(sums, *piece, k) for piece, sums in pieces.items()}
        self.code.ptx("wgmma.commit_group.sync.aligned;")
        return [register for sums in pieces.values() for register in sums]

    def _promoted(self, acc: list[Reg]) -> list[Reg]:
        """The tensor cores accumulate fp8 with few bits, so every few steps the sums are added to float32 registers."""
        result, together = [], self.tiling.atom.promotion_steps
        for piece in self._pieces(_PROMOTION_COLUMNS):
            total = acc[self._registers(*piece)]
            for first in range(0, len(self.steps), together):
                sums = pin(self.code, [], "wgmma.fence.sync.aligned;")
                for k in self.steps[first : first + together]:
                    sums = self._instruction(sums, *piece, k)
                self.code.ptx("wgmma.commit_group.sync.aligned;")
                sums = wait(self.code, sums, 0)
                dtype = self.op.result.dtype
                total = (
                    [arithmetic.apply("add", pair, dtype) for pair in zip(total, sums, strict=True)] if total else sums
                )
            result += pin(self.code, total)
        return result

    def _pieces(self, most: int) -> list[tuple[int, int, int]]:
        """The block of rows, first column and width of each instruction's share of the accumulator."""
        columns = self.tiling.columns
        return [
            (block, n, min(most, columns - n))
            for block in range(self.tiling.row_blocks)
            for n in range(0, columns, most)
        ]

    def _registers(self, block: int, column: int, width: int) -> slice:
        first = (block * self.tiling.columns + column) // 2
        return slice(first, first + width // 2)

    def _instruction(self, sums: list[Reg], block: int, column: int, width: int, k: int) -> list[Reg]:
        (a, b), dtype, count = self.op.operands[:2], self.op.result.dtype, width // 2
        set_b, b_low = self.b.descriptor(column, k * (sparsity := 2 if self.metadata else 1), "b", count + 1)
        if self.a:
            set_a, a_low = self.a.descriptor(block * self.tiling.atom.rows * self.tiling.by_rows, k, "a", count + 2)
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
        if self.metadata:
            operands[3:3] = f"${count + 2 + len(first)}", str(k // self.step % 2)
            first = [*first, self.metadata[(block * len(self.steps) + k // self.step) // 2]]
        operands += ["1", "1"] if dtype.is_float else []
        operands += [str(int(side.transposed)) for side in (self.a, self.b) if side and a.dtype.bits == 16]
        types = f"{'f32' if dtype.is_float else 's32'}.{PTX_TYPES[a.dtype]}.{PTX_TYPES[b.dtype]}"
        text = f"wgmma.mma_async{'.sp' * bool(self.metadata)}.sync.aligned.m64n{width}k{self.step * sparsity}.{types} "
        text += f"{', '.join(operands)};"
        text = f"{{ .reg .b32 low; .reg .b64 a, b; {set_a} {set_b} {text} }}"
        accumulate, out = self.code.integer(bool(sums), "i1"), [elements.llvm_type(dtype)] * count
        return self.code.ptx(text, accumulate, b_low, *first, tied=sums, out=out)
