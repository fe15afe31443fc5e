"""Operations in which each thread works on its own elements, with faster forms for masks, casts and division."""

from __future__ import annotations

import re

from tiledsl import semantics
from tiledsl.codegen_ptx import arithmetic, elements, float_division, integer_division, maths, unpacking
from tiledsl.codegen_ptx.addresses import Array, clamped
from tiledsl.codegen_ptx.casts import convert
from tiledsl.codegen_ptx.context import Context, lowers
from tiledsl.codegen_ptx.elements import llvm_type
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.diagnostics import Code, error
from tiledsl.ir import dtypes
from tiledsl.ir.nodes import Op, splat
from tiledsl.ir.table import COMPARISONS, is_elementwise
from tiledsl.passes.analysis.ranges import Affine

_MAX_SPREAD = 1 << 28


def _operands(context: Context, op: Op) -> list[list[Reg]]:
    if not op.result.shape:
        return [context[value] for value in op.operands]
    return [context.spread(value, context.layout(op.result), op.result.shape) for value in op.operands]


@lowers(*is_elementwise - {"inline_ptx"})
def _elementwise(context: Context, op: Op) -> None:
    dtype, ranges = op.operands[-1].dtype, context.ranges
    if op.name in COMPARISONS and op.result.is_tile and dtype.is_integer:
        form = ranges.difference(op)
        if form and form.spread(op.result.shape).inside(-_MAX_SPREAD, _MAX_SPREAD):
            context[op.result] = _compare_positions(context, op, form)
            return
    if op.result.dtype.is_float and op.result.dtype.bits == 16 and (unpacked := _unpacked(context, op)):
        context[op.result] = unpacked
        return
    columns = list(zip(*_operands(context, op), strict=True))
    if (
        op.name == "cast"
        and dtype.is_integer
        and op.result.dtype.is_float
        and ranges.of(op.operands[0]).inside(-(2**24), 2**24)
    ):
        # Exact in float32, and only the conversion from a signed 32-bit integer runs at the ALU's rate.
        exact = (context.code.compute("cvt.rn.f32.s32", x.resize("i32", dtype.kind == "int")) for (x,) in columns)
        context[op.result] = [arithmetic.apply("cast", [x], dtypes.float32, op.attrs) for x in exact]
        return
    if op.name == "cast" and op.result.dtype == dtypes.float32 and (positions := _convert_positions(context, op)):
        context[op.result] = positions
        return
    if op.name in ("floordiv", "mod", "cdiv") and dtype.is_integer:
        context[op.result] = integer_division.divide(context, op, columns)
    elif op.name in ("add", "sub", "mul") and dtype.is_float and elements.is_paired(len(columns), dtype):
        context[op.result] = arithmetic.in_pairs(op.name, *zip(*columns, strict=True), dtype=dtype)
    elif op.name in COMPARISONS and _compares_pairs(context, dtype, len(columns)):
        context[op.result] = arithmetic.compare_pairs(op.name, *zip(*columns, strict=True), dtype=dtype)
    elif op.name == "where" and (selected := arithmetic.select_pairs(*zip(*columns, strict=True), dtype=dtype)):
        context[op.result] = selected
    elif op.name == "div" and dtype == dtypes.float32 and float_division.shares_divisors(op, columns):
        context[op.result] = float_division.by_reciprocals(columns)
    elif op.attrs.get("skip_ones") and dtype == dtypes.float32:
        context[op.result] = _multiply_unless_ones(context, op, columns)
    else:
        context[op.result] = [arithmetic.apply(op.name, inputs, dtype, op.attrs) for inputs in columns]


def _compares_pairs(context: Context, dtype: dtypes.DType, count: int) -> bool:
    is_native = dtype == dtypes.float16 or (dtype == dtypes.bfloat16 and context.code.features.bf16_arithmetic)
    return is_native and elements.is_paired(count, dtype)


def _unpacked(context: Context, op: Op) -> list[Reg] | None:
    """A conversion of e2m1, or of small integers together with the subtraction of a constant that may follow it."""
    if op.name == "cast" and op.operands[0].dtype == dtypes.float4_e2m1fn and len(context[op.operands[0]]) % 2 == 0:
        return unpacking.from_e2m1(context[op.operands[0]], op.result.dtype)
    offset = splat(op.operands[1]) if op.name == "sub" and op.operands[0].layout == op.result.layout else None
    cast = op if offset is None else op.operands[0].op
    if not cast or cast.name != "cast" or not cast.operands[0].dtype.is_integer or not op.result.is_tile:
        return None
    subtracted = float(semantics.as_array(offset or 0, op.result.dtype))
    (integers,) = cast.operands
    return unpacking.to_floats(context[integers], context.ranges.of(integers), subtracted, op.result.dtype)


def _multiply_unless_ones(context: Context, op: Op, pairs: list[tuple[Reg, ...]]) -> list[Reg]:
    """A warp skips the multiplication if all its factors are 1, as in flash attention when no row max has changed."""
    code, side = context.code, int(len(context[op.operands[1]]) <= len(context[op.operands[0]]))
    differs = code.false
    for factor in context[op.operands[side]]:
        differs |= maths.compare("une", factor, 1.0)
    (needed,) = code.ptx("vote.sync.any.pred $0, $1, -1;", differs, out=["i1"])

    def multiply() -> list[Reg]:
        # Tying the results to an empty asm statement keeps LLVM from turning the branch into selects.
        return code.ptx("", tied=[arithmetic.apply("mul", pair, dtypes.float32) for pair in pairs])

    return code.choose(needed, multiply, lambda: [pair[1 - side] for pair in pairs])


def _compare_positions(context: Context, op: Op, difference: Affine) -> list[Reg]:
    """A mask costs one 32-bit comparison with a constant for each element, however wide its positions are."""
    code, (base, corner, offsets) = context.code, _parts(context, op, difference)
    base = base.at_least(-2 * _MAX_SPREAD).at_most(2 * _MAX_SPREAD).resize("i32")
    base, predicate = base + corner, op.name if op.name in ("eq", "ne") else f"s{op.name}"
    return [code.pure("i1", f"icmp {predicate} {base}, {code.integer(-offset).ref}") for offset in offsets]


def _convert_positions(context: Context, op: Op) -> list[Reg] | None:
    """Converting from 64 bits is slow, so a thread converts one number, in two exact parts, and adds to those.

    Only the last addition rounds. The high part has 24 bits, and the low one 16, which leaves room for the offsets.
    """
    ranges, shape = context.ranges, op.result.shape
    if not shape or not (form := ranges.affine(op.operands[0])) or not form.spread(shape).inside(-(2**22), 2**22):
        return None
    if not all(each.inside(-(2**39), 2**39) for each in (ranges.bounds(form, shape), *map(ranges.of, form.terms))):
        return None
    base, corner, offsets = _parts(context, op, form)
    high, low = (convert(part, dtypes.int64, dtypes.float32) for part in (base & -(1 << 16), base & 0xFFFF))

    def plus(x: Reg, y: Reg) -> Reg:
        return arithmetic.apply("add", [x, y], dtypes.float32)

    low = plus(low, convert(context.code.integer(0) + corner, dtypes.int32, dtypes.float32))
    return [plus(high, plus(low, elements.constant(context.code, offset, dtypes.float32))) for offset in offsets]


def _parts(context: Context, op: Op, form: Affine) -> tuple[Reg, Reg | int, list[int]]:
    """Split an affine form into the tile's 64-bit base, this thread's offset, and each register's constant offset."""
    layout, rank = context.layout(op.result), len(op.result.shape)
    base, corner = context.code.integer(form.constant, "i64"), context.corner(layout, rank)
    for value, factor in form.terms.items():
        base += clamped(context, value) * factor
    offsets = [sum(offset[dim] * step for dim, step in form.steps.items()) for offset in layout.offsets(rank)]
    return base, sum(corner[dim] * step for dim, step in form.steps.items()), offsets


@lowers("inline_ptx")
def _inline_ptx(context: Context, op: Op) -> None:
    text = op.attrs["text"]
    for dollar in re.findall(r"\$(\$|\d*)", text):
        if dollar != "$" and not (dollar and int(dollar) <= len(op.operands)):
            message = f"`${dollar}` is not an operand of this PTX, which has `$0` to `${len(op.operands)}`"
            raise error(Code.OPERANDS, message, op.location, "write `$$` for a dollar sign")
    count = context.layout(op.result).register_count if op.result.shape else 1
    operands = _operands(context, op)
    context[op.result] = [
        arithmetic.inline_ptx(context.code, text, [each[n] for each in operands], op.result.dtype) for n in range(count)
    ]


@lowers("broadcast")
def _broadcast(context: Context, op: Op) -> None:
    context[op.result] = _operands(context, op)[0]


@lowers("iota")
def _iota(context: Context, op: Op) -> None:
    layout = context.layout(op.result)
    first = context.corner(layout, 1)[0].resize(llvm_type(op.result.dtype))
    context[op.result] = [first + offset for (offset,) in layout.offsets(1)]


@lowers("stride")
def _stride(context: Context, op: Op) -> None:
    context[op.result] = [Array.of(context, op.operands[0]).strides[op.attrs["axis"]]]
