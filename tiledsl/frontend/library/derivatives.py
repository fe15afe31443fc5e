"""The derivative of each elementwise operation, for a formula's expressions and for tiles alike.

A rule takes `op`, which applies an operation by its name in the IR, then the incoming gradient, the result and the
operands. It gives each operand's gradient. An operation without a rule is constant almost everywhere.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tiledsl.diagnostics import Code, error
from tiledsl.frontend.context import current, fail
from tiledsl.frontend.tiles import LIBRARY, Tile
from tiledsl.ir.nodes import Op, Value

__all__ = ["derivative"]

Rule = Callable[..., tuple[Any, ...]]


def _choice(wins: str) -> Rule:
    """As in torch and JAX, operands that tie share the gradient, and a NaN takes it."""

    def rule(op: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
        share = op("where", op("eq", a, b), g * 0.5, g)
        return op("where", ~op(wins, b, a), share, 0.0), op("where", ~op(wins, a, b), share, 0.0)

    return rule


def _picking(op: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    return op("where", op("eq", y, a), g, 0.0), op("where", op("ne", y, a), g, 0.0)


def _power(op: Any, g: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    by_base = op("where", op("ne", b, 0.0), g * (b * op("pow", a, b - 1.0)), 0.0)
    return by_base, op("where", op("ne", a, 0.0) | op("lt", b, 0.0), g * (y * op("log", a)), 0.0)


RULES: dict[str, Rule] = {
    "add": lambda op, g, y, a, b: (g, g),
    "sub": lambda op, g, y, a, b: (g, -g),
    "mul": lambda op, g, y, a, b: (g * b, g * a),
    "div": lambda op, g, y, a, b: (g / b, -(g * y / b)),
    "fma": lambda op, g, y, a, b, c: (g * b, g * a, g),
    "neg": lambda op, g, y, a: (-g,),
    "mod": lambda op, g, y, a, b: (g, -(g * op("floordiv", a, b))),
    "pow": _power,
    "abs": lambda op, g, y, a: (op("where", op("ne", a, 0.0), op("where", op("lt", a, 0.0), -g, g), 0.0),),
    "maximum": _choice("gt"),
    "minimum": _choice("lt"),
    "fmax": _picking,
    "fmin": _picking,
    "where": lambda op, g, y, test, a, b: (None, op("where", test, g, 0.0), op("where", ~test, g, 0.0)),
    "exp": lambda op, g, y, a: (g * y,),
    "exp2": lambda op, g, y, a: (g * y * math.log(2),),
    "expm1": lambda op, g, y, a: (g * op("exp", a),),
    "log": lambda op, g, y, a: (g / a,),
    "log2": lambda op, g, y, a: (g / a * math.log2(math.e),),
    "log1p": lambda op, g, y, a: (g / (a + 1.0),),
    "sqrt": lambda op, g, y, a: (g * 0.5 / y,),
    "rsqrt": lambda op, g, y, a: (g * y * y * y * -0.5,),
    "sin": lambda op, g, y, a: (g * op("cos", a),),
    "cos": lambda op, g, y, a: (-(g * op("sin", a)),),
    "tan": lambda op, g, y, a: (g * (1.0 + y * y),),
    "tanh": lambda op, g, y, a: (g * (1.0 - y * y),),
    "sigmoid": lambda op, g, y, a: (g * (y * (1.0 - y)),),
    "erf": lambda op, g, y, a: (g * (op("exp", -(a * a)) * (2 / math.sqrt(math.pi))),),
    "arctan2": lambda op, g, y, a, b: (g * b / (a * a + b * b), -(g * a / (a * a + b * b))),
}
_FUNCTIONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "gt": "greater",
    "pow": "power",
    "floordiv": "floor_divide",
}
_STEPS = ("floor", "ceil", "trunc", "rint", "floordiv")


def _applied(name: str, *operands: Any) -> Any:
    return LIBRARY[_FUNCTIONS.get(name, name)](*operands)


def _slope(op: Op, slopes: dict[Value, Any]) -> Any:
    """Forward mode, in which a `where` discards the slope of the arm that it does not choose, even a NaN."""
    if op.name == "cast":
        return slopes[op.operands[0]].astype(op.result.dtype)
    if op.name not in RULES:
        help = "use elementwise functions, and `tile.where` in place of a branch"
        raise error(Code.UNSUPPORTED_PYTHON, f"`{op.name}` has no elementwise derivative", op.location, help)
    tiles = [Tile(each) for each in (op.result, *op.operands)]
    first, *others = (
        RULES[op.name](_applied, slopes[x], *tiles)[at] for at, x in enumerate(op.operands) if x in slopes
    )
    return sum(others, first)


def derivative(function: Callable[..., Any], x: Any, /, *args: Any) -> Any:
    """The derivative of the elementwise `function(x, *args)` with respect to each element of the tile `x`."""
    if not (isinstance(x, Tile) and x.dtype.is_float):
        raise fail(Code.DTYPE, "a derivative is taken with respect to a tile of floats")
    ops = current().scope.block.ops
    first, result = len(ops), function(x, *args)
    if not isinstance(result, Tile | int | float):
        raise fail(Code.OPERANDS, f"the function must return one tile, found a {type(result).__name__}")
    wanted, needed = {result.ir} if isinstance(result, Tile) else set(), []
    for op in reversed(ops[first:]):
        if op.name not in _STEPS and any(each in wanted and each.dtype.is_float for each in op.results):
            wanted.update(op.uses())
            needed.append(op)
    slopes = {x.ir: LIBRARY["ones_like"](x)}
    for op in reversed(needed):
        if any(each in slopes for each in op.uses()):
            slopes[op.results[0]] = _slope(op, slopes)
    return slopes[result.ir] if isinstance(result, Tile) and result.ir in slopes else LIBRARY["zeros_like"](x)
