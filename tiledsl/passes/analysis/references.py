"""What a reference names in global memory, and what a buffer names in shared memory, found from their definitions."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tiledsl.ir.dtypes import DType
from tiledsl.ir.layouts import SharedLayout
from tiledsl.ir.nodes import KernelIR, Op, Value
from tiledsl.ir.table import is_global_access
from tiledsl.ir.types import ArrayType, RefType, Shape, SlotType, SpanType
from tiledsl.passes.analysis.contiguity import Groups
from tiledsl.passes.analysis.ranges import RangeAnalysis
from tiledsl.targets import VECTOR_BYTES


def array_facts(array: Value) -> ArrayType:
    """An array's type, with what a derived array inherits.

    Here `aligned` speaks of the strides alone where the base may have moved, which is along the unit axis of a window.
    Of a `restride` or `scratch`, it and `mappable` say only that nothing rules them out. The kernel checks as it runs.
    """
    assert isinstance(array.type, ArrayType)
    op = array.op
    if op is None:
        return array.type
    if op.name == "window":
        parent = array_facts(op.operands[0])
        return replace(parent, whole=parent.whole and op.attrs["axis"] != parent.unit_axis)
    if op.name in ("subsample", "im2col"):
        parent, shape = array_facts(op.operands[0]), array.type.shape[:-1]
        is_kept = parent.unit_axis == parent.rank - 1
        return replace(parent, shape=(*shape, parent.shape[-1]), unit_axis=len(shape)) if is_kept else array.type
    if op.name == "stack":
        first, *_ = members = list(map(array_facts, op.operands))
        if first.unit_axis is None or any(each.unit_axis != first.unit_axis for each in members):
            return array.type if op.attrs["chunk"] else ArrayType(first.dtype, (len(members), *first.shape))
        facts = {
            name: all(getattr(each, name) for each in members) for name in ("aligned", "whole", "mappable", "even")
        }
        if chunk := op.attrs["chunk"]:
            is_even = chunk * first.dtype.itemsize % VECTOR_BYTES == 0
            return ArrayType(
                first.dtype, (None, None), 1, aligned=is_even and facts["aligned"], whole=is_even and facts["whole"]
            )
        return ArrayType(first.dtype, (len(members), *first.shape), first.unit_axis + 1, **facts)  # type: ignore[arg-type]
    if op.name == "scratch":
        last = op.operands[-1].constant if op.operands else 1
        whole = last is not None and last * array.dtype.itemsize % VECTOR_BYTES == 0
        unit_axis = len(op.operands) - 1 if op.operands else None
        aligned = whole or last is None or len(op.operands) == 1
        return replace(array.type, unit_axis=unit_axis, aligned=aligned, whole=whole)
    sizes, strides = op.operands[1 : 1 + array.type.rank], op.operands[1 + array.type.rank :]
    if not (units := [axis for axis, stride in enumerate(strides) if _is_one(stride)]):
        return array.type
    unit, vector = units[-1], VECTOR_BYTES // array.dtype.itemsize
    parent, others = array_facts(op.operands[0]), (stride for axis, stride in enumerate(strides) if axis != unit)
    aligned = parent.aligned and all((stride.constant or 0) % vector == 0 for stride in others)
    whole = sizes[unit].constant is not None and (sizes[unit].constant or 0) % vector == 0
    return replace(array.type, unit_axis=unit, aligned=aligned, whole=whole, mappable=aligned and parent.mappable)


def _is_one(stride: Value) -> bool:
    op = stride.made_by("stride")
    return stride.constant == 1 or (op is not None and array_facts(op.operands[0]).unit_axis == op.attrs["axis"])


@dataclass(frozen=True)
class Index:
    """One axis of a reference: a scalar, a span or an integer tile, and the tile's dimensions that it spreads over."""

    value: Value
    dims: tuple[int, ...]

    @property
    def span(self) -> Op | None:
        return self.value.made_by("span")

    @property
    def start(self) -> Value:
        return self.span.operands[0] if self.span else self.value

    @property
    def stop(self) -> Value | None:
        return self.span.operands[1] if self.span and len(self.span.operands) > 1 else None


@dataclass(frozen=True)
class Reference:
    array: Value
    type: ArrayType
    indices: tuple[Index, ...]
    shape: Shape
    run: int = 1
    """So many of a gather's elements at a time are one aligned vector, which is in bounds or not as a whole."""

    @staticmethod
    def of(ref: Value, ranges: RangeAnalysis | None = None) -> Reference:
        """Finding a gather's `run` takes `ranges`."""
        assert ref.op
        array, *values = ref.op.operands
        indices, used = [], 0
        for value in values:
            rank = 1 if isinstance(value.type, SpanType) else len(value.shape)
            indices.append(Index(value, tuple(range(used, used + rank))))
            used += rank if ref.op.name == "at" else 0
        reference = Reference(array, array_facts(array), tuple(indices), ref.shape)
        return replace(reference, run=reference._longest_run(ranges)) if ranges else reference

    def _longest_run(self, ranges: RangeAnalysis) -> int:
        unit, axis, length = self.unit, self.type.unit_axis, self.alignment
        if not unit or axis is None or not unit.value.is_tile:
            return 1
        dim, size = unit.dims[-1], self.type.shape[axis]
        others = [index for index in self.indices if index is not unit and dim in index.dims]
        while length > 1:
            groups = Groups(length, ranges, ranges.sizes.get(size) if isinstance(size, str) else None)
            if (
                self.has_whole_vectors(length, ranges)
                and groups.are_contiguous(unit.value, unit.dims.index(dim))
                and all(groups.are_constant(index.value, index.dims.index(dim)) for index in others)
            ):
                break
            length //= 2
        return length

    @property
    def gathers(self) -> list[Index]:
        return [index for index in self.indices if index.value.is_tile]

    @property
    def unit(self) -> Index | None:
        return None if self.type.unit_axis is None else self.indices[self.type.unit_axis]

    @property
    def contiguous_dim(self) -> int | None:
        """The dimension of the tile along which elements are certainly neighbours in memory."""
        return self.unit.dims[-1] if self.unit and (self.unit.span or self.run > 1) else None

    @property
    def likely_contiguous_dim(self) -> int:
        return self.unit.dims[-1] if self.unit and self.unit.dims else len(self.shape) - 1

    @property
    def alignment(self) -> int:
        """The elements in the widest vector at which every row of the array starts."""
        return VECTOR_BYTES // self.type.dtype.itemsize if self.type.aligned else 1 + self.type.even

    @property
    def vector(self) -> int:
        """The most elements along the contiguous dimension that one access may be able to move."""
        if self.contiguous_dim is None:
            return 1
        size = self.shape[self.contiguous_dim]
        return self.run if self.run > 1 else min(self.alignment, size & -size)

    @property
    def ends_with_row(self) -> bool:
        """Whether nothing of the array lies beyond the tile along its contiguous axis, as with `x[m, :]`."""
        axis, dim = self.type.unit_axis, self.contiguous_dim
        if axis is None or dim is None or self.windowed(axis) or not isinstance(size := self.type.shape[axis], int):
            return False
        return self.indices[axis].start.constant == 0 and self.shape[dim] >= size

    @property
    def unwindowed(self) -> Value:
        array = self.array
        while op := array.made_by("window"):
            array = op.operands[0]
        return array

    @property
    def subsample(self) -> Op | None:
        """The one that the array is, or is an `im2col` of."""
        im2col = self.array.made_by("im2col")
        return (im2col.operands[0] if im2col else self.array).made_by("subsample")

    @property
    def sampled_axes(self) -> list[int]:
        """Those whose positions are not the ones of the array that is sampled."""
        if self.array.made_by("im2col"):
            return [0]
        moves = zip(self.subsample.operands[1:], self.subsample.attrs["steps"], strict=True) if self.subsample else ()
        return [axis for axis, (start, step) in enumerate(moves) if (start.constant, step) != (0, 1)]

    @property
    def restrided(self) -> tuple[list[Value], list[Value]] | None:
        """The sizes and strides, if they are those of a `restride`, which may be sampled."""
        if not (op := (self.subsample.operands[0] if self.subsample else self.unwindowed).made_by("restride")):
            return None
        rank = len(op.operands) // 2
        return op.operands[1 : 1 + rank], op.operands[1 + rank :]

    @property
    def pitches(self) -> list[Value]:
        """What a vector's length must divide for every row to start at one, where no fact of the array says so."""
        if self.restrided:
            strides = self.restrided[1]
            return (
                strides[:-1] if self.subsample else [n for axis, n in enumerate(strides) if axis != self.type.unit_axis]
            )
        scratch = self.unwindowed.made_by("scratch")
        return scratch.operands[-1:] if scratch and self.type.rank > 1 else []

    def has_whole_vectors(self, count: int, ranges: RangeAnalysis) -> bool:
        """Whether aligned runs of `count` elements along the unit axis are certainly each valid or not as a whole."""
        axis = self.type.unit_axis
        assert axis is not None
        size, stop, numbers = self.type.shape[axis], self.indices[axis].stop, self.pitches
        if self.restrided:
            numbers.append(self.restrided[0][-1 if self.subsample else axis])
        elif not (numbers or self.type.whole) and (size if isinstance(size, int) else 1 + self.type.even) % count:
            return False
        return not self.windowed(axis) and all(ranges.divides(count, each) for each in (*numbers, stop) if each)

    def windowed(self, axis: int) -> bool:
        array = self.array
        while op := array.made_by("window"):
            if op.attrs["axis"] == axis:
                return True
            array = op.operands[0]
        return False


def access_target(op: Op) -> Value | None:
    """The global memory that an operation reads or writes."""
    if is_global_access(op) or op.name == "copy_async":
        return next(value for value in op.operands if isinstance(value.type, RefType))
    return None


Storage = Value | tuple[str, str]
"""A `shared` buffer, or a pipeline's name and one of its fields."""


@dataclass(frozen=True)
class View:
    """A buffer as a box within its storage: dimension `i` runs along the storage's `axes[i]`, from `starts` on."""

    storage: Storage
    slot: Value | None
    dtype: DType
    storage_shape: Shape
    axes: tuple[int, ...]
    starts: Shape
    shape: Shape
    parts: tuple[tuple[Value, Shape], ...] = ()
    """Run-time numbers, and what each step of one adds to `starts`."""

    @staticmethod
    def of(buffer: Value) -> View:
        op = buffer.op
        assert op
        if op.name == "transpose":
            parent = View.of(op.operands[0])
            return replace(parent, axes=tuple(parent.axes[axis] for axis in op.attrs["axes"]), shape=buffer.shape)
        if op.name == "view":
            parent = View.of(op.operands[0])
            dims = [parent.axes.index(axis) for axis in range(len(parent.axes))]
            starts = tuple(start + op.attrs["starts"][dim] for start, dim in zip(parent.starts, dims, strict=True))
            parts = tuple((part, tuple(op.attrs["steps"][dim] for dim in dims)) for part in op.operands[1:])
            return replace(parent, starts=starts, shape=buffer.shape, parts=parent.parts + parts)
        slot = op.operands[0] if op.name == "field" else None
        storage: Storage = buffer
        if slot and isinstance(slot.type, SlotType):
            storage = (slot.type.pipeline.name, op.attrs["name"])
        rank = len(buffer.shape)
        return View(storage, slot, buffer.dtype, buffer.shape, tuple(range(rank)), (0,) * rank, buffer.shape)

    def axis_of(self, dim: int, reference: Reference) -> int:
        """The storage's axis for a dimension of a copy's reference, whose leading ones may all be the buffer's rows."""
        rank = len(reference.shape)
        return self.axes[dim if rank == len(self.shape) else dim == rank - 1]

    def extent(self, axis: int) -> int:
        """Its size along one of the storage's axes."""
        return self.shape[self.axes.index(axis)]

    def travel(self, axis: int) -> int:
        """The common divisor of the run-time offsets along one of the storage's axes; 0 if there are none."""
        return math.gcd(*(steps[axis] for _, steps in self.parts))

    def grain(self, axis: int) -> int:
        """A divisor of every place where it may start along one of the storage's axes."""
        return math.gcd(self.starts[axis], self.travel(axis))

    def overlaps(self, other: View) -> bool:
        return self.storage == other.storage and all(
            self.travel(axis)
            or other.travel(axis)
            or (mine < theirs + other.extent(axis) and theirs < mine + self.extent(axis))
            for axis, (mine, theirs) in enumerate(zip(self.starts, other.starts, strict=True))
        )


def shared_layouts(kernel: KernelIR) -> dict[Storage, SharedLayout]:
    """The layouts that are declared."""
    found: dict[Storage, SharedLayout] = {}
    for op in kernel.body.walk():
        if op.name == "shared" and op.attrs["layout"]:
            found[op.result] = op.attrs["layout"]
        elif op.name == "pipeline":
            found.update({(op.attrs["name"], f.name): f.layout for f in op.attrs["fields"] if f.layout})
    return found
