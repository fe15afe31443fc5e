"""`matmul` and `linear`: batched GEMMs of any layout, with a bias and an activation in the epilogue."""

from __future__ import annotations

import itertools

from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import (
    Tensor,
    as_rows,
    broadcast_to,
    dtype_of,
    empty,
    reshape,
    sliced,
    swapaxes,
)
from tiledsl.integrations.autograd import Differentiable
from tiledsl.integrations.checks import FLOATS, check_array, check_broadcast, check_choice, shape_error
from tiledsl.integrations.launching import launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import SUM, Launches, Split, Wanted, leading, primitive
from tiledsl.ops.gemm.activations import NAMES, activation_bwd
from tiledsl.ops.gemm.dispatch import empty_gradient, run_gemm, run_gemm_into
from tiledsl.ops.gemm.sums import sum_columns


def _rows(x: Tensor, b: Tensor) -> Tensor:
    """Beside a single matrix `b`, the leading axes of the other arrays are all rows."""
    return as_rows(x) if x is not None and len(b.shape) == 2 else x


@primitive("out", "preact")
def gemm_forward(
    wanted: Wanted, a: Tensor, b: Tensor, bias: Tensor, activation: str | None, transposed: bool, bias_is_a_row: bool
) -> Launches:
    """`b` is a matrix, or has the batch axes of `a`. A bias is a row, or has the shape of the result."""
    shape = (*a.shape[:-1], b.shape[-2 if transposed else -1])
    # ReLU's slope follows from its result, so it needs no pre-activation.
    out, preact = yield empty(a, shape), empty(a, shape) if any(wanted) and activation not in (None, "relu") else None
    shift, right = bias if bias_is_a_row else _rows(bias, b), swapaxes(b) if transposed else b
    run_gemm(_rows(a, b), right, _rows(out, b), shift, _rows(preact, b), activation=activation)


@primitive("da", "db", "dbias")
def gemm_backward(
    wanted: Wanted, dout: Tensor, a: Tensor, b: Tensor, bias: Tensor, out: Tensor, preact: Tensor,
    activation: str | None, transposed: bool, bias_is_a_row: bool,
) -> Launches:  # fmt: skip
    bias_shape = dout.shape[-1:] if bias_is_a_row else dout.shape
    da, db, dbias = yield (
        (empty_gradient(a) if len(a.shape) == len(b.shape) else empty(a)) if wanted[0] else None,
        empty_gradient(b) if wanted[1] else None,
        empty(dout, bias_shape) if wanted[2] and (bias_is_a_row or activation) else None,
    )
    if activation:
        given, dout = dout, empty(dout) if dbias is None or bias_is_a_row else dbias
        launch(
            activation_bwd,
            as_rows(out if preact is None else preact),
            None,
            as_rows(given),
            as_rows(dout),
            None,
            activation,
        )
    left, rows = _rows(a, b), _rows(dout, b)
    run_gemm_into(_rows(da, b), rows, b if transposed else swapaxes(b))
    run_gemm_into(db, *((swapaxes(rows), left) if transposed else (swapaxes(left), rows)))
    if dbias is not None and bias_is_a_row:
        sum_columns(as_rows(dout), dbias)


def _unsaved(activation: str | None) -> tuple[str, ...]:
    """The bias goes with `preact`, so that autograd sees the dependence."""
    return ("bias",) if activation == "relu" else ("out",) if activation else ("out", "bias")


def _splits(a: Tensor, b: Tensor, activation: str | None, transposed: bool, bias_is_a_row: bool) -> list[Split]:
    results, (k, n) = ("out", "preact", *("bias",) * (not bias_is_a_row)), (-1, -2) if transposed else (-2, -1)
    if len(b.shape) == 2:
        rows = leading(len(a.shape) - 1, "a", *results)
    else:
        rows = [*leading(len(a.shape) - 2, "a", "b", *results), dict.fromkeys(("a", *results), -2)]
    inner: list[Split] = [] if activation else [{"a": -1, "b": k, "bias": SUM, "out": SUM}]
    return [*rows, {"b": n, "bias": -1, "out": -1, "preact": -1}, *inner]


_gemm = Differentiable(gemm_forward, gemm_backward, splits=_splits, unsaved=_unsaved, identity=("bias",))


def _batch_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    pairs = list(itertools.zip_longest(a.shape[:-2][::-1], b.shape[:-2][::-1], fillvalue=1))[::-1]
    if any(x != y and x != 1 and y != 1 for x, y in pairs):
        shapes = f"{tuple(a.shape)} and {tuple(b.shape)}"
        raise shape_error(f"the batch axes of `a` and `b` must broadcast, found shapes {shapes}")
    return tuple([y if x == 1 else x for x, y in pairs])


@operation
def matmul(a: Tensor, b: Tensor, *, bias: Tensor = None, activation: str | None = None) -> Tensor:
    """`activation(a @ b + bias)`, with the shapes of `torch.matmul`. The bias broadcasts to the result.

    The activations are "relu", "gelu", "gelu_tanh" and "silu".
    """
    a, b, bias = autocast.lowered(a, b, bias)
    check_array("b", b, check_array("a", a, FLOATS, min_ndim=1), beside=a, min_ndim=1)
    check_array("b", b, shape=(*b.shape[:-2], a.shape[-1], *b.shape[1:][-1:]))
    check_choice("activation", activation, (None, *NAMES))
    batch = _batch_shape(a, b) if len(b.shape) > 2 else a.shape[:-2]
    shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
    if len(b.shape) > 2:
        a = sliced(a, None) if len(a.shape) == 1 else a
        a, b = (broadcast_to(x, *batch, *x.shape[-2:]) for x in (a, b))
    elif len(b.shape) == 1:
        b = sliced(b, slice(None), None)
    is_row = bias is None or _is_row(bias, a, shape, b.shape[-1])
    if not is_row:
        bias = reshape(broadcast_to(bias, *shape), *a.shape[:-1], b.shape[-1])
    return reshape(_gemm(a, b, bias, activation, False, is_row), *shape)


def _is_row(bias: Tensor, a: Tensor, shape: tuple[int, ...], columns: int) -> bool:
    """Checks the bias against the result's shape."""
    check_array("bias", bias, dtype_of(a), beside=a)
    check_broadcast("bias", bias, shape)
    return len(bias.shape) == 1 and bool(bias.shape[0] == columns)


@operation
def linear(input: Tensor, weight: Tensor, bias: Tensor = None, *, activation: str | None = None) -> Tensor:
    """`activation(input @ weight.T + bias)`. The bias broadcasts to the result, so it may be a residual."""
    input, weight, bias = autocast.lowered(input, weight, bias)
    dtype = check_array("input", input, FLOATS, min_ndim=1)
    check_array("weight", weight, dtype, ("N", input.shape[-1]), beside=input)
    check_choice("activation", activation, (None, *NAMES))
    is_row = bias is None or _is_row(bias, input, shape := (*input.shape[:-1], weight.shape[0]), weight.shape[0])
    return _gemm(input, weight, bias if is_row else broadcast_to(bias, *shape), activation, True, is_row)
