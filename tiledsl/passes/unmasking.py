"""Take the masks off loads, since only a load without one can be pipelined.

Any load drops the part of its mask that repeats its bounds. An operand of a dot in a loop loses the rest too: a mask of
gathered rows sends those rows outside the array, where they read as zero, and any other is applied after the load.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from tiledsl.ir import dtypes
from tiledsl.ir.launch import written_arrays
from tiledsl.ir.nodes import Kernel, Op, Value, root_array
from tiledsl.passes.memory import Index, Reference
from tiledsl.passes.rewrite import Rewriter
from tiledsl.passes.uses import Uses


def unmask_loads(kernel: Kernel) -> Kernel:
    return _Unmask(kernel).run() if any(map(_is_masked, kernel.body.walk())) else kernel


def _is_masked(op: Op) -> bool:
    return op.name == "load" and op.operands[1].is_tile and bool(op.operands[0].made_by("at"))


def _terms(mask: Value) -> Iterator[Value]:
    """Scalars, and tiles of the mask's rank, whose `and` it is."""
    if op := mask.made_by("and", "broadcast"):
        for operand in op.operands:
            yield from _terms(operand)
    elif mask.constant is not True:
        yield mask


def _dims(value: Value) -> set[int]:
    return {dim for dim, size in enumerate(value.shape) if size > 1}


def _unshaped(value: Value) -> Value:
    """The line of elements that a row or a column was made from."""
    while (op := value.made_by("reshape")) and len(_dims(op.operands[0])) == 1:
        value = op.operands[0]
    return value


def _is_position(value: Value, index: Index) -> bool:
    if not index.span:
        return value is _unshaped(index.value)
    if shifted := value.made_by("add"):
        return bool(shifted.operands[0].made_by("iota")) and shifted.operands[1] is index.start
    return bool(value.made_by("iota")) and value.dtype.bits >= 32 and index.start.constant == 0


class _Unmask(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.uses, self.written = Uses(kernel), written_arrays(kernel)

    def visit(self, op: Op) -> None:
        if not _is_masked(op):
            self.copy(op)
            return
        (ref, mask, fill), reference = op.operands, Reference.of(op.operands[0])
        terms = list(_terms(mask))
        needed = [term for term in terms if not self._repeats_a_bound(term, reference)]
        if needed and self._is_pipeable(op):
            self._load_then_mask(op, reference, needed)
        else:
            self.copy(op, [self.get(ref), self._all(needed) if needed != terms else self.get(mask), self.get(fill)])

    def _all(self, terms: list[Value]) -> Value:
        both = functools.partial(self.builder.emit, "and")
        return functools.reduce(both, map(self.get, terms)) if terms else self.builder.constant(True, dtypes.bool_)

    def _repeats_a_bound(self, term: Value, reference: Reference) -> bool:
        dims = _dims(term)
        axes = (axis for axis, index in enumerate(reference.indices) if len(dims) == 1 and dims <= set(index.dims))
        return any(self._holds_within(term, reference, axis) for axis in axes)

    def _holds_within(self, term: Value, reference: Reference, axis: int) -> bool:
        """Whether a line of flags is true wherever the axis has an element to read."""
        if not (op := _unshaped(term).made_by("and", "lt", "ge")):
            return False
        if op.name == "and":
            return all(self._holds_within(operand, reference, axis) for operand in op.operands)
        (position, bound), index, extent = op.operands, reference.indices[axis], reference.type.shape[axis]
        if len(index.dims) != 1 or not _is_position(_unshaped(position), index):
            return False
        if op.name == "ge":
            return bound.constant == 0
        if isinstance(extent, int) and bound.constant == extent:
            return True
        return bound is index.stop or (isinstance(extent, str) and bound is self.kernel.sizes[extent])

    def _is_pipeable(self, load: Op) -> bool:
        (ref, _, fill), loop = load.operands, self.uses.loop_of(load)
        is_plain = repr(fill.constant) in ("0", "0.0") and root_array(ref) not in self.written
        return is_plain and loop is not None and loop.name == "for" and self._is_operand(load.result)

    def _is_operand(self, tile: Value) -> bool:
        users = self.uses.users[tile]
        is_direct = any(user.name == "dot" and tile in user.operands[:2] for user in users)
        return is_direct or any(user.name == "transpose" and self._is_operand(user.result) for user in users)

    def _load_then_mask(self, load: Op, reference: Reference, terms: list[Value]) -> None:
        emit, indices = self.builder.emit, []
        for index in reference.indices:
            value = self.get(index.value)
            if index.value.is_tile and (own := [term for term in terms if _dims(term) <= set(index.dims)]):
                terms, keep = [term for term in terms if term not in own], self._all(own)
                if keep.shape:
                    keep = emit("reshape", keep, shape=tuple(keep.shape[dim] for dim in index.dims))
                value = emit("where", keep, emit("cast", value, dtype=dtypes.int64), self.builder.constant(-1))
            indices.append(value)
        tile = emit("load", emit("at", self.get(reference.array), *indices))
        if terms:
            tile = emit("where", self._all(terms), tile, self.get(load.operands[2]))
        tile.name, self.values[load.result] = load.result.name, tile
