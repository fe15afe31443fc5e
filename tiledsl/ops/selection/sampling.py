"""Sampling a token with a temperature, top-k and top-p.

With top-k, the candidates are few and sorted. Without it nothing is sorted: a token is drawn from those above a pivot,
and if the tokens above it already hold `top_p`, it becomes the pivot. That takes about `1 + log(1 / top_p)` draws.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, as_rows, detached, empty, reshape, sliced
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import argument_error, check_array, check_integer, check_number, shape_error
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, primitive
from tiledsl.integrations.seeds import seed_for
from tiledsl.ops.attention.online_softmax import LOG2_E
from tiledsl.ops.rows.tiling import next_power_of_2
from tiledsl.ops.selection.topk import DTYPES, MAX_K, check_count, run_topk


def _settings(given: Any, r: Any) -> tuple[Any, Any, Any]:
    """A row's `top_p` and temperature, and whether they are valid."""
    top_p, temperature = (tile.astype(x[r] if isinstance(x, tile.Array) else x, tile.float32) for x in given)
    return top_p, temperature, (top_p > 0) & (top_p <= 1) & (temperature >= 0) & (temperature < math.inf)


def _weights(logits: Any, top: Any, temperature: Any) -> Any:
    return tile.where(logits == top, 1.0, tile.exp2((logits - top) * (LOG2_E / abs(temperature))))


def _above(pivot: Any, x: tile.Array, r: Any, n: tile.Span, top: Any, temperature: Any) -> Any:
    logits = tile.load(x, (r, n), fill=-math.inf).astype(tile.float32)
    return tile.where(logits > pivot, _weights(logits, top, temperature), 0.0)


def _fraction(seed: tile.Array, r: Any, number: Any, temperature: Any) -> Any:
    return tile.where(temperature == 0, 0.0, tile.random.uniform(seed[0], r << 32 | number))


def _drawn(weights: Any, fraction: Any) -> Any:
    """The position of the last positive weight whose predecessors hold at most `fraction` of the sum."""
    is_reached = (weights > 0) & (weights.cumsum() - weights <= fraction * weights.sum())
    return tile.where(is_reached, tile.arange(weights.size, dtype=tile.int32), 0).max()


@tile.kernel
def sample_sorted(values: Any, indices: Any, seed: Any, settings: Any, out: Any, BK: tile.Const[int]) -> None:
    for r in tile.grid(out.shape[0]):
        top_p, temperature, is_valid = _settings(settings, r)
        top = values[r, 0].astype(tile.float32)
        weights = _weights(
            tile.load(values, (r, tile.span(0, BK)), fill=-math.inf).astype(tile.float32), top, temperature
        )
        weights = tile.where((weights.cumsum() - weights < top_p * weights.sum()) | (top_p == 1), weights, 0.0)
        place = _drawn(weights, _fraction(seed, r, 0, temperature))
        out[r] = tile.where(is_valid & tile.isfinite(top), indices[r, place], -1)


@tile.kernel(warps=16)
def sample_by_rejection(x: tile.Array, seed: Any, settings: Any, out: tile.Array, BN: tile.Const[int] = 16384) -> None:
    R, N = x.shape
    for r in tile.grid(R):
        top_p, temperature, is_valid = _settings(settings, r)
        tops = tile.full(BN, -math.inf, x.dtype)
        for n in tile.tiles(N, BN):
            tops = tile.maximum(tops, tile.load(x, (r, n), fill=-math.inf))
        top = tops.max().astype(tile.float32)
        token, pivot, total, draws = (
            tile.astype(-1, tile.int64),
            tile.astype(-math.inf, tile.float32),
            tile.astype(0, tile.float32),
            tile.astype(0, tile.int64),
        )
        goes_on = is_valid & tile.isfinite(top)
        while goes_on:
            mass, start = tile.astype(0, tile.float32), tile.astype(0, tile.int64)
            for n in tile.tiles(N, BN):  # Reservoir sampling picks a tile in proportion to its mass.
                part = _above(pivot, x, r, n, top, temperature).sum()
                is_taken = (mass == 0) | (temperature > 0) & (
                    _fraction(seed, r, draws, temperature) * (mass + part) < part
                )
                start, mass, draws = tile.where(is_taken, n.start, start), mass + part, draws + 1
            total = tile.maximum(total, mass)
            goes_on = (mass > 0) & (mass >= top_p * total)
            if goes_on:
                token = start + _drawn(
                    _above(pivot, x, r, tile.span(start, BN), top, temperature), _fraction(seed, r, draws, temperature)
                )
                pivot, draws, goes_on = x[r, token].astype(tile.float32), draws + 1, top_p < 1
        out[r] = token


@primitive("out")
def sample_forward(wanted: Wanted, logits: Tensor, seed: Tensor, top_k: int, settings: tuple[Any, ...]) -> Launches:
    (result,) = yield (empty(logits, logits.shape[:-1], tile.int64),)
    logits, out = as_rows(logits), reshape(result, rows := math.prod(result.shape))
    settings = tuple([reshape(x, rows) if hasattr(x, "shape") else x for x in settings])
    if top_k:
        best = empty(logits, (rows, top_k)), empty(logits, (rows, top_k), tile.int64)
        run_topk(*(sliced(x, None) for x in (logits, *best)))
        launch(sample_sorted, *best, seed, settings, out, next_power_of_2(int(top_k)))
    else:
        launch(sample_by_rejection, logits, seed, settings, out)


_sample = Differentiable(sample_forward)


@operation
def sample(
    logits: Tensor, *, temperature: Any = 1.0, top_k: int | None = None, top_p: Any = 1.0, seed: Tensor | None = None
) -> Tensor:
    """An int64 position along the last axis, drawn from `softmax(logits / temperature)` after top-k and then top-p.

    `top_k` is at most 4096. Top-p keeps the fewest of the likeliest tokens that hold `top_p`; without `top_k`, it also
    keeps all that tie with the last. A temperature of 0 gives the first greatest. `temperature` and `top_p` may be
    arrays, with an element for each row. A row gives -1 if those are out of range, or its greatest logit is not finite.
    """
    check_array("logits", logits, DTYPES, min_ndim=1)
    if not (length := logits.shape[-1]):
        raise shape_error(f"`logits` must have an element to choose, found shape {tuple(logits.shape)}")
    count = 0 if top_k is None else min(check_integer("top_k", top_k), length)
    if top_k is not None and not (1 <= count <= MAX_K or count == length):
        raise argument_error(f"`top_k` must be None, or from 1 to {MAX_K}, found {top_k}")
    count = 0 if count > MAX_K else check_count("top_k", count, length)
    settings = []
    for name, value, bounds in (
        ("top_p", top_p, "above 0 and at most 1"),
        ("temperature", temperature, "finite and at least 0"),
    ):
        if hasattr(value, "shape") and not isinstance(value, np.generic):
            check_array(name, value := detached(value), DTYPES, logits.shape[:-1], beside=logits)
        elif not (0 < (value := check_number(name, value)) <= 1 or (name == "temperature" and 0 <= value < math.inf)):
            raise argument_error(f"`{name}` must be {bounds}, found {value}")
        settings.append(value)
    return _sample(detached(logits), seed_for(seed, logits), count, tuple(settings))
