"""Spans, the ranges that run-time loops go over, and the grid."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tiledsl.diagnostics import Code
from tiledsl.frontend.context import constant, current, emit, fail
from tiledsl.frontend.operands import as_index, as_int, describe
from tiledsl.frontend.tiles import Tile
from tiledsl.integers import cdiv
from tiledsl.ir.dtypes import bool_, int64
from tiledsl.ir.nodes import Value


def _plus(a: Value, b: Value) -> Value:
    return b if a.constant == 0 else a if b.constant == 0 else emit("add", a, b)


def _minus(a: Value, b: Value) -> Value:
    return a if b.constant == 0 else emit("sub", a, b)


def _times(a: Value, b: Value) -> Value:
    return a if b.constant == 1 else emit("mul", a, b)


def _steps(distance: Value, step: Value, rounding: str = "cdiv") -> Value:
    if rounding == "cdiv" and distance.constant is not None and step.constant:
        return _integer(cdiv(int(distance.constant), int(step.constant)))
    return distance if step.constant == 1 else emit(rounding, distance, step)


def _integer(number: int) -> Value:
    return constant(number, int64)


@dataclass(frozen=True, eq=False, repr=False)
class Span:
    """`size` consecutive positions from `start`, of which those from `stop` on are not valid."""

    start: Tile
    size: int
    limit: Tile
    """The stop of the whole range. It is the same for all of its spans, so it can bound a TMA tensor map."""
    number: Tile

    AS_TILE: ClassVar = "a span's positions are `.index`, and the first is `.start`"

    def _end(self) -> Value:
        return _plus(self.start.ir, _integer(self.size))

    @property
    def is_whole(self) -> bool:
        made = self.limit.ir.made_by("add")
        return bool(made and made.operands[0] is self.start.ir and made.operands[1].constant == self.size)

    @property
    def stop(self) -> Tile:
        return self.limit if self.is_whole else Tile(emit("minimum", self._end(), self.limit.ir))

    @property
    def index(self) -> Tile:
        return Tile(emit("add", emit("iota", size=self.size, dtype=int64), self.start.ir))

    @property
    def valid(self) -> Tile:
        if self.is_whole:
            return Tile(emit("broadcast", constant(True, bool_), shape=(self.size,)))
        return Tile(emit("lt", self.index.ir, self.limit.ir))

    @property
    def ir(self) -> Value:
        stop = [] if self.is_whole else [self.limit.ir]
        return emit("span", self.start.ir, *stop, size=self.size)

    def __len__(self) -> int:
        return self.size

    def __repr__(self) -> str:
        return f"<span of {self.size}>"


def _size(size: object) -> int:
    if isinstance(size, Tile) and size.dtype.is_integer:
        size = size.number("a span's size is a constant; a stop may vary, as in `tile.span(start, 128, stop)`")
    if (number := as_int(size, "the size of a span")) < 1:
        raise fail(Code.SHAPE, f"the size of a span must be positive, found {number}")
    return number


def span(start: Any, size: Any, stop: Any = None) -> Span:
    """`size` positions from `start`. Those from `stop` on read as zero and are never written."""
    first, count = as_index(start, "the start of a span"), _size(size)
    limit = emit("add", first, _integer(count)) if stop is None else as_index(stop, "the stop of a span")
    return Span(Tile(first), count, Tile(limit), Tile(_integer(0)))


class Progression:
    """What a run-time `for` goes over: an index from `start` toward `stop` by `step`, and an item for each index."""

    bounds: tuple[Value, Value, Value]

    def item(self, index: Tile) -> Any:
        raise NotImplementedError

    def count(self) -> Value:
        """The number of items, or less than 0 where there are none."""
        start, stop, step = self.bounds
        return _steps(_minus(stop, start), step)

    def known_count(self) -> int | None:
        count = current().known(self.count())
        return None if count is None else max(int(count), 0)

    def _index(self, ordinal: Value) -> Value:
        start, _, step = self.bounds
        return _plus(start, _times(ordinal, step))

    def nth(self, ordinal: Tile) -> Any:
        return self.item(Tile(self._index(ordinal.ir)))

    def ordinal(self, index: Tile) -> Tile:
        start, _, step = self.bounds
        return Tile(_steps(_minus(index.ir, start), step, "floordiv"))

    def unrolled(self) -> Iterator[Any]:
        """Every item. The kernel is specialized on the bounds, which become constants."""
        help = "only a `for` statement loops at run time; in a helper, that needs `@tile.function`"
        numbers = range(*(int(current().specialize(bound, help)) for bound in self.bounds))
        return (self.item(Tile(_integer(index))) for index in numbers)

    def __iter__(self) -> Iterator[Any]:
        if self.known_count() is None:
            message = "this range makes a run-time loop, so only a `for` statement of a kernel can go over it"
            raise fail(Code.NOT_CONSTANT, message, "decorate a helper with `@tile.function`, or use `tile.unroll`")
        return self.unrolled()

    def __len__(self) -> int:
        return max(int(current().specialize(self.count())), 0)

    def __reversed__(self) -> Progression:
        start, _, step = self.bounds
        last = self._index(emit("sub", self.count(), _integer(1)))
        back = _integer(-int(step.constant)) if step.constant is not None else emit("neg", step)
        return Derived((last, emit("sub", start, step), back), self.item)


class Derived(Progression):
    def __init__(self, bounds: tuple[Value, Value, Value], item: Callable[[Tile], Any]) -> None:
        self.bounds, self._item = bounds, item

    def item(self, index: Tile) -> Any:
        return self._item(index)

    def __iter__(self) -> Iterator[Any]:
        return self.unrolled()


class Range(Derived):
    """`range` with bounds that need not be constants."""

    def __init__(self, start: Any, stop: Any, step: Any) -> None:
        self.start, self.stop, self.step = start, stop, step
        first, last, stride = (as_index(bound, "a bound of `range`") for bound in (start, stop, step))
        if stride.constant == 0:
            raise fail(Code.OPERANDS, "the step of `range` must not be zero")
        super().__init__((first, last, stride), lambda index: index)

    def unrolled(self) -> Iterator[int]:
        help = "only a `for` statement loops at run time"
        return iter(range(*(int(current().specialize(bound, help)) for bound in self.bounds)))


class Tiles(Progression):
    def __init__(self, start: Value, stop: Value, size: int, step: Value) -> None:
        self.bounds, self._size = (start, stop, step), size

    def item(self, index: Tile) -> Span:
        return Span(index, self._size, Tile(self.bounds[1]), self.ordinal(index))

    def nth(self, ordinal: Tile) -> Span:
        return Span(Tile(self._index(ordinal.ir)), self._size, Tile(self.bounds[1]), ordinal)


def tiles(*bounds: Any, size: Any = None, step: Any = None) -> Tiles:
    """`tiles(stop, size)` or `tiles(start, stop, size)`: spans that start `step` apart, which defaults to `size`."""
    given = bounds if size is None else (*bounds, size)
    if len(given) not in (2, 3):
        raise fail(Code.OPERANDS, f"`tile.tiles` takes (stop, size) or (start, stop, size), found {len(given)} values")
    start, stop, size = given if len(given) == 3 else (0, *given)
    size = _size(size)
    stride = as_index(size if step is None else step, "the step of `tile.tiles`")
    if stride.constant is not None and stride.constant < 1:
        raise fail(Code.OPERANDS, f"the step of `tile.tiles` must be positive, found {step}", "use `reversed(...)`")
    return Tiles(as_index(start, "the start of `tile.tiles`"), as_index(stop, "the stop of `tile.tiles`"), size, stride)


def enumerated(items: Progression, start: Any = 0) -> Progression:
    first = as_index(start, "the start of `enumerate`")
    return Derived(items.bounds, lambda index: (Tile(_plus(first, items.ordinal(index).ir)), items.item(index)))


def zipped(parts: Sequence[Progression]) -> Progression:
    count = parts[0].count()
    for part in parts[1:]:
        count = emit("minimum", count, part.count())
    return Derived((_integer(0), count, _integer(1)), lambda ordinal: tuple(part.nth(ordinal) for part in parts))


def unroll(items: Iterable[Any]) -> Iterator[Any]:
    """Unroll a loop over `items` while tracing, so that each is a constant."""
    return items.unrolled() if isinstance(items, Progression) else (item for item in items)


class Grid:
    def __init__(self, axes: Sequence[Progression]) -> None:
        self._axes = axes
        self.counts = [axis.count() for axis in axes]
        for number, count in enumerate(self.counts):
            if not (current().at_launch(count) or current().within("loop")):  # The verifier checks those in a loop.
                message = f"axis {number} of the grid must be computed from shapes, scalar arguments and constants"
                raise fail(Code.STRUCTURE, message, "cover the largest extent, and `continue` past the real one")

    def item(self, indices: Sequence[Tile]) -> Any:
        items = tuple(axis.nth(index) for axis, index in zip(self._axes, indices, strict=True))
        return items if len(items) > 1 else items[0]

    def check_place(self) -> None:
        trace = current()
        if trace.within("grid"):
            help = "give one grid several axes, or loop inside it with `range` or `tile.tiles`"
            raise fail(Code.STRUCTURE, "a grid cannot be inside another", help)
        if trace.within("role") and (
            trace.scope.kind != "role" or any(op.name == "grid" for op in trace.scope.block.ops)
        ):
            raise fail(Code.STRUCTURE, "a role has one grid, outside any run-time loop or branch")
        if any(op.name == "role" for op in trace.scopes[0].block.ops) and not trace.within("role"):
            raise fail(Code.STRUCTURE, "in a kernel that has roles, each grid belongs inside a role")

    def __iter__(self) -> Iterator[Any]:
        message = "`tile.grid` must be the whole iterable of a `for` statement in a kernel"
        raise fail(Code.STRUCTURE, message, "in a helper, that needs `@tile.function`")


def grid(*axes: Any) -> Grid:
    """The kernel's parallel loop. An axis is a count, or a range from `tile.tiles`."""
    if not axes:
        raise fail(Code.OPERANDS, "the grid needs at least one axis", "write `tile.grid(1)` for a single iteration")
    found: list[Progression] = []
    for axis in axes:
        if isinstance(axis, tuple | list):
            raise fail(Code.OPERANDS, f"an axis of the grid cannot be {describe(axis)}", "unpack it with `*`")
        if isinstance(axis, range):
            axis = Range(axis.start, axis.stop, axis.step)
        elif not isinstance(axis, Progression):
            axis = Range(0, Tile(as_index(axis, "an axis of the grid")), 1)
        found.append(axis)
    return Grid(found)
