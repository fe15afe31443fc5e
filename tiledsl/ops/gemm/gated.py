"""`gated_mlp`: a dual GEMM, whose two accumulators share each tile of `x` and are combined in the epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, as_rows, empty, swapaxes
from tiledsl.integrations.autograd import differentiable
from tiledsl.integrations.checks import FLOATS, check_array, check_choice
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.ops.gemm.activations import NAMES, activate, activation_bwd
from tiledsl.ops.gemm.alignment import for_tma
from tiledsl.ops.gemm.dispatch import run_gemm, run_gemm_like
from tiledsl.ops.rows.tiling import acc_dtype


@tile.kernel
def gated_gemm(
    x: tile.Array,
    gate: tile.Array,
    up: tile.Array,
    preacts: tuple[tile.Array, ...],
    out: tile.Array,
    activation: tile.Const[str] = "silu",
    BM: tile.Const[int] = tile.auto,
    BN: tile.Const[int] = tile.auto,
    BK: tile.Const[int] = tile.auto,
) -> None:
    """`out = activation(x @ gate) * (x @ up)`. `preacts` is empty, or gets both accumulators for a backward pass."""
    (M, K), N = x.shape, gate.shape[1]
    assert gate.shape[0] == K and up.shape == (K, N)
    for array in (*preacts, out):
        assert array.shape == (M, N)
    for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
        gates = tile.zeros((BM, BN), acc_dtype(x.dtype))
        values = tile.zeros((BM, BN), acc_dtype(x.dtype))
        for k in tile.tiles(K, BK):
            rows = x[m, k]
            gates += rows @ gate[k, n]
            values += rows @ up[k, n]
        if preacts:
            preacts[0][m, n], preacts[1][m, n] = gates, values
        out[m, n] = activate(activation, gates, out.dtype)[0] * values


def _forward(training: bool, x: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Any, tuple[Any, ...]]:
    result = empty(x, (*x.shape[:-1], gate.shape[1]))
    flat, out = as_rows(x), as_rows(result)
    rows, columns = out.shape
    preacts = (empty(out), empty(out)) if training else ()
    launch(gated_gemm, for_tma(flat, columns), for_tma(gate, rows), for_tma(up, rows), preacts, out, activation)
    return result, (x, gate, up, activation, *preacts)


def _backward(wanted: Sequence[bool], saved: tuple[Any, ...], dout: Tensor) -> tuple[Any, ...]:
    x, gate, up, activation, gates, values = saved
    x, dgates, dvalues, dx = as_rows(x), empty(gates), empty(gates), None
    launch(activation_bwd, gates, values, as_rows(dout), dgates, dvalues, activation)
    if wanted[0]:
        dx = empty(x, (*dout.shape[:-1], x.shape[1]))
        run_gemm(dvalues, swapaxes(up), run_gemm(dgates, swapaxes(gate), as_rows(dx)), add=True)
    dgate = run_gemm_like(gate, swapaxes(x), dgates) if wanted[1] else None
    return dx, dgate, run_gemm_like(up, swapaxes(x), dvalues) if wanted[2] else None, None


_gated = differentiable("gated_mlp", _forward, _backward)


@operation
def gated_mlp(x: Tensor, gate: Tensor, up: Tensor, *, activation: str = "silu") -> Tensor:
    """`activation(x @ gate) * (x @ up)`. The weights are (K, N), so pass a `torch.nn.Linear`'s as `weight.T`."""
    dtype = check_array("x", x, FLOATS, min_ndim=1)
    check_array("gate", gate, dtype, (x.shape[-1], "N"), beside=x)
    check_array("up", up, dtype, tuple(gate.shape), beside=x)
    check_choice("activation", activation, NAMES)
    return _gated(x, gate, up, activation)
