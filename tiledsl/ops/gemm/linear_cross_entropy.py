"""`linear_cross_entropy`: a language model's last layer and its loss, without ever holding all of the logits.

The logits are made for a chunk of rows at a time, and turned into their own gradients in place. Making them again in
the backward pass would be a fourth GEMM beside the three that are needed, so where one number will scale all of the
gradients, the forward pass computes them.
"""

from __future__ import annotations

import math

import tiledsl as tile
from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import (
    Tensor,
    as_rows,
    broadcast_to,
    clear,
    dtype_of,
    empty,
    reshape,
    sliced,
    swapaxes,
)
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import FLOATS, INDICES, check_array, check_choice, check_integer
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import SUM, Launches, Wanted, primitive
from tiledsl.ops.gemm.alignment import for_tma, padded, strided_copy
from tiledsl.ops.gemm.dispatch import run_gemm
from tiledsl.ops.rows.cross_entropy import (
    check_shaping,
    cross_entropy_bwd,
    cross_entropy_reduce,
    loss_splits,
    run_cross_entropy,
)
from tiledsl.ops.rows.tiling import acc_dtype, chunk_tiles

_CHUNK_ROWS = 1024
_MAX_CHUNKS = 8
_MAX_FLOAT32_SUMS = 2**26
"""A larger bfloat16 weight sums its chunks' gradients in its own dtype, as float32 would undo the saving of memory."""


@tile.kernel
def cross_entropy_row_weight(
    target: tile.Array, ignored: int, share: tile.Array, mean: tile.Const[bool], B: tile.Const[int] = 4096
) -> None:
    """What each row's loss weighs in the sum or the mean."""
    for _ in tile.grid(1):
        counts = tile.zeros(B, share.dtype)
        for n in tile.tiles(target.shape[0], B):
            counts += n.valid & (target[n] != ignored)
        share[0] = 1 / counts.sum() if mean else 1


@tile.kernel
def scale_gradient(
    x: tile.Array,
    factor: tile.Array,
    out: tile.Array | None = None,
    BM: tile.Const[int] = 64,
    BN: tile.Const[int] = 256,
) -> None:
    """`out = x * factor`, or else `x *= factor`, which touches no memory for the 1 of an unscaled loss."""
    for m in tile.grid(tile.tiles(x.shape[0], BM)):
        if out is not None or factor[0] != 1:
            for n in tile.tiles(x.shape[1], BN):
                (x if out is None else out)[m, n] = x[m, n] * factor[0]


def _sweep(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    ignored: int,
    count: Tensor,
    dloss: Tensor,
    losses: Tensor,
    dx: Tensor,
    gradient: Tensor,
    **shaping: float | None,
) -> None:
    """Writes the rows' losses, and the gradients that are not None, when each loss has the gradient `dloss / count`."""
    x, dx = as_rows(x), None if dx is None else as_rows(dx)
    rows, classes, dtype = x.shape[0], weight.shape[0], acc_dtype(dtype_of(x))
    height = _CHUNK_ROWS * max(tile.cdiv(rows, _CHUNK_ROWS * _MAX_CHUNKS), 1)
    chunk, sums, target = padded(x, (min(height, rows), classes)), empty(x, (rows, 2), dtype), reshape(target, rows)
    losses = empty(x, (rows,), dtype) if losses is None else reshape(losses, rows)
    is_narrow = rows <= height or (dtype_of(x) == tile.bfloat16 and classes * x.shape[1] > _MAX_FLOAT32_SUMS)
    dweight = gradient if gradient is None or is_narrow or dtype == dtype_of(x) else empty(weight, dtype=dtype)
    if dweight is not None and not rows:
        clear(dweight)
    weight, tiles = for_tma(weight, rows), chunk_tiles(classes)
    for start in range(0, rows, height):
        part = slice(start, start + height)
        inputs, labels, saved = sliced(x, part), sliced(target, part), sliced(sums, part)
        logits = run_gemm(inputs, swapaxes(weight), sliced(chunk, slice(inputs.shape[0])))
        run_cross_entropy(logits, labels, sliced(losses, part), saved, ignored, **shaping)
        if dx is not None or dweight is not None:
            slopes = sliced(broadcast_to(dloss, rows), part)
            launch(cross_entropy_bwd, logits, labels, saved, slopes, count, logits, ignored, **tiles, **shaping)
        if dx is not None:
            run_gemm(logits, weight, sliced(dx, part))
        if dweight is not None:
            run_gemm(swapaxes(logits), inputs, dweight, add=start > 0)
    if dweight is not gradient:
        launch(strided_copy, dweight, gradient)


@primitive("out", "count", "early_dx", "early_dweight")
def linear_cross_entropy_forward(
    wanted: Wanted,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    ignored: int,
    reduction: str,
    smoothing: float | None,
    softcap: float | None,
) -> Launches:
    # Gradients in float16 would vanish before a scaled loss could lift them.
    early, dtype = any(wanted) and reduction != "none" and dtype_of(x) != tile.float16, acc_dtype(dtype_of(x))
    out, count, *gradients = yield (
        empty(x, target.shape if reduction == "none" else (), dtype),
        empty(x, (1,), tile.int32) if reduction == "mean" else None,
        *(empty(array) if early and want else None for array, want in zip((x, weight), wanted, strict=True)),
    )
    labels, share = reshape(target, math.prod(target.shape)), empty(x, (1,), dtype) if early else None
    if early:
        launch(cross_entropy_row_weight, labels, ignored, share, reduction == "mean")
    losses = out if reduction == "none" else empty(x, labels.shape, dtype)
    _sweep(x, weight, labels, ignored, None, share, losses, *gradients, smoothing=smoothing, softcap=softcap)
    if reduction != "none":
        launch(cross_entropy_reduce, losses, labels, reshape(out, 1), count, ignored)


@primitive("dx", "dweight")
def linear_cross_entropy_backward(
    wanted: Wanted, dout: Tensor, x: Tensor, weight: Tensor, target: Tensor, count: Tensor,
    early_dx: Tensor, early_dweight: Tensor, ignored: int, reduction: str, smoothing: float | None,
    softcap: float | None,
) -> Launches:  # fmt: skip
    early = [each if want else None for each, want in zip((early_dx, early_dweight), wanted, strict=True)]
    if any(each is None and want for each, want in zip(early, wanted, strict=True)):
        gradients = yield empty(x) if wanted[0] else None, empty(weight) if wanted[1] else None
        inputs = x, weight, target, ignored, count, reshape(dout, math.prod(dout.shape))
        return _sweep(*inputs, None, *gradients, smoothing=smoothing, softcap=softcap)
    for given, gradient in zip(early, (yield tuple(early)), strict=True):
        if given is not None:
            launch(scale_gradient, as_rows(given), reshape(dout, 1), None if gradient is given else as_rows(gradient))


_loss = Differentiable(
    linear_cross_entropy_forward,
    linear_cross_entropy_backward,
    splits=lambda target, reduction: [
        {**split, "early_dweight": SUM} for split in loss_splits(target, reduction, "x", "early_dx")
    ],
    consumed=("early_dx", "early_dweight"),
)


@operation
def linear_cross_entropy(
    input: Tensor, weight: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean",
    label_smoothing: float = 0.0, softcap: float | None = None,
) -> Tensor:  # fmt: skip
    """`cross_entropy(input @ weight.T, target)`, in at least float32. `target` has a class for each row of `input`.

    A class that is neither ignored nor a row of `weight` gives NaN. `reduction` is "mean", "sum" or "none".
    """
    input, weight = autocast.lowered(input, weight)
    dtype = check_array("input", input, FLOATS, min_ndim=1)
    check_array("weight", weight, dtype, ("classes", input.shape[-1]), beside=input)
    check_array("target", target, INDICES, input.shape[:-1], beside=input)
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    return _loss(
        input,
        weight,
        target,
        check_integer("ignore_index", ignore_index),
        reduction,
        *check_shaping(label_smoothing, softcap),
    )
