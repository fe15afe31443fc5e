"""`gated_mlp`: two products that share each tile of their first operand, and meet in registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, as_rows, dtype_of, empty, swapaxes
from tiledsl.integrations.autograd import differentiable
from tiledsl.integrations.checks import FLOATS, check_array, check_choice
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.ops.gemm.activations import NAMES, activate, activation_gradient
from tiledsl.ops.gemm.alignment import staged
from tiledsl.ops.gemm.dispatch import multiply, multiply_like
from tiledsl.ops.gemm.heuristics import Tiles, candidates, choose
from tiledsl.ops.rows.tiling import working


@tile.kernel
def gated_product(
    x: tile.Array,
    gate: tile.Array,
    up: tile.Array,
    kept: tuple[tile.Array, ...],
    out: tile.Array,
    activation: tile.Const[str] = "silu",
    tiles: tile.Const[Tiles] = (128, 128, 64),
) -> None:
    """`out = activation(x @ gate) * (x @ up)`. `kept` is empty, or takes the two products for a backward pass."""
    (M, K), N, (BM, BN, BK) = x.shape, gate.shape[1], tiles
    assert gate.shape[0] == K and up.shape == (K, N)
    for array in (*kept, out):
        assert array.shape == (M, N)
    for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
        gates = tile.zeros((BM, BN), working(x.dtype))
        values = tile.zeros((BM, BN), working(x.dtype))
        for k in tile.tiles(K, BK):
            rows = x[m, k]
            gates += rows @ gate[k, n]
            values += rows @ up[k, n]
        if kept:
            kept[0][m, n], kept[1][m, n] = gates, values
        out[m, n] = activate(activation, gates, out.dtype)[0] * values


def _forward(training: bool, x: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Any, tuple[Any, ...]]:
    result = empty(x, (*x.shape[:-1], gate.shape[1]))
    flat, out = as_rows(x), as_rows(result)
    rows, columns = out.shape
    kept = (empty(out), empty(out)) if training else ()
    # The two accumulators together are as wide as a plain product's.
    plain = candidates(rows, 2 * columns, 1, dtype_of(x))
    tiles = choose([(height, max(width // 128, 1) * 64, depth) for height, width, depth in plain])
    launch(gated_product, staged(flat, columns), staged(gate, rows), staged(up, rows), kept, out, activation, tiles)
    return result, (x, gate, up, activation, *kept)


def _backward(wanted: Sequence[bool], saved: tuple[Any, ...], dout: Tensor) -> tuple[Any, ...]:
    x, gate, up, activation, gates, values = saved
    x, dgates, dvalues, dx = as_rows(x), empty(gates), empty(gates), None
    launch(activation_gradient, gates, values, as_rows(dout), dgates, dvalues, activation)
    if wanted[0]:
        dx = empty(x, (*dout.shape[:-1], x.shape[1]))
        multiply(dvalues, swapaxes(up), multiply(dgates, swapaxes(gate), as_rows(dx)), add=True)
    dgate = multiply_like(gate, swapaxes(x), dgates) if wanted[1] else None
    return dx, dgate, multiply_like(up, swapaxes(x), dvalues) if wanted[2] else None, None


_gated = differentiable(_forward, _backward)


@operation
def gated_mlp(x: Tensor, gate: Tensor, up: Tensor, *, activation: str = "silu") -> Tensor:
    """`activation(x @ gate) * (x @ up)`. The weights are (K, N), so pass a `torch.nn.Linear`'s as `weight.T`."""
    dtype = check_array("x", x, FLOATS, min_ndim=1)
    check_array("gate", gate, dtype, (x.shape[-1], "N"), beside=x)
    check_array("up", up, dtype, tuple(gate.shape), beside=x)
    check_choice("activation", activation, NAMES)
    return _gated(x, gate, up, activation)
