"""Depthwise convolutions, and those with other groups too small for the tensor cores.

Images are (batch, height, width, channels). Each group has `size` inputs and as many outputs, and a weight is
(taps down, taps across, `size` inputs, outputs).
"""

from __future__ import annotations

from typing import Any

import tiledsl as tile
from tiledsl.ops.conv.geometry import Axis


def _places(own: tile.Span, step: int, start: Any) -> Any:
    return tile.span(own.start + start, own.size) if step == 1 else step * own.index + start


def _members(patch: Any, size: int) -> list[Any]:
    """For each place in a group, the patch with that channel in all of the group's."""
    groups = patch.astype(tile.float32).reshape(*patch.shape[:2], -1, size)
    return [tile.broadcast_to(groups[..., at : at + 1], groups.shape).reshape(patch.shape) for at in range(size)]


@tile.kernel
def conv_direct(
    x: tile.Array, w: tile.Array, bias: Any, out: tile.Array, down: tile.Const[Axis], across: tile.Const[Axis],
    TH: tile.Const[int] = 8, TW: tile.Const[int] = 8, BC: tile.Const[int] = 64,
) -> None:  # fmt: skip
    (B, H, W, C), size, phases = out.shape, int(w.shape[2]), down.phases * across.phases
    rows, columns = tile.tiles(tile.cdiv(H, down.phases), TH), tile.tiles(tile.cdiv(W, across.phases), TW)
    for b, p, q, phase, c in tile.grid(B, rows, columns, phases, tile.tiles(C, BC)):
        (i, j), acc = divmod(phase if phases > 1 else 0, across.phases), tile.zeros((TH, TW, BC))
        for row in range(down.count(i)):
            for column in range(across.count(j)) if phases > 1 else tile.unroll(range(across.taps)):
                (r, top), (s, left) = down.tap(i, row), across.tap(j, column)
                patch = x[b, _places(p, down.step, top), _places(q, across.step, left), c]
                for at, member in enumerate(_members(patch, size)):
                    acc += member * w[r, s, at, c]
        out[b, _places(p, down.phases, i), _places(q, across.phases, j), c] = acc if bias is None else acc + bias[c]


@tile.kernel(warps=1)
def conv_direct_wgrad(
    x: tile.Array, dy: tile.Array, partials: tile.Array, down: tile.Const[Axis], across: tile.Const[Axis],
    TAPS: tile.Const[int], TH: tile.Const[int], TW: tile.Const[int], BC: tile.Const[int],
) -> None:  # fmt: skip
    """`partials` has a weight for each share of the patches. A grid iteration takes `TAPS` neighbours in one row."""
    (B, P, Q, C), (parts, R, S, _, _) = dy.shape, partials.shape
    rows, columns, size = tile.cdiv(P, TH), tile.cdiv(Q, TW), int(partials.shape[3])
    for part, c, r, taps in tile.grid(parts, tile.tiles(C, BC), R, tile.tiles(S, TAPS)):
        sums = [tile.zeros((TW, BC))] * (TAPS * size)
        for number in range(part, B * rows * columns, parts):
            b, p, q = (
                number // columns // rows,
                tile.span(number // columns % rows * TH, TH),
                tile.span(number % columns * TW, TW),
            )
            upstream, is_inside = (
                dy[b, p, q, c].astype(tile.float32),
                (p.index < P)[:, None, None] & (q.index < Q)[:, None],
            )
            lines = _places(p, down.step, down.tap(0, r)[1])
            patches = [
                tile.load(x, (b, lines, _places(q, across.step, across.tap(0, taps.start + s)[1]), c), mask=is_inside)
                for s in range(TAPS)
            ]
            terms = [member * upstream for patch in patches for member in _members(patch, size)]
            sums = [total + term.sum(axis=0) for total, term in zip(sums, terms, strict=True)]
        for at, total in enumerate(sums):
            partials[part, r, taps.start + at // size, at % size, c] = total.sum(axis=0)
