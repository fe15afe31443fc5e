"""The symbolic values that a kernel computes with, and the operators and methods of a tile."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tiledsl import semantics
from tiledsl.diagnostics import Code
from tiledsl.frontend.context import ACTIVE, current, emit, fail
from tiledsl.ir import dtypes
from tiledsl.ir.dtypes import DType
from tiledsl.ir.nodes import Number, Value
from tiledsl.ir.types import Shape

FORMATTED = re.compile(r"\u27e6(\d+):(.*?)\u27e7")
"""What a tile turns into in a string: its place in `Trace.formatted`, and its name."""

LIBRARY: dict[str, Any] = {}
"""The functions behind a tile's operators and methods, by name.

They are written in terms of `Tile`, so `library` registers them here. Importing any module of the front end does that.
"""


class Symbol:
    """Something that stands for an IR value."""

    __slots__ = ("ir",)

    def __init__(self, value: Value) -> None:
        self.ir = value

    def __repr__(self) -> str:
        return f"<{self.ir.type}>"

    def __deepcopy__(self, memo: object) -> Symbol:
        return self

    def _is_same(self, other: Symbol) -> bool:
        return self.ir is other.ir


class ShapedSymbol(Symbol):
    """A symbol whose shape is constant."""

    __slots__ = ()

    @property
    def shape(self) -> Shape:
        return self.ir.shape

    @property
    def dtype(self) -> DType:
        return self.ir.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)


def _method(name: str) -> Callable[..., Any]:
    return lambda *args, **options: LIBRARY[name](*args, **options)


def _operator(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A binary operator and its reflected form."""
    return (lambda x, y: LIBRARY[name](x, y)), (lambda y, x: LIBRARY[name](x, y))


def _equality(name: str) -> Callable[..., Any]:
    """As for a number, a tile simply differs from None, a string or a dtype."""
    return lambda x, y: NotImplemented if y is None or isinstance(y, str | DType) else LIBRARY[name](x, y)


class Tile(ShapedSymbol):
    """An immutable block of numbers with a constant shape. A scalar has the shape `()`."""

    __slots__ = ("_double", "weak")

    def __init__(self, value: Value, weak: bool = False, double: Value | None = None) -> None:
        self.ir = value
        self.weak = weak
        """Whether it is weakly typed: a Python number that, even after run-time control flow, adopts another dtype."""
        self._double = double
        """For a float32 scalar that Python would hold as a float, such as an argument or `1 / N`: its float64 value.

        It stands in wherever the scalar meets float64 or becomes an integer, and DCE removes it if that never happens.
        """

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    T = property(_method("transpose"))
    mT = property(_method("matrix_transpose"))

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
    __matmul__, __rmatmul__ = _operator("dot")
    __lt__, __gt__ = _method("less"), _method("greater")
    __le__, __ge__ = _method("less_equal"), _method("greater_equal")
    __eq__, __ne__ = _equality("equal"), _equality("not_equal")
    __neg__, __pos__ = _method("negative"), _method("positive")
    __abs__, __invert__ = _method("abs"), _method("invert")
    __getitem__ = _method("subscript")

    astype, view = _method("astype"), _method("view")
    clip, round, dot = _method("clip"), _method("rint"), _method("dot")
    squeeze, swapaxes = _method("squeeze"), _method("swapaxes")
    flatten = ravel = _method("ravel")
    broadcast_to, repeat = _method("broadcast_to"), _method("repeat")
    sum, prod, mean = _method("sum"), _method("prod"), _method("mean")
    max, min = _method("max"), _method("min")
    argmax, argmin = _method("argmax"), _method("argmin")
    any, all = _method("any"), _method("all")
    cumsum, cumprod = _method("cumsum"), _method("cumprod")
    argsort = _method("argsort")

    def reshape(self, *shape: Any) -> Any:
        return LIBRARY["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        return LIBRARY["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    def copy(self) -> Tile:
        return self

    def item(self) -> Any:
        return self.reshape(())

    def __setitem__(self, index: object, value: object) -> None:
        raise fail(Code.MUTATION, "tiles are immutable", "make a new one with `tile.where` or `tile.concatenate`")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length, and cannot be iterated over")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tile]:
        return (self[row] for row in range(len(self)))

    # Where Python needs a number

    def number(self, help: str | None = None) -> Number:
        """Its value. The kernel is specialized on the sizes that it depends on."""
        if self.shape:
            raise fail(Code.NOT_CONSTANT, f"a constant is needed here, but this is a tile of shape {self.shape}", help)
        return current().specialize(self._double or self.ir, help)

    def __index__(self) -> int:
        if self.dtype.is_float:
            raise TypeError(f"an integer is needed here, but this is a {self.dtype}")
        return int(self.number("to index a tuple or shape a tile in a loop, loop over `tile.unroll(range(...))`"))

    def __int__(self) -> int:
        return int(self.number("to convert at run time, use `.astype(tile.int64)`"))

    def __float__(self) -> float:
        return float(self.number("use `.astype(tile.float32)`, and `tile.sqrt` and the like in place of `math`"))

    def __bool__(self) -> bool:
        help = "a helper that branches or loops on run-time values needs the decorator `@tile.function`"
        return bool(self.truth().number(help))

    def __hash__(self) -> int:
        return hash(self.number("a run-time value cannot be a key"))

    def bit_length(self) -> int:
        return self.__index__().bit_length()

    def truth(self) -> Tile:
        """The bool scalar that decides `if self:`."""
        if self.size != 1:
            message = f"the truth of a tile of shape {self.shape} is ambiguous"
            help = "use `tile.where`, `tile.any` or `tile.all`; join comparisons as in `(0 <= i) & (i < n)`"
            raise fail(Code.SHAPE, message, help)
        scalar = emit("reshape", self.ir, shape=()) if self.shape else self.ir
        return Tile(scalar if self.dtype == dtypes.bool_ else emit("cast", scalar, dtype=dtypes.bool_))

    def _integer(self, rounding: str) -> Tile:
        if not self.dtype.is_float:
            return self
        return Tile(emit("cast", emit(rounding, self._double or self.ir), dtype=dtypes.int64))

    def __floor__(self) -> Tile:
        return self._integer("floor")

    def __ceil__(self) -> Tile:
        return self._integer("ceil")

    def __trunc__(self) -> Tile:
        return self._integer("trunc")

    def __round__(self) -> Tile:
        return self._integer("rint")

    def __format__(self, specification: str) -> str:
        formatted = current().formatted
        formatted.append(self.ir)
        return f"\u27e6{len(formatted) - 1}:{self.ir.name or self.ir.type}\u27e7"

    def __repr__(self) -> str:
        return format(self) if ACTIVE.get() else super().__repr__()

    # NumPy's functions, and its scalars on the left of an operator

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return np.asarray(semantics.as_array(self.number("use the `tile` function of this name"), self.dtype), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        return _counterpart(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}")(*args, **options)

    def __array_function__(self, function: Any, types: object, args: Any, options: Any) -> Any:
        return _counterpart(function.__name__)(*args, **options)


def _counterpart(name: str) -> Any:
    if function := LIBRARY.get(name):
        return function
    raise fail(Code.UNSUPPORTED_PYTHON, f"NumPy's `{name}` does not work on tiles")
