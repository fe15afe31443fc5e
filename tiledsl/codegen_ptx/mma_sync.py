"""Dots by `mma.sync`, which a warp feeds from its registers and finishes before it goes on.

Buffers, their swizzles and the accumulator's fragments are laid out as for `wgmma`. Each warp loads its own operands
with `ldmatrix`, so warps take square shares of a dot, which read the least: 64x64 of a 128x256 tile. If the result is
reduced or multiplied again, as in attention, each warp takes whole rows, and the result stays in registers.
`passes/analysis/mma.py` chooses the shares.

Operands arrive by `cp.async` (see `copies`), and the warps that compute also issue those. The scheduler refills a slot
one release after it is freed, if the load still has a whole iteration in which to land, so that a warp waits only when
it is far ahead of another. With two slots, the warps meet once an iteration. A block of four warps leaves half of the
shared memory to a second block if it can, whose work fills its stalls.
"""

from __future__ import annotations

from tiledsl.codegen_ptx import arithmetic, elements
from tiledsl.codegen_ptx.context import Context
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.codegen_ptx.shared_memory import Buffer
from tiledsl.ir import dtypes
from tiledsl.ir.block_scales import ATOM_BYTES, ATOM_ROWS, ATOM_SCALES, group_size, values_in
from tiledsl.ir.layouts import Layout, Mode
from tiledsl.ir.nodes import Op, Value
from tiledsl.ir.table import scales_of
from tiledsl.passes.analysis.mma import TiledMma, k_step, promotes

PTX_TYPES = {
    dtypes.float16: "f16",
    dtypes.bfloat16: "bf16",
    dtypes.float32: "tf32",
    dtypes.float8_e4m3fn: "e4m3",
    dtypes.float8_e5m2: "e5m2",
    dtypes.int8: "s8",
    dtypes.uint8: "u8",
}
_N = 8
_OPERANDS = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"


def packed_operand(context: Context, a: Value) -> list[Reg]:
    """A first operand that is in registers, as four words for each instruction, with zeros past the end of K."""
    real = context.inside(context.layout(a), a.shape, [1])
    zeroed = [context.code.select(inside, element, 0) for inside, element in zip(real, context[a], strict=True)]
    return elements.pack(zeroed, a.dtype)


class _Fragments:
    """An operand in shared memory, as `ldmatrix` reads it: in matrices of 8 rows of 16 bytes, four at a time.

    Lane `8m + r` gives the address of row `r` of matrix `m`. An instruction wants the matrices of `a` in the order of
    their rows and then of K, and those of `b` in the order of K.
    """

    def __init__(self, context: Context, operand: Value, side: int, tiling: TiledMma, places: list[int], steps: range):
        buffer, k_dim, self.code = Buffer(context, operand), 1 - side, context.code
        self.transposed = buffer.contiguous_dim != k_dim
        halves = Mode(2, side, 8), Mode(2, k_dim, steps.step // 2)
        lanes = (Mode(8, 1 - buffer.contiguous_dim, 1), *(halves[::-1] if side else halves))
        warps = tiling.accumulator.collapse([k_dim]).warps
        keys = [(place, k) for k in steps for place in places]
        found = buffer.addresses(Layout((), lanes, warps), [key[::-1] if side else key for key in keys])
        self.addresses = dict(zip(keys, found, strict=True))

    def load(self, place: int, k: int, count: int = 4) -> list[Reg]:
        text = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * self.transposed}.shared.b16"
        text = f"{text} {elements.operand_list(0, count)}, [${count}];"
        return self.code.ptx(text, self.addresses[place, k], out=["i32"] * count)


class _Scales:
    """Blocked scales in shared memory. An instruction takes a word from each thread, and its scales from the low bytes.

    Row `g` of `a` and column `g` of `b` take those of lane `4g`, and row `g + 8` those of lane `4g + 1`.
    """

    def __init__(self, context: Context, dot: Op, side: int, tiling: TiledMma) -> None:
        a, scales = dot.operands[0], scales_of(dot)[side]
        self.buffer, self.group = (
            Buffer(context, scales),
            (group_size(a.dtype, scales.dtype) or 1) // values_in(a.dtype),
        )
        lanes = (Mode(4) if side else Mode(2, 0, 8), Mode(1 if side else 2), Mode(8, side, 1))
        self.first = context.corner(Layout((), lanes, tiling.accumulator.warps), 2)[side]
        self.words: dict[tuple[int, int], Reg] = {}

    def word(self, place: int, k: int) -> Reg:
        atom, byte = divmod(k // self.group, ATOM_SCALES)
        if (place, atom) not in self.words:
            row = self.first + place
            within = atom * ATOM_BYTES + row % 32 * 16 + row % ATOM_ROWS // 32 * ATOM_SCALES
            address = self.buffer.address([row // ATOM_ROWS, 0, 0]) + within
            (self.words[place, atom],) = elements.load("shared", address, 1, dtypes.uint32)
        return self.words[place, atom] >> 8 * byte


def _scaled_instruction(dot: Op) -> str:
    (a, b), is_mx = dot.operands[:2], scales_of(dot)[0].dtype == dtypes.float8_e8m0fnu
    if a.dtype.is_fp8:
        form = f"m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.{a.dtype.short}.{b.dtype.short}"
    else:
        form = f"m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::{2 if is_mx else 4}X.f32.e2m1.e2m1"
    return f"mma.sync.aligned.{form}.f32.{'ue8m0' if is_mx else 'ue4m3'} {_OPERANDS}, $14, {{0, 0}}, $15, {{0, 0}};"


def lower(context: Context, op: Op, tiling: TiledMma) -> list[Reg]:
    return _MmaSync(context, op, tiling).run()


class _MmaSync:
    def __init__(self, context: Context, op: Op, tiling: TiledMma) -> None:
        self.context, self.op, self.tiling = context, op, tiling
        a, b = op.operands[:2]
        self.steps = range(0, a.shape[1], k_step(tiling.atom, a.dtype))
        self.rows = [block * tiling.atom.rows * tiling.by_rows for block in range(tiling.row_blocks)]
        self.columns = list(range(0, tiling.columns, 2 * _N))
        self.a = packed_operand(context, a) if a.is_tile else _Fragments(context, a, 0, tiling, self.rows, self.steps)
        self.spacing = tiling.by_columns if tiling.run else 1
        self.b = _Fragments(context, b, 1, tiling, [column * self.spacing for column in self.columns], self.steps)
        total = "f32" if op.result.dtype.is_float else "s32"
        types = f"{total}.{PTX_TYPES[a.dtype]}.{PTX_TYPES[b.dtype]}.{total}"
        self.scales = [_Scales(context, op, side, tiling) for side in range(len(scales_of(op)))]
        plain = f"mma.sync.aligned.m16n8k{self.steps.step}.row.col.{types} {_OPERANDS};"
        self.text = _scaled_instruction(op) if self.scales else plain
        self.zeros = [elements.constant(context.code, 0, op.result.dtype)] * 4

    def _left(self, block: int, k: int) -> list[Reg]:
        if isinstance(self.a, _Fragments):
            return self.a.load(self.rows[block], k)
        first = 4 * (block * len(self.steps) + self.steps.index(k))
        return self.a[first : first + 4]

    def run(self) -> list[Reg]:
        """K is the outer loop, so that neighbouring instructions add to different registers."""
        op, tiling = self.op, self.tiling
        given = self.context[op.operands[2]] if len(op.operands) > 2 else []
        sums = list(given or self.zeros[:1] * tiling.accumulator.register_count)
        together = tiling.atom.promotion_steps if promotes(op) else 1
        for start in range(0, len(self.steps), together):
            steps = self.steps[start : start + together]
            lefts = [[self._left(block, k) for k in steps] for block in range(tiling.row_blocks)]
            for column in self.columns:
                count = min(tiling.columns - column, 2 * _N) // _N
                rights = [self.b.load(column * self.spacing, k, 2 * count) for k in steps]
                for half in range(count):
                    for block, left in enumerate(lefts):
                        first = (block * tiling.columns + column) // 2 + 4 * half
                        right = [words[2 * half : 2 * half + 2] for words in rights]
                        places = self.rows[block], column * self.spacing + half * _N
                        scales = [each.word(at, steps[0]) for each, at in zip(self.scales, places, strict=False)]
                        sums[first : first + 4] = self._accumulate(sums[first : first + 4], left, right, scales)
        return sums

    def _accumulate(
        self, total: list[Reg], lefts: list[list[Reg]], rights: list[list[Reg]], scales: list[Reg]
    ) -> list[Reg]:
        sums = self.zeros if promotes(self.op) else total
        for left, right in zip(lefts, rights, strict=True):
            sums = self.context.code.ptx(self.text, *left, *right, *sums, *scales, out=[total[0].ty] * 4)
        if promotes(self.op):
            return [arithmetic.apply("add", pair, self.op.result.dtype) for pair in zip(total, sums, strict=True)]
        return sums
