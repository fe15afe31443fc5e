"""Scores of any size that float32 holds. They are exact in it, so float64 gives what the plain formula would."""

import functools

import pytest

import tiledsl as tile
from tests.ops.attention.expected import assert_close, assert_same_gradients, attention, normal, torch
from tiledsl import ops
from tiledsl.ops.attention import paged

sdpa = ops.scaled_dot_product_attention
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def integers(*shape, low, high, seed=0):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed)).float()


def spread(dtype, queries=70, keys=150, top=None):
    """Each query has its own size and sign of scores, and several keys tie. A second head is an ordinary one."""
    q, k, v = (normal(1, 2, length, 16, dtype=dtype, seed=n) for n, length in enumerate((queries, keys, keys)))
    q[0, 0] = k[0, 0] = 0
    signs = torch.tensor([1, -1]).repeat(queries)[:queries]
    q[0, 0, :, 0] = signs * 2 ** torch.linspace(top or 15, -3, queries).round()
    k[0, 0, :, 0] = integers(keys, low=128, high=160) * 256
    k[0, 0, :, 1] = normal(keys)
    return q, k, v


def test_scores_up_to_the_end_of_float32(everywhere):
    q, k, v = spread(torch.bfloat16, top=112)
    assert_close(sdpa(q, k, v), attention(q, k, v), q.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [None, 1.0, 300.0, -0.25, 1e-50])
def test_any_scale(dtype, scale):
    q, k, v = spread(dtype)
    assert_close(sdpa(q, k, v, scale=scale)[:, 0], attention(q, k, v, scale=scale)[:, 0], dtype)


@pytest.mark.parametrize("power", [12, 20, 24, 26, 27, 28, 29])
def test_scores_one_step_apart_keep_their_temperature(compiled, power):
    q, k, v = (normal(1, 1, length, 16, dtype=torch.float16) for length in (2, 150, 150))
    q[...] = k[...] = 0
    q[..., 0], k[..., 0] = torch.tensor([1, -1]) * 2.0**15, 1.5 * 2.0 ** (power - 15)
    q[..., 1], k[..., 1] = 2.0 ** max(power - 23, 0), torch.arange(150) // 30 - 2
    assert_close(sdpa(q, k, v), attention(q, k, v), q.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_gradients_where_one_key_has_all_the_weight(unemulated, dtype):
    q, k, v, d_out = (normal(1, 1, 70, 16, dtype=dtype, seed=seed) for seed in range(4))
    leaves = [x.requires_grad_() for x in (q * 2.0**20, k * 2.0**20, v)]
    dq, dk, dv = torch.autograd.grad(sdpa(*leaves), leaves, d_out)
    assert not dq.any() and not dk.any()
    assert_close(dv, attention(*leaves[:2], torch.eye(70)[None, None]).mT @ d_out.double(), dtype)


def offset_by(size, dtype):
    """Small integers, beside a part that all keys share. Only the first of two heads of keys has that."""
    q, k = (integers(1, heads, 70, 16, low=-2, high=3, seed=heads).to(dtype) for heads in (4, 2))
    q[:, :2, :, 0], k[:, 0, :, 0] = size, abs(size)
    return q, k, normal(1, 2, 70, 16, dtype=dtype)


def check_offset(size, dtype):
    ours = functools.partial(sdpa, is_causal=True, enable_gqa=True)
    assert_same_gradients(ours, functools.partial(attention, is_causal=True), offset_by(size, dtype))


def test_gradients_beside_a_large_row_max(everywhere, either_dq):
    check_offset(-512, torch.bfloat16)


@pytest.mark.parametrize(("size", "dtype"), [(64, torch.bfloat16), (1024, torch.float16), (32, torch.float32)])
def test_gradients_beside_a_large_row_max_in_any_dtype(size, dtype):
    check_offset(size, dtype)


def check_masked_rows(least, dtype, by_function=False):
    """The sum of a score and `least` is rounded to float32, as in the plain formula."""
    arrays, mask = offset_by(1, dtype), torch.zeros(70, 70)
    mask[::3], mask[1, :40] = least, least
    options = {"attn_mask": mask}
    if by_function:
        options = {"score_mod": added, "score_grad": one, "score_args": (mask,)}

    def rounded(scores, _):
        return (scores.float() + mask).double()

    ours = functools.partial(sdpa, enable_gqa=True, **options)
    assert_same_gradients(ours, functools.partial(attention, change=rounded), arrays)


def added(scores, b, h, query, key, mask):
    return scores + tile.gather(mask, (query, key))


def one(*_):
    return 1.0


@pytest.mark.parametrize("by_function", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("least", [-1e4, -1e7, -1e9, torch.finfo(torch.float32).min, torch.finfo(torch.float32).max])
def test_rows_that_a_finite_number_hides_whole(least, dtype, by_function):
    check_masked_rows(least, dtype, by_function)


def test_rows_that_the_least_number_hides_whole(compiled):
    check_masked_rows(torch.finfo(torch.float32).min, torch.bfloat16)


@pytest.mark.parametrize("splits", [1, 3, 5])
def test_decoding(everywhere, monkeypatch, splits):
    """With five splits, two are empty."""
    monkeypatch.setattr(paged, "_splits", lambda *_: splits)
    q, k, v = (x[:, :1] for x in spread(torch.bfloat16, queries=16, keys=320, top=100))
    expected, q = attention(q, k, v).transpose(1, 2), q.transpose(1, 2)
    assert_close(sdpa(q, k, v), expected, q.dtype)
    caches = (x.reshape(5, 64, 1, 16) for x in (k, v))
    found = ops.paged_attention(q[:, :, 0], *caches, torch.arange(5)[None], torch.tensor([320]))
    assert_close(found, expected[:, :, 0], q.dtype)
