"""The functions that only formulas have. Each is ordinary Python over the others, and the compiler knows none."""

from __future__ import annotations

import math
from typing import Any

from tiledsl.diagnostics import Code
from tiledsl.frontend.context import fail
from tiledsl.fusion.graph.nodes import working
from tiledsl.fusion.tracing.arithmetic import materialize as materialize
from tiledsl.fusion.tracing.arithmetic import retyped, where
from tiledsl.fusion.tracing.arithmetic import stop_gradient as stop_gradient
from tiledsl.fusion.tracing.reductions import einsum as einsum
from tiledsl.fusion.tracing.reductions import std as std
from tiledsl.fusion.tracing.reductions import var as var
from tiledsl.fusion.tracing.shapes import take_along_axis
from tiledsl.fusion.tracing.values import Value, as_value, call, describe, state

__all__ = [
    "cross_entropy",
    "einsum",
    "layer_norm",
    "log_softmax",
    "logsumexp",
    "materialize",
    "rms_norm",
    "softmax",
    "std",
    "stop_gradient",
    "var",
]


def _array(x: Any) -> Value:
    state()
    return as_value(x)


def _shifted(x: Any, axis: Any) -> tuple[Any, Any]:
    value = _array(x)
    greatest = stop_gradient(value.max(axis, keepdims=True)) if value.size else as_value(0.0)
    return value - greatest, greatest


def softmax(x: Any, axis: Any = -1) -> Any:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    weights = call("exp", _shifted(x, axis)[0])
    return weights / weights.sum(axis, keepdims=True)


def log_softmax(x: Any, axis: Any = -1) -> Any:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    shifted, _ = _shifted(x, axis)
    return shifted - call("log", call("exp", shifted).sum(axis, keepdims=True))


def logsumexp(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """`log(sum(exp(x)))`, without overflow."""
    shifted, greatest = _shifted(x, axis)
    total = call("exp", shifted).sum(axis, keepdims=True)
    result = where(call("isinf", greatest), greatest, greatest + call("log", total))
    return result if keepdims else result.squeeze(axis)


def _affine(normalized: Any, weight: Any, bias: Any, like: Value) -> Value:
    scaled = normalized if weight is None else normalized * weight
    return retyped(scaled if bias is None else scaled + bias, like.dtype)


def rms_norm(x: Any, weight: Any = None, eps: Any = 1e-6, axis: Any = -1) -> Any:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, in the dtype of `x`."""
    value = _array(x)
    return _affine(value * call("rsqrt", (value * value).mean(axis, keepdims=True) + eps), weight, None, value)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, axis: Any = -1) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, in the dtype of `x`."""
    value = _array(x)
    centered = value - value.mean(axis, keepdims=True)
    return _affine(centered * call("rsqrt", value.var(axis, keepdims=True) + eps), weight, bias, value)


def cross_entropy(logits: Any, target: Any, ignore_index: Any = -100, reduction: str = "mean") -> Any:
    """`-log_softmax(logits)[target]` along the last axis, in at least float32. A target that is no class gives NaN."""
    return nll_loss(log_softmax(logits), target, ignore_index, reduction)


def nll_loss(scores: Value, target: Any, ignore_index: Any, reduction: str) -> Any:
    labels = as_value(target)
    if reduction not in ("mean", "sum", "none"):
        raise fail(Code.ARGUMENTS, f"`reduction` must be 'mean', 'sum' or 'none', found {reduction!r}")
    if not (scores.ndim and labels.dtype.is_integer and labels.shape == scores.shape[:-1]):
        message = f"`target` must have an integer for each row of {describe(scores)}, found {describe(labels)}"
        raise fail(Code.SHAPE, message)
    chosen = retyped(take_along_axis(scores, labels[..., None])[..., 0], working(scores.dtype))
    counts, is_class = labels != ignore_index, (labels >= 0) & (labels < scores.shape[-1])
    losses = where(counts, chosen * where(is_class, -1.0, math.nan), 0.0)
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / counts.sum()
