"""Mask elimination. Only loads and stores without a mask can be pipelined or go through TMA.

The part of a mask that bounds a span becomes the span's stop. An operand of a dot in a loop loses the rest too: masked
rows of a gather are sent outside the array, where they read as zero, and any other mask is applied after the load.

    load(x[span(i, 64)], mask=i + arange(64) < n)    =>    load(x[span(i, 64, stop=n)])
    dot(load(x[rows, k], mask=valid[:, None]), w)    =>    dot(load(x[where(valid, rows, -1), k]), w)
    dot(load(x[m, k], mask=keep), w)                 =>    dot(where(keep, load(x[m, k]), 0), w)
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tiledsl.ir import dtypes
from tiledsl.ir.nodes import KernelIR, Op, Value, root_array
from tiledsl.passes.analysis.references import Index, Reference
from tiledsl.passes.canonical.canonicalize import clean_up
from tiledsl.passes.canonical.raise_contiguous import varying_dims
from tiledsl.passes.rewrite import Rewriter

_MASK = {"load": 1, "store": 2}
"""The position of the mask among the operands."""


def eliminate_masks(kernel: KernelIR) -> KernelIR:
    return clean_up(_EliminateMasks(kernel).run()) if any(map(_is_masked, kernel.body.walk())) else kernel


def _is_masked(op: Op) -> bool:
    return op.name in _MASK and op.operands[_MASK[op.name]].is_tile and bool(op.operands[0].made_by("at"))


class _Term(NamedTuple):
    flags: Value
    dims: list[int]
    """The dimensions of the access along which the flags vary."""


def mask_terms(mask: Value, line: list[int] | None = None) -> Iterator[_Term]:
    """The terms whose `and` is the mask. Where `mask` is a single row or column, `line` is its dimension."""
    dims = varying_dims(mask) and (line or varying_dims(mask))
    if op := mask.made_by("and", "broadcast"):
        for operand in op.operands:
            yield from mask_terms(operand, line)
    elif (op := mask.made_by("reshape", "transpose")) and len(dims) == len(varying_dims(op.operands[0])) == 1:
        yield from mask_terms(op.operands[0], dims)
    elif mask.constant is not True:
        yield _Term(mask, dims)


class _EliminateMasks(Rewriter):
    def visit(self, op: Op) -> None:
        if not _is_masked(op):
            self.copy(op)
            return
        reference, is_operand, place = Reference.of(op.operands[0]), self._can_pipeline(op), _MASK[op.name]
        terms, indices = list(mask_terms(op.operands[place])), []
        for index in reference.indices:
            if index.span:
                indices.append(self._bounded_span(index, terms))
            else:
                indices.append(self._masked_index(index, terms) if is_operand and index.dims else self.get(index.value))
        ref = self.builder.emit("at", self.get(reference.array), *indices)
        mask = self._all(terms, range(len(ref.shape)))
        if is_operand:
            tile = self.builder.emit("where", mask, self.builder.emit("load", ref), self.get(op.operands[2]))
            self.substitute(op.result, tile)
        else:
            self.copy(op, [ref, *(mask if n == place else self.get(op.operands[n]) for n in (1, 2))])

    def _all(self, terms: list[_Term], dims: range | tuple[int, ...]) -> Value:
        """The `and` of the terms, with an axis for each of `dims`."""
        mask = self.builder.constant(True, dtypes.bool_)
        for term in terms:
            flags, sizes = self.get(term.flags), (size for size in term.flags.shape if size > 1)
            shape = tuple(next(sizes) if dim in term.dims else 1 for dim in dims)
            flags = self.builder.emit("reshape", flags, shape=shape) if flags.is_tile else flags
            mask = self.builder.emit("and", mask, flags)
        return mask

    def _bounded_span(self, index: Index, terms: list[_Term]) -> Value:
        """The span with the bounds that `terms` put on it as its stop. Those terms are removed from the list."""
        assert index.span
        stops = [self.get(index.stop)] if index.stop else []
        for term in [term for term in terms if tuple(term.dims) == index.dims]:
            if not (op := term.flags.made_by("lt", "ge")) or not self._is_position(op.operands[0], index):
                continue
            bound = op.operands[1]
            if op.name == "lt" and bound.is_scalar and bound.dtype.kind == "int":
                stops += [self.builder.emit("cast", self.get(bound), dtype=dtypes.int64)] * (bound is not index.stop)
                terms.remove(term)
            elif op.name == "ge" and bound.constant == 0:
                terms.remove(term)
        stop = [functools.reduce(functools.partial(self.builder.emit, "minimum"), stops)] if stops else []
        return self.builder.emit("span", self.get(index.start), *stop, **index.span.attrs)

    def _is_position(self, value: Value, index: Index) -> bool:
        form, start = self.ranges.affine(value), self.ranges.affine(index.start)
        return bool(form and list(form.steps.values()) == [1] and replace(form, steps={}) == start)

    def _masked_index(self, index: Index, terms: list[_Term]) -> Value:
        """The index tile, but -1 where a term along its dimensions is false. Those terms are removed from the list."""
        if not (own := [term for term in terms if set(term.dims) <= set(index.dims)]):
            return self.get(index.value)
        terms[:] = [term for term in terms if term not in own]
        positions = self.builder.emit("cast", self.get(index.value), dtype=dtypes.int64)
        return self.builder.emit("where", self._all(own, index.dims), positions, self.builder.constant(-1))

    def _can_pipeline(self, op: Op) -> bool:
        if op.name != "load" or not (loop := self.uses.loop_of(op)) or loop.name != "for":
            return False
        is_plain = repr(op.operands[2].constant) in ("0", "0.0") and root_array(op.operands[0]) not in self.written
        return is_plain and self._is_dot_operand(op.result)

    def _is_dot_operand(self, tile: Value) -> bool:
        users = self.uses.users[tile]
        is_direct = any(user.name == "dot" and tile in user.operands[:2] for user in users)
        return is_direct or any(user.name == "transpose" and self._is_dot_operand(user.result) for user in users)
