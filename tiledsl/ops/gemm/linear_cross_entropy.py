"""`linear_cross_entropy`: a language model's last layer and its loss, without ever holding all of the logits.

The logits are made for a chunk of rows at a time, and turned into their own gradients in place. Making them again in
the backward pass would be a fourth GEMM beside the three that are needed, so where one number will scale all of the
gradients, the forward pass computes them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tiledsl as tile
from tiledsl.integrations.arrays import Tensor, as_rows, broadcast_to, dtype_of, empty, reshape, sliced, swapaxes, zeros
from tiledsl.integrations.autograd import differentiable
from tiledsl.integrations.checks import FLOATS, INDICES, check_array, check_choice, check_integer
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.ops.gemm.alignment import for_tma, padded, strided_copy
from tiledsl.ops.gemm.dispatch import run_gemm
from tiledsl.ops.rows.cross_entropy import cross_entropy_bwd, cross_entropy_reduce, run_cross_entropy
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
def scale_gradient(x: tile.Array, factor: tile.Array, BM: tile.Const[int] = 64, BN: tile.Const[int] = 256) -> None:
    """`x *= factor`, which touches no memory if the factor is 1, as it is for an unscaled loss."""
    for m in tile.grid(tile.tiles(x.shape[0], BM)):
        if factor[0] != 1:
            for n in tile.tiles(x.shape[1], BN):
                x[m, n] *= factor[0]


def _sweep(
    x: Tensor, weight: Tensor, target: Tensor, ignored: int, count: Tensor, dloss: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """The rows' losses, and whichever gradients are wanted, when each loss has the gradient `dloss / count`."""
    rows, classes, dtype = x.shape[0], weight.shape[0], acc_dtype(dtype_of(x))
    height = _CHUNK_ROWS * max(tile.cdiv(rows, _CHUNK_ROWS * _MAX_CHUNKS), 1)
    chunk, losses, sums = padded(x, (min(height, rows), classes)), empty(x, (rows,), dtype), empty(x, (rows, 2), dtype)
    dx = empty(x) if wanted[0] else None
    is_narrow = rows <= height or (dtype_of(x) == tile.bfloat16 and classes * x.shape[1] > _MAX_FLOAT32_SUMS)
    dweight = (empty if rows else zeros)(weight, dtype=None if is_narrow else dtype) if wanted[1] else None
    weight, tiles = for_tma(weight, rows), chunk_tiles(classes)
    for start in range(0, rows, height):
        part = slice(start, start + height)
        inputs, labels, saved = sliced(x, part), sliced(target, part), sliced(sums, part)
        logits = run_gemm(inputs, swapaxes(weight), sliced(chunk, slice(inputs.shape[0])))
        run_cross_entropy(logits, labels, sliced(losses, part), saved, ignored)
        if any(wanted):
            slopes = sliced(broadcast_to(dloss, rows), part)
            launch(cross_entropy_bwd, logits, labels, saved, slopes, count, logits, ignored, **tiles)
        if dx is not None:
            run_gemm(logits, weight, sliced(dx, part))
        if dweight is not None:
            run_gemm(swapaxes(logits), inputs, dweight, add=start > 0)
    if dweight is not None and dweight.dtype != x.dtype:
        launch(strided_copy, dweight, dweight := empty(weight))
    return losses, dx, dweight


def _forward(
    training: bool, x: Tensor, weight: Tensor, target: Tensor, ignored: int, reduction: str
) -> tuple[Any, tuple[Any, ...]]:
    # Gradients in float16 would vanish before a scaled loss could lift them.
    early = training and reduction != "none" and dtype_of(x) != tile.float16
    share = empty(x, (1,), acc_dtype(dtype_of(x))) if early else None
    if early:
        launch(cross_entropy_row_weight, target, ignored, share, reduction == "mean")
    wanted = [early and array.requires_grad for array in (x, weight)]
    loss, *gradients = _sweep(x, weight, target, ignored, None, share, wanted)
    count = empty(x, (1,), tile.int32) if reduction == "mean" else None
    if reduction != "none":
        losses, loss = loss, empty(loss, ())
        launch(cross_entropy_reduce, losses, target, reshape(loss, 1), count, ignored)
    return loss, (x, weight, target, ignored, count, [gradients] if early else [])


def _backward(wanted: Sequence[bool], saved: tuple[Any, ...], dloss: Tensor) -> tuple[Any, ...]:
    x, weight, target, ignored, count, early = saved
    if early:
        # They are handed over, so a second backward pass computes its own.
        gradients = early.pop()
        for gradient in gradients:
            if gradient is not None:
                launch(scale_gradient, gradient, reshape(dloss, 1))
    else:
        _, *gradients = _sweep(x, weight, target, ignored, count, dloss, wanted)
    return *gradients, None, None, None


_loss = differentiable("linear_cross_entropy", _forward, _backward)


@operation
def linear_cross_entropy(
    input: Tensor, weight: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """`cross_entropy(input @ weight.T, target)`, in at least float32. `target` has a class for each row of `input`.

    A class that is neither ignored nor a row of `weight` gives NaN. `reduction` is "mean", "sum" or "none".
    """
    dtype = check_array("input", input, FLOATS, min_ndim=1)
    check_array("weight", weight, dtype, ("classes", input.shape[-1]), beside=input)
    check_array("target", target, INDICES, input.shape[:-1], beside=input)
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    x, ignored = as_rows(input), check_integer("ignore_index", ignore_index)
    loss = _loss(x, weight, reshape(target, x.shape[0]), ignored, reduction)
    return reshape(loss, *target.shape) if reduction == "none" else loss
