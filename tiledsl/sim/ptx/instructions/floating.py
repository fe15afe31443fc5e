"""Floating-point arithmetic. Approximate instructions give the correctly rounded result, which their bounds allow."""

from collections.abc import Callable
from copy import deepcopy

import numpy as np

from .. import rounding
from ..lanes import Array
from ..operands import PRED, TYPES, U32, U64, UNSIGNED
from ..rounding import F32, F64, FORMATS, Format, canonical, flushed, rounded, wide
from .table import FLOATS, Opcode, Rule, family, on_halves, pure

MODES = ("rn", "rz", "rm", "rp")
Function = Callable[..., Array]


def saturated(x: Array) -> Array:
    """Clamped to [0, 1], with NaN as 0."""
    return np.where(x > 0, np.minimum(x, np.ones_like(x)), np.zeros_like(x))


def rectified(x: Array) -> Array:
    return np.where(x <= 0, np.zeros_like(x), x)


def _format(opcode: Opcode) -> tuple[str, Format]:
    name = opcode.choice(FLOATS)
    return name, FORMATS[name.removesuffix("x2")]


def _then(first: Function, second: Function) -> Function:
    return lambda *operands: second(first(*operands))


def _flushing(function: Function, format: Format) -> Function:
    return lambda *operands: flushed(function(*(flushed(x, format) for x in operands)), format)


def _elementwise(opcode: Opcode, name: str, count: int, function: Function) -> Rule:
    """Adds .ftz, .sat, .relu and packed pairs to a function of arrays of the format."""
    format = FORMATS[name.removesuffix("x2")]
    if opcode.flag("ftz"):
        function = _flushing(function, format)
    if opcode.flag("sat"):
        function = _then(function, saturated)
    if opcode.flag("relu"):
        function = _then(function, rectified)
    dtype = TYPES[name]
    if name.endswith("x2"):
        function = on_halves(function, format.dtype, U32)
    return pure(function, dtype, *[dtype] * count)


def _mixed(opcode: Opcode, narrow: str, mode: str) -> Rule:
    """As in `fma.rn.f32.f16`: every operand but the last is widened to float32 first, which is exact."""
    dtype = FORMATS[narrow].dtype
    if opcode.name == "fma":
        return pure(lambda a, b, c: rounding.fused_multiply_add(a, b, c, F32, mode), F32.dtype, dtype, dtype, F32.dtype)
    subtract = opcode.name == "sub"
    return pure(lambda a, c: rounding.add(a, -c if subtract else c, F32, mode), F32.dtype, dtype, F32.dtype)


@family("add", "sub", "mul", "div", floating=True)
def arithmetic(opcode: Opcode) -> Rule:
    name, format = _format(opcode)
    if name == "f32" and opcode.name in ("add", "sub") and (narrow := opcode.option("f16", "bf16")):
        return _mixed(opcode, narrow, opcode.option(*MODES) or "rn")
    mode = opcode.option(*MODES, *(("approx", "full") if opcode.name == "div" else ())) or "rn"
    if mode == "approx":
        # It multiplies by a reciprocal, which is flushed to zero for the largest divisors.
        return _elementwise(opcode, name, 2, lambda a, b: np.where(np.abs(b) > 2.0**126, a * np.copysign(0, b), a / b))
    if mode in ("rn", "full"):
        # NumPy computes the 16-bit formats in float32, which has enough bits for the second rounding to be harmless.
        native = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}[opcode.name]
        return _elementwise(opcode, name, 2, native)
    function = {"mul": rounding.multiply, "div": rounding.divide}.get(opcode.name, rounding.add)
    subtract = opcode.name == "sub"
    return _elementwise(opcode, name, 2, lambda a, b: function(a, -b if subtract else b, format, mode))


@family("fma", "mad", floating=True)
def fused(opcode: Opcode) -> Rule:
    (name, format), mode = _format(opcode), opcode.choice(MODES)
    if name == "f32" and opcode.name == "fma" and (narrow := opcode.option("f16", "bf16")):
        return _mixed(opcode, narrow, mode)
    return _elementwise(opcode, name, 3, lambda a, b, c: rounding.fused_multiply_add(a, b, c, format, mode))


def _upper_word(x: Array) -> Array:
    return (x.view(U64) >> 32 << 32).view(np.float64)


_APPROXIMATE: dict[str, Function] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


@family(*_APPROXIMATE)
def special(opcode: Opcode) -> Rule:
    name, format = _format(opcode)
    mode, function = opcode.choice(("approx", *MODES)), _APPROXIMATE[opcode.name]
    if mode == "approx" and format is F64 and "ftz" in opcode.rest:
        # These read and write only the upper half of a float64; libdevice refines the result.
        return _elementwise(opcode, name, 1, lambda a: _upper_word(function(_upper_word(a))))
    if mode == "approx" or (mode == "rn" and opcode.name == "rcp"):
        return _elementwise(opcode, name, 1, lambda a: rounded(function(wide(a)), format, "rn"))
    if opcode.name == "rcp":
        return _elementwise(opcode, name, 1, lambda a: rounding.divide(np.ones_like(a), a, format, mode))
    if opcode.name == "sqrt":
        return _elementwise(opcode, name, 1, lambda a: rounding.square_root(a, format, mode))
    raise opcode.unsupported()


@family("abs", "neg", floating=True)
def sign(opcode: Opcode) -> Rule:
    return _elementwise(opcode, _format(opcode)[0], 1, np.abs if opcode.name == "abs" else np.negative)


@family("copysign")
def copy_sign(opcode: Opcode) -> Rule:
    """The sign comes from the first source, the other way round from C."""
    dtype = TYPES[opcode.choice(("f32", "f64"))]
    return pure(lambda sign, magnitude: np.copysign(magnitude, sign), dtype, dtype, dtype)


def extreme(a: Array, b: Array, largest: bool, propagate: bool = False) -> Array:
    """-0 is less than +0. A NaN loses to a number, unless it is to propagate."""
    result: Array = ((np.fmin, np.fmax), (np.minimum, np.maximum))[propagate][largest](a, b)
    equal = a == b
    if equal.any():
        x, y = a.view(UNSIGNED[a.itemsize]), b.view(UNSIGNED[a.itemsize])
        result = np.where(equal, (x & y if largest else x | y).view(a.dtype), result)
    # The C library turns a signalling NaN into a quiet one, where PTX ignores it.
    if not propagate and (result != result).any():
        result = np.where(a != a, b, np.where(b != b, a, result))
    return result


@family("min", "max", floating=True)
def extremum(opcode: Opcode) -> Rule:
    (name, format), largest, propagate = _format(opcode), opcode.name == "max", opcode.flag("NaN")

    def pair(a: Array, b: Array) -> Array:
        return canonical(extreme(a, b, largest, True), format) if propagate else extreme(a, b, largest)

    of_three = _elementwise(deepcopy(opcode), name, 3, lambda a, b, c: pair(pair(a, b), c))
    of_two = _elementwise(opcode, name, 2, pair)
    return lambda step, operands: (of_three if name == "f32" and len(operands.texts) == 4 else of_two)(step, operands)


@family("testp")
def classify(opcode: Opcode) -> Rule:
    format = F32 if opcode.choice(("f32", "f64")) == "f32" else F64

    def subnormal(a: Array) -> Array:
        found: Array = (np.abs(a) < 2.0**format.min_exponent) & (a != 0)
        return found

    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: a == a,
        "notanumber": np.isnan,
        "normal": lambda a: np.isfinite(a) & ~subnormal(a),  # PTX counts zero as normal
        "subnormal": subnormal,
    }
    return pure(tests[opcode.choice(tests)], PRED, format.dtype)


@family("add.f32x2", "sub.f32x2", "mul.f32x2")
def packed_pairs(opcode: Opcode) -> Rule:
    function = {"add": np.add, "sub": np.subtract, "mul": np.multiply}[opcode.name[:3]]
    return pure(on_halves(function, TYPES["f32"], TYPES["b64"]), *[TYPES["b64"]] * 3)
