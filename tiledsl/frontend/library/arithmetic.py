"""Elementwise operations: promote the operands, line up their axes, and emit."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tiledsl import semantics
from tiledsl.diagnostics import Code
from tiledsl.frontend.checks import assertion
from tiledsl.frontend.context import constant, current, emit, fail
from tiledsl.frontend.operands import (
    Operand,
    aligned,
    as_dtype,
    as_operand,
    as_tile,
    common_dtype,
    converted,
    dtype_of,
    expanded,
    has_double,
    holds,
    is_weak,
    shape_of,
)
from tiledsl.frontend.tiles import Tile
from tiledsl.ir import dtypes
from tiledsl.ir.dtypes import DType
from tiledsl.ir.nodes import Value
from tiledsl.ir.table import COMPARISONS
from tiledsl.symint import SymInt

# What NumPy makes of arithmetic on two bools.
_ON_BOOLS = {"add": "or", "mul": "and"}


def _is_exact_in(dtype: DType, operand: Operand) -> bool:
    if isinstance(operand, Tile):
        return operand.dtype == dtype or operand.dtype.bits <= 8
    return bool(float(semantics.as_array(operand, dtype)) == operand)


def _emit_as(dtype: DType, name: str, operands: Sequence[Operand], attrs: Mapping[str, Any]) -> Value:
    return emit(name, *aligned([converted(operand, dtype) for operand in operands]), **attrs)


def _apply(name: str, operands: Sequence[Operand], dtype: DType, **attrs: Any) -> Tile:
    if dtype.is_narrow:
        message = f"{dtype} is for storage and matmuls, not for other arithmetic"
        raise fail(Code.DTYPE, message, "convert it first, as in `.astype(tile.float32)`")
    # As in torch, `x == 0.1` compares with the nearest number of the tile's own dtype.
    kept = [each for each in operands if name not in COMPARISONS or not is_weak(each)]
    widens = dtype.is_float and dtype.bits == 16 and not all(_is_exact_in(dtype, each) for each in kept)
    working, keeps_double = (
        dtypes.float32 if widens else dtype,
        dtype == dtypes.float32 and all(map(has_double, operands)),
    )
    if name in COMPARISONS:
        return Tile(_emit_as(dtypes.float64 if keeps_double else working, name, operands, attrs))
    result = _emit_as(working, name, operands, attrs)
    double = _emit_as(dtypes.float64, name, operands, attrs) if keeps_double else None
    return Tile(converted(Tile(result), dtype), all(map(is_weak, operands)), double)


def _promoted(name: str, *things: Any) -> Tile:
    operands = [as_operand(thing) for thing in things]
    dtype = common_dtype(operands)
    if dtype == dtypes.bool_ and name in ("add", "sub", "mul", "neg") and all(map(is_weak, operands)):
        dtype = dtypes.int64
    return _apply(_ON_BOOLS.get(name, name) if dtype == dtypes.bool_ else name, operands, dtype)


def _floating(name: str, *things: Any, **attrs: Any) -> Tile:
    """Integers become float32."""
    operands = [as_operand(thing) for thing in things]
    return _apply(name, operands, common_dtype([*operands, 0.0]), **attrs)


def _binary(name: str, doc: str, plain: Callable[[Any, Any], Any] | None = None) -> Callable[[Any, Any], Any]:
    """With `plain`, two Python numbers give a Python number, which can still shape a tile."""

    def function(x: Any, y: Any, /) -> Any:
        if plain and isinstance(x, int | float) and isinstance(y, int | float):
            return plain(x, y)
        return _promoted(name, x, y)

    function.__doc__ = doc
    return function


def multiply(x: Any, y: Any, /, skip_ones: bool = False) -> Tile:
    """`x * y`. With `skip_ones`, a warp skips the work if all its elements of a broadcast float32 factor are 1."""
    return _floating("mul", x, y, skip_ones=True) if skip_ones else _promoted("mul", x, y)


def _with_nan(pick: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda x, y: (
        math.nan if x != x or y != y else (float if float in (type(x), type(y)) else type(x))(pick(x, y))
    )


add = _binary("add", "`x + y`.")
subtract = _binary("sub", "`x - y`.")
floor_divide = _binary("floordiv", "`x // y`, rounded down as in Python.")
remainder = _binary("mod", "`x % y`, with the sign of `y` as in Python.")
bitwise_and = _binary("and", "`x & y`.")
bitwise_or = _binary("or", "`x | y`.")
bitwise_xor = _binary("xor", "`x ^ y`.")
left_shift = _binary("shl", "`x << y`.")
right_shift = _binary("shr", "`x >> y`.")
minimum = _binary("minimum", "The lesser, or NaN if either is NaN.", _with_nan(min))
maximum = _binary("maximum", "The greater, or NaN if either is NaN.", _with_nan(max))


def cdiv(x: Any, y: Any, /) -> Any:
    """`x / y` rounded up, for integers. It also works on Python integers, outside a kernel."""
    if isinstance(x, Tile) or isinstance(y, Tile):
        return _promoted("cdiv", x, y)
    x, y = (each if isinstance(each, SymInt) else operator.index(each) for each in (x, y))
    return -(-x // y)


def divide(x: Any, y: Any, /) -> Tile:
    return _floating("div", x, y)


def divmod(x: Any, y: Any, /) -> tuple[Tile, Tile]:
    return floor_divide(x, y), remainder(x, y)


def _check_exponent(base: Operand, exponent: Operand) -> None:
    """Python makes a float of `2 ** -n`, which a kernel cannot decide at run time."""
    if not isinstance(exponent, Tile):
        is_negative = exponent < 0
    elif not isinstance(base, Tile) or not (base.shape or exponent.shape):
        is_negative = bool(exponent.ir.made_by("neg")) and not current().at_launch(exponent.ir)
        assertion(exponent >= 0, None, "the exponent of an integer is not negative; for a fraction, write `2.0 ** n`")
    else:
        return
    if is_negative:
        raise fail(
            Code.DTYPE, "an integer cannot be raised to a negative power", "make the base a float, as in `2.0 ** -n`"
        )


def power(x: Any, y: Any, /) -> Tile:
    base, exponent = as_operand(x), as_operand(y)
    dtype = common_dtype([base, exponent])
    if not dtype.is_float:
        _check_exponent(base, exponent)
    if isinstance(base, Tile) and not isinstance(exponent, Tile):
        # Each 16-bit multiplication rounds, so in those dtypes only the square is as accurate as `pow`.
        if exponent in (1, 2) or (exponent in (3, 4) and not (dtype.is_float and dtype.bits < 32)):
            base = base if base.dtype == dtype else Tile(converted(base, dtype), base.weak)
            square = _apply("mul", [base, base], dtype)
            return base if exponent == 1 else square if exponent == 2 else square * (base if exponent == 3 else square)
        if exponent == 0.5:
            return _apply("sqrt", [base], dtype)
    return _apply("pow", [base, exponent], dtype)


def _comparison(name: str) -> Callable[[Any, Any], Tile]:
    def function(x: Any, y: Any, /) -> Tile:
        operands = [as_operand(x), as_operand(y)]
        dtype = common_dtype(operands)
        if isinstance(x, Tile) and isinstance(y, Tile) and x.ir is y.ir and not dtype.is_float:
            return Tile(expanded(constant(name in ("eq", "le", "ge"), dtypes.bool_), x.shape))
        if dtype.is_integer and not all(isinstance(each, Tile) or holds(dtype, each) for each in operands):
            # The number lies beyond every value of the dtype, so any one of them gives the answer.
            outcome = getattr(operator, name)(*(0 if isinstance(each, Tile) else each for each in operands))
            return Tile(expanded(constant(outcome, dtypes.bool_), max(map(shape_of, operands), key=len)))
        return _apply(name, operands, dtype)

    function.__doc__ = f"`x {COMPARISONS[name]} y`."
    return function


equal, not_equal, less, less_equal, greater, greater_equal = map(_comparison, ("eq", "ne", "lt", "le", "gt", "ge"))


def negative(x: Any, /) -> Tile:
    return _promoted("neg", x)


def positive(x: Any, /) -> Tile:
    return as_tile(x)


def invert(x: Any, /) -> Tile:
    return _promoted("not", x)


def abs(x: Any, /) -> Tile:
    tile = as_tile(x)
    return tile if tile.dtype.kind in ("bool", "uint") else _promoted("abs", tile)


def square(x: Any, /) -> Tile:
    return _promoted("mul", x, x)


def _truths(*things: Any) -> list[Tile]:
    return [Tile(converted(as_tile(thing), dtypes.bool_)) for thing in things]


def logical_and(x: Any, y: Any, /) -> Tile:
    return _promoted("and", *_truths(x, y))


def logical_or(x: Any, y: Any, /) -> Tile:
    return _promoted("or", *_truths(x, y))


def logical_xor(x: Any, y: Any, /) -> Tile:
    return _promoted("xor", *_truths(x, y))


def logical_not(x: Any, /) -> Tile:
    return _promoted("not", *_truths(x))


def where(condition: Any, x: Any, y: Any, /) -> Tile:
    """`x` where the condition holds, else `y`. Both are computed."""
    operands = [as_operand(x), as_operand(y)]
    dtype, (test,) = common_dtype(operands), _truths(condition)

    def select(dtype: DType) -> Value:
        return emit("where", *aligned([test.ir, *(converted(operand, dtype) for operand in operands)]))

    result = select(dtype)
    if result.shape:
        return Tile(result)
    keeps_double = dtype == dtypes.float32 and all(map(has_double, operands))
    return Tile(result, all(map(is_weak, operands)), select(dtypes.float64) if keeps_double else None)


def python_extreme(greatest: bool, better: Tile, new: Any, old: Any) -> Tile:
    """Python's `max(old, new)` or `min(old, new)`, given whether `new` is strictly better."""
    if common_dtype([as_operand(new), as_operand(old)]).is_float:
        return where(better, new, old)
    return _promoted("maximum" if greatest else "minimum", old, new)


def fmin(x: Any, y: Any, /) -> Tile:
    """The lesser, ignoring NaN."""
    return _promoted("fmin" if common_dtype([as_operand(x), as_operand(y)]).is_float else "minimum", x, y)


def fmax(x: Any, y: Any, /) -> Tile:
    """The greater, ignoring NaN."""
    return _promoted("fmax" if common_dtype([as_operand(x), as_operand(y)]).is_float else "maximum", x, y)


def clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Tile:
    """`x` clamped between two bounds, either of which may be None."""
    tile = as_tile(x)
    for name, bound in ("maximum", min if a_min is None else a_min), ("minimum", max if a_max is None else a_max):
        if isinstance(bound, int) and tile.dtype.is_integer:
            bound = (
                builtins.max(bound, tile.dtype.limits[0])
                if name == "maximum"
                else builtins.min(bound, tile.dtype.limits[1])
            )
        if bound is not None:
            tile = _promoted(name, tile, bound)
    return tile


def fma(x: Any, y: Any, z: Any, /) -> Tile:
    """`x * y + z`, rounded once."""
    operands = [as_operand(x), as_operand(y), as_operand(z)]
    dtype = common_dtype(operands)
    if dtype.is_float:
        return _apply("fma", operands, dtype)
    return _apply("add", [_apply("mul", operands[:2], dtype), operands[2]], dtype)


def sign(x: Any, /) -> Tile:
    """-1, 0 or 1, and NaN for NaN."""
    tile = as_tile(x)
    if tile.dtype.is_float:
        return where(tile > 0, 1, where(tile < 0, -1, where(tile == 0, 0, tile)))
    return clip(tile, -1, 1) if tile.dtype.is_integer else tile


def _widened(x: Any) -> Tile:
    tile = as_tile(x)
    return (
        Tile(converted(tile, dtypes.float16 if tile.dtype.is_fp8 else dtypes.bfloat16))
        if tile.dtype.is_narrow
        else tile
    )


def isnan(x: Any, /) -> Tile:
    tile = _widened(x)
    return not_equal(tile, tile)


def isinf(x: Any, /) -> Tile:
    tile = _widened(x)
    return equal(abs(tile), math.inf) if tile.dtype.is_float else isnan(tile)


def isfinite(x: Any, /) -> Tile:
    tile = _widened(x)
    return less(abs(tile), math.inf) if tile.dtype.is_float else equal(tile, tile)


def _rounding(name: str, doc: str) -> Callable[[Any], Tile]:
    def function(x: Any, /) -> Tile:
        return _promoted(name, x) if dtype_of(as_operand(x)).is_float else as_tile(x)

    function.__name__, function.__doc__ = name, doc
    return function


floor = _rounding("floor", "Round down.")
ceil = _rounding("ceil", "Round up.")
trunc = _rounding("trunc", "Round toward zero.")
rint = _rounding("rint", "Round to the nearest integer, and ties to even.")


def _maths(name: str) -> Callable[..., Tile]:
    def function(x: Any, /, approx: bool = False) -> Tile:
        return _floating(name, x, approx=bool(approx))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`{name}` of each element. `approx=True` asks for the hardware's fast approximation."
    return function


exp, exp2, expm1, log, log2, log1p = map(_maths, ("exp", "exp2", "expm1", "log", "log2", "log1p"))
sqrt, rsqrt, sin, cos, tan = map(_maths, ("sqrt", "rsqrt", "sin", "cos", "tan"))
tanh, sigmoid, erf = map(_maths, ("tanh", "sigmoid", "erf"))


def arctan2(y: Any, x: Any, /) -> Tile:
    """The angle of the point `(x, y)`."""
    return _floating("arctan2", y, x)


def inline_ptx(text: str, *inputs: Any, dtype: Any, twin: Callable[..., Any] | None = None) -> Tile:
    """Pure PTX on each element: `$0` is the result, and `$1` onward the inputs.

    `twin` is the same function on NumPy arrays, for the interpreter.
    """
    if not isinstance(text, str):
        raise fail(Code.OPERANDS, "the first argument of `inline_ptx` is the PTX, as a string")
    values = aligned([as_tile(thing).ir for thing in inputs])
    return Tile(emit("inline_ptx", *values, text=text, dtype=as_dtype(dtype), twin=twin))
