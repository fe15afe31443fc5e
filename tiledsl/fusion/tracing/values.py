"""The symbolic arrays that a formula computes with, and the state of a trace."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

import tiledsl
from tiledsl.diagnostics import Code
from tiledsl.frontend.context import current, fail
from tiledsl.frontend.operands import find_dtype, holds, kind_of
from tiledsl.fusion.graph.nodes import Expr, cast, const, is_uniform, product_of, reads, walk, widened
from tiledsl.fusion.graph.rewriting import Notes
from tiledsl.fusion.graph.scalars import Guards
from tiledsl.fusion.graph.shaped import Shaped, aligned, size_of
from tiledsl.ir.dtypes import DType, bool_, float32, int64

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""What each `tile.*` name means in a formula."""
_DEFAULTS = bool_, int64, float32
_KEYWORDS = {"dim": "axis", "keepdim": "keepdims"}
_METHODS = {
    **dict.fromkeys(("float", "half", "bfloat16", "double", "long", "to", "type_as"), "`.astype(dtype)`"),
    **{"view": "`.reshape`", "permute": "`.transpose`", "unsqueeze": "None in an index", "masked_fill": "`tile.where`"},
    **{"expand": "`tile.broadcast_to`", "clamp": "`.clip`", "pow": "`**`", "detach": "`tile.stop_gradient`"},
}
"""What to use in place of torch's."""


@dataclass
class State:
    guards: Guards
    notes: Notes


STATE: ContextVar[State | None] = ContextVar("formula", default=None)


def state() -> State:
    if found := STATE.get():
        return found
    raise fail(Code.STRUCTURE, "this works only inside a formula", "mark the function `@tile.formula`")


def guards() -> Guards:
    return state().guards


def located(expr: Expr) -> Expr:
    """Note the user's line for the tensors that were just defined."""
    for each in reads(expr):
        state().notes.places.setdefault(each, current().locator.here())
    return expr


def function(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(defined: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS.update(dict.fromkeys(names or [defined.__name__], defined))
        return defined

    return register


def call(name: str, /, *args: Any, **options: Any) -> Any:
    if name not in FUNCTIONS:
        help = "the manual's page on formulas says which functions they have"
        raise fail(Code.UNSUPPORTED_PYTHON, f"`{name}` does not work in a formula", help)
    try:
        return FUNCTIONS[name](*args, **options)
    except TypeError as fault:
        if not fault.__traceback__ or fault.__traceback__.tb_next:
            raise
        advice = next((f"use `{ours}=`" for theirs, ours in _KEYWORDS.items() if theirs in options), None)
        raise fail(Code.OPERANDS, f"`{name}` {str(fault).partition('() ')[2]}", advice) from None


def _method(name: str) -> Callable[..., Any]:
    return lambda *args, **options: call(name, *args, **options)


def _operator(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return (lambda x, y: call(name, x, y)), (lambda y, x: call(name, x, y))


def _equality(name: str) -> Callable[..., Any]:
    return lambda x, y: NotImplemented if y is None or isinstance(y, str | DType) else call(name, x, y)


class Value:
    """An array or a scalar of a formula. Floats of under 32 bits are held as float32, whatever `dtype` says."""

    __slots__ = ("dtype", "shaped", "weak")

    def __init__(self, shaped: Shaped, dtype: DType, weak: bool = False) -> None:
        self.shaped, self.dtype = shaped, dtype
        self.weak = weak
        """Whether it adopts another operand's dtype, as a Python number does."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A size or a scalar argument passes `isinstance` as the Python number that it stands for."""
        if self.weak and not self.ndim and is_uniform(self.expr):
            return float if self.dtype.is_float else int
        return Value

    @property
    def expr(self) -> Expr:
        return self.shaped.expr

    @property
    def sizes(self) -> list[Expr]:
        return [guards().simplest(size_of(dim)) for dim in self.shaped.dims]

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(size_value, self.sizes))

    @property
    def ndim(self) -> int:
        return len(self.shaped.dims)

    @property
    def size(self) -> Any:
        return size_value(product_of(self.sizes))

    T, mT = property(_method("transpose")), property(_method("matrix_transpose"))

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("subtract")
    __mul__, __rmul__ = _operator("multiply")
    __truediv__, __rtruediv__ = _operator("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide")
    __mod__, __rmod__ = _operator("remainder")
    __divmod__, __rdivmod__ = _operator("divmod")
    __pow__, __rpow__ = _operator("power")
    __and__, __rand__ = _operator("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor")
    __lshift__, __rlshift__ = _operator("left_shift")
    __rshift__, __rrshift__ = _operator("right_shift")
    __matmul__, __rmatmul__ = _operator("matmul")
    __lt__, __gt__ = _method("less"), _method("greater")
    __le__, __ge__ = _method("less_equal"), _method("greater_equal")
    __eq__, __ne__ = _equality("equal"), _equality("not_equal")
    __neg__, __pos__ = _method("negative"), _method("positive")
    __abs__, __invert__ = _method("abs"), _method("invert")
    __getitem__ = _method("subscript")

    astype, clip, round, dot = map(_method, ("astype", "clip", "rint", "dot"))
    squeeze, swapaxes, ravel, flatten = map(_method, ("squeeze", "swapaxes", "ravel", "ravel"))
    broadcast_to, repeat, copy = map(_method, ("broadcast_to", "repeat", "positive"))
    sum, prod, mean, var, std, cumsum = map(_method, ("sum", "prod", "mean", "var", "std", "cumsum"))
    max, min, argmax, argmin, any, all = map(_method, ("max", "min", "argmax", "argmin", "any", "all"))

    def reshape(self, *shape: Any) -> Any:
        return call("reshape", self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        return call("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not STATE.get() or not (name in _METHODS or hasattr(tiledsl, name)):
            raise AttributeError(f"a formula's array has no attribute `{name}`")
        raise fail(Code.OPERANDS, f"a formula's array has no `{name}`", f"use {_METHODS.get(name, f'`tile.{name}`')}")

    def __call__(self, *_: object) -> None:
        raise fail(Code.OPERANDS, "an array or a size cannot be called", "for `x.size(0)`, write `x.shape[0]`")

    @classmethod
    def __torch_function__(cls, torch_function: Any, *_: object, **__: object) -> None:
        help = 'use the functions of `tile`, or compile torch code with `torch.compile(backend="tiledsl")`'
        raise fail(Code.UNSUPPORTED_PYTHON, f"torch's `{torch_function.__name__}` does not work in a formula", help)

    def __setitem__(self, index: object, value: object) -> None:
        raise fail(Code.MUTATION, "a formula's arrays are immutable", "make a new one with `tile.where`")

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a scalar has no length, and cannot be iterated over")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Value]:
        return (self[row] for row in range(len(self)))

    def _known(self, help: str) -> Expr:
        if self.ndim or not is_uniform(self.expr):
            raise fail(Code.NOT_CONSTANT, "Python needs a number here, but this depends on an array's elements", help)
        return self.expr

    def __bool__(self) -> bool:
        return guards().decide(cast(self._known("use `tile.where`, and join conditions with `&` and `|`"), bool_))

    def __index__(self) -> int:
        if self.dtype.is_float:
            raise TypeError(f"an integer is needed here, but this is a {self.dtype}")
        return int(guards().fix(self._known("a shape or a count must follow from sizes and integer arguments")))

    def __int__(self) -> int:
        return int(guards().fix(cast(self._known("use `.astype(tile.int64)`"), int64)))

    def __float__(self) -> float:
        help = "use `tile.sqrt` and the like in place of `math`, or annotate the parameter as `tile.Const[float]`"
        if any(each.op == "symbol" and each.dtype.is_float for each in walk(self._known(help))):
            raise fail(Code.NOT_CONSTANT, "Python needs a number here, but this depends on a float argument", help)
        return float(guards().fix(self.expr))

    def __hash__(self) -> int:
        return hash(float(self) if self.dtype.is_float else int(self))

    def __repr__(self) -> str:
        return f"<{describe(self)}>" if STATE.get() else f"<{self.dtype} array of a formula>"

    def __deepcopy__(self, memo: object) -> Value:
        return self

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        return call(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", *args, **options)

    def __array_function__(self, numpy_function: Any, types: object, args: Any, options: Any) -> Any:
        return call(numpy_function.__name__, *args, **options)


def scalar(expr: Expr, weak: bool = False) -> Value:
    return Value(Shaped(widened(expr), ()), expr.dtype, weak)


def size_value(size: Expr) -> Any:
    return size.attr if size.op == "const" else scalar(size, weak=True)


def shape_text(sizes: Sequence[Expr]) -> str:
    return str(tuple(guards().hint(size) for size in sizes))


def describe(thing: object) -> str:
    if isinstance(thing, Value):
        return f"{thing.dtype} of shape {shape_text(thing.sizes)}" if thing.ndim else str(thing.dtype)
    return repr(thing) if thing is None or isinstance(thing, str | int | float) else f"a {type(thing).__name__}"


def as_value(thing: Any) -> Value:
    if isinstance(thing, Value):
        return thing
    state()
    if isinstance(thing, bool | int | float):
        dtype = _DEFAULTS[0 if isinstance(thing, bool) else 1 if isinstance(thing, int) else 2]
        if not holds(dtype, thing):
            raise fail(Code.DTYPE, f"{thing} is not a value of {dtype}")
        return scalar(const(thing, dtype), weak=True)
    if isinstance(thing, np.generic) and (found := find_dtype(thing.dtype)):
        return scalar(const(float(thing) if found.is_float else thing.item(), found))
    help = "pass it as an argument, or make it with `tile.arange` and the like" if hasattr(thing, "shape") else None
    raise fail(Code.OPERANDS, f"expected one of the formula's arrays or a number, found {describe(thing)}", help)


def as_size(thing: Any, what: str = "a size") -> Expr:
    """An integer that follows from sizes and scalar arguments, and stays symbolic."""
    value = as_value(thing) if isinstance(thing, Value | int | np.integer) else None
    if value is None or value.dtype.is_float or value.ndim:
        raise fail(Code.OPERANDS, f"{what} must be an integer, found {describe(thing)}")
    return guards().simplest(cast(value._known(f"{what} must follow from sizes and integer arguments"), int64))


def as_sizes(shape: Any) -> list[Expr]:
    return [as_size(each) for each in (shape if isinstance(shape, tuple | list) else (shape,))]


def common_dtype(values: Sequence[Value], least_kind: int = 0) -> DType:
    """As for tiles."""
    kind = max(least_kind, *(kind_of(each.dtype) for each in values))
    found = list(dict.fromkeys(each.dtype for each in values if not each.weak and kind_of(each.dtype) == kind))
    found = found or [max((x.dtype for x in values if kind_of(x.dtype) == kind), key=lambda x: x.bits, default=float32)]
    widest = max(found, key=lambda dtype: dtype.bits)
    if any(x.kind != widest.kind or (x != widest and (x.bits == widest.bits or x.is_narrow)) for x in found):
        raise fail(Code.DTYPE, f"cannot mix {' and '.join(map(str, found))}", "convert one of them with `.astype`")
    return widest


def broadcast(values: Sequence[Value]) -> tuple[list[Expr], Any]:
    """Their expressions over common axes, and the dimensions that those make."""
    for at in range(1, 1 + max(each.ndim for each in values)):
        sizes = [each.sizes[-at] for each in values if each.ndim >= at and each.shaped.dims[-at]]
        if not all(map(functools.partial(guards().equal, sizes[0]), sizes) if sizes else ()):
            shown = " and ".join(shape_text(each.sizes) for each in values if each.ndim)
            raise fail(Code.SHAPE, f"shapes {shown} do not broadcast")
    return aligned(guards(), [each.shaped for each in values])
