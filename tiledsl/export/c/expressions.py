"""Expressions as C, with the meaning that `tiledsl.semantics` gives them and no undefined behaviour.

Every value is held exactly in a wide type: a float in `double`, a signed integer in `int64_t`, the rest in `uint64_t`.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping

from tiledsl.diagnostics import Code, error
from tiledsl.export.c.spelling import scalar_type
from tiledsl.ir import dtypes
from tiledsl.ir.dtypes import DType
from tiledsl.ir.launch import Expression, Step
from tiledsl.ir.table import COMPARISONS

_FORMATS = {"f32": "8, 23", "f16": "5, 10", "bf16": "8, 7", "e4m3": "4, 3", "e5m2": "5, 2"}
"""Bits of exponent and of fraction."""
_UNSIGNED = {
    **{name: f"(uint64_t){{0}} {sign} (uint64_t){{1}}" for name, sign in (("add", "+"), ("sub", "-"), ("mul", "*"))},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (("and", "&"), ("or", "|"), ("xor", "^"))},
    "floordiv": "{1} ? {0} / {1} : 0",
    "mod": "{1} ? {0} % {1} : 0",
    "cdiv": "{1} ? {0} / {1} + ({0} % {1} != 0) : 0",
    "pow": "td_power({0}, {1})",
    "neg": "0 - (uint64_t){0}",
    "abs": "{0}",
    "minimum": "{0} < {1} ? {0} : {1}",
    "maximum": "{0} > {1} ? {0} : {1}",
    "not": "~{0}",
    "shl": "(uint64_t){1} < 64 ? (uint64_t){0} << {1} : 0",
    "shr": "{1} < 64 ? {0} >> {1} : 0",
}
_SIGNED = _UNSIGNED | {
    "floordiv": "td_floordiv({0}, {1})",
    "mod": "td_mod({0}, {1})",
    "cdiv": "td_floordiv({0}, {1}) + (td_mod({0}, {1}) != 0)",
    "pow": "{1} >= 0 ? td_power({0}, {1}) : {0} == 1 || {0} == -1 ? td_power({0}, {1} & 1) : 0",
    "abs": "{0} < 0 ? 0 - (uint64_t){0} : (uint64_t){0}",
    "shr": "{0} >> ((uint64_t){1} < 63 ? {1} : 63)",
}
_LIBM = ("floor", "ceil", "trunc", "rint", "sqrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "erf")
_FLOAT = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (("add", "+"), ("sub", "-"), ("mul", "*"), ("div", "/"))},
    **{name: f"{name}({{0}})" for name in (*_LIBM, "sin", "cos", "tan", "tanh")},
    "floordiv": "td_float_floordiv({0}, {1}, {narrow})",
    "mod": "td_float_mod({0}, {1})",
    "pow": "pow({0}, {1})",
    "arctan2": "atan2({0}, {1})",
    "rsqrt": "1 / sqrt({0})",
    "sigmoid": "{0} < 0 ? exp({0}) / (1 + exp({0})) : 1 / (1 + exp(-{0}))",
    "neg": "-{0}",
    "abs": "signbit({0}) ? -{0} : {0}",
    "minimum": "td_minimum({0}, {1})",
    "maximum": "-td_minimum(-{0}, -{1})",
    "fmin": "isnan({0}) ? {1} : isnan({1}) ? {0} : td_minimum({0}, {1})",
    "fmax": "isnan({0}) ? {1} : isnan({1}) ? {0} : -td_minimum(-{0}, -{1})",
}
_RULES = {"bool": _UNSIGNED | {"not": "!{0}"}, "uint": _UNSIGNED, "int": _SIGNED, "float": _FLOAT}
_WIDE = {"bool": "uint64_t", "uint": "uint64_t", "int": "int64_t", "float": "double"}


def bits_of(value: str, dtype: DType) -> str:
    """The bytes of a value, in the low end of a `uint64_t`."""
    if not dtype.is_float:
        return f"(uint64_t){value} & UINT64_C({(1 << dtype.bits) - 1:#x})"
    return f"td_bits({value})" if dtype.bits == 64 else f"td_narrow({value}, {_FORMATS[dtype.short]})"


def _from_bits(bits: str, dtype: DType) -> str:
    if not dtype.is_float:
        return _rounded(bits, dtype)
    return f"td_double({bits})" if dtype.bits == 64 else f"td_widen({bits}, {_FORMATS[dtype.short]})"


def _rounded(value: str, dtype: DType) -> str:
    """A value rounded to `dtype`. Integers wrap."""
    if not dtype.is_float:
        return f"({scalar_type(dtype)})({value})" if dtype.is_integer else f"({value}) != 0"
    return f"td_settled({value})" if dtype.bits == 64 else f"td_round({value}, {_FORMATS[dtype.short]})"


def _cast(value: str, source: DType, dtype: DType) -> str:
    if source.is_float and dtype.is_integer:
        value = f"td_truncate({value}, {dtype.bits}, {int(dtype.kind == 'int')})"
    elif dtype.is_float and not source.is_float:
        to_odd = "td_signed_to_odd" if source.kind == "int" else "td_unsigned_to_odd"
        value = f"(double){value}" if dtype.bits == 64 else f"{to_odd}({value})"
    return _rounded(value, dtype)


def _constant(value: float, dtype: DType) -> str:
    if dtype.is_float:
        return _rounded(f"td_double(UINT64_C(0x{struct.pack('>d', value).hex()}) /* {value} */)", dtype)
    return str(int(value)) if 0 <= value < 1 << 31 else _rounded(f"UINT64_C({int(value) % (1 << 64):#x})", dtype)


def _operation(name: str, operands: list[str], source: DType, dtype: DType) -> str:
    if name in COMPARISONS:
        return f"{operands[0]} {COMPARISONS[name]} {operands[1]}"
    match name:
        case "where":
            return "{} ? {} : {}".format(*operands)
        case "cast":
            return _cast(operands[0], source, dtype)
        case "bitcast":
            return _from_bits(bits_of(operands[0], source), dtype)
        case "fma":
            return _rounded(f"{'fma' if dtype.bits == 64 else 'td_fma_to_odd'}({', '.join(operands)})", dtype)
    if name not in _RULES[dtype.kind]:
        raise error(Code.INTERNAL, f"a C launcher cannot compute `{name}` of {dtype}", help="please report this")
    value = _RULES[dtype.kind][name].format(*operands, narrow=int(dtype.bits < 64))
    return _rounded(_rounded(value, dtypes.float32) if dtype.is_float and dtype.bits < 32 else value, dtype)


class Evaluator:
    """Appends a declaration to `lines` for each value that is not there yet."""

    def __init__(self, arguments: Mapping[str, str], lines: list[str]) -> None:
        """`arguments` gives the variable of each argument."""
        self._arguments, self._lines = arguments, lines
        self._variables: dict[tuple[str, str], str] = {}

    def inside(self, arguments: Mapping[str, str]) -> Evaluator:
        """For a block of C, with more `arguments`, whose declarations end with it."""
        inner = Evaluator({**self._arguments, **arguments}, self._lines)
        inner._variables = dict(self._variables)
        return inner

    def __call__(self, expression: Expression) -> str:
        needed = {len(expression) - 1}
        for number, step in reversed(list(enumerate(expression))):
            if number in needed and step.name not in ("argument", "size", "stride", "constant"):
                needed.update(step.inputs)
        values: dict[int, str] = {}
        for number in sorted(needed):
            key = (_WIDE[expression[number].dtype.kind], self._expression(expression[number], expression, values))
            if key not in self._variables:
                self._variables[key] = f"v{len(self._variables)}"
                self._lines.append(f"const {key[0]} {self._variables[key]} = {key[1]};")
            values[number] = self._variables[key]
        return values[len(expression) - 1]

    def _expression(self, step: Step, expression: Expression, values: Mapping[int, str]) -> str:
        name, dtype, inputs = step
        if dtype not in dtypes.SCALARS:
            message = f"a C launcher cannot compute a scalar of {dtype}, which a size or an assertion depends on"
            raise error(Code.DTYPE, message, help="compute it in float32")
        match name:
            case "size" | "stride":
                return f"{self._arguments[inputs[0]]}.{'shape' if name == 'size' else 'strides'}[{inputs[1]}]"
            case "argument":
                variable = self._arguments[inputs[0]]
                return _rounded(variable, dtype) if dtype.is_float and dtype.bits < 32 else variable
            case "constant":
                return _constant(inputs[0], dtype)
        return _operation(name, [values[number] for number in inputs], expression[inputs[0]].dtype, dtype)
