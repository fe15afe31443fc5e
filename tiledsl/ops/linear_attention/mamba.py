"""Mamba-2's state space duality (SSD): linear attention whose gate is `dt * A`, with `C` as queries and `B` as keys."""

from __future__ import annotations

import math
from typing import Annotated, Any

import tiledsl as tile
from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import Tensor, empty, reshape, swapaxes
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import check_array, check_choice
from tiledsl.integrations.launching import launch_formula
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, primitive
from tiledsl.ops.attention.heads import DTYPES, check_head_dim, check_shared_heads
from tiledsl.ops.linear_attention.core import linear_attention


def softplus(x: Any) -> Any:
    return tile.maximum(x, 0) + tile.log1p(tile.exp(-abs(x)))


def _steps(dt: Any, bias: Any, is_soft: bool) -> tuple[Any, Any]:
    """With their slopes."""
    raw = dt.astype(tile.float32) + (0 if bias is None else bias.astype(tile.float32))
    return (softplus(raw), tile.sigmoid(raw)) if is_soft else (raw, 1.0)


@tile.formula
def mamba_gates(dt: Tensor, A: Tensor, bias: Tensor, is_soft: bool) -> tuple[Tensor, Tensor]:
    step, _ = _steps(dt, bias, is_soft)
    return step * A.astype(tile.float32), step


@tile.formula
def mamba_gates_bwd(
    dt: Tensor, A: Tensor, bias: Tensor, is_soft: bool, dg: Tensor, dbeta: Tensor
) -> tuple[Tensor, ...]:
    step, slope = _steps(dt, bias, is_soft)
    d_raw = (dg * A.astype(tile.float32) + dbeta) * slope
    d_bias = () if bias is None else (d_raw.sum(axis=0).astype(bias.dtype),)
    return d_raw.astype(dt.dtype), (dg * step).sum(axis=0).astype(A.dtype), *d_bias


def _by_token(*arrays: Tensor) -> list[Tensor]:
    return [reshape(x, math.prod(x.shape[:2]), x.shape[2]) for x in arrays]


@primitive("g", "beta")
def mamba_gates_forward(wanted: Wanted, dt: Tensor, A: Tensor, bias: Tensor, is_soft: bool) -> Launches:
    results = yield empty(dt, dtype=tile.float32), empty(dt, dtype=tile.float32)
    launch_formula(mamba_gates, _by_token(*results), *_by_token(dt), A, bias, is_soft)


@primitive("ddt", "dA", "dbias")
def mamba_gates_backward(
    wanted: Wanted, dg: Tensor, dbeta: Tensor, dt: Tensor, A: Tensor, bias: Tensor, is_soft: bool
) -> Launches:
    ddt, *sums = yield empty(dt), empty(A), None if bias is None else empty(bias)
    results = [*_by_token(ddt), *(x for x in sums if x is not None)]
    launch_formula(mamba_gates_bwd, results, *_by_token(dt), A, bias, is_soft, *_by_token(dg, dbeta))


_gates = Differentiable(
    mamba_gates_forward,
    mamba_gates_backward,
    splits=lambda: [dict.fromkeys(("dt", "g", "beta"), 0), {"dt": 2, "g": 2, "beta": 2, "A": 0, "bias": 0}],
)


@operation
def mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
) -> Annotated[Tensor, tuple[Tensor, Tensor]]:
    """Mamba-2's scan, with the arrays of `mamba_chunk_scan_combined`. After `dt` has had its bias and softplus:

        S = exp(dt * A) * S + dt * outer(x, B);    output = S @ C + D * x

    `x` is (batch, tokens, heads, head dim), `dt` is (batch, tokens, heads), and `B` and `C` are (batch, tokens, groups,
    state dim). `A`, `D` and `dt_bias` have an element for each head. A state is (batch, heads, head dim, state dim).
    """
    x, B, C = autocast.lowered(x, B, C)
    dtype = check_array("x", x, DTYPES, ("batch", "tokens", "heads", "head_dim"))
    batch, tokens, heads, head_dim = x.shape
    check_array("dt", dt, DTYPES, (batch, tokens, heads), beside=x)
    check_array("A", A, DTYPES, (heads,), beside=x)
    check_array("B", B, dtype, (batch, tokens, "groups", "state_dim"), beside=x)
    check_array("C", C, dtype, B.shape, beside=x)
    check_shared_heads("x", heads, "B", B.shape[2])
    check_head_dim("`x`", x)
    check_head_dim("`B`", B)
    for name, given in {"D": D, "dt_bias": dt_bias}.items():
        if given is not None:
            check_array(name, given, DTYPES, (heads,), beside=x)
    if initial_states is not None:
        check_array("initial_states", initial_states, DTYPES, (batch, heads, head_dim, B.shape[3]), beside=x)
    check_choice("dt_softplus", dt_softplus, (False, True))
    check_choice("return_final_states", return_final_states, (False, True))
    initial = None if initial_states is None else swapaxes(initial_states)
    gates = _gates(dt, A, dt_bias, dt_softplus)
    results = linear_attention(C, B, x, *gates, D, initial, 1.0, False, return_final_states)
    return (results[0], swapaxes(results[1])) if return_final_states else results
