"""Maths functions on float32 and float64, from the special-function unit and from libdevice."""

from __future__ import annotations

import math

from tiledsl.codegen_ptx.elements import constant
from tiledsl.codegen_ptx.emitter import Reg
from tiledsl.ir.dtypes import float32, float64

_LOG2_E = math.log2(math.e)
_LOG2_E_HIGH = float.fromhex("0x1.715476p0")
_APPROXIMATE = {"exp2": "ex2", "log2": "lg2", "sqrt": "sqrt", "rsqrt": "rsqrt", "sin": "sin", "cos": "cos"}


def number_like(x: Reg, value: float) -> Reg:
    return constant(x.code, value, float32 if x.ty == "float" else float64)


def float_operation(name: str, x: Reg, y: Reg | float, flags: str = "") -> Reg:
    other = y if isinstance(y, Reg) else number_like(x, y)
    return x.code.pure(x.ty, f"f{name} {flags} {x}, {other.ref}")


def compare(test: str, x: Reg, y: Reg | float = 0.0) -> Reg:
    """`test` is a predicate of LLVM's `fcmp`: with a NaN, those that start with `o` are false and with `u` true."""
    return x.code.pure("i1", f"fcmp {test} {x}, {(y if isinstance(y, Reg) else number_like(x, y)).ref}")


def negate(x: Reg) -> Reg:
    return x.code.pure(x.ty, f"fneg {x}")


def intrinsic(name: str, *inputs: Reg) -> Reg:
    x = inputs[0]
    return x.code.call(x.ty, f"llvm.{name}.f{x.bits}", *inputs)


def libdevice(name: str, *inputs: Reg) -> Reg:
    x = inputs[0]
    return x.code.call(x.ty, f"__nv_{name}{'f' if x.ty == 'float' else ''}", *inputs)


def _exp(x: Reg, approx: bool) -> Reg:
    if approx:
        return function("exp2", float_operation("mul", x, _LOG2_E), approx)
    # The rounding error of x * log2(e) grows with x, so it is recovered and applied to first order.
    x = intrinsic("minimum", intrinsic("maximum", x, number_like(x, -128.0)), number_like(x, 128.0))
    power = float_operation("mul", x, _LOG2_E_HIGH)
    lost = intrinsic("fma", x, number_like(x, _LOG2_E_HIGH), negate(power))
    lost = intrinsic("fma", x, number_like(x, _LOG2_E - _LOG2_E_HIGH), lost)
    correction = intrinsic("fma", lost, number_like(x, math.log(2)), number_like(x, 1.0))
    return float_operation("mul", function("exp2", power, approx), correction)


def function(name: str, x: Reg, approx: bool) -> Reg:
    code, single = x.code, x.ty == "float"
    if name == "sigmoid":
        if single and approx:
            half = number_like(x, 0.5)
            return intrinsic("fma", function("tanh", float_operation("mul", x, half), approx), half, half)
        total = float_operation("add", function("exp", negate(x), approx), 1.0)
        return code.compute("rcp.approx.ftz.f32", total) if single else float_operation("div", number_like(x, 1), total)
    if single and name == "exp":
        return _exp(x, approx)
    # `exp2` always uses the special-function unit. On an H100, computing an eighth of them by polynomial loses 2 to 6%.
    if single and (name == "exp2" or (approx and name in _APPROXIMATE)):
        return code.compute(f"{_APPROXIMATE[name]}.approx.ftz.f32", x)
    if single and approx and name == "tanh":
        return code.compute("tanh.approx.f32", x)
    if single and approx and name == "log":
        return float_operation("mul", function("log2", x, approx), math.log(2))
    if name == "sqrt":
        return code.compute(f"sqrt.rn.f{x.bits}", x, ty=x.ty)
    if single and name == "rsqrt":
        return code.compute("rsqrt.approx.f32", x)
    return libdevice(name, x)
