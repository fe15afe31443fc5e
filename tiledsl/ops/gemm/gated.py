"""`gated_mlp`: a dual GEMM, whose two accumulators share each tile of `x` and are combined in the epilogue."""

from __future__ import annotations

import tiledsl as tile
from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import (
    Tensor,
    as_rows,
    empty,
    swapaxes,
)
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import FLOATS, check_array, check_choice
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Split, Wanted, leading, primitive
from tiledsl.ops.gemm.activations import NAMES, activate, activation_bwd
from tiledsl.ops.gemm.alignment import for_tma
from tiledsl.ops.gemm.dispatch import empty_gradient, run_gemm, run_gemm_into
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


@primitive("out", "gates", "values")
def gated_mlp_forward(wanted: Wanted, x: Tensor, gate: Tensor, up: Tensor, activation: str) -> Launches:
    shape = (*x.shape[:-1], gate.shape[1])
    result, *kept = yield empty(x, shape), *(empty(x, shape) if any(wanted) else None for _ in range(2))
    out, preacts = as_rows(result), tuple(map(as_rows, kept)) if any(wanted) else ()
    rows, columns = out.shape
    launch(gated_gemm, for_tma(as_rows(x), columns), for_tma(gate, rows), for_tma(up, rows), preacts, out, activation)


@primitive("dx", "dgate", "dup")
def gated_mlp_backward(
    wanted: Wanted, dout: Tensor, x: Tensor, gate: Tensor, up: Tensor, gates: Tensor, values: Tensor, activation: str
) -> Launches:
    dx, dgate, dup = yield (
        empty(x) if wanted[0] else None,
        empty_gradient(gate) if wanted[1] else None,
        empty_gradient(up) if wanted[2] else None,
    )
    x, gates, values = map(as_rows, (x, gates, values))
    launch(activation_bwd, gates, values, as_rows(dout), dgates := empty(gates), dvalues := empty(gates), activation)
    if dx is not None:
        run_gemm(dvalues, swapaxes(up), run_gemm(dgates, swapaxes(gate), as_rows(dx)), add=True)
    run_gemm_into(dgate, swapaxes(x), dgates)
    run_gemm_into(dup, swapaxes(x), dvalues)


def _splits(rank: int) -> list[Split]:
    return [
        *leading(rank - 1, "x", "out", "gates", "values"),
        dict.fromkeys(("gate", "up", "out", "gates", "values"), -1),
    ]


_gated = Differentiable(gated_mlp_forward, gated_mlp_backward, splits=_splits)


@operation
def gated_mlp(x: Tensor, gate: Tensor, up: Tensor, *, activation: str = "silu") -> Tensor:
    """`activation(x @ gate) * (x @ up)`. The weights are (K, N), so pass a `torch.nn.Linear`'s as `weight.T`."""
    x, gate, up = autocast.lowered(x, gate, up)
    dtype = check_array("x", x, FLOATS, min_ndim=1)
    check_array("gate", gate, dtype, (x.shape[-1], "N"), beside=x)
    check_array("up", up, dtype, tuple(gate.shape), beside=x)
    check_choice("activation", activation, NAMES)
    return _gated(x, gate, up, activation)
