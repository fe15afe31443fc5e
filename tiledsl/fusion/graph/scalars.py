"""Sizes and scalar arguments: their values in a call, and the guards under which a trace holds for other values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tiledsl.fusion.graph.nodes import Expr, apply, const, factors_of, fold, node, product_of, walk
from tiledsl.ir.dtypes import DType, bool_, int64

Values = Mapping[Expr, Any]
"""A number for each symbol. It may be one of torch's symbolic integers, or a warm launcher's."""

_PYTHON: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")},
    "floordiv": lambda x, y: x // y if y != 0 else 0,
    "mod": lambda x, y: x % y if y != 0 else 0,
    "cdiv": lambda x, y: -(-x // y) if y != 0 else 0,
    "minimum": min,
    "maximum": max,
}


class Symbol(NamedTuple):
    argument: int
    """Among the arrays, or among the scalars."""
    dim: int | None


def symbol(argument: int, dim: int | None = None, dtype: DType = int64) -> Expr:
    return node("symbol", (), dtype, Symbol(argument, dim))


def value_of(root: Expr, values: Values) -> Any:
    if not root.args:
        return root.attr if root.op == "const" else values[root]
    done: dict[Expr, Any] = {}
    for x in walk(root):
        operands = [done[each] for each in x.args]
        if not x.args:
            done[x] = value_of(x, values)
        elif x.op in _PYTHON and x.args[0].dtype == int64:
            done[x] = _PYTHON[x.op](*operands)
        elif x.op == "cast" and (x.args[0].dtype, x.dtype) == (int64, bool_):
            done[x] = operands[0] != 0  # Unlike `int`, this does not specialize a symbolic size.
        else:
            kinds = [float if each.dtype.is_float else int for each in x.args]
            numbers = [kind(each) for kind, each in zip(kinds, operands, strict=True)]
            done[x] = numbers[0] if x.op == "detach" else fold(x.op, numbers, [y.dtype for y in x.args], x.dtype)
    return done[root]


def quotient(size: Expr, divisor: Expr) -> Expr:
    """Of sizes, with common factors cancelled."""
    above, below = factors_of(size), []
    for each in factors_of(divisor):
        if each in above:
            above.remove(each)
        else:
            below.append(each)
    return product_of(above) // product_of(below)


def _simplicity(size: Expr) -> tuple[int, str]:
    return size.depth + (size.op != "const"), repr(size)


class Guards:
    """Answers questions by one call's values, and records the answers that a trace has relied on."""

    def __init__(self, values: Values) -> None:
        self.values = values
        self.answers: dict[Expr, bool] = {}
        self.equals: dict[Expr, Expr] = {}
        """For a size that has turned out to equal a simpler one, that one."""

    def hold(self, values: Values) -> bool:
        return all(bool(value_of(condition, values)) == answer for condition, answer in self.answers.items())

    def simplest(self, size: Expr) -> Expr:
        while size in self.equals:
            size = self.equals[size]
        return size

    def hint(self, x: Expr) -> Any:
        """Without a guard, so it must not decide anything."""
        return value_of(x, self.values)

    def decide(self, condition: Expr) -> bool:
        answer = bool(self.hint(condition))
        if condition.op in ("eq", "ne") and condition.args[0].dtype == int64 and answer == (condition.op == "eq"):
            simple, other = sorted(map(self.simplest, condition.args), key=_simplicity)
            if simple is not other:
                self.equals[other] = simple
        if condition.op != "const":
            self.answers[condition] = answer
        return answer

    def equal(self, x: Expr, y: Expr | int) -> bool:
        return x is y or self.decide(apply("eq", x, y))

    def fix(self, x: Expr) -> Any:
        """Its value, on which the trace is then specialized."""
        self.equal(x, const(value := self.hint(x), x.dtype))
        return value

    def dimension(self, size: Expr) -> Expr:
        """A size as a shape holds it. 0 and 1 are constants, since they broadcast and reduce differently."""
        size = self.simplest(size)
        is_plain = all(each.op in (*_PYTHON, "const", "symbol") and "imum" not in each.op for each in walk(size))
        return size if is_plain and self.decide(size > 1) else const(self.fix(size))
