"""xLSTM's mLSTM: linear attention with a column of ones beside the values, which sums the normalizer.

The stabilizer `m` scales both the result and the normalizer, so it is a constant for the output's gradients. The last
states do depend on it.
"""

from __future__ import annotations

import math
from typing import Annotated, Any

import tiledsl as tile
from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import Tensor, detached, empty, sliced, swapaxes
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import argument_error, check_array, check_choice, check_number, shape_error
from tiledsl.integrations.launching import launch, launch_formula
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, primitive
from tiledsl.ops.attention.heads import DTYPES, check_head_dim, check_scale
from tiledsl.ops.gemm.alignment import strided_copy
from tiledsl.ops.linear_attention.core import linear_attention
from tiledsl.ops.linear_attention.mamba import softplus

_EXTRA = 8
"""Columns beside the values, so that rows stay aligned."""
_MAX_VALUES = 1024


@tile.kernel(warps=8)
def mlstm_gates(i: Any, f: Any, m_initial: Any, g: Any, beta: Any, m: Any, BT: tile.Const[int] = 1024) -> None:
    """`m` has one more token, at the front."""
    B, H, T = i.shape
    for b, h in tile.grid(B, H):
        m[b, h, 0] = carried = tile.astype(0.0 if m_initial is None else m_initial[b, h], tile.float32)
        for t in tile.tiles(T, BT):
            inputs, forgets = i[b, h, t].astype(tile.float32), -softplus(-f[b, h, t].astype(tile.float32))
            sums, tops = tile.scan(lambda x, y: (x[0] + y[0], tile.maximum(x[1] + y[0], y[1])), (forgets, inputs), 0)
            m[b, h, tile.span(t.start + 1, BT)] = now = tile.maximum(carried + sums, tops)
            before = tile.where(tile.arange(BT) == 0, carried, tile.roll(now, 1))
            g[b, h, t], beta[b, h, t], carried = forgets + (before - now), tile.exp(inputs - now), now[-1]


@tile.kernel
def mlstm_gates_bwd(
    f: Any, beta: Any, dg: Any, dbeta: Any, d_last: Any, di: Any, df: Any, dm: Any, BT: tile.Const[int] = 1024
) -> None:
    """The last `m` is the input gate of the last token that set it, whose `beta` is 1, plus the later forget gates."""
    B, H, T = f.shape
    for b, h in tile.grid(B, H):
        setters, slope = tile.full(BT, -1, tile.int64), d_last[b, h]
        for t in tile.tiles(T, BT):
            setters = tile.where(beta[b, h, t] == 1, t.index, setters)
        setter = setters.max()
        for t in tile.tiles(T, BT):
            di[b, h, t] = dbeta[b, h, t] * beta[b, h, t] + tile.where(t.index == setter, slope, 0.0)
            d_forgets = dg[b, h, t] + tile.where(t.index > setter, slope, 0.0)
            df[b, h, t] = d_forgets * tile.sigmoid(-f[b, h, t].astype(tile.float32))
        if dm is not None:
            dm[b, h] = dg[b, h, 0] + tile.where(setter < 0, slope, 0.0)


@tile.formula
def mlstm_last_states_bwd(c: Tensor, n: Tensor, dc: Tensor, dn: Tensor, dm: Tensor) -> Tensor:
    """The states are those without a stabilizer, times `exp(-m)`."""
    return dm - (c * dc).sum(axis=(2, 3)) - (n * dn).sum(axis=2)


@tile.kernel
def append_column(x: tile.Array, column: Any, out: tile.Array, BT: tile.Const[int] = 8) -> None:
    """`column` is an array, or a number that fills two columns. Zeros follow it."""
    B, H, T, V = x.shape
    for b, h, t in tile.grid(B, H, tile.tiles(T, BT)):
        extra, count = (column[b, h, t][:, None], 1) if isinstance(column, tile.Array) else (column, 2)
        out[b, h, t, : int(V)] = x[b, h, t, :]
        out[b, h, t, tile.span(V, _EXTRA)] = tile.where(tile.arange(_EXTRA) < count, extra, 0)


@tile.kernel
def mlstm_normalize(sums: Any, m: Any, eps: float, d_out: Any, out: Any, BT: tile.Const[int] = 8) -> None:
    """`out` gets the result, or with `d_out` the gradient of `sums`."""
    (B, H, T, _), V = sums.shape, int(sums.shape[3]) - _EXTRA
    for b, h, t in tile.grid(B, H, tile.tiles(T, BT)):
        values, total = sums[b, h, t, :V].astype(tile.float32), sums[b, h, t, V : V + 1].astype(tile.float32)
        floor = tile.exp(-m[b, h, tile.span(t.start + 1, BT)])[:, None]
        inverse = 1 / (tile.maximum(abs(total), floor) + eps)
        if d_out is None:
            out[b, h, t, :] = values * inverse
        else:
            out[b, h, t, :V] = d_values = (d_out[b, h, t, :] * inverse).astype(out.dtype)
            d_total = (
                tile.sum(d_values.astype(tile.float32) * values, axis=1, keepdims=True) * inverse * -tile.sign(total)
            )
            # The two gradients nearly cancel, so this one follows the other's rounding, and keeps its own remainder.
            d_total, column = tile.where(abs(total) > floor, d_total, 0), tile.arange(_EXTRA)
            high = d_total.astype(out.dtype).astype(tile.float32)
            out[b, h, t, V : V + _EXTRA] = tile.where(column == 0, high, tile.where(column == 1, d_total - high, 0))


@primitive("g", "beta", "m")
def mlstm_gates_forward(wanted: Wanted, i: Tensor, f: Tensor, m_initial: Tensor) -> Launches:
    shapes = i.shape, i.shape, (*i.shape[:2], i.shape[2] + 1)
    launch(mlstm_gates, i, f, m_initial, *(yield tuple([empty(i, shape, tile.float32) for shape in shapes])))


@primitive("di", "df", "dm_initial")
def mlstm_gates_backward(
    wanted: Wanted, dg: Tensor, dbeta: Tensor, dm: Tensor, i: Tensor, f: Tensor, m_initial: Tensor, beta: Tensor
) -> Launches:
    """Only the last `m` can have a gradient."""
    gradients = yield empty(i), empty(f), empty(m_initial) if wanted[2] else None
    launch(mlstm_gates_bwd, f, beta, dg, dbeta, sliced(dm, slice(None), slice(None), -1), *gradients)


@primitive("c", "n", "last")
def mlstm_states_forward(wanted: Wanted, joined: Tensor, m: Tensor) -> Launches:
    shape = (*joined.shape[:3], joined.shape[3] - _EXTRA)
    c, n, last = yield tuple([empty(joined, shape[:rank]) for rank in (4, 3, 2)])
    launch(split_column, joined, c, n)
    launch(strided_copy, m, last)


@primitive("djoined", "dm")
def mlstm_states_backward(wanted: Wanted, dc: Tensor, dn: Tensor, dlast: Tensor, c: Tensor, n: Tensor) -> Launches:
    djoined, dm = yield empty(c, (*c.shape[:3], c.shape[3] + _EXTRA)), empty(dlast)
    launch(append_column, dc, dn, djoined)
    launch_formula(mlstm_last_states_bwd, [dm], c, n, dc, dn, dlast)


@primitive("out")
def append_column_forward(wanted: Wanted, x: Tensor, column: Tensor) -> Launches:
    (out,) = yield (empty(x, (*x.shape[:3], x.shape[3] + _EXTRA)),)
    launch(append_column, x, 1.0 if column is None else column, out)


@tile.kernel
def split_column(joined: tile.Array, x: tile.Array, column: Any, BT: tile.Const[int] = 8) -> None:
    B, H, T, V = x.shape
    for b, h, t in tile.grid(B, H, tile.tiles(T, BT)):
        x[b, h, t, :] = joined[b, h, t, : int(V)]
        if column is not None:
            column[b, h, t] = joined[b, h, t, V]


@primitive("dx", "dcolumn")
def append_column_backward(wanted: Wanted, dout: Tensor) -> Launches:
    shape = (*dout.shape[:3], dout.shape[3] - _EXTRA)
    launch(split_column, dout, *(yield empty(dout, shape), empty(dout, shape[:3]) if wanted[1] else None))


@primitive("out")
def mlstm_normalize_forward(wanted: Wanted, sums: Tensor, m: Tensor, eps: float) -> Launches:
    launch(mlstm_normalize, sums, m, eps, None, *(yield (empty(sums, (*sums.shape[:3], sums.shape[3] - _EXTRA)),)))


@primitive("dsums", "dm")
def mlstm_normalize_backward(wanted: Wanted, dout: Tensor, sums: Tensor, m: Tensor, eps: float) -> Launches:
    dsums, _ = yield empty(sums), None
    launch(mlstm_normalize, sums, m, eps, dout, dsums)


def _by_head(*names: str) -> Any:
    return lambda: [dict.fromkeys(names, axis) for axis in (0, 1)]


_gates = Differentiable(
    mlstm_gates_forward, mlstm_gates_backward, splits=_by_head("i", "f", "m_initial", "g", "beta", "m")
)
_appended = Differentiable(append_column_forward, append_column_backward, splits=_by_head("x", "column", "out"))
_states = Differentiable(mlstm_states_forward, mlstm_states_backward, splits=_by_head("joined", "m", "c", "n", "last"))
_normalized = Differentiable(mlstm_normalize_forward, mlstm_normalize_backward, splits=_by_head("sums", "m", "out"))


@operation
def mlstm(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    i: Tensor,
    f: Tensor,
    *,
    c_initial: Tensor | None = None,
    n_initial: Tensor | None = None,
    m_initial: Tensor | None = None,
    return_last_states: bool = False,
    eps: float = 1e-6,
) -> Annotated[Tensor, tuple[Tensor, Tensor, Tensor, Tensor]]:
    """xLSTM's mLSTM, with the arrays of `mlstm_kernels`. For each token, with `q = query / sqrt(head dim)`:

        M = max(logsigmoid(f) + m, i);    F = sigmoid(f) * exp(m - M);    I = exp(i - M);    m = M
        c = F * c + I * outer(key, value);    n = F * n + I * key;    output = q @ c / (max(abs(q @ n), exp(-m)) + eps)

    `query`, `key` and `value` are (batch, heads, tokens, head dim), and `i` and `f` are (batch, heads, tokens). The
    float32 states `c`, `n` and `m` are (batch, heads, key head dim, value head dim) and its first three and two axes.
    They start as zeros unless all three are given. On request the result is `(output, c, n, m)`.
    """
    query, key, value = autocast.lowered(query, key, value)
    dtype = check_array("query", query, DTYPES, ("batch", "heads", "tokens", "head_dim"))
    batch, heads, tokens, head_dim = query.shape
    check_array("key", key, dtype, query.shape, beside=query)
    check_array("value", value, dtype, (batch, heads, tokens, "head_dim"), beside=query)
    check_array("i", i, DTYPES, (batch, heads, tokens), beside=query)
    check_array("f", f, DTYPES, (batch, heads, tokens), beside=query)
    if not heads:
        raise shape_error("`query` must have at least one head")
    check_head_dim("`query`", query)
    check_head_dim("`value`", value, _MAX_VALUES)
    check_choice("return_last_states", return_last_states, (False, True))
    if not 0 <= (eps := check_number("eps", eps)) < math.inf:
        raise argument_error(f"`eps` must be finite and at least 0, found {eps}")
    states, shape = {"c_initial": c_initial, "n_initial": n_initial, "m_initial": m_initial}, value.shape[3:]
    if is_resumed := any(x is not None for x in states.values()):
        for rank, (name, x) in zip((4, 3, 2), states.items(), strict=True):
            check_array(name, x, tile.float32, (batch, heads, head_dim, *shape)[:rank], beside=query)
    g, beta, m = _gates(i, f, m_initial)
    arrays = (swapaxes(x, 1, 2) for x in (query, key, _appended(value, None), g, beta))
    initial = _appended(c_initial, n_initial) if is_resumed else None
    results = linear_attention(*arrays, None, initial, check_scale(None, query), False, return_last_states)
    out = _normalized(swapaxes(results[0] if return_last_states else results, 1, 2), detached(m), eps)
    return (out, *_states(results[1], sliced(m, slice(None), slice(None), -1))) if return_last_states else out
