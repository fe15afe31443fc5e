"""Storing a huge intermediate for a chunk of rows at a time. The caller loops over the kernels that make and use it.

logits[m, n] = ...                   for start in range(0, M, 1024):
dw[n, k] = dot over m of ...    =>       logits[m, n] = ...            m < rows
                                         dw[n, k] += dot over m of ...
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tiledsl.fusion.algebra.factors import stripped
from tiledsl.fusion.graph.nodes import (
    Expr,
    Tensor,
    apply,
    axis,
    cast,
    const,
    given,
    node,
    reads,
    ref,
    rewritten,
    substitute,
    tensor,
    upstream,
    walk,
    where,
    widened,
)
from tiledsl.fusion.graph.reductions import CUT, SUMS, Result, stored_dtype
from tiledsl.fusion.graph.rewriting import Notes
from tiledsl.fusion.planning.setting import Layout, Rows, Setting
from tiledsl.ir.dtypes import int64

HUGE = 2**28
"""In elements."""
_CHUNKS, _LEAST_ROWS = 8, 1024
_MOST_WIDE_SUMS = 2**26
"""A larger result sums its chunks in its own dtype, as float32 would undo the saving of memory."""
START = node("symbol", (), int64, "start")


class Chunk(NamedTuple):
    size: Expr
    rows: Expr
    roots: list[Tensor]
    views: dict[Tensor, tuple[Tensor, int]]
    """The array that each is a slice of, and along which dimension."""
    totals: dict[Tensor, Tensor]
    """For what reads and what writes an accumulator, its array."""
    finished: list[Tensor]
    """The tensors of the whole graph that are in memory after the loop."""
    layouts: dict[Tensor, Layout]


def _marked(tensors: Sequence[Tensor], seed: Tensor, along: Expr) -> dict[Tensor, Expr] | None:
    """That axis in every tensor that shares it, unless one has it twice."""
    edges = [
        ((each, index), (x.attr, own))
        for each in tensors
        for x in walk(each.body)
        if x.op == "ref" and x.attr in tensors
        for index, own in zip(x.args, x.attr.axes, strict=True)
        if index.op == "axis"
    ]
    found, count = {(seed, along)}, 0
    while count < (count := len(found)):
        found.update(end for edge in edges if not found.isdisjoint(edge) for end in edge)
    return dict(found) if len(dict(found)) == len(found) else None


def _body(tensors: Sequence[Tensor], marks: Mapping[Tensor, Expr], setting: Setting) -> dict[Tensor, Expr] | None:
    """The tensors of the loop, if only sums along the axis leave it, and nothing in it waits for one."""
    body, late = dict[Tensor, Expr](), set[Tensor]()
    for each in tensors:
        sources, own = reads(each.body), marks.get(each)
        is_inside = any(x in body and x not in late for x in sources)
        if own and (is_inside or setting.extent(*each.axes) >= HUGE):
            is_total = own in each.over
            if (
                not late.isdisjoint(sources)
                or each.kind in ("cumsum", "scatter")
                or (is_total and each.kind not in SUMS)
            ):
                return None
            refs = [x for x in walk(each.body) if x.op == "ref" and x.attr in body]
            if any(x.args[x.attr.axes.index(body[x.attr])] is not own for x in refs):
                return None
            body[each] = own
            late.update([each] * is_total)
        elif is_inside:
            return None
        elif not late.isdisjoint(sources):
            late.add(each)
    return body


def _dimension(source: Tensor, along: Expr) -> int | None:
    """Of its array, if the axis is all of one."""
    at = source.axes.index(along)
    if not isinstance(source.attr, Result):
        return at
    owners = [dim for dim, count in enumerate(source.attr.factors) for _ in range(count)]
    return owners[at] if owners.count(owners[at]) == 1 else None


class _Chunking:
    def __init__(self, body: dict[Tensor, Expr], step: int, setting: Setting, notes: Notes) -> None:
        self._body, self._setting, self._notes, self._new = body, setting, notes, dict[Tensor, Tensor]()
        size = next(iter(body.values())).size
        self.chunk = Chunk(size, node("symbol", (), int64, Rows(step)), [], {}, {}, [], {})
        for old, along in body.items():
            row = axis(self.chunk.rows)
            axes, over = ([row if x is along else x for x in part] for part in (old.axes, old.over))
            self._new[old] = tensor(old.kind, axes, over, self._in_chunk(old.body, along, row), old.dtype, old.attr)
            notes.places[self._new[old]] = notes.places.get(old)

    def _in_chunk(self, root: Expr, along: Expr, row: Expr) -> Expr:
        def rule(x: Expr) -> Expr | None:
            if x.op != "ref" or along not in x.args:
                return None
            at = x.args.index(along)
            source = self._new.get(x.attr) or self._view(x.attr, at)
            return ref(source, (*x.args[:at], row, *x.args[at + 1 :])) if source else None

        return substitute(rewritten(root, rule), {along: apply("slice", row, START)})

    def _view(self, source: Tensor, at: int) -> Tensor | None:
        if isinstance(source.attr, Result) or stored_dtype(source) != source.dtype:
            return None
        shape = [self.chunk.rows if dim == at else size for dim, size in enumerate(source.shape)]
        self._sliced(view := given(shape, source.dtype, ("rows", source)), source, at, at)
        return view

    def _sliced(self, view: Tensor, source: Tensor, at: int, dim: int) -> None:
        unit, joins, *_ = self._setting.layout_of(source)
        before = max((n for n in range(at) if source.shape[n].number != 1), default=None)
        self.chunk.layouts[view] = Layout(unit, tuple(x and n != before for n, x in enumerate(joins)))
        self.chunk.views[view] = source, dim

    def store(self, result: Tensor) -> bool:
        if (dim := _dimension(result, along := self._body[result])) is not None:
            self._sliced(self._new[result], result, result.axes.index(along), dim)
            self.chunk.roots.append(self._new[result])
            self.chunk.finished.append(result)
        return dim is not None

    def accumulate(self, total: Tensor, readers: Sequence[Tensor]) -> None:
        """Into its one reader, if that is a large result which only scales it."""
        target, term = total, ref(self._new[total], total.axes)
        if (
            len(readers) == 1
            and isinstance(readers[0].attr, Result)
            and self._setting.extent(*total.axes) > _MOST_WIDE_SUMS
        ):
            value = readers[0].body.args[0] if readers[0].body.op == "cast" else readers[0].body
            rest, _ = stripped(value, lambda x: self._body.keys().isdisjoint(upstream(reads(x))))
            if rest.op == "ref" and rest.attr is total and readers[0].dtype.name != "float16":
                target, term = readers[0], substitute(value, {rest: ref(self._new[total], rest.args)})
        if target is total:  # Its readers must find it unrounded.
            target = tensor("map", total.axes, (), ref(total, total.axes), total.dtype, CUT)
            self._notes.places[target] = self._notes.places.get(total)
        # Equal definitions are one tensor, so its body tells it from other accumulators of its shape.
        number = const(len(self.chunk.totals) + 1, target.dtype)
        before = tensor("input", target.axes, (), number, target.dtype, target.attr)
        earlier = where(apply("eq", START, 0), 0, widened(ref(before, target.axes)))
        root = tensor("map", target.axes, (), cast(earlier + term, target.dtype), target.dtype, target.attr)
        self.chunk.totals.update({before: target, root: target})
        self.chunk.roots.append(root)
        self.chunk.finished.append(target)


def chunked(
    roots: Sequence[Tensor], inputs: Collection[Tensor], huge: Tensor, setting: Setting, notes: Notes
) -> Chunk | None:
    tensors = [x for x in upstream(roots, inputs.__contains__) if x not in inputs and x.kind != "input"]
    marks = {along: _marked(tensors, huge, along) for along in huge.axes}
    bodies = {along: body for along, found in marks.items() if found and (body := _body(tensors, found, setting))}
    if not bodies:
        return None
    along = max(bodies, key=lambda each: min(setting.extent(each), _CHUNKS // 2))
    body, extent = bodies[along], setting.extent(along)
    others = sorted((each for each in huge.axes if each is not along), key=setting.extent)
    step = max(extent // _CHUNKS, _LEAST_ROWS // setting.extent(*others[:-1]), 1)
    if step >= extent:
        return None
    chunking = _Chunking(body, step, setting, notes)
    for each, own in body.items():
        if own in each.over and each not in roots:
            chunking.accumulate(each, [x for x in tensors if each in reads(x.body)])
        elif each in roots and (own in each.over or not chunking.store(each)):
            return None
    notes.note(huge, f"it is too large to store, so the kernels that use it take {step} rows at a time")
    return chunking.chunk
