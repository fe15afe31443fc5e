"""Elementwise operations on one element, in LLVM instructions. `elementwise` applies them to whole tiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tiledsl.codegen_ptx import maths
from tiledsl.codegen_ptx.casts import convert, narrow, widen
from tiledsl.codegen_ptx.elements import HALF_TYPES, from_bits, llvm_type, pack, to_bits, unpack
from tiledsl.codegen_ptx.emitter import Emitter, Reg, Variable
from tiledsl.codegen_ptx.maths import compare, float_operation, intrinsic, number_like
from tiledsl.ir import dtypes
from tiledsl.ir.dtypes import DType, uint16
from tiledsl.ir.table import COMPARISONS, MATHS

_FLOAT_INTRINSICS = {"abs": "fabs", "fmin": "minnum", "fmax": "maxnum", "rint": "roundeven"}
_FLOAT_INTRINSICS |= {name: name for name in ("floor", "ceil", "trunc", "fma", "minimum", "maximum")}


def apply(name: str, inputs: Sequence[Reg], dtype: DType, attrs: Mapping[str, Any] = {}) -> Reg:
    """`dtype` is that of the last operand."""
    x, code = inputs[0], inputs[0].code
    if name == "cast":
        return convert(x, dtype, attrs["dtype"], attrs["saturate"])
    if name == "bitcast":
        return x & 15 if attrs["dtype"] == dtypes.float4_e2m1fn else x.bitcast(llvm_type(attrs["dtype"]))
    if name == "where":
        return code.select(x, inputs[1], inputs[2])
    if not dtype.is_float:
        return _integer(name, inputs, dtype.kind == "int")
    wide = [widen(value, dtype) for value in inputs]
    if name in COMPARISONS:
        return compare("une" if name == "ne" else f"o{name}", *wide)
    return narrow(_float(name, wide, attrs), dtype)


def in_pairs(name: str, *operands: Sequence[Reg], dtype: DType) -> list[Reg]:
    """One instruction works on two 16-bit floats, and rounds as float32 arithmetic would."""
    ty, words = f"<2 x {HALF_TYPES[dtype]}>", [pack(each, dtype) for each in operands]
    results = [
        x.code.pure(ty, f"f{name} {x.bitcast(ty)}, {y.bitcast(ty).ref}").bitcast("i32")
        for x, y in zip(*words, strict=True)
    ]
    return unpack(results, len(operands[0]), dtype)


def compare_pairs(name: str, *operands: Sequence[Reg], dtype: DType) -> list[Reg]:
    """One instruction compares two 16-bit floats, without widening them."""
    test, flags = "neu" if name == "ne" else name, []
    for x, y in zip(*(pack(each, dtype) for each in operands), strict=True):
        flags += x.code.ptx(f"setp.{test}.{dtype.short}x2 $0|$1, $2, $3;", x, y, out=["i1", "i1"], pure=True)
        mask = x.code.compute(f"set.{test}.u32.{dtype.short}x2", x, y, ty="i32")  # LLVM drops the one that is unused.
        flags[-2].origin, flags[-1].origin = (mask, 0), (mask, 1)
    return flags


def select_pairs(conditions: Sequence[Reg], *arms: Sequence[Reg], dtype: DType) -> list[Reg] | None:
    """One instruction selects two narrow elements, if they share a condition or theirs were compared as a pair."""
    if dtype.bits not in (8, 16) or len(conditions) % 2:
        return None
    pairs = list(zip(conditions[::2], conditions[1::2], strict=True))
    if dtype.bits == 16 and all(low is high for low, high in pairs):
        words = map(conditions[0].code.select, conditions[::2], *(pack(arm, dtype) for arm in arms))
        return unpack(list(words), len(conditions), dtype)
    masks = [
        low.origin[0] for low, high in pairs if low.origin and low.origin[1] == 0 and high.origin == (low.origin[0], 1)
    ]
    if len(masks) < len(pairs):
        return None
    chosen, others = (pack([_as_half(x) for x in arm], uint16) for arm in arms)
    halves = unpack([x & m | y & ~m for m, x, y in zip(masks, chosen, others, strict=True)], len(conditions), uint16)
    return [half.resize(llvm_type(dtype)) for half in halves]


def _as_half(x: Reg) -> Reg:
    """16 bits, of which an 8-bit element is the low ones."""
    return x.made[1][0] if x.made and x.made[0] == "trunc" and x.made[1][0].ty == "i16" else x.resize("i16")


def inline_ptx(code: Emitter, text: str, inputs: Sequence[Reg], dtype: DType) -> Reg:
    """8-bit elements are passed in 16-bit registers, the narrowest that PTX has."""
    ty = "i16" if dtype.bits == 8 else llvm_type(dtype)
    (result,) = code.ptx(text, *(x.resize("i16") if x.ty == "i8" else x for x in inputs), out=[ty], pure=True)
    return from_bits(to_bits(result).resize("i8"), dtype) if dtype.bits == 8 else result


def _float(name: str, inputs: Sequence[Reg], attrs: Mapping[str, Any]) -> Reg:
    x, y = inputs[0], inputs[-1]
    if name in ("add", "sub", "mul"):
        return float_operation(name, x, y, "contract")
    if name == "div" and attrs.get("approx") and x.ty == "float":
        return float_operation("mul", x, x.code.compute("rcp.approx.ftz.f32", y), "contract")
    if name == "div":
        return float_operation(name, x, y)
    if name == "neg":
        return maths.negate(x)
    if name in _FLOAT_INTRINSICS:
        return intrinsic(_FLOAT_INTRINSICS[name], *inputs)
    if name in MATHS:
        return maths.function(name, x, attrs["approx"])
    if name in ("floordiv", "mod"):
        return _float_divmod(x, y)[name == "mod"]
    return maths.libdevice({"pow": "pow", "arctan2": "atan2"}[name], x, y)


def _float_divmod(x: Reg, y: Reg) -> tuple[Reg, Reg]:
    """The quotient comes from the exact remainder, so that the two agree."""
    code, zero = x.code, number_like(x, 0.0)
    remainder, ratio = maths.libdevice("fmod", x, y), float_operation("div", x, y)
    quotient = float_operation("div", float_operation("sub", x, remainder), y)
    adjust = compare("une", remainder) & (compare("olt", remainder) ^ compare("olt", y))
    quotient = code.select(adjust, float_operation("sub", quotient, 1.0), quotient)
    whole = intrinsic("floor", quotient)
    short = compare("ogt", float_operation("sub", quotient, whole), 0.5)
    whole = code.select(short, float_operation("add", whole, 1.0), whole)
    whole = code.select(compare("oeq", quotient), intrinsic("copysign", zero, ratio), whole)
    modulus = code.select(adjust, float_operation("add", remainder, y), remainder)
    modulus = code.select(compare("oeq", remainder), intrinsic("copysign", zero, y), modulus)
    return code.select(compare("oeq", y), ratio, whole), modulus


def _integer(name: str, inputs: Sequence[Reg], signed: bool) -> Reg:
    x, y, code = inputs[0], inputs[-1], inputs[0].code
    sign = "s" if signed else "u"
    if name in COMPARISONS:
        return code.pure("i1", f"icmp {'' if name in ('eq', 'ne') else sign}{name} {x}, {y.ref}")
    if name in ("minimum", "maximum"):
        return code.call(x.ty, f"llvm.{sign}{name[:3]}.{x.ty}", x, y)
    if name in ("floordiv", "mod", "cdiv"):
        return divide(name, x, y, signed)
    if name in ("shl", "shr"):
        return _shift(name, x, y, signed)
    if name == "pow":
        return _power(x, y, signed)
    if name in ("neg", "abs"):
        return 0 - x if name == "neg" else code.select(x < 0, 0 - x, x) if signed else x
    return ~x if name == "not" else x.binary(name, y)


def _shift(name: str, x: Reg, y: Reg, signed: bool) -> Reg:
    code = x.code
    if x.bits == 64 and y.number is None:
        # PTX clamps a count, but has only 32 bits for it. LLVM would fold the selects below into that, and truncate.
        count = code.call(y.ty, "llvm.umin.i64", y, code.integer(64, y.ty)).resize("i32")
        return code.compute("shl.b64" if name == "shl" else "shr.s64" if signed else "shr.u64", x, count, ty=x.ty)
    in_range = (y >= 0) & (y < x.bits) if y.number is not None else code.pure("i1", f"icmp ult {y}, {x.bits}")
    count = code.select(in_range, y, x.bits - 1)
    if name == "shr" and signed:
        return x.binary("ashr", count)
    return code.select(in_range, x << count if name == "shl" else x >> count, 0)


def divide(name: str, x: Reg, y: Reg, signed: bool) -> Reg:
    """Dividing by 0, or the least integer by -1, is undefined in LLVM, so those divisors are replaced."""
    code = x.code
    zero, minus_one = y.equals(0), y.equals(-1) if signed else code.false
    divisor = code.select(zero | minus_one, 1, y)
    quotient = code.pure(x.ty, f"sdiv {x}, {divisor.ref}") if signed else x // divisor
    remainder = x - quotient * divisor
    inexact, negative = remainder.differs(0), (remainder ^ divisor) < 0 if signed else code.false
    if name == "mod":
        return code.select(inexact & negative, remainder + divisor, remainder)
    if name == "cdiv":
        quotient += (inexact & ~negative).resize(x.ty)
    else:
        quotient -= (inexact & negative).resize(x.ty)
    return code.select(zero, 0, code.select(minus_one, 0 - x, quotient))


def _power(x: Reg, y: Reg, signed: bool) -> Reg:
    code = x.code
    negative = y < 0 if signed else code.false
    result, base, exponent = Variable(code.integer(1, x.ty)), Variable(x), Variable(code.select(negative, y & 1, y))
    with code.repeat(lambda: exponent.get().differs(0)):
        so_far, square, bits = result.get(), base.get(), exponent.get()
        result.set(code.select((bits & 1).differs(0), so_far * square, so_far))
        base.set(square * square)
        exponent.set(bits >> 1)
    return code.select(negative & x.differs(1) & x.differs(-1), 0, result.get())
