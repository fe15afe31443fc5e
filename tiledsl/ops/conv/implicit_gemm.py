"""Convolutions as implicit GEMMs, whose rows are pixels that TMA gathers in its im2col mode.

Images are (batch, height, width, channels), and a weight is (groups, outputs, taps down, taps across, inputs).
"""

from __future__ import annotations

from typing import Any

import tiledsl as tile
from tiledsl.ops.conv.geometry import Axis


def _pixels(m: tile.Span, P: Any, Q: Any) -> tuple[Any, Any, Any]:
    place, P, Q = m.index[:, None], tile.maximum(P, 1), tile.maximum(Q, 1)
    return place // Q // P, place // Q % P, place % Q


@tile.kernel
def conv_gemm(
    x: tile.Array, w: tile.Array, bias: Any, H: int, W: int, out: tile.Array, down: tile.Const[Axis],
    across: tile.Const[Axis], pitch: tile.Const[int], BM: tile.Const[int] = tile.auto, BN: tile.Const[int] = tile.auto,
    BK: tile.Const[int] = tile.auto,
) -> None:  # fmt: skip
    """`out` is (pixels, groups, outputs), for images of `H` by `W`. A group's channels start every `pitch` in `x`."""
    (G, N, *_, C), P, Q = w.shape, tile.cdiv(H, down.phases), tile.cdiv(W, across.phases)
    assert pitch % BK == 0 and (min(pitch & -pitch or int(C), 64) <= BK or x.dtype.bits > 16)
    phases, slices = down.phases * across.phases, tile.cdiv(int(C), BK)
    for g, m, *phase, n in tile.grid(
        G,
        tile.tiles(x.shape[0] * P * Q if phases > 1 else out.shape[0], BM),
        *[phases] * (phases > 1),
        tile.tiles(N, BN),
    ):
        (image, p, q), (i, j) = _pixels(m, P, Q), divmod(phase[0] if phase else 0, across.phases)
        acc, columns = tile.zeros((BM, BN)), across.count(j)
        for step in range(down.count(i) * columns * slices):
            (r, top), (s, left) = down.tap(i, step // slices // columns), across.tap(j, step // slices % columns)
            c = tile.span(step % slices * BK, BK)
            rows = tile.gather(x, (image, down.step * p + top, across.step * q + left, g * pitch + c.index[None, :]))
            acc += rows @ w[g, n, r, s, c].T
        acc = acc if bias is None else acc + bias[g, n][None, :]
        if phase:
            p, q = p * down.phases + i, q * across.phases + j
            out[tile.where((p < H) & (q < W), (image * H + p) * W + q, -1)[:, 0], g, n] = acc
        else:
            out[m, g, n] = acc


@tile.kernel
def conv_gemm_wgrad(
    x: tile.Array, dy: tile.Array, P: int, Q: int, dw: tile.Array, down: tile.Const[Axis], across: tile.Const[Axis],
    pitch: tile.Const[int], BM: tile.Const[int], BN: tile.Const[int], BK: tile.Const[int],
) -> None:  # fmt: skip
    """`dy` is (pixels, groups, outputs), for images of `P` by `Q`. `dw` has a weight for each part of the pixels."""
    (parts, G, N, R, S, C), count = dw.shape, tile.cdiv(dy.shape[0], BK)
    for part, g, tap, n, c in tile.grid(parts, G, R * S, tile.tiles(N, BM), tile.tiles(C, BN)):
        (r, top), (s, left), acc = down.tap(0, tap // S), across.tap(0, tap % S), tile.zeros((BM, BN))
        share = tile.cdiv(count, parts)
        for step in range(tile.clip(part * share, 0, count), tile.clip((part + 1) * share, 0, count)):
            image, p, q = _pixels(m := tile.span(step * BK, BK), P, Q)
            rows = tile.gather(x, (image, down.step * p + top, across.step * q + left, g * pitch + c.index[None, :]))
            acc += dy[m, g, n].T @ rows
        dw[part, g, n, r, s, c] = acc


@tile.kernel(warps=2)
def conv_unfold(
    x: tile.Array, P: int, Q: int, out: tile.Array, down: tile.Const[Axis], across: tile.Const[Axis],
    BM: tile.Const[int] = 16, BN: tile.Const[int] = 32,
) -> None:  # fmt: skip
    """An explicit im2col, for images with too few channels to fill a dot. A row of `out` is (taps, channels)."""
    C = int(x.shape[3])
    for m, n in tile.grid(tile.tiles(out.shape[0], BM), tile.tiles(out.shape[1], BN)):
        (image, p, q), column = _pixels(m, P, Q), n.index[None, :]
        (_, top), (_, left) = down.tap(0, column // C // across.taps), across.tap(0, column // C % across.taps)
        out[m, n] = tile.gather(x, (image, down.step * p + top, across.step * q + left, column % C))
