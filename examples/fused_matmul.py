"""The matmul loop with more work fused in. Neither kernel says anything about its schedule."""

import tiledsl as tile


def silu(x):
    return x * tile.sigmoid(x)


def relu(x):
    return tile.maximum(x, 0.0)


@tile.kernel
def linear(
    a,
    b,
    bias,
    c,
    activation: tile.Const[object] = relu,
    BM: tile.Const[int] = 128,
    BN: tile.Const[int] = 256,
    BK: tile.Const[int] = 64,
):
    """`c = activation(a @ b + bias)`"""
    (M, K), N = a.shape, b.shape[1]
    assert b.shape[0] == K and bias.shape == (N,) and c.shape == (M, N)
    for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
        acc = tile.zeros((BM, BN), tile.float32)
        for k in tile.tiles(K, BK):
            acc += a[m, k] @ b[k, n]
        c[m, n] = activation(acc + bias[n][None, :])


@tile.kernel
def gated(a, gate, up, c, BM: tile.Const[int] = 128, BN: tile.Const[int] = 128, BK: tile.Const[int] = 64):
    """`c = silu(a @ gate) * (a @ up)`: two products that share each tile of `a`."""
    (M, K), N = a.shape, gate.shape[1]
    assert gate.shape[0] == K and up.shape == (K, N) and c.shape == (M, N)
    for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
        gates = tile.zeros((BM, BN), tile.float32)
        values = tile.zeros((BM, BN), tile.float32)
        for k in tile.tiles(K, BK):
            rows = a[m, k]
            gates += rows @ gate[k, n]
            values += rows @ up[k, n]
        c[m, n] = silu(gates) * values
