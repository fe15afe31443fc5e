"""Conversions between element types.

Each must round only once. One that takes two steps rounds to odd in the first, which avoids double rounding.
"""

from __future__ import annotations

import sys

from tiledsl.codegen_ptx.elements import HALF_TYPES, constant, llvm_type
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.codegen_ptx.maths import compare, intrinsic
from tiledsl.ir import dtypes
from tiledsl.ir.dtypes import DType, bfloat16, float16, float32, float64

_LARGEST = {
    dtypes.float8_e4m3fn: 448.0,
    dtypes.float8_e5m2: 57344.0,
    dtypes.float8_e8m0fnu: 2.0**127,
    dtypes.float4_e2m1fn: 6.0,
    float16: 65504.0,
    bfloat16: float.fromhex("0x1.fep127"),
    float32: float.fromhex("0x1.fffffep127"),
    float64: sys.float_info.max,
}


def working_type(dtype: DType) -> DType:
    return float32 if dtype.is_float and dtype.bits < 32 else dtype


def widen(x: Reg, dtype: DType) -> Reg:
    """Convert to the working type, which is exact."""
    code = x.code
    if dtype.is_fp8 and not code.features.fp8:
        return _widen_fp8_by_bits(x, dtype)
    if dtype.is_fp8:
        pair = code.compute(f"cvt.rn.f16x2.{dtype.short}x2", x.resize("i16"), ty="i32")
        return widen(pair.resize("i16"), float16)
    if dtype == dtypes.float8_e8m0fnu:  # It has no zero, and its least number is subnormal.
        byte = x.resize("i32")
        return (byte << 23 | ((byte + 1 & 0xFE).equals(0).resize("i32") << 22)).bitcast("float")
    if dtype == dtypes.float4_e2m1fn:
        nibble = x.resize("i16")
        return code.pure("float", f"fmul {widen((nibble & 8) << 12 | (nibble & 7) << 9, float16)}, 16384.0")
    if dtype == bfloat16:
        word, half = x.origin or (x, None)
        return (word & 0xFFFF0000 if half == 1 else (word if half == 0 else x.resize("i32")) << 16).bitcast("float")
    return code.pure("float", f"fpext {x.bitcast('half')} to float") if dtype == float16 else x


def narrow(x: Reg, dtype: DType) -> Reg:
    """Convert from the working type, rounding to nearest even."""
    if dtype.is_fp8:
        return _to_fp8(x, dtype)
    if dtype == dtypes.float8_e8m0fnu:
        size = (x.bitcast("i32") & 0x7FFFFFFF).at_most(0x7F800000)
        return x.code.select(size.equals(1 << 22), 0, size + (1 << 22) >> 23).resize("i8")
    if dtype == dtypes.float4_e2m1fn:
        bits = _round_by_bits(_clamp(x, float32, _LARGEST[dtype]), 1, 1) | x.bitcast("i32") >> 28 & 8
        return x.code.select(compare("uno", x), 0, bits).resize("i8")
    if not (ty := HALF_TYPES.get(dtype)):
        return x
    bits = x.code.pure(ty, f"fptrunc {x} to {ty}").bitcast("i16")
    bits.origin = (x, None)
    return bits


def _to_fp8(x: Reg, dtype: DType) -> Reg:
    """The instruction always saturates, so what should overflow is patched afterwards."""
    code = x.code
    if code.features.fp8:
        bits = code.compute(f"cvt.rn.satfinite.{dtype.short}x2.f32", x, x, ty="i16").resize("i8")
    else:
        bits = _round_to_fp8_by_bits(x, dtype)
    test, limit, overflow = ("ogt", 464.0, 0x7F) if dtype == dtypes.float8_e4m3fn else ("oge", 61440.0, 0x7C)
    too_large = compare(test, intrinsic("fabs", x), limit)
    return code.select(too_large, bits & 0x80 | overflow, bits)


def _widen_fp8_by_bits(x: Reg, dtype: DType) -> Reg:
    """e5m2 is the high byte of a float16. e4m3, moved to a float16's places, is too small by the difference in bias."""
    code, byte = x.code, x.resize("i16")
    if dtype == dtypes.float8_e5m2:
        return widen(byte << 8, float16)
    size = byte & 0x7F
    small = widen(code.select(size.equals(0x7F), 0x7FFF, (byte & 0x80) << 8 | size << 7), float16)
    return code.pure("float", f"fmul {small}, 256.0")


def _round_to_fp8_by_bits(x: Reg, dtype: DType) -> Reg:
    """A value that overflows keeps only its sign, and the caller patches the rest."""
    word, rounded = x.bitcast("i32"), _round_by_bits(x, *((3, 7) if dtype == dtypes.float8_e4m3fn else (2, 15)))
    return x.code.select(word & 0x7FFFFFFF > 0x7F800000, 0x7F, rounded & 0x7F | word >> 24 & 0x80).resize("i8")


def _round_by_bits(x: Reg, fraction: int, bias: int) -> Reg:
    """The bits of `x`'s size in a narrow format, rounded to nearest even."""
    code, size, dropped = x.code, x.bitcast("i32") & 0x7FFFFFFF, 23 - fraction
    normal = size + ((bias - 127 << 23) + (1 << dropped - 1) - 1) + (size >> dropped & 1) >> dropped
    # Adding a number whose last bit is worth the format's least leaves a subnormal, rounded, in the low bits.
    magic = constant(code, 2.0 ** (24 - bias - fraction), float32)
    subnormal = code.pure("float", f"fadd {size.bitcast('float')}, {magic.ref}").bitcast("i32") & 0x7F
    return code.select(size < 128 - bias << 23, subnormal, normal)


def _round_to_odd(x: Reg, dtype: DType) -> Reg:
    """Give a float32 that rounds to any narrower float exactly as `x` itself would."""
    code = x.code
    name = "f64" if dtype.is_float else f"{'s' if dtype.kind == 'int' else 'u'}{dtype.bits}"
    down, up, inward = (code.compute(f"cvt.{mode}.f32.{name}", x) for mode in ("rm", "rp", "rz"))
    inexact = compare("one", down, up)
    return (inward.bitcast("i32") | inexact.resize("i32")).bitcast("float")


def _clamp(x: Reg, dtype: DType, limit: float) -> Reg:
    code = x.code
    for test, bound in ("ogt", constant(code, limit, dtype)), ("olt", constant(code, -limit, dtype)):
        x = code.select(compare(test, x, bound), bound, x)
    return x


def convert(x: Reg, source: DType, target: DType, saturate: bool = False) -> Reg:
    code, ty = x.code, llvm_type(target)
    if source == target and not saturate:
        return x
    x, source = widen(x, source), working_type(source)
    if target == dtypes.bool_:
        return compare("une", x) if source.is_float else x.differs(0)
    if not target.is_float:
        return _to_integer(x, source, target, saturate)
    work = working_type(target)
    if not source.is_float:
        if target != work and source.bits >= 32:
            x = _round_to_odd(x, source)
        else:
            x = code.pure(llvm_type(work), f"{'s' if source.kind == 'int' else 'u'}itofp {x} to {llvm_type(work)}")
        source = work
    if saturate:
        if target == float64 and source != float64:
            x, source = code.pure(ty, f"fpext {x} to {ty}"), float64
        x = _clamp(x, source, _LARGEST[target])
    if source == float64 and target != float64:
        x = code.pure(ty, f"fptrunc {x} to {ty}") if target == float32 else _round_to_odd(x, source)
    elif source != work:
        x = code.pure(ty, f"fpext {x} to {ty}")
    return narrow(x, target)


def _to_integer(x: Reg, source: DType, target: DType, saturate: bool) -> Reg:
    code, (low, high) = x.code, target.limits
    if source.is_float:
        name = f"{'s' if target.kind == 'int' else 'u'}{target.bits}"
        whole = code.compute(f"cvt.rzi.{name}.f{source.bits}", x, ty=f"i{max(target.bits, 32)}")
        # The instruction saturates. It turns NaN into 0 unless either type has 64 bits.
        whole = code.select(compare("uno", x), 0, whole) if 64 in (source.bits, target.bits) else whole
        return whole.resize(llvm_type(target))
    if saturate and low > source.limits[0]:
        x = x.at_least(low)
    if saturate and high < source.limits[1]:
        x = code.call(x.ty, f"llvm.{'s' if source.kind == 'int' else 'u'}min.{x.ty}", x, code.integer(high, x.ty))
    return x.resize(llvm_type(target), signed=source.kind == "int")
