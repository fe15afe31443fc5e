"""Arrays in global memory, their views, and the references to tiles that indexing them gives."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from tiledsl.diagnostics import Code
from tiledsl.frontend.arguments import Description
from tiledsl.frontend.checks import require
from tiledsl.frontend.context import Scope, constant, current, effect, emit, fail
from tiledsl.frontend.operands import (
    aligned,
    as_axis,
    as_dtype,
    as_index,
    as_operand,
    as_tile,
    assigned,
    converted,
    describe,
    dtype_of,
    fitted,
    reshaped,
)
from tiledsl.frontend.padding import unpadded
from tiledsl.frontend.ranges import Span
from tiledsl.frontend.tiles import Symbol, Tile
from tiledsl.ir.dtypes import DType, bool_, int64
from tiledsl.ir.limits import MAX_TILE_ELEMENTS
from tiledsl.ir.nodes import Value, root_array
from tiledsl.ir.types import INDEX, ArrayType, Shape
from tiledsl.targets import VECTOR_BYTES

PICK_HELP = "pick the array by an index, as in `(a, b)[step % 2]` or `both.sub[step % 2]`"


class Array(Symbol):
    """An array in global memory. Indexing it loads a tile, and assigning to an index stores one."""

    __slots__ = ("fixed", "root_shape", "shape")
    __array_ufunc__ = None
    AS_TILE = "index the array to load a tile of it, as in `x[m, n]`"

    def __init__(self, value: Value, sizes: Sequence[Value], fixed: Sequence[Value] = ()) -> None:
        """`value` and `sizes` include the leading axes that `sub` has dropped, whose positions are `fixed`."""
        self.ir, self.fixed = value, tuple(fixed)
        self.root_shape = tuple(map(Tile, sizes))
        self.shape = self.root_shape[len(fixed) :]

    def _is_same(self, other: Symbol) -> bool:
        return isinstance(other, Array) and self.ir is other.ir and self.fixed == other.fixed

    def __class_getitem__(cls, description: str) -> Description:
        return Description(description)

    @property
    def dtype(self) -> DType:
        return self.ir.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Tile:
        return _product(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def at(self) -> _At:
        """`x.at[...]` refers to memory without loading it."""
        return _At(self)

    @property
    def sub(self) -> _Sub:
        """`x.sub[i]` is the array at one position of the first axis, such as one layer of stacked weights."""
        return _Sub(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array without axes has no length")
        return operator.index(self.shape[0])

    def __bool__(self) -> bool:
        raise fail(Code.OPERANDS, "an array has no truth value", "test `x is not None`, or load an element")

    def __iter__(self) -> Iterator[Tile]:
        raise fail(Code.OPERANDS, "an array cannot be iterated over", "loop over `range(x.shape[0])`, and index it")

    def __getitem__(self, index: Any) -> Tile:
        return self.at[index].load()

    def __setitem__(self, index: Any, value: Any) -> None:
        self.at[index].store(value)

    def window(self, start: Any, stop: Any, axis: int = 0) -> Array:
        """The positions from `start` up to `stop` on one axis, as an array of their own."""
        axis = as_axis(axis, self.ndim) + len(self.fixed)
        first, last = as_index(start, "the start of a window"), as_index(stop, "the stop of a window")
        sizes = [size.ir for size in self.root_shape]
        sizes[axis] = emit("maximum", emit("sub", last, first), constant(0, int64))
        return Array(emit("window", self.ir, first, last, axis=axis), sizes, self.fixed)

    def reshape(self, *shape: Any) -> Array:
        """The same elements in another shape, where the strides allow. One size may be -1."""
        wanted = list(shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape)
        sizes = [at_launch(size, "a size of `reshape`") for size in wanted]
        unknown = [axis for axis, size in enumerate(sizes) if size.ir.constant == -1]
        if len(unknown) > 1:
            raise fail(Code.SHAPE, "only one size of `reshape` can be -1")
        strides, name = self._strides(), self._name()
        for axis in unknown:
            sizes[axis] = self.size // _product(sizes[:axis] + sizes[axis + 1 :])
        for size in sizes:
            require((size >= 0).ir, f"the sizes that {name} is reshaped to are not negative")
        require((_product(sizes) == self.size).ir, f"reshaping {name} keeps its number of elements")
        # Axes that are plainly unchanged, at either end, keep their strides and all that is known about them.
        front = _shared_prefix(self.shape, sizes)
        back = _shared_prefix(self.shape[front:][::-1], sizes[front:][::-1])
        old = list(zip(self.shape, strides, strict=True))[front : self.ndim - back]
        while len(old) > 1 and current().in_this_call(old[-1][0].ir) == 1:
            current().specialize(old.pop()[0].ir)  # Its stride says nothing of whether the result is contiguous.
        middle, conditions = _reshaped_strides(old, sizes[front : len(sizes) - back])
        for condition in conditions:
            require((condition | (self.size == 0)).ir, f"the strides of {name} allow it to be reshaped")
        return self._restrided(sizes, [*strides[:front], *middle, *strides[self.ndim - back :]], self.dtype)

    def view(self, dtype: Any) -> Array:
        """The same bytes as another dtype. If the widths differ, the last axis must be contiguous, and is resized."""
        if self.fixed and self.shape:
            whole = Array(self.ir, [size.ir for size in self.root_shape]).view(dtype)
            return Array(whole.ir, [size.ir for size in whole.root_shape], self.fixed)
        dtype, sizes, strides, name = as_dtype(dtype), list(self.shape), self._strides(), self._name()
        old, new = self.dtype.itemsize, dtype.itemsize
        if old != new:
            if not sizes:
                raise fail(Code.SHAPE, "an array without axes can be viewed only as a dtype of the same width")
            require(((strides[-1] == 1) | (sizes[-1] <= 1)).ir, f"the last axis of {name} is contiguous")
            if new > old:
                message = f"the rows of {name} divide into elements of {dtype}"
                require((sizes[-1] % (new // old) == 0).ir, message)
                for size, stride in zip(sizes[:-1], strides, strict=False):
                    require(((stride % (new // old) == 0) | (size <= 1)).ir, message)

            def rescaled(count: Tile) -> Any:
                return count // (new // old) if new > old else count * (old // new)

            sizes[-1], strides = rescaled(sizes[-1]), [*map(rescaled, strides[:-1]), Tile(constant(1, int64))]
        return self._restrided(sizes, strides, dtype)

    def transpose(self, *axes: Any) -> Array:
        given = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        order = [as_axis(axis, self.ndim) for axis in given] or list(reversed(range(self.ndim)))
        if sorted(order) != list(range(self.ndim)):
            raise fail(Code.SHAPE, f"{tuple(order)} does not permute the axes of {self._name()}")
        strides = self._strides()
        return self._restrided([self.shape[axis] for axis in order], [strides[axis] for axis in order], self.dtype)

    @property
    def T(self) -> Array:
        return self.transpose()

    def _name(self) -> str:
        return f"`{root_array(self.ir).name or 'the array'}`"

    def _strides(self) -> list[Tile]:
        return self._whole_strides()[len(self.fixed) :]

    def _whole_strides(self) -> list[Tile]:
        made, rank = self.ir.op, len(self.root_shape)
        if made is None:
            return [self._given_stride(axis) for axis in range(rank)]
        if made.name == "window":
            raise fail(Code.OPERANDS, "a window cannot change its shape or dtype", "take the window afterwards")
        if made.name == "stack":
            message = "an array that a run-time index has picked cannot change its shape or dtype"
            raise fail(Code.OPERANDS, message, "pass the arrays as they are to be read")
        if made.name == "restride":
            return [Tile(stride) for stride in made.operands[1 + rank :]]
        return [_product(self.root_shape[axis + 1 :]) for axis in range(rank)]

    def _given_stride(self, axis: int) -> Any:
        """A parameter's stride. An aligned one is rounded to whole vectors, so that analysis can see the alignment.

        The rounding changes only the stride of an axis that has no second element.
        """
        declared = self.ir.type
        assert isinstance(declared, ArrayType)
        if axis == declared.unit_axis:
            return Tile(constant(1, int64))
        stride, vector = Tile(emit("stride", self.ir, axis=axis)), VECTOR_BYTES // self.itemsize
        return stride // vector * vector if declared.aligned else stride

    def _restrided(self, sizes: Sequence[Tile], strides: Sequence[Tile], dtype: DType) -> Array:
        count = len(self.fixed)
        values = [tile.ir for tile in [*self.root_shape[:count], *sizes, *self._whole_strides()[:count], *strides]]
        return Array(
            emit("restride", root_array(self.ir), *values, dtype=dtype), values[: count + len(sizes)], self.fixed
        )


class _Sub:
    def __init__(self, array: Array) -> None:
        self._array = array

    def __getitem__(self, index: Any) -> Array:
        array, parts = self._array, index if isinstance(index, tuple) else (index,)
        if len(parts) > array.ndim:
            raise fail(Code.INDEX, f"too many indices: the array has {array.ndim} axes, found {len(parts)}")
        for part in parts:
            _refuse_negative(part)
        positions = [as_index(part, "an index of `sub`") for part in parts]
        return Array(array.ir, [size.ir for size in array.root_shape], [*array.fixed, *positions])


def _product(sizes: Sequence[Tile]) -> Tile:
    factors = [size for size in sizes if size.ir.constant != 1]
    return functools.reduce(operator.mul, factors) if factors else Tile(constant(1, int64))


def _reshaped_strides(old: Sequence[tuple[Tile, Tile]], sizes: Sequence[Tile]) -> tuple[list[Tile], list[Tile]]:
    """Strides for `sizes` that reach the elements of the axes `old`, and the conditions for that to be possible.

    One step along a new axis passes over a number of elements, its *period*, so its stride is the offset of the element
    with that number. That holds throughout if every gap between old axes falls at the period of some new axis.
    """
    periods = [_product(sizes[axis + 1 :]) for axis in range(len(sizes))]
    if len(old) < 2:
        return [_product([period, *(stride for _, stride in old)]) for period in periods], []
    old_periods = [_product([size for size, _ in old[axis + 1 :]]) for axis in range(len(old))]
    strides: list[Any] = [
        sum(period // each % size * stride for each, (size, stride) in zip(old_periods, old, strict=True))
        for period in periods
    ]
    conditions, extent = [], _product(old[-1])
    for period, (size, stride) in zip(old_periods[-2::-1], old[-2::-1], strict=True):
        aligned_with_new = [period == other for other in periods]
        conditions.append(functools.reduce(operator.or_, [size == 1, stride == extent, *aligned_with_new]))
        extent = Tile(emit("where", (size == 1).ir, extent.ir, (size * stride).ir))
    if sizes and old[-1][1].ir.constant == 1:
        # Vector access needs to see that the last axis is still contiguous.
        conditions.append((strides[-1] == 1) | (sizes[-1] == 1))
        strides[-1] = old[-1][1]
    return strides, conditions


def _shared_prefix(old: Sequence[Tile], new: Sequence[Tile]) -> int:
    def same(pair: tuple[Tile, Tile]) -> bool:
        return pair[0].ir is pair[1].ir or current().known((pair[0] == pair[1]).ir) is True

    return len(list(itertools.takewhile(same, zip(old, new, strict=False))))


def at_launch(size: object, what: str) -> Tile:
    value = as_index(size, what)
    if not current().at_launch(value):
        raise fail(Code.NOT_CONSTANT, f"{what} must be computed from shapes, scalar arguments and constants")
    return Tile(value)


def scratch(shape: Any, dtype: Any, zero: bool = False) -> Array:
    """An array in global memory that is private to one call. With `zero`, it starts as zeros."""
    trace = current()
    if trace.within("grid", "role", "combiner"):
        raise fail(Code.STRUCTURE, "`tile.scratch` belongs before the grid")
    sizes = [
        at_launch(size, "a size of `tile.scratch`") for size in (shape if isinstance(shape, tuple | list) else [shape])
    ]
    for size in sizes:
        require((size >= 0).ir, "the sizes of `tile.scratch` are not negative")
    values, is_reused = [size.ir for size in sizes], trace.within("loop")
    array = Array(emit("scratch", *values, dtype=as_dtype(dtype), zero=bool(zero) and not is_reused), values)
    if zero and is_reused:
        _clear(array._restrided([array.size], [Tile(constant(1, int64))], array.dtype))
    return array


def _clear(flat: Array, width: int = 1024) -> None:
    """All trips of a loop share a scratch array, so a grid zeroes it in each."""
    trace, size = current(), constant(width, int64)
    with trace.inside(Scope("grid")) as body:
        span = emit("span", emit("mul", trace.argument(Value(INDEX)), size), size=width)
        Ref(emit("at", flat.ir, span)).store(False)
    trace.op("grid", [emit("cdiv", flat.shape[0].ir, size)], {}, [body])


class Ref(Symbol):
    """A reference to a tile of an array, which has not been loaded."""

    __slots__ = ("new_axes",)
    AS_TILE = "load it with `tile.load`"

    def __init__(self, value: Value, new_axes: Sequence[int] = ()) -> None:
        self.ir = value
        self.new_axes = new_axes
        """Where `None` in the index puts axes of size 1, which the IR's reference does not have."""

    @property
    def dtype(self) -> DType:
        return self.ir.dtype

    @property
    def shape(self) -> Shape:
        sizes = list(self.ir.shape)
        for axis in self.new_axes:
            sizes.insert(axis, 1)
        return tuple(sizes)

    def operand(self, thing: object, what: str) -> Value:
        """A value to be written, or to stand in for elements that are not read."""
        return self._fitted(assigned(thing, self.dtype, what), what)

    def mask(self, mask: object) -> Value:
        operand = as_operand(True if mask is None else mask)
        if dtype_of(operand) != bool_:
            raise fail(Code.DTYPE, f"a mask must be bool, found {describe(operand)}")
        return self._fitted(converted(operand, bool_), "the mask")

    def write_mask(self, mask: object) -> Value:
        return (unpadded(self.ir) if mask is None else None) or self.mask(mask)

    def _fitted(self, value: Value, what: str) -> Value:
        value = fitted(value, self.shape, what)
        return reshaped(value, tuple(size for axis, size in enumerate(value.shape) if axis not in self.new_axes))

    def tile(self, value: Value) -> Tile:
        return Tile(reshaped(value, self.shape))

    def check_writable(self) -> None:
        if not current().within("grid"):
            raise fail(
                Code.STRUCTURE, "code outside the grid may load but not store", "move this into `tile.grid(...)`"
            )

    def load(self, fill: Any = 0, mask: Any = None) -> Tile:
        return self.tile(emit("load", self.ir, self.mask(mask), self.operand(fill, "`fill`")))

    def store(self, value: Any, mask: Any = None) -> None:
        self.check_writable()
        effect("store", self.ir, self.operand(value, "the value"), self.write_mask(mask))


class _At:
    def __init__(self, array: Array) -> None:
        self._array = array

    def __getitem__(self, index: Any) -> Ref:
        array, indices, new_axes, rank = self._array, list[Value](), [], 0
        for part in spelled_out(index, array.ndim, describe(array)):
            if part is None:
                new_axes.append(rank)
                rank += 1
                continue
            size = array.shape[len(indices)]
            indices.append(_sliced(part, size) if isinstance(part, slice) else _position(part))
            rank += 1 if indices[-1].made_by("span") else len(indices[-1].shape)
        crossed = [value.shape for value in indices if value.is_tile]
        if len(crossed) > 1 and (count := math.prod(map(math.prod, crossed))) > MAX_TILE_ELEMENTS:
            message = f"each of these {len(crossed)} index tiles adds its own axes, which makes {count} elements"
            raise fail(Code.LIMIT, message, "`tile.gather` and `tile.scatter` broadcast index tiles instead")
        return Ref(emit("at", array.ir, *array.fixed, *indices), new_axes)


def picked(array: Array, index: Any) -> Ref:
    """The elements at index tiles that broadcast against each other."""
    parts = index if isinstance(index, tuple) else (index,)
    if len(parts) != array.ndim or any(part is None or part is ... or isinstance(part, slice) for part in parts):
        raise fail(
            Code.INDEX, f"{describe(array)} needs an integer or an integer tile for each of its {array.ndim} axes"
        )
    positions = [_position(_span_positions(part) if isinstance(part, Span) else part) for part in parts]
    return Ref(emit("pick", array.ir, *aligned([*array.fixed, *positions])))


def _span_positions(span: Span) -> Tile:
    """A span's positions, with -1, which is out of bounds in any array, for those that are not valid."""
    return Tile(emit("where", span.valid.ir, span.index.ir, constant(-1, int64)))


def spelled_out(index: Any, rank: int, subject: str) -> list[Any]:
    """The parts of an index, with `...` and missing trailing parts as `:`."""
    parts = list(index) if isinstance(index, tuple) else [index]
    dots = [at for at, part in enumerate(parts) if part is ...]
    if len(dots) > 1:
        raise fail(Code.INDEX, "an index can hold only one `...`")
    given = sum(part is not None and part is not ... for part in parts)
    if given > rank:
        raise fail(
            Code.INDEX, f"too many indices: {subject} has {rank} {'axis' if rank == 1 else 'axes'}, found {given}"
        )
    at = dots[0] if dots else len(parts)
    return [*parts[:at], *[slice(None)] * (rank - given), *parts[at + 1 :]]


def _refuse_negative(number: object) -> None:
    if isinstance(number, int) and number < 0:
        message = f"the index {number} is negative, and positions in an array do not count from its end"
        raise fail(Code.INDEX, message, f"write `x.shape[axis] - {-number}`")


def _position(part: Any) -> Value:
    if isinstance(part, Span):
        return part.ir
    for number in part if isinstance(part, list | tuple) else [part]:
        if not isinstance(number, Symbol) and getattr(number, "ndim", 0) == 0 and hasattr(number, "__index__"):
            _refuse_negative(operator.index(number))
    tile = as_tile(part)
    if not tile.dtype.is_integer:
        help = "pass it as `mask` to `tile.load` or `tile.store`" if tile.dtype == bool_ else None
        raise fail(Code.INDEX, f"an index must be an integer, a span or a slice, found {describe(tile)}", help)
    return tile.ir if tile.shape else converted(tile, int64)


def slice_bound(bound: Any) -> int | None:
    if isinstance(bound, Tile) and not bound.dtype.is_float:
        return int(bound.number("a slice needs constant bounds; for a run-time start, use `tile.span(start, size)`"))
    return None if bound is None else operator.index(bound)


def _sliced(part: slice, size: Tile) -> Value:
    start, stop, step = map(slice_bound, (part.start, part.stop, part.step))
    _refuse_negative(start)
    _refuse_negative(stop)
    if step == 0:
        raise fail(Code.INDEX, "the step of a slice must not be zero")
    help = "`:` needs the size of its axis as a constant; go over this one with `tile.tiles`"
    if step is None or step > 0:
        positions = range(start or 0, int(size.number(help)) if stop is None else stop, step or 1)
    else:
        positions = range(int(size.number(help)) - 1 if start is None else start, -1 if stop is None else stop, step)
    if not positions:
        raise fail(Code.SHAPE, "this slice is empty, and a tile cannot be")
    first = constant(positions.start, int64)
    if positions.step == 1:
        return emit("span", first, size=len(positions))
    offsets = emit("mul", emit("iota", size=len(positions), dtype=int64), constant(positions.step, int64))
    return emit("add", offsets, first)
