"""Linear attention with a gated delta rule: its checks, and the arrays that its kernels share."""

from __future__ import annotations

import tiledsl as tile
from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import (
    Tensor,
    dtype_of,
    empty,
)
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import HALVES, check_array, check_choice
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, primitive
from tiledsl.ops.attention.delta_rule import CHUNK, delta_rule_chunk_scan, delta_rule_chunk_solve, delta_rule_recurrent
from tiledsl.ops.attention.heads import DTYPES, check_heads, check_scale, no_backward


@primitive("out", "final")
def delta_rule_forward(
    wanted: Wanted,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,
    initial: Tensor,
    keep_state: bool,
) -> Launches:
    batch, tokens, heads, head_dim = q.shape
    out, final = yield empty(v), empty(q, (batch, heads, head_dim, v.shape[3]), tile.float32) if keep_state else None
    each = batch, heads, tile.cdiv(tokens, CHUNK), CHUNK
    chunks = empty(q, each, tile.float32), empty(q, (*each, CHUNK)), empty(q, (*each, CHUNK))
    fragile = empty(q, each, tile.float32)
    launch(delta_rule_chunk_solve, q, k, g, beta, scale, *chunks, fragile)
    width = 64 if dtype_of(q) in HALVES else 16
    launch(delta_rule_chunk_scan, q, k, v, scale, *chunks, fragile, initial, out, final, BV=width)
    launch(delta_rule_recurrent, q, k, v, g, beta, scale, fragile, initial, out, final)


_BY_TOKEN = "q", "k", "v", "g", "beta", "out"
_delta_rule = Differentiable(
    delta_rule_forward,
    splits=lambda: [
        dict.fromkeys((*_BY_TOKEN, "initial", "final"), 0),
        dict.fromkeys(_BY_TOKEN, 2) | {"initial": 1, "final": 1},
    ],
    refusal=no_backward("gated_delta_rule"),
)


@operation
def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The outputs, and the float32 final state or None, of this recurrence for each head:

        S = exp(g) * S;    S += outer(key, beta * (value - key @ S));    output = scale * query @ S

    `query`, `key` and `value` are (batch, tokens, heads, head dim), `g` and `beta` are (batch, tokens, heads), and a
    state is (batch, heads, key head dim, value head dim). It is stable if keys have norms of at most 1, `g` is at most
    0 and `beta` is from 0 to 2. There is no backward pass.
    """
    query, key, value = autocast.lowered(query, key, value)
    dtype = check_array("query", query, DTYPES, ("batch", "tokens", "heads", "head_dim"))
    batch, tokens, heads, head_dim = query.shape
    check_array("key", key, dtype, query.shape, beside=query)
    check_array("value", value, dtype, (batch, tokens, heads, "head_dim"), beside=query)
    check_array("g", g, DTYPES, (batch, tokens, heads), beside=query)
    check_array("beta", beta, DTYPES, (batch, tokens, heads), beside=query)
    check_heads(heads, heads, query, value)
    if initial_state is not None:
        check_array("initial_state", initial_state, DTYPES, (batch, heads, head_dim, value.shape[3]), beside=query)
    check_choice("output_final_state", output_final_state, (False, True))
    out, final = _delta_rule(query, key, value, g, beta, check_scale(scale, query), initial_state, output_final_state)
    return out, final
