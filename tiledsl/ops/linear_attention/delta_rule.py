"""The gated delta rule, with a gate for each head or, as in Kimi Delta Attention (KDA), for each channel."""

from __future__ import annotations

from typing import Any

from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import Tensor
from tiledsl.integrations.checks import check_array, check_choice
from tiledsl.integrations.operation import operation
from tiledsl.ops.attention.heads import DTYPES, check_heads, check_scale, check_shared_heads
from tiledsl.ops.linear_attention.core import linear_attention


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, scale: Any, initial: Tensor, keep_state: bool,
    by_channel: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    query, key, value = autocast.lowered(query, key, value)
    dtype = check_array("query", query, DTYPES, ("batch", "tokens", "heads", "head_dim"))
    batch, tokens, shared, head_dim = query.shape
    check_array("key", key, dtype, query.shape, beside=query)
    check_array("value", value, dtype, (batch, tokens, "heads", "head_dim"), beside=query)
    check_shared_heads("value", heads := value.shape[2], "query", shared)
    check_array("g", g, DTYPES, (batch, tokens, heads, *(head_dim,) * by_channel), beside=query)
    check_array("beta", beta, DTYPES, (batch, tokens, heads), beside=query)
    check_heads(heads, heads, query, value)
    if initial is not None:
        check_array("initial_state", initial, DTYPES, (batch, heads, head_dim, value.shape[3]), beside=query)
    check_choice("output_final_state", keep_state, (False, True))
    results = linear_attention(query, key, value, g, beta, None, initial, check_scale(scale, query), True, keep_state)
    return results if keep_state else (results, None)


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
    state is (batch, heads, key head dim, value head dim). `query` and `key` may have fewer heads. It is stable if keys
    have norms of at most 1, `g` is at most 0 and `beta` is from 0 to 2.
    """
    return _delta_rule(query, key, value, g, beta, scale, initial_state, output_final_state, False)


@operation
def kda(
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
    """Kimi Delta Attention: `gated_delta_rule` with a `g` of (batch, tokens, heads, key head dim)."""
    return _delta_rule(query, key, value, g, beta, scale, initial_state, output_final_state, True)
