"""`cvt`, and the comparisons `setp` and `set`."""

from collections.abc import Callable

import numpy as np

from ..lanes import Array, deinterleaved, interleaved
from ..operands import PRED, TYPES, U32, UNSIGNED, DType, Operands
from ..program import Compute, Registers, assign
from ..rounding import F32, FORMATS, TO_INTEGER, Format, canonical, flushed, rounded, two_sum, wide
from .floating import MODES, Function, rectified, saturated
from .table import BITS, FLOATS, INTEGERS, Opcode, Rule, apply, computed, family, on_halves, pure

_INTEGERS = ("u8", "s8", *INTEGERS)
_TYPES = (*_INTEGERS, *FLOATS, "tf32", "e4m3x2", "e5m2x2")


def narrowed(register: Array, dtype: DType) -> Array:
    """The low bits of a register, as a value of the type."""
    if register.itemsize == dtype.itemsize:
        return register.view(dtype)
    return register.view(UNSIGNED[register.itemsize]).astype(UNSIGNED[dtype.itemsize]).view(dtype)


def widened(value: Array, width: int) -> Array:
    """A value in a register of `width` bytes: signed types extend their sign, and all others fill with zeros."""
    if width == value.itemsize:
        return value
    return (value if value.dtype.kind == "i" else value.view(UNSIGNED[value.itemsize])).astype(UNSIGNED[width])


def _integer_to_integer(opcode: Opcode, to: DType, source: DType) -> Function:
    if not opcode.flag("sat"):
        return lambda a: a.astype(to)
    low, high = max(np.iinfo(to).min, np.iinfo(source).min), min(np.iinfo(to).max, np.iinfo(source).max)
    return lambda a: a.clip(low, high).astype(to)


def _integer_to_float(opcode: Opcode, format: Format) -> Function:
    mode = opcode.choice(MODES)

    def convert(a: Array) -> Array:
        if a.itemsize < 8:
            return rounded(wide(a), format, mode)
        value, error = two_sum(wide(a >> 32) * 2.0**32, wide(a & 0xFFFFFFFF))
        return rounded(value, format, mode, error)

    return convert


def _float_to_integer(opcode: Opcode, to: DType, source: Format) -> Function:
    """Always saturates. NaN gives zero, except from float64 or to 64 bits, where it gives only the top bit."""
    to_integer = TO_INTEGER[opcode.choice([f"{mode}i" for mode in MODES])[:-1]]
    opcode.flag("sat")
    limits = np.iinfo(to)
    top_bit = limits.min or (limits.max + 1) // 2
    nan = to.type(top_bit if 8 in (to.itemsize, source.dtype.itemsize) else 0)

    def convert(a: Array) -> Array:
        whole = to_integer(wide(a))
        inside = np.where(whole >= float(limits.max), to.type(limits.max), np.maximum(whole, limits.min).astype(to))
        return np.where(whole != whole, nan, inside)

    return convert


def _float_to_float(opcode: Opcode, format: Format, source: Format) -> Function:
    if integral := opcode.option(*(f"{mode}i" for mode in MODES)):
        return lambda a: rounded(TO_INTEGER[integral[:-1]](wide(a)), format, "rn")
    mode, finite = opcode.option(*MODES, "rna"), opcode.flag("satfinite")
    if format.dtype.itemsize == 1 and not finite:
        raise opcode.unsupported()
    if mode is None and format.fraction_bits < source.fraction_bits and format.dtype.itemsize < source.dtype.itemsize:
        raise opcode.unsupported()
    if finite:
        return lambda a: canonical(rounded(wide(a).clip(-format.largest, format.largest), format, mode or "rn"), format)
    if format.dtype.itemsize > source.dtype.itemsize > 1:
        return lambda a: a.astype(format.dtype)
    if source is F32 and mode == "rn" and format.dtype.itemsize == 2:
        return lambda a: canonical(a.astype(format.dtype), format)
    return lambda a: canonical(rounded(wide(a), format, mode or "rn"), format)


def _conversion(opcode: Opcode, to_name: str, from_name: str) -> Function:
    to, source = FORMATS.get(to_name), FORMATS.get(from_name)
    if to and source:
        convert = _float_to_float(opcode, to, source)
    elif to:
        convert = _integer_to_float(opcode, to)
    elif source:
        convert = _float_to_integer(opcode, TYPES[to_name], source)
    else:
        return _integer_to_integer(opcode, TYPES[to_name], TYPES[from_name])
    flush, saturate, rectify = (opcode.flag(modifier) for modifier in ("ftz", "sat", "relu"))
    if not (flush or saturate or rectify):
        return convert

    def modified(a: Array) -> Array:
        result = convert(flushed(a, F32) if flush and source is F32 else a)
        result = flushed(result, F32) if flush and to is F32 else result
        return saturated(result) if saturate else rectified(result) if rectify else result

    return modified


@family("cvt")
def convert(opcode: Opcode) -> Rule:
    to_name, from_name = opcode.choice(_TYPES), opcode.choice(_TYPES)
    to, source = TYPES[to_name], TYPES[from_name]
    scalar = function = _conversion(opcode, to_name.removesuffix("x2"), from_name.removesuffix("x2"))
    count = 1
    if from_name.endswith("x2"):
        half = FORMATS[from_name.removesuffix("x2")].dtype
        function = on_halves(scalar, half, to)
    elif to_name.endswith("x2"):
        function, count = _packing(scalar, to), 2

    def bind(operands: Operands) -> Compute:
        texts = operands.expect(1 + count)
        inputs = [operands.source(text, source, wider=count == 1) for text in texts[1:]]
        target = operands.target(texts[0], to, wider=True)
        have, want = operands.width(inputs[0]), operands.width(target)
        if have == source.itemsize and want == to.itemsize:
            return apply(function, target, inputs, [source] * count)
        return apply(
            lambda *values: widened(function(*(narrowed(value, source) for value in values)), want),
            target,
            inputs,
            [UNSIGNED[have]] * count,
        )

    return computed(bind)


def _packing(scalar: Function, to: DType) -> Function:
    """The first source goes to the upper half."""
    return lambda high, low: scalar(interleaved([low, high])).view(to)


_ORDERED: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
}
_FLOATING: dict[str, Function] = {
    **{name: _ORDERED[name] for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_COMBINE: dict[str, Function] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


def _comparison(opcode: Opcode, name: str) -> Function:
    """For a packed type, the result has two entries for each thread."""
    format = FORMATS.get(name.removesuffix("x2"))
    if format is None:
        return _ORDERED[opcode.choice(_ORDERED)]
    compare = _FLOATING[opcode.choice(_FLOATING)]
    if opcode.flag("ftz"):
        return lambda a, b: compare(flushed(a.view(format.dtype), format), flushed(b.view(format.dtype), format))
    return (lambda a, b: compare(a.view(format.dtype), b.view(format.dtype))) if name.endswith("x2") else compare


def predicate(operands: Operands, text: str) -> Callable[[Registers], Array]:
    """A predicate operand, which may be negated."""
    source = operands.source(text.lstrip("!"), PRED)
    return (lambda registers: ~registers[source]) if text[0] == "!" else (lambda registers: registers[source])


@family("setp")
def set_predicate(opcode: Opcode) -> Rule:
    name = opcode.choice(BITS + INTEGERS + FLOATS)
    dtype, compare, combine = TYPES[name], _comparison(opcode, name), _COMBINE.get(opcode.option(*_COMBINE) or "")
    packed = name.endswith("x2")

    def bind(operands: Operands) -> Compute:
        texts = operands.expect(4 if combine else 3)
        a, b = operands.source(texts[1], dtype), operands.source(texts[2], dtype)
        targets = [operands.target(text, PRED) for text in texts[0].split("|")]
        if len(targets) == 1 and not combine and not packed:
            return apply(compare, targets[0], (a, b), (dtype, dtype))
        other = predicate(operands, texts[3]) if combine else None

        def compute(registers: Registers) -> None:
            true = compare(registers[a].view(dtype), registers[b].view(dtype))
            results = list(deinterleaved(true)) if packed else [true, ~true]
            if combine and other:
                results = [combine(result, other(registers)) for result in results]
            assign(registers, targets, results)

        return compute

    return computed(bind)


@family("set")
def set_value(opcode: Opcode) -> Rule:
    """True is 1.0 in a floating-point result, and all ones in an integer."""
    to_name, name = opcode.choice(INTEGERS + FLOATS), opcode.choice(BITS + INTEGERS + FLOATS)
    to, dtype, compare = TYPES[to_name], TYPES[name], _comparison(opcode, name)
    format = FORMATS.get(to_name.removesuffix("x2"))
    element = format.dtype if format else np.dtype("i2" if name.endswith("x2") else f"i{to.itemsize}")

    def function(a: Array, b: Array) -> Array:
        true: Array = compare(a, b).astype(element)
        return (true if format else -true).view(U32 if name.endswith("x2") else to)

    return pure(function, to, dtype, dtype)
