"""What a graph means, in NumPy and float64. Nothing is rounded but by an explicit `astype`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import tiledsl as tile
from tiledsl import semantics
from tiledsl.fusion.graph.nodes import ALIASES, RANDOM, Expr, Tensor, upstream, walk
from tiledsl.fusion.graph.reductions import Result, array_shape, stored_dtype
from tiledsl.fusion.graph.scalars import Values, value_of
from tiledsl.ir.dtypes import DType, float64
from tiledsl.ir.table import MATHS

Array = np.ndarray[Any, Any]
Rounding = Callable[[Array, DType], Array]
_INEXACT = ("add", "sub", "mul", "div", "scale", "fma", "pow", "arctan2", *MATHS)


def _wide(dtype: DType) -> DType:
    return float64 if dtype.is_float else dtype


def _as(values: Any, dtype: DType) -> Array:
    return np.asarray(values).astype(semantics.numpy_dtype(_wide(dtype)), copy=False)


@functools.cache
def _generator(name: str) -> Any:
    """The language defines the random numbers."""

    def generate(seeds: Any, counters: Any, out: Any) -> None:
        for n in tile.grid(tile.tiles(out.shape[0], 65536)):
            out[n] = getattr(tile.random, name)(seeds[n], counters[n])

    return tile.kernel(generate)


def _within(shape: Sequence[int], indices: Sequence[Array]) -> tuple[Any, tuple[Array, ...]]:
    inside = [(index >= 0) & (index < size) for index, size in zip(indices, shape, strict=True)]
    safe = tuple(np.where(ok, index, 0) for ok, index in zip(inside, indices, strict=True))
    return functools.reduce(operator.and_, inside, np.asarray(True)), safe


def _element(x: Expr, operands: list[Array], arrays: Mapping[Tensor, Array], values: Values) -> Array:
    if x.op in ("const", "symbol"):
        return _as(value_of(x, values), x.dtype)
    if x.op == "ref":
        inside, safe = _within((source := arrays[x.attr]).shape, operands)
        return _as(np.where(inside, source[safe] if source.size else 0, 0), x.dtype)
    if x.op == "merge":
        return _as(operands[0] * value_of(x.attr[1], values) + operands[1], x.dtype)
    if x.op == "detach":
        return operands[0]
    if x.op in RANDOM:
        seeds, counters = np.broadcast_arrays(*operands)
        _generator(x.op)(seeds.flatten(), counters.flatten(), out := _as(np.empty(seeds.size), x.dtype))
        return out.reshape(seeds.shape)
    dtype = x.dtype if x.op == "cast" and x.dtype.bits < 32 else _wide(x.dtype)
    return _as(semantics.evaluate(ALIASES.get(x.op, x.op), operands, {}, dtype), x.dtype)


def _exact(array: Array, dtype: DType) -> Array:
    return array


def _compute(source: Tensor, arrays: Mapping[Tensor, Array], values: Values, rounded: Rounding) -> Array:
    axes, body = (*source.axes, *source.over), source.body
    sizes, rank = [value_of(each.size, values) for each in axes], len(source.axes)
    done = dict(zip(axes, np.indices(sizes, np.int64, sparse=True), strict=True))
    # The caller's dtype is no part of the meaning.
    is_result = isinstance(source.attr, Result) and body.op == "cast" and body.args[0].dtype.is_float
    parts = body.args if body.op in ("at", "product") or (is_result and body.dtype.is_float) else (body,)
    for x in walk(*parts):
        if x not in done:
            done[x] = _element(x, [done[each] for each in x.args], arrays, values)
            done[x] = rounded(done[x], x.dtype) if x.op in _INEXACT and x.dtype.is_float else done[x]
    if source.kind == "dot":
        operands: list[Any] = []
        for part in parts:
            own = [at for at, each in enumerate(axes) if each in part.axes]
            full = np.broadcast_to(done[part], [size if at in own else 1 for at, size in enumerate(sizes)])
            operands += rounded(full.reshape([sizes[at] for at in own]), source.attr.dtype), own
        return _as(np.einsum(*operands, list(range(rank)), optimize=True), source.dtype)
    if source.kind == "scatter":
        value, *indices = (np.broadcast_to(done[x], [1] * rank + sizes[rank:]).ravel() for x in parts)
        (inside, _), out = _within(sizes[:rank], indices), _as(np.zeros(sizes[:rank]), source.dtype)
        np.add.at(out, tuple(index[inside] for index in indices), value[inside])
        return out
    full = np.broadcast_to(done[parts[0]], sizes)
    if source.kind in ("sum", "cumsum") and source.dtype.is_float:  # Each term is rounded as it is added.
        full = rounded(full, source.dtype)
    if source.kind == "cumsum":
        flipped = (source.attr.at,) * source.attr.is_reversed
        full = np.flip(np.flip(full, flipped).cumsum(source.attr.at), flipped)
    if source.kind in ("map", "cumsum"):
        return _as(full, source.dtype)
    over = tuple(range(rank, len(axes)))
    return _as(getattr(np, source.kind)(full, over if len(over) > 1 else rank), source.dtype)


def evaluate(
    results: Sequence[Tensor], inputs: Mapping[Tensor, Array], values: Values, rounded: Rounding = _exact
) -> list[Array]:
    """`rounded` may change each value that a kernel could round to some dtype."""
    arrays = {source: _as(array, source.dtype) for source, array in inputs.items()}
    with np.errstate(all="ignore"):
        for each in upstream(results, arrays.__contains__):
            if each not in arrays:
                arrays[each] = _compute(each, arrays, values, rounded)
                arrays[each] = rounded(arrays[each], stored_dtype(each)) if each.dtype.is_float else arrays[each]
    return [arrays[each].reshape([value_of(size, values) for size in array_shape(each)]) for each in results]
