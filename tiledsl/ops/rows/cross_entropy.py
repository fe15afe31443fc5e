"""Cross-entropy. The forward reads the logits once and saves row max and 1 / row sum; the backward is elementwise."""

from __future__ import annotations

import math
from typing import Any

import tiledsl as tile
from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import (
    Tensor,
    as_rows,
    broadcast_to,
    dtype_of,
    empty,
    reshape,
)
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import (
    FLOATS,
    INDICES,
    argument_error,
    check_array,
    check_choice,
    check_integer,
    check_number,
)
from tiledsl.integrations.launching import constrained, launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import SUM, Launches, Split, Wanted, leading, primitive
from tiledsl.ops.rows import tiling
from tiledsl.ops.rows.tiling import acc_dtype, upcast


def exp(values: Any, rounded_to: tile.DType) -> Any:
    """The approximate instruction is good to far more bits than a 16-bit result keeps."""
    return tile.exp(values, approx=rounded_to.itemsize < 4)


def _capped(logits: Any, softcap: float | None, dtype: tile.DType) -> tuple[Any, Any]:
    """`softcap * tanh(logits / softcap)`, and its slope."""
    if softcap is None:
        return logits, 1.0
    bent = tile.tanh(logits * (1 / softcap), approx=dtype.itemsize < 4)
    return bent * softcap, 1 - bent * bent


@tile.function
def _row_statistics(x: Tensor, r: Any, softcap: float | None, smooths: bool, COLUMNS: int) -> tuple[Any, Any, Any]:
    """The row max, the row sum of `exp(element - max)` by an online softmax, and if `smooths` that of the elements."""
    # A finite start keeps a chunk that is all -inf from making NaN.
    row_max = tile.full((r.size, 1), tile.finfo(acc_dtype(x.dtype)).min, acc_dtype(x.dtype))
    row_sum, total = tile.zeros_like(row_max), tile.zeros_like(row_max)
    for n in tile.tiles(x.shape[-1], COLUMNS):
        if softcap is None and not smooths:
            scores = upcast(tile.load(x, (r, n), fill=-math.inf))
        else:
            scores, _ = _capped(upcast(x[r, n]), softcap, x.dtype)
            total += scores.sum(axis=1, keepdims=True) if smooths else 0
            scores = tile.where(n.valid, scores, -math.inf)
        new_max = tile.maximum(row_max, scores.max(axis=1, keepdims=True))
        row_sum = row_sum * tile.exp(row_max - new_max) + exp(scores - new_max, x.dtype).sum(axis=1, keepdims=True)
        row_max = new_max
    return row_max, row_sum, total


@tile.kernel
def cross_entropy_fwd(
    logits: Tensor, target: Tensor, losses: Tensor, saved: Tensor, ignored: int,
    ROWS: tile.Const[int], COLUMNS: tile.Const[int], smoothing: Any = None, softcap: tile.Const[float | None] = None,
) -> None:  # fmt: skip
    assert target.shape == losses.shape == logits.shape[:1]
    for r in tile.grid(tile.tiles(logits.shape[0], ROWS)):
        label = target[r, None]
        chosen, _ = _capped(
            upcast(tile.gather(logits, (r.index[:, None], label), fill=math.nan)), softcap, logits.dtype
        )
        row_max, row_sum, total = _row_statistics(logits, r, softcap, smoothing is not None, COLUMNS)
        gap = row_max - chosen
        if smoothing is not None:
            gap = (1 - smoothing) * gap + smoothing * (row_max - total / logits.shape[1])
        losses[r, None] = tile.where(label == ignored, 0, gap + tile.log(row_sum))
        if saved is not None:
            # A label that is no class spoils the row's gradient as it does its loss.
            saved[r, 0:1], saved[r, 1:2] = row_max, tile.where(tile.isnan(chosen), math.nan, 1 / row_sum)


@tile.kernel
def cross_entropy_reduce(
    losses: Tensor, target: Tensor, out: Tensor, count: Tensor, ignored: int, B: tile.Const[int] = 4096
) -> None:
    """The sum of the losses, or with `count` their mean over the rows that are not ignored."""
    assert target.shape == losses.shape
    for _ in tile.grid(1):
        total, counted = tile.zeros(B, losses.dtype), tile.zeros(B, tile.int32)
        for r in tile.tiles(losses.shape[0], B):
            total += losses[r]
            counted += r.valid & (target[r] != ignored)
        out[0] = total.sum() if count is None else total.sum() / counted.sum()
        if count is not None:
            count[0] = counted.sum()


@tile.kernel
def cross_entropy_bwd(
    logits: Tensor, target: Tensor, saved: Tensor, dlosses: Tensor, count: Tensor, dlogits: Tensor, ignored: int,
    ROWS: tile.Const[int], COLUMNS: tile.Const[int], smoothing: Any = None, softcap: tile.Const[float | None] = None,
) -> None:  # fmt: skip
    assert dlogits.shape == logits.shape
    for r, n in tile.grid(tile.tiles(logits.shape[0], ROWS), tile.tiles(logits.shape[1], COLUMNS)):
        label = target[r, None]
        slope = upcast(dlosses[r, None]) if count is None else upcast(dlosses[r, None]) / count[0]
        scores, bend = _capped(upcast(logits[r, n]), softcap, logits.dtype)
        probs = exp(scores - saved[r, 0:1], logits.dtype) * saved[r, 1:2]
        probs, own = (probs, 1) if smoothing is None else (probs - smoothing / logits.shape[1], 1 - smoothing)
        place = tile.clip(label - n.start, -1, COLUMNS).astype(tile.int32)
        errors = tile.where(tile.arange(COLUMNS, dtype=tile.int32) == place, probs - own, probs)
        dlogits[r, n] = tile.where(label == ignored, 0, errors * (slope * bend))


def run_cross_entropy(
    logits: Tensor, target: Tensor, losses: Tensor, saved: Tensor, ignored: int, **shaping: Any
) -> None:
    """A row ends in a latency-bound chain, so a short one gets a single warp, and an SM keeps many rows in flight."""
    classes = logits.shape[1]
    if classes < tiling.TILE:
        launch(cross_entropy_fwd, logits, target, losses, saved, ignored, **tiling.chunk_tiles(classes), **shaping)
    else:
        warps = 1 if classes <= 4 * tiling.TILE else 4
        kernel = constrained(cross_entropy_fwd, warps=warps)
        launch(kernel, logits, target, losses, saved, ignored, ROWS=1, COLUMNS=warps * tiling.TILE // 2, **shaping)


@primitive("out", "saved", "count")
def cross_entropy_forward(
    wanted: Wanted,
    logits: Tensor,
    target: Tensor,
    ignored: int,
    reduction: str,
    wide: bool,
    smoothing: float | None,
    softcap: float | None,
) -> Launches:
    acc_dtype = tiling.acc_dtype(dtype_of(logits))
    out, saved, count = yield (
        empty(logits, target.shape if reduction == "none" else (), acc_dtype if wide else None),
        empty(logits, (*target.shape, 2), acc_dtype) if any(wanted) else None,
        empty(logits, (1,), tile.int32) if reduction == "mean" else None,
    )
    labels = reshape(target, size := math.prod(target.shape))
    losses = reshape(out, size) if reduction == "none" else empty(logits, (size,), acc_dtype)
    run_cross_entropy(
        as_rows(logits),
        labels,
        losses,
        None if saved is None else as_rows(saved),
        ignored,
        smoothing=smoothing,
        softcap=softcap,
    )
    if reduction != "none":
        launch(cross_entropy_reduce, losses, labels, reshape(out, 1), count, ignored)


@primitive("dlogits")
def cross_entropy_backward(
    wanted: Wanted,
    dout: Tensor,
    logits: Tensor,
    target: Tensor,
    saved: Tensor,
    count: Tensor,
    ignored: int,
    reduction: str,
    smoothing: float | None,
    softcap: float | None,
) -> Launches:
    (dlogits,) = yield (empty(logits),)
    labels, tiles = reshape(target, size := math.prod(target.shape)), tiling.chunk_tiles(logits.shape[-1])
    inputs = as_rows(logits), labels, as_rows(saved), reshape(broadcast_to(dout, *target.shape), size)
    launch(cross_entropy_bwd, *inputs, count, as_rows(dlogits), ignored, **tiles, smoothing=smoothing, softcap=softcap)


def loss_splits(target: Tensor, reduction: str, *by_row: str) -> list[Split]:
    """A mean needs the count of all rows, so it cannot be split."""
    if reduction == "none":
        return leading(len(target.shape), "target", "out", *by_row)
    splits = leading(len(target.shape), "target", *by_row)
    return [{**split, "out": SUM} for split in splits] if reduction == "sum" else []


_cross_entropy = Differentiable(
    cross_entropy_forward,
    cross_entropy_backward,
    splits=lambda target, reduction: loss_splits(target, reduction, "logits", "saved"),
)


def check_shaping(label_smoothing: Any, softcap: Any) -> tuple[float | None, float | None]:
    if not 0 <= (smoothing := check_number("label_smoothing", label_smoothing)) <= 1:
        raise argument_error(f"`label_smoothing` must be from 0 to 1, found {smoothing}")
    if softcap is not None and not 0 < (softcap := check_number("softcap", softcap)) < math.inf:
        raise argument_error(f"`softcap` must be positive and finite, found {softcap}")
    return smoothing or None, softcap


@operation
def cross_entropy(
    input: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:  # fmt: skip
    """`-log_softmax(input)[target]` for logits of shape (N, C) or (C,). A target that is no class gives NaN.

    `label_smoothing` spreads that share of a target over all classes. With `softcap`, the logits are first replaced by
    `softcap * tanh(input / softcap)`.
    """
    check_array("input", input, FLOATS, ("C",) if getattr(input, "ndim", 2) == 1 else ("N", "C"))
    check_array("target", target, INDICES, input.shape[:-1], input)
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    ignored, shaping = check_integer("ignore_index", ignore_index), check_shaping(label_smoothing, softcap)
    return _cross_entropy(input, target, ignored, reduction, autocast.is_on(input), *shaping)
