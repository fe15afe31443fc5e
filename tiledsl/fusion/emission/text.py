"""Python expressions for tiles, with the axes that each varies along and as few parentheses as it needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tiledsl.fusion.graph.nodes import ALIASES, RANDOM, Expr
from tiledsl.ir.dtypes import DType, bool_
from tiledsl.ir.table import COMPARISONS

COMPARED, SUM, PRODUCT, UNARY, ATOM = 1, 6, 7, 8, 10
_INFIX = {
    **{op: (sign, COMPARED) for op, sign in COMPARISONS.items()},
    **{"or": ("|", 2), "xor": ("^", 3), "and": ("&", 4), "shl": ("<<", 5), "shr": (">>", 5)},
    **{"add": ("+", SUM), "sub": ("-", SUM), "mul": ("*", PRODUCT), "div": ("/", PRODUCT), "matmul": ("@", PRODUCT)},
    **{"floordiv": ("//", PRODUCT), "mod": ("%", PRODUCT), "pow": ("**", 9)},
}
PYTHON = (*_INFIX, "cast", "neg", "abs", "cdiv")
"""The operations that `inline` can spell."""


class Text(NamedTuple):
    code: str
    axes: tuple[Expr, ...] = ()
    depth: int = 0
    """Of the outermost block in which it could be computed."""
    precedence: int = ATOM

    def within(self, precedence: int) -> str:
        return self.code if self.precedence >= precedence else f"({self.code})"

    def then(self, suffix: str, axes: Sequence[Expr] | None = None) -> Text:
        return Text(self.within(ATOM) + suffix, self.axes if axes is None else tuple(axes), self.depth)

    def along(self, axes: Sequence[Expr]) -> Text:
        """Transposed and indexed so that it broadcasts to a tile of these axes."""
        own, text = [each for each in axes if each in self.axes], self
        if own != list(self.axes):
            order = ", ".join(str(self.axes.index(each)) for each in own)
            text = self.then(".T" if len(own) == 2 else f".transpose({order})", own)
        if not own or own == list(axes[-len(own) :]):
            return text
        return text.then(f"[{', '.join(':' if each in own else 'None' for each in axes)}]", axes)


def dtype_name(dtype: DType) -> str:
    return "tile.bool_" if dtype == bool_ else f"tile.{dtype}"


def tuple_of(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def number(value: float) -> Text:
    if isinstance(value, float) and not math.isfinite(value):
        return Text("math.nan" if math.isnan(value) else "-math.inf" if value < 0 else "math.inf", (), 0, UNARY)
    return Text(repr(value), (), 0, UNARY)


def call(function: str, *operands: Text, axes: Sequence[Expr] = (), extra: str = "") -> Text:
    code = f"{function}({', '.join(each.code for each in operands)}{extra})"
    return Text(code, tuple(axes), max(each.depth for each in operands))


def operation(op: str, operands: Sequence[Text], axes: Sequence[Expr] = (), is_approximate: bool = False) -> Text:
    op, depth = ALIASES.get(op, op), max(each.depth for each in operands)
    if op in _INFIX:
        (sign, level), (left, right) = _INFIX[op], operands
        code = f"{left.within(level + (op in (*COMPARISONS, 'pow')))} {sign} {right.within(min(level + 1, UNARY))}"
        return Text(code, tuple(axes), depth, level)
    if op in ("neg", "not"):
        return Text("-~"[op == "not"] + operands[0].within(UNARY), tuple(axes), depth, UNARY)
    function = "abs" if op == "abs" else f"tile.random.{op}" if op in RANDOM else f"tile.{op}"
    return call(function, *operands, axes=axes, extra=", approx=True" * is_approximate)


def inline(size: Expr, symbol: Callable[[Expr], str]) -> str:
    """A size as one expression, which holds for Python's integers too."""

    def spelled(x: Expr) -> Text:
        if x.op == "cast":
            return (
                spelled(x.args[0])
                if x.dtype.is_float
                else call("bool" if x.dtype == bool_ else "int", spelled(x.args[0]))
            )
        if x.args:
            return operation(x.op, list(map(spelled, x.args)))
        return number(x.attr) if x.op == "const" else Text(symbol(x))

    return spelled(size).code
