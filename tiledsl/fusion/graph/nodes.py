"""Tensors, and scalar expressions of their elements. Both are hash-consed, so equal ones are identical.

A tensor is an input, or is defined by one expression over named axes. Elementwise work is always inlined:

    scores[m, n] = dot over k of product(q[m, k], keys[n, k])
    row_max[m]   = max over n of scores[m, n] * 0.125
    row_sum[m]   = sum over n of exp(scores[m, n] * 0.125 - row_max[m])

An elementwise `op` is one of the IR's. These are added:

    const, symbol      a number; a size or a scalar argument
    axis               a position along an axis
    ref(*indices)      an element of a tensor, or 0 outside it. An `axis` or a `merge` covers its dimension exactly
    merge(a, b)        `a * size + b`, for a dimension that a reshape has split
    slice(a, start)    `a + start`, for an index that need not cover its dimension
    scale(x, c)        `x * c`, for a scalar `c` that is known to be positive and finite
    product(a, b)      the body of a dot
    at(x, *indices)    the body of a scatter
    detach(x)          `x`, without a gradient
    uniform, normal, bits

Sets of nodes are never iterated over, since their order would differ between processes.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from tiledsl import semantics
from tiledsl.ir.dtypes import DType, bool_, float32, float64, int64
from tiledsl.ir.table import COMPARISONS

T = TypeVar("T")
Number = bool | int | float
ALIASES = {"scale": "mul", "product": "mul", "slice": "add"}
RANDOM = ("uniform", "normal", "bits")
EDGES = ("start", "stop", "end")
"""Of an axis's current tile. Its `end` is its start plus its width, which may lie past its `stop`."""
_NEUTRAL: dict[str, Number] = {"add": 0, "mul": 1, "sub": 0, "div": 1, "floordiv": 1, "scale": 1}
_interned: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


def _operator(name: str) -> tuple[Callable[[Expr, Any], Expr], Callable[[Expr, Any], Expr]]:
    return (lambda x, y: apply(name, x, y)), (lambda y, x: apply(name, x, y))


class Expr:
    __slots__ = ("__weakref__", "args", "attr", "axes", "depth", "dtype", "op")
    op: str
    args: tuple[Expr, ...]
    dtype: DType
    attr: Any
    axes: tuple[Expr, ...]
    """Those that it varies along, in the order in which it would best be stored."""
    depth: int
    """Greater than that of every expression and tensor that it is computed from."""

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("sub")
    __mul__, __rmul__ = _operator("mul")
    __truediv__, __rtruediv__ = _operator("div")
    __floordiv__, __mod__ = _operator("floordiv")[0], _operator("mod")[0]
    __and__, __or__ = _operator("and")[0], _operator("or")[0]
    __lt__, __gt__ = _operator("lt")
    __le__, __ge__ = _operator("le")

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __invert__(self) -> Expr:
        return apply("not", self)

    @property
    def size(self) -> Expr:
        """Of an axis."""
        size: Expr = self.attr[0]
        return size

    @property
    def number(self) -> Any:
        return self.attr if self.op == "const" else None

    def __repr__(self) -> str:
        if not self.args:
            return f"i{self.attr[1]}" if self.op == "axis" else str(self.attr)
        return f"{self.attr if self.op == 'ref' else self.op}({', '.join(map(repr, self.args))})"


class Tensor:
    """`kind` is "input", "map", "dot", "cumsum", "scatter" or a reduction. `attr` tells two of one definition apart."""

    __slots__ = ("__weakref__", "attr", "axes", "body", "depth", "dtype", "kind", "over")
    kind: str
    axes: tuple[Expr, ...]
    over: tuple[Expr, ...]
    body: Expr
    dtype: DType
    attr: Any
    depth: int

    @property
    def shape(self) -> tuple[Expr, ...]:
        return tuple(each.size for each in self.axes)

    def __repr__(self) -> str:
        return f"{self.kind}{self.attr if self.kind == 'input' else self.depth}"


def _joined(orders: Sequence[tuple[Expr, ...]]) -> tuple[Expr, ...]:
    longest = max(orders, key=len) if orders else ()
    joined = list(longest)
    for order in orders:
        for at, each in enumerate(order):
            if each not in joined:
                joined.insert(next((joined.index(x) for x in order[at:] if x in joined), len(joined)), each)
    return tuple(joined)


def node(op: str, args: tuple[Expr, ...], dtype: DType, attr: Any = None) -> Expr:
    """As given, with no simplification."""
    if (found := _interned.get(key := (op, args, dtype, repr(attr) if op == "const" else attr))) is None:
        found = Expr()
        found.op, found.args, found.dtype, found.attr = op, args, dtype, attr
        orders = [each.axes for each in args if each.axes]
        if op in ("ref", "load", "merge", "variable"):
            found.axes = tuple(dict.fromkeys(each for order in orders for each in order))
        elif op in EDGES:
            found.axes = ()
        else:
            found.axes = (found,) if op == "axis" else _joined(orders)
        found.depth = 1 + max([attr.depth if op == "ref" else 0, *(each.depth for each in args)])
        found = _interned.setdefault(key, found)
    return found  # type: ignore[no-any-return]


def tensor(kind: str, axes: Sequence[Expr], over: Sequence[Expr], body: Expr, dtype: DType, attr: Any = None) -> Tensor:
    """Its axes are renumbered, so that a definition does not depend on their names."""
    names = numbered([*axes, *over])
    body, new = substitute(body, names), tuple(names.values())
    if (found := _interned.get(key := (kind, new, len(axes), body, dtype, attr))) is None:
        found = Tensor()
        found.kind, found.axes, found.over, found.body = kind, new[: len(axes)], new[len(axes) :], body
        found.dtype, found.attr, found.depth = dtype, attr, body.depth + 1
        found = _interned.setdefault(key, found)
    return found  # type: ignore[no-any-return]


def given(shape: Sequence[Expr], dtype: DType, attr: Hashable) -> Tensor:
    """An input, or a buffer that some kernel fills."""
    return tensor("input", [axis(size, at) for at, size in enumerate(shape)], (), const(0, dtype), dtype, attr)


def numbered(axes: Iterable[Expr]) -> dict[Expr, Expr]:
    return {each: axis(each.size, at) for at, each in enumerate(axes)}


def canonical(x: Expr) -> Expr:
    """The same for two expressions that differ only in the names of their axes."""
    return substitute(x, numbered(x.axes))


def axis(size: Expr, name: Hashable = None) -> Expr:
    """Without a name, it is unlike any other."""
    return node("axis", (), int64, (size, object() if name is None else name))


def const(number: Number, dtype: DType = int64) -> Expr:
    """A float32 keeps all of a Python float's bits, as in a kernel."""
    if dtype.is_float and dtype.bits >= 32:
        return node("const", (), dtype, float(number))
    rounded = semantics.as_array(number, dtype)
    return node("const", (), dtype, float(rounded) if dtype.is_float else rounded.item())


def ref(source: Tensor, indices: Iterable[Expr]) -> Expr:
    return node("ref", tuple(indices), source.dtype, source)


def working(dtype: DType) -> DType:
    """What values of this dtype are computed in."""
    return float32 if dtype.is_float and dtype.bits < 32 else dtype


def cast(x: Expr, dtype: DType) -> Expr:
    if x.op == "cast" and x.dtype == working(x.args[0].dtype):
        x = x.args[0]
    if x.op == "const":
        exact = np.asarray(x.attr, semantics.numpy_dtype(float64 if x.dtype.is_float else x.dtype))
        return const(x.attr if dtype.is_float else semantics.evaluate("cast", [exact], {}, dtype).item(), dtype)
    return x if x.dtype == dtype else node("cast", (x,), dtype)


def widened(x: Expr) -> Expr:
    return cast(x, working(x.dtype))


def where(condition: Expr, x: Expr | Number, y: Expr | Number) -> Expr:
    return apply("where", condition, x, y)


def product_of(sizes: Iterable[Expr]) -> Expr:
    return math.prod(sizes, start=const(1))


def factors_of(size: Expr) -> list[Expr]:
    return [x for each in size.args for x in factors_of(each)] if size.op == "mul" else [size] * (size.number != 1)


def merged(axes: Sequence[Expr]) -> Expr:
    """The row-major position along several axes."""
    if len(axes) < 2:
        return axes[0] if axes else const(0)
    return apply("merge", merged(axes[:-1]), axes[-1], attr=(product_of(x.size for x in axes[:-1]), axes[-1].size))


def flipped(along: Expr) -> Expr:
    return node("slice", (along * -1, along.size - 1), int64)


def unravelled(index: Expr, axes: Sequence[Expr]) -> dict[Expr, Expr]:
    """The inverse of `merged`."""
    if len(axes) < 2:
        return dict.fromkeys(axes, index)
    return {**unravelled(index // axes[-1].size, axes[:-1]), axes[-1]: index % axes[-1].size}


def fold(op: str, numbers: Sequence[Any], types: Sequence[DType], dtype: DType) -> Number:
    """Floats are computed in float64."""
    kinds = [semantics.numpy_dtype(float64 if each.is_float else each) for each in types]
    operands = [np.asarray(number, kind) for number, kind in zip(numbers, kinds, strict=True)]
    folded: Number = semantics.evaluate(ALIASES.get(op, op), operands, {}, float64 if dtype.is_float else dtype).item()
    return folded


def apply(op: str, /, *operands: Expr | Number, attr: Any = None, dtype: DType | None = None) -> Expr:
    """An elementwise operation, simplified. Python numbers take the dtype of the other operands."""
    typed = [x.dtype for x in operands[op == "where" :] if isinstance(x, Expr)]
    common = typed[0] if typed else dtype or int64
    args = tuple(x if isinstance(x, Expr) else const(x, common) for x in operands)
    dtype = dtype or (bool_ if op in COMPARISONS else common)
    if op == "cast":
        return cast(args[0], dtype)
    if all(x.op == "const" for x in args) and op not in (*RANDOM, "at", "product"):
        if op in ("merge", "detach"):
            return args[0] * attr[1] + args[1] if attr else args[0]
        return const(fold(op, [x.attr for x in args], [x.dtype for x in args], dtype), dtype)
    return _simplified(op, args, attr) or node(op, args, dtype, attr)


def _simplified(op: str, args: tuple[Expr, ...], attr: Any) -> Expr | None:
    x, y = args[0], args[-1]
    if op in _NEUTRAL and y.number == _NEUTRAL[op]:
        return x
    if op in ("add", "mul") and x.number == _NEUTRAL[op]:
        return y
    if op in ("add", "sub") and y.op == "neg":
        return apply("sub" if op == "add" else "add", x, y.args[0])
    if op == "add" and x.op == "neg":
        return y - x.args[0]
    gap = y if x.number == 0 else x if y.number == 0 else None
    if op in COMPARISONS and gap and gap.op == "sub" and all(each.op == "axis" for each in gap.args):
        return apply(op, *gap.args[:: 1 if gap is x else -1])
    if op in ("neg", "not") and x.op == op:
        return x.args[0]
    if op in ("and", "or") and x.dtype == bool_:
        for known, other in (x, y), (y, x):
            if known.op == "const" or x is y:
                return other if known.number == (op == "and") else known
    if op == "where":
        if x.op == "const" or args[1] is y:
            return args[1] if x.number else y
        if args[1].op == "where" and args[1].args[2] is y:
            return where(x & args[1].args[0], args[1].args[1], y)
    is_flip = op == "slice" and x.op == "mul" and x.args[1].number == -1 and len(x.axes) == 1
    if is_flip and x.args[0] is flipped(x.axes[0]) and y is x.args[0].args[1]:
        return x.axes[0]
    if op == "slice" and x.op == "slice":
        return apply("slice", x.args[0], x.args[1] + y)
    if op in ("floordiv", "mod") and x.op == "merge" and x.attr[1] is y:
        return x.args[op == "mod"]
    if op == "merge" and (x.op, y.op) == ("floordiv", "mod") and x.args == y.args and y.args[1] is attr[1]:
        return x.args[0]
    return None


def rebuilt(old: Expr, args: tuple[Expr, ...]) -> Expr:
    if args == old.args:
        return old
    if old.op in ("ref", "load", "valid", *EDGES):
        return node(old.op, args, old.dtype, old.attr)
    return apply(old.op, *args, attr=old.attr, dtype=old.dtype)


def postorder(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> list[T]:
    """Without recursion, since a formula may be thousands of operations deep."""
    seen: set[T] = set()
    order: list[T] = []
    stack = [(each, False) for each in reversed(list(roots))]
    while stack:
        item, is_finished = stack.pop()
        if is_finished:
            order.append(item)
        elif item not in seen:
            seen.add(item)
            stack.append((item, True))
            stack += [(each, False) for each in reversed(list(children(item))) if each not in seen]
    return order


def walk(*roots: Expr) -> list[Expr]:
    """Every subexpression, operands first. It does not enter tensors."""
    return postorder(roots, lambda x: x.args)


def substitute(root: Expr, changes: dict[Expr, Expr]) -> Expr:
    """All at once."""
    done = {old: new for old, new in changes.items() if old is not new}
    if not done:
        return root
    for each in postorder([root], lambda x: () if x in changes else x.args):
        if each not in done:
            done[each] = each if each in changes else rebuilt(each, tuple([done[x] for x in each.args]))
    return done[root]


def rewritten(root: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Bottom-up. The rule sees each node with its new operands."""
    done: dict[Expr, Expr] = {}
    for each in walk(root):
        new = rebuilt(each, tuple([done[x] for x in each.args]))
        done[each] = rule(new) or new
    return done[root]


def reads(*roots: Expr) -> list[Tensor]:
    return list(dict.fromkeys(each.attr for each in walk(*roots) if each.op == "ref"))


def upstream(roots: Iterable[Tensor], stop: Callable[[Tensor], bool] = lambda _: False) -> list[Tensor]:
    """The tensors that `roots` are computed from, in order, and then those."""
    return postorder(roots, lambda each: () if stop(each) else reads(each.body))


def is_uniform(x: Expr) -> bool:
    """Whether it follows from sizes and scalar arguments alone."""
    return not x.axes and all(each.op not in ("ref", "load", "axis", "variable", *RANDOM) for each in walk(x))
