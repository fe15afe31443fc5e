"""Linear attention with a gated delta rule: its checks, and the arrays that its kernels share."""

from __future__ import annotations

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, dtype_of, empty
from tiledsl.integrations.checks import HALVES, check_array, check_choice
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.ops.attention.delta_rule import CHUNK, delta_rule_chunk_scan, delta_rule_chunk_solve, delta_rule_recurrent
from tiledsl.ops.attention.heads import DTYPES, check_heads, check_scale, forward_only


def _forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float, initial: Tensor | None, keep_state: bool
) -> tuple[Tensor, ...]:
    batch, tokens, heads, head_dim = q.shape
    each = batch, heads, tile.cdiv(tokens, CHUNK), CHUNK
    chunks = empty(q, each, tile.float32), empty(q, (*each, CHUNK)), empty(q, (*each, CHUNK))
    out, final = empty(v), empty(q, (batch, heads, head_dim, v.shape[3]), tile.float32) if keep_state else None
    fragile = empty(q, each, tile.float32)
    launch(delta_rule_chunk_solve, q, k, g, beta, scale, *chunks, fragile)
    width = 64 if dtype_of(q) in HALVES else 16
    launch(delta_rule_chunk_scan, q, k, v, scale, *chunks, fragile, initial, out, final, BV=width)
    launch(delta_rule_recurrent, q, k, v, g, beta, scale, fragile, initial, out, final)
    return (out, final) if keep_state else (out,)


_delta_rule = forward_only("gated_delta_rule", _forward)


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
    out, *final = _delta_rule(query, key, value, g, beta, check_scale(scale, query), initial_state, output_final_state)
    return out, final[0] if final else None
