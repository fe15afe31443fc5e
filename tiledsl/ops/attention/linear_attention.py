"""Linear attention with a gated delta rule: its checks, and the arrays that its kernels share."""

from __future__ import annotations

import math

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, dtype_of, empty
from tiledsl.integrations.checks import HALVES, check_array, check_choice
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.ops.attention.delta_rule import CHUNK, carry_state, solve_chunks, step_tokens
from tiledsl.ops.attention.heads import DTYPES, check_heads, check_scale, forward_only


def _forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float, initial: Tensor | None, keep_state: bool
) -> tuple[Tensor, ...]:
    batch, tokens, heads, depth = q.shape
    each = batch, heads, math.ceil(tokens / CHUNK), CHUNK
    chunks = empty(q, each, tile.float32), empty(q, (*each, CHUNK)), empty(q, (*each, CHUNK))
    out, final = empty(v), empty(q, (batch, heads, depth, v.shape[3]), tile.float32) if keep_state else None
    fragile = empty(q, each, tile.float32)
    launch(solve_chunks, q, k, g, beta, scale, *chunks, fragile)
    launch(carry_state, q, k, v, scale, *chunks, fragile, initial, out, final, BV=64 if dtype_of(q) in HALVES else 16)
    launch(step_tokens, q, k, v, g, beta, scale, fragile, initial, out, final)
    return (out, final) if keep_state else (out,)


_recur = forward_only("gated_delta_rule", _forward)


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

    `query`, `key` and `value` are (batch, tokens, heads, depth), `g` and `beta` are (batch, tokens, heads), and a state
    is (batch, heads, key depth, value depth). It is stable if keys have norms of at most 1, `g` is at most 0 and `beta`
    is from 0 to 2. There is no backward pass.
    """
    dtype = check_array("query", query, DTYPES, ("batch", "tokens", "heads", "depth"))
    batch, tokens, heads, depth = query.shape
    check_array("key", key, dtype, query.shape, beside=query)
    check_array("value", value, dtype, (batch, tokens, heads, "depth"), beside=query)
    check_array("g", g, DTYPES, (batch, tokens, heads), beside=query)
    check_array("beta", beta, DTYPES, (batch, tokens, heads), beside=query)
    check_heads(heads, heads, query, value)
    if initial_state is not None:
        check_array("initial_state", initial_state, DTYPES, (batch, heads, depth, value.shape[3]), beside=query)
    check_choice("output_final_state", output_final_state, (False, True))
    out, *final = _recur(query, key, value, g, beta, check_scale(scale, query), initial_state, output_final_state)
    return out, final[0] if final else None
