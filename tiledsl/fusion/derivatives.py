"""The derivative of each elementwise operation, for a formula's expressions and for tiles alike.

A rule takes `op`, which applies an operation by its name in the IR, then the incoming gradient, the result and the
operands. It gives each operand's gradient. An operation without a rule is constant almost everywhere.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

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
