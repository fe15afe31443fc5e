"""`sparse_linear`: weights with 2:4 sparsity, which Hopper's tensor cores multiply at twice the rate."""

from __future__ import annotations

from typing import Any, NamedTuple

import tiledsl as tile
from tiledsl.integrations import autocast
from tiledsl.integrations.arrays import Tensor, as_rows, detached, empty, layout_of
from tiledsl.integrations.autograd import Differentiable, no_gradient
from tiledsl.integrations.checks import HALVES, argument_error, check_array, check_integer, version_error
from tiledsl.integrations.hardware import count_sms, has_wgmma
from tiledsl.integrations.launching import constrained, launch
from tiledsl.integrations.operation import operation
from tiledsl.integrations.primitive import Launches, Wanted, leading, primitive
from tiledsl.ops.gemm.alignment import contiguous_along
from tiledsl.ops.gemm.dispatch import run_gemm
from tiledsl.ops.gemm.sums import sum_columns
from tiledsl.ops.rows.tiling import next_power_of_2

VERSION = 1
BK, BAND = 64, 16


class SparseWeight(NamedTuple):
    """A weight of shape (N, `columns`), as `sparsify` packs it. To store it, store its fields."""

    values: Tensor
    """Of shape (groups, N, 32), for groups of 64 columns."""
    metadata: Tensor
    """int16, of shape (groups, N / 16, 64), rounded up: the four words of each of 16 rows, as `tile.dot` takes them."""
    columns: int
    version: int = VERSION


# Pickles name the class by this path, so it is part of the stored format.
SparseWeight.__module__ = "tiledsl.ops"


def _bands(n: tile.Span) -> tile.Span:
    return tile.span(n.number * (n.size // BAND), n.size // BAND)


@tile.kernel
def sparse_gemm(
    x: tile.Array, values: tile.Array, metadata: tile.Array, bias: Any, out: tile.Array, BM: tile.Const[int],
    BN: tile.Const[int],
) -> None:  # fmt: skip
    """`out = x @ weight.T + bias`. Only a dot's first operand can be sparse, so the accumulator is transposed."""
    (M, K), N = x.shape, values.shape[1]
    assert values.shape[0] == tile.cdiv(K, BK) and out.shape == (M, N)
    for m, n in tile.grid(tile.tiles(M, BM), tile.tiles(N, BN)):
        acc = tile.zeros((BN, BM))
        for k in tile.tiles(K, BK):
            places = metadata[k.number, _bands(n), :].reshape(BN, -1)
            acc += tile.dot(values[k.number, n, :], x[m, k].T, a_metadata=places)
        out[m, n] = (acc if bias is None else acc + bias[n][:, None]).T


@tile.kernel
def sparsify_weight(weight: tile.Array, values: tile.Array, metadata: tile.Array, BN: tile.Const[int] = 32) -> None:
    for n, k in tile.grid(tile.tiles(weight.shape[0], BN), tile.tiles(weight.shape[1], BK)):
        fours = weight[n, k].reshape(BN, -1, 4)
        places = tile.sort(tile.topk(abs(fours), 2)[1].astype(tile.int32))
        values[k.number, n, :] = tile.take_along_axis(fours, places).reshape(BN, -1)
        metadata[k.number, _bands(n), :] = tile.pack(places.reshape(BN // BAND, -1), 2, dtype=metadata.dtype)


@tile.kernel
def densify_weight(values: tile.Array, metadata: tile.Array, weight: tile.Array, BN: tile.Const[int] = 32) -> None:
    for n, k in tile.grid(tile.tiles(weight.shape[0], BN), tile.tiles(weight.shape[1], BK)):
        places = tile.unpack(metadata[k.number, _bands(n), :], 2).reshape(BN, -1, 2, 1)
        spread = tile.where(places == tile.arange(4), values[k.number, n, :].reshape(places.shape), 0)
        weight[n, k] = spread.sum(axis=2).reshape(BN, BK)


@primitive("values", "metadata")
def sparsify_forward(wanted: Wanted, weight: Tensor) -> Launches:
    rows, groups = weight.shape[0], (weight.shape[1] + BK - 1) // BK
    fields = yield (
        empty(weight, (groups, rows, BK // 2)),
        empty(weight, (groups, (rows + BAND - 1) // BAND, BK), tile.int16),
    )
    launch(sparsify_weight, weight, *fields)


@primitive("out")
def sparse_linear_forward(
    wanted: Wanted, x: Tensor, bias: Tensor, values: Tensor, metadata: Tensor, columns: int
) -> Launches:
    (out,) = yield (empty(x, (*x.shape[:-1], values.shape[1])),)
    (rows, outputs), sm_count = (out := as_rows(out)).shape, count_sms(x)
    BM, BN = min(max(next_power_of_2(rows), 8), 256 if has_wgmma(x) else 64), 128
    while BM > 64 and 3 * tile.cdiv(rows, BM) * tile.cdiv(outputs, BN) < 2 * sm_count:
        BM //= 2
    tiles = tile.cdiv(rows, BM) * tile.cdiv(outputs, BN)
    split = next((n for n in (4, 2) if tiles * n <= sm_count and columns >= 16 * BK * n), 1)
    kernel = constrained(sparse_gemm, split=split) if split > 1 else sparse_gemm
    launch(kernel, contiguous_along(as_rows(x), -1), values, metadata, bias, out, BM, BN)


@primitive("dx", "dbias")
def sparse_linear_backward(wanted: Wanted, dout: Tensor, values: Tensor, metadata: Tensor, columns: int) -> Launches:
    dx, dbias = yield (
        empty(dout, (*dout.shape[:-1], columns)) if wanted[0] else None,
        empty(dout, dout.shape[-1:]) if wanted[1] else None,
    )
    if dx is not None:
        launch(densify_weight, values, metadata, weight := empty(values, (values.shape[1], columns)))
        run_gemm(as_rows(dout), weight, as_rows(dx))
    if dbias is not None:
        sum_columns(as_rows(dout), dbias)


_sparsified = Differentiable(sparsify_forward)
_sparse = Differentiable(
    sparse_linear_forward,
    sparse_linear_backward,
    splits=lambda rank: leading(rank - 1, "x", "out"),
    refusal=lambda name: no_gradient(f"weight.{name}"),
)


@operation
def sparsify_to_fields(weight: Tensor) -> tuple[Tensor, Tensor]:
    check_array("weight", weight, HALVES, ("N", "K"))
    return _sparsified(detached(weight))  # type: ignore[no-any-return]


def sparsify(weight: Tensor) -> SparseWeight:
    """Packs a 16-bit weight of shape (N, K), keeping the two largest in size of every four neighbours in a row."""
    return SparseWeight(
        *sparsify_to_fields(weight), (weight if hasattr(weight, "shape") else layout_of(weight)).shape[1]
    )


@operation
def sparse_linear(input: Tensor, weight: SparseWeight, bias: Tensor = None) -> Tensor:
    """`input @ weight.T + bias`, for a result of `sparsify`. The input and the bias have gradients."""
    check_array("input", input, min_ndim=1)
    if not isinstance(weight, SparseWeight):
        raise argument_error(f"`weight` must be a result of `ops.sparsify`, found {type(weight).__name__}")
    if weight.version != VERSION:
        message = f"`weight` is packed in version {weight.version!r} of the format, and this tiledsl reads {VERSION}"
        raise version_error(message, help="upgrade tiledsl, or sparsify the weight again")
    groups = (check_integer("weight.columns", weight.columns) + BK - 1) // BK
    dtype = check_array("weight.values", weight.values, HALVES, (groups, "N", BK // 2), input)
    rows = weight.values.shape[1]
    check_array("weight.metadata", weight.metadata, tile.int16, (groups, (rows + BAND - 1) // BAND, BK), input)
    if autocast.is_on(input):
        input, bias = autocast.cast(weight.values.dtype, input, bias)
    check_array("input", input, dtype, (*input.shape[:-1], weight.columns))
    if bias is not None:
        check_array("bias", bias, dtype, (rows,), beside=input)
    return _sparse(input, bias, *weight[:-1])
