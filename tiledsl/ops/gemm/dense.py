"""`matmul` and `linear`: batched products of any layout, with a bias and an activation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tiledsl.diagnostics import Code, error
from tiledsl.integrations.arrays import Tensor, as_rows, broadcast_to, dtype_of, empty, reshape, sliced, swapaxes
from tiledsl.integrations.autograd import differentiable
from tiledsl.integrations.checks import FLOATS, check_array, check_choice
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.ops.gemm.activations import NAMES, activation_gradient
from tiledsl.ops.gemm.dispatch import multiply, multiply_like
from tiledsl.ops.gemm.sums import column_sums


def _for_activation(bias: Tensor, before: Tensor, out: Tensor, activation: str | None) -> tuple[Any, ...]:
    """What a backward needs to undo the activation, and the bias if only `before` would show its part in that."""
    return out if activation == "relu" else before, activation, None if before is None else bias


def _forward(training: bool, a: Tensor, b: Tensor, bias: Tensor, activation: str | None) -> tuple[Any, tuple[Any, ...]]:
    # ReLU's result says as much about its slope as its argument does.
    before = empty(a, (*a.shape[:-1], b.shape[-1])) if training and activation not in (None, "relu") else None
    out = multiply(a, b, None, bias, before, activation=activation)
    return out, (a, b, bias is not None and len(bias.shape) == 1, *_for_activation(bias, before, out, activation))


def _before_activation(dout: Tensor, before: Tensor, activation: str | None) -> Tensor:
    if not activation:
        return dout
    gradient = empty(dout)
    launch(activation_gradient, as_rows(before), None, as_rows(dout), as_rows(gradient), None, activation)
    return gradient


def _backward(wanted: Sequence[bool], saved: tuple[Any, ...], dout: Tensor) -> tuple[Any, ...]:
    a, b, bias_is_a_row, *others, _ = saved
    dout = _before_activation(dout, *others)
    da = multiply_like(a, dout, swapaxes(b)) if wanted[0] else None
    db = multiply_like(b, swapaxes(a), dout) if wanted[1] else None
    return da, db, (column_sums(as_rows(dout)) if bias_is_a_row else dout) if wanted[2] else None, None


_product = differentiable(_forward, _backward)


def _linear_forward(
    training: bool, x: Tensor, weight: Tensor, bias: Tensor, activation: str | None
) -> tuple[Any, tuple[Any, ...]]:
    """The bias is a row, or has the shape of the result."""
    out, bias_is_a_row = empty(x, (*x.shape[:-1], weight.shape[0])), bias is not None and len(bias.shape) == 1
    before = empty(as_rows(out)) if training and activation not in (None, "relu") else None
    shift = bias if bias is None or bias_is_a_row else as_rows(bias)
    multiply(as_rows(x), swapaxes(weight), as_rows(out), shift, before, activation=activation)
    return out, (x, weight, bias_is_a_row, *_for_activation(bias, before, out, activation))


def _linear_backward(wanted: Sequence[bool], saved: tuple[Any, ...], dout: Tensor) -> tuple[Any, ...]:
    x, weight, bias_is_a_row, *others, _ = saved
    dout = _before_activation(dout, *others)
    x, rows = as_rows(x), as_rows(dout)
    dx = reshape(multiply_like(x, rows, weight), *dout.shape[:-1], x.shape[1]) if wanted[0] else None
    dweight = multiply_like(weight, swapaxes(rows), x) if wanted[1] else None
    return dx, dweight, (column_sums(rows) if bias_is_a_row else dout) if wanted[2] else None, None


_linear = differentiable(_linear_forward, _linear_backward)


def _broadcast(*shapes: Sequence[int]) -> tuple[int, ...] | None:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def _spread(bias: Tensor, shape: tuple[int, ...]) -> Tensor:
    if bias.shape != shape and _broadcast(bias.shape, shape) != shape:
        raise error(Code.SHAPE, f"`bias` must broadcast to shape {shape}, found {tuple(bias.shape)}")
    return broadcast_to(bias, *shape)


def _matmul(a: Tensor, b: Tensor, bias: Tensor, activation: str | None) -> Tensor:
    check_choice("activation", activation, (None, *NAMES))
    batch = _broadcast(a.shape[:-2], b.shape[:-2]) if len(b.shape) > 2 else a.shape[:-2]
    if batch is None:
        shapes = f"{tuple(a.shape)} and {tuple(b.shape)}"
        raise error(Code.SHAPE, f"the batch axes of `a` and `b` must broadcast, found shapes {shapes}")
    shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
    if len(b.shape) > 2:
        a = sliced(a, None) if len(a.shape) == 1 else a
        a, b = (broadcast_to(x, *batch, *x.shape[-2:]) for x in (a, b))
    else:
        a, b = as_rows(a), sliced(b, slice(None), None) if len(b.shape) == 1 else b
    if bias is not None:
        check_array("bias", bias, dtype_of(a), beside=a)
        if not (bias.shape == shape[-1:] == b.shape[-1:]):
            bias = reshape(_spread(bias, shape), *a.shape[:-1], b.shape[-1])
    return reshape(_product(a, b, bias, activation), *shape)


@operation
def matmul(a: Tensor, b: Tensor, *, bias: Tensor = None, activation: str | None = None) -> Tensor:
    """`activation(a @ b + bias)`, with the shapes of `torch.matmul`. The bias broadcasts to the result.

    The activations are "relu", "gelu", "gelu_tanh" and "silu".
    """
    check_array("b", b, check_array("a", a, FLOATS, min_ndim=1), beside=a, min_ndim=1)
    check_array("b", b, shape=(*b.shape[:-2], a.shape[-1], *b.shape[1:][-1:]))
    return _matmul(a, b, bias, activation)


@operation
def linear(input: Tensor, weight: Tensor, bias: Tensor = None, *, activation: str | None = None) -> Tensor:
    """`activation(input @ weight.T + bias)`. The bias broadcasts to the result, so it may be a residual."""
    dtype = check_array("input", input, FLOATS, min_ndim=1)
    check_array("weight", weight, dtype, ("N", input.shape[-1]), beside=input)
    check_choice("activation", activation, (None, *NAMES))
    if bias is not None:
        check_array("bias", bias, dtype, beside=input)
        if bias.shape != weight.shape[:1]:
            bias = _spread(bias, (*input.shape[:-1], weight.shape[0]))
    return _linear(input, weight, bias, activation)
