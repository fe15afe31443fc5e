"""Explicit schedules: warp specialization by roles, pipelines, shared-memory buffers, and async copies and dots."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tiledsl.diagnostics import Code
from tiledsl.frontend.arrays import Array, Ref, slice_bound, spelled_out
from tiledsl.frontend.context import Scope, constant, current, effect, emit, fail
from tiledsl.frontend.operands import (
    as_axis,
    as_dtype,
    as_index,
    as_int,
    as_ints,
    as_shape,
    as_tile,
    assigned,
    describe,
    fitted,
)
from tiledsl.frontend.ranges import Span
from tiledsl.frontend.tiles import ShapedSymbol, Symbol, Tile
from tiledsl.ir.dtypes import int64
from tiledsl.ir.nodes import Traversal, Value
from tiledsl.ir.types import Field


class Buffer(ShapedSymbol):
    """Shared or tensor memory. `buffer[...]` reads it, slices and spans give a view, and assignment writes."""

    __slots__ = ()
    AS_TILE = "read the buffer with `[...]`"

    @property
    def T(self) -> Buffer:
        return Buffer(emit("transpose", self.ir, axes=tuple(reversed(range(self.ndim)))))

    def __getitem__(self, index: Any) -> Any:
        return Tile(emit("read", self.ir)) if index is ... else self._box(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        box = self._box(index)
        effect("write", box.ir, fitted(assigned(value, self.dtype, "the value"), box.shape, "the value"))

    def rescale(self, factor: Any) -> None:
        """Multiply the rows of an accumulator in tensor memory by a column of factors, unless they are 1."""
        column = fitted(assigned(factor, self.dtype, "the factor"), (*self.shape[:1], 1), "the factor")
        effect("rescale", self.ir, column)

    def _box(self, index: Any) -> Buffer:
        box = [_extent(*pair) for pair in zip(spelled_out(index, self.ndim, "the buffer"), self.shape, strict=True)]
        starts, shape = tuple(start.offset for start, _ in box), tuple(size for _, size in box)
        part = {start.part for start, _ in box if start.part}
        if len(part) > 1:
            raise fail(Code.INDEX, "a box of a buffer moves with one run-time number", "take a box of a box")
        if not part and shape == self.shape and not any(starts):
            return self
        steps = tuple(start.step for start, _ in box) if part else ()
        return Buffer(emit("view", self.ir, *part, starts=starts, shape=shape, steps=steps))


class _Position(NamedTuple):
    """`offset + part * step`"""

    offset: int
    part: Value | None = None
    step: int = 0


def _position(value: Value) -> _Position:
    if current().at_launch(value):
        return _Position(int(current().specialize(value)))
    if op := value.made_by("add", "sub", "mul"):
        x, y = map(_position, op.operands)
        if op.name == "mul" and not (x.part and y.part):
            moving, factor = (x, y.offset) if x.part else (y, x.offset)
            return _Position(moving.offset * factor, moving.part, moving.step * factor)
        if op.name != "mul" and (x.part is y.part or not (x.part and y.part)):
            sign = 1 if op.name == "add" else -1
            if x.step + sign * y.step >= 0:
                return _Position(x.offset + sign * y.offset, x.part or y.part, x.step + sign * y.step)
    return _Position(0, value, 1)


def _extent(index: Any, whole: int) -> tuple[_Position, int]:
    """Where one index of a buffer starts, and its size."""
    if isinstance(index, Span) and index.is_whole:
        return _position(index.start.ir), index.size
    if not (isinstance(index, slice) and slice_bound(index.step) in (None, 1)):
        raise fail(Code.INDEX, "a buffer is indexed by `...`, by slices without a step, and by spans without a stop")
    bounds = (0 if index.start is None else index.start, whole if index.stop is None else index.stop)
    start, stop = (_position(as_index(bound, "a bound of a slice")) for bound in bounds)
    if not (start.part or stop.part):
        positions = range(whole)[start.offset : stop.offset]
        return _Position(positions.start), len(positions)
    if start.part is not stop.part or start.step != stop.step:
        raise fail(Code.INDEX, "a slice of a buffer must have a constant size", "use `tile.span(start, size)`")
    return start, stop.offset - start.offset


class Slot(Symbol):
    """One stage of a pipeline. Each field is an attribute."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Buffer:
        if name.startswith("_") or name == "AS_TILE":
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, name: str) -> Buffer:
        return Buffer(emit("field", self.ir, name=name))


class Pipeline(Symbol):
    """A ring of slots. Producers `acquire` and `commit` them, and consumers `wait` and `release`."""

    __slots__ = ()

    def acquire(self) -> Slot:
        return Slot(emit("acquire", self.ir))

    def commit(self) -> None:
        effect("commit", self.ir)

    def wait(self) -> Slot:
        return Slot(emit("wait", self.ir))

    def release(self) -> None:
        effect("release", self.ir)

    def skip(self, count: Any) -> None:
        """Skip slots that another replica reads."""
        effect("skip", self.ir, as_index(count, "the count"))


class Future(ShapedSymbol):
    """The result of an asynchronous dot that may still be running."""

    __slots__ = ()
    AS_TILE = "wait for the future with `.result()`"

    def result(self) -> Tile:
        return Tile(emit("await", self.ir))

    def retire(self) -> None:
        """Wait only until the dot has finished reading its operands."""
        effect("retire", self.ir)


class Token(Symbol):
    """The handle of an asynchronous copy that may still be running."""

    __slots__ = ()

    def result(self) -> None:
        effect("await", self.ir)


def _check_top_level(what: str) -> None:
    if current().scope.kind != "kernel":
        raise fail(Code.STRUCTURE, f"{what} belongs at the top of the kernel, outside any role, loop or branch")


def pipeline(depth: Any, /, **fields: tuple[Any, ...]) -> Pipeline:
    """A ring of `depth` slots in shared memory, each with a buffer for every `name=(shape, dtype)`.

    A field given as `(shape, dtype, "tensor")` is in Blackwell's tensor memory.
    """
    _check_top_level("a pipeline")
    declared = []
    for name, field in fields.items():
        if not (isinstance(field, tuple | list) and len(field) in (2, 3) and all(type(x) is str for x in field[2:])):
            raise fail(
                Code.OPERANDS,
                f"the field `{name}` must be given as `(shape, dtype)`",
                'or as `(shape, dtype, "tensor")`',
            )
        declared.append(Field(name, as_dtype(field[1]), as_shape(field[0]), None, *field[2:]))
    # A placeholder, until `cleanup.name_pipelines` names it after the variable that holds it.
    name = f"pipeline{sum(op.name == 'pipeline' for op in current().scope.block.ops)}"
    return Pipeline(emit("pipeline", name=name, depth=as_int(depth, "the depth"), fields=tuple(declared)))


@contextmanager
def role(name: str, warps: int = 4, registers: int = 0, replicas: int = 1) -> Iterator[Tile]:
    """Warp specialization: `replicas` groups of `warps` warps run the `with` block. `as` gives the replica's number."""
    _check_top_level("a role")
    trace = current()
    if not (isinstance(name, str) and name.isidentifier()):
        raise fail(Code.OPERANDS, f"the name of a role must be an identifier, found {describe(name)}")
    for op in trace.scope.block.ops:
        if op.name == "grid":
            raise fail(Code.STRUCTURE, "in a kernel that has roles, each grid belongs inside a role")
        if op.name == "role" and op.attrs["name"] == name:
            raise fail(Code.STRUCTURE, f"there is already a role named `{name}`")
    counts = {"warps": warps, "registers": registers, "replicas": replicas}
    attrs = {key: as_int(count, f"`{key}`") for key, count in counts.items()}
    with trace.inside(Scope("role")) as block:
        yield Tile(emit("replica") if attrs["replicas"] > 1 else constant(0, int64))
    trace.op("role", [], {"name": name, **attrs}, [block])


def take_turn(among: str = "replicas") -> None:
    """Wait for the role's turn, as in a ping-pong schedule. One replica has it at a time, and replica 0 is first.

    The "warpgroups" of a role without replicas can take turns too, if all that one does in its turn is wait for slots,
    issue dots and compute on its own elements.
    """
    effect("take_turn", among=among)


def pass_turn(among: str = "replicas") -> None:
    """Pass the turn to the next replica or warpgroup. The last passes it to the first."""
    effect("pass_turn", among=among)


def traversal(
    order: Any = (),
    band: Any = 1,
    reverse: Any = (),
    resident: Any = 0,
    cluster: Any = 1,
    dynamic: Any = False,
    pair: Any = False,
) -> None:
    """Set an explicit schedule's tile scheduler, which assigns grid iterations to blocks.

    By default the last axis moves fastest.
    """
    _check_top_level("a traversal")
    if current().traversal:
        raise fail(Code.STRUCTURE, "the kernel already has a traversal")
    chosen = Traversal(
        as_ints(order, "`order`"),
        as_int(band, "`band`"),
        as_ints(reverse, "`reverse`"),
        as_int(resident, "`resident`"),
        as_int(cluster, "`cluster`"),
        bool(dynamic),
        pair=bool(pair),
    )
    current().traversal = chosen, current().locator.here()


def shared(shape: Any, dtype: Any) -> Buffer:
    """A buffer in shared memory that belongs to the enclosing role."""
    return Buffer(emit("shared", dtype=as_dtype(dtype), shape=as_shape(shape)))


def copy_async(*places: Any, add: bool = False, multicast: bool = False) -> Token:
    """Start an asynchronous copy from a source to a target. One is a buffer; the other is `x.at[...]`, or `x, index`.

    With `add`, a copy to global memory adds atomically. With `multicast`, the blocks of a cluster, which must all copy
    the same memory, share the work of a copy into a slot.
    """
    parts = list(places)
    for at, part in enumerate(parts[:-1]):
        if isinstance(part, Array):
            parts[at : at + 2] = [part.at[parts[at + 1]]]
            break
    if len(parts) != 2 or not all(isinstance(part, Buffer | Ref) for part in parts):
        help = "name global memory with `x.at[...]`, since `x[...]` loads it"
        raise fail(Code.OPERANDS, "`copy_async` copies between a buffer and a part of an array", help)
    if isinstance(parts[1], Ref):
        parts[1].check_writable()
    return Token(emit("copy_async", parts[0].ir, parts[1].ir, add=bool(add), multicast=bool(multicast)))


def dot_async(a: Any, b: Any, acc: Any = None, precision: str | None = None) -> Future:
    """Start `acc + a @ b`. `b` is a buffer, `a` a buffer or a tile, and `acc` a tile or an earlier dot's future."""
    given = (a, b) if acc is None else (a, b, acc)
    operands = [thing.ir if isinstance(thing, Buffer | Future) else as_tile(thing).ir for thing in given]
    return Future(emit("dot_async", *operands, precision=precision or "full"))


def dot_into(
    a: Any,
    b: Any,
    acc: Any,
    accumulate: Any = True,
    precision: str | None = None,
    *,
    a_scales: Any = None,
    b_scales: Any = None,
) -> None:
    """Start `a @ b` into `acc`, a slot's buffer in tensor memory, which it overwrites unless `accumulate`.

    The operands and any blocked scales are slots' buffers. A `commit` or `release` of these slots follows the dot.
    """
    buffers = [a, b, acc, *(each for each in (a_scales, b_scales) if each is not None)]
    for each in (each for each in buffers if not isinstance(each, Buffer)):
        raise fail(Code.OPERANDS, f"`dot_into` takes buffers, found {describe(each)}")
    operands = [each.ir for each in buffers]
    effect("dot_into", *operands[:3], as_tile(accumulate).ir, *operands[3:], precision=precision or "full")


def cluster_reduce(x: Any, kind: str = "add", parts: Any = 1, axis: Any = 0) -> Tile:
    """Reduce the tiles of the cluster's blocks elementwise, through DSMEM, by "add", "mul", "minimum" or "maximum".

    With as many `parts` as blocks, each gets only its own part along `axis`. Every block must call it equally often.
    """
    whole = as_tile(x)
    row = whole if whole.shape else whole.reshape(1)
    combined = emit("cluster_reduce", row.ir, kind=kind, parts=as_int(parts, "`parts`"), axis=as_axis(axis, row.ndim))
    return Tile(combined if whole.shape else emit("reshape", combined, shape=()))


def ready(value: Any = None) -> Any:
    """A completed future that holds `value` or, without one, a completed token."""
    return Token(emit("ready")) if value is None else Future(emit("ready", as_tile(value).ir))
