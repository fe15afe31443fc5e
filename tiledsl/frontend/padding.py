"""Masking the writes whose indices come from the padding of a partial span.

`ids[n]` is zero past the stop of `n`, and `out[ids[n]] = ...` would write `out[0]`. So `n.valid` masks the store.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

from tiledsl.frontend.context import current, emit
from tiledsl.frontend.operands import reshaped
from tiledsl.ir.dtypes import int64
from tiledsl.ir.nodes import Op, Value
from tiledsl.ir.table import is_elementwise

Spans = Mapping[int, Sequence[Value]]
"""For some axes of a tile, the spans along which its sources were loaded."""


def unpadded(ref: Value) -> Value | None:
    """The mask of the elements whose position does not come from padding, or None if that is all of them."""
    masks = []
    for index, first in _indices(ref):
        for axis, spans in _spans(index).items() if index.is_tile else ():
            valid = functools.reduce(functools.partial(emit, "or"), map(_valid, spans))
            shape = tuple(size if dim == first + axis else 1 for dim, size in enumerate(ref.shape))
            masks.append(reshaped(valid, shape))
    return functools.reduce(functools.partial(emit, "and"), masks) if masks else None


def _indices(ref: Value) -> Iterator[tuple[Value, int]]:
    """A reference's indices, each with the first axis of the reference that it produces."""
    assert ref.op
    first = 0
    for index in ref.op.operands[1:]:
        yield index, first
        if ref.op.name == "at":
            first += 1 if index.made_by("span") else len(index.shape)


def _valid(span: Value) -> Value:
    assert span.op
    start, stop = span.op.operands
    return emit("lt", emit("add", emit("iota", size=span.op.attrs["size"], dtype=int64), start), stop)


def _spans(tile: Value) -> Spans:
    known, pending = current().padded, [tile]
    while pending:
        op = pending[-1].op
        follows = op and (op.name in ("reshape", "broadcast", "transpose") or is_elementwise(op))
        sources = [value for value in op.operands if value.is_tile] if op and follows else []
        if missing := [source for source in sources if source not in known]:
            pending += missing
        else:
            known[pending.pop()] = _after(op, [known[source] for source in sources]) if op else {}
    return known[tile]


def _after(op: Op, sources: Sequence[Spans]) -> Spans:
    if op.name == "load":
        ref, mask, fill = op.operands
        indices = _indices(ref) if mask.constant and fill.constant == 0 else ()
        spans = ((span, axis) for index, axis in indices if (span := index.made_by("span")))
        return {axis: [span.result] for span, axis in spans if len(span.operands) > 1 and ref.shape[axis] > 1}
    if not any(sources) or (op.name == "where" and not all(sources)):
        return {}
    if op.name == "transpose":
        return {op.attrs["axes"].index(axis): spans for axis, spans in sources[0].items()}
    if op.name == "reshape":
        old, new = ({a: size for a, size in enumerate(v.shape) if size > 1} for v in (op.operands[0], op.result))
        moved = dict(zip(old, new, strict=True)) if [*old.values()] == [*new.values()] else {}
        return {moved[axis]: spans for axis, spans in sources[0].items() if moved}
    axes = sorted({axis for source in sources for axis in source})
    return {axis: [*dict.fromkeys(span for source in sources for span in source.get(axis, ()))] for axis in axes}
