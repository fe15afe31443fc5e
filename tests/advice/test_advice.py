"""Advice names the user's line once, and a fast kernel gets none. `tiledsl explain` has a case of each code."""

import inspect

import pytest

import tiledsl as tile
from examples.attention import attention
from examples.matmul import matmul
from tiledsl.diagnostics import Code


def lines_of(kernel_source, advice):
    lines, first = inspect.getsourcelines(kernel_source)
    return [lines[place.line - first].strip() for place in (advice.location, *(r.location for r in advice.related))]


def two_columns(x, y):
    for m in tile.grid(tile.tiles(x.shape[0], 1024)):
        first = x[m, 0]
        second = x[m, 1]
        y[m] = first + second


def test_lines_with_one_cause_share_their_advice():
    (advice,) = tile.kernel(two_columns).compile("f32[M,N]", "f32[M]").advice
    assert advice.code == Code.UNCOALESCED and "contiguous axis of `x`" in advice.message and advice.help
    assert lines_of(two_columns, advice) == ["first = x[m, 0]", "second = x[m, 1]"]


@tile.kernel
def transpose(x, y):
    for m, n in tile.grid(tile.tiles(x.shape[0], 64), tile.tiles(x.shape[1], 64)):
        y[n, m] = x[m, n].T


@tile.kernel
def histogram(x, counts):
    for n in tile.grid(tile.tiles(x.shape[0], 4096)):
        tile.atomic_add(counts.at[x[n]], 1, mask=n.valid)


@pytest.mark.parametrize(
    ("kernel", "signature"),
    [
        (matmul, ["bf16[M,K]", "bf16[K,N]", "bf16[M,N]"]),
        (attention, ["bf16[B,H,S,128]"] * 4),
        (transpose, ["bf16[M,N]", "bf16[N,M]"]),
        (histogram, ["u8[N]", "i32[256]"]),
    ],
)
def test_a_fast_kernel_gets_no_advice(kernel, signature):
    assert kernel.compile(*signature).advice == []


def leaders(x, best):
    for m in tile.grid(tile.tiles(x.shape[0], 4)):
        scores = x[m, :] + 1
        best[m, :], _ = tile.topk(scores, 20)


def test_the_line_that_does_most_of_the_arithmetic_is_named():
    found = tile.kernel(leaders).compile("f32[M,512]", "f32[M,20]").advice
    (advice,) = [each for each in found if each.code == Code.COSTLY_MATHS]
    assert lines_of(leaders, advice) == ["best[m, :], _ = tile.topk(scores, 20)"]


def repel(points, pairs, out):
    for i in tile.grid(tile.tiles(points.shape[0], 256)):
        total = tile.zeros((256, 3))
        for k in range(pairs.shape[0]):
            d = points[pairs[k, i], :]
            total += d * (1 / (d * d).sum(axis=1, keepdims=True))
        out[i, :] = total


def test_a_gather_of_short_rows_is_not_blamed_for_arithmetic():
    found = tile.kernel(repel).compile("f32[N,3]", "i32[K,N]", "f32[N,3]").advice
    assert [each.code for each in found] == [Code.COSTLY_MATHS]


def noisy_product(a, b, out):
    for m in tile.grid(tile.tiles(a.shape[0], 64)):
        noise = tile.random.uniform(0, m.index[:, None] * 64 + tile.arange(64))
        out[m, :] = a[m, :] @ b[:, :] + noise


def test_arithmetic_that_outlasts_the_dots_is_named():
    found = tile.kernel(noisy_product).compile("bf16[M,16]", "bf16[16,64]", "bf16[M,64]").advice
    (advice,) = [each for each in found if each.code == Code.COSTLY_MATHS]
    assert "random.uniform" in lines_of(noisy_product, advice)[0]


def low_rank_update(y, low, up, out):
    for m, n in tile.grid(tile.tiles(y.shape[0], 64), tile.tiles(y.shape[1], 128)):
        before = y[m, n]
        out[m, n] = before + low[m, :] @ up[n, :].T


def test_a_load_that_outweighs_the_operands_of_the_dots_is_named():
    (advice,) = tile.kernel(low_rank_update).compile("bf16[M,N]", "bf16[M,16]", "bf16[N,16]", "bf16[M,N]").advice
    assert advice.code == Code.NOT_PIPELINED and lines_of(low_rank_update, advice) == ["before = y[m, n]"]
