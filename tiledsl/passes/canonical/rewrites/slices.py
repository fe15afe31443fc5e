"""Push slices up to the loads that they come from. Slicing registers may take a pass through shared memory, and an
operand of a dot that is not a whole load cannot be pipelined.

    cast(load(x[span(i, 10), k]))[2:10, :]    =>    cast(load(x[span(i + 2, 8), k]))
    load(a[span(i, 4), m, k])[1]              =>    load(a[i + 1, m, k])
    store(c[span(i, 2), m, n], stack(x, y))   =>    store(c[i, m, n], x); store(c[i + 1, m, n], y)
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence

from tiledsl.ir.nodes import Op, Value, root_array, splat
from tiledsl.ir.table import is_elementwise
from tiledsl.passes.analysis.references import Reference
from tiledsl.passes.rewrite import Rewriter
from tiledsl.targets import VECTOR_BYTES

Box = tuple[range | int, ...]
"""A part of a tile. As in NumPy, an integer drops its axis."""

_MAX_PARTS, _MAX_DEPTH = 128, 16
_MAX_MATRICES = 32
_LEAST_ROW_BYTES = 2 * VECTOR_BYTES
"""A narrower load would fetch whole sectors for a part of each."""


def push_slice(new: Rewriter, op: Op) -> Value | None:
    source = op.operands[0]
    siblings = new.uses.users[source]
    boxes = [box for each in siblings if each.name == "slice" and (box := _box_of(each))]
    if not source.op or not len(siblings) == len(boxes) <= _MAX_PARTS or _is_vector(source):
        return None
    slicer = Slicer(new, siblings)
    if any(new.uses.block[each] is not new.uses.block[source] for each in siblings) or not slicer.can(source, boxes):
        return None
    return slicer.reshaped(slicer.part(source, boxes[siblings.index(op)]), op.result.shape)


def unstack_store(new: Rewriter, op: Op) -> list[Value] | None:
    """Each matrix of a batched dot is stored by itself, from the layout in which it was computed."""
    ref, value, mask = op.operands
    if not ref.made_by("at") or mask.is_tile or value.shape != ref.shape or len(ref.shape) != 3:
        return None
    boxes: list[Box] = [(number, *map(range, ref.shape[1:])) for number in range(ref.shape[0])]
    slicer, reference = Slicer(new, [op]), Reference.of(ref)
    is_stacked = any(each.made_by("dot") for each in new.uses.sources([value]))
    if (
        len(boxes) > _MAX_MATRICES
        or not is_stacked
        or not _can_narrow(reference, boxes)
        or not slicer.can(value, boxes)
    ):
        return None
    # All parts come first, since a load among them must not follow a store.
    for box, part in [(box, slicer.part(value, box)) for box in boxes]:
        new.builder.location = op.location
        new.builder.op("store", [slicer.narrowed(reference, box), part, new.get(mask)])
    return []


def _box_of(op: Op) -> Box | None:
    starts, shape = op.attrs["starts"], op.result.shape
    if set(op.attrs["steps"]) != {1}:
        return None
    return tuple(
        start if size == 1 and dim < len(shape) - 2 else range(start, start + size)
        for dim, (start, size) in enumerate(zip(starts, shape, strict=True))
    )


def _as_range(cut: range | int) -> range:
    return cut if isinstance(cut, range) else range(cut, cut + 1)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(len(cut) for cut in box if isinstance(cut, range))


def _is_whole(value: Value, box: Box) -> bool:
    return math.prod(shape_of(box)) == math.prod(value.shape)


def _is_vector(value: Value) -> bool:
    return sum(size > 1 for size in value.shape) < 2


def _can_narrow(reference: Reference, boxes: Sequence[Box], overlap: bool = False) -> bool:
    """Parts that `overlap` may start anywhere, since they share their vectors."""
    if reference.gathers or (dim := reference.contiguous_dim) is None:
        return False
    itemsize, cuts = reference.array.dtype.itemsize, [_as_range(box[dim]) for box in boxes]
    return all(
        len(cut) == reference.shape[dim]
        or (
            len(cut) * itemsize >= _LEAST_ROW_BYTES
            and (overlap or math.gcd(cut.start, len(cut)) * itemsize % VECTOR_BYTES == 0)
        )
        for cut in cuts
    )


def _operand_boxes(op: Op, box: Box) -> list[tuple[Value, Box]] | None:
    """What a part of the result needs of each operand, or None if the operation does not let a slice through."""
    shape = op.results[0].shape
    if is_elementwise(op):
        first = [0 if isinstance(cut, int) else range(1) for cut in box]
        return [
            (value, tuple(box[dim] if size == shape[dim] else first[dim] for dim, size in enumerate(value.shape)))
            for value in op.operands
        ]
    if op.name == "reshape" and [n for n in shape if n > 1] == [n for n in op.operands[0].shape if n > 1]:
        cuts = (cut for cut, size in zip(box, shape, strict=True) if size > 1)
        return [(op.operands[0], tuple(next(cuts) if size > 1 else 0 for size in op.operands[0].shape))]
    if op.name == "concatenate":
        axis, start = op.attrs["axis"], 0
        for value in op.operands:
            cut, size = _as_range(box[axis]), value.shape[axis]
            if (cut.start, len(cut)) == (start, size):
                return [(value, (*box[:axis], 0 if isinstance(box[axis], int) else range(size), *box[axis + 1 :]))]
            start += size
    elif len(box) == len(shape_of(box)) == 2 and op.name == "transpose" and op.attrs["axes"] == (1, 0):
        return [(op.operands[0], box[::-1])]
    elif len(box) == len(shape_of(box)) and op.name == "dot":
        k = range(op.operands[0].shape[1])
        return list(zip(op.operands, [(box[0], k), (k, box[1]), box], strict=False))
    return None


class Slicer:
    """Computes parts of a tile from parts of its operands. `users` are the operations that need only those parts.

    `given` holds the parts of tiles that the caller splits itself.
    """

    def __init__(self, new: Rewriter, users: Collection[Op], given: Collection[Value] = ()) -> None:
        self.new, self._users, self._given = new, set(users), given
        self.parts: dict[tuple[Value, Box], Value] = {}

    def can(self, value: Value, boxes: Sequence[Box]) -> bool:
        """Whether the parts need no slice of a matrix in registers, and leave nothing that needs the whole tiles."""
        replaced: set[Value] = set()
        overlap = sum(math.prod(shape_of(box)) for box in boxes) > math.prod(value.shape)
        block = self.new.uses.block.get(value)

        @functools.cache
        def visit(tile: Value, box: Box, depth: int) -> bool:
            if depth and (_is_whole(tile, box) or _is_vector(tile)):
                return True
            replaced.add(tile)
            if tile in self._given:
                return True
            if not (op := tile.op) or op.regions or self.new.uses.block[op] is not block or depth > _MAX_DEPTH:
                return False
            if op.name == "load":
                is_plain = op.operands[0].made_by("at") and not any(each.is_tile for each in op.operands[1:])
                is_constant = root_array(op.operands[0]) not in self.new.written
                return bool(is_plain and is_constant and _can_narrow(Reference.of(op.operands[0]), [box], overlap))
            needs = _operand_boxes(op, box) if op.name == "cast" or not overlap else None
            return needs is not None and all(visit(*each, depth + 1) for each in needs)

        if not all(visit(value, box, 0) for box in boxes):
            return False
        users = (user for tile in replaced for user in self.new.uses.users[tile])
        return all(user in self._users or (user.results and set(user.results) <= replaced) for user in users)

    def part(self, value: Value, box: Box) -> Value:
        if (value, box) not in self.parts:
            self.parts[value, box] = self.reshaped(self._part(value, box), shape_of(box))
        return self.parts[value, box]

    def reshaped(self, value: Value, shape: tuple[int, ...]) -> Value:
        return value if value.shape == shape else self.new.builder.emit("reshape", value, shape=shape)

    def _part(self, value: Value, box: Box) -> Value:
        new, op = self.new, value.op
        if _is_whole(value, box):
            return new.get(value)
        if _is_vector(value):
            cuts = list(map(_as_range, box))
            starts, shape = tuple(cut.start for cut in cuts), tuple(map(len, cuts))
            return new.builder.emit("slice", new.get(value), starts=starts, steps=(1,) * len(box), shape=shape)
        assert op
        if op.name == "load":
            new.builder.location = op.location
            operands = [self.narrowed(Reference.of(op.operands[0]), box), *map(new.get, op.operands[1:])]
        else:
            operands = [self.part(*each) for each in _operand_boxes(op, box) or ()]
            if op.name in ("reshape", "concatenate"):
                return operands[0]
        new.builder.location = op.location
        return new.builder.op(op.name, operands, op.attrs).result

    def narrowed(self, reference: Reference, box: Box) -> Value:
        """A position past its span's stop becomes -1, which lies outside every array."""
        emit, constant, get, indices = self.new.builder.emit, self.new.builder.constant, self.new.get, []
        for index in reference.indices:
            if not index.span or (cut := box[index.dims[0]]) == range(index.span.attrs["size"]):
                indices.append(get(index.value))
                continue
            start = emit("add", get(index.start), constant(_as_range(cut).start, index.start.dtype))
            stops = [get(index.stop)] if index.stop else []
            if isinstance(cut, range):
                indices.append(emit("span", start, *stops, size=len(cut)))
            else:
                indices.append(emit("where", emit("lt", start, *stops), start, constant(-1)) if stops else start)
        return emit("at", get(reference.array), *indices)


def take_constant(new: Rewriter, op: Op) -> Value | None:
    (source, indices), axis = op.operands, op.attrs["axis"]
    size, number = source.shape[axis], splat(indices)
    if number is None or not -size <= number < size:
        return None
    starts = tuple(int(number) % size * (dim == axis) for dim in range(len(source.shape)))
    shape = tuple(1 if dim == axis else each for dim, each in enumerate(source.shape))
    part = new.builder.emit("slice", new.get(source), starts=starts, steps=(1,) * len(shape), shape=shape)
    return new.builder.emit("broadcast", part, shape=op.result.shape)
