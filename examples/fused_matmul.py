"""The matmul loop with more work fused in. None of these kernels says anything about its schedule."""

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
    """`c = silu(a @ gate) * (a @ up)`: two GEMMs that share each tile of `a`."""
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


@tile.kernel
def gathered(a, ids, b, c, BM: tile.Const[int] = 128, BN: tile.Const[int] = 256, BK: tile.Const[int] = 64):
    """`c = a[ids] @ b`. An id that lies outside `a` gives a row of zeros."""
    M, (K, N) = ids.shape[0], b.shape
    assert a.shape[1] == K and c.shape == (M, N)
    for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
        rows = ids[m]
        acc = tile.zeros((BM, BN), tile.float32)
        for k in tile.tiles(K, BK):
            acc += a[rows, k] @ b[k, n]
        c[m, n] = acc


@tile.kernel
def dequantised(
    a,
    packed,
    scales,
    c,
    group: tile.Const[int] = 128,
    BM: tile.Const[int] = 256,
    BN: tile.Const[int] = 128,
    BK: tile.Const[int] = 64,
):
    """`c = a @ w.T`. A byte of `packed` holds two signed 4-bit weights of a row of `w`, the first in its low bits, and
    `scales[g, n]` multiplies group `g` of row `n`. Tall tiles make the most of each weight that is unpacked."""
    (M, K), N = a.shape, packed.shape[0]
    assert group % BK == 0 and 2 * packed.shape[1] == K and scales.shape == (tile.cdiv(K, group), N)
    assert c.shape == (M, N)
    for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
        acc = tile.zeros((BM, BN), tile.float32)
        for k in tile.tiles(K, BK):
            levels = tile.unpack(packed[n, tile.span(k.number * (BK // 2), BK // 2)], 4, signed=True, dtype=a.dtype)
            acc += a[m, k] @ (levels * scales[k.start // group, n][:, None]).T
        c[m, n] = acc
