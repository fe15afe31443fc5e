"""`matmul` and `linear`: batched GEMMs of any layout, with a bias and an activation in the epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tiledsl.integrations.arrays import Tensor, as_rows, broadcast_to, dtype_of, empty, reshape, sliced, swapaxes
from tiledsl.integrations.autograd import differentiable
from tiledsl.integrations.checks import FLOATS, check_array, check_broadcast, check_choice, shape_error
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.ops.gemm.activations import NAMES, activation_bwd
from tiledsl.ops.gemm.dispatch import run_gemm, run_gemm_like
from tiledsl.ops.gemm.sums import column_sums


def _for_activation(bias: Tensor, preact: Tensor, out: Tensor, activation: str | None) -> tuple[Any, ...]:
    """What to save for the activation's backward. The bias goes with `preact`, so that autograd sees the dependence."""
    return out if activation == "relu" else preact, activation, None if preact is None else bias


def _forward(training: bool, a: Tensor, b: Tensor, bias: Tensor, activation: str | None) -> tuple[Any, tuple[Any, ...]]:
    # ReLU's slope follows from its result, so it needs no pre-activation.
    preact = empty(a, (*a.shape[:-1], b.shape[-1])) if training and activation not in (None, "relu") else None
    out = run_gemm(a, b, None, bias, preact, activation=activation)
    return out, (a, b, bias is not None and len(bias.shape) == 1, *_for_activation(bias, preact, out, activation))


def _preact_gradient(dout: Tensor, preact: Tensor, activation: str | None) -> Tensor:
    if not activation:
        return dout
    gradient = empty(dout)
    launch(activation_bwd, as_rows(preact), None, as_rows(dout), as_rows(gradient), None, activation)
    return gradient


def _backward(wanted: Sequence[bool], saved: tuple[Any, ...], dout: Tensor) -> tuple[Any, ...]:
    a, b, bias_is_a_row, *others, _ = saved
    dout = _preact_gradient(dout, *others)
    da = run_gemm_like(a, dout, swapaxes(b)) if wanted[0] else None
    db = run_gemm_like(b, swapaxes(a), dout) if wanted[1] else None
    return da, db, (column_sums(as_rows(dout)) if bias_is_a_row else dout) if wanted[2] else None, None


_batched = differentiable("matmul", _forward, _backward)


def _linear_forward(
    training: bool, x: Tensor, weight: Tensor, bias: Tensor, activation: str | None
) -> tuple[Any, tuple[Any, ...]]:
    """The bias is a row, or has the shape of the result."""
    out, bias_is_a_row = empty(x, (*x.shape[:-1], weight.shape[0])), bias is not None and len(bias.shape) == 1
    preact = empty(as_rows(out)) if training and activation not in (None, "relu") else None
    shift = bias if bias is None or bias_is_a_row else as_rows(bias)
    run_gemm(as_rows(x), swapaxes(weight), as_rows(out), shift, preact, activation=activation)
    return out, (x, weight, bias_is_a_row, *_for_activation(bias, preact, out, activation))


def _linear_backward(wanted: Sequence[bool], saved: tuple[Any, ...], dout: Tensor) -> tuple[Any, ...]:
    x, weight, bias_is_a_row, *others, _ = saved
    dout = _preact_gradient(dout, *others)
    x, rows = as_rows(x), as_rows(dout)
    dx = reshape(run_gemm_like(x, rows, weight), *dout.shape[:-1], x.shape[1]) if wanted[0] else None
    dweight = run_gemm_like(weight, swapaxes(rows), x) if wanted[1] else None
    return dx, dweight, (column_sums(rows) if bias_is_a_row else dout) if wanted[2] else None, None


_linear = differentiable("linear", _linear_forward, _linear_backward)


@operation
def matmul(a: Tensor, b: Tensor, *, bias: Tensor = None, activation: str | None = None) -> Tensor:
    """`activation(a @ b + bias)`, with the shapes of `torch.matmul`. The bias broadcasts to the result.

    The activations are "relu", "gelu", "gelu_tanh" and "silu".
    """
    check_array("b", b, check_array("a", a, FLOATS, min_ndim=1), beside=a, min_ndim=1)
    check_array("b", b, shape=(*b.shape[:-2], a.shape[-1], *b.shape[1:][-1:]))
    check_choice("activation", activation, (None, *NAMES))
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if len(b.shape) > 2 else a.shape[:-2]
    except ValueError:
        shapes = f"{tuple(a.shape)} and {tuple(b.shape)}"
        raise shape_error(f"the batch axes of `a` and `b` must broadcast, found shapes {shapes}") from None
    shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
    if len(b.shape) > 2:
        a = sliced(a, None) if len(a.shape) == 1 else a
        a, b = (broadcast_to(x, *batch, *x.shape[-2:]) for x in (a, b))
    else:
        a, b = as_rows(a), sliced(b, slice(None), None) if len(b.shape) == 1 else b
    if bias is not None:
        check_array("bias", bias, dtype_of(a), beside=a)
        if not (bias.shape == shape[-1:] == b.shape[-1:]):
            bias = reshape(check_broadcast("bias", bias, shape), *a.shape[:-1], b.shape[-1])
    return reshape(_batched(a, b, bias, activation), *shape)


@operation
def linear(input: Tensor, weight: Tensor, bias: Tensor = None, *, activation: str | None = None) -> Tensor:
    """`activation(input @ weight.T + bias)`. The bias broadcasts to the result, so it may be a residual."""
    dtype = check_array("input", input, FLOATS, min_ndim=1)
    check_array("weight", weight, dtype, ("N", input.shape[-1]), beside=input)
    check_choice("activation", activation, (None, *NAMES))
    if bias is not None:
        check_array("bias", bias, dtype, beside=input)
        if bias.shape != weight.shape[:1]:
            bias = check_broadcast("bias", bias, (*input.shape[:-1], weight.shape[0]))
    return _linear(input, weight, bias, activation)
