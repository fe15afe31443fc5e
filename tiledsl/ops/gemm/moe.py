"""A mixture-of-experts layer: routing, a sort by expert, two grouped GEMMs, and each token's weighted sum."""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import Tensor, as_rows, detached, dtype_of, empty, reshape, swapaxes
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import HALVES, INDICES, check_array, check_choice, check_integer, shape_error
from tiledsl.integrations.hardware import has_wgmma
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, leading, primitive
from tiledsl.ops.gemm.activations import NAMES, activate
from tiledsl.ops.gemm.alignment import for_tma, padded
from tiledsl.ops.gemm.dispatch import empty_gradient
from tiledsl.ops.gemm.expert_sort import MAX_EXPERTS, Sorted, empty_sorted, sort_by_expert
from tiledsl.ops.gemm.grouped_gemm import (
    empty_table,
    grouped_gemm,
    grouped_gemm_tile_table,
    run_grouped_gemm,
    run_grouped_wgrad,
    tile_height,
)

_DTYPES = (*HALVES, tile.float32)
_MAX_TOP_K = 64


def _softmax(x: Any) -> Any:
    weights = tile.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


@tile.kernel
def moe_route(logits: Any, weights: Any, ids: Any, renormalize: tile.Const[bool], BT: tile.Const[int] = 4) -> None:
    for t in tile.grid(tile.tiles(logits.shape[0], BT)):
        scores = logits[t, :]
        best, ids[t, :] = (found := tile.topk(scores, int(ids.shape[1])))[0].astype(tile.float32), found[1]
        chosen = tile.exp(best - best[:, :1])
        weights[t, :] = chosen / tile.sum(chosen if renormalize else tile.exp(scores - best[:, :1]), 1, keepdims=True)


@tile.kernel
def moe_route_bwd(
    logits: Any, weights: Any, ids: Any, dweights: Any, dlogits: Any, renormalize: tile.Const[bool],
    BT: tile.Const[int] = 4,
) -> None:  # fmt: skip
    for t in tile.grid(tile.tiles(logits.shape[0], BT)):
        own, experts = weights[t, :], tile.arange(int(logits.shape[1]))
        total = tile.sum(terms := own * dweights[t, :], axis=1, keepdims=True)
        terms = terms - own * total if renormalize else terms
        spread = tile.where(ids[t, :][:, :, None] == experts, terms[:, :, None], 0.0).sum(axis=1)
        dlogits[t, :] = spread if renormalize else spread - _softmax(logits[t, :].astype(tile.float32)) * total


@tile.kernel
def moe_gated_gemm(
    x: tile.Array, w1: tile.Array, table: tile.Array, tokens: tile.Array, preacts: Any, out: tile.Array,
    activation: tile.Const[str], BM: tile.Const[int], BN: tile.Const[int] = tile.auto, BK: tile.Const[int] = tile.auto,
) -> None:  # fmt: skip
    """`w1` is (experts, 2, N, K), and `preacts`, if given, is (rows, 2, N)."""
    E, _, N, K = w1.shape
    assert x.shape[1] == K and out.shape[1] == N and table.shape[1] == 3
    for t, n in tile.grid(table.shape[0], tile.tiles(N, BN)):
        expert, start, stop = table[t, 0], table[t, 1], table[t, 2]
        if start < stop:
            m = tile.span(start, BM, stop)
            source, gates, values = tile.load(tokens, m, fill=-1), tile.zeros((BM, BN)), tile.zeros((BM, BN))
            for k in tile.tiles(K if expert < E else 0, BK):
                rows = x[source, k]
                gates += rows @ w1[expert, 0, n, k].T
                values += rows @ w1[expert, 1, n, k].T
            if preacts is not None:
                preacts[m, 0, n], preacts[m, 1, n] = gates, values
            out[m, n] = activate(activation, gates, out.dtype)[0] * values


@tile.kernel
def moe_combine(
    rows: tile.Array, places: tile.Array, ids: Any, weights: Any, E: int, out: tile.Array, BN: tile.Const[int] = 1024
) -> None:
    """`places` and the like are (tokens, top k). An id below -1, or past the last expert, gives NaN."""
    for t, n in tile.grid(out.shape[0], tile.tiles(out.shape[1], BN)):
        total = tile.zeros(BN)
        for j in tile.unroll(range(int(places.shape[1]))):
            is_known = (ids[t, j] >= -1) & (ids[t, j] < E)
            assert is_known, "each of `topk_ids` must be an expert, or -1"
            weight = 1.0 if weights is None else tile.where(ids[t, j] < 0, 0, weights[t, j].astype(tile.float32))
            total += rows[places[t, j], n] * tile.where(is_known, weight, math.nan).astype(tile.float32)
        out[t, n] = total


@tile.kernel
def moe_activation_bwd(
    preacts: Any, places: Any, weights: Any, hidden: Any, dpreacts: Any, dweights: Any, activation: tile.Const[str],
    BN: tile.Const[int] = 1024,
) -> None:  # fmt: skip
    """`hidden` comes as the activations' gradient before the weights, and leaves as the weighted activations."""
    for t, j in tile.grid(*places.shape):
        row, weight, total = places[t, j], weights[t, j].astype(tile.float32), tile.zeros(BN)
        for n in tile.tiles(hidden.shape[1], BN):
            gate, slope = activate(activation, preacts[row, 0, n].astype(tile.float32), hidden.dtype)
            value, incoming = preacts[row, 1, n].astype(tile.float32), hidden[row, n].astype(tile.float32)
            dpreacts[row, 0, n], dpreacts[row, 1, n] = incoming * weight * value * slope, incoming * weight * gate
            hidden[row, n], total = gate * value * weight, total + gate * value * incoming
        dweights[t, j] = total.sum()


@primitive("weights", "ids")
def moe_route_forward(wanted: Wanted, logits: Tensor, top_k: int, renormalize: bool) -> Launches:
    results = yield tuple([empty(logits, (*logits.shape[:-1], top_k), dtype) for dtype in (tile.float32, tile.int32)])
    launch(moe_route, as_rows(logits), *map(as_rows, results), renormalize)


@primitive("dlogits")
def moe_route_backward(
    wanted: Wanted, dweights: Tensor, dids: Tensor, logits: Tensor, weights: Tensor, ids: Tensor, renormalize: bool
) -> Launches:
    launch(moe_route_bwd, *map(as_rows, (logits, weights, ids, dweights, *(yield (empty(logits),)))), renormalize)


@primitive("out", "preacts", *Sorted._fields)
def moe_forward(
    wanted: Wanted, x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str
) -> Launches:
    (experts, width, inner), rows = w2.shape, math.prod(ids.shape)
    out, preacts, *lists = yield (
        empty(x),
        empty(x, (rows, 2, inner)) if any(wanted) else None,
        *empty_sorted(x, rows, experts),
    )
    sort_by_expert(reshape(ids, rows), ids.shape[-1], order := Sorted(*lists))
    height, hidden, results = tile_height(x, rows, experts), padded(x, (rows, inner)), padded(x, (rows, width))
    launch(
        grouped_gemm_tile_table,
        order.offs,
        rows,
        table := empty_table(order.offs, rows, height),
        None,
        None,
        results,
        height,
    )
    # The cost model cannot tell how many of the table's tiles are empty, and would make them too narrow.
    tiles = (128, 64) if height >= 64 and dtype_of(x) in HALVES and has_wgmma(x) else ()
    halves = reshape(for_tma(w1, rows // experts), experts, 2, inner, width)
    launch(
        moe_gated_gemm,
        for_tma(as_rows(x), inner),
        halves,
        table,
        order.tokens,
        preacts,
        hidden,
        activation,
        height,
        *tiles,
    )
    launch(grouped_gemm, hidden, swapaxes(for_tma(w2, rows // experts)), table, None, None, results, False, height)
    ids = as_rows(ids)
    launch(moe_combine, results, reshape(order.places, *ids.shape), ids, as_rows(weights), experts, as_rows(out))


@primitive("dx", "dw1", "dw2", "dweights")
def moe_backward(
    wanted: Wanted, dout: Tensor, x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, preacts: Tensor,
    offs: Tensor, places: Tensor, tokens: Tensor, activation: str,
) -> Launches:  # fmt: skip
    dx, dw1, dw2, dweights = yield (
        empty(x) if wanted[0] else None,
        *(empty_gradient(w) if want else None for w, want in zip((w1, w2), wanted[1:], strict=False)),
        empty(weights),
    )
    (experts, width, inner), rows, ids, dout = w2.shape, places.shape[0], as_rows(ids), as_rows(dout)
    hidden, dpreacts, places = padded(x, (rows, inner)), empty(preacts), reshape(places, *ids.shape)
    run_grouped_gemm(dout, w2, offs, tokens, None, hidden)
    launch(moe_activation_bwd, preacts, places, as_rows(weights), hidden, dpreacts, as_rows(dweights), activation)
    run_grouped_wgrad(dout, hidden, offs, tokens, None, dw2)
    run_grouped_wgrad(dpreacts := as_rows(dpreacts, 2), as_rows(x), offs, None, tokens, dw1)
    if dx is not None:
        run_grouped_gemm(dpreacts, w1, offs, None, None, terms := padded(x, (rows, width)))
        launch(moe_combine, terms, places, ids, None, experts, as_rows(dx))


_route = Differentiable(
    moe_route_forward, moe_route_backward, splits=lambda rank: leading(rank - 1, "logits", "weights", "ids")
)
_experts = Differentiable(moe_forward, moe_backward)


def _check_experts(input: Tensor, w1: Tensor, w2: Tensor, activation: str) -> None:
    dtype = check_array("input", input, _DTYPES, min_ndim=1)
    check_array("w1", w1, dtype, ("experts", "2 * intermediate", input.shape[-1]), beside=input)
    if not 1 <= w1.shape[0] <= MAX_EXPERTS or w1.shape[1] % 2:
        message = (
            f"`w1` must have 1 to {MAX_EXPERTS} experts with an even number of rows, found shape {tuple(w1.shape)}"
        )
        raise shape_error(message)
    check_array("w2", w2, dtype, (w1.shape[0], input.shape[-1], w1.shape[1] // 2), beside=input)
    check_choice("activation", activation, NAMES)


@operation
def moe_experts(
    input: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor, *, activation: str = "silu"
) -> Tensor:
    """For each token, the sum of the gated MLPs that `topk_ids` names, times `topk_weights`. An id of -1 adds nothing.

    As in vLLM, `w1` is (experts, 2 * intermediate, hidden), with the gate's rows first, and `w2` is (experts, hidden,
    intermediate). There may be 1024 experts, and 64 for a token. Any other id makes its token NaN.
    """
    input, w1, w2 = autocast.lowered(input, w1, w2)
    _check_experts(input, w1, w2, activation)
    check_array("topk_weights", topk_weights, _DTYPES, (*input.shape[:-1], "top_k"), beside=input)
    check_array("topk_ids", topk_ids, INDICES, topk_weights.shape, beside=input)
    if not 1 <= topk_ids.shape[-1] <= _MAX_TOP_K:
        raise shape_error(f"`topk_ids` must have 1 to {_MAX_TOP_K} for a token, found {topk_ids.shape[-1]}")
    return _experts(input, w1, w2, topk_weights, topk_ids, activation)


@operation
def moe(
    input: Tensor, w1: Tensor, w2: Tensor, router_logits: Tensor, top_k: int, *, renormalize: bool = True,
    activation: str = "silu",
) -> Tensor:  # fmt: skip
    """`moe_experts` with the `top_k` greatest of `softmax(router_logits)`, which `renormalize` scales to sum to 1."""
    input, w1, w2 = autocast.lowered(input, w1, w2)
    _check_experts(input, w1, w2, activation)
    check_array("router_logits", router_logits, _DTYPES, (*input.shape[:-1], w1.shape[0]), beside=input)
    if not 1 <= (top_k := check_integer("top_k", top_k)) <= min(w1.shape[0], _MAX_TOP_K):
        raise shape_error(f"`top_k` must be from 1 to {min(w1.shape[0], _MAX_TOP_K)}, found {top_k}")
    check_choice("renormalize", renormalize, (False, True))
    weights, ids = _route(router_logits, top_k, renormalize)
    return _experts(input, w1, w2, weights, detached(ids), activation)
